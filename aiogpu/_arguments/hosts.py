"""Host arrays: what users pass in, and copying a range of one whatever its strides."""

import inspect
import math
import operator
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from aiogpu._backends.images import Format
from aiogpu._core import Handle, View
from aiogpu._errors import ArgumentError

MOST_DIMENSIONS = 32
_MAX_RECORD = 1 << 20
_NUMBERS = [np.dtype(code) for code in "?bBhHiIlLqQefdFD"]
# The usual names for the usual dtypes, which need no checking.
_PLAIN = {key: np.dtype(key) for d in _NUMBERS for key in (d.name, d.str[1:], d.type, d)}
_HASHABLE = frozenset(map(type, [*_PLAIN, *_NUMBERS]))


def shown(value: object) -> str:
    """For a message. An int of thousands of digits has no `repr`, and a device array's waits."""
    if _is_on_a_device(value):
        return "on a device"
    try:
        return f"{value!r:.80}"
    except ValueError:
        return "something too large to show"


def cure_for(value: object) -> str:
    """For a message about something that was given in a buffer's place."""
    if inspect.iscoroutine(value) or isinstance(value, Handle):
        return "; `await` it first"
    if _is_on_a_device(value):
        return "; make a buffer of it with `gpu.adopt(...)`"
    return "; upload it with `await gpu.array(...)`" if isinstance(value, np.ndarray) else ""


def _is_on_a_device(value: Any) -> bool:
    """Whether it is an array of pyopencl's, PyTorch's or CuPy's."""
    return _is_pyopencls(value) or (
        hasattr(type(value), "__cuda_array_interface__") and bool(getattr(value, "is_cuda", True))
    )


def _is_pyopencls(value: object) -> bool:
    return hasattr(type(value), "with_queue")


def check_layout(shape: Any, dtype: Any) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    """A new array's shape, dtype and bytes."""
    checked = _PLAIN.get(dtype) if type(dtype) in _HASHABLE else None
    if type(shape) is tuple and len(shape) == 1 and type(shape[0]) is int:
        shape = shape[0]
    if type(shape) is int and shape > 0 and checked is not None:
        return (shape,), checked, shape * checked.itemsize
    sizes, checked = check_shape(shape), check_dtype(dtype)
    return sizes, checked, math.prod(sizes) * checked.itemsize or check_empty(sizes, checked)


def check_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else (shape,)))
    except TypeError:
        raise ArgumentError(f"a shape is an int or a tuple of ints, not {shown(shape)}") from None
    if sizes and (min(sizes) < 0 or len(sizes) > MOST_DIMENSIONS):
        raise ArgumentError(f"a shape has up to 32 sizes, none of them negative; got {sizes}")
    return sizes


def check_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    """The bytes of an empty array. No memory limit guards its other sizes, but NumPy has one."""
    if math.prod(filter(None, shape)) * dtype.itemsize > sys.maxsize:
        raise ArgumentError(
            f"shape {shape} is too large for a NumPy array of {dtype}, empty though it is: "
            f"its other sizes may come to at most {sys.maxsize:,} bytes"
        )
    return 0


def check_dtype(dtype: Any) -> np.dtype[Any]:
    """The dtype as a device holds it: in native byte order."""
    try:
        if dtype is None:
            raise TypeError
        checked: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError):
        raise ArgumentError(f"{dtype!r} is not a dtype; use one such as 'f4' or np.int32") from None
    if checked.kind not in "biufcV" or checked.hasobject or checked.shape or not checked.itemsize:
        raise ArgumentError(
            f"a device can't hold dtype {checked}; use numbers, or records of numbers"
        )
    if checked.itemsize > _MAX_RECORD:
        raise ArgumentError(f"a record has at most {_MAX_RECORD:,} bytes; use more dimensions")
    # `isnative` doesn't look into the arrays of a record.
    return checked if checked.isnative and checked.kind != "V" else checked.newbyteorder("=")


class _Exporter:
    """NumPy 1 looks for `__dlpack__` on the type, where a proxy or a namespace doesn't have it."""

    def __init__(self, host: Any) -> None:
        self._host = host

    def __dlpack__(self, **options: Any) -> Any:
        return self._host.__dlpack__(**options)


def as_array(host: Any) -> np.ndarray:
    if type(host) is np.ndarray:
        return host
    if isinstance(host, np.ma.MaskedArray):
        raise ArgumentError("a device can't hold a mask; pass `array.filled(value)`")
    if _is_pyopencls(host):  # NumPy would fetch each of its elements
        raise ArgumentError(f"this {type(host).__name__} is on a device{cure_for(host)}")
    try:
        if isinstance(host, View):
            return np.asarray(host)  # which it refuses, with the cure
        if isinstance(host, bytes):
            return np.frombuffer(host, np.uint8)
        if hasattr(host, "__dlpack__") and not isinstance(host, np.ndarray):
            return np.from_dlpack(_Exporter(host))
        return np.asarray(host)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise ArgumentError(
            f"this {type(host).__name__} can't be read as an array on the host ({error}); "
            "pass a NumPy array, a regular list or a CPU tensor. `gpu.adopt` takes one on a device"
        ) from error


def as_contents(host: Any, view: View) -> np.ndarray:
    """`host`, checked as the new contents of a buffer or an image."""
    array = _as_array_for(host, view._dtype)
    check_match(array, view, "the array")
    return array


def as_castable(host: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """An array is left as it is, to be cast piece by piece while it is uploaded."""
    array = _as_array_for(host, dtype)
    given = array.dtype
    if "V" in (given.kind, dtype.kind):
        fits = given.names == dtype.names and np.can_cast(given, dtype, "same_kind")
    else:
        fits = given.kind in "biuf" or given.kind == dtype.kind
    if not fits:
        raise ArgumentError(f"an array of {given} can't be cast to {dtype}; convert it yourself")
    return array


def _as_array_for(host: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """Python numbers are converted."""
    if isinstance(host, list | tuple | int | float | complex) and not isinstance(host, np.generic):
        return convert(host, dtype)
    return as_array(host)


def check_match(array: np.ndarray, view: View, name: str) -> None:
    shape, dtype, is_image = view._shape, view._dtype, view._kind is not None
    if array.dtype != dtype and array.dtype.newbyteorder("=") != dtype:
        cure = scale_of(view._kind.format) if is_image else ", or use `buffer.view(dtype)`"
        raise ArgumentError(
            f"{name} has dtype {array.dtype} but the {'image' if is_image else 'buffer'} has "
            f"{dtype}; convert it with `astype`{cure}"
        )
    if array.shape != shape and is_image:
        cure = ""
        if array.shape == shape[:-1] and view._kind.dimensions == 3 and shape[-2] <= 4:
            cure = ". It is 3-D: leave the channels out of the shape that `gpu.image` is given"
        elif array.shape[-1:] == (3,) and shape[-1] == 4:
            cure = ". Pad RGB to RGBA"
        raise ArgumentError(
            f"{name} has shape {array.shape} but this {view._kind.format.name} image takes "
            f"{shape}: any layers first, and channels last where there are several{cure}"
        )
    if array.shape != shape:
        raise ArgumentError(
            f"{name} has shape {array.shape} but the buffer has {shape}; reshape or slice one"
        )


def scale_of(format: Format) -> str:
    """The end of a message about numbers that don't suit an image."""
    if "norm" not in format.encoding or not format.bits:
        return ""
    return f". In {format.name}, {np.iinfo(format.dtype).max} stands for 1.0, so scale it first"


def convert(value: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """Numbers as `dtype`, unless that would change more than a float's rounding."""
    try:
        with np.errstate(over="raise", invalid="raise"):
            if dtype.kind == "V":
                if dtype.names:  # NumPy truncates and parses, so each field is checked by itself
                    given = np.array(value, [(n, object, dtype[n].shape) for n in dtype.names])
                    for name in dtype.names:
                        convert(given[name].tolist(), dtype[name].base)
                return np.array(value, dtype)
            given = np.asarray(value)
            allowed = {"b": "biu", "i": "biu", "u": "biu", "f": "biuf", "c": "biufc"}[dtype.kind]
            if given.dtype.kind in allowed or not given.size:
                converted = given.astype(dtype)
                if dtype.kind in "fc" or np.array_equal(converted, given):
                    return converted
    except (TypeError, ValueError, ArithmeticError):
        pass
    raise ArgumentError(f"{shown(value)} does not fit dtype {dtype}; convert it yourself")


def copy_fields(target: np.ndarray, source: np.ndarray) -> None:
    """Leaves the padding alone, which NumPy may copy along with records of one dtype."""
    for name in target.dtype.names or ():
        copy_fields(target[name], source[name])
    if target.dtype.names is None:
        target[...] = source


def copy_range(array: np.ndarray, start: int, flat: np.ndarray, into_array: bool) -> None:
    """Copies between `flat` and as many elements of `array`, in C order, from `start`."""
    done = 0
    for part in _parts(array, start, start + flat.size):
        other = flat[done : done + part.size].reshape(part.shape)
        if part.dtype == other.dtype and part.dtype.kind == "V":
            # Records would be copied field by field, which is slow and leaves the padding out.
            raw = np.dtype((np.void, part.dtype.itemsize))
            part, other = part.view(raw), other.view(raw)
        target, source = (part, other) if into_array else (other, part)
        np.copyto(target, source, casting="unsafe")  # for `gpu.array(host, dtype)`
        done += part.size


def _parts(array: np.ndarray, start: int, end: int) -> Iterator[np.ndarray]:
    if array.ndim <= 1 or array.flags.c_contiguous:
        yield (array if array.ndim == 1 else array.reshape(-1))[start:end]
        return
    row = math.prod(array.shape[1:])
    first, last = -(-start // row), end // row
    if first > last:
        yield from _parts(array[last], start - last * row, end - last * row)
        return
    if start < first * row:
        yield from _parts(array[first - 1], start % row, row)
    if first < last:
        yield array[first:last]
    if last * row < end:
        yield from _parts(array[last], 0, end % row)
