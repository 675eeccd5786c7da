"""Coroutines on a few threads, so that a build that waits holds no thread.

These have nothing to do with the user's event loop: a flow can await only a `Promise`.
"""

import queue
import threading
import time
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

IDLE_SECONDS = 2.0
_TURN_SECONDS = 0.001


class Cancelled(BaseException):
    """Nobody wants the result any more."""


class Promise(Generic[T]):
    """A result that is set once, from any thread. Later attempts are ignored."""

    def __init__(self) -> None:
        self.done = False
        self._value: T
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[], object]] = []
        self._lock = threading.RLock()

    def resolve(self, value: T) -> None:
        self._settle(value, None)

    def reject(self, error: BaseException) -> None:
        self._settle(None, error)

    def cancel(self) -> None:
        self.reject(Cancelled())

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value

    def when_done(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if not self.done:
                self._callbacks.append(callback)
                return
        callback()

    def shielded(self) -> "Promise[T]":
        """The same result, for a waiter whose cancellation must not reach this promise."""
        follower: Promise[T] = Promise()
        self.when_done(lambda: follower._settle(self._value, self._error))
        return follower

    def _settle(self, value: Any, error: BaseException | None) -> None:
        with self._lock:
            if self.done:
                return
            self._value, self._error, self.done = value, error, True
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()

    def __await__(self) -> Generator["Promise[T]", None, T]:
        if not self.done:
            yield self
        return self.result()


class DaemonExecutor:
    """At most `limit` daemon threads, which come with work and leave without it."""

    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._limit = limit
        # Both are reentrant: a destructor may submit while this thread is already submitting.
        self._queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._threads: set[threading.Thread] = set()
        self._busy = 0
        self._closing = False

    def submit(self, work: Callable[[], object]) -> None:
        """`work` must not raise."""
        self._queue.put(work)
        self._keep_one_free()

    def call(self, function: Callable[[], T]) -> Promise[T]:
        """Runs `function`, unless the promise is cancelled first."""
        promise: Promise[T] = Promise()

        def work() -> None:
            if not promise.done:
                try:
                    promise.resolve(function())
                except BaseException as error:
                    promise.reject(error)

        self.submit(work)
        return promise

    def close(self) -> None:
        """Returns once the work submitted so far, and what that submits, has run."""
        self._closing = True
        while True:
            with self._lock:
                threads = self._threads - {threading.current_thread()}
            if not threads:
                return
            for _ in threads:
                self._queue.put(None)
            for thread in threads:
                thread.join(0.05)

    def _keep_one_free(self) -> None:
        # Starting a thread hands over the GIL, so a burst of submissions starts only one.
        # That one starts the next if it finds a backlog.
        with self._lock:
            if not self._busy == len(self._threads) < self._limit:
                return
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            self._threads.add(thread)
            try:
                thread.start()
            except RuntimeError:  # out of threads, or the interpreter is exiting
                self._threads.discard(thread)
                if not self._threads:
                    raise

    def _serve(self) -> None:
        worked = 0.0
        while True:
            try:
                work = self._queue.get(not self._closing, IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._queue.empty():
                        self._threads.discard(threading.current_thread())
                        return
                continue
            if work is None:
                continue
            with self._lock:
                self._busy += 1
            if not self._queue.empty():
                self._keep_one_free()
            began = time.perf_counter()
            try:
                work()
            finally:
                work = None  # an idle thread keeps no program alive
                with self._lock:
                    self._busy -= 1
            worked += time.perf_counter() - began
            if worked > _TURN_SECONDS:
                # Threads that make short system calls pass the GIL among themselves, and the
                # event loop can miss it many times over. A real pause lets it in.
                time.sleep(_TURN_SECONDS / 10)
                worked = 0.0


class Flow(Promise[T]):
    """Runs a coroutine. Cancelling it cancels what it awaits, now and from then on."""

    def __init__(
        self, threads: DaemonExecutor, coroutine: Coroutine[Any, None, T], *, eager: bool = False
    ) -> None:
        """An `eager` flow runs on the calling thread until it first has to wait."""
        super().__init__()
        self._threads = threads
        self._coroutine = coroutine
        self._awaited: Promise[Any] | None = None
        self._cancelled = False
        if eager:
            self._step()
        else:
            threads.submit(self._step)

    def cancel(self) -> None:
        self._cancelled = True
        if (awaited := self._awaited) is not None:
            self._threads.submit(awaited.cancel)

    def _step(self) -> None:
        self._awaited = None
        try:
            awaited = self._awaited = self._coroutine.send(None)
        except StopIteration as stop:
            self.resolve(stop.value)
        except BaseException as error:
            self.reject(error)
        else:
            if self._cancelled:
                awaited.cancel()
            awaited.when_done(lambda: self._threads.submit(self._step))


async def gather(threads: DaemonExecutor, coroutines: Iterable[Coroutine[Any, None, T]]) -> list[T]:
    """Runs the coroutines at once. When one raises, the rest are cancelled."""
    flows = [Flow(threads, coroutine) for coroutine in coroutines]
    try:
        return [await flow for flow in flows]
    finally:
        for flow in flows:
            flow.cancel()
