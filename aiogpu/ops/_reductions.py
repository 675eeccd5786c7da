"""Sums and extremes along axes. A long row takes several launches, each on the last's results."""

import builtins
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from aiogpu import lang
from aiogpu._api.buffer import Buffer
from aiogpu._api.python_kernel import PythonKernel, kernel
from aiogpu._errors import ArgumentError
from aiogpu.ops._copying import rows_of
from aiogpu.ops._lanes import BATCH, add, combined, place, split, spread_over, total_type, wide_type
from aiogpu.ops._layouts import GROUP, axes_of, axis_of
from aiogpu.ops._plans import Array, Plan
from aiogpu.ops._running import Operand, perform

Axis = int | tuple[int, ...] | None


async def sum(
    x: Operand, axis: Axis = None, *, out: Operand | None = None, keepdims: bool = False
) -> Buffer:
    """Added pairwise. Integers give 64 bits."""
    return await perform("sum", _reduce, (x,), out, axis, keepdims)


async def mean(
    x: Operand, axis: Axis = None, *, out: Operand | None = None, keepdims: bool = False
) -> Buffer:
    """Integers give float64, and no elements give NaN."""
    return await perform("mean", _reduce, (x,), out, axis, keepdims)


async def min(
    x: Operand, axis: Axis = None, *, out: Operand | None = None, keepdims: bool = False
) -> Buffer:
    """NaN if there is one."""
    return await perform("min", _reduce, (x,), out, axis, keepdims)


async def max(
    x: Operand, axis: Axis = None, *, out: Operand | None = None, keepdims: bool = False
) -> Buffer:
    """NaN if there is one."""
    return await perform("max", _reduce, (x,), out, axis, keepdims)


async def argmin(
    x: Operand, axis: int | None = None, *, out: Operand | None = None, keepdims: bool = False
) -> Buffer:
    """The index of the first NaN, or else of the first of the least, as an int64."""
    return await perform("argmin", _reduce, (x,), out, axis, keepdims)


async def argmax(
    x: Operand, axis: int | None = None, *, out: Operand | None = None, keepdims: bool = False
) -> Buffer:
    """The index of the first NaN, or else of the first of the greatest, as an int64."""
    return await perform("argmax", _reduce, (x,), out, axis, keepdims)


def _reduce(plan: Plan, x: Array, axis: Any, keepdims: bool) -> None:
    name, finds = plan.name, plan.name.startswith("arg")
    if finds and axis is not None:
        axis_of(name, axis, x.ndim)
    axes = tuple(sorted(axes_of(name, axis, x.ndim)))
    is_empty = any(not x.shape[each] for each in axes)
    if is_empty and name not in ("sum", "mean"):
        raise ArgumentError(f"{name}: a buffer of shape {x.shape} has no elements along {axes}")
    kept = [1 if at in axes else n for at, n in enumerate(x.shape) if keepdims or at not in axes]
    dtypes = {"sum": total_type(x.dtype), "mean": x.dtype if x.dtype.kind == "f" else "f8"}
    target = plan.output(tuple(kept), "i8" if finds else dtypes.get(name, x.dtype))
    if is_empty:
        plan.fill(target, math.nan if name == "mean" else 0)
    elif target.size:
        (_find if finds else reduce_rows)(plan, name, rows_of(plan, x, axes), target)


def reduce_rows(plan: Plan, name: str, rows: Array, target: Array) -> None:
    """Into a contiguous array with an element for each row."""
    wide, count = wide_type(target.dtype), rows.shape[2]
    reducing = reducer(name, wide)
    while (spread := spread_over(rows)).parts > 1:
        partial = plan.empty((*rows.shape[:2], spread.parts), wide)
        plan.launch(reducing, spread.size, rows, partial, 1, *spread[1:], local=GROUP)
        rows = partial.as_input()
    results = target.laid_out((*rows.shape[:2], 1))
    plan.launch(reducing, spread.size, rows, results, count, *spread[1:], local=GROUP)


@cache
def reducer(name: str, dtype: np.dtype[Any]) -> PythonKernel:
    combine: Callable[[Any, Any], Any] = {"min": builtins.min, "max": builtins.max}.get(name, add)
    adds, divides, wide = combine is add, name == "mean", dtype.type

    def run(x: Any, p: int, q: int, first: int, lanes: int) -> Any:
        """Of two batches that lie inside the row. All their loads are under way at once."""
        values = lang.private(2 * BATCH, wide)
        for k in range(2 * BATCH):
            values[k] = x[p, q, first + k * lanes]
        for k in range(BATCH):
            values[k] = combine(values[k], values[BATCH + k])
        for k in range(1, BATCH):
            values[0] = combine(values[0], values[k])
        return values[0]

    def batch(x: Any, p: int, q: int, first: int, lanes: int) -> Any:
        """Past the row's end it meets the last element again, which a sum must leave out."""
        total, last = wide(x[p, q, first]), x.shape[2] - 1
        for k in range(1, BATCH):
            value = wide(x[p, q, builtins.min(first + k * lanes, last)])
            total = combine(total, 0 if adds and first + k * lanes > last else value)
        return total

    def reduce(
        x: Any, out: Any, count: int, lane_bits: int, across: bool, batches: int, parts: int
    ) -> None:
        row, part, lane, lanes, gap = place(lane_bits, across, parts)
        p, q = split(row, x)
        at = part * batches * BATCH * lanes + lane
        end = builtins.min(at + batches * BATCH * lanes, x.shape[2])
        total = wide(0 if adds else x[p, q, 0])
        while at + (2 * BATCH - 1) * lanes < end:
            total = combine(total, run(x, p, q, at, lanes))
            at += 2 * BATCH * lanes
        while at < end:
            total = combine(total, batch(x, p, q, at, lanes))
            at += BATCH * lanes
        total = combined(combine, total, lang.shared(GROUP, wide), lane, lanes, gap)
        if lane == 0 and row < x.shape[0] * x.shape[1]:
            out[p, q, part] = total / count if divides else total

    reduce.__name__ = name
    return kernel(reduce)


def _find(plan: Plan, name: str, rows: Array, target: Array, places: Array | None = None) -> None:
    """`places` has the index of each of the rows' elements, once those are the best of parts."""
    spread = spread_over(rows)
    shape, is_last = (*rows.shape[:2], spread.parts), spread.parts == 1
    found = target.laid_out(shape) if is_last else plan.empty(shape, "i4")
    best = found if is_last else plan.empty(shape, rows.dtype)
    finding = _finder(name, places is not None, is_last)
    plan.launch(finding, spread.size, rows, places or rows, best, found, *spread[1:], local=GROUP)
    if not is_last:
        _find(plan, name, best.as_input(), target, found.as_input())


@cache
def _finder(name: str, has_places: bool, is_last: bool) -> PythonKernel:
    wants_least = name == "argmin"

    def beats(value: Any, at: int, other: Any, other_at: int) -> Any:
        is_better = value < other if wants_least else value > other
        is_tie = (value == other) | (value != value) & (other != other)
        return is_better | (value != value) & (other == other) | is_tie & (at < other_at)

    def find(
        x: Any,
        places: Any,
        best: Any,
        found: Any,
        lane_bits: int,
        across: bool,
        batches: int,
        parts: int,
    ) -> None:
        row, part, lane, lanes, gap = place(lane_bits, across, parts)
        p, q = split(row, x)
        first, last = part * batches * BATCH * lanes + lane, x.shape[2] - 1
        at = builtins.min(first, last)
        value, others = x[p, q, at], lang.private(BATCH, x.dtype)
        for batch in range(batches):
            for k in range(BATCH):
                others[k] = x[p, q, builtins.min(first + (batch * BATCH + k) * lanes, last)]
            for k in range(BATCH):  # each comes later, and so loses a tie
                if beats(others[k], 1, value, 0):
                    value, at = others[k], first + (batch * BATCH + k) * lanes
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
