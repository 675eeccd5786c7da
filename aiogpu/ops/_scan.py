"""Running sums. A long row's parts are summed first, so that each part knows where it starts."""

from functools import cache
from typing import Any

import numpy as np

from aiogpu import lang
from aiogpu._api.buffer import Buffer
from aiogpu._api.python_kernel import PythonKernel, kernel
from aiogpu.ops._copying import rows_of
from aiogpu.ops._lanes import BATCH, place, split, spread_over, total_type, wide_type
from aiogpu.ops._layouts import GROUP, along
from aiogpu.ops._plans import Array, Plan
from aiogpu.ops._reductions import reducer
from aiogpu.ops._running import Operand, perform


async def cumsum(x: Operand, axis: int | None = None, *, out: Operand | None = None) -> Buffer:
    """Along an axis, or of all elements in C order. Integers give 64 bits."""
    return await perform("cumsum", _cumsum, (x,), out, axis)


def _cumsum(plan: Plan, x: Array, axis: Any) -> None:
    x = x if x.ndim else x.laid_out((1,))
    axes, shape, result_axis = along("cumsum", x, axis)
    target = plan.output(shape, total_type(x.dtype))
    if target.size:
        _scan(plan, rows_of(plan, x, axes), rows_of(plan, target, (result_axis,)))


def _scan(plan: Plan, rows: Array, target: Array) -> None:
    wide, spread, starts = wide_type(target.dtype), spread_over(rows), rows
    if spread.parts > 1:
        totals, starts = (plan.empty((*rows.shape[:2], spread.parts), wide) for _ in range(2))
        plan.launch(reducer("sum", wide), spread.size, rows, totals, 1, *spread[1:], local=GROUP)
        _scan(plan, totals.as_input(), starts)
    scanning = _scanner(wide, spread.parts > 1)
    plan.launch(scanning, spread.size, rows, starts.as_input(), target, *spread[1:], local=GROUP)


def _padded(at: int) -> int:
    """So that work-items which are `BATCH` apart use different banks."""
    return at + at // 32


@cache
def _scanner(dtype: np.dtype[Any], has_parts: bool) -> PythonKernel:
    wide = dtype.type

    def scan_tile(tile: Any, totals: Any, lanes: int) -> None:
        """It holds one row after another, and each work-item takes a run of `BATCH`."""
        own, sums = lang.local_index(), lang.private(BATCH, wide)
        sums[0] = tile[_padded(own * BATCH)]
        for k in range(1, BATCH):
            sums[k] = sums[k - 1] + tile[_padded(own * BATCH + k)]
        total, lane, side, step = sums[BATCH - 1], own & lanes - 1, 0, 1
        totals[0, own] = total
        lang.barrier()
        while step < lanes:
            if lane >= step:
                total += totals[side, own - step]
            side, step = 1 - side, step * 2
            totals[side, own] = total
            lang.barrier()
        before = totals[side, own - 1] if lane > 0 else 0
        for k in range(BATCH):
            tile[_padded(own * BATCH + k)] = before + sums[k]

    @kernel
    def cumsum(
        x: Any, starts: Any, out: Any, lane_bits: int, across: bool, batches: int, parts: int
    ) -> None:
        tile = lang.shared(GROUP * BATCH * 33 // 32, wide)
        totals = lang.shared((2, GROUP), wide)
        row, part, lane, lanes, _ = place(lane_bits, across, parts)
        p, q = split(row, x)
        span, last = BATCH * lanes, x.shape[2] - 1
        base = (row & (GROUP >> lane_bits) - 1) * span
        carried = wide(0)
        if has_parts and part > 0:
            carried = starts[p, q, part - 1]
        for batch in range(batches):
            first = (part * batches + batch) * span
            for k in range(BATCH):
                at = lane + k * lanes
                tile[_padded(base + at)] = x[p, q, min(first + at, last)]
            lang.barrier()
            scan_tile(tile, totals, lanes)
            lang.barrier()
            for k in range(BATCH):
                at = lane + k * lanes
                if first + at <= last and row < x.shape[0] * x.shape[1]:
                    out[p, q, first + at] = carried + tile[_padded(base + at)]
            carried += tile[_padded(base + span - 1)]
            lang.barrier()

    return cumsum
