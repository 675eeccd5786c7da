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
_GROUP_BITS = GROUP.bit_length() - 1
_MOST_BATCHES = 8  # more in a row would cost a sum its accuracy
_WIDEST = 64  # rows side by side
_ENOUGH_GROUPS = 1024  # to fill a large card


class Spread(NamedTuple):
    """After `size`, these are the last arguments of each such kernel."""

    size: int
    lane_bits: int  # there are 2 to that power of lanes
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
    return Spread(size, lanes.bit_length() - 1, bool(neighbours), batches, parts)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def place(lane_bits: int, across: bool, parts: int) -> tuple[int, int, int, int, int]:
    """In a kernel: its row, part and lane, the lanes, and how far on in the group the next is."""
    own, lanes, width = lang.local_index(), 1 << lane_bits, GROUP >> lane_bits
    slot = own & width - 1 if across else own >> lane_bits
    lane = own >> _GROUP_BITS - lane_bits if across else own & lanes - 1
    block, part = divided(lang.group_index(), parts)
    return block * width + slot, part, lane, lanes, width if across else 1


def split(row: int, x: Any) -> tuple[int, int]:
    """In a kernel: a row's first two indices. Past the last row, that one's."""
    return divided(min(row, x.shape[0] * x.shape[1] - 1), x.shape[1])


def divided(a: int, b: int) -> tuple[int, int]:
    """In a kernel: quicker than `//` and `%`, as neither is negative."""
    quotient = int(np.uint32(a) // np.uint32(b))
    return quotient, a - quotient * b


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
