"""The callers' side of a device: who may call, queueing, and waiting."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any

import anyio.lowlevel

from aiogpu._backends.info import DeviceInfo
from aiogpu._errors import Error, OverloadedError
from aiogpu._log import logger
from aiogpu._runtime import interrupts
from aiogpu._runtime.completion import Observer
from aiogpu._runtime.driver import Driver
from aiogpu._runtime.loop import Callbacks, Loop, call_all
from aiogpu._runtime.pool import Lease, Pool
from aiogpu._runtime.runs import Repeats, Run, RunTask
from aiogpu._runtime.stage import current_stage, in_turn
from aiogpu._runtime.task import Task
from aiogpu._runtime.transfers import Transfers
from aiogpu._runtime.turns import STREAK, Turns
from aiogpu._scheduling.ledger import Lane
from aiogpu._scheduling.ranges import FILLED, Memory, Span
from aiogpu._scheduling.work import DONE, Command, Cost, Op

if TYPE_CHECKING:
    from aiogpu._runtime.script import Script

_RUN_AFTER = 4  # launches in a row on one stream, after which further ones make a run
_FEW = 8  # commands of a lone request
_LONE_AWAITS = 8  # of those, that may end in one turn without suspending their caller
_PACE = 64  # awaits in a row that one task may pass without suspending
_new = object.__new__
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Recorder(Lane):
    """Stands in for the current stream while one task records a graph."""

    __slots__ = ("bypassed", "script", "task")

    def __init__(self, parent: Lane, task: object, script: Script) -> None:
        super().__init__(parent=parent)
        self.redirects = True
        self.task = task
        self.script: Script | None = script  # None once the recording has ended
        self.bypassed = False

    def bypass(self) -> None:
        """Work comes from a task that began inside the recording."""
        if not self.bypassed:
            self.bypassed = True
            logger().warning(
                "work from a task that began inside a recording runs at once, and is not recorded",
                why="only the task that entered `with gpu.record()` is recorded, and `gather`, "
                "`wait_for` and task groups start others",
                cure="call or `await` the work directly, or start the task outside the block",
            )


class Engine(Turns):
    def __init__(
        self,
        loop: Loop,
        driver: Driver,
        info: DeviceInfo,
        memory_limit: int | None,
        max_queued: int,
    ) -> None:
        super().__init__(loop, driver, info, max_queued)
        self.current = ContextVar("aiogpu stream", default=self.default)
        self.pool = Pool(self, host=False, limit=memory_limit)
        self.pinned = Pool(self, host=True, limit=None)
        self.transfers = Transfers(self)
        self.repeats = Repeats(self)
        self.costs: dict[object, Cost] = {}  # of fills and copies, by size
        self.nowhere = Span(Memory(1, FILLED), 0, 1)  # stands for all empty buffers
        # Of pinned arrays, which must not refer to us: the collector can't see through an array.
        self.pins: dict[int, Lease] = {}
        self.gated = 0  # streams' waits for gates, or for other devices, which may have some
        self.building = self.builds = self.cache_hits = 0
        self._streak = self._paces = 0
        _engines.add(self)
        interrupts.protect_on_trio(Engine.run, Engine.queue, Engine.withdraw, Engine.collect)

    # Who may call

    def check_loop(self) -> None:
        if self.forked:
            raise Error(
                "this device was opened before a fork and belongs to the parent process. "
                "Start processes with the 'spawn' method and open a device in each"
            )
        if self._running() is not self._token:
            raise Error(
                "this device belongs to the event loop that opened it, and this call comes from "
                "another thread or loop. Hand the work to that loop, or open a device on this one"
            )
        if self._run is not None:
            self._end_run()

    def usable(self) -> bool:
        return self.stopped is None and not self.forked and self._running() is self._token

    def check(self) -> None:
        if self.stopped is not None:
            self.mark_loss_seen()
            raise self.stopped()
        interrupts.guard()
        if self._running() is not self._token or self.forked or self._run is not None:
            self.check_loop()

    def mark_loss_seen(self) -> None:
        """The caller is being told of the loss, so its stream need not raise that again."""
        if self.loss is not None and self._running() is self._token:
            self.loss.mark_seen(self.current.get().nearest_open(), self.scheduler.seq)

    def recorder(self) -> Recorder | None:
        lane: Lane | None = self.current.get()
        while lane is not None and lane.redirects:
            if isinstance(lane, Recorder):
                if lane.script is not None and lane.task is self.loop.current_task():
                    return lane
                lane.bypass()
            lane = lane.parent
        return None

    def lane(self, what: str) -> Lane:
        """The caller's stream, for something that a graph can't record."""
        self.check()
        lane = self.current.get()
        if not lane.redirects:
            return lane
        if self.recorder() is not None:
            raise Error(
                f"{what} can't be recorded in a graph, which takes only launches, fills and "
                "copies. Move it out of the `with gpu.record()` block"
            )
        return lane.nearest_open()

    # Queueing

    def run(self, op: Op, data: bytes) -> Task | None:
        """Queues on the current stream. None if that takes more care: use `queue`."""
        lane, run = self.current.get(), self._run
        if self._running() is not self._token:
            return None
        if (item := current_stage()) is not None and not lane.redirects:
            item.queues(op)
        if run is None or lane is not run.lane:
            if lane.redirects or len(self._commands) >= self._quick_below:
                return None
            if not self._scheduled:
                self.wake()
            if lane is not self._streak_lane:
                interrupts.guard()
                self._end_run()
                self._streak_lane, self._streak = lane, 0
            if self._streak < _RUN_AFTER:
                self._streak += 1
                task = _new(Task)
                task._engine = self
                task._command = command = Command(op, data, lane)
                self.scheduler.add(command)
                return task
            run = self._run = Run(self, lane)
        # Whatever would change the answer to the checks above ends the run first.
        noted = _new(RunTask)
        noted._run = run
        noted._index = index = len(run.ops)
        run.ops.append(op)
        run.data.append(data)
        if index == STREAK - 1:
            self._pump()
            self._end_run()
        return noted

    def queue(
        self, op: Op, data: Any, lane: Lane, held: bool = False, fresh: bool = False
    ) -> Command:
        """`fresh` is for a new buffer's contents, which nothing has a reason to wait for."""
        self._streak_lane = None
        if self._run is not None:
            self._end_run()
        if len(self._commands) >= self.max_queued and len(self.scheduler.ledger) >= self.max_queued:
            raise OverloadedError(
                f"{self.max_queued:,} commands are queued already (max_queued). "
                "Call `await gpu.drain()` now and then, or turn work away sooner"
            )
        if not self._scheduled:
            self.wake()
        command = Command(op, data, lane)
        if held:
            command.holds = 1
            command.more().context = copy_context()
        self.scheduler.add(command, after_marker=not fresh)
        for observer in self.completion.observers:
            observer.queued(command)
        if (item := current_stage()) is not None:
            item.queues(op, fresh)
        return command

    def lift(self, command: Command) -> None:
        self.scheduler.lift(command)
        self.wake()

    def withdraw(self, command: Command) -> bool:
        if not self.usable():
            return False  # such as from a coroutine that is being collected
        self._end_run()
        self.wake()
        return self.scheduler.withdraw(command)

    def start(self, chore: Iterator[None]) -> None:
        self.chores.append(chore)
        self.wake()

    def observe(self, observer: Observer, on: bool = True) -> None:
        self._end_run()
        observers = self.completion.observers
        if on:
            observers.append(observer)
        else:
            observers.remove(observer)
        self._set_speed()

    # Waiting

    def before_wait(self) -> None:
        """Checks the caller, and lets a run go as a whole if it can."""
        if self._running() is not self._token or self.forked:
            self.check_loop()
        if self._run is not None:
            self._pump()
            self._end_run()

    def hurry(self, command: Command) -> bool:
        """Submits a lone request now, as it has nobody to share a batch with.

        True if it has ended already and its caller may go on. A brief one ends sooner than the loop
        could turn, so it is watched for a moment; one task gets only so many such moments a turn.
        """
        completion = self.completion
        if self._hurried or completion.flights or len(self._commands) > _FEW or self._pumping:
            return False
        self._hurried, self._streak = True, 0
        if not self._scheduled:
            self.wake()
        self._pump(watch=self.loop.may_go_on)
        if command.state < DONE or not self.loop.may_go_on:
            return False
        task, self._lone_awaits = id(self.loop.current_task()), self._lone_awaits + 1
        # Where other tasks queue work too, the rest of the turn is better spent on one batch.
        self._hurried = self._lone not in (0, task)
        self._lone = task
        return self._lone_awaits < _LONE_AWAITS

    async def wait(self, command: Command, hurry: bool = True) -> None:
        if hurry and command.state < DONE and self.hurry(command):
            return
        if command.state < DONE:
            await self.loop.wait(command.more().callbacks)
        else:
            await anyio.lowlevel.checkpoint()

    async def wait_for_task(self, command: Command) -> None:
        """A stage that awaits its launch may read the state next, so it keeps its turn.

        Not while there are gates, as a later item may be the one to open them.
        """
        item, wait = current_stage(), self.wait(command, hurry=False)
        keeps = item is not None and not self.gated and item.holds_up_for_tasks()
        await (in_turn(wait) if keeps else wait)

    async def wait_for(self, callbacks: Callbacks) -> None:
        """Waits until the callbacks are called, or the device closes or is lost."""

        def stop(_: object) -> None:
            call_all(callbacks)

        self.on_stop[stop] = None
        try:
            await self.loop.wait(callbacks)
        finally:
            self.on_stop.pop(stop, None)

    def must_yield(self) -> bool:
        """Calls that finish at once don't suspend, so that a request's work stays in one batch.
        This keeps a long run of them from starving the loop, or from ignoring a cancellation."""
        task = id(self.loop.current_task())
        if task != self._paced:
            self._paced, self._paces = task, 0
        self._paces += 1
        return not self._paces % _PACE

    async def drain(self) -> None:
        self.check()
        await anyio.lowlevel.checkpoint()
        while not self._is_short() and self.stopped is None:
            await self.loop.wait(self._drained)
        self.check()


def _after_fork() -> None:
    for engine in _engines:
        engine.forked, engine._run = True, None
        engine._set_speed()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
