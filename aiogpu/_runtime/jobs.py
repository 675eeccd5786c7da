"""Large transfers: host commands that the copier threads move in pieces."""

from __future__ import annotations

import threading
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from aiogpu._backends.seam import Allocation, Region
from aiogpu._errors import DeviceLostError, Error, OutOfMemoryError, WithdrawnError
from aiogpu._runtime.driver import Driver
from aiogpu._runtime.loop import Callbacks, call_all
from aiogpu._runtime.pieces import Pieces
from aiogpu._runtime.pool import Block, View
from aiogpu._runtime.staging import SMALL, bytes_of
from aiogpu._scheduling.ranges import Span
from aiogpu._scheduling.work import DONE, PENDING, RUNNING, Command, Failure

if TYPE_CHECKING:
    from aiogpu._runtime.engine import Engine

# Smaller pieces are slower, as each hands the GIL over twice. A cancellation waits for one.
PIECE = 8 << 20
_HELD_SECONDS = 0.1  # after which a write that waits for a gate or a build lets its caller go


class Ring:
    """Page-locked memory for large transfers: one piece for each copier thread."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._local = threading.local()
        self._lock = threading.Lock()
        self._unclaimed: list[Allocation] = []
        self._made = 0
        self._lost: DeviceLostError | None = None
        self.busy = 0  # transfers under way

    def transfer(self, source: Region, target: Region) -> None:
        # After a failed wait, the last copy may still be using this thread's piece.
        if self._lost is not None:
            raise DeviceLostError(*self._lost.args) from self._lost.__cause__
        try:
            self._driver.backend.transfer(source, target)
        except DeviceLostError as error:
            self._lost = error
            raise

    def piece(self) -> tuple[Allocation, np.ndarray]:
        if not hasattr(self._local, "piece"):
            with self._lock:
                if not self._unclaimed:
                    self._fill()
                allocation = self._unclaimed.pop()
            self._local.piece = (allocation, bytes_of(allocation))
        piece: tuple[Allocation, np.ndarray] = self._local.piece
        return piece

    def _fill(self) -> None:
        # While a driver pins memory, other threads' calls to it and to `mmap` may wait. So it is
        # all done before any piece moves, and in small steps.
        try:
            while self._made < sum(threads.count for threads in self._driver.copiers):
                self._unclaimed.append(self._driver.allocate(PIECE + 4, host=True))
                self._made += 1
        except OutOfMemoryError:
            if not self._unclaimed:
                raise


class Job:
    """One large transfer."""

    def __init__(
        self,
        engine: Engine,
        ring: Ring,
        command: Command,
        view: View,
        array: np.ndarray,
        pinned: Span | None,
        down: bool,
    ) -> None:
        self._engine = engine
        self._ring = ring
        self._command = command
        self._view = view
        self._pinned = pinned
        self._down = down
        self._pieces = Pieces(engine, array, down)
        self._cancelled = self._retried = False
        self._threads = engine.driver.copiers[down].count
        self._started = 0.0
        self._awaited: set[object] = set()
        engine.on_stop[self._stop] = None
        command.when_ended(self._ended)
        self._arrived(None)

    async def set_aside_if_held(self) -> bool:
        """A write behind a gate can't wait for it: its caller may be the one to open the gate."""
        engine, command = self._engine, self._command
        if command.holds < 2 or command.state != PENDING:
            return False
        # No cancel scope: an older anyio loses an asyncio cancellation that meets its deadline.
        enough: Callbacks = {}
        patience = _HELD_SECONDS if self._view.region.size > SMALL else 0
        engine.loop.later(patience, lambda: call_all(enough))
        command.when_ended(lambda _: call_all(enough))
        await engine.loop.wait(enough)
        if command.holds < 2 or command.state != PENDING:
            return False
        source = self._pieces.array
        assert source is not None
        copy = np.empty(source.size, self._view.dtype)
        step = max(PIECE // copy.itemsize, 1)
        copied: Callbacks = {}
        pieces = self._pieces
        self._awaited.add(self)

        def work(index: int) -> None:
            pieces.copy(index * step, copy[index * step :][:step], into_array=False)

        pieces.run(-(-copy.size // step), work, self._priority, lambda _: call_all(copied))
        command.when_ended(lambda _: call_all(copied))
        await engine.loop.wait(copied)
        if command.state != PENDING:
            return False
        self._pieces = Pieces(engine, copy, False)
        command.more().kept = True
        self._arrived(self)
        return True

    def cancel(self) -> None:
        """The caller has gone. A pinned transfer that can't be withdrawn goes on."""
        if self._pinned is None:
            self._pieces.stop()
            self._cancelled = True
        if self._command.state == PENDING and not self._engine.withdraw(self._command):
            self._arrived(self)

    def _priority(self) -> int:
        return self._command.priority

    def _arrived(self, what: object) -> None:
        self._awaited.discard(what)
        command, engine = self._command, self._engine
        if self._awaited or command.state != PENDING or engine.stopped is not None:
            return
        # Looked up each time, as a withdrawal ahead of it can leave it with other dependencies.
        for dep in command.deps:
            if dep.state < DONE:
                self._awaited.add(dep)
                dep.when_ended(self._arrived)
        if self._awaited:
            return
        command.state = RUNNING
        command.more().kept = not self._down  # like a small upload, it doesn't end a stream's tail
        self._ring.busy += 1
        command.failure = command.failure or engine.scheduler.faults.met_by(command)
        self._started = perf_counter()
        self._start()

    def _start(self) -> None:
        command, engine = self._command, self._engine
        if command.failure is not None or self._cancelled or engine.stopped is not None:
            engine.loop.soon(self._done, None)
        elif self._pinned is not None and engine.completion.has_room_for_copy():
            engine.completion.new_copies.append((*self._pinned_ends(), self._done))
            engine.wake()
        elif self._pinned is not None:
            ends = self._pinned_ends()
            self._pieces.run(1, lambda _: self._ring.transfer(*ends), self._priority, self._done)
        else:
            count = -(-self._view.region.size // self._piece_size())
            self._pieces.run(count, self._move_piece, self._priority, self._done)

    def _piece_size(self) -> int:
        # A middling transfer is cut finer, so that it too keeps several threads busy.
        size = min(max(-(-self._view.region.size // self._threads) + 4096, 1 << 20), PIECE)
        return size - size % self._view.dtype.itemsize

    def _pinned_ends(self) -> tuple[Region, Region]:
        assert self._pinned is not None
        device, host = self._view.region, pinned_region(self._pinned)
        return (device, host) if self._down else (host, device)

    def _move_piece(self, index: int) -> None:
        whole, dtype = self._view.region, self._view.dtype
        start = index * self._piece_size()
        size = min(self._piece_size(), whole.size - start)
        piece, memory = self._ring.piece()
        skew = (whole.offset + start) & 3  # alike on both sides, or a driver may copy byte by byte
        device, host = (
            Region(whole.allocation, whole.offset + start, size, whole.entire),
            Region(piece, skew, size),
        )
        flat = memory[skew : skew + size].view(dtype)
        if self._down:
            self._ring.transfer(device, host)
            self._pieces.copy(start // dtype.itemsize, flat, into_array=True)
        elif self._pieces.copy(start // dtype.itemsize, flat, into_array=False):
            self._ring.transfer(host, device)

    def _done(self, error: Error | None) -> None:
        command, engine = self._command, self._engine
        if isinstance(error, DeviceLostError):
            engine.lose(error)
        if command.state >= DONE:
            return
        if engine.stopped is not None:
            error = engine.stopped()
        elif isinstance(error, OutOfMemoryError) and not self._retried:
            self._retried = True  # a thread found no room for its piece of the ring
            engine.trim(self._start)
            return
        elif self._cancelled and not self._down:
            error = WithdrawnError("a write to this buffer was cancelled part of the way")
        if error is not None and command.failure is None:
            command.failure = Failure(error, command)
        # Its caller gave up on its own failure, but may not know of one that it only met.
        failure, place = command.failure, (command.lane.key, command.seq)
        if self._cancelled and failure is not None and failure.origin == place:
            failure.seen.setdefault(*place)
        for observer in engine.completion.observers:
            observer.transferred(command, self._started, perf_counter(), self._view.region.size)
        engine.scheduler.end_host(command)
        engine.wake()

    def _stop(self, _: object) -> None:
        self._pieces.stop()

    def _ended(self, command: Command) -> None:
        self._engine.on_stop.pop(self._stop, None)
        self._ring.busy -= bool(self._started)
        self._pieces.stop()


def pinned_region(pinned: Span) -> Region:
    block = pinned.memory
    assert isinstance(block, Block)
    return Region(block.slab.allocation, block.offset + pinned.start, pinned.end - pinned.start)
