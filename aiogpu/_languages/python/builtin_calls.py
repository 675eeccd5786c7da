"""Calls of what is built in: `math`, `lang`, `abs`, `min`, `max`, `len` and casts."""

import math
from collections.abc import Sequence

from aiogpu._languages.python import arrays, dtypes, geometry
from aiogpu._languages.python.casts import adopt, cast, common_type, settled
from aiogpu._languages.python.definitions import DType, RefusalError, Value, title
from aiogpu._languages.python.dtypes import LITERALS, is_float
from aiogpu._languages.python.frame import Frame, number
from aiogpu._languages.python.operators import binary, compare, operand_type, unary, undecided
from aiogpu._languages.python.tree import (
    Array,
    Constant,
    Convert,
    Expression,
    Keyword,
    Load,
    Native,
    Operation,
    Rounded,
    Store,
)

_LANG = {
    **dict.fromkeys(geometry.QUERIES, ("n",)),
    **dict.fromkeys(("shared", "private"), ("shape", "dtype")),
    **{f"atomic_{each}": ("array", "index", "value") for each in ("add", "min", "max", "exchange")},
    "atomic_compare_exchange": ("array", "index", "expected", "value"),
    "barrier": (),
}
_EVERYWHERE = ("fabs", "fma", "isnan", "isinf")
# OpenCL C and CUDA have these. GLSL's are rough or missing, so there the library's are used.
_ELEMENTARY = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "cbrt", "hypot",
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2",
    "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "fmod", "copysign",
)  # fmt: skip
_NOT_IN_GLSL = ("gamma", "lgamma", "remainder", "nextafter")
_OURS = ("sqrt", "isfinite", "degrees", "radians")
_ROUNDINGS = ("floor", "ceil", "trunc")
_FROM_INTEGERS = ("gcd", "isqrt")
_MATH = (*_EVERYWHERE, *_ELEMENTARY, *_NOT_IN_GLSL, *_OURS, *_ROUNDINGS, *_FROM_INTEGERS, "ldexp")
_OF_TWO = ("pow", "hypot", "atan2", "fmod", "copysign", "remainder", "nextafter", "gcd", "ldexp")


def call(frame: Frame, name: str, given: Sequence[Value], named: dict[str, Value]) -> Value:
    module, _, member = name.rpartition(".")
    if module == "lang":
        return _from_lang(frame, member, given, named)
    if named:
        raise RefusalError(f"`{name}` takes no keywords in a kernel")
    if module == "raw":
        return _raw(frame, member, given)
    if name == "len" and len(given) == 1 and isinstance(given[0], Array | tuple):
        sized = given[0]
        if isinstance(sized, tuple) or sized.shape:
            return Constant("int", len(sized)) if isinstance(sized, tuple) else sized.shape[0]
    if name in ("min", "max") and len(given) == 1 and isinstance(given[0], tuple):
        given = given[0]
    if module != "math" and name not in ("abs", "min", "max"):
        usage = {"range": "is only for a `for` loop", "len": "takes an array or a tuple"}
        raise RefusalError(f"`{name}` {usage.get(name, 'is no function')}")
    values = [number(each, f"an argument of `{name}`") for each in given]
    if module == "math":
        return _from_math(frame, member, values)
    return _absolute(frame, values) if name == "abs" else _extreme(frame, name, values)


def cast_by_hand(frame: Frame, dtype: DType, given: Sequence[Value]) -> Expression:
    _count(dtype.name, given, 1)
    value = cast(frame, number(given[0], f"what is cast to {dtype.name}"), dtype.name)
    return value.value if isinstance(value, Rounded) else value


def _count(name: str, given: Sequence[Value], wanted: int) -> None:
    if len(given) != wanted:
        raise RefusalError(f"`{name}` takes {wanted} argument{'s' * (wanted != 1)} in a kernel")


def _from_lang(frame: Frame, name: str, given: Sequence[Value], named: dict[str, Value]) -> Value:
    if name not in _LANG:
        raise RefusalError(f"`lang` has no {name!r}; it has {', '.join(_LANG)}")
    if name in geometry.QUERIES and not given and not named:
        given = [Constant("int", 1)]
    rest = _LANG[name][len(given) :]
    if len(given) > len(_LANG[name]) or set(rest) != set(named):
        raise RefusalError(f"call it as `lang.{name}({', '.join(_LANG[name])})`")
    given = [*given, *(named[each] for each in rest)]
    if name in geometry.QUERIES:
        return geometry.query(frame, name, given[0])
    if name in ("shared", "private"):
        return arrays.declare(frame, name, *given)
    if name == "barrier":
        frame.block.append(Keyword("barrier"))
        return None
    return arrays.atomic(frame, name.removeprefix("atomic_"), given)


def _absolute(frame: Frame, values: Sequence[Expression]) -> Expression:
    _count("abs", values, 1)
    if isinstance(value := values[0], Constant):
        return unary(frame, "-" if math.copysign(1, value.value) < 0 else "+", value)
    if pending := undecided(value):
        return pending
    value = adopt(frame, value, operand_type(value))
    if is_float(value.type):
        return Native(value.type, "fabs", (value,))
    return frame.library("absolute", value) if dtypes.is_signed(value.type) else value


def _extreme(frame: Frame, name: str, values: Sequence[Expression]) -> Expression:
    if len(values) < 2:
        raise RefusalError(f"`{name}` takes two or more numbers in a kernel")
    known = [each for each in values if isinstance(each, Constant) and each.type in LITERALS]
    if len(known) == len(values) and not any(each.value != each.value for each in known):
        found = (min if name == "min" else max)(known, key=lambda each: each.value)
        return cast(frame, found, common_type(*(each.type for each in known)))
    if pending := undecided(*values):
        return pending
    type_ = operand_type(*values)
    result, *others = (adopt(frame, each, type_) for each in values)
    for other in others:
        if is_float(type_):
            result = frame.library(f"{name}imum", result, other)
        else:
            result = Native(type_, name, (result, other))
    return result


def _from_math(frame: Frame, name: str, values: Sequence[Expression]) -> Expression:
    if name not in _MATH:
        known = ", ".join(sorted(_MATH))
        raise RefusalError(f"a kernel has no `math.{name}`; it has {known}")
    if hasattr(math, name) and all(isinstance(v, Constant) and v.type in LITERALS for v in values):
        try:
            result = getattr(math, name)(*(each.value for each in values))  # type: ignore[attr-defined]
            return Constant(type(result).__name__, result)
        except (ArithmeticError, TypeError, ValueError):
            pass  # it gives NaN or infinity, as it does of a variable
    if name == "log" and len(values) == 2:
        return binary(frame, "/", *(_from_math(frame, name, [each]) for each in values))
    _count(f"math.{name}", values, 3 if name == "fma" else 2 if name in _OF_TWO else 1)
    if name in _FROM_INTEGERS or name == "ldexp":
        return _of_integers(frame, name, values)
    has_float = any(is_float(each.type) for each in values)
    if name in _ROUNDINGS and not has_float:
        return unary(frame, "+", values[0])
    type_ = operand_type(*values) if has_float else "float32"
    wide = dtypes.in_register(type_)
    operands = tuple(cast(frame, adopt(frame, each, type_), wide) for each in values)
    if name in _ROUNDINGS:
        whole = Native(wide, name, operands)
        is_long = wide == "float64" and "int64" in frame.unit.machine.features
        rounded = cast(frame, whole, "int64" if is_long else "int32")
        return Rounded(rounded.type, rounded, whole)
    result = _of_floats(frame, name, operands)
    return result if result.type == "bool" else cast(frame, result, type_)


def _of_floats(frame: Frame, name: str, operands: tuple[Expression, ...]) -> Expression:
    machine = frame.unit.machine
    if machine.language == "spirv" and name in _NOT_IN_GLSL:
        raise RefusalError(f"Vulkan has no `math.{name}`; use OpenCL or CUDA", lacks=True)
    if name in _OURS or (machine.language == "spirv" and name in _ELEMENTARY):
        return frame.library(name, *operands)
    return Native("bool" if name.startswith("is") else operands[0].type, name, operands)


def _of_integers(frame: Frame, name: str, values: Sequence[Expression]) -> Expression:
    if any(is_float(each.type) for each in values[name == "ldexp" :]):
        raise RefusalError(f"`math.{name}` takes an integer here; cast it with `np.int32`")
    if name == "ldexp":
        type_ = operand_type(values[0], Constant("float", 0))
        scaled = cast(frame, values[0], dtypes.in_register(type_))
        return cast(frame, frame.library(name, scaled, settled(frame, values[1])), type_)
    return frame.library(name, *(adopt(frame, each, operand_type(*values)) for each in values))


def _raw(frame: Frame, name: str, given: Sequence[Value]) -> Value:
    """What `library/raw.py` describes."""
    match name, given:
        case "width", [Expression(type_) | DType(type_)]:
            return Constant("int", dtypes.bits(type_))
        case "is_signed", [Expression(type_) | DType(type_)]:
            return Constant("bool", dtypes.is_signed(type_))
        case "least" | "most", [DType(type_)]:
            return Constant("int", dtypes.limits(type_)[name == "most"])
        case "has_float64", []:
            return Constant("bool", "float64" in frame.unit.machine.features)
        case "rounds_division", []:
            return Constant("bool", frame.unit.machine.rounds_division)
        case "signed" | "unsigned", [Expression(type_) as value]:
            return Convert(f"{'u' * (name == 'unsigned')}int{dtypes.bits(type_)}", value)
        case "convert", [Expression() as value, DType(type_)]:
            return Convert(type_, value)
        case "bits", [Expression(type_) as value]:
            if type_ == "float64":
                frame.unit.require("int64", "int64")
            return Native(dtypes.unsigned(type_), name, (value,))
        case "from_bits", [Expression(type_) as value]:
            return Native(f"float{dtypes.bits(type_)}", name, (value,))
        case "sqrt" | "floor", [Expression(type_) as value]:
            return Native(type_, name, (value,))
        case "quotient" | "left" | "right", [Expression(type_) as first, Expression() as second]:
            sign = {"quotient": "/", "left": "<<", "right": ">>"}[name]
            return Operation(type_, sign, (first, cast(frame, second, type_)))
        case "load", [Array() as array, Expression() as at]:
            return Load(array.stored, array, at)
        case "store", [Array() as array, Expression() as at, Expression() as value]:
            frame.block.append(Store(array, at, cast(frame, value, array.stored)))
            return None
        case "claim", [Array() as array, Expression() as value]:
            zero = Constant("int", 0)
            old = arrays.atomic(frame, "compare_exchange", [array, zero, zero, value])
            return compare(frame, "==", old, zero)
        case "polynomial", [Expression(type_) as x, tuple() as by_width]:
            terms = by_width[type_ == "float64"]
            assert isinstance(terms, tuple)
            x, (total, *rest) = frame.once(x), (cast(frame, number(t), type_) for t in terms[::-1])
            for term in rest:
                total = Native(type_, "fma", (total, x, term))
            return total
    raise RefusalError(f"`raw.{name}` doesn't take {', '.join(map(title, given))}")
