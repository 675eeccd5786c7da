"""OpenCL C 1.2."""

from collections.abc import Sequence
from typing import ClassVar

from aiogpu._languages.python import dtypes
from aiogpu._languages.python.tree import Array, Atomic, Function, Keyword
from aiogpu._languages.python.writers.c_family import CWriter
from aiogpu._languages.python.writers.writer import ATOM, Lines, Text

_POSITIONS = {
    "local_index": "get_local_id", "local_size": "get_local_size",
    "group_index": "get_group_id", "group_count": "get_num_groups",
}  # fmt: skip
_ATOMICS = {"exchange": "xchg", "compare_exchange": "cmpxchg"}
_SPACES = {"argument": "global ", "shared": "local ", "private": ""}


class OpenCLWriter(CWriter):
    language = "opencl"
    kernel = "kernel"
    types: ClassVar = {
        "bool": "bool", "int8": "char", "uint8": "uchar", "int16": "short", "uint16": "ushort",
        "int32": "int", "uint32": "uint", "int64": "long", "uint64": "ulong",
        "float32": "float", "float64": "double",
    }  # fmt: skip
    suffixes: ClassVar = {
        "int32": "", "uint32": "u", "int64": "L", "uint64": "UL", "float32": "f", "float64": "",
    }  # fmt: skip

    @property
    def is_nvidia(self) -> bool:
        return "cl_nv_compiler_options" in self.machine.features

    def options(self) -> list[str]:
        return ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * self.machine.rounds_division]

    def heading(self) -> Lines:
        yield "#pragma OPENCL FP_CONTRACT OFF"
        if "float64" in self.usage.types:
            yield "#pragma OPENCL EXTENSION cl_khr_fp64 : enable"
        if any(dtypes.bits(array.stored) == 64 for array in self.usage.atomics):
            yield "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable"
            yield "#pragma OPENCL EXTENSION cl_khr_int64_extended_atomics : enable"
        for type_ in sorted({self.types[a.stored] for a in self.buffers if self._may_alias(a)}):
            yield f"typedef {type_} __attribute__((may_alias)) any_{type_};"
        yield from super().heading()

    def pointee(self, array: Array) -> str:
        return "any_" * self._may_alias(array) + self.types[array.stored]

    def _may_alias(self, array: Array) -> bool:
        """C takes pointers of different types to be apart, and views of one buffer are not."""
        is_mixed = any(each.stored != array.stored for each in self.buffers)
        return is_mixed and array.space == "argument" and array in self.usage.written

    def qualifier(self, function: Function) -> str:
        return "static inline "

    def space(self, array: Array) -> str:
        return _SPACES[array.space]

    def shared(self, array: Array) -> str:
        return f"local {self.types[array.stored]} {self.sized(array)} __attribute__((aligned(16)));"

    def position(self, name: str, axis: int) -> Text:
        return self.cast("uint32", (f"{_POSITIONS[name]}({axis})", ATOM))

    def native(self, name: str, type_: str, operands: Sequence[str]) -> str:
        if name in ("bits", "from_bits"):
            other = f"{'uint' if name == 'bits' else 'float'}{dtypes.bits(type_)}"
            name = f"as_{self.types[other]}"
        text = f"{'tgamma' if name == 'gamma' else name}({', '.join(operands)})"
        return f"({text} != 0)" if name.startswith("is") else text

    def barrier(self, node: Keyword) -> str:
        return "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"

    def atomic(self, node: Atomic, element: str, old: str, operands: Sequence[str]) -> Lines:
        type_, width = node.array.stored, dtypes.bits(node.array.stored)
        prefix = "atom_" if width == 64 else "atomic_"
        if not dtypes.is_float(type_):
            name = prefix + _ATOMICS.get(node.operation, node.operation)
            yield f"{old} = {name}(&{element}, {', '.join(operands)});"
        elif node.array.space == "argument" and self.is_nvidia:
            # Where many add to one element, the loop below is far slower.
            kind = "d" if width == 64 else "f"
            yield f'asm volatile("atom.global.add.f{width} %0, [%1], %2;" : "={kind}"({old})'
            yield f'    : "l"(&{element}), "{kind}"({operands[0]}) : "memory");'
        else:
            word, number = self.types[dtypes.unsigned(type_)], self.types[type_]
            pointer = f"volatile {self.space(node.array)}{word} *"
            yield f"{{ {pointer}at = ({pointer})&{element};"
            yield f"  do {old} = as_{number}(*at);"
            yield f"  while ({prefix}cmpxchg(at, as_{word}({old}),"
            yield f"      as_{word}({old} + ({operands[0]}))) != as_{word}({old})); }}"
