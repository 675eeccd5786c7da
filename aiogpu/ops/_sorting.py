"""Sorting along an axis."""

from typing import Any

import numpy as np

from aiogpu._api.allocating import empty
from aiogpu._api.buffer import Buffer
from aiogpu.ops._copying import as_bits, delivered, rows_in, rows_of
from aiogpu.ops._layouts import GROUP, axis_of, ceil_div
from aiogpu.ops._operands import Operand, operand, target_for
from aiogpu.ops._sort_kernels import TILE, sorter

_LONGEST_BY_RANK = 128  # a longer row is worth a group of its own


async def sort(x: Operand, axis: int | None = -1, *, out: Operand | None = None) -> Buffer:
    """A sorted copy, with NaN last. With no axis, of all elements."""
    return await _sorted("sort", x, axis, out)


async def argsort(x: Operand, axis: int | None = -1, *, out: Operand | None = None) -> Buffer:
    """The int64 indices that would sort it. Equal elements keep their order."""
    return await _sorted("argsort", x, axis, out)


async def _sorted(name: str, x: Operand, axis: int | None, out: Operand | None) -> Buffer:
    source, has_places = await operand(name, x), name == "argsort"
    shape, axes, along = source._shape, tuple(range(source.ndim)), 0
    if axis is None:
        shape = (source.size,)
    else:
        axes = (along := axis_of(name, axis, source.ndim),)
    dtype = np.dtype("i8") if has_places else source._dtype
    target = await target_for(name, out, shape, dtype, source)
    if 0 not in shape:
        rows = await rows_of(as_bits(source), axes)
        results = rows_in(target if has_places else as_bits(target), (along,))
        await _sort_rows(rows, results, source._dtype, has_places)
    return await delivered(target, out)


async def _sort_rows(rows: Buffer, results: Buffer, dtype: np.dtype[Any], has_places: bool) -> None:
    kernels, engine, (first, second, length) = sorter(dtype, has_places), rows._engine, rows._shape
    if length <= _LONGEST_BY_RANK:
        kernels.by_rank(rows.size, rows, results)
        return
    tiles = ceil_div(length, TILE)
    groups, merges = first * second * tiles, (tiles - 1).bit_length()

    async def pair(is_last: bool) -> tuple[Buffer, Buffer]:
        """For the elements and for their places. Without places, that one is not touched."""
        if not has_places:
            return (results if is_last else await empty(engine, rows._shape, rows._dtype),) * 2
        keys = await empty(engine, rows._shape, rows._dtype)
        return keys, results if is_last else await empty(engine, rows._shape, "i4")

    # The passes go back and forth, so that the last one writes the results.
    pairs = [await pair(is_last=not has_places or not merges)]
    if merges:
        pairs.append(await pair(is_last=False))
        cuts = await empty(engine, (groups,), "i4")
    kernels.tiles(groups * GROUP, rows, *pairs[merges % 2], tiles, local=GROUP)
    for left in reversed(range(merges)):
        keys, places = (each.readonly() for each in pairs[1 - left % 2])
        targets, run = (
            pairs[left % 2] if left else (pairs[0][0], results),
            TILE << merges - 1 - left,
        )
        kernels.cuts(groups, keys, cuts, tiles, run)
        kernels.merges(
            groups * GROUP, keys, places, cuts.readonly(), *targets, tiles, run, local=GROUP
        )
