"""Uploads and downloads. Each is one command, however it is staged.

A small one is copied through staging memory on the loop, and rides in a batch with the kernels
around it. A large one is a host command: when what it depends on has ended, the copier threads move
it in pieces on the transfer queues, beside whatever else the device is doing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import anyio
import anyio.lowlevel
import numpy as np

from aiogpu._runtime.hosts import copy_range
from aiogpu._runtime.jobs import Job, Ring, pinned_region
from aiogpu._runtime.pool import View
from aiogpu._runtime.stage import in_turn
from aiogpu._runtime.staging import SMALL, Staging
from aiogpu._runtime.task import error_of
from aiogpu._scheduling.ledger import Lane
from aiogpu._scheduling.ranges import Span
from aiogpu._scheduling.work import DONE, Command, Cost, Op

if TYPE_CHECKING:
    from aiogpu._runtime.engine import Engine


class Transfers:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.staging = Staging(engine.driver.staging)
        self._cost = Cost(2e-6, known=True)
        self.ring = Ring(engine.driver)

    async def upload(self, view: View, array: np.ndarray, lane: Lane, fresh: bool) -> None:
        engine, staging, size = self._engine, self.staging, view.end - view.start
        pinned = self._pinned(array, view) if engine.pinned.in_use else None
        offset = staging.take(size, view.region.offset) if size and pinned is None else None
        if offset is None:
            if size:
                await self._move(view, array, pinned, lane, False, fresh)
            return
        self._stage(offset, view, array, False)
        op = view.upload
        if op is None:
            op = view.upload = self._staged_op(view, down=False)
        command = engine.queue(op, offset, lane, False, fresh)
        command.more().kept = True
        staging.users.append(command)
        if engine.must_yield():
            await in_turn(anyio.lowlevel.checkpoint())

    async def download(self, view: View, array: np.ndarray, lane: Lane) -> None:
        engine, staging, size = self._engine, self.staging, view.end - view.start
        pinned = self._pinned(array, view) if engine.pinned.in_use else None
        offset = staging.take(size, view.region.offset) if size and pinned is None else None
        if offset is None:
            if size:
                await self._move(view, array, pinned, lane, True, False)
            else:
                await anyio.lowlevel.checkpoint()
            return
        op = view.download
        if op is None:
            op = view.download = self._staged_op(view, down=True)
        command = engine.queue(op, offset, lane)
        staging.users.append(command)
        staging.readers[offset // SMALL] += 1
        # `_finish`, spelled out: every request comes by here, and that costs two more coroutines.
        try:
            if not engine.hurry(command):
                if command.state < DONE:
                    await engine.loop.wait(command.more().callbacks)
                else:
                    await anyio.lowlevel.checkpoint()
        except BaseException:
            engine.withdraw(command)
            raise
        finally:
            staging.readers[offset // SMALL] -= 1
        if command.state != DONE:
            raise error_of(engine, command)
        if engine.stopped is not None:
            raise engine.stopped()  # and the staging memory is gone
        self._stage(offset, view, array, True)

    async def _move(
        self,
        view: View,
        array: np.ndarray,
        pinned: Span | None,
        lane: Lane,
        down: bool,
        fresh: bool,
    ) -> None:
        engine = self._engine
        if pinned is not None and view.region.size <= SMALL:
            ends = (view.region, pinned_region(pinned))
            step = engine.backend.copy(*(ends if down else ends[::-1]))
            command = engine.queue(self._op(view, pinned, step, down), b"", lane, fresh=fresh)
            await self._finish(command, blocked=command.holds > 0)
            return
        command = engine.queue(self._op(view, pinned, None, down), b"", lane, True, fresh)
        job = Job(engine, self.ring, command, view, array, pinned, down)
        try:
            if not down and pinned is None and await in_turn(job.set_aside_if_held()):
                return
            await self._finish(command, blocked=command.holds > 1)
        except BaseException:
            job.cancel()
            raise

    async def _finish(self, command: Command, blocked: bool) -> None:
        engine = self._engine
        wait = engine.wait(command)
        try:
            # In a pipeline, a later item may be the one to open the gate.
            await (wait if blocked and engine.gated else in_turn(wait))
        except BaseException:
            engine.withdraw(command)
            raise
        if command.state != DONE:
            raise error_of(engine, command)

    def _op(self, view: View, pinned: Span | None, step: Any, down: bool) -> Op:
        # Pinned memory only counts as read: that keeps it alive, and its contents are the user's.
        held: tuple[Span, ...] = () if pinned is None else (pinned,)
        if down:
            return Op("read", step, (view, *held), (), self._cost, kind="download")
        return Op("write", step, held, (view,), self._cost, overwrites=True, kind="upload")

    def _staged_op(self, view: View, down: bool) -> Op:
        step = self._engine.backend.stage(view.region, self.staging.allocation, down)
        return self._op(view, None, step, down)

    def _stage(self, offset: int, view: View, array: np.ndarray, into_array: bool) -> None:
        dtype = view.dtype
        staged = np.ndarray(array.shape, dtype, self.staging.bytes, offset)
        if dtype.kind == "V":
            copy_range(array, 0, staged.reshape(-1), into_array)
        elif into_array:
            array[...] = staged
        else:
            staged[...] = array

    def _pinned(self, array: np.ndarray, view: View) -> Span | None:
        pool = self._engine.pinned
        if array.base is None or not array.flags.c_contiguous:
            return None
        return pool.find(array.ctypes.data, array.nbytes) if array.dtype == view.dtype else None
