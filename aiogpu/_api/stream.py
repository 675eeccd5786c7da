"""Streams group work for priority, waiting and withdrawal. Gates hold it back."""

from __future__ import annotations

from contextvars import Token, copy_context
from types import TracebackType
from typing import Self

from aiogpu._api.async_only import AsyncOnly
from aiogpu._api.kernel import Kernel
from aiogpu._api.program import Module, Program
from aiogpu._api.task import RecordedTask, StreamFence, Task
from aiogpu._core import StreamState, clock, lock
from aiogpu._engine.after import After
from aiogpu._engine.engine import ENDED_AT_ONCE, Engine
from aiogpu._errors import ArgumentError, ClosedError, Error
from aiogpu._loops.loops import Callbacks, call_all, find_loop


class Gate:
    """Holds back the work of `stream.after(gate)` until the host opens it, for good."""

    def __init__(self) -> None:
        self._open = False
        self._callbacks: Callbacks = {}

    def open(self) -> None:
        """Lets the work go. Safe from any thread."""
        self._open = True
        call_all(self._callbacks)

    def __repr__(self) -> str:
        return f"<aiogpu.Gate {'open' if self._open else 'closed'}>"

    def _is_open(self) -> bool:
        return self._open


class Stream(AsyncOnly):
    """From `async with gpu.stream()`. Current for this task and the tasks that it starts."""

    def __init__(self, engine: Engine, priority: int) -> None:
        self._engine = engine
        self._priority = priority
        self._state = StreamState(priority)
        self._token: Token[StreamState] | None = None
        self._afters: dict[After, None] = {}

    @property
    def priority(self) -> int:
        return self._priority

    def fence(self) -> Task:
        """Ends when the work queued so far on this stream has; raises its first unseen failure."""
        engine = self._engine
        engine.stream("a fence")
        return StreamFence(engine, engine.fence(self._state))

    def after(self, *things: Task | Program | Module | Kernel | Gate) -> None:
        """Makes this stream's later work wait for these, and fail if one of them does."""
        engine = self._engine
        engine.stream("`after`")
        if self._state.redirects:
            raise ClosedError("this stream was left; call `after` inside its `async with` block")
        for thing in things:
            if isinstance(thing, RecordedTask) or not isinstance(
                thing, Task | Program | Module | Kernel | Gate
            ):
                raise ArgumentError(f"`after` takes tasks, programs and gates, not {thing!r:.60}")
            if not isinstance(thing, Gate):
                (thing._engine if isinstance(thing, Task) else thing._build.engine).check_process()
        own = [t._command for t in things if isinstance(t, Task) and t._engine is engine]
        with lock:
            after = After(engine, self._state, own, self._afters)
            for thing in things:
                if isinstance(thing, Gate):
                    after.watch_gate(thing._callbacks, thing._is_open)
                elif isinstance(thing, Task):
                    after.watch_command(thing._engine, thing._command, thing._failure)
                else:
                    after.watch_build(thing._build, thing.name if type(thing) is Kernel else None)
            after.arm()

    async def __aenter__(self) -> Self:
        engine, state = self._engine, self._state
        if state.parent is not None:
            raise Error("a stream is entered once; call `gpu.stream()` again")
        state.parent = engine.stream("a stream")
        state.context = copy_context()
        if self._priority:
            engine.core.window.expect_priorities(clock())
        self._token = engine.current.set(state)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        engine, state = self._engine, self._state
        state.redirects = True
        token, self._token = self._token, None
        try:
            if token is not None:
                engine.current.reset(token)
        except ValueError:
            pass  # from another context it can't be reset, and needn't be: a left stream redirects
        if state.parent is not None:  # or streams begun inside one another would form a chain
            state.parent = state.parent.nearest_open()
        with lock:  # or another thread could have ended its work, and not yet noted a failure
            has_work = state.count or state.failures or state.cut_short
        if not (has_work or self._afters):
            state.context = None
        elif not engine.forked:
            try:
                if kind is None and has_work:
                    await StreamFence(engine, engine.fence(state))
            finally:
                await self._leave(may_wait=kind is not GeneratorExit)

    def __repr__(self) -> str:
        return f"<aiogpu.Stream priority={self.priority}, {self._state.count} queued>"

    async def _leave(self, may_wait: bool) -> None:
        """Withdraws the tail: a long one in slices, unless it is cancelled meanwhile."""
        engine = self._engine
        try:
            if self._state.count > ENDED_AT_ONCE and may_wait and not lock.held:
                while (loop := find_loop()) is not None and self._withdraw(ENDED_AT_ONCE):
                    await loop.shielded_checkpoint()
        finally:
            engine.pump.safely(self._clean_up)

    def _withdraw(self, most: int) -> bool:
        engine = self._engine
        with lock:
            if not engine.usable():
                return False
            engine.pump.wake()
            return engine.core.withdraw_tail(self._state, most)

    def _clean_up(self) -> None:
        engine, state = self._engine, self._state
        if state.count:
            self._withdraw(-1)
        for after in reversed(list(self._afters)):
            after.drop_if_unused()
        if state.failures:
            engine.reports.log(state)
        if not state.count:
            state.context = None
        elif state.context is not None:
            state.context.run(engine.current.set, engine.default)  # it has the stream around this
