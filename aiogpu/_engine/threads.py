"""Threads for blocking calls. They are daemons, so a driver that hangs can't hold up the exit."""

import itertools
import threading
import time
from collections.abc import Callable
from queue import PriorityQueue, SimpleQueue
from typing import Any

from aiogpu._core import Signal
from aiogpu._log import logger


def start_thread(name: str, body: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=body, name=f"aiogpu-{name}", daemon=True)
    thread.start()
    return thread


def start_timer(seconds: float, callback: Callable[[], object]) -> threading.Timer:
    """On a thread, since no loop need be running by then."""
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), callback)
    timer.name, timer.daemon = "aiogpu-timer", True
    timer.start()
    return timer


class Threads:
    """A fixed number of threads that run jobs in turn."""

    def __init__(self, name: str, count: int = 1) -> None:
        self.count = count
        # A SimpleQueue is quicker, and safe to put to from a destructor.
        self._jobs: Any = SimpleQueue() if count == 1 else PriorityQueue()
        self._order = itertools.count()
        self._threads = [start_thread(name, self._serve) for _ in range(count)]

    def run(self, job: Callable[[], object], priority: int = 0) -> None:
        self._jobs.put((-priority, next(self._order), job))

    def has_backlog(self) -> bool:
        return not self._jobs.empty()

    def stop(self) -> None:
        """They leave when no job is left."""
        for _ in self._threads:
            self._jobs.put((float("inf"), next(self._order), None))

    def join(self, deadline: float | None = None) -> None:
        """The deadline is a time of `time.monotonic`."""
        for thread in self._threads:
            thread.join(deadline and max(deadline - time.monotonic(), 0))

    def _serve(self) -> None:
        while job := self._next():
            try:
                job()
            except Exception:
                logger().exception("a background job failed")
            del job  # or an idle thread would keep the device alive

    def _next(self) -> Any:
        return self._jobs.get()[2]


class EagerThread(Threads):
    """Spins for a moment after a job, or when it is roused, and so starts the next sooner."""

    def __init__(self, name: str, polite: bool) -> None:
        self._signal = Signal(polite)
        self.rouse = self._signal.rouse
        super().__init__(name)

    def run(self, job: Callable[[], object], priority: int = 0) -> None:
        super().run(job, priority)
        self._signal.send()

    def stop(self) -> None:
        super().stop()
        self._signal.send()

    def _next(self) -> Any:
        while True:
            count = self._signal.count
            if self.has_backlog():
                return super()._next()
            self._signal.wait(count)
