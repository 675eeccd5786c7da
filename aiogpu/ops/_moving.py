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
from aiogpu._arguments.array_checks import type_name
from aiogpu._errors import ArgumentError, BadIndexError
from aiogpu.ops._copying import as_bits, copy, delivered, rows_of
from aiogpu.ops._layouts import axes_of, axis_of, laid_out, permuted
from aiogpu.ops._operands import Operand, operand, target_for

_MODES = ("raise", "wrap", "clip")


async def astype(x: Operand, dtype: DTypeLike, *, out: Operand | None = None) -> Buffer:
    """A contiguous copy with that dtype."""
    source, wanted = await operand("astype", x), hosts.check_dtype(dtype)
    type_name(wanted, "astype")
    target = await target_for("astype", out, source._shape, wanted, source)
    copy(source, target)
    return await delivered(target, out)


async def transpose(
    x: Operand, axes: tuple[int, ...] | list[int] | None = None, *, out: Operand | None = None
) -> Buffer:
    """A contiguous copy with the axes in that order, or else reversed."""
    source = await operand("transpose", x)
    order = axes_of("transpose", axes, source.ndim)[:: -1 if axes is None else 1]
    if len(order) != source.ndim:
        raise ArgumentError(f"transpose: `axes` must name all {source.ndim} axes, not {axes}")
    shape = tuple([source._shape[axis] for axis in order])
    target = await target_for("transpose", out, shape, source._dtype, source)
    copy(permuted(source, order), target)
    return await delivered(target, out)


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
    source = await operand("take", x)
    if mode not in _MODES:
        raise ArgumentError(f"take: `mode` is one of {_MODES}, not {mode!r}")
    if not isinstance(indices, Operand):
        host = hosts.as_array(indices)
        indices = await from_host(source._engine, host if host.size else host.astype("i4"))
    chosen = await operand("take", indices, source._engine)
    if chosen._dtype.kind not in "iu":
        raise ArgumentError(f"take: the indices must be integers, not {chosen._dtype}")
    axes = tuple(range(source.ndim)) if axis is None else (axis_of("take", axis, source.ndim),)
    before, after = (source._shape[: axes[0]], source._shape[axes[-1] + 1 :]) if axes else ((), ())
    shape = (*before, *chosen._shape, *after)
    if not source.size and 0 not in shape:
        raise BadIndexError("take: nothing can be taken along an empty axis")
    target = await target_for("take", out, shape, source._dtype, source, chosen)
    if target.size:
        rows = permuted(await rows_of(as_bits(source), axes), (2, 0, 1))
        flat = await rows_of(chosen, tuple(range(chosen.ndim)))
        flat = flat.view("i8") if flat._dtype == "u8" else flat
        layout = (math.prod(before), chosen.size, math.prod(after)), None
        _taking(mode)(target.size, rows, flat, laid_out(as_bits(target), layout, False))
    return await delivered(target, out)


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

    return take
