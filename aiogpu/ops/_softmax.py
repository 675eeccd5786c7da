"""Softmax: in one kernel where a group can take a whole row, and else in four steps."""

import math
from functools import cache, partial
from typing import Any

import numpy as np

from aiogpu import lang
from aiogpu._api.buffer import Buffer
from aiogpu._api.python_kernel import PythonKernel, kernel
from aiogpu.ops._copying import rows_of
from aiogpu.ops._lanes import BATCH, add, combined, place, split, spread_over, wide_type
from aiogpu.ops._layouts import GROUP, as_rows, axes_of
from aiogpu.ops._mapping import apply, mapping
from aiogpu.ops._plans import Array, Plan
from aiogpu.ops._reductions import Axis, reduce_rows
from aiogpu.ops._running import Operand, perform

_MOST_BATCHES = 32


async def softmax(x: Operand, axis: Axis = -1, *, out: Operand | None = None) -> Buffer:
    """`exp(x)` over its sum along the last axis, or those given. Integers give float64."""
    return await perform("softmax", _softmax, (x,), out, axis)


def _softmax(plan: Plan, x: Array, axis: Any) -> None:
    axes = tuple(sorted(axes_of("softmax", axis, x.ndim)))
    target = plan.output(x.shape, x.dtype if x.dtype.kind == "f" else "f8")
    if not target.size:
        return
    wide, rows = wide_type(target.dtype), rows_of(plan, x, axes)
    spread = spread_over(rows, _MOST_BATCHES)
    if spread.parts == 1 and (results := as_rows(target, axes)):
        plan.launch(_by_rows(wide), spread.size, rows, results, *spread[1:], local=GROUP)
        return
    kept = tuple([1 if at in axes else length for at, length in enumerate(x.shape)])
    most, total = plan.empty(kept, wide), plan.empty(kept, wide)
    powers = target if target.dtype == wide else plan.empty(x.shape, wide)
    reduce_rows(plan, "max", rows, most)
    apply(plan, partial(_of_two, _power), powers, x, most.as_input())
    reduce_rows(plan, "sum", rows_of(plan, powers.as_input(), axes), total)
    apply(plan, partial(_of_two, _share), target, powers.as_input(), total.as_input())


@cache
def _of_two(function: Any, ndim: int) -> PythonKernel:
    return mapping("softmax", function, (None, None), ndim)


def _power(x: Any, most: Any) -> Any:
    return math.exp(x - most)


def _share(power: Any, total: Any) -> Any:
    return power / total


@cache
def _by_rows(dtype: np.dtype[Any]) -> PythonKernel:
    wide = dtype.type

    @kernel
    def softmax(x: Any, out: Any, lane_bits: int, across: bool, batches: int, parts: int) -> None:
        row, _, lane, lanes, gap = place(lane_bits, across, parts)
        p, q = split(row, x)
        last = x.shape[2] - 1
        most = wide(-math.inf)
        for batch in range(batches):
            for k in range(BATCH):
                most = max(most, wide(x[p, q, min((batch * BATCH + k) * lanes + lane, last)]))
        most = combined(max, most, lang.shared(GROUP, wide), lane, lanes, gap)
        total = wide(0)
        for batch in range(batches):
            part = wide(0)
            for k in range(BATCH):
                at = (batch * BATCH + k) * lanes + lane
                power = math.exp(wide(x[p, q, min(at, last)]) - most)
                part += power if at <= last else 0
            total += part
        scale = 1 / combined(add, total, lang.shared(GROUP, wide), lane, lanes, gap)
        values = lang.private(BATCH, wide)
        for batch in range(batches if row < x.shape[0] * x.shape[1] else 0):
            for k in range(BATCH):
                values[k] = x[p, q, min((batch * BATCH + k) * lanes + lane, last)]
            for k in range(BATCH):
                at = (batch * BATCH + k) * lanes + lane
                if at <= last:
                    out[p, q, at] = math.exp(values[k] - most) * scale

    return softmax
