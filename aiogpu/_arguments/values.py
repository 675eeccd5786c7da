"""Converts Python and NumPy values to a kernel's declared types. Nothing is reinterpreted."""

import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from aiogpu._arguments import layouts
from aiogpu._arguments.hosts import shown
from aiogpu._core import LEFT_OUT, View
from aiogpu._languages.signature import Type

MAX_BYTES = 1 << 24  # of an array in a value. It is copied at the call, on the loop

_CODES = {
    "i1": "b", "u1": "B", "i2": "h", "u2": "H", "i4": "i", "u4": "I", "i8": "q", "u8": "Q",
    "f2": "e", "f4": "f", "f8": "d",
}  # fmt: skip
_INTEGERS = (int, np.integer, np.bool_)
_NUMBERS = (*_INTEGERS, float, np.floating)
_COMPLEX_MEMBERS = (["real", "imag"], ["re", "im"], ["r", "i"], ["x", "y"])


Addresses = Callable[[View, Type], int] | None  # gives a buffer's, for a value of that type


class Misfit(Exception):
    """Says how a value differs from its type. The caller adds the kernel and the argument."""


def describe(value: Any) -> str:
    if isinstance(value, View) and (kind := value._kind) is not None:
        layers = f" with {value._shape[0]} layers" * kind.layered
        return f"a {kind.dimensions}-D image of {kind.format.name}{layers}"
    if isinstance(value, View):
        return f"a buffer of {value._dtype}"
    if isinstance(value, np.ndarray):
        return f"a NumPy array of {value.dtype} and shape {value.shape}"
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    return f"{type(value).__name__} {shown(value)}"


def _scalar(value: Any, kind: Type) -> int | float:
    if isinstance(value, np.ndarray) and not value.shape:
        value = value[()]
    is_float = kind.dtype[0] == "f"
    if not isinstance(value, _NUMBERS if is_float else _INTEGERS):
        cure = "; convert it with int()" if isinstance(value, _NUMBERS) else ""
        raise Misfit(f"expects {kind.name}, got {describe(value)}{cure}")
    try:
        number = float(value) if is_float else int(value)
        struct.pack("=" + _CODES[kind.dtype], number)
    except (struct.error, OverflowError):
        raise Misfit(f"expects {kind.name}, and {describe(value)} is out of its range") from None
    return number


def pack(value: Any, kind: Type, addresses: Addresses = None) -> bytes:
    out = bytearray(kind.size)
    if value is not LEFT_OUT:
        _pack_into(out, 0, value, kind, addresses)
    return bytes(out)


def holds(dtype: np.dtype[Any], element: Type) -> bool:
    """Whether a buffer of this dtype can stand for an array of this type."""
    if element.kind in ("opaque", "struct") or element.dtype in ("i1", "u1"):
        return True
    if element.kind == "array":
        assert element.element is not None
        if dtype.kind == "V":
            inner = layouts.innermost(element)
            if inner.kind != "scalar" and dtype.itemsize == inner.size:
                return True  # rows of structs, with a record for each struct
            return dtype.itemsize == element.size and all(
                holds(dtype[name].base, element.element) for name in dtype.names or ()
            )
        if dtype.kind == "c" and element.count % 2 == 0:
            dtype = np.dtype(f"f{dtype.itemsize // 2}")
        return holds(dtype, element.element)
    kinds = "f" if element.dtype[0] == "f" else "iu"
    return dtype.kind in kinds and dtype.itemsize == int(element.dtype[1:])


def is_padded(element: Type) -> bool:
    """Whether an array of these has gaps, as one of `float3` or a std140 one of `float` has."""
    count, number = _numbers(element)
    return bool(number.dtype) and count * int(number.dtype[1:]) < element.size


def dtype_for(element: Type) -> str:
    """What to call the dtype of a buffer of these, whose own name may be a typedef's."""
    code = _numbers(element)[1].dtype
    return str(np.dtype(code)) if code else f"records of {element.size} bytes"


def _numbers(element: Type) -> tuple[int, Type]:
    """How many of what it is made of, through all of its array dimensions."""
    count = 1
    while element.element is not None:
        count, element = count * element.count, element.element
    return count, element


def _pack_into(out: bytearray, offset: int, value: Any, kind: Type, addresses: Addresses) -> None:
    if isinstance(value, np.ndarray | np.void) and value.nbytes > MAX_BYTES:
        raise Misfit(
            f"expects {kind.name}, got {describe(value)}, and a value has at most "
            f"{MAX_BYTES:,} bytes; upload it with `await gpu.array(...)`"
        )
    if value is None and (kind.address or (addresses and _is_address(kind))):
        return
    if addresses and isinstance(value, View) and _is_address(kind):
        struct.pack_into("=Q", out, offset, addresses(value, kind))
    elif (raw := _as_laid_out(value, kind)) is not None:
        out[offset : offset + len(raw)] = raw
    elif kind.kind == "scalar":
        struct.pack_into("=" + _CODES[kind.dtype], out, offset, _scalar(value, kind))
    elif kind.kind == "array":
        assert kind.element is not None
        for index, item in enumerate(_items(value, kind)):
            _pack_into(out, offset + index * kind.stride, item, kind.element, addresses)
    elif kind.kind == "struct":
        for member, item in zip(kind.members, _members(value, kind), strict=True):
            try:
                _pack_into(out, offset + member.offset, item, member.type, addresses)
            except Misfit as misfit:
                raise Misfit(f"member {member.name!r} {misfit}") from None
    elif isinstance(value, bytes) and len(value) == kind.size > 0:
        out[offset : offset + kind.size] = value
    elif kind.dtype:  # a complex number
        half = kind.size // 2
        part = Type("scalar", kind.name, half, f"f{half}")
        number = value[()] if isinstance(value, np.ndarray) and not value.shape else value
        pair = (number, 0) if isinstance(number, _NUMBERS) else number
        _pack_into(out, offset, pair, Type("array", kind.name, kind.size, "", part, 2, half), None)
    else:
        cure = "pass it in a buffer instead"
        if kind.size:
            cure = f"pass exactly {kind.size} bytes, as `bytes` such as an array's `tobytes()`"
        raise Misfit(f"has type {kind.name}, whose layout aiogpu can't tell; {cure}")


def _is_address(kind: Type) -> bool:
    """Shaders also take an address as a `uint64_t` or a `uvec2`."""
    return kind.size == 8 and (kind.element or kind).dtype in ("u4", "u8")


def _as_laid_out(value: Any, kind: Type) -> bytes | None:
    """The bytes of a padded array or a union that was made with `kernel.parameters`."""
    if kind.kind == "opaque" and isinstance(value, np.void | np.ndarray):
        fits = value.dtype == np.dtype((np.void, kind.size)) and not value.shape and kind.size
        return value.tobytes() if fits else None
    if kind.kind != "array" or not isinstance(value, np.ndarray) or value.ndim < 2:
        return None
    dtype, counts, inner = layouts.laid_out(kind), [], kind
    while inner.element is not None:
        counts.append(inner.count)
        inner = inner.element
    fits = (value.dtype, value.shape) == (dtype.base, dtype.shape) and dtype.shape != tuple(counts)
    return value.tobytes() if fits else None


def _items(value: Any, kind: Type) -> list[Any]:
    items = None
    if isinstance(value, np.ndarray) and not value.shape:
        value = value[()]
    if isinstance(value, complex | np.complexfloating):
        items = [value.real, value.imag]
    elif isinstance(value, np.void) and value.dtype.names:
        items = [value[name] for name in value.dtype.names if not name.startswith("padding")]
    elif isinstance(value, tuple | list | np.ndarray) and len(value) == kind.count:
        items = list(value)
    if items is None or len(items) != kind.count:
        raise Misfit(f"expects {kind.name}, as a tuple of {kind.count}, got {describe(value)}")
    return items


def _members(value: Any, kind: Type) -> list[Any]:
    names = [member.name for member in kind.members]
    if isinstance(value, np.ndarray) and not value.shape:
        value = value[()]
    if isinstance(value, np.void) and value.dtype.names:
        value = {name: value[name] for name in value.dtype.names}
    if isinstance(value, complex | np.complexfloating) and names in _COMPLEX_MEMBERS:
        return [value.real, value.imag]
    if isinstance(value, Mapping):
        if set(value) != set(names):
            raise Misfit(f"expects {kind.name} with members {names}, got {list(value)}")
        return [value[name] for name in names]
    if isinstance(value, tuple | list) and len(value) == len(names):
        return list(value)
    raise Misfit(
        f"expects {kind.name}, as a record, dict or tuple of {names}, got {describe(value)}"
    )
