"""Uploads and downloads. Each is one command, however it is staged.

A small one is copied through staging memory by its caller, and rides in a batch with the kernels
around it. One of pinned memory is a plain copy. Any other is a `LargeTransfer`.
"""

from functools import partial

import numpy as np

from aiogpu._arguments.hosts import copy_range
from aiogpu._core import SMALL_TRANSFER, Command, StreamState, View, lock
from aiogpu._engine.engine import Engine
from aiogpu._engine.large_transfers import LargeTransfer
from aiogpu._loops.loops import checkpoint
from aiogpu._loops.stage import in_turn


async def upload(
    engine: Engine, view: View, array: np.ndarray, stream: StreamState, fresh: bool
) -> None:
    """`fresh` is for a new buffer's contents, which nothing has a reason to wait for."""
    core, size = engine.core, view._nbytes
    if not size:
        return
    if array.base is not None and (pinned := _pinned(engine, array, view)) is not None:
        command = core.queue(engine.copies.copy(pinned, view), stream, False, fresh)
        await _finish(engine, command, command.holds > 0)
        return
    if size <= SMALL_TRANSFER:
        plain = array
        if not _is_plain(array, view):
            plain = np.empty(array.size, view._dtype)
            copy_range(array, 0, plain, into_array=False)
        # With staging full it waits for room, unless its caller may be the one to make some.
        if core.upload(view, plain, stream, fresh, engine.gated > 0 or engine.building > 0):
            if core.must_yield():
                await in_turn(checkpoint())
            return
    await _move(engine, view, array, stream, False, fresh)


async def download(engine: Engine, view: View, array: np.ndarray, stream: StreamState) -> None:
    core = engine.core
    if view._end == view._start:
        await checkpoint()
    elif array.base is not None and (pinned := _pinned(engine, array, view)) is not None:
        command = core.queue(engine.copies.copy(view, pinned), stream)
        await _finish(engine, command, command.holds > 0)
    elif (op := core.download_op(view)) is None:
        await _move(engine, view, array, stream, True, False)
    else:
        try:
            await _finish(engine, core.queue(op, stream), True)
            plain = array if _is_plain(array, view) else np.empty(array.size, view._dtype)
            if not core.copy_out(op, plain):
                engine.check()
        finally:
            del op  # or a traceback would keep its room
        if plain is not array:
            copy_range(array, 0, plain, into_array=True)


async def _move(
    engine: Engine, view: View, array: np.ndarray, stream: StreamState, down: bool, fresh: bool
) -> None:
    with lock:
        transfer = LargeTransfer(engine, view, array, stream, down, fresh)
    try:
        if down or not await in_turn(transfer.set_aside_if_held()):
            await _finish(engine, transfer.command, transfer.command.holds > 1)
    except BaseException:
        transfer.cancel()
        raise


async def _finish(engine: Engine, command: Command, may_be_held: bool) -> None:
    try:
        if not engine.core.submit_awaited(command):
            wait = engine.wait(command)
            # In a pipeline, a later item may be the one to open the gate.
            await (wait if may_be_held and engine.gated else in_turn(wait))
    except BaseException:
        engine.pump.safely(partial(engine.withdraw, command))
        raise
    if not command.succeeded:
        raise engine.error_of(command)


def _is_plain(array: np.ndarray, view: View) -> bool:
    return array.flags.c_contiguous and array.dtype == view._dtype


def _pinned(engine: Engine, array: np.ndarray, view: View) -> View | None:
    if not engine.pins or not _is_plain(array, view):
        return None
    with lock:
        return engine.pinned.pool.find(array.ctypes.data, array.nbytes)
