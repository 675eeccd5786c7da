"""Softmax: in one kernel where a group can take a whole row, and else out of other operations."""

import math
from functools import cache
from typing import Any

import numpy as np

from aiogpu import lang
from aiogpu._api.buffer import Buffer
from aiogpu._api.python_kernel import PythonKernel, kernel
from aiogpu.ops import _reductions
from aiogpu.ops._copying import delivered, rows_in, rows_of
from aiogpu.ops._elementwise import elementwise
from aiogpu.ops._lanes import BATCH, add, combined, place, split, spread_over, wide_type
from aiogpu.ops._layouts import GROUP, axes_of
from aiogpu.ops._operands import Operand, operand, target_for

_MOST_BATCHES = 32


async def softmax(x: Operand, axis: _reductions.Axis = -1, *, out: Operand | None = None) -> Buffer:
    """`exp(x)` over its sum along the last axis, or those given. Integers give float64."""
    source = await operand("softmax", x)
    axes = tuple(sorted(axes_of("softmax", axis, source.ndim)))
    dtype = source._dtype if source._dtype.kind == "f" else np.dtype("f8")
    target = await target_for("softmax", out, source._shape, dtype, source)
    if not target.size:
        return await delivered(target, out)
    wide = wide_type(dtype)
    if axes and axes[-1] - axes[0] == len(axes) - 1:
        rows = await rows_of(source, axes)
        if (spread := spread_over(rows, _MOST_BATCHES)).parts == 1:
            _by_rows(wide)(spread.size, rows, rows_in(target, axes), *spread[1:], local=GROUP)
            return await delivered(target, out)
    most = await _reductions.max(source, axes, keepdims=True)
    powers = await elementwise(_power_in(wide), source, most)
    total = await _reductions.sum(powers, axes, keepdims=True)
    await elementwise(_share, powers, total, out=target)
    return await delivered(target, out)


@cache
def _power_in(dtype: np.dtype[Any]) -> Any:
    wide = dtype.type

    def power(x: Any, most: Any) -> Any:
        return math.exp(wide(x) - wide(most))

    return power


def _share(power: Any, total: Any) -> Any:
    return power / total


@cache
def _by_rows(dtype: np.dtype[Any]) -> PythonKernel:
    wide = dtype.type

    @kernel
    def softmax(x: Any, out: Any, lanes: int, across: bool, batches: int, parts: int) -> None:
        row, _, lane, gap = place(lanes, across, parts)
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
