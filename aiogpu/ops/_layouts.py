"""Axes and strides. Each kernel takes a fixed number of axes, so an operand's are merged to fit."""

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from aiogpu._api.buffer import Buffer
from aiogpu._arguments.indexing import Sizes, packed_strides, strides_of
from aiogpu._errors import ArgumentError, BadIndexError

GROUP = 256  # work-items
Layout = tuple[Sizes, Sizes | None]  # a shape, and its strides unless it is contiguous


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def axis_of(name: str, axis: Any, ndim: int) -> int:
    try:
        number = operator.index(axis)
    except TypeError:
        raise ArgumentError(f"{name}: an axis is an int, not {axis!r:.60}") from None
    if not -ndim <= number < ndim:
        raise BadIndexError(f"{name}: a buffer of {ndim} dimensions has no axis {number}")
    return number % ndim


def axes_of(name: str, axis: Any, ndim: int) -> Sizes:
    if axis is None:
        return tuple(range(ndim))
    given = axis if isinstance(axis, tuple | list) else (axis,)
    axes = tuple([axis_of(name, each, ndim) for each in given])
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"{name}: {axis} names an axis twice")
    return axes


def laid_out(buffer: Buffer, layout: Layout, readonly: bool = True) -> Buffer:
    """The same bytes. Unlike a user's, these strides may be in any order, or 0."""
    return buffer._part(buffer._start, buffer._end, buffer._dtype, layout[0], readonly, layout[1])


def layout_of(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Layout:
    shape = tuple(shape)
    triples = zip(shape, strides, packed_strides(shape, itemsize), strict=True)
    is_packed = all(length == 1 or own == packed for length, own, packed in triples)
    return shape, None if is_packed else tuple(strides)


def permuted(buffer: Buffer, axes: Sequence[int]) -> Buffer:
    strides, shape = strides_of(buffer), [buffer._shape[each] for each in axes]
    layout = layout_of(shape, [strides[each] for each in axes], buffer._dtype.itemsize)
    return laid_out(buffer, layout, buffer._readonly)


def broadcast_strides(buffer: Buffer, shape: Sizes) -> Sizes:
    pairs = zip(buffer._shape, strides_of(buffer), strict=True)
    own = [stride * (length > 1) for length, stride in pairs]
    return (*[0] * (len(shape) - len(own)), *own)


@lru_cache(4096)
def merged(shape: Sizes, *arrays: Sizes) -> tuple[Sizes, ...]:
    """The fewest axes that run through these arrays in the same order: a shape, then strides."""
    axes: list[list[int]] = []
    for length, *strides in zip(shape, *arrays, strict=True):
        if length == 1:
            continue
        if axes and axes[-1][1:] == [each * length for each in strides]:
            length *= axes.pop()[0]
        axes.append([length, *strides])
    return tuple(zip(*(axes or [[1, *[0] * len(arrays)]]), strict=True))


@lru_cache(4096)
def as_rows(shape: Sizes, strides: Sizes | None, itemsize: int, axes: Sizes) -> Layout | None:
    """Three axes: for those before `axes`, for the rest, and for `axes`. None if it can't be."""
    strides = strides or packed_strides(shape, itemsize)

    def of(chosen: Sequence[int]) -> tuple[Sizes, ...]:
        return merged(tuple(shape[a] for a in chosen), tuple(strides[a] for a in chosen))

    # Split at the row, so that arrays of one shape get the same three.
    others = [axis for axis in range(len(shape)) if axis not in axes]
    split = sum(axis < min(axes, default=0) for axis in others)
    parts = of(others[:split]), of(others[split:]), of(axes)
    if any(len(lengths) > 1 for lengths, _ in parts):
        return None
    return layout_of([part[0][0] for part in parts], [part[1][0] for part in parts], itemsize)


def count_of(shape: Sizes, axes: Sizes) -> int:
    return math.prod([shape[axis] for axis in axes])
