"""Moves a range of the device's memory to or from a host array, through the ring."""

from collections.abc import Callable
from functools import partial

from aiogpu._core import View
from aiogpu._engine.engine import Engine
from aiogpu._engine.pieces import Pieces
from aiogpu._engine.ring import PIECE
from aiogpu._errors import Error


class Mover:
    def __init__(self, engine: Engine, view: View, down: bool) -> None:
        """A host command must have the view from now on, or its memory may move."""
        self.copiers = engine.driver.copiers[down]
        self.size = view._end - view._start
        self._ring = engine.ring
        self._allocation, self._offset, self._alone = view._address()
        self._dtype = view._dtype
        self._down = down
        # Each thread gets as many pieces, so that none is left to move the last alone.
        count = self.copiers.count * (self.size // (self.copiers.count * PIECE) + 1)
        size = min(max((self.size // count + 8191) & -4096, 1 << 20), PIECE)
        self._piece_size = size - size % self._dtype.itemsize

    def start(
        self, pieces: Pieces, priority: Callable[[], int], done: Callable[[Error | None], None]
    ) -> None:
        pieces.run(-(-self.size // self._piece_size), partial(self._move, pieces), priority, done)

    def _move(self, pieces: Pieces, index: int) -> None:
        ring, dtype = self._ring, self._dtype
        start = index * self._piece_size
        size = min(self._piece_size, self.size - start)
        piece, memory = ring.piece()
        skew = (self._offset + start) & 3  # alike on both sides, or a driver may copy byte by byte
        device, host = (self._allocation, self._offset + start), (piece, skew)
        flat = memory[skew : skew + size].view(dtype)
        if self._down:
            ring.copy(device, host, size, self._alone)
            pieces.copy(start // dtype.itemsize, flat, into_array=True)
        elif pieces.copy(start // dtype.itemsize, flat, into_array=False):
            ring.copy(host, device, size, self._alone)
