"""A loop for plain code. It runs one coroutine on the calling thread, sleeping at each wait."""

import asyncio
import math
import re
import signal
import types
from collections.abc import Awaitable, Callable, Generator
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, Self, TypeVar

from aiogpu._errors import Error
from aiogpu._loops import interrupts, stage
from aiogpu._loops.loops import Callbacks, Loop, current_task, find_loop, here

T = TypeVar("T")

_FOREIGN = (
    "`aiogpu.blocking` takes only aiogpu's awaitables, and coroutines that await only those. This "
    "one awaits something that needs an event loop: `await` it on one, as under `asyncio.run`"
)
# How asyncio, anyio and trio complain, before they come to suspend.
_NEEDS_A_LOOP = re.compile("event loop|async context|inside a task|async library|create_future")


class _Pause:
    """What the coroutine yields."""

    def __init__(self, over: bool, until: float = math.inf) -> None:
        self.over = over
        self.until = until


@types.coroutine
def _suspend(pause: _Pause) -> Generator[_Pause, None, None]:
    yield pause


class PlainLoop(Loop):
    is_event_loop = False

    def __init__(self) -> None:
        caller = current_task()  # the same inside as outside, for a recording's sake
        self.token = self
        self.outer, self._outer_plain = find_loop(), here.plain
        under = asyncio._get_running_loop()  # any other is one that the coroutine has started
        self.running = lambda: here.plain if asyncio._get_running_loop() is under else None
        self.current_task = lambda: caller
        self._calls: SimpleQueue[tuple[Callable[..., object], tuple[object, ...]]] = SimpleQueue()
        self._alive = True
        self._has_grace = True

    def __enter__(self) -> Self:
        # A pipeline's stage can't keep the order of what it does through here.
        self._stage = stage.current.set(None) if stage.current.get() else None
        here.loop = here.plain = self
        self._handler = interrupts.take_from_loop() if self.outer else None
        return self

    def __exit__(self, *error: object) -> None:
        here.loop, here.plain, self._alive = self.outer, self._outer_plain, False
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
        if self._stage is not None:
            stage.current.reset(self._stage)
        self._run_calls()

    def soon(self, callback: Callable[..., object], *args: object) -> None:
        self._calls.put((callback, args))

    from_thread = soon

    def is_running(self) -> bool:
        return self._alive

    def checkpoint(self) -> Awaitable[None]:
        return _suspend(_Pause(True))

    shielded_checkpoint = checkpoint

    async def wait(
        self, callbacks: Callbacks, is_done: Callable[[], object] = bool, timeout: float = -1
    ) -> None:
        pause = _Pause(False, math.inf if timeout < 0 else monotonic() + timeout)

        def wake(_: object) -> None:
            self.soon(setattr, pause, "over", True)

        callbacks[wake] = None
        try:
            pause.over = bool(is_done())
            await _suspend(pause)
        finally:
            callbacks.pop(wake, None)

    def run(self, awaitable: Awaitable[T], timeout: float) -> T:
        try:
            return self._drive(awaitable.__await__(), timeout)
        except (RuntimeError, AttributeError) as error:
            if isinstance(error, Error) or not _NEEDS_A_LOOP.search(str(error)):
                raise
            raise Error(_FOREIGN) from error

    def _drive(self, steps: Generator[Any, None, T], timeout: float) -> T:
        deadline = monotonic() + timeout
        error: BaseException | None = None
        try:
            while True:
                pause = steps.send(None) if error is None else steps.throw(error)
                error = None
                try:
                    if type(pause) is not _Pause:
                        raise Error(_FOREIGN)
                    if not self._sleep(pause, deadline):
                        error, deadline = asyncio.CancelledError(), math.inf
                except BaseException as interruption:  # Ctrl-C too is raised where it waits
                    error = interruption
        except StopIteration as end:
            result: T = end.value
            return result
        except asyncio.CancelledError as cancelled:
            if deadline < math.inf or timeout == math.inf:
                raise
            raise TimeoutError(
                f"this did not end within the timeout of {timeout:g} s, so the wait was cancelled"
            ) from cancelled
        finally:
            error = None  # its traceback has this frame

    def _sleep(self, pause: _Pause, deadline: float) -> bool:
        """False if the deadline has passed."""
        self._run_calls()
        until = min(pause.until, deadline)
        while not pause.over and (left := until - monotonic()) > 0:
            try:
                callback, args = self._calls.get(timeout=min(left, 0.25))
            except Empty:  # now and then, since on Windows nothing else lets Ctrl-C in
                continue
            callback(*args)
        if monotonic() < deadline:
            return True
        has_grace, self._has_grace = self._has_grace, False  # for what had ended already
        return has_grace and pause.over

    def _run_calls(self) -> None:
        while not self._calls.empty():
            callback, args = self._calls.get()
            callback(*args)
