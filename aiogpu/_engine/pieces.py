"""Work on a host array, cut into pieces for the copier threads, that can be stopped at once."""

import threading
from collections.abc import Callable

import numpy as np

from aiogpu._arguments.hosts import copy_range
from aiogpu._engine.threads import Threads
from aiogpu._errors import DeviceLostError, Error


class Pieces:
    def __init__(self, copiers: Threads, array: np.ndarray) -> None:
        self._copiers = copiers
        self.array: np.ndarray | None = array
        self._lock = threading.Lock()
        # Each thread holds its own while it reads or writes the array, so none waits for another.
        self._touching: dict[int, threading.Lock] = {}
        self._runners = 0
        self._error: Error | None = None

    def run(
        self,
        count: int,
        work: Callable[[int], None],
        priority: Callable[[], int],
        done: Callable[[Error | None], None],
    ) -> None:
        """Calls `work` for each piece on the threads, then `done` on one of them."""
        copiers = self._copiers
        indices, self._error = iter(range(count)), None
        self._runners = min(count, copiers.count)

        def step() -> None:
            for index in indices:
                if self.array is None or self._error is not None:
                    break
                try:
                    work(index)
                except Error as error:
                    if not isinstance(self._error, DeviceLostError):
                        self._error = error
                except Exception as bug:
                    self._error = Error(f"a transfer failed: {bug!r}")
                    self._error.__cause__ = bug
                if index + 1 < count and copiers.has_backlog():
                    # Back to the end of the line, so that other transfers get their turn.
                    copiers.run(step, priority())
                    return
            with self._lock:
                self._runners -= 1
                is_last = not self._runners
            if is_last:
                done(self._error)

        for _ in range(self._runners):
            copiers.run(step, priority())

    def copy(self, start: int, flat: np.ndarray, into_array: bool) -> bool:
        """Copies between `flat` and the array from element `start`. False if it was stopped."""
        with self._touching.setdefault(threading.get_ident(), threading.Lock()):
            if (array := self.array) is not None:
                copy_range(array, start, flat, into_array)
        return array is not None

    def stop(self) -> None:
        """Once this returns, the array is never touched again.

        It blocks for the pieces under way, a millisecond or two. An await would not do,
        since a native asyncio cancellation passes through any shield.
        """
        self.array = None
        for touching in list(self._touching.values()):
            with touching:
                pass
