"""Giving a value another type: as `astype` does, or because it has met one of that type."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from aiogpu._languages.python import dtypes
from aiogpu._languages.python.definitions import DType, RefusalError
from aiogpu._languages.python.dtypes import LITERALS, bits, holds, is_float, limits
from aiogpu._languages.python.frame import Frame
from aiogpu._languages.python.tree import (
    Constant,
    Convert,
    Expression,
    Operation,
    Rounded,
    integer,
)


def common_type(*types: str) -> str:
    def both(first: str, second: str) -> str:
        if found := dtypes.common(first, second):
            return found
        raise RefusalError(
            f"no type holds both {first} and {second}; cast one, as in `np.uint64(value)`"
        )

    return reduce(both, types)


def own_type(value: Expression) -> str:
    """What it is if it meets nothing else."""
    if value.type not in LITERALS:
        return value.type
    if value.type == "float":
        return "float32"
    if isinstance(value, Constant):
        return next((each for each in ("int32", "int64") if holds(each, value.value)), "uint64")
    if isinstance(value, Operation):  # a choice between literals
        return common_type(*map(own_type, value.operands[1:]))
    return "int32"


def constants_in(value: Expression) -> list[Constant]:
    """A constant, or all that a choice between literals may give."""
    if isinstance(value, Operation) and value.type in LITERALS:
        return [each for choice in value.operands[1:] for each in constants_in(choice)]
    return [value] if isinstance(value, Constant) else []


def with_room_for(type_: str, value: Expression) -> str:
    """That type, or a wider one if the value is a literal that doesn't fit it."""
    fits = type_ in LITERALS or all(holds(type_, each.value) for each in constants_in(value))
    return type_ if fits else common_type(type_, own_type(value))


def settled(frame: Frame, value: Expression) -> Expression:
    return adopt(frame, value, own_type(value))


def adopt(frame: Frame, value: Expression, type_: str) -> Expression:
    """A literal must fit."""
    for literal in constants_in(value) if value.type in LITERALS and type_ not in LITERALS else ():
        number = literal.value
        if not holds(type_, number) or (
            is_float(type_) and abs(number) != math.inf == abs(_rounded(number, type_))
        ):
            wider = "float64" if is_float(type_) else own_type(value)
            wider = "uint32" if wider == "int64" and holds("uint32", number) else wider
            raise RefusalError(
                f"{number} doesn't fit {type_}, the type that it takes here; cast the other side, "
                f"as in `np.{wider}(value)`"
            )
    return cast(frame, value, type_)


def cast(frame: Frame, value: Expression, type_: str) -> Expression:
    source = value.type
    if source == type_:
        return value
    if type_.endswith("64"):
        frame.unit.require(type_.removeprefix("u"), type_)
    if isinstance(value, Constant):
        return Constant(type_, _constant(value.value, type_))
    if source in LITERALS:
        if isinstance(value, Operation):  # a choice between literals
            condition, *choices = value.operands
            return Operation(type_, "?", (condition, *(cast(frame, c, type_) for c in choices)))
        return replace(value, type=type_)  # a variable whose type is not known yet
    if type_ == "bool":
        return Operation("bool", "!=", (value, Constant(source, 0)))
    if is_float(type_):
        return _to_float(frame, value.whole if isinstance(value, Rounded) else value, type_)
    if isinstance(value, Rounded):
        reaches_further = limits(type_)[1] > limits(source)[1]
        return cast(frame, value.whole, type_) if reaches_further else _cut(value, type_)
    if is_float(source):
        wide = Convert(dtypes.in_register(source), value)
        value = frame.library("to_integer", wide, DType(dtypes.widened(type_)))
    return _cut(value, type_)


def truth(frame: Frame, value: Expression) -> Expression:
    return cast(frame, value, "bool")


def _cut(value: Expression, type_: str) -> Expression:
    """An integer, wrapped into another's range."""
    if bits(type_) >= 32 or all(holds(type_, limit) for limit in limits(value.type)):
        return value if value.type == type_ else Convert(type_, value)
    value = Operation("int32", "&", (Convert("int32", value), integer((1 << bits(type_)) - 1)))
    if dtypes.is_signed(type_):
        sign = integer(1 << bits(type_) - 1)
        value = Operation("int32", "-", (Operation("int32", "^", (value, sign)), sign), False)
    return Convert(type_, value)


def _to_float(frame: Frame, value: Expression, type_: str) -> Expression:
    if type_ != "float16" or value.type == "float16":
        return Convert(type_, value)
    if value.type == "float64":
        value = frame.library("rounded_to_odd", value)
    return Convert(type_, frame.library("rounded_to_half", Convert("float32", value)))


def _rounded(number: float, type_: str) -> float:
    if abs(number) >= 1 << 1023 and isinstance(number, int):
        number = math.inf if number > 0 else -math.inf
    with np.errstate(all="ignore"):
        return float(np.dtype(type_).type(number))


def _constant(number: float, type_: str) -> float:
    if type_ == "bool":
        return bool(number)
    if type_ in LITERALS:
        return float(number)
    if is_float(type_):
        return _rounded(number, type_)
    if isinstance(number, float):  # as the library's `to_integer` has it
        wide = dtypes.widened(type_)
        least, most = -(1 << bits(wide) - 1), limits(wide)[1]
        number = 0 if math.isnan(number) else int(min(max(number, least), most))
    least = limits(type_)[0]
    return (number - least) % (1 << bits(type_)) + least
