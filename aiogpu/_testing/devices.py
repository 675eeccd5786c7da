"""Steers an open device and reads its state."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from aiogpu._api.device import Device
from aiogpu._core import SMALL_TRANSFER, STAGING_BYTES, lock
from aiogpu._engine.ring import PIECE
from aiogpu._errors import DeviceLostError
from aiogpu._loops.loops import Callbacks, call_all, current_loop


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
    return Sizes(gpu._engine.backend.window, SMALL_TRANSFER, STAGING_BYTES, PIECE)


def activity(gpu: Device) -> Activity:
    """What `statistics` leaves out. Asking wakes nothing."""
    engine = gpu._engine
    return Activity(
        asleep=not engine.core.turns and not engine.pump.chores,
        tracing=bool(engine.core.observers),
        building=bool(engine.building),
        waiting_for_memory=bool(engine.memory.line or engine.memory.returned),
    )


@contextlib.contextmanager
def hold_completions(gpu: Device) -> Iterator[None]:
    """Launches, fills and copies that are submitted inside the block stay "running" in it."""
    gpu._engine.core.hold_completions(True)
    try:
        yield
    finally:
        gpu._engine.core.hold_completions(False)
        poll(gpu)


def lose(gpu: Device) -> None:
    """As if the driver had just reported a loss. Unfinished work has failed when this returns."""
    gpu._engine.lose(DeviceLostError("unplugged"))


def is_catching_up(gpu: Device) -> bool:
    """Whether it has put work off to a later turn, such as letting go what a gate held."""
    return bool(gpu._engine.pump.chores)


def poll(gpu: Device) -> None:
    """Has the device look soon whether running work has ended."""
    with lock:
        gpu._engine.pump.wake()


def trim(gpu: Device) -> None:
    """Gives up the pooled memory, pinned too, so that the next buffer needs an allocation."""
    with lock:
        gpu._engine.core.collect()
        gpu._engine.memory.trim(0)
        gpu._engine.pinned.trim(0)


async def releases_done(gpu: Device) -> None:
    """Returns once the driver has been given every release that is due for dropped objects."""
    engine = gpu._engine
    done = threading.Event()
    callbacks: Callbacks = {}
    with lock:
        engine.pump.run_now()
    engine.driver.releaser.run(done.set)
    engine.driver.releaser.run(lambda: call_all(callbacks))
    await current_loop().wait(callbacks, done.is_set)
