"""CUDA C++ for NVRTC, with no headers."""

from collections.abc import Sequence
from typing import ClassVar

from aiogpu._languages.python.tree import Array, Atomic, Function, Keyword
from aiogpu._languages.python.writers.c_family import CWriter
from aiogpu._languages.python.writers.writer import ATOM, Lines, Text

_POSITIONS = {
    "local_index": "threadIdx", "local_size": "blockDim",
    "group_index": "blockIdx", "group_count": "gridDim",
}  # fmt: skip
_ATOMICS = {"add": "Add", "min": "Min", "max": "Max", "exchange": "Exch", "compare_exchange": "CAS"}
_BITS = {
    "float32": "__float_as_uint({})",
    "uint32": "__uint_as_float({})",
    "float64": "((unsigned long long)__double_as_longlong({}))",
    "uint64": "__longlong_as_double((long long)({}))",
}


class CudaWriter(CWriter):
    language = "cuda"
    kernel = 'extern "C" __global__'
    is_nvidia = True
    types: ClassVar = {
        "bool": "bool", "int8": "signed char", "uint8": "unsigned char",
        "int16": "short", "uint16": "unsigned short", "int32": "int", "uint32": "unsigned",
        "int64": "long long", "uint64": "unsigned long long",
        "float32": "float", "float64": "double",
    }  # fmt: skip
    suffixes: ClassVar = {
        "int32": "", "uint32": "u", "int64": "LL", "uint64": "ULL", "float32": "f", "float64": "",
    }  # fmt: skip

    def options(self) -> list[str]:
        return ["-w", "--fmad=false"]

    def heading(self) -> Lines:
        yield "// Built with --fmad=false, so that each operation rounds as it does in Python."
        yield from super().heading()

    def qualifier(self, function: Function) -> str:
        return "static __device__ inline "

    def space(self, array: Array) -> str:
        return ""

    def shared(self, array: Array) -> str:
        return f"__shared__ __align__(16) {self.types[array.stored]} {self.sized(array)};"

    def position(self, name: str, axis: int) -> Text:
        return f"{_POSITIONS[name]}.{'xyz'[axis]}", ATOM

    def native(self, name: str, type_: str, operands: Sequence[str]) -> str:
        if name in ("bits", "from_bits"):
            return _BITS[type_].format(*operands)
        suffix = "f" * (type_ == "float32" and not name.startswith("is"))
        return f"{'tgamma' if name == 'gamma' else name}{suffix}({', '.join(operands)})"

    def barrier(self, node: Keyword) -> str:
        return "__syncthreads();"

    def atomic(self, node: Atomic, element: str, old: str, operands: Sequence[str]) -> Lines:
        is_unsigned_only = node.array.stored == "int64" and node.operation not in ("min", "max")
        pointer = f"{'(unsigned long long *)' * is_unsigned_only}&{element}"
        yield f"{old} = atomic{_ATOMICS[node.operation]}({pointer}, {', '.join(operands)});"
