"""Copies between any two layouts, which also bring operands and results into shape."""

from functools import cache
from typing import Any

from aiogpu import lang
from aiogpu._api.python_kernel import PythonKernel, kernel
from aiogpu._arguments.indexing import Sizes
from aiogpu.ops._layouts import GROUP, around, as_rows, ceil_div, merged, padded, permuted
from aiogpu.ops._mapping import apply, mapping
from aiogpu.ops._plans import Array, Plan

_LEAST_TO_TILE = 16  # elements along each side


def copy(plan: Plan, source: Array, target: Array) -> None:
    """Casts too. They must not overlap."""
    if source.dtype == target.dtype:
        source, target = source.as_bits(), target.as_bits()
    source, target = merged(source.as_input(), target)
    last = target.ndim - 1
    inner = min(range(target.ndim), key=source.strides.__getitem__)
    is_wide = min(target.shape[inner], target.shape[last]) >= _LEAST_TO_TILE
    if inner == last or last >= 4 or not is_wide or not target.size:
        apply(plan, _copying, target, source)
        return
    order = [*(axis for axis in range(last) if axis != inner), inner, last]
    source, target = (padded(permuted(each, order), 4) for each in (source, target))
    side = 32 if source.dtype.itemsize == 8 else 64
    first, second, height, width = target.shape
    down, across = ceil_div(height, side), ceil_div(width, side)
    size = first * second * down * across * GROUP
    plan.launch(_transposing(side), size, source, target, down, across, local=GROUP)


def contiguous(plan: Plan, array: Array) -> Array:
    made = plan.empty(array.shape, array.dtype)
    copy(plan, array, made)
    return made.as_input()


def rows_of(plan: Plan, array: Array, axes: Sizes) -> Array:
    """`as_rows`, if need be of a copy. None is needed of a contiguous array's neighbouring axes."""
    if rows := as_rows(array, axes):
        return rows
    before, after = around(array, axes)
    made = contiguous(plan, permuted(array, [*before, *axes, *after]))
    return rows_of(plan, made, tuple(range(len(before), len(before) + len(axes))))


def _same(x: Any) -> Any:
    return x


@cache
def _copying(ndim: int) -> PythonKernel:
    return mapping("copy", _same, (None,), ndim)


@cache
def _transposing(side: int) -> PythonKernel:
    step = GROUP // side

    @kernel
    def transpose(source: Any, out: Any, down: int, across: int) -> None:
        """The source's columns are contiguous, and the target's rows. A tile turns between them."""
        tile = lang.shared((side, side + 1), source.dtype)  # no two of a column share a bank
        lane, first = lang.local_index() % side, lang.local_index() // side
        group = lang.group_index()
        left, top = group % across * side, group // across % down * side
        batch = group // (across * down)
        p, q = batch // out.shape[1], batch % out.shape[1]
        height, width = out.shape[2], out.shape[3]
        for k in range(0, side, step):
            row, column = min(top + lane, height - 1), min(left + first + k, width - 1)
            tile[first + k, lane] = source[p, q, row, column]
        lang.barrier()
        for k in range(0, side, step):
            if top + first + k < height and left + lane < width:
                out[p, q, top + first + k, left + lane] = tile[lane, first + k]

    return transpose
