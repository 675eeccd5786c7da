"""Page-locked room for small transfers, handed out on the loop."""

import ctypes

import numpy as np

from aiogpu._backends.seam import Allocation
from aiogpu._scheduling.work import DONE, Command

SMALL = 256 << 10  # larger transfers are copied by threads
_ALIGNMENT = 256


class Staging:
    """Chunks are filled from front to back, and reused once all their commands have ended."""

    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation
        self.bytes = bytes_of(allocation)
        self.users: list[Command] = []  # of the current chunk: whoever takes room joins them
        self._free = list(reversed(range(SMALL, allocation.size, SMALL)))
        self._full: dict[int, list[Command]] = {}
        self.readers = [0] * (allocation.size // SMALL)  # of each chunk, yet to copy their data out
        self._chunk = 0
        self._used = 0

    def take(self, size: int, beside: int) -> int | None:
        """The offset of that many bytes. It lies within a word as the device's offset `beside`
        does, or a driver may copy byte by byte."""
        skew = beside & 3
        size += skew
        if self._used + size > SMALL:
            if size > SMALL:
                return None
            self._reclaim()
            if self._used:
                if not self._free:
                    return None
                self._full[self._chunk], self.users = self.users, []
                self._chunk, self._used = self._free.pop(), 0
        offset = self._chunk + self._used
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return offset + skew

    def rest(self) -> None:
        """For when no command is left."""
        if not self._used or any(self.readers):
            return
        self.users.clear()
        self._used = 0
        if self._full:
            self._free += self._full
            self._full.clear()

    def _reclaim(self) -> None:
        for chunk, users in [*self._full.items(), (self._chunk, self.users)]:
            while users and users[-1].state >= DONE:
                users.pop()
            if users or self.readers[chunk // SMALL]:
                continue
            if chunk == self._chunk:
                self._used = 0
            else:
                del self._full[chunk]
                self._free.append(chunk)


def bytes_of(allocation: Allocation) -> np.ndarray:
    """Host memory as an array, which must not be used once the device has closed."""
    raw = (ctypes.c_uint8 * allocation.size).from_address(allocation.address)
    return np.frombuffer(memoryview(raw), np.uint8)
