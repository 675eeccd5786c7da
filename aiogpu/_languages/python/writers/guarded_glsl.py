"""GLSL in which some values pass through a 0 that the driver can't see.

Vulkan's optimisers change results where they know how a value was made, in spite of `precise`.
Beyond `guards.py`, they take `x * 0` and `0 / x` for 0, and divide by a constant roughly.
NVIDIA's takes `x == x` to be true of some NaNs, can lose a bool that is added to a 64-bit integer,
and compares a shifted one with a constant as if it had no sign. Mesa's takes `x - x` for 0, drops a
cast to a narrower float and back, and in version 22 compares a widened integer wrongly.
"""

import math
from functools import cached_property

from aiogpu._languages.python import dtypes
from aiogpu._languages.python.tree import Constant, Convert, Expression, Operation
from aiogpu._languages.python.writers.glsl import GlslWriter
from aiogpu._languages.python.writers.guards import hidden_values
from aiogpu._languages.python.writers.writer import ATOM, Lines, Text

_UNSEEN = {
    "float32": "uintBitsToFloat(floatBitsToUint(value) + UNSEEN_ZERO)",
    "float64": "packDouble2x32(unpackDouble2x32(value) + UNSEEN_ZERO)",
    "int32": "((value) + int(UNSEEN_ZERO))",
    "int64": "((value) + int64_t(UNSEEN_ZERO))",
}


class GuardedGlslWriter(GlslWriter):
    def heading(self) -> Lines:
        yield from super().heading()
        yield "#define UNSEEN_ZERO uint(gl_NumWorkGroups.x == 0)  // keeps the optimiser exact"
        for type_, text in _UNSEEN.items():
            if type_ in map(dtypes.in_register, self.usage.types & {*dtypes.ALL}):
                yield f"#define unseen_{type_}(value) {text}"

    def text(self, node: Expression) -> Text:
        match node:
            case Constant(type_, 0) if dtypes.is_float(type_):
                return self._unseen(node)
            case _ if id(node) in self._hidden:
                return self._unseen(node)
            case Convert("int64" | "uint64" as type_, Expression("bool") as flag):
                return self.cast(type_, (f"uint({self.code(flag)}) + UNSEEN_ZERO", 0))
            case Convert() if self.machine.is_mesa and _changes_kind(node):
                return self._unseen(node)
            case Operation("bool", sign, both) if any(map(_is_long_constant, both)):
                texts = [self._unseen(o) if _is_long_constant(o) else self.text(o) for o in both]
                return self.join(sign, texts)
            case Operation("bool", sign, (a, b)) if "=" in sign and _may_be_one_float(a, b):
                return self.join(sign, [self.text(a), self._unseen(b)])
        return super().text(node)

    def within(self, node: Expression) -> Text:
        match node:
            case Operation(type_, "/" | "-" as sign, (left, right)) if dtypes.is_float(type_):
                if self.machine.is_mesa if sign == "-" else not _is_power_of_two(right):
                    return self.join(sign, [self.within(left), self._unseen(right)])
        return super().within(node)

    @cached_property
    def _hidden(self) -> dict[int, Expression]:
        return hidden_values(self.usage)

    def _unseen(self, node: Expression) -> Text:
        return f"unseen_{dtypes.in_register(node.type)}({super().text(node)[0]})", ATOM


def _changes_kind(node: Convert) -> bool:
    source, target = map(dtypes.in_register, (node.value.type, node.type))
    if dtypes.is_float(target):
        return source not in (target, "float32")
    return (source, target) == ("int32", "int64")


def _is_long_constant(node: Expression) -> bool:
    return isinstance(node, Constant) and node.type == "int64"


def _may_be_one_float(a: Expression, b: Expression) -> bool:
    return dtypes.is_float(a.type) and not (isinstance(a, Constant) or isinstance(b, Constant))


def _is_power_of_two(node: Expression) -> bool:
    return isinstance(node, Constant) and math.frexp(node.value)[0] == 0.5
