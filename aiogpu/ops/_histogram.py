"""Counts in bins of equal width."""

import math
import operator
from functools import cache
from typing import Any

import numpy as np

from aiogpu import lang
from aiogpu._api.buffer import Buffer
from aiogpu._api.python_kernel import PythonKernel, kernel
from aiogpu._errors import ArgumentError
from aiogpu.ops._copying import copy, rows_of
from aiogpu.ops._lanes import BATCH
from aiogpu.ops._layouts import GROUP, ceil_div
from aiogpu.ops._plans import Array, Plan
from aiogpu.ops._running import Operand, perform

_MOST_SHARED_BINS = 2048
_MOST_BATCHES = 16
_ENOUGH_GROUPS = 1024


async def histogram(
    x: Operand, bins: int, range: tuple[float, float], *, out: Operand | None = None
) -> Buffer:
    """The int64 counts of all elements. The last bin takes in its right edge, as NumPy's does."""
    return await perform("histogram", _histogram, (x,), out, *_checked(bins, range))


def _histogram(plan: Plan, x: Array, bins: int, low: float, high: float) -> None:
    target = plan.output((bins,), "i8")
    if not x.size:
        plan.fill(target, 0)
        return
    edges = plan.empty((bins + 1,), x.dtype if x.dtype.kind == "f" else "f8")
    counts, flat = plan.empty((bins,), "u4"), rows_of(plan, x, tuple(range(x.ndim)))
    plan.launch(_preparing(), bins + 1, edges, counts, low, high)
    batches = max(1, min(x.size // (GROUP * BATCH * _ENOUGH_GROUPS), _MOST_BATCHES))
    size = ceil_div(x.size, GROUP * BATCH * batches) * GROUP
    counting = _counting(bins <= _MOST_SHARED_BINS)
    plan.launch(counting, size, flat, edges.as_input(), counts, batches, local=GROUP)
    copy(plan, counts, target)


def _checked(bins: Any, bounds: Any) -> tuple[int, float, float]:
    try:
        count, (low, high) = operator.index(bins), map(float, bounds)
    except (TypeError, ValueError, OverflowError):
        count, low, high = 0, 0, 0
    if count < 1 or not 0 <= high - low < math.inf:
        raise ArgumentError(
            "histogram takes a positive number of bins, and a range of two finite numbers with "
            f"the lower first; got {bins!r:.60} and {bounds!r:.60}"
        )
    return (count, low, high) if low < high else (count, low - 0.5, high + 0.5)


@cache
def _preparing() -> PythonKernel:
    @kernel
    def histogram_edges(edges: Any, counts: Any, low: np.float64, high: np.float64) -> None:
        """As `np.linspace` works them out, so that an element on an edge goes to the same side."""
        i = lang.index()
        edges[i] = i * ((high - low) / counts.size) + low if i < counts.size else high
        if i < counts.size:
            counts[i] = 0

    return histogram_edges


def _count(x: Any, edges: Any, counts: Any, bins: int, batches: int) -> None:
    low, high = edges[0], edges[bins]
    scale = bins / (np.float32(0) + high - low)
    first = lang.group_index() * batches * BATCH * GROUP + lang.local_index()
    values = lang.private(BATCH, edges.dtype)
    for batch in range(batches):
        for k in range(BATCH):
            values[k] = x[0, 0, min(first + (batch * BATCH + k) * GROUP, x.shape[2] - 1)]
        for k in range(BATCH):
            if first + (batch * BATCH + k) * GROUP < x.shape[2] and low <= values[k] <= high:
                at = min(max(int((values[k] - low) * scale), 0), bins - 1)
                while values[k] < edges[at]:
                    at -= 1
                while at < bins - 1 and values[k] >= edges[at + 1]:
                    at += 1
                lang.atomic_add(counts, at, 1)


@cache
def _counting(is_shared: bool) -> PythonKernel:
    @kernel
    def histogram(x: Any, edges: Any, counts: Any, batches: int) -> None:
        if not is_shared:
            _count(x, edges, counts, counts.size, batches)
            return
        own_edges = lang.shared(_MOST_SHARED_BINS + 1, edges.dtype)
        own_counts = lang.shared(_MOST_SHARED_BINS + 1, np.uint32)
        for at in range(lang.local_index(), edges.size, GROUP):
            own_edges[at], own_counts[at] = edges[at], 0
        lang.barrier()
        _count(x, own_edges, own_counts, counts.size, batches)
        lang.barrier()
        for at in range(lang.local_index(), counts.size, GROUP):
            if own_counts[at] != 0:
                lang.atomic_add(counts, at, own_counts[at])

    return histogram
