"""A large transfer is a host command. When what it depends on has ended, the copier threads move it
in pieces on the transfer queues, beside whatever else the device is doing."""

from functools import partial

import numpy as np

from aiogpu._arguments.views import live
from aiogpu._core import (
    OVERWRITE,
    READ,
    SMALL_TRANSFER,
    Command,
    StreamState,
    View,
    clock,
    lock,
    outline,
)
from aiogpu._engine.allocation import trim
from aiogpu._engine.engine import Engine
from aiogpu._engine.failures import Failure
from aiogpu._engine.host_commands import when_free
from aiogpu._engine.mover import Mover
from aiogpu._engine.pieces import Pieces
from aiogpu._engine.ring import PIECE
from aiogpu._errors import DeviceLostError, Error, OutOfMemoryError, WithdrawnError
from aiogpu._loops.loops import Callbacks, call_all, current_loop

_HELD_SECONDS = 0.1  # after which a write that waits for a gate or a build lets its caller go


class LargeTransfer:
    def __init__(
        self,
        engine: Engine,
        view: View,
        array: np.ndarray,
        stream: StreamState,
        down: bool,
        fresh: bool,
    ) -> None:
        """Needs the lock."""
        uses = live(view)._uses(READ if down else OVERWRITE)
        op = outline("read", "download", uses) if down else outline("write", "upload", uses)
        self.command = engine.core.queue(op, stream, True, fresh)
        self._engine = engine
        self._at_risk = None if down or view._strides is None else view._memory
        self._mover = Mover(engine, view, down)
        self._size, self._dtype = self._mover.size, view._dtype
        self._down = down
        self._pieces = Pieces(self._mover.copiers, array)
        self._cancelled = self._retried = self._setting_aside = False
        self._started = 0.0
        engine.on_stop[self._stop] = None
        engine.core.callbacks_of(self.command)[self._ended] = None
        self._start_if_free()

    async def set_aside_if_held(self) -> bool:
        """A write behind a gate can't wait for it: its caller may be the one to open the gate."""
        engine, command, pieces = self._engine, self.command, self._pieces
        if command.holds < 2 or not command.pending:
            return False
        await engine.wait(command, _HELD_SECONDS if self._size > SMALL_TRANSFER else 0)
        with lock:
            if command.holds < 2 or not command.pending or pieces.array is None:
                return False
            self._setting_aside = True
            copy = np.empty(pieces.array.size, self._dtype)
            step = max(PIECE // copy.itemsize, 1)
            callbacks: Callbacks = {}
            outcomes: list[object] = []

            def work(index: int) -> None:
                pieces.copy(index * step, copy[index * step :][:step], into_array=False)

            def done(outcome: object) -> None:
                outcomes.append(outcome)
                call_all(callbacks)

            pieces.run(-(-copy.size // step), work, self._priority, done)
            engine.core.callbacks_of(command)[done] = None
        await current_loop().wait(callbacks, lambda: outcomes)
        with lock:
            if not command.pending:
                return False
            if outcomes[0] is None:
                self._pieces = Pieces(self._mover.copiers, copy)
                engine.core.keep(command)
            self._setting_aside = False
            self._start_if_free()
        return outcomes[0] is None

    def cancel(self) -> None:
        """The caller has gone."""
        self._cancelled = True
        if self._at_risk is not None:
            self._at_risk.expect_fault()
        self._pieces.stop()
        self._engine.pump.safely(self._give_up)

    def _give_up(self) -> None:
        if self.command.pending and not self._engine.withdraw(self.command):
            self._setting_aside = False
            self._start_if_free()

    def _priority(self) -> int:
        return self.command.priority

    def _start_if_free(self) -> None:
        when_free(self._engine, self.command, self._begin)

    def _begin(self) -> None:
        command, core = self.command, self._engine.core
        if self._setting_aside:
            return
        if not self._down:
            core.keep(command)  # like a small upload, it doesn't end a stream's tail
        core.start_host(command)
        self._started = clock()
        self._start()

    def _start(self) -> None:
        engine = self._engine
        if self.command.failure is not None or self._cancelled or engine.stopped is not None:
            engine.pump.post(partial(self._done, None))
        else:
            self._mover.start(self._pieces, self._priority, self._done)

    def _done(self, error: Error | None) -> None:
        command, engine = self.command, self._engine
        with lock:
            if isinstance(error, DeviceLostError):
                engine.lose(error)
            if command.has_ended():
                return
            if engine.stopped is not None:
                error = engine.stopped()
            elif isinstance(error, OutOfMemoryError) and not self._retried:
                self._retried = True  # a thread found no room for its piece of the ring
                trim(engine, self._start)
                return
            elif self._cancelled and not self._down:
                error = WithdrawnError("a write to this buffer was cancelled part of the way")
            failure = command.failure or (error and Failure(error, command))
            # Its caller gave up on its own failure, but may not know of one that it only met.
            if self._cancelled and failure and failure.began_at(command.stream, command.seq):
                failure.seen.setdefault(command.stream, command.seq)
            for observer in engine.core.observers:
                observer.transferred(command, self._started, clock(), self._size)
            engine.core.end_host(command, failure)
            engine.pump.run_now()

    def _stop(self, _: object) -> None:
        self._pieces.stop()

    def _ended(self, command: Command) -> None:
        self._engine.on_stop.pop(self._stop, None)
        self._pieces.stop()
