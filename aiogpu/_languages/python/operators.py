"""Python's operators on typed numbers, in the operations of the tree."""

import operator
from collections.abc import Callable
from typing import Any

from aiogpu._languages.python import dtypes
from aiogpu._languages.python.casts import (
    adopt,
    cast,
    common_type,
    own_type,
    settled,
    with_room_for,
)
from aiogpu._languages.python.definitions import RefusalError
from aiogpu._languages.python.dtypes import LITERALS, bits, holds, is_float, is_signed
from aiogpu._languages.python.frame import Frame
from aiogpu._languages.python.tree import Constant, Convert, Expression, Operation, Read

_IN_PYTHON: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv,
    "//": operator.floordiv, "%": operator.mod, "**": operator.pow,
    "<<": operator.lshift, ">>": operator.rshift,
    "&": operator.and_, "|": operator.or_, "^": operator.xor,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
    "==": operator.eq, "!=": operator.ne,
}  # fmt: skip
_ON_BITS = ("&", "|", "^", "<<", ">>")
_LARGEST_EXPONENT = 1100  # of constants, whose results would otherwise fill the memory


def undecided(*values: Expression) -> Expression | None:
    """While variables have been given only integer literals, what is made of them has no type."""
    if all(each.type == "int" for each in values):
        return next((each for each in values if isinstance(each, Read)), None)
    return None


def operand_type(*values: Expression) -> str:
    """In which an operation on them is done."""
    type_ = common_type(*(each.type for each in values))
    return dtypes.widened(common_type(*map(own_type, values)) if type_ in LITERALS else type_)


def binary(frame: Frame, sign: str, left: Expression, right: Expression) -> Expression:
    if sign in _ON_BITS and (is_float(left.type) or is_float(right.type)):
        raise RefusalError(f"`{sign}` takes integers; cast the float, as in `np.int32(value)`")
    if folded := _fold(sign, left, right) or (sign != "/" and undecided(left, right)):
        return folded
    if sign in ("<<", ">>"):
        return _shift(frame, sign, left, right)
    if sign in _ON_BITS and left.type == right.type == "bool":
        return Operation("bool", {"&": "&&", "|": "||", "^": "!="}[sign], (left, right))
    is_negative = isinstance(right, Constant) and right.value < 0
    gives_float = sign == "/" or (sign == "**" and is_negative)
    if gives_float and not (is_float(left.type) or is_float(right.type)):
        type_ = "float32"
    else:
        type_ = operand_type(left, right)
    left, right = adopt(frame, left, type_), adopt(frame, right, type_)
    if type_ == "float16":  # as NumPy does it
        left, right = cast(frame, left, "float32"), cast(frame, right, "float32")
        return cast(frame, _typed(frame, sign, left, right), type_)
    return _typed(frame, sign, left, right)


def compare(frame: Frame, sign: str, left: Expression, right: Expression) -> Expression:
    test = _IN_PYTHON[sign]
    are_literals = left.type in LITERALS and right.type in LITERALS
    if are_literals and isinstance(left, Constant) and isinstance(right, Constant):
        return Constant("bool", test(left.value, right.value))
    if dtypes.common(left.type, right.type) is None:
        order = (
            frame.library("order", left, right)
            if is_signed(left.type)
            else unary(frame, "-", frame.library("order", right, left))
        )
        return compare(frame, sign, order, Constant("int", 0))
    type_ = operand_type(left, right)
    # A literal that lies outside the other side's range compares alike with all of that.
    if isinstance(right, Constant) and not holds(type_, right.value):
        return Constant("bool", test(0, right.value))
    if isinstance(left, Constant) and not holds(type_, left.value):
        return Constant("bool", test(left.value, 0))
    type_ = with_room_for(with_room_for(type_, left), right)
    left, right = cast(frame, left, type_), cast(frame, right, type_)
    if isinstance(left, Constant) and isinstance(right, Constant):
        return Constant("bool", test(left.value, right.value))
    return Operation("bool", sign, (left, right))


def unary(frame: Frame, sign: str, value: Expression) -> Expression:
    if sign == "~" and (value.type == "bool" or is_float(value.type)):
        raise RefusalError("`~` takes an integer; for the opposite of a condition, use `not`")
    if isinstance(value, Constant):
        result = {"-": -value.value, "+": value.value}.get(sign) if sign != "~" else None
        result = ~int(value.value) if result is None else result
        literal = Constant("float" if is_float(value.type) else "int", result, value.is_named)
        return cast(frame, literal, dtypes.widened(value.type))
    if pending := undecided(value):
        return pending
    value = adopt(frame, value, operand_type(value))
    return value if sign == "+" else Operation(value.type, sign, (value,))


def negation(value: Expression) -> Expression:
    if isinstance(value, Constant):
        return Constant("bool", not value.value)
    return Operation("bool", "!", (value,))


def choice_type(first: Expression, second: Expression) -> str:
    """For a value that is one or the other."""
    return with_room_for(with_room_for(common_type(first.type, second.type), first), second)


def _fold(sign: str, left: Expression, right: Expression) -> Constant | None:
    """Literals combine as in Python. Integers in variables wrap, which is left to the device."""
    if not (isinstance(left, Constant) and isinstance(right, Constant)):
        return None
    type_ = dtypes.common(left.type, right.type)
    is_named = left.is_named or right.is_named
    if type_ not in LITERALS and (type_ != "int32" or sign in ("/", "**")):
        return None
    result, why = None, "it is too large"
    if sign not in ("**", "<<") or type_ == "float" or right.value <= _LARGEST_EXPONENT:
        try:
            result = _IN_PYTHON[sign](left.value, right.value)
        except (ArithmeticError, ValueError) as error:
            why = str(error)
    if isinstance(result, float):
        return Constant("float", result)
    may_wrap = (is_named or type_ == "int32") and holds("int32", left.value)
    if isinstance(result, int) and (holds("int32", result) or not may_wrap):
        if result.bit_length() <= _LARGEST_EXPONENT:
            return Constant(type_, int(result), is_named)
    elif is_named or type_ == "int32" or isinstance(result, complex):
        return None
    raise RefusalError(f"this constant can't be worked out: {why}")


def _typed(frame: Frame, sign: str, left: Expression, right: Expression) -> Expression:
    """Both have the type of the result."""
    type_ = left.type
    known = right.value if isinstance(right, Constant) else None
    if sign == "**":
        if known == 2:
            return Operation(type_, "*", (frame.once(left),) * 2)
        return frame.library("power" if is_float(type_) else "integer_power", left, right)
    if sign == "/":
        return frame.library("divide", left, right) if _is_rough(frame, type_, known) else (
            Operation(type_, "/", (left, right))
        )  # fmt: skip
    if sign not in ("//", "%"):
        return Operation(type_, sign, (left, right))
    if is_float(type_):
        return frame.library("float_floor_divide" if sign == "//" else "float_modulo", left, right)
    if known is not None and known > 0 and int(known).bit_count() == 1:
        if sign == "%":
            return Operation(type_, "&", (left, Constant(type_, known - 1)))
        return Operation(type_, ">>", (left, Constant(type_, int(known).bit_length() - 1)))
    return frame.library("floor_divide" if sign == "//" else "modulo", left, right)


def _is_rough(frame: Frame, type_: str, divisor: float | None) -> bool:
    """Whether the device's own division may be off in the last place."""
    is_power_of_two = divisor is not None and divisor in (1, 2, 4, 8, 16, 32, 64, 128, 256)
    return type_ == "float32" and not frame.unit.machine.rounds_division and not is_power_of_two


def _shift(frame: Frame, sign: str, value: Expression, count: Expression) -> Expression:
    if value.type in LITERALS:
        fits = count.type not in LITERALS and own_type(value) == "int32"
        value = adopt(frame, value, operand_type(value, count) if fits else own_type(value))
    value = cast(frame, value, dtypes.widened(value.type))
    if isinstance(count, Constant) and 0 <= count.value < bits(value.type):
        return Operation(value.type, sign, (value, Constant(value.type, int(count.value))))
    count = settled(frame, count)
    count = Convert(dtypes.widened(count.type), count)
    return frame.library("shift_left" if sign == "<<" else "shift_right", value, count)
