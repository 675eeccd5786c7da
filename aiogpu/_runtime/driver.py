"""An open backend and the threads that make its blocking calls. It knows no event loop, so that it
can be shut down from anywhere: a loop, a finaliser, or the interpreter's exit."""

import atexit
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from queue import PriorityQueue, SimpleQueue
from typing import Any

from aiogpu._backends.artifacts import Part
from aiogpu._backends.discovery import open_backend
from aiogpu._backends.info import DeviceInfo
from aiogpu._backends.seam import Allocation, LoadedKernel
from aiogpu._building.builder import Builder
from aiogpu._errors import Error
from aiogpu._log import logger
from aiogpu._runtime.loop import OPENING_THREAD

STAGING_BYTES = 16 << 20
MOST_COPIERS = 6  # threads for each direction
_EXIT_SECONDS = 2.0
_OPENING_SECONDS = 30.0
_COURTESY_SECONDS = 0.005
_live: set["Driver"] = set()


class Threads:
    """A fixed number of threads that run jobs in turn."""

    def __init__(self, name: str, count: int = 1) -> None:
        self.count = count
        # A SimpleQueue is quicker, and safe to put to from a destructor.
        self._jobs: Any = SimpleQueue() if count == 1 else PriorityQueue()
        self._order = itertools.count()
        self._threads = [
            threading.Thread(target=self._serve, name=f"aiogpu-{name}", daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def run(self, job: Callable[[], object], priority: int = 0) -> None:
        self._jobs.put((-priority, next(self._order), job))

    def has_backlog(self) -> bool:
        return not self._jobs.empty()

    def stop(self) -> None:
        """They leave when no job is left."""
        for _ in self._threads:
            self._jobs.put((float("inf"), next(self._order), None))

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while job := self._jobs.get()[2]:
            try:
                job()
            except Exception:
                logger().exception("a background job failed")
            del job  # or an idle thread would keep the device alive


class Driver:
    def __init__(self, info: DeviceInfo, cache_dir: str | None) -> None:
        """Blocking."""
        self.backend = backend = open_backend(info)
        self._allocations: set[Allocation] = set()
        # Where a slow call on a thread would block the loop's calls too, whoever holds this may
        # call the driver. The loop never waits for it: it goes on when it hears `gate_opened`.
        self.gate = threading.Lock() if backend.calls_block_each_other else None
        self.gate_opened: Callable[[], object] = lambda: None
        self.loop_served = threading.Event()  # clear while the loop is kept out
        self.loop_served.set()
        self._in_line = threading.Lock()
        try:
            self.staging = self.allocate(STAGING_BYTES, host=True)
        except Error:
            backend.close()
            raise
        self.builder = Builder(info._target, cache_dir, self._load)
        self.stopping = threading.Event()
        self.stopped = threading.Event()  # idle, and all freed but pinned arrays still in use
        self.pid = os.getpid()
        self.exiting = False
        self._pins = 0
        self._may_close = False
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.waiter = Threads("waiter")
        self.allocator = Threads("allocator")
        # Some for each direction, so that uploads and downloads don't wait for one another.
        each = max(2, min(MOST_COPIERS, (cores or 2) * 3 // 8))
        self.copiers = (Threads("uploader", each), Threads("downloader", each))
        # Apart from the allocator, because a release may wait for whatever kernel is running.
        self.releaser = Threads("releaser")
        backend.garbage.wake = lambda: self.releaser.run(self._collect)
        _live.add(self)

    def allocate(self, size: int, host: bool) -> Allocation:
        """Blocking."""
        with self._alone():
            allocation = self.backend.allocate(size, host)
        self._allocations.add(allocation)
        return allocation

    def release(self, allocation: Allocation) -> None:
        self.releaser.run(lambda: self._free(allocation))

    def pin(self, change: int) -> None:
        """Counts pinned arrays, whose memory outlives the device. Safe from a destructor."""

        def count() -> None:
            self._pins += change
            self._close_if_unpinned()

        self.releaser.run(count)

    def shut_down(self, done: Callable[[], object] = lambda: None) -> None:
        """Returns at once. If the device never comes to rest, its memory is leaked, not freed."""
        if not self.stopping.is_set() and self.pid == os.getpid():
            self.stopping.set()
            self.releaser.run(lambda: self._shut_down(done))

    def _collect(self) -> None:
        if self.backend.garbage.releases:
            with self._alone():
                self.backend.garbage.collect()

    def _load(self, part: Part) -> Mapping[str, LoadedKernel]:
        with self._alone():
            return self.backend.load(part)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if self.gate is None:
            yield
            return
        with self._in_line:
            # Or the threads would hand the gate to each other, past the loop.
            self.loop_served.wait(_COURTESY_SECONDS)
            try:
                with self.gate:
                    yield
            finally:
                self.gate_opened()

    def _shut_down(self, done: Callable[[], object]) -> None:
        try:
            self.builder.close()
            for threads in (self.waiter, self.allocator, *self.copiers):
                threads.stop()
            for threads in (self.waiter, self.allocator, *self.copiers):
                threads.join()
            self.backend.finish()
            if self.exiting:
                return  # a loop on a daemon thread may still be using it
            for allocation in list(self._allocations):
                if not allocation.address:
                    self._free(allocation)
            self._may_close = True
            self._close_if_unpinned()
        finally:
            if not self._may_close:
                self.releaser.stop()
            _live.discard(self)
            self.stopped.set()
            done()

    def _close_if_unpinned(self) -> None:
        if self._may_close and not self._pins:
            self._pins = -1
            self.backend.garbage.wake = lambda: None
            self.releaser.stop()
            self.backend.garbage.held = False
            self.backend.garbage.collect()
            for allocation in list(self._allocations):
                self._free(allocation)
            self.backend.close()

    def _free(self, allocation: Allocation) -> None:
        if allocation in self._allocations:
            self._allocations.remove(allocation)
            # Freeing device memory may wait for a kernel, but holds no other call up meanwhile.
            with self._alone() if allocation.address else contextlib.nullcontext():
                self.backend.free(allocation)


@atexit.register
def _stop_all() -> None:
    """A driver whose threads are at work when C's exit handlers run may crash."""
    for thread in threading.enumerate():
        if thread.name == OPENING_THREAD:
            thread.join(_OPENING_SECONDS)
    drivers = [driver for driver in _live if driver.pid == os.getpid()]
    for driver in drivers:
        driver.exiting = True
        driver.shut_down()
    deadline = time.monotonic() + _EXIT_SECONDS
    for driver in drivers:
        driver.stopped.wait(max(deadline - time.monotonic(), 0))
