"""The language's types, by NumPy's names, and how two of them combine.

A literal has the type "int" or "float" until it meets something that gives it one.
"""

import numpy as np

INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
FLOATS = ("float16", "float32", "float64")
ALL = ("bool", *INTEGERS, *FLOATS)
LITERALS = ("int", "float")
SPELLINGS = {each: name for name in ALL for each in (name, np.dtype(name).str[1:])}
_BITS = {name: 8 * np.dtype(name).itemsize for name in ALL}


def bits(type_: str) -> int:
    return _BITS[type_]


def is_float(type_: str) -> bool:
    return type_.startswith("float")


def is_signed(type_: str) -> bool:
    return type_.startswith("int")


def unsigned(type_: str) -> str:
    return f"uint{bits(type_)}"


def limits(type_: str) -> tuple[int, int]:
    if type_ == "bool":
        return 0, 1
    least = -(1 << bits(type_) - 1) if is_signed(type_) else 0
    return least, least + (1 << bits(type_)) - 1


def holds(type_: str, value: float) -> bool:
    return is_float(type_) or limits(type_)[0] <= value <= limits(type_)[1]


def widened(type_: str) -> str:
    """What arithmetic on it is done in."""
    return type_ if type_ in LITERALS or is_float(type_) or bits(type_) >= 32 else "int32"


def in_register(type_: str) -> str:
    """What a target holds it in. The value is always one that the type itself can hold."""
    return {"bool": "bool", "float16": "float32"}.get(type_) or widened(type_)


def passed_as(type_: str) -> str:
    """What a launch gives it as, and a kernel's own arrays hold it as."""
    return "int32" if type_ == "bool" else in_register(type_)


def in_memory(type_: str) -> str:
    return {"bool": "uint8", "float16": "uint16"}.get(type_, type_)


def common(first: str, second: str) -> str | None:
    """The narrowest that holds both. No type holds a signed integer and a uint64."""
    if first == second:
        return first
    if first in LITERALS and second in LITERALS:
        return "float"
    if first in LITERALS or second in LITERALS:
        literal, other = (first, second) if first in LITERALS else (second, first)
        if literal == "float" and not is_float(other):
            return "float32"
        return "int32" if other == "bool" else other
    if is_float(first) != is_float(second):
        return first if is_float(first) else second
    promoted = np.promote_types(first, second).name
    return promoted if is_float(promoted) == is_float(first) else None
