"""Axes and strides. Each kernel takes a fixed number of axes, so an operand's are merged to fit."""

import operator
from collections.abc import Sequence
from typing import Any

from aiogpu._arguments.indexing import Sizes
from aiogpu._errors import ArgumentError, BadIndexError
from aiogpu.ops._plans import Array

GROUP = 256  # work-items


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
    axes = tuple([axis_of(name, a, ndim) for a in (axis if isinstance(axis, tuple) else (axis,))])
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"{name}: {axis} names an axis twice")
    return axes


def along(name: str, array: Array, axis: Any) -> tuple[Sizes, Sizes, int]:
    """For a result with an element for each: the array's axes, the result's shape, and its axis."""
    if axis is None:
        return tuple(range(array.ndim)), (array.size,), 0
    number = axis_of(name, axis, array.ndim)
    return (number,), array.shape, number


def permuted(array: Array, axes: Sequence[int]) -> Array:
    return array.laid_out([array.shape[a] for a in axes], [array.strides[a] for a in axes])


def broadcast(array: Array, shape: Sizes) -> Array:
    own = [stride * (length > 1) for length, stride in zip(array.shape, array.strides, strict=True)]
    return array.laid_out(shape, (*[0] * (len(shape) - len(own)), *own))


def merged(*arrays: Array) -> list[Array]:
    """Arrays of one shape, with the fewest axes that run through them all in the same order."""
    axes: list[list[int]] = []
    for length, *strides in zip(arrays[0].shape, *(each.strides for each in arrays), strict=True):
        if length == 1:
            continue
        if axes and axes[-1][1:] == [each * length for each in strides]:
            length *= axes.pop()[0]
        axes.append([length, *strides])
    shape, *each_ones = zip(*(axes or [[1, *[0] * len(arrays)]]), strict=True)
    return [array.laid_out(shape, own) for array, own in zip(arrays, each_ones, strict=True)]


def padded(array: Array, ndim: int) -> Array:
    """With more axes in front."""
    more = ndim - array.ndim
    return array.laid_out((*[1] * more, *array.shape), (*[0] * more, *array.strides))


def around(array: Array, axes: Sizes) -> tuple[list[int], list[int]]:
    """The other axes: those before the first of these, and the rest."""
    others = [axis for axis in range(array.ndim) if axis not in axes]
    split = sum(axis < min(axes, default=0) for axis in others)
    return others[:split], others[split:]


def as_rows(array: Array, axes: Sizes) -> Array | None:
    """With three axes: two for those `around`, and the last for `axes`. None if it can't be."""
    parts = [merged(permuted(array, chosen))[0] for chosen in (*around(array, axes), axes)]
    if any(part.ndim > 1 for part in parts):
        return None
    return array.laid_out([part.shape[0] for part in parts], [part.strides[0] for part in parts])
