"""Moves a buffer, a view or an image to or from a host array, through the ring."""

import math
from collections.abc import Callable
from functools import partial

from aiogpu._arguments.indexing import boxes
from aiogpu._core import Allocation, View
from aiogpu._engine.engine import Engine
from aiogpu._engine.pieces import Pieces
from aiogpu._engine.ring import PIECE
from aiogpu._errors import Error


class Mover:
    def __init__(self, engine: Engine, view: View, down: bool) -> None:
        """A host command must have the view from now on, or its memory may move."""
        self.copiers = engine.driver.copiers[down]
        self.size = view._nbytes
        self._ring = engine.ring
        self._allocation, self._offset, self._alone = view._address()
        self._dtype, self._shape, self._strides = view._dtype, view._shape, view._strides
        self._is_plain = view._kind is view._strides is None
        self._down = down
        # Each thread gets as many pieces, so that none is left to move the last alone.
        count = self.copiers.count * (self.size // (self.copiers.count * PIECE) + 1)
        size = min(max((self.size // count + 8191) & -4096, 1 << 20), PIECE)
        self._piece_size = max(size // (unit := _unit_of(view, size)), 1) * unit

    def start(
        self, pieces: Pieces, priority: Callable[[], int], done: Callable[[Error | None], None]
    ) -> None:
        pieces.run(-(-self.size // self._piece_size), partial(self._move, pieces), priority, done)

    def _move(self, pieces: Pieces, index: int) -> None:
        ring, dtype = self._ring, self._dtype
        start = index * self._piece_size
        size = min(self._piece_size, self.size - start)
        piece, memory = ring.piece()
        # Alike on both sides, or a driver may copy byte by byte.
        skew = (self._offset + start) & 3 if self._is_plain else 0
        flat = memory[skew : skew + size].view(dtype)
        if self._down:
            self._copy(piece, skew, start, size)
            pieces.copy(start // dtype.itemsize, flat, into_array=True)
        elif pieces.copy(start // dtype.itemsize, flat, into_array=False):
            self._copy(piece, skew, start, size)

    def _copy(self, piece: Allocation, at: int, start: int, size: int) -> None:
        itemsize, strides, way = self._dtype.itemsize, self._strides, 1 if self._down else -1
        parts: list[tuple[int, int, tuple[object, ...] | None]] = [(start, size, None)]
        if strides is not None:
            parts = [
                (offset, math.prod(box) * itemsize, (box, itemsize, *(strides, None)[::way]))
                for offset, box in boxes(
                    self._shape, strides, start // itemsize, (start + size) // itemsize
                )
            ]
        for offset, length, layout in parts:
            source, target = ((self._allocation, self._offset + offset), (piece, at))[::way]
            self._ring.copy(source, target, length, self._alone, layout)
            at += length


def _unit_of(view: View, size: int) -> int:
    """The bytes of which a piece has a whole number: an image's rows, or what makes few boxes."""
    unit: int = view._dtype.itemsize
    if view._kind is not None:
        return unit * math.prod(view._shape[-1 - (view._kind.format.channels > 1) :])
    for length in () if view._strides is None else view._shape[::-1]:
        if unit * length > size:
            break
        unit *= length
    return unit
