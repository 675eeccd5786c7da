"""Sorting along an axis."""

from typing import Any

import numpy as np

from aiogpu._api.buffer import Buffer
from aiogpu.ops._copying import rows_of
from aiogpu.ops._layouts import GROUP, along, ceil_div
from aiogpu.ops._plans import Array, Plan
from aiogpu.ops._running import Operand, perform
from aiogpu.ops._sort_kernels import TILE, sorter

_LONGEST_BY_RANK = 128  # a longer row is worth a group of its own


async def sort(x: Operand, axis: int | None = -1, *, out: Operand | None = None) -> Buffer:
    """A sorted copy, with NaN last. With no axis, of all elements."""
    return await perform("sort", _sort, (x,), out, axis, False)


async def argsort(x: Operand, axis: int | None = -1, *, out: Operand | None = None) -> Buffer:
    """The int64 indices that would sort it. Equal elements keep their order."""
    return await perform("argsort", _sort, (x,), out, axis, True)


def _sort(plan: Plan, x: Array, axis: Any, has_places: bool) -> None:
    axes, shape, result_axis = along(plan.name, x, axis)
    target = plan.output(shape, "i8" if has_places else x.dtype)
    if target.size:
        results = rows_of(plan, target if has_places else target.as_bits(), (result_axis,))
        _sort_rows(plan, rows_of(plan, x.as_bits(), axes), results, x.dtype, has_places)


def _sort_rows(
    plan: Plan, rows: Array, results: Array, dtype: np.dtype[Any], has_places: bool
) -> None:
    kernels, (first, second, length) = sorter(dtype, has_places), rows.shape
    if length <= _LONGEST_BY_RANK:
        plan.launch(kernels.by_rank, rows.size, rows, results)
        return
    tiles = ceil_div(length, TILE)
    groups, merges = first * second * tiles, (tiles - 1).bit_length()
    # The passes go back and forth between two arrays of keys, and two of their places.
    keys = [plan.empty(rows.shape, rows.dtype) if has_places else results]
    keys += [plan.empty(rows.shape, rows.dtype) for _ in range(min(merges, 1))]
    places = [plan.empty(rows.shape, "i4") for _ in range(min(merges, 2) * has_places)]

    def targets(left: int) -> tuple[Array, Array]:
        """Of the pass that has so many after it."""
        own = keys[left % 2]
        return own, (places[(left - 1) % 2] if left else results) if has_places else own

    plan.launch(kernels.tiles, groups * GROUP, rows, *targets(merges), tiles, local=GROUP)
    cuts = plan.empty((groups,), "i4") if merges else results
    for left in reversed(range(merges)):
        sources, run = [each.as_input() for each in targets(left + 1)], TILE << merges - 1 - left
        plan.launch(kernels.cuts, groups, sources[0], cuts, tiles, run)
        given = *sources, cuts.as_input(), *targets(left), tiles, run
        plan.launch(kernels.merges, groups * GROUP, *given, local=GROUP)
