"""NumPy's basic indexing, and what follows from a view's strides."""

import math
import operator
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from aiogpu._arguments.hosts import MOST_DIMENSIONS, shown
from aiogpu._core import View
from aiogpu._errors import ArgumentError, BadIndexError

V = TypeVar("V", bound=View)
Sizes = tuple[int, ...]

_OVERLAP_STEPS = 10_000  # for an exact answer, which in the worst case takes very long


def packed_strides(shape: Sizes, itemsize: int) -> Sizes:
    return tuple([math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))])


def strides_of(view: View) -> Sizes:
    return view._strides or packed_strides(view._shape, view._dtype.itemsize)


def indexed(view: V, index: Any) -> V:
    whole, itemsize = view._shape, view._dtype.itemsize
    axes = zip(whole, strides_of(view), strict=True)
    start, shape, strides = view._start, [], []
    for item in _one_for_each_axis(index, whole):
        length, stride = (1, 0) if item is None else next(axes)
        if item is None or isinstance(item, slice):
            taken = _range_of(item or slice(None), length, index)
            start += taken.start * stride
            shape.append(len(taken))
            strides.append(stride * taken.step * (len(taken) > 1))
        elif -length <= item < length:
            start += item % length * stride
        else:
            raise BadIndexError(f"index {shown(index)} is outside a buffer of shape {whole}")
    if len(shape) > MOST_DIMENSIONS:
        raise ArgumentError(f"a view has up to {MOST_DIMENSIONS} dimensions")
    size = math.prod(shape) * itemsize
    if not size:
        start = min(start, view._end)
    span = size and itemsize + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    gaps = tuple(strides) if span > size else None
    return view._part(start, start + span, view._dtype, tuple(shape), view._readonly, gaps)


def _one_for_each_axis(index: Any, shape: Sizes) -> list[int | slice | None]:
    """With the new axes among them."""
    given = index if isinstance(index, tuple) else (index,)
    items: list[Any] = [item if item is ... else _basic(item, index) for item in given]
    ellipses = items.count(...)
    left = len(shape) - len(items) + items.count(None) + ellipses
    if left < 0 or ellipses > 1:
        raise BadIndexError(f"a buffer of shape {shape} has no axes for all of {shown(index)}")
    at = items.index(...) if ellipses else len(items)
    return [*items[:at], *[slice(None)] * left, *items[at + 1 :]]


def _basic(item: Any, index: Any) -> Any:
    if item is None or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return operator.index(item)
    raise ArgumentError(
        f"a buffer can't be indexed by {shown(index)}: it takes ints, slices, `...` and None. "
        "Lists, arrays and masks need `ops.take`, a kernel, or a `read` first"
    )


def _range_of(item: slice, length: int, index: Any) -> range:
    try:
        taken = range(*item.indices(length))
    except (TypeError, ValueError):
        taken = range(0, 0, -1)
    if taken.step < 0:
        raise ArgumentError(
            f"a buffer can't be indexed by {shown(index)}: its slices take ints, and a step that "
            "is positive"
        )
    return taken


def boxes(shape: Sizes, strides: Sizes, first: int, end: int) -> Iterator[tuple[int, Sizes]]:
    """Those elements, counted in C order, as a few boxes: each one's offset and shape."""
    while first < end:
        box, offset, inner, is_whole = [], 0, 1, True
        for length, stride in zip(shape[::-1], strides[::-1], strict=True):
            at = first // inner % length
            box.append(min(length - at, (end - first) // inner) if is_whole else 1)
            offset, inner = offset + at * stride, inner * length
            is_whole &= box[-1] == length
        yield offset, tuple(box[::-1])
        first += math.prod(box)


def overlap(first: View, second: View) -> bool:
    """Whether they share a byte, or that is too hard to rule out."""
    if first._memory is not second._memory:
        return False
    spans_meet = max(first._start, second._start) < min(first._end, second._end)
    if not spans_meet or first._strides is second._strides is None:
        return spans_meet
    try:
        return np.shares_memory(_outline(first), _outline(second), _OVERLAP_STEPS)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _outline(view: View) -> np.ndarray:
    """An array with its layout, at an address that must never be read."""
    interface = {
        "shape": view._shape,
        "strides": strides_of(view),
        "typestr": f"|V{view._dtype.itemsize}",
        "data": (4096 + view._start, True),
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
