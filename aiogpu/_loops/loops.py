"""What differs between asyncio and trio: callbacks, waking from a thread, and a cheap wait."""

import asyncio
import contextlib
import contextvars
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio.lowlevel

from aiogpu._errors import Error

Callbacks = dict[Callable[[Any], None], None]  # an ordered set


def call_all(callbacks: Callbacks, argument: object = None) -> None:
    waiting = list(callbacks)
    for callback in waiting:  # not `clear`, as another thread may be joining
        callbacks.pop(callback, None)
    for callback in waiting:
        callback(argument)


class Loop(ABC):
    """Callbacks run in an empty context, and must not raise: on trio that ends the whole run."""

    token: object
    running: Callable[[], object]  # gives `token` when called on this loop
    current_task: Callable[[], object]
    may_go_on = True  # an await needn't suspend
    is_event_loop = True  # it has other tasks, and so may as well turn while work is brief

    def __init__(self) -> None:
        self._mail: deque[Callable[[], object]] = deque()
        self._rung = False

    @abstractmethod
    def soon(self, callback: Callable[..., object], *args: object) -> None:
        """On the next turn. Only from this loop."""

    @abstractmethod
    def from_thread(self, callback: Callable[..., object], *args: object) -> None:
        """On the next turn, from anywhere, without blocking. Dropped if the loop has closed."""

    @abstractmethod
    def is_running(self) -> bool:
        """Whether it is going to turn again without being asked to."""

    @abstractmethod
    def checkpoint(self) -> Awaitable[None]:
        """Lets the loop turn, and raises a cancellation."""

    def shielded_checkpoint(self) -> Awaitable[None]:
        return anyio.lowlevel.cancel_shielded_checkpoint()

    @abstractmethod
    async def wait(
        self, callbacks: Callbacks, is_done: Callable[[], object] = bool, timeout: float = -1
    ) -> None:
        """Joins the callbacks, and returns once any thread calls them, or after `timeout` seconds.

        `is_done` is asked after joining, in case another thread has called them just before.
        """

    def _deliver(self, callback: Callable[[], object]) -> None:
        """Wakes the loop once, however many of its tasks another thread has news for."""
        self._mail.append(callback)
        if not self._rung:
            self._rung = True
            self.from_thread(self._read_mail)

    def _read_mail(self) -> None:
        self._rung = False
        while self._mail:
            self._mail.popleft()()


class EventLoop(Loop):
    @abstractmethod
    def later(self, seconds: float, callback: Callable[[], object]) -> None: ...


class _Asyncio(EventLoop):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self.token = self._loop = loop
        self.running = asyncio._get_running_loop
        self.current_task = asyncio.current_task
        self._context = contextvars.Context()

    def soon(self, callback: Callable[..., object], *args: object) -> None:
        self._loop.call_soon(callback, *args, context=self._context)

    def from_thread(self, callback: Callable[..., object], *args: object) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback, *args, context=self._context)

    def later(self, seconds: float, callback: Callable[[], object]) -> None:
        self._loop.call_later(seconds, callback, context=self._context)

    def is_running(self) -> bool:
        return self._loop.is_running()

    def checkpoint(self) -> Awaitable[None]:
        return asyncio.sleep(0)

    async def wait(
        self, callbacks: Callbacks, is_done: Callable[[], object] = bool, timeout: float = -1
    ) -> None:
        future = self._loop.create_future()
        wake = partial(self._wake, future)
        timer = None if timeout < 0 else self._loop.call_later(timeout, wake, None)
        callbacks[wake] = None
        try:
            await (asyncio.sleep(0) if is_done() else future)
        finally:
            callbacks.pop(wake, None)
            if timer is not None:
                timer.cancel()

    def _wake(self, future: "asyncio.Future[None]", _: object) -> None:
        if self.running() is not self._loop:
            self._deliver(partial(self._wake, future, None))
        elif not future.done():
            future.set_result(None)


class _Trio(EventLoop):
    may_go_on = False  # custom has it that every await suspends

    def __init__(self, trio: Any) -> None:
        super().__init__()
        self._trio = trio
        self.token = self._token = trio.lowlevel.current_trio_token()
        self.running = self._running
        self.current_task = trio.lowlevel.current_task

    def _running(self) -> object:
        try:
            return self._trio.lowlevel.current_trio_token()
        except RuntimeError:
            return None

    def soon(self, callback: Callable[..., object], *args: object) -> None:
        self.from_thread(callback, *args)

    def from_thread(self, callback: Callable[..., object], *args: object) -> None:
        with contextlib.suppress(self._trio.RunFinishedError):
            self._token.run_sync_soon(callback, *args)

    def later(self, seconds: float, callback: Callable[[], object]) -> None:
        async def timer() -> None:
            await self._trio.sleep(seconds)
            callback()

        with contextlib.suppress(RuntimeError):  # the run is ending
            self._trio.lowlevel.spawn_system_task(timer)

    def is_running(self) -> bool:
        try:
            self._token.run_sync_soon(bool, idempotent=True)
        except self._trio.RunFinishedError:
            return False
        return True

    def checkpoint(self) -> Awaitable[None]:
        checkpoint: Awaitable[None] = self._trio.lowlevel.checkpoint()
        return checkpoint

    async def wait(
        self, callbacks: Callbacks, is_done: Callable[[], object] = bool, timeout: float = -1
    ) -> None:
        event = self._trio.Event()

        def wake(_: object) -> None:
            event.set() if self._running() is self._token else self._deliver(event.set)

        callbacks[wake] = None
        try:
            if is_done():
                event.set()
            with contextlib.nullcontext() if timeout < 0 else self._trio.move_on_after(timeout):
                await event.wait()
        finally:
            callbacks.pop(wake, None)


class _Here(threading.local):
    loop: Loop | None = None  # the last that this thread has used
    plain: Loop | None = None  # that of the innermost `blocking`


here = _Here()


def find_loop() -> Loop | None:
    loop = here.loop
    if loop is None or loop.running() is not loop.token:
        trio: Any = sys.modules.get("trio")
        running = asyncio._get_running_loop()
        if here.plain is not None and here.plain.running() is here.plain:
            loop = here.loop = here.plain
        elif hasattr(trio, "lowlevel") and trio.lowlevel.in_trio_task():
            loop = here.loop = _Trio(trio)
        else:
            loop = here.loop = None if running is None else _Asyncio(running)
    return loop


def current_loop() -> Loop:
    loop = find_loop()
    if loop is None:
        raise Error(
            "aiogpu is awaited on asyncio, uvloop or trio, and no such loop is running. "
            "From plain code, use `aiogpu.blocking`"
        )
    return loop


def event_loop(what: str) -> EventLoop:
    """For something that runs tasks of its own."""
    loop = find_loop()
    if not isinstance(loop, EventLoop):
        raise Error(
            f"{what} runs tasks of its own, so it needs an event loop, which `aiogpu.blocking` is "
            "not. Await it on asyncio or trio; a thread can hand the call to that loop"
        )
    return loop


def current_task() -> object:
    """Outside any task, the thread stands for one."""
    loop = find_loop()
    return (loop and loop.current_task()) or threading.current_thread()


def checkpoint() -> Awaitable[None]:
    return current_loop().checkpoint()
