"""Sums and extremes along axes. A long row takes several launches, each on the last's results."""

import builtins
import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from aiogpu import lang
from aiogpu._api.allocating import empty
from aiogpu._api.buffer import Buffer
from aiogpu._api.python_kernel import PythonKernel, kernel
from aiogpu._arguments.indexing import Sizes
from aiogpu._errors import ArgumentError
from aiogpu.ops._copying import delivered, rows_of
from aiogpu.ops._lanes import BATCH, add, combined, place, split, spread_over, total_type, wide_type
from aiogpu.ops._layouts import GROUP, axes_of, axis_of, count_of, laid_out
from aiogpu.ops._operands import Operand, operand, target_for

Axis = int | tuple[int, ...] | None
_INDEX, _PLACE = np.dtype("i8"), np.dtype("i4")


async def sum(
    x: Operand, axis: Axis = None, *, out: Operand | None = None, keepdims: bool = False
) -> Buffer:
    """Added pairwise. Integers give 64 bits."""
    return await _reduce("sum", x, axis, out, keepdims)


async def mean(
    x: Operand, axis: Axis = None, *, out: Operand | None = None, keepdims: bool = False
) -> Buffer:
    """Integers give float64, and no elements give NaN."""
    return await _reduce("mean", x, axis, out, keepdims)


async def min(
    x: Operand, axis: Axis = None, *, out: Operand | None = None, keepdims: bool = False
) -> Buffer:
    """NaN if there is one."""
    return await _reduce("min", x, axis, out, keepdims)


async def max(
    x: Operand, axis: Axis = None, *, out: Operand | None = None, keepdims: bool = False
) -> Buffer:
    """NaN if there is one."""
    return await _reduce("max", x, axis, out, keepdims)


async def argmin(
    x: Operand, axis: int | None = None, *, out: Operand | None = None, keepdims: bool = False
) -> Buffer:
    """The index of the first NaN, or else of the first of the least, as an int64."""
    return await _reduce("argmin", x, axis, out, keepdims)


async def argmax(
    x: Operand, axis: int | None = None, *, out: Operand | None = None, keepdims: bool = False
) -> Buffer:
    """The index of the first NaN, or else of the first of the greatest, as an int64."""
    return await _reduce("argmax", x, axis, out, keepdims)


async def _reduce(name: str, x: Operand, axis: Axis, out: Operand | None, keepdims: bool) -> Buffer:
    source, finds = await operand(name, x), name.startswith("arg")
    if finds and axis is not None:
        axis_of(name, axis, source.ndim)
    axes = tuple(sorted(axes_of(name, axis, len(source._shape))))
    shape, count, dtype = _result(name, source._shape, source._dtype, axes, bool(keepdims))
    target = await target_for(name, out, shape, dtype, source)
    if not count:
        target.fill(math.nan if name == "mean" else 0)
    elif 0 not in shape:
        rows = await rows_of(source, axes)
        await (_find(name, rows, target) if finds else reduce_rows(name, rows, target))
    return target if out is None else await delivered(target, out)


@lru_cache(4096)
def _result(
    name: str, shape: Sizes, dtype: np.dtype[Any], axes: Sizes, keepdims: bool
) -> tuple[Sizes, int, np.dtype[Any]]:
    count = count_of(shape, axes)
    if not count and name not in ("sum", "mean"):
        raise ArgumentError(f"{name}: a buffer of shape {shape} has no elements along {axes}")
    kept = [1 if at in axes else n for at, n in enumerate(shape) if keepdims or at not in axes]
    if name == "mean" and dtype.kind != "f":
        dtype = np.dtype("f8")
    return (
        tuple(kept),
        count,
        {"sum": total_type(dtype), "argmin": _INDEX, "argmax": _INDEX}.get(name, dtype),
    )


async def reduce_rows(name: str, rows: Buffer, target: Buffer) -> None:
    """Into a contiguous buffer with an element for each row."""
    wide, count = wide_type(target._dtype), rows._shape[2]
    reducing = reducer(name, wide)
    while (spread := spread_over(rows)).parts > 1:
        partial = await empty(rows._engine, (*rows._shape[:2], spread.parts), wide)
        reducing(spread.size, rows, partial, 1, *spread[1:], local=GROUP)
        rows = partial.readonly()
    results = laid_out(target, ((*rows._shape[:2], 1), None), False)
    reducing(spread.size, rows, results, count, *spread[1:], local=GROUP)


@cache
def reducer(name: str, dtype: np.dtype[Any]) -> PythonKernel:
    combine: Callable[[Any, Any], Any] = {"min": builtins.min, "max": builtins.max}.get(name, add)
    adds, divides, wide = combine is add, name == "mean", dtype.type

    def batch(x: Any, p: int, q: int, first: int, lanes: int) -> Any:
        last = x.shape[2] - 1
        total = wide(x[p, q, builtins.min(first, last)])
        if adds and first > last:
            total = 0
        for k in range(1, BATCH):
            value = wide(x[p, q, builtins.min(first + k * lanes, last)])
            total = combine(total, 0 if adds and first + k * lanes > last else value)
        return total

    def reduce(
        x: Any, out: Any, count: int, lanes: int, across: bool, batches: int, parts: int
    ) -> None:
        row, part, lane, gap = place(lanes, across, parts)
        p, q = split(row, x)
        first = part * batches * BATCH * lanes + lane
        total = batch(x, p, q, first, lanes)
        for k in range(1, batches):
            total = combine(total, batch(x, p, q, first + k * BATCH * lanes, lanes))
        total = combined(combine, total, lang.shared(GROUP, wide), lane, lanes, gap)
        if lane == 0 and row < x.shape[0] * x.shape[1]:
            out[p, q, part] = total / count if divides else total

    reduce.__name__ = name
    return kernel(reduce)


async def _find(name: str, rows: Buffer, target: Buffer) -> None:
    places = None
    while True:
        spread = spread_over(rows)
        shape = (*rows._shape[:2], spread.parts)
        finding = _finder(name, places is not None, spread.parts == 1)
        if spread.parts == 1:
            found = laid_out(target, (shape, None), False)
            finding(spread.size, rows, places or rows, found, found, *spread[1:], local=GROUP)
            return
        best, found = [await empty(rows._engine, shape, each) for each in (rows._dtype, _PLACE)]
        finding(spread.size, rows, places or rows, best, found, *spread[1:], local=GROUP)
        rows, places = best.readonly(), found.readonly()


@cache
def _finder(name: str, has_places: bool, is_last: bool) -> PythonKernel:
    wants_least = name == "argmin"

    def beats(value: Any, at: int, other: Any, other_at: int) -> Any:
        if value != value or other != other:
            return value != value and (other == other or at < other_at)
        return at < other_at if value == other else (value < other) == wants_least

    def find(
        x: Any,
        places: Any,
        best: Any,
        found: Any,
        lanes: int,
        across: bool,
        batches: int,
        parts: int,
    ) -> None:
        row, part, lane, gap = place(lanes, across, parts)
        p, q = split(row, x)
        first, last = part * batches * BATCH * lanes + lane, x.shape[2] - 1
        at = builtins.min(first, last)
        value = x[p, q, at]
        for batch in range(batches):
            for k in range(BATCH):
                other_at = builtins.min(first + (batch * BATCH + k) * lanes, last)
                other = x[p, q, other_at]
                if beats(other, other_at, value, at):
                    value, at = other, other_at
        values, ats = lang.shared(GROUP, x.dtype), lang.shared(GROUP, np.int32)
        own, half = lang.local_index(), lanes >> 1
        values[own], ats[own] = value, at
        while half > 0:
            lang.barrier()
            if lane < half and beats(values[own + half * gap], ats[own + half * gap], value, at):
                value, at = values[own + half * gap], ats[own + half * gap]
                values[own], ats[own] = value, at
            half >>= 1
        if lane == 0 and row < x.shape[0] * x.shape[1]:
            found[p, q, part] = places[p, q, at] if has_places else at
            if not is_last:
                best[p, q, part] = value

    find.__name__ = name
    return kernel(find)
