"""Page-locked room for small transfers, handed out on the loop."""

import ctypes

import numpy as np

from aiogpu._backends.seam import Allocation, Region

SMALL = 256 << 10  # larger transfers are copied by threads
_ALIGNMENT = 64


class Staging:
    """Chunks are filled from front to back, and reused once all that is in them has ended."""

    def __init__(self, allocation: Allocation) -> None:
        self._allocation = allocation
        self.bytes = bytes_of(allocation)
        self._users = [0] * (allocation.size // SMALL)
        self._free = list(reversed(range(1, len(self._users))))
        self._chunk = 0
        self._used = 0

    def take(self, size: int) -> Region | None:
        if self._used + size > SMALL:
            if not self._free:
                return None
            self._chunk, self._used = self._free.pop(), 0
        offset = self._chunk * SMALL + self._used
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        self._users[self._chunk] += 1
        return Region(self._allocation, offset, size)

    def give_back(self, region: Region) -> None:
        chunk = region.offset // SMALL
        self._users[chunk] -= 1
        if self._users[chunk]:
            return
        if chunk == self._chunk:
            self._used = 0
        else:
            self._free.append(chunk)


def bytes_of(allocation: Allocation) -> np.ndarray:
    """Host memory as an array, which must not be used once the device has closed."""
    raw = (ctypes.c_uint8 * allocation.size).from_address(allocation.address)
    return np.frombuffer(memoryview(raw), np.uint8)
