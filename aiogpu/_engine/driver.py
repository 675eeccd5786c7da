"""An open backend and the threads that call it. It knows no engine and no loop, so that it can be
shut down from anywhere: a loop, a finaliser, or the interpreter's exit."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from aiogpu._backends.discovery import open_backend
from aiogpu._backends.images import ImageForm
from aiogpu._backends.info import DeviceInfo
from aiogpu._backends.seam import cores
from aiogpu._building.builder import Builder
from aiogpu._core import STAGING_BYTES, Allocation
from aiogpu._engine.threads import Threads, start_thread
from aiogpu._errors import Error
from aiogpu._loops.threads import OPENING_THREAD

_MOST_COPIERS = 8  # threads for each direction
_EXIT_SECONDS = 2.0
# For a CPU driver, which may be compiling for each of many launches. And for a foreign call: a
# thread that is stopped inside a library's C++ aborts the process.
_BUSY_EXIT_SECONDS = 30.0
_OPENING_SECONDS = 30.0
_live: set["Driver"] = set()


class Driver:
    def __init__(self, info: DeviceInfo, cache_dir: str | None, context: object = None) -> None:
        """Blocking."""
        self.backend = backend = open_backend(info, context)
        self.player = backend.player
        self.is_cpu = info.kind == "cpu"
        self._allocations: dict[Allocation, Callable[[Any], None]] = {}  # and what frees each
        try:
            self.staging = self.allocate(STAGING_BYTES, host=True)
        except Error:
            backend.close()
            raise
        self.builder = Builder(info._target, cache_dir, backend.load)
        self.stopping = threading.Event()
        self.stopped = threading.Event()  # idle, and all freed but what is pinned
        self.pid = os.getpid()
        self.exiting = False
        # The keeper calls this when there is news, with whether a loop's turn is overdue.
        self.tend: Callable[[bool], object] = bool
        self._pins: dict[object, Allocation | None] = {}
        self._may_close = False
        self._playing = start_thread("player", self.player.play)
        start_thread("keeper", self._keep)
        self.allocator = Threads("allocator")
        # Some for each direction, so that uploads and downloads don't wait for one another.
        each = max(2, min(_MOST_COPIERS, cores() // 2))
        self.copiers = (Threads("uploader", each), Threads("downloader", each))
        self.callers: list[Threads] = []  # of other libraries, made when one is first used
        # Apart from the allocator, because a release may wait for whatever kernel is running.
        self.releaser = Threads("releaser")
        backend.garbage.wake = lambda: self.releaser.run(backend.garbage.collect)
        _live.add(self)

    def allocate(self, size: int, host: bool) -> Allocation:
        """Blocking."""
        allocation = self.backend.allocate(size, host)
        self.own(allocation, self.backend.free)
        return allocation

    def allocate_image(self, form: ImageForm) -> Allocation:
        """Blocking."""
        allocation = self.backend.allocate_image(form)
        self.own(allocation, self.backend.free)
        return allocation

    def own(self, allocation: Allocation, free: Callable[[Any], None]) -> None:
        """It is freed at `release`, or else when the device closes."""
        self._allocations[allocation] = free

    def release(self, allocation: Allocation) -> None:
        self.releaser.run(lambda: self._free(allocation))

    def pin(self, allocation: Allocation | None = None) -> object:
        """For an array that may outlive the device: keeps this allocation, and all on the host."""
        self._pins[pin := object()] = allocation
        return pin

    def unpin(self, pin: object) -> None:
        """Safe from a destructor."""

        def forget() -> None:
            del self._pins[pin]
            self._close_if_unpinned()

        self.releaser.run(forget)

    def shut_down(
        self, at_rest: Callable[[], object] = bool, done: Callable[[], object] = bool
    ) -> None:
        """Returns at once. If the device never comes to rest, its memory is leaked, not freed.

        `at_rest` is called before `stopped` is set, and `done` after.
        """
        if not self.stopping.is_set() and self.pid == os.getpid():
            self.stopping.set()
            self.releaser.run(lambda: self._shut_down(at_rest, done))

    def _keep(self) -> None:
        while not self.stopped.is_set():
            overdue = self.player.wait_for_news()
            if not self.exiting:
                self.tend(overdue)

    def _shut_down(self, at_rest: Callable[[], object], done: Callable[[], object]) -> None:
        try:
            self.builder.close()
            self.player.stop()
            for threads in self.callers:  # first, since they use the copiers
                threads.stop()
            for threads in self.callers:
                threads.join()
            for threads in (self.allocator, *self.copiers):
                threads.stop()
            self._playing.join()
            for threads in (self.allocator, *self.copiers):
                threads.join()
            self.backend.finish()
            if self.exiting:
                return  # a loop on a daemon thread may still be using it
            self.player.close()
            pinned = set(self._pins.values())
            for allocation in list(self._allocations):
                if not allocation.address and allocation not in pinned:
                    self._free(allocation)
            self._may_close = True
            self._close_if_unpinned()
        finally:
            if not self._may_close:
                self.releaser.stop()
            _live.discard(self)
            at_rest()
            self.stopped.set()
            self.player.alert()
            done()

    def _close_if_unpinned(self) -> None:
        if self._may_close and not self._pins:
            self._pins[self] = None  # for good, so that it closes only once
            self.backend.garbage.wake = lambda: None
            self.releaser.stop()
            self.backend.garbage.collect()
            for allocation in list(self._allocations):
                self._free(allocation)
            self.backend.close()

    def _free(self, allocation: Allocation) -> None:
        if (free := self._allocations.pop(allocation, None)) is not None:
            free(allocation)


@atexit.register
def _stop_all() -> None:
    """A driver whose threads are at work when C's exit handlers run may crash."""
    for thread in threading.enumerate():
        if thread.name == OPENING_THREAD:
            thread.join(_OPENING_SECONDS)
    drivers = [driver for driver in list(_live) if driver.pid == os.getpid()]
    for driver in drivers:
        driver.exiting = True
        driver.shut_down()
    began = time.monotonic()
    for threads in (threads for driver in drivers for threads in driver.callers):
        threads.stop()
        threads.join(began + _BUSY_EXIT_SECONDS)
    began = time.monotonic()
    for driver in drivers:
        driver.stopped.wait(max(began + _EXIT_SECONDS - time.monotonic(), 0))
        while driver.is_cpu and time.monotonic() < began + _BUSY_EXIT_SECONDS:
            used = time.process_time()
            if driver.stopped.wait(0.5) or time.process_time() - used < 0.05:
                break
