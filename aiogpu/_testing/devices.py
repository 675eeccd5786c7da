"""Steers an open device and reads its state. Call these on its event loop."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from unittest.mock import patch

from aiogpu._errors import DeviceLostError
from aiogpu._runtime.device import Device
from aiogpu._runtime.driver import STAGING_BYTES
from aiogpu._runtime.jobs import PIECE
from aiogpu._runtime.loop import Callbacks, call_all
from aiogpu._runtime.staging import SMALL


@dataclass(frozen=True)
class Sizes:
    window: int  # the most commands of one priority that the driver is given at a time
    small_transfer: int  # bytes up to which a transfer is staged at the call
    staging: int  # bytes for all small transfers together
    piece: int  # the most bytes that a large transfer moves at a time


@dataclass(frozen=True)
class Activity:
    asleep: bool  # it will do nothing until a call, a gate or the end of some work wakes it
    tracing: bool
    building: bool
    waiting_for_memory: bool  # an allocation waits for dropped buffers that work still uses


def sizes(gpu: Device) -> Sizes:
    """Where the device changes its ways, so that a test can go past each."""
    return Sizes(gpu._engine.backend.window, SMALL, STAGING_BYTES, PIECE)


def activity(gpu: Device) -> Activity:
    """What `statistics` leaves out. Asking wakes nothing."""
    engine = gpu._engine
    return Activity(
        asleep=not engine._scheduled,
        tracing=bool(engine.completion.observers),
        building=bool(engine.building),
        waiting_for_memory=bool(engine.pool._returned),
    )


@contextlib.contextmanager
def hold_completions(gpu: Device) -> Iterator[None]:
    """Submitted launches, fills and copies stay "running" until the block is left."""
    with patch.object(gpu._engine.backend, "poll", lambda ticket: False):
        yield


def lose(gpu: Device) -> None:
    """As if the driver had just reported a loss. Unfinished work has failed when this returns."""
    gpu._engine.lose(DeviceLostError("unplugged"))


def poll(gpu: Device) -> None:
    """Has the driver asked soon whether running work has ended, even if a thread waits for it."""
    gpu._engine.wake()


def trim(gpu: Device) -> None:
    """Gives up the pooled memory, pinned too, so that the next buffer needs an allocation."""
    gpu._engine.pool.trim(0)
    gpu._engine.pinned.trim(0)


async def releases_done(gpu: Device) -> None:
    """Returns once the driver has been given every release that is due for dropped objects."""
    engine = gpu._engine
    if engine.stopped is None:
        engine.collect()
    done: Callbacks = {}
    engine.driver.releaser.run(lambda: engine.loop.from_thread(call_all, done))
    await engine.loop.wait(done)
