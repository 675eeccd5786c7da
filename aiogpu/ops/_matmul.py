"""Matrix products: by tiles, or where the matrices are thin, as one sum for each element."""

import math
from functools import cache
from typing import Any

import numpy as np

from aiogpu import lang
from aiogpu._api.buffer import Buffer
from aiogpu._api.python_kernel import PythonKernel, kernel
from aiogpu._arguments.indexing import Sizes
from aiogpu._errors import ArgumentError
from aiogpu.ops._copying import contiguous
from aiogpu.ops._lanes import BATCH, add, combined, divided, place, spread, wide_type
from aiogpu.ops._layouts import GROUP, broadcast, ceil_div, merged, padded, permuted
from aiogpu.ops._plans import Array, Plan
from aiogpu.ops._reductions import reduce_rows
from aiogpu.ops._running import Operand, perform

_THIN = 8  # rows or columns, which would leave most of a tile empty
_FEW_RESULTS, _LONG_SUM = 65536, 2048  # tiles would leave most of the device idle
_ENOUGH_TILES = 128  # for the large ones to fill a card
_SIDE = 16  # work-items along each side of a tile
_DEPTH = 8  # of the slices that go through shared memory


async def matmul(a: Operand, b: Operand, *, out: Operand | None = None) -> Buffer:
    """As `a @ b`: of the last two axes, while the others broadcast. Either may be a vector."""
    return await perform("matmul", _matmul, (a, b), out)


def _matmul(plan: Plan, a: Array, b: Array) -> None:
    batch, shape = _shapes(a.shape, b.shape)
    target = plan.output(shape, np.promote_types(a.dtype, b.dtype))
    if not a.shape[-1]:
        plan.fill(target, 0)
    elif target.size:
        pair = padded(a, max(a.ndim, 2)), b if b.ndim > 1 else permuted(padded(b, 2), (1, 0))
        a, b = _in_four(plan, *(broadcast(each, (*batch, *each.shape[-2:])) for each in pair))
        _multiply(plan, a, b, target.laid_out((*a.shape[:3], b.shape[3])))


def _shapes(a: Sizes, b: Sizes) -> tuple[Sizes, Sizes]:
    """Of the batch, and of the result."""
    try:
        if a and b and a[-1] == b[-2 if len(b) > 1 else 0]:
            batch = np.broadcast_shapes(a[:-2], b[:-2])
            return batch, (*batch, *a[-2:-1], *b[1:][-1:])
    except ValueError:
        pass
    raise ArgumentError(
        f"matmul can't multiply the shapes {a} and {b}: the first's last axis must match the "
        "second's last but one, and those before the last two must broadcast"
    )


def _in_four(plan: Plan, a: Array, b: Array) -> list[Array]:
    """Each with the same two axes for the batch."""
    batches = merged(*(permuted(each, range(a.ndim - 2)) for each in (a, b)))
    if batches[0].ndim > 2:
        return _in_four(plan, contiguous(plan, a), contiguous(plan, b))
    return [
        padded(each.laid_out(own.shape + each.shape[-2:], own.strides + each.strides[-2:]), 4)
        for each, own in zip((a, b), batches, strict=True)
    ]


def _multiply(plan: Plan, a: Array, b: Array, out: Array) -> None:
    (first, second, height, depth), width = a.shape, b.shape[3]
    wide, results = wide_type(out.dtype), out.size
    if min(height, width) > _THIN and (depth <= _LONG_SUM or results > _FEW_RESULTS):
        fills = min(height, width) > 64 and results >= _ENOUGH_TILES * 128 * 128
        each = 8 if fills and wide.itemsize == 4 else 4
        down, across = ceil_div(height, each * _SIDE), ceil_div(width, each * _SIDE)
        size = first * second * down * across * GROUP
        plan.launch(_by_tiles(wide, each), size, a, b, out, down, across, local=GROUP)
        return
    sums = spread(results, depth, width if width > 1 else 0)
    shape = (1, results, sums.parts)
    target = plan.empty(shape, wide) if sums.parts > 1 else out.laid_out(shape)
    plan.launch(_by_sums(wide), sums.size, a, b, target, *sums[1:], local=GROUP)
    if sums.parts > 1:
        reduce_rows(plan, "sum", target.as_input(), out)


def _fused(a: Any, b: Any, total: Any) -> Any:
    return math.fma(a, b, total)  # type: ignore[attr-defined, unused-ignore]


def _plain(a: Any, b: Any, total: Any) -> Any:
    return a * b + total


@cache
def _by_sums(dtype: np.dtype[Any]) -> PythonKernel:
    wide, step = dtype.type, _fused if dtype.kind == "f" else _plain

    @kernel
    def matmul(
        a: Any, b: Any, out: Any, lane_bits: int, across: bool, batches: int, parts: int
    ) -> None:
        result, part, lane, lanes, gap = place(lane_bits, across, parts)
        rest, column = divided(min(result, out.shape[1] - 1), b.shape[3])
        rest, row = divided(rest, a.shape[2])
        p, q = divided(rest, a.shape[1])
        total, last = wide(0), a.shape[3] - 1
        for batch in range(batches):
            for k in range(BATCH):
                at = ((part * batches + batch) * BATCH + k) * lanes + lane
                more = step(
                    wide(a[p, q, row, min(at, last)]), wide(b[p, q, min(at, last), column]), total
                )
                total = more if at <= last else total
        total = combined(add, total, lang.shared(GROUP, wide), lane, lanes, gap)
        if lane == 0 and result < out.shape[1]:
            out[0, result, part] = total

    return matmul


def _within(thread: int, item: int) -> int:
    """Where a work-item's row or column lies in the tile. Runs of four are loaded as one."""
    return item // 4 * 4 * _SIDE + thread * 4 + item % 4


@cache
def _by_tiles(dtype: np.dtype[Any], each: int) -> PythonKernel:
    """Each work-item keeps a square of results, of that side, in registers."""
    wide, step = dtype.type, _fused if dtype.kind == "f" else _plain
    tile, depth = each * _SIDE, _DEPTH
    loads, a_gap, b_gap = tile * depth // GROUP, GROUP // depth, GROUP // tile

    @kernel
    def matmul(a: Any, b: Any, out: Any, down: int, across: int) -> None:
        left, right = lang.shared((depth, tile + 4), wide), lang.shared((depth, tile), wide)
        sums = lang.private((each, each), wide)
        from_a, from_b = lang.private(loads, wide), lang.private(loads, wide)
        rows, columns = lang.private(each, wide), lang.private(each, wide)
        own = lang.local_index()
        rest, tile_column = divided(lang.group_index(), across)
        rest, tile_row = divided(rest, down)
        p, q = divided(rest, out.shape[1])
        top, edge, length = tile_row * tile, tile_column * tile, a.shape[3]
        column = min(edge + own % tile, out.shape[3] - 1)
        # Each turn fetches a slice, and meanwhile multiplies the one before.
        for turn in range((length + depth - 1) // depth + 1):
            for k in range(loads):
                row = min(top + own // depth + k * a_gap, out.shape[2] - 1)
                at = turn * depth + own % depth
                from_a[k] = a[p, q, row, at] if at < length else 0
                at = turn * depth + own // tile + k * b_gap
                from_b[k] = b[p, q, at, column] if at < length else 0
            if turn > 0:
                for k in range(depth):
                    for i in range(each):
                        rows[i] = left[k, _within(own // _SIDE, i)]
                        columns[i] = right[k, _within(own % _SIDE, i)]
                    for i in range(each):
                        for j in range(each):
                            sums[i, j] = step(rows[i], columns[j], sums[i, j])
            lang.barrier()
            for k in range(loads):
                left[own % depth, own // depth + k * a_gap] = from_a[k]
                right[own // tile + k * b_gap, own % tile] = from_b[k]
            lang.barrier()
        for i in range(each):
            for j in range(each):
                y, x = top + _within(own // _SIDE, i), edge + _within(own % _SIDE, j)
                if y < out.shape[2] and x < out.shape[3]:
                    out[p, q, y, x] = sums[i, j]

    return matmul
