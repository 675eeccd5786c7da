"""Copies between any two layouts, which also bring operands and results into shape."""

from functools import cache
from typing import Any

from aiogpu import lang
from aiogpu._api.allocating import empty
from aiogpu._api.buffer import Buffer
from aiogpu._api.python_kernel import PythonKernel, kernel
from aiogpu._api.resource import queue_copy
from aiogpu._arguments.indexing import Sizes, strides_of
from aiogpu._arguments.slots import Slot
from aiogpu.ops._layouts import GROUP, as_rows, ceil_div, laid_out, permuted
from aiogpu.ops._mapping import aligned, launch, mapping
from aiogpu.ops._operands import Operand

_LEAST_TO_TILE = 16  # elements along each side


def copy(source: Buffer, target: Buffer) -> None:
    """Casts too. They must not overlap."""
    if not target.size:
        return
    if source._dtype == target._dtype:
        source, target = as_bits(source), as_bits(target)
    source, target = aligned(target._shape, (source, target))
    shape, target = target._shape, laid_out(target, (target._shape, target._strides), False)
    last = len(shape) - 1
    if source._strides is not None and 0 < last < 4:
        inner = min(range(len(shape)), key=source._strides.__getitem__)
        if inner != last and min(shape[inner], shape[last]) >= _LEAST_TO_TILE:
            order = [*(axis for axis in range(last) if axis != inner), inner, last]
            _transpose(_in_four(permuted(source, order)), _in_four(permuted(target, order)))
            return
    launch(_copying(len(shape)), target, (source,))


def as_bits(buffer: Buffer) -> Buffer:
    """So that one build serves each width, and no float is changed on the way."""
    return buffer.view(f"u{buffer._dtype.itemsize}") if buffer._dtype.kind != "u" else buffer


async def contiguous(buffer: Buffer) -> Buffer:
    made = await empty(buffer._engine, buffer._shape, buffer._dtype)
    copy(buffer, made)
    return made


async def rows_of(buffer: Buffer, axes: Sizes) -> Buffer:
    """A read-only view with three axes, the last of which runs through `axes`; or a copy."""
    itemsize = buffer._dtype.itemsize
    if layout := as_rows(buffer._shape, buffer._strides, itemsize, axes):
        return laid_out(buffer, layout)
    others = [axis for axis in range(buffer.ndim) if axis not in axes]
    split = sum(axis < min(axes, default=0) for axis in others)
    made = await contiguous(permuted(buffer, [*others[:split], *axes, *others[split:]]))
    return await rows_of(made, tuple(range(split, split + len(axes))))


def rows_in(target: Buffer, axes: Sizes) -> Buffer:
    """Likewise of a contiguous buffer that is to be written, whose `axes` are neighbours."""
    layout = as_rows(target._shape, None, target._dtype.itemsize, axes)
    assert layout is not None
    return laid_out(target, layout, False)


async def delivered(target: Buffer, out: Operand | None) -> Buffer:
    if out is None or out is target:
        return target
    if not isinstance(out, Slot):
        copy(target, out)
        return out
    if target._dtype != out.dtype:
        target, source = await empty(target._engine, out.shape, out.dtype), target
        copy(source, target)
    queue_copy(out, target)
    return target


def _same(x: Any) -> Any:
    return x


@cache
def _copying(ndim: int) -> PythonKernel:
    return mapping("copy", _same, (None,), ndim)


def _in_four(buffer: Buffer) -> Buffer:
    more = 4 - buffer.ndim
    layout = (*[1] * more, *buffer._shape), (*[0] * more, *strides_of(buffer))
    return laid_out(buffer, layout, buffer._readonly)


def _transpose(source: Buffer, target: Buffer) -> None:
    side = 32 if source._dtype.itemsize == 8 else 64
    first, second, height, width = target._shape
    down, across = ceil_div(height, side), ceil_div(width, side)
    size = first * second * down * across * GROUP
    _transposing(side)(size, source, target, down, across, local=GROUP)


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
