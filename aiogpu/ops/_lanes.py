"""How a group is spread over rows, for the kernels that run along one axis.

Each row has some of a group's work-items as its *lanes*. They take `BATCH` elements each at a time,
and neighbouring work-items take neighbours in memory: along the row, or else `across` the rows.
A long row is cut into parts, with a group for each.
"""

from typing import Any, NamedTuple

import numpy as np

from aiogpu import lang
from aiogpu.ops._layouts import GROUP, ceil_div
from aiogpu.ops._plans import Array

BATCH = 8
_MOST_BATCHES = 8  # more in a row would cost a sum its accuracy
_WIDEST = 64  # rows side by side
_ENOUGH_GROUPS = 1024  # to fill a large card


class Spread(NamedTuple):
    """After `size`, these are the last arguments of each such kernel."""

    size: int
    lanes: int
    across: bool
    batches: int  # for each lane of a part
    parts: int


def spread_over(rows: Array, most_batches: int = _MOST_BATCHES) -> Spread:
    first, second, length = rows.shape
    is_across = second > 1 and rows.strides[1] < rows.strides[2]
    return spread(first * second, length, second if is_across else 0, most_batches)


def spread(rows: int, length: int, neighbours: int, most_batches: int = _MOST_BATCHES) -> Spread:
    """`neighbours` is how many rows lie side by side, or 0 if each one's elements do."""
    width = min(_power_of_two(neighbours), _WIDEST)
    lanes = min(_power_of_two(ceil_div(length, BATCH)), GROUP // width)
    batches = ceil_div(length, lanes * BATCH)
    if batches > most_batches:
        batches = max(1, min(rows * length // (GROUP * BATCH * _ENOUGH_GROUPS), most_batches))
    parts = ceil_div(length, lanes * BATCH * batches)
    size = ceil_div(rows, GROUP // lanes) * parts * GROUP
    return Spread(size, lanes, bool(neighbours), batches, parts)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def place(lanes: Any, across: Any, parts: Any) -> tuple[Any, Any, Any, Any]:
    """In a kernel: its row and part, its lane, and how far on in the group the next lane is."""
    own, group = np.uint32(lang.local_index()), np.uint32(lang.group_index())
    width = GROUP // np.uint32(lanes)
    slot, lane = (
        (own % width, own // width)
        if across
        else (own // np.uint32(lanes), own & np.uint32(lanes - 1))
    )
    row = group // np.uint32(parts) * width + slot
    return (
        np.int32(row),
        np.int32(group % np.uint32(parts)),
        np.int32(lane),
        np.int32(width) if across else 1,
    )


def split(row: Any, x: Any) -> tuple[Any, Any]:
    """In a kernel: a row's first two indices. Past the last row, that one's."""
    within, width = np.uint32(min(row, x.shape[0] * x.shape[1] - 1)), np.uint32(x.shape[1])
    return np.int32(within // width), np.int32(within % width)


def combined(combine: Any, value: Any, tile: Any, lane: Any, lanes: Any, gap: Any) -> Any:
    """In a kernel: of the values of all of a row's lanes, pairwise. Each of them gets it."""
    own = lang.local_index()
    tile[own] = value
    lang.barrier()
    half = lanes >> 1
    while half > 0:
        if lane < half:
            tile[own] = combine(tile[own], tile[own + half * gap])
        lang.barrier()
        half >>= 1
    return tile[own - lane * gap]


def add(a: Any, b: Any) -> Any:
    return a + b


def wide_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """In which elements of that type are added up."""
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype("f4" if dtype.kind == "f" else "i4")


def total_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Of NumPy's sum."""
    return dtype if dtype.kind == "f" else np.dtype("u8" if dtype.kind == "u" else "i8")
