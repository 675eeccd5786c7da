"""Page-locked memory for large transfers: one piece for each copier thread."""

import ctypes
import threading

import numpy as np

from aiogpu._core import STOPPED_STATUS, Allocation
from aiogpu._engine.driver import Driver
from aiogpu._errors import ClosedError, OutOfMemoryError

# Smaller pieces are slower, as each hands the GIL over twice. A cancellation waits for one.
PIECE = 8 << 20


class Ring:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._local = threading.local()
        self._lock = threading.Lock()
        self._unclaimed: list[Allocation] = []
        self._made = 0

    def piece(self) -> tuple[Allocation, np.ndarray]:
        """The calling thread's, and its bytes."""
        if not hasattr(self._local, "piece"):
            with self._lock:
                if not self._unclaimed:
                    self._fill()
                allocation = self._unclaimed.pop()
            raw = (ctypes.c_uint8 * allocation.size).from_address(allocation.address)
            self._local.piece = (allocation, np.frombuffer(memoryview(raw), np.uint8))
        self._check(self._driver.player.lost_status)  # its last copy may still be under way
        piece: tuple[Allocation, np.ndarray] = self._local.piece
        return piece

    def copy(
        self,
        source: tuple[Allocation, int],
        target: tuple[Allocation, int],
        size: int,
        alone: bool,
        strided: tuple[object, ...] | None = None,
    ) -> None:
        """Blocking."""
        self._check(self._driver.player.copy(*source, *target, size, alone, strided))

    def _check(self, status: int) -> None:
        backend = self._driver.backend
        if status == STOPPED_STATUS:
            raise ClosedError("the device was closed during this transfer")
        if status:
            lost = self._driver.player.lost_status
            raise backend.loss(lost) if lost else backend.refusal(status, None)

    def _fill(self) -> None:
        # While a driver pins memory, other threads' calls to it and to `mmap` may wait. So it is
        # all done before any piece moves, and in small steps.
        try:
            while self._made < sum(threads.count for threads in self._driver.copiers):
                self._unclaimed.append(self._driver.allocate(PIECE + 4, host=True))
                self._made += 1
        except OutOfMemoryError:
            if not self._unclaimed:
                raise
