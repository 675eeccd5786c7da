"""Reading and writing elements, and the arrays that a kernel makes for itself."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from aiogpu._languages.python import dtypes
from aiogpu._languages.python.casts import cast, settled
from aiogpu._languages.python.definitions import DType, RefusalError, Value, title
from aiogpu._languages.python.frame import Frame, constant_integer, number
from aiogpu._languages.python.tree import (
    Array,
    Assign,
    Atomic,
    Constant,
    Convert,
    Count,
    Expression,
    If,
    Load,
    Native,
    Operation,
    Statement,
    Store,
    Variable,
    integer,
    read,
    walk,
)

MOST_PRIVATE_BYTES = 16 << 10  # a CPU driver keeps a whole group's on one stack


@dataclass(frozen=True)
class Element:
    array: Array
    offset: Expression
    is_inside: Expression | None = None  # if the indices are checked

    def once(self, frame: Frame) -> "Element":
        return replace(self, offset=frame.once(self.offset, "at"))


def element(frame: Frame, array: Array, index: Value) -> Element:
    indices = index if isinstance(index, tuple) else (index,)
    if len(indices) != len(array.shape):
        raise RefusalError(
            f"{array.name!r} has {len(array.shape)} dimensions, and so takes that many indices in "
            f"one pair of brackets, not {len(indices)}" + "; write `[()]`" * (not array.shape)
        )
    offset, is_inside = array.start, None
    for axis, given in enumerate(indices):
        at = settled(frame, number(given, "an index"))
        if dtypes.is_float(at.type):
            raise RefusalError(
                f"an index must be an integer, and this is a {at.type}; divide with `//`, or cast "
                "it with `np.int32`. A variable is a float throughout if it is ever given one"
            )
        if frame.checks_indices:
            # In a variable, as GLSL refuses a constant that is out of range.
            kept = Variable("at", dtypes.widened(at.type))
            frame.block.append(Assign(kept, cast(frame, at, kept.type)))
            at = read(kept)
            passed = checked(frame, array.name, axis, at, array.shape[axis])
            is_inside = Operation("bool", "&&", (is_inside, passed)) if is_inside else passed
        elif isinstance(at, Constant) and not frame.definition.is_ours:
            _check_constant(array, axis, int(at.value))
        elif any(isinstance(each, Expression) and "float" in each.type for each in walk([at])):
            at = frame.once(at, "at")  # inside brackets, glslang would let its arithmetic be fused
        offset = _plain("+", offset, _plain("*", _unwrapped(frame, at), array.strides[axis]))
    return Element(array, offset, is_inside)


def load(frame: Frame, place: Element) -> Expression:
    array, type_ = place.array, place.array.type
    value: Expression = Load(array.stored, array, place.offset)
    if array.is_bytewise:
        value = frame.library("load_bytes", array, place.offset, DType(_word(type_)))
        if type_ in ("float32", "float64"):
            value = Native(type_, "from_bits", (value,))
    if value.type != type_ == "float16" and array.space == "argument":
        value = Convert(type_, frame.library("from_half_bits", Convert("uint32", value)))
    elif array.space == "argument" or type_ == "bool":
        value = cast(frame, value, type_)
    elif value.type != type_:
        value = Convert(type_, value)
    if place.is_inside is None:
        return value
    return Operation(type_, "?", (place.is_inside, value, Constant(type_, 0)))


def store(frame: Frame, place: Element, given: Value) -> None:
    array = place.array
    value = cast(frame, number(given, "what is stored"), array.type)
    with frame.nested() as statements:
        if array.type == "float16" and array.space == "argument":
            value = frame.library("to_half_bits", Convert("float32", value))
        if array.is_bytewise:
            if dtypes.is_float(value.type):
                value = Native(_word(value.type), "bits", (value,))
            word = Convert(_word(array.type), value)
            size = Constant("int", dtypes.bits(array.type) // 8)
            frame.library("store_bytes", array, place.offset, word, size)
        else:
            statements.append(Store(array, place.offset, Convert(array.stored, value)))
    _if_inside(frame, place, statements)


def atomic(frame: Frame, operation: str, given: Sequence[Value]) -> Expression:
    array, index, *operands = given
    name = f"lang.atomic_{operation}"
    if not isinstance(array, Array) or array.space == "private":
        raise RefusalError(
            f"`{name}` takes a buffer or a shared array, and then an index, as in "
            f"`{name}(counts, i, 1)`; got {title(array)}"
        )
    type_, is_float = array.type, dtypes.is_float(array.type)
    if dtypes.bits(type_) < 32 or (is_float and operation != "add"):
        kinds = "integers or floats" if operation == "add" else "integers"
        raise RefusalError(f"`{name}` takes {kinds} of 32 or 64 bits; {array.name!r} holds {type_}")
    if array.is_bytewise:
        raise RefusalError(f"`{name}` needs aligned elements, and {array.name!r} has none")
    if dtypes.bits(type_) == 64:
        is_apart = array.space == "shared" and frame.unit.machine.language == "spirv"
        frame.unit.require(f"int64{'_shared' * is_apart}_atomics", f"`{name}` of {type_}")
    values = tuple(frame.once(cast(frame, number(each), type_)) for each in operands)
    place, old = element(frame, array, index), Variable("old", type_)
    _if_inside(frame, place, [Atomic(old, operation, array, place.offset, values)])
    return read(old)


def declare(frame: Frame, space: str, shape: Value, dtype: Value) -> Array:
    """Each place in the source makes one array, however often it is reached."""
    if not isinstance(dtype, DType):
        raise RefusalError(f"`lang.{space}` takes a dtype such as `np.float32`, not {title(dtype)}")
    given = shape if isinstance(shape, tuple) else (shape,)
    sizes = [constant_integer(each, f"each size of a {space} array") for each in given]
    if min(sizes, default=1) < 1:
        raise RefusalError(f"the sizes of a {space} array are positive, not {tuple(sizes)}")
    cast(frame, Constant("int", 0), dtype.name)  # which the device may lack
    stored = dtypes.passed_as(dtype.name)
    strides = tuple(integer(math.prod(sizes[axis + 1 :])) for axis in range(len(sizes)))
    lengths = tuple(Constant("int", each, True) for each in sizes)
    made = Array(space, dtype.name, stored, space, lengths, strides, integer(0), math.prod(sizes))  # type: ignore[arg-type]
    most = MOST_PRIVATE_BYTES if space == "private" else frame.unit.machine.max_local_memory
    if size_of(made) > most:
        raise RefusalError(
            f"this {space} array has {size_of(made):,} bytes, over the limit of {most:,}; make it "
            "smaller, or pass a buffer"
        )
    array = frame.unit.arrays.setdefault((frame, frame.node, dtype, *sizes), made)
    if space == "private":
        at = Variable("at", "int32")
        zeroing: list[Statement] = [Store(array, read(at), Constant(stored, 0))]
        frame.block.append(Count(at, integer(0), integer(array.count), 1, zeroing))
    return array


def size_of(array: Array) -> int:
    return array.count * dtypes.bits(array.stored) // 8


def _word(type_: str) -> str:
    return "uint64" if dtypes.bits(type_) == 64 else "uint32"


def _if_inside(frame: Frame, place: Element, statements: list[Statement]) -> None:
    frame.block += statements if place.is_inside is None else [If(place.is_inside, statements)]


def checked(frame: Frame, name: str, axis: int, at: Expression, length: Expression) -> Expression:
    """Whether the index is in range. If not, that is noted."""
    place = frame.definition.place(frame.node, "")
    site = f"{place.file}:{place.line}\n    {(place.source_line or '').strip()}", name, axis
    number = zlib.crc32(ascii(site).encode()) >> 1 | 1  # a graph's kernels may share a slot
    frame.unit.sites[number] = site
    given = cast(frame, at, dtypes.widened(at.type)), settled(frame, length)
    return frame.library("is_inside", frame.unit.faults, integer(number), *given)


def _check_constant(array: Array, axis: int, at: int) -> None:
    if at < 0:
        raise RefusalError(
            f"indices don't wrap around in a kernel; write `{array.name}.shape[{axis}] - {-at}`"
        )
    if isinstance(length := array.shape[axis], Constant) and at >= length.value:
        raise RefusalError(f"index {at} is outside {array.name!r}, which has {length.value} there")


def _unwrapped(frame: Frame, at: Expression) -> Expression:
    """An index that overflows is out of range anyway. Knowing that, compilers merge neighbours."""
    if isinstance(at, Operation) and at.type == "int32" and at.operator in ("+", "-", "*"):
        return replace(at, operands=tuple(_unwrapped(frame, o) for o in at.operands), wraps=False)
    return cast(frame, at, "int32")


def _plain(sign: str, left: Expression, right: Expression) -> Expression:
    neutral = 1 if sign == "*" else 0
    for one, other in ((left, right), (right, left)):
        if isinstance(one, Constant) and one.value == neutral:
            return other
    return Operation("int32", sign, (left, right), False)
