"""One open device: its core, and how callers queue work on it and wait, until it stops."""

from __future__ import annotations

import atexit
import os
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

from aiogpu._arguments.views import released
from aiogpu._backends.info import DeviceInfo
from aiogpu._core import Command, Copies, Core, Op, Packer, StreamState, Window, lock
from aiogpu._engine.allocator import Allocator
from aiogpu._engine.driver import Driver
from aiogpu._engine.failures import Failure
from aiogpu._engine.logs import catch_up, log_soon
from aiogpu._engine.pump import Pump
from aiogpu._engine.recorder import Recorder
from aiogpu._engine.reports import Reports
from aiogpu._engine.ring import Ring
from aiogpu._errors import ClosedError, DeviceLostError, Error, OverloadedError, WithdrawnError
from aiogpu._loops import interrupts, stage
from aiogpu._loops.loops import Callbacks, Loop, call_all, current_loop, current_task

_SHORT_BACKLOG = 4096
ENDED_AT_ONCE = 512  # commands, when very many are withdrawn or fail
_engines: dict[int, weakref.ref[Engine]] = {}  # a WeakSet can't be read while another thread adds


class Engine:
    """Any thread may call. Its state, like the core's, changes only under `lock`."""

    def __init__(
        self, driver: Driver, info: DeviceInfo, memory_limit: int | None, max_queued: int
    ) -> None:
        self.driver = driver
        self.backend = backend = driver.backend
        self.info = info
        self.max_queued = max_queued
        self.default = StreamState()
        self.current = ContextVar("aiogpu stream", default=self.default)
        self.memory = Allocator(driver, info, False, memory_limit)
        self.pinned = Allocator(driver, info, True, None)
        self.core = core = Core(
            self,
            driver.player,
            Window(backend.window, backend.batch_size),
            self.memory.pool,
            self.pinned.pool,
            driver.staging,
            self.current,
            stage.current,
            min(max_queued, 1 << 62),
        )
        self.pump = Pump(core, self._step, self._fail)
        self.present_turn = self.pump.present_turn
        self.copies = Copies()
        self.ring = Ring(driver)
        self.reports = Reports(self.default, info.name)
        # The leases of pinned arrays, which must not refer to us: the collector can't see into one.
        self.pins: dict[int, object] = {}
        self.on_stop: Callbacks = {}  # called with the error when the device closes or is lost
        self.stopped: Callable[[], Error] | None = None  # makes that error
        self.loss: Failure | None = None  # of the work that was unfinished when it was lost
        self.forked = False
        self.gated = 0  # streams' waits for gates, or for other devices, which may have some
        self.building = self.builds = self.cache_hits = 0
        # Of builds and foreign calls that wait for a turn's end: called with a loop that waits.
        self.held_news: Callbacks = {}
        self.sharing: Any = None  # with other libraries, once there has been any
        # For each kernel that is written in Python: its builds, and those that are ready to launch.
        self.python_programs: dict[object, dict[object, Any]] = {}
        self.array_packers: dict[object, list[Packer]] = {}
        self.index_checks: Any = None  # once there is a debug kernel
        self._drained: Callbacks = {}
        key = id(self)
        alive = _engines[key] = weakref.ref(self, lambda _: _engines.pop(key))
        # Only weakly, or the keeper would keep an unclosed device.
        driver.tend = lambda overdue: engine.pump.tend(overdue) if (engine := alive()) else None
        interrupts.protect_on_trio(Pump.present_turn, Pump.safely)

    # Who may call

    def check_process(self) -> None:
        if self.forked:
            raise Error(
                "this device was opened before a fork and belongs to the parent process. "
                "Start processes with the 'spawn' method and open a device in each"
            )

    def usable(self) -> bool:
        return self.stopped is None and not self.forked

    def check(self) -> None:
        if self.stopped is not None:
            self.mark_loss_seen()
            raise self.stopped()
        if self.forked:
            self.check_process()

    def mark_loss_seen(self) -> None:
        """The caller is being told of the loss, so its stream need not raise that again."""
        with lock:
            catch_up()
            if self.loss is not None:
                self.loss.mark_seen(self.current.get().nearest_open(), self.core.seq)

    def recorder(self, for_work: bool = True) -> Recorder | None:
        stream: StreamState | None = self.current.get()
        while stream is not None and stream.redirects:
            if isinstance(stream, Recorder):
                if stream.script is not None and stream.task is current_task():
                    return stream
                if for_work:
                    stream.bypass()
            stream = stream.parent
        return None

    def stream(self, what: str) -> StreamState:
        """The caller's stream, for something that a graph can't record."""
        if self.stopped is not None or self.forked:
            self.check()
        stream = self.current.get()
        if not stream.redirects:
            return stream
        if self.recorder() is not None:
            raise Error(
                f"{what} can't be recorded in a graph, which takes only launches, fills, "
                "copies and allocations. Move it out of the `with gpu.record()` block"
            )
        return stream.nearest_open()

    # What the core asks to have worded

    def refuse_work(self) -> NoReturn:
        self.check()
        raise OverloadedError(
            f"{self.max_queued:,} commands are queued already (max_queued). "
            "Call `await gpu.drain()` now and then, or turn work away sooner"
        )

    def refuse_released(self) -> NoReturn:
        raise released()

    def abandoned_read(self, command: Command) -> Failure:
        error = WithdrawnError(
            f"{command.op and command.op.name} reads a buffer that only withdrawn work was to "
            "fill; queue that work again, or write to the buffer first"
        )
        return Failure(error, command)

    def withdrawal(self) -> WithdrawnError:
        why = ", as the device closed" if self.stopped else ""
        return WithdrawnError(f"this work was withdrawn before it ran{why}; queue it again")

    def error_of(self, command: Command) -> Exception:
        """The error of a command that failed or was withdrawn, which now counts as seen."""
        failure: Failure | None = command.failure
        if failure is None:
            return self.withdrawal()
        with lock:
            catch_up()
            failure.mark_seen(command.stream, self.core.seq)
            return failure.error_of(command.stream, command.seq)

    # Queueing and waiting

    def fence(self, stream: StreamState | None = None) -> Command:
        """Of the whole device, if there is no stream."""
        with lock:
            return self.core.add_fence(stream or self.default, stream is None)

    def withdraw(self, command: Command) -> bool:
        """Needs the lock."""
        if not self.usable():
            return False
        self.pump.wake()
        return self.core.withdraw(command)

    def wait(self, command: Command, timeout: float = -1) -> Awaitable[None]:
        """Always lets the loop turn."""
        if self.forked:
            self.check_process()
        loop = current_loop()
        if self.held_news and (command.holds or command.op is None):
            self._ask_for_news(loop)
        return loop.wait(self.core.callbacks_of(command), command.has_ended, timeout)

    async def wait_until(self, callbacks: Callbacks, is_done: Callable[[], object]) -> None:
        """`callbacks` are called when the answer may have changed. A stop ends the wait too."""

        def stop(_: object) -> None:
            call_all(callbacks)

        def is_over() -> object:
            with lock:
                return self.stopped or is_done()

        self.on_stop[stop] = None
        try:
            while not is_over():
                await current_loop().wait(callbacks, is_over)
        finally:
            self.on_stop.pop(stop, None)

    async def drain(self) -> None:
        self.check()
        await current_loop().checkpoint()
        if not self._is_short():
            self.expect_all_work()
        await self.wait_until(self._drained, self._is_short)
        self.check()

    def expect_all_work(self) -> None:
        """For a wait that any work may end. Another loop may be waiting for the caller's thread,
        and must not keep its part until it turns."""
        self._ask_for_news(current_loop())
        with lock:
            self.core.release_other_turns()
            self.pump.wake()

    def _ask_for_news(self, loop: Loop) -> None:
        with lock:
            for ask in list(self.held_news):
                ask(loop)

    def _is_short(self) -> bool:
        return self.core.ledger.count <= min(_SHORT_BACKLOG, self.max_queued // 2)

    # Progress

    def _step(self) -> None:
        core = self.core
        if core.player.has_trouble:
            self._mend()
        core.advance()
        if core.failed:
            self.reports.note(core.failed)
            core.failed.clear()
        if self.stopped is None:
            core.collect()
            if self.memory.pool.needs_care or self.pinned.pool.needs_care:
                self.memory.serve(bool(self.gated) and not core.running)
                self.pinned.serve(False)
            if self._drained and self._is_short():
                call_all(self._drained)

    def _mend(self) -> None:
        def refused(status: int, command: Command, op: Op) -> Failure:
            error = self.backend.refusal(status, op)
            if isinstance(error, DeviceLostError):
                raise error
            return Failure(error, command)

        if status := self.core.player.lost_status:
            self.lose(self.backend.loss(status))
        elif self.loss is None:
            self.core.mend_refusal(refused)

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, DeviceLostError):  # a bug, but nothing may wait for ever
            bug = error
            error = DeviceLostError(f"aiogpu can't go on with this device: {bug!r}. Open it anew")
            error.__cause__ = bug
        self.lose(error)

    # The end

    def lose(self, error: DeviceLostError) -> None:
        def again() -> Error:
            fresh = DeviceLostError(*error.args)
            fresh.__cause__ = error.__cause__
            return fresh

        with lock:
            if self.stopped is None:
                log_soon("error", "device lost", device=self.info.name, error=str(error))
                self.loss = logged_failure(error)
                self.stop(again)
                self.end_all(self.loss, running=True)

    def stop(self, error: Callable[[], Error] | None = None) -> None:
        """From now on nothing is queued, submitted or allocated. Needs the lock."""
        if self.stopped is None:
            self.pump.chores.clear()
        self.stopped = error or _closed
        self.core.stop(error is None and not self.core.ledger.count)
        call_all(self.on_stop, self.stopped())
        # These refer to us, and the collector may be long in coming.
        self.python_programs, self.array_packers, self.index_checks = {}, {}, None
        interrupts.release(id(self.driver))

    def end_all(self, failure: Failure | None, running: bool) -> None:
        """Fails the pending work or else withdraws it: some now, and any more in slices."""

        def slices() -> Iterator[None]:
            while self.core.end_all(failure, running, ENDED_AT_ONCE):
                yield

        if next(rest := slices(), True) is None:
            self.pump.start(rest)


def logged_failure(error: Error) -> Failure:
    failure = Failure(error)
    failure.logged = True
    return failure


def all_engines() -> list[Engine]:
    return [engine for alive in list(_engines.values()) if (engine := alive()) is not None]


def _closed() -> Error:
    return ClosedError(
        "the device is closed; use it inside its `async with` block, or open it anew"
    )


@atexit.register
def _log_unseen() -> None:
    """A program may end without closing its device, and before the grace for failures has."""
    for engine in all_engines():
        if not engine.forked:
            engine.reports.flush()


def _after_fork() -> None:
    lock.reset()
    for engine in all_engines():
        engine.forked = True
        engine.core.stop(False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
