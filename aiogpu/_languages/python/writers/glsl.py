"""GLSL for Vulkan. Specialisation constants 0, 1 and 2 are the local size."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

from aiogpu._languages.python import dtypes
from aiogpu._languages.python.fences import fenced_barriers
from aiogpu._languages.python.tree import (
    Array,
    Atomic,
    Expression,
    Function,
    Keyword,
    Operation,
    Variable,
)
from aiogpu._languages.python.writers.writer import ATOM, Lines, Text, Writer, indented

_PUSH_BYTES = 128  # that every device has
_POSITIONS = {
    "local_index": "gl_LocalInvocationID", "local_size": "gl_WorkGroupSize",
    "group_index": "gl_WorkGroupID", "group_count": "gl_NumWorkGroups",
}  # fmt: skip
_BITS = {
    "float32": "floatBitsToUint", "uint32": "uintBitsToFloat",
    "float64": "doubleBitsToUint64", "uint64": "uint64BitsToDouble",
}  # fmt: skip
_ATOMICS = {"exchange": "Exchange", "compare_exchange": "CompSwap"}


class GlslWriter(Writer):
    language = "glsl"
    unroll = "[[unroll]]"
    types: ClassVar = {
        "bool": "bool", "int8": "int8_t", "uint8": "uint8_t", "int16": "int16_t",
        "uint16": "uint16_t", "int32": "int", "uint32": "uint", "int64": "int64_t",
        "uint64": "uint64_t", "float32": "float", "float64": "double",
    }  # fmt: skip
    suffixes: ClassVar = {
        "int32": "", "uint32": "u", "int64": "L", "uint64": "UL", "float32": "", "float64": "lf",
    }  # fmt: skip

    def heading(self) -> Lines:
        yield "#version 450"
        yield from (f"#extension GL_EXT_{each} : require" for each in self._extensions())
        sizes = (f"local_size_{a} = {n}" for a, n in zip("xyz", self.local, strict=True))
        yield f"layout({', '.join(sizes)}) in;"
        yield "layout(local_size_x_id = 0, local_size_y_id = 1, local_size_z_id = 2) in;"
        # None is `readonly`: NVIDIA's driver would take it that no other argument overlaps it.
        for at, array in enumerate(self.buffers):
            access = "coherent " * self._is_exchanged(array)
            member = f"{self.types[self._held_as(array)]} {self.name(array)}[];"
            yield f"layout(std430, binding = {at}) {access}buffer Buffer{at} {{ {member} }};"
        if self.values:
            fits = sum(dtypes.bits(each.type) // 8 for each in self.values) <= _PUSH_BYTES
            place = "push_constant" if fits else f"std140, binding = {len(self.buffers)}"
            yield f"layout({place}) uniform Values {{"
            yield from indented(f"{self.declared(each)};" for each in self.values)
            yield "};"
        for array in self.usage.arrays("shared"):
            yield f"shared {self.types[self._held_as(array)]} {self.sized(array)};"
        yield from self._private(in_helpers=True)
        for width in (32, 64):
            if f"float{width}" in map(dtypes.in_register, self.usage.types & {*dtypes.FLOATS}):
                yield f"#define exact{width}(value) (last{width} = (value))  // so nothing is fused"

    def scratch(self, body: str) -> Lines:
        for width in (32, 64):  # in each function, as glslang miscompiles a global one
            if f"exact{width}(" in body:
                yield f"precise {self.types[f'float{width}']} last{width};"

    def entry(self) -> Lines:
        yield "void main() {"
        yield from indented(self._private(in_helpers=False))

    def qualifier(self, function: Function) -> str:
        """Without it, glslang doesn't look for `exact32` in a `return`."""
        return "precise " * (bool(function.results) and not function.gives_tuple)

    def struct(self, name: str, members: str) -> str:
        return f"struct {name} {{ {members} }};"

    def passed(self, function: Function) -> dict[Variable | Array, str]:
        found = (each for each in self.usage.globals[function] if isinstance(each, Variable))
        return {each: self.declared(each) for each in found if each not in self.values}

    def position(self, name: str, axis: int) -> Text:
        return f"{_POSITIONS[name]}.{'xyz'[axis]}", ATOM

    def native(self, name: str, type_: str, operands: Sequence[str]) -> str:
        name = _BITS[type_] if name.endswith("bits") else "abs" if name == "fabs" else name
        text = f"{name}({', '.join(operands)})"
        return f"exact{dtypes.bits(type_)}({text})" if name == "fma" else text

    def cast(self, type_: str, value: Text) -> Text:
        return f"{self.types[type_]}({value[0]})", ATOM

    def load(self, array: Array, element: str) -> Text:
        if (held := self._held_as(array)) != array.stored:
            return self.native("from_bits", held, [element]), ATOM
        # Without arithmetic on narrow types, each converts only to and from its own sign.
        return super().load(array, f"uint({element})" if held in ("uint8", "uint16") else element)

    def stored(self, array: Array, value: Text) -> str:
        if (held := self._held_as(array)) != array.stored:
            return self.native("bits", array.stored, [value[0]])
        is_narrow = held in ("uint8", "uint16")
        return super().stored(array, self.cast("uint32", value) if is_narrow else value)

    def operation(self, node: Operation) -> Text:
        if not _is_arithmetic(node):
            return super().operation(node)
        return f"exact{dtypes.bits(dtypes.in_register(node.type))}({self.within(node)[0]})", ATOM

    def barrier(self, node: Keyword) -> str:
        return "groupMemoryBarrier(); " * (id(node) in self._fenced) + "barrier();"

    @cached_property
    def _fenced(self) -> set[int]:
        return fenced_barriers(self.usage)

    def atomic(self, node: Atomic, element: str, old: str, operands: Sequence[str]) -> Lines:
        array = node.array
        if (held := self._held_as(array)) == array.stored:
            name = _ATOMICS.get(node.operation) or node.operation.title()
            yield f"{old} = atomic{name}({element}, {', '.join(operands)});"
            return
        total = self.stored(array, (f"{old} + ({operands[0]})", ATOM))
        yield f"{{ {self.types[held]} seen = {element}, expected;"
        yield f"  do {{ expected = seen; {old} = {self.load(array, 'seen')[0]};"
        yield f"      seen = atomicCompSwap({element}, expected, {total});"
        yield "  } while (seen != expected); }"

    def within(self, node: Expression) -> Text:
        """As a part of an expression that is exact already."""
        if isinstance(node, Operation) and _is_arithmetic(node):
            return self.join(node.operator, [self.within(each) for each in node.operands])
        return self.text(node)

    def _held_as(self, array: Array) -> str:
        """Floats that the device can't add atomically are held as their bits."""
        feature = f"{array.stored}{'_shared' * (array.space == 'shared')}_atomic_add"
        is_added = array in self.usage.atomics and dtypes.is_float(array.stored)
        lacks = is_added and feature not in self.machine.features
        return dtypes.unsigned(array.stored) if lacks else array.stored

    def _is_exchanged(self, array: Array) -> bool:
        """Whether a work-item may read what another of its group has written."""
        return bool(self._fenced) and array in self.usage.read & self.usage.written

    def _private(self, in_helpers: bool) -> Lines:
        helpers = self.usage.functions[:-1]
        for array in self.usage.arrays("private"):
            if any(array in self.usage.globals[each] for each in helpers) == in_helpers:
                yield f"{self.types[array.stored]} {self.sized(array)};"

    def _extensions(self) -> Lines:
        yield "control_flow_attributes"
        for width in (8, 16):
            if any(dtypes.bits(array.stored) == width for array in self.buffers):
                yield f"shader_{width}bit_storage"
        atomic = {self._held_as(array) for array in self.usage.atomics}
        if not {"int64", "uint64"}.isdisjoint(self.usage.types | atomic):
            yield "shader_explicit_arithmetic_types_int64"
        if atomic & {"int64", "uint64"}:
            yield "shader_atomic_int64"
        if atomic & {"float32", "float64"}:
            yield "shader_atomic_float"


def _is_arithmetic(node: Operation) -> bool:
    return dtypes.is_float(node.type) and node.operator != "?"
