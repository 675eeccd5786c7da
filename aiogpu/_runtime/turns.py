"""What a device does on each turn of the event loop, until it is closed or lost: a little
retiring, chores and submitting."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter

from aiogpu._backends.info import DeviceInfo
from aiogpu._errors import ClosedError, DeviceLostError, Error
from aiogpu._log import logger
from aiogpu._runtime import interrupts
from aiogpu._runtime.completion import Completion
from aiogpu._runtime.driver import Driver
from aiogpu._runtime.loop import Callbacks, Loop, call_all
from aiogpu._runtime.pool import Pool
from aiogpu._runtime.reports import Reports
from aiogpu._runtime.runs import Repeats, Run
from aiogpu._runtime.transfers import Transfers
from aiogpu._scheduling.ledger import Lane
from aiogpu._scheduling.scheduler import Scheduler, notify
from aiogpu._scheduling.window import Window
from aiogpu._scheduling.work import DONE, FAILED, Failure, Op

_TURN_SECONDS = 0.0005  # of our own work, after which the loop gets its turn
_SHORT_BACKLOG = 4096
STREAK = 128  # launches in a row after which the device starts without waiting for the turn to end


class Turns:
    pool: Pool
    pinned: Pool
    transfers: Transfers
    repeats: Repeats

    def __init__(self, loop: Loop, driver: Driver, info: DeviceInfo, max_queued: int) -> None:
        self.loop = loop
        self.driver = driver
        self.backend = backend = driver.backend
        self.info = info
        self.scheduler = Scheduler(Window(backend.window, backend.batch_size))
        self.completion = Completion(loop, driver, self.scheduler)
        self.default = Lane(name="default stream")
        self.reports = Reports(loop, self.default, info.name)
        self.dropped: deque[Callable[[], None]] = deque()  # notes that destructors have left
        self.chores: deque[Iterator[None]] = deque()  # long work on the loop, done in slices
        self.on_stop: Callbacks = {}  # called with the error when the device closes or is lost
        self.stopped: Callable[[], Error] | None = None  # makes that error
        self.loss: Failure | None = None  # of the work that was unfinished when it was lost
        self.max_queued = max_queued
        self.forked = False
        self._commands = self.scheduler.ledger.commands
        self._running, self._token = loop.running, loop.token
        self._scheduled = self._poked = self._pumping = self._paused = False
        self._drained: Callbacks = {}
        self._run: Run | None = None
        self._begin_turn()
        self._set_speed()
        interrupts.hold(id(driver))
        alive = weakref.ref(self)  # or the driver's threads would keep an unclosed device
        driver.gate_opened = lambda: (it := alive()) and it.loop.from_thread(it.wake)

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

    def _begin_turn(self) -> None:
        """Starts anew the count of what callers have done since the loop last turned."""
        self._streak_lane: Lane | None = None  # the stream of the last launch
        self._hurried = False
        self._lone = self._lone_awaits = 0  # which task is hurrying, and how often
        self._paced = 0  # which task is passing awaits without suspending

    def _turn(self) -> None:
        self._begin_turn()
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
            late = completion.reap(deadline) if completion.flights or completion.spent else False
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
        self.loss = self.fail_all(error)

    def fail_all(self, error: Error) -> Failure:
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
        return failure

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
        """Sets the backlog below which launches take the quick way: none, if all need a look."""
        careful = self.stopped or self.forked or self.completion.observers
        self._quick_below = -1 if careful else self.max_queued - STREAK


def _closed() -> Error:
    return ClosedError(
        "the device is closed; use it inside its `async with` block, or open it anew"
    )
