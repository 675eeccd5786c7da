"""Drives the scheduler and the backend from the event loop, a little on each turn."""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from time import perf_counter
from typing import TYPE_CHECKING, Any

import anyio.lowlevel

from aiogpu._backends.info import DeviceInfo
from aiogpu._errors import ClosedError, DeviceLostError, Error, OverloadedError
from aiogpu._log import logger
from aiogpu._runtime import interrupts
from aiogpu._runtime.completion import Completion, Observer
from aiogpu._runtime.driver import Driver
from aiogpu._runtime.loop import Callbacks, Loop, call_all
from aiogpu._runtime.pool import Lease, Pool
from aiogpu._runtime.reports import Reports
from aiogpu._runtime.runs import Repeats, Run, RunTask
from aiogpu._runtime.task import Task
from aiogpu._runtime.transfers import Transfers
from aiogpu._scheduling.ledger import Lane
from aiogpu._scheduling.ranges import FILLED, Memory, Span
from aiogpu._scheduling.scheduler import Scheduler, notify
from aiogpu._scheduling.window import Window
from aiogpu._scheduling.work import DONE, FAILED, Command, Cost, Failure, Op

if TYPE_CHECKING:
    from aiogpu._runtime.calls import Call

_TURN_SECONDS = 0.0005  # of our own work, after which the loop gets its turn
_RUN_AFTER = 4  # launches in a row on one stream, after which further ones make a run
_STREAK = 128  # and after which the device starts on them without waiting for the turn to end
_FEW = 8  # commands of a lone request
_LONE_AWAITS = 8  # of those, that may end in one turn without suspending their caller
_PACE = 64  # awaits in a row that one task may pass without suspending
_SHORT_BACKLOG = 4096
_new = object.__new__
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Recorder(Lane):
    """Stands in for the current stream while one task records a graph."""

    __slots__ = ("calls", "task")

    def __init__(self, parent: Lane, task: object) -> None:
        super().__init__(parent=parent)
        self.redirects = True
        self.task = task
        self.calls: list[Call] | None = []  # None once the recording has ended


class Engine:
    def __init__(
        self,
        loop: Loop,
        driver: Driver,
        info: DeviceInfo,
        memory_limit: int | None,
        max_queued: int,
    ) -> None:
        self.loop = loop
        self.driver = driver
        self.backend = backend = driver.backend
        self.info = info
        self.scheduler = Scheduler(Window(backend.window, backend.batch_size))
        self.completion = Completion(loop, driver, self.scheduler)
        self.default = Lane(name="default stream")
        self.current = ContextVar("aiogpu stream", default=self.default)
        self.reports = Reports(loop, self.default, info.name)
        self.pool = Pool(self, host=False, limit=memory_limit)
        self.pinned = Pool(self, host=True, limit=None)
        self.transfers = Transfers(self)
        self.costs: dict[object, Cost] = {}  # of fills and copies, by size
        self.nowhere = Span(Memory(1, FILLED), 0, 1)  # stands for all empty buffers
        # Of pinned arrays, which must not refer to us: the collector can't see through an array.
        self.pins: dict[int, Lease] = {}
        self.dropped: deque[Callable[[], None]] = deque()  # notes that destructors have left
        self.chores: deque[Iterator[None]] = deque()  # long work on the loop, done in slices
        self.on_stop: Callbacks = {}  # called with the error when the device closes or is lost
        self.stopped: Callable[[], Error] | None = None  # makes that error
        self.max_queued = max_queued
        self.forked = False
        self.building = self.builds = self.cache_hits = 0
        self._quick_below = max_queued - _STREAK  # -1 while every command needs a closer look
        self._commands = self.scheduler.ledger.commands
        self._running, self._token = loop.running, loop.token
        self._scheduled = False
        self._poked = False
        self._pumping = self._paused = False
        self._drained: Callbacks = {}
        self._streak_lane: Lane | None = None
        self._streak = 0
        self._run: Run | None = None
        self.repeats = Repeats(self)
        self._hurried = False
        self._lone = self._lone_awaits = 0  # which task is hurrying in this turn, and how often
        self._paced = 0
        self._paces = 0
        _engines.add(self)
        interrupts.hold(id(driver))
        alive = weakref.ref(self)  # or the driver's threads would keep an unclosed device
        driver.gate_opened = lambda: (it := alive()) and it.loop.from_thread(it.wake)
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
            raise self.stopped()
        interrupts.guard()
        if self._running() is not self._token or self.forked or self._run is not None:
            self.check_loop()

    def recorder(self) -> Recorder | None:
        lane: Lane | None = self.current.get()
        while lane is not None and lane.redirects:
            if (
                isinstance(lane, Recorder)
                and lane.calls is not None
                and lane.task is self.loop.current_task()
            ):
                return lane
            lane = lane.parent
        return None

    def lane(self, what: str) -> Lane:
        """The caller's stream, for something that a graph can't record."""
        self.check()
        lane = self.current.get()
        if lane.redirects and self.recorder() is not None:
            raise Error(
                f"{what} can't be recorded in a graph, which takes only launches, fills and "
                "copies. Move it out of the `with gpu.record()` block"
            )
        while lane.redirects and lane.parent is not None:
            lane = lane.parent
        return lane

    # Queueing

    def run(self, op: Op, data: bytes) -> Task | None:
        """Queues on the current stream. None if that takes more care: use `queue`."""
        lane = self.current.get()
        if (
            lane.redirects
            or self._running() is not self._token
            or len(self._commands) >= self._quick_below
        ):
            return None
        if not self._scheduled:
            self.wake()
        if lane is self._streak_lane:
            streak = self._streak = self._streak + 1
        else:
            interrupts.guard()
            self._end_run()
            self._streak_lane = lane
            streak = self._streak = 1
        if streak <= _RUN_AFTER:
            task = _new(Task)
            task._engine = self
            task._command = command = Command(op, data, lane)
            self.scheduler.add(command)
            return task
        run = self._run
        if run is None:
            run = self._run = Run(self, lane)
        noted = _new(RunTask)
        noted._run = run
        noted._index = len(run.ops)
        run.ops.append(op)
        run.data.append(data)
        if not streak % _STREAK:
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
        self._hurried = True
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

    # The turn

    def wake(self) -> None:
        if not self._scheduled and self.stopped is None:
            self._scheduled = True
            self.loop.soon(self._turn)

    def leave_note(self, note: Callable[[], None]) -> None:
        """For destructors, which run on any thread and between any two bytecodes."""
        if self.stopped is None and not self.forked:
            self.dropped.append(note)
            if not self._poked:
                self._poked = True
                on_loop = self._running() is self._token
                (self.loop.soon if on_loop else self.loop.from_thread)(self._read_notes)

    def collect(self) -> None:
        """Returns dropped memory that no command uses to its pool."""
        dropped, freed = self.dropped, self.scheduler.freed
        if dropped:
            self._end_run()
        while dropped:
            dropped.popleft()()
        while freed:
            block = freed.pop()
            block.pool.take_back(block)  # type: ignore[attr-defined]

    def trim(self, then: Callable[[], object]) -> None:
        """Gives all unused memory back, and calls `then` on the loop once the driver has it."""
        self.pool.trim(0)
        self.pinned.trim(0)
        self.driver.releaser.run(lambda: self.loop.from_thread(then))

    def _read_notes(self) -> None:
        self._poked = False
        if self.stopped is None:
            self.collect()

    def _turn(self) -> None:
        self._streak_lane, self._paced, self._hurried = None, 0, False
        self._lone = self._lone_awaits = 0
        more = self._pump()
        if not self._commands:
            self.transfers.staging.rest()
        if self._may_poll():
            more = self.completion.keep_polling(self._woken) or more
        if more and self.stopped is None:
            self.loop.soon(self._turn)
        else:
            self._scheduled = False

    def _may_poll(self) -> bool:
        return self.stopped is None and not self._paused and not self.driver.exiting

    def _woken(self, failure: DeviceLostError | None) -> None:
        if failure is not None:
            self.lose(failure)
        elif not self._scheduled and self.stopped is None:
            self._scheduled = True
            self._turn()

    def _pump(self, watch: bool = False) -> bool:
        """Does what can be done now, for a short while. True if there is more."""
        if self._pumping or self.stopped is not None or self.driver.exiting:
            return False
        gate = self.driver.gate
        if gate is not None and not gate.acquire(False):
            self._end_run()
            self._paused = True
            self.driver.loop_served.clear()
            return False
        if self._paused:
            self.driver.loop_served.set()
        self._pumping, self._paused = True, False
        scheduler, completion, chores = self.scheduler, self.completion, self.chores
        try:
            deadline = perf_counter() + _TURN_SECONDS
            late = completion.reap(deadline)
            if completion.copies or completion.new_copies:
                completion.move_copies()
            if not late and (chores or scheduler.ready or scheduler.lifts or self._run is not None):
                if chores:
                    self._end_run()
                while chores and perf_counter() < deadline:
                    if next(chores[0], True):
                        chores.popleft()
                late = self._submit_until(deadline)
                if self._run is not None:
                    self._end_run(self.repeats.find(self._run))
                    late = self._submit_until(deadline)
            if watch:
                completion.watch_briefly()
            if scheduler.freed:
                self.collect()
            if scheduler.failed:
                self.reports.note(scheduler.failed)
                scheduler.failed.clear()
            if self._drained and self._is_short():
                call_all(self._drained)
            return late or bool(chores or scheduler.lifts)
        except DeviceLostError as error:
            self.lose(error)
        except Exception as bug:
            # Nothing may wait for ever, whatever went wrong.
            lost = DeviceLostError(f"aiogpu can't go on with this device: {bug!r}. Open it anew")
            lost.__cause__ = bug
            self.lose(lost)
        finally:
            self._pumping = False
            if gate is not None:
                gate.release()
        return False

    def _submit_until(self, deadline: float) -> bool:
        scheduler = self.scheduler
        while (scheduler.ready or scheduler.lifts) and (batch := scheduler.take()) is not None:
            self.completion.submit(batch)
            if perf_counter() > deadline:
                return True
        return False

    def _end_run(self, whole: Op | None = None) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.queue_each() if whole is None else run.queue_as(whole)

    def _is_short(self) -> bool:
        return len(self.scheduler.ledger) <= min(_SHORT_BACKLOG, self.max_queued // 2)

    # The end

    def lose(self, error: DeviceLostError) -> None:
        if self.stopped is not None:
            return
        logger().error("device lost", device=self.info.name, error=str(error))

        def again() -> Error:
            fresh = DeviceLostError(*error.args)
            fresh.__cause__ = error.__cause__
            return fresh

        self.stop(again)
        self.fail_all(error)

    def fail_all(self, error: Error) -> None:
        self.backend.garbage.held = not self.driver.stopped.is_set()
        failure = Failure(error)
        failure.logged = True
        scheduler = self.scheduler
        commands = [command for command in self._commands if command.state < DONE]
        for ledger in {scheduler.ledger, *(command.lane for command in commands)}:
            fences, ledger.fences = ledger.fences, []
            for fence in fences:
                fence.state, fence.failure = FAILED, failure
                notify(fence)
        for command in commands:
            command.failure = failure
        self.completion.flights.clear()
        scheduler.end(commands)

    def stop(self, error: Callable[[], Error] | None = None) -> None:
        """From now on nothing is queued, submitted or allocated."""
        self._end_run()
        self.repeats.clear()
        self.stopped = error or _closed
        self._set_speed()
        self.chores.clear()
        self.completion.new_copies.clear()
        self.driver.loop_served.set()
        self.scheduler.ready.clear()
        call_all(self.on_stop, self.stopped())
        call_all(self._drained)
        interrupts.release(id(self.driver))

    def _set_speed(self) -> None:
        careful = self.stopped or self.forked or self.completion.observers
        self._quick_below = -1 if careful else self.max_queued - _STREAK


def _closed() -> Error:
    return ClosedError(
        "the device is closed; use it inside its `async with` block, or open it anew"
    )


def _after_fork() -> None:
    for engine in _engines:
        engine.forked = True
        engine._set_speed()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
