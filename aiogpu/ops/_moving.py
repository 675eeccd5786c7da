"""Operations that only move elements, or cast them."""

import math
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from aiogpu import lang
from aiogpu._api.allocating import from_host
from aiogpu._api.buffer import Buffer
from aiogpu._api.python_kernel import PythonKernel, kernel
from aiogpu._arguments import hosts
from aiogpu._errors import ArgumentError, BadIndexError
from aiogpu.ops._copying import copy, rows_of
from aiogpu.ops._layouts import axes_of, axis_of, permuted
from aiogpu.ops._plans import Array, Plan
from aiogpu.ops._running import Operand, held, perform

_MODES = ("raise", "wrap", "clip")


async def astype(x: Operand, dtype: DTypeLike, *, out: Operand | None = None) -> Buffer:
    """A contiguous copy with that dtype."""
    return await perform("astype", _astype, (x,), out, hosts.check_layout(1, dtype)[1])


async def transpose(
    x: Operand, axes: tuple[int, ...] | list[int] | None = None, *, out: Operand | None = None
) -> Buffer:
    """A contiguous copy with the axes in that order, or else reversed."""
    order = tuple(axes) if isinstance(axes, list) else axes
    return await perform("transpose", _transpose, (x,), out, order)


async def take(
    x: Operand,
    indices: Operand | ArrayLike,
    axis: int | None = None,
    *,
    out: Operand | None = None,
    mode: Literal["raise", "wrap", "clip"] = "raise",
) -> Buffer:
    """The items at those indices along an axis, or of all elements in C order.

    Negative indices count from the end. One that is out of range fails the result with an
    `IndexError` as its cause, unless `mode` says to "wrap" or "clip" it.
    """
    if not isinstance(indices, Operand):
        engine, host = held("take", x, None)._engine, hosts.as_array(indices)
        indices = await from_host(engine, host if host.size else host.astype("i4"))
    return await perform("take", _take, (x, indices), out, axis, mode)


def _astype(plan: Plan, x: Array, dtype: np.dtype[Any]) -> None:
    copy(plan, x, plan.output(x.shape, dtype))


def _transpose(plan: Plan, x: Array, axes: Any) -> None:
    order = axes_of("transpose", axes, x.ndim)[:: -1 if axes is None else 1]
    if len(order) != x.ndim:
        raise ArgumentError(f"transpose: `axes` must name all {x.ndim} axes, not {axes}")
    turned = permuted(x, order)
    copy(plan, turned, plan.output(turned.shape, x.dtype))


def _take(plan: Plan, x: Array, indices: Array, axis: Any, mode: str) -> None:
    if mode not in _MODES:
        raise ArgumentError(f"take: `mode` is one of {_MODES}, not {mode!r}")
    if indices.dtype.kind not in "iu":
        raise ArgumentError(f"take: the indices must be integers, not {indices.dtype}")
    axes = tuple(range(x.ndim)) if axis is None else (axis_of("take", axis, x.ndim),)
    before, after = (x.shape[: axes[0]], x.shape[axes[-1] + 1 :]) if axes else ((), ())
    target = plan.output((*before, *indices.shape, *after), x.dtype).as_bits()
    if not target.size:
        return
    if not x.size:
        raise BadIndexError("take: nothing can be taken along an empty axis")
    items = permuted(rows_of(plan, x.as_bits(), axes), (2, 0, 1))
    flat = rows_of(plan, indices, tuple(range(indices.ndim)))
    flat = flat._replace(dtype=np.dtype("i8")) if flat.dtype == "u8" else flat
    target = target.laid_out((math.prod(before), indices.size, math.prod(after)))
    plan.launch(_taking(mode), target.size, items, flat, target)


@cache
def _taking(mode: str) -> PythonKernel:
    wraps, clips = mode == "wrap", mode == "clip"

    @kernel(debug=mode == "raise")
    def take(items: Any, indices: Any, out: Any) -> None:
        i, count, width = np.uint32(lang.index()), np.uint32(out.shape[1]), np.uint32(out.shape[2])
        outer, which, inner = i // width // count, i // width % count, i % width
        at, length = indices[0, 0, which], items.shape[0]
        if wraps:
            at %= length
        elif clips:
            at = min(max(at, 0), length - 1)
        elif -length <= at < 0:
            at += length
        out[outer, which, inner] = items[at, outer, inner]

    take._bad_index = (
        "take: index {index} is out of range for {length} items; correct it, or pass a `mode` of "
        "'wrap' or 'clip'"
    )
    return take
