"""A stable merge sort. A group sorts a tile in shared memory, and then runs are merged in pairs.

Each work-item finds where its share of a merge begins by bisection, and so needs no other's result.
Elements are compared as unsigned *keys*, which put NaN last and keep subnormal floats whole.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from aiogpu import lang
from aiogpu._api.python_kernel import PythonKernel, kernel
from aiogpu.ops._lanes import split
from aiogpu.ops._layouts import GROUP

EACH = 9  # elements for a work-item; odd, so that neighbours use different banks
TILE = GROUP * EACH


class Sorter(NamedTuple):
    by_rank: PythonKernel
    tiles: PythonKernel
    cuts: PythonKernel
    merges: PythonKernel


def _crossing(read: Any, source: Any, a: int, a_count: int, b_count: int, taken: int) -> int:
    """How many of a merge's first `taken` come from the run at `a`, which the other follows."""
    low, high = max(0, taken - b_count), min(taken, a_count)
    while low < high:
        middle = low + (high - low >> 1)
        if read(source, a + middle) <= read(source, a + a_count + taken - 1 - middle):
            low = middle + 1
        else:
            high = middle
    return low


def _item(keys: Any, at: int) -> Any:
    return keys[at]


def _pair_of(tile: int, length: int, run: int) -> tuple[int, int, int]:
    """Where the two runs begin that a tile of the result comes from, and their lengths."""
    start = (tile // (run // TILE) & -2) * run
    a_count = min(run, length - start)
    return start, a_count, min(run, length - start - a_count)


@cache
def sorter(dtype: np.dtype[Any], has_places: bool) -> Sorter:
    """For buffers that hold such elements' bits. With `has_places`, their indices move too."""
    key_type: Any = np.uint64 if dtype.itemsize == 8 else np.uint32
    sign, ones = 1 << 8 * dtype.itemsize - 1, (1 << 8 * dtype.itemsize) - 1
    is_float, flip = dtype.kind == "f", sign * (dtype.kind == "i")
    fraction = (1 << np.finfo(dtype).nmant) - 1 if is_float else 0

    def key_of(stored: Any) -> Any:
        bits = key_type(stored)
        if not is_float:
            return bits ^ flip
        if has_places:  # all NaNs are equal, and so are both zeros
            size = bits & sign - 1
            bits = sign - 1 if size > sign - 1 - fraction else size if size == 0 else bits
        # The subtraction takes the negative NaNs from the bottom to the top.
        return (bits ^ (key_type(ones) if bits >= sign else sign)) - fraction & ones

    def bits_of(key: Any) -> Any:
        if not is_float:
            return key ^ flip
        flipped = key + fraction & ones
        return flipped ^ (key_type(sign) if flipped >= sign else ones)

    def key_in(source: Any, at: int) -> Any:
        x, p, q = source
        return key_of(x[p, q, at])

    def merge(keys: Any, places: Any, start: int, a_count: int, b_count: int, taken: int) -> None:
        """Each work-item makes `EACH` of the result, from `taken` on, and puts them in place."""
        own_keys, own_places = lang.private(EACH, key_type), lang.private(EACH, np.int32)
        a_end, b_end = start + a_count, start + a_count + b_count
        within = min(taken, a_count + b_count)
        a = start + _crossing(_item, keys, start, a_count, b_count, within)
        b = a_end + within - (a - start)
        left, right = keys[min(a, TILE - 1)], keys[min(b, TILE - 1)]
        for k in range(EACH):
            is_left = b >= b_end or (a < a_end and left <= right)
            own_keys[k] = left if is_left else right
            if has_places:
                own_places[k] = places[min(a if is_left else b, TILE - 1)]
            a, b = (a + 1, b) if is_left else (a, b + 1)
            following = keys[min(a if is_left else b, TILE - 1)]
            left, right = (following, right) if is_left else (left, following)
        lang.barrier()
        for k in range(EACH):
            keys[start + taken + k] = own_keys[k]
            if has_places:
                places[start + taken + k] = own_places[k]
        lang.barrier()

    def write(
        keys: Any, places: Any, out: Any, out_places: Any, p: int, q: int, first: int
    ) -> None:
        for k in range(EACH):
            at = k * GROUP + lang.local_index()
            if first + at < out.shape[2]:
                out[p, q, first + at] = bits_of(keys[at])
                if has_places:
                    out_places[p, q, first + at] = places[at]

    @kernel
    def sort_by_rank(x: Any, out: Any) -> None:
        """For short rows: each element counts those that come before it."""
        p, q = split(lang.index() // x.shape[2], x)
        own, rank = lang.index() % x.shape[2], 0
        key = key_of(x[p, q, own])
        for at in range(x.shape[2]):
            other = key_of(x[p, q, at])
            rank += other < key or (other == key and at < own)
        if has_places:
            out[p, q, rank] = own
        else:
            out[p, q, rank] = x[p, q, own]

    @kernel
    def sort_tiles(x: Any, out: Any, out_places: Any, tiles: int) -> None:
        keys, places = lang.shared(TILE, key_type), lang.shared(TILE, np.int32)
        own, (p, q) = lang.local_index(), split(lang.group_index() // tiles, x)
        first = lang.group_index() % tiles * TILE
        count = min(TILE, x.shape[2] - first)
        for k in range(EACH):
            at = k * GROUP + own
            key = key_of(x[p, q, first + min(at, count - 1)])
            keys[at] = key if at < count else ones  # which stays behind, as the sort is stable
        lang.barrier()
        run, run_places = lang.private(EACH, key_type), lang.private(EACH, np.int32)
        for k in range(EACH):
            run[k], run_places[k] = keys[own * EACH + k], first + own * EACH + k
        for turn in range(EACH):
            for k in range(EACH - 1):
                if (k ^ turn) & 1 == 0 and run[k] > run[k + 1]:
                    run[k], run[k + 1] = run[k + 1], run[k]
                    run_places[k], run_places[k + 1] = run_places[k + 1], run_places[k]
        for k in range(EACH):
            keys[own * EACH + k] = run[k]
            if has_places:
                places[own * EACH + k] = run_places[k]
        lang.barrier()
        sharing = 1  # work-items that have made each run
        while sharing * EACH < count:
            start, length = (own & -2 * sharing) * EACH, sharing * EACH
            merge(keys, places, start, length, length, own * EACH - start)
            sharing *= 2
        write(keys, places, out, out_places, p, q, first)

    @kernel
    def sort_cuts(x: Any, cuts: Any, tiles: int, run: int) -> None:
        """For each tile of the result, how many elements ahead of it come from the first run."""
        tile, (p, q) = lang.index() % tiles, split(lang.index() // tiles, x)
        start, a_count, b_count = _pair_of(tile, x.shape[2], run)
        taken = tile * TILE - start
        cuts[lang.index()] = _crossing(key_in, (x, p, q), start, a_count, b_count, taken)

    @kernel
    def sort_merges(
        x: Any, x_places: Any, cuts: Any, out: Any, out_places: Any, tiles: int, run: int
    ) -> None:
        keys, places = lang.shared(TILE, key_type), lang.shared(TILE, np.int32)
        group = lang.group_index()
        tile, (p, q) = group % tiles, split(group // tiles, x)
        start, a_count, b_count = _pair_of(tile, x.shape[2], run)
        taken = tile * TILE - start
        count = min(TILE, a_count + b_count - taken)
        a = cuts[group]
        from_a = (cuts[group + 1] if taken + count < a_count + b_count else a_count) - a
        b = a_count + taken - a
        for k in range(EACH):
            at = k * GROUP + lang.local_index()
            source = start + (a + at if at < from_a else b + min(at, count - 1) - from_a)
            keys[at] = key_of(x[p, q, source])
            if has_places:
                places[at] = x_places[p, q, source]
        lang.barrier()
        merge(keys, places, 0, from_a, count - from_a, lang.local_index() * EACH)
        write(keys, places, out, out_places, p, q, tile * TILE)

    return Sorter(sort_by_rank, sort_tiles, sort_cuts, sort_merges)
