"""GLSL for Mesa's drivers, whose optimiser changes results where it knows how a value was made.

It takes `x * 0` and `x - x` for 0, drops a cast to a narrower float and back, and in version 22
compares a widened integer wrongly. So such values pass through a 0 that it can't see.
"""

from aiogpu._languages.python import dtypes
from aiogpu._languages.python.tree import Constant, Convert, Expression, Operation
from aiogpu._languages.python.writers.glsl import GlslWriter
from aiogpu._languages.python.writers.writer import ATOM, Lines, Text

_HIDDEN = {
    "float32": "uintBitsToFloat(floatBitsToUint(value) ^ UNSEEN_ZERO)",
    "float64": "packDouble2x32(unpackDouble2x32(value) ^ UNSEEN_ZERO)",
    "int64": "((value) ^ int64_t(UNSEEN_ZERO))",
}


class MesaWriter(GlslWriter):
    def heading(self) -> Lines:
        yield from super().heading()
        yield "#define UNSEEN_ZERO uint(gl_NumWorkGroups.x == 0)"
        for type_, text in _HIDDEN.items():
            if type_ in map(dtypes.in_register, self.usage.types & {*dtypes.ALL}):
                yield f"#define unseen_{type_}(value) {text}"

    def text(self, node: Expression) -> Text:
        return self._unseen(node) if _is_misjudged(node) else super().text(node)

    def within(self, node: Expression) -> Text:
        match node:
            case Operation(type_, "-", (left, right)) if dtypes.is_float(type_):
                return self.join("-", [self.within(left), self._unseen(right)])
        return super().within(node)

    def _unseen(self, node: Expression) -> Text:
        return f"unseen_{dtypes.in_register(node.type)}({super().text(node)[0]})", ATOM


def _is_misjudged(node: Expression) -> bool:
    if isinstance(node, Constant):
        return dtypes.is_float(node.type) and node.value == 0
    if not isinstance(node, Convert):
        return False
    source, target = map(dtypes.in_register, (node.value.type, node.type))
    if dtypes.is_float(target):
        return source not in (target, "float32")
    return target == "int64" and source == "int32"
