"""The few things that anyio lacks: callbacks, waking from a thread, and a cheap wait."""

import asyncio
import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

import anyio
import anyio.lowlevel

from aiogpu._errors import Error

OPENING_THREAD = "aiogpu-open"
T = TypeVar("T")
Callbacks = dict[Callable[[Any], None], None]  # an ordered set


class Loop(Protocol):
    """Callbacks run in an empty context, and must not raise: on trio that ends the whole run."""

    token: object
    may_go_on: bool  # an await needn't suspend. On trio, custom has it that every one does.
    running: Callable[[], object]  # gives `token` when called on this loop
    current_task: Callable[[], object]

    def soon(self, callback: Callable[..., object], *args: object) -> None:
        """On the next turn. Only from this loop."""

    def from_thread(self, callback: Callable[..., object], *args: object) -> bool:
        """On the next turn, from anywhere, without blocking. False if the loop has closed."""

    def later(self, seconds: float, callback: Callable[[], object]) -> None: ...

    async def wait(self, callbacks: Callbacks) -> None:
        """Joins the callbacks, and returns once they are called."""


def call_all(callbacks: Callbacks, argument: object = None) -> None:
    waiting = list(callbacks)
    callbacks.clear()
    for callback in waiting:
        callback(argument)


def _resolve(future: "asyncio.Future[None]", _: object) -> None:
    if not future.done():
        future.set_result(None)


class _Asyncio:
    may_go_on = True

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.token: object = loop
        self.running: Callable[[], object] = asyncio._get_running_loop
        self.current_task: Callable[[], object] = asyncio.current_task
        self._loop = loop
        self._context = contextvars.Context()

    def soon(self, callback: Callable[..., object], *args: object) -> None:
        self._loop.call_soon(callback, *args, context=self._context)

    def from_thread(self, callback: Callable[..., object], *args: object) -> bool:
        try:
            self._loop.call_soon_threadsafe(callback, *args, context=self._context)
        except RuntimeError:
            return False
        return True

    def later(self, seconds: float, callback: Callable[[], object]) -> None:
        self._loop.call_later(seconds, callback, context=self._context)

    async def wait(self, callbacks: Callbacks) -> None:
        future = self._loop.create_future()

        wake = partial(_resolve, future)
        callbacks[wake] = None
        try:
            await future
        finally:
            callbacks.pop(wake, None)


class _Trio:
    may_go_on = False

    def __init__(self, trio: Any) -> None:
        self._trio = trio
        self._token = trio.lowlevel.current_trio_token()
        self.token: object = self._token
        self.running: Callable[[], object] = self._running
        self.current_task: Callable[[], object] = trio.lowlevel.current_task

    def _running(self) -> object:
        try:
            return self._trio.lowlevel.current_trio_token()
        except RuntimeError:
            return None

    def soon(self, callback: Callable[..., object], *args: object) -> None:
        self.from_thread(callback, *args)

    def from_thread(self, callback: Callable[..., object], *args: object) -> bool:
        try:
            self._token.run_sync_soon(callback, *args)
        except self._trio.RunFinishedError:
            return False
        return True

    def later(self, seconds: float, callback: Callable[[], object]) -> None:
        async def timer() -> None:
            await self._trio.sleep(seconds)
            callback()

        with contextlib.suppress(RuntimeError):  # the run is ending
            self._trio.lowlevel.spawn_system_task(timer)

    async def wait(self, callbacks: Callbacks) -> None:
        event = self._trio.Event()

        def wake(_: object) -> None:
            event.set()

        callbacks[wake] = None
        try:
            await event.wait()
        finally:
            callbacks.pop(wake, None)


def current_loop() -> Loop:
    trio = sys.modules.get("trio")
    if trio is not None:
        with contextlib.suppress(RuntimeError):
            trio.lowlevel.current_task()
            return _Trio(trio)
    try:
        return _Asyncio(asyncio.get_running_loop())
    except RuntimeError:
        raise Error("aiogpu needs a running event loop: asyncio, uvloop or trio") from None


async def in_thread(work: Callable[[], T], discard: Callable[[T], object] = lambda _: None) -> T:
    """Runs `work` on a new thread. If the wait is cancelled, its result goes to `discard`.

    anyio's threads would either hold the cancellation up or lose the result, and they hold up the
    interpreter's exit while a driver hangs.
    """
    await anyio.lowlevel.checkpoint_if_cancelled()
    loop = current_loop()
    callbacks: Callbacks = {}
    results: list[T] = []
    errors: list[BaseException] = []
    lock, wanted = threading.Lock(), True

    def run() -> None:
        try:
            result = work()
        except BaseException as error:
            errors.append(error)
        else:
            with lock:
                if wanted:
                    results.append(result)
                else:
                    discard(result)
        loop.from_thread(call_all, callbacks)

    threading.Thread(target=run, name=OPENING_THREAD, daemon=True).start()
    try:
        await loop.wait(callbacks)
    except BaseException:
        with lock:
            wanted = False
            if results:
                discard(results.pop())
        raise
    if errors:
        raise errors.pop()
    return results.pop()
