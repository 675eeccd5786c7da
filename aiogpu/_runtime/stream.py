"""Streams group work for priority, waiting and withdrawal. Gates hold it back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import Token, copy_context
from time import perf_counter
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from aiogpu._errors import ArgumentError, ClosedError, Error
from aiogpu._runtime.kernel import Kernel
from aiogpu._runtime.loop import Callbacks, call_all
from aiogpu._runtime.program import Build, Module, Program
from aiogpu._runtime.task import RecordedTask, StreamFence, Task
from aiogpu._scheduling.ledger import Lane
from aiogpu._scheduling.work import DONE, NOTHING, PENDING, Command, Failure

if TYPE_CHECKING:
    from aiogpu._runtime.engine import Engine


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


class Stream:
    """From `async with gpu.stream()`. Current for this task and the tasks that it starts."""

    def __init__(self, engine: Engine, priority: int) -> None:
        self._engine = engine
        self._lane = Lane(priority)
        self._token: Token[Lane] | None = None
        self._afters: dict[_After, None] = {}

    @property
    def priority(self) -> int:
        return self._lane.priority

    def fence(self) -> Task:
        """Ends when the work queued so far on this stream has; raises its first unseen failure."""
        engine = self._engine
        engine.lane("a fence")
        return StreamFence(engine, engine.scheduler.add_fence(self._lane, self._lane))

    def after(self, *things: Task | Program | Module | Kernel | Gate) -> None:
        """Makes this stream's later work wait for these, and fail if one of them does."""
        self._engine.lane("`after`")
        if self._lane.redirects:
            raise ClosedError("this stream was left; call `after` inside its `async with` block")
        for thing in things:
            if isinstance(thing, RecordedTask) or not isinstance(
                thing, Task | Program | Module | Kernel | Gate
            ):
                raise ArgumentError(f"`after` takes tasks, programs and gates, not {thing!r:.60}")
            if not isinstance(thing, Gate):
                (thing._engine if isinstance(thing, Task) else thing._build.engine).check_loop()
        _After(self._engine, self._lane, things, self._afters)

    async def __aenter__(self) -> Self:
        engine, lane = self._engine, self._lane
        if lane.parent is not None:
            raise Error("a stream is entered once; call `gpu.stream()` again")
        lane.parent = engine.lane("a stream")
        lane.context = copy_context()
        if lane.priority:
            engine.scheduler.window.expect_priorities(perf_counter())
        self._token = engine.current.set(lane)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        engine, lane = self._engine, self._lane
        lane.redirects = True
        if self._token is not None:
            # From another context it can't be reset, and needn't be: a left stream redirects.
            with contextlib.suppress(ValueError):
                engine.current.reset(self._token)
        if engine.forked or engine.loop.running() is not engine.loop.token:
            return  # a coroutine that is being collected, or a copy in a forked child
        if kind is None:
            engine.before_wait()
        else:
            engine.check_loop()
        try:
            if kind is None and (lane.commands or lane.failures):
                await StreamFence(engine, engine.scheduler.add_fence(lane, lane))
        finally:
            if lane.commands and engine.usable():
                engine.check_loop()  # ends a run, whose launches may depend on the tail
                engine.scheduler.withdraw_all(self._tail())
                engine.wake()
            for after in reversed(list(self._afters)):
                after.drop_if_unused()
            if lane.failures:
                engine.reports.log(lane)

    def _tail(self) -> Iterator[Command]:
        afters = list(self._afters)
        for command in self._engine.scheduler.tail(self._lane):
            while afters and afters[-1].marker.seq > command.seq:
                afters.pop().drop_if_unused()
            yield command

    def __repr__(self) -> str:
        return f"<aiogpu.Stream priority={self.priority}, {len(self._lane)} queued>"


class _After:
    """Ends a lane's marker once all that it stands for has ended."""

    def __init__(
        self, engine: Engine, lane: Lane, things: tuple[Any, ...], active: dict[_After, None]
    ) -> None:
        self._engine = engine
        self._active = active
        self._undo: list[Callable[[], object]] = []
        self._left = 1
        earlier = lane.marker
        own = [
            thing._command
            for thing in things
            if isinstance(thing, Task) and thing._engine is engine and _is_queued(thing._command)
        ]
        self.marker = engine.scheduler.add_marker(lane, own)
        active[self] = None
        if earlier is not None and earlier.state == PENDING:
            self._watch(earlier.more().callbacks, lambda: (earlier.state >= DONE, earlier.failure))
        for thing in things:
            if isinstance(thing, Gate):
                self._watch_gate(thing)
            elif isinstance(thing, Task):
                self._watch_task(thing)
            else:
                self._watch_build(thing._build, thing.name if isinstance(thing, Kernel) else None)
        self._arrive(None)

    def drop_if_unused(self) -> None:
        if not self.marker.dependants:
            self._end()

    def _count_as_gated(self) -> None:
        engine = self._engine
        engine.gated += 1
        self._undo.append(lambda: setattr(engine, "gated", engine.gated - 1))

    def _watch_gate(self, gate: Gate) -> None:
        self._count_as_gated()
        self._watch(gate._callbacks, lambda: (gate._open, None))

    def _watch_task(self, task: Task) -> None:
        if task._engine is not self._engine:
            self._count_as_gated()
        command, scheduler = task._command, task._engine.scheduler
        if command.op is NOTHING and command.state == PENDING:  # a fence: all that is ahead of it
            ledger = command.lane if isinstance(task, StreamFence) else scheduler.ledger
            ahead = (other for other in ledger.commands if other.seq < command.seq)
            scheduler.boost(ahead, self.marker.priority)
        elif task._engine is not self._engine and _is_queued(command):
            scheduler.boost([command], self.marker.priority)
            command.dependants += 1
            self._undo.append(lambda: setattr(command, "dependants", command.dependants - 1))
        task._engine.wake()

        def state() -> tuple[bool, Failure | None]:
            ended = task.done()
            return ended, self._adopt(task._failure(), task._engine) if ended else None

        self._watch(command.more().callbacks, state)

    def _watch_build(self, build: Build, kernel: str | None) -> None:
        def state() -> tuple[bool, Failure | None]:
            error = build.error_of(kernel)
            ended = build.outcome is not None or kernel in build.loaded_plans
            return ended, self._adopt(build.failure_of(error), build.engine) if error else None

        build.want(kernel)
        build.needed += 1
        self._undo.append(lambda: setattr(build, "needed", build.needed - 1))
        self._watch(build.callbacks, state)

    def _adopt(self, failure: Failure | None, source: Engine) -> Failure | None:
        return failure if failure is None or source is self._engine else failure.elsewhere()

    def _watch(
        self, callbacks: Callbacks, state: Callable[[], tuple[bool, Failure | None]]
    ) -> None:
        loop, arrived = self._engine.loop, False

        def look(_: object = None) -> None:
            nonlocal arrived
            if loop.running() is not loop.token:
                loop.from_thread(look)
                return
            if arrived or self.marker.state != PENDING:
                return
            # Joined before looking, or a gate that another thread opens just now would be missed.
            callbacks[look] = None
            arrived, failure = state()
            if arrived:
                self._arrive(failure)

        self._left += 1
        self._undo.append(lambda: callbacks.pop(look, None))
        look()

    def _arrive(self, failure: Failure | None) -> None:
        self._left -= 1
        self.marker.failure = self.marker.failure or failure
        if not self._left:
            self._end()

    def _end(self) -> None:
        if self in self._active:
            del self._active[self]
            while self._undo:
                self._undo.pop()()
            # As a chore, since a long chain of markers would otherwise end by recursion.
            if self.marker.dependants:
                self._engine.start(self._end_later())
            else:
                self._engine.scheduler.end_marker(self.marker)
                if self._engine.scheduler.lifts:  # writes that were left behind by a withdrawal
                    self._engine.wake()

    def _end_later(self) -> Any:
        self._engine.scheduler.end_marker(self.marker)
        yield


def _is_queued(command: Command) -> bool:
    return command.state < DONE and command.op is not NOTHING
