"""All that the engine asks of a backend, beside its player.

The core validates and orders; a backend does neither. Its methods raise only aiogpu's errors. Those
marked "blocking" are called on the device's threads, several at once. No other calls the driver.
"""

import os
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from aiogpu._backends.artifacts import Part
from aiogpu._backends.images import ImageForm, ImageSupport
from aiogpu._backends.info import DeviceInfo
from aiogpu._core import Allocation, Code, Op, Player
from aiogpu._errors import DeviceLostError, Error
from aiogpu._languages.signature import Signature


class LoadedKernel(Protocol):
    """A kernel in the driver. Dropping it, on any thread, frees it through `Garbage`."""

    signature: Signature
    max_local_items: int
    local_memory: int  # what it uses before any `Local` argument
    code: Code | None  # None if it can't be launched


class Garbage:
    """Driver objects to free. Destructors only leave a note here, since a release may block."""

    def __init__(self) -> None:
        self.releases: deque[Callable[[], object]] = deque()
        self.wake: Callable[[], object] = lambda: None

    def add(self, release: Callable[[], object]) -> None:
        self.releases.append(release)
        self.wake()

    def collect(self) -> None:
        """Blocking, and only ever on one thread."""
        while self.releases:
            self.releases.popleft()()


class Backend(Protocol):
    """An open device."""

    player: Player
    garbage: Garbage
    images: ImageSupport
    window: int  # how many commands may be with the player
    batch_size: int
    slab_size: int  # small buffers are cut from allocations of up to this size
    max_slab_block: int  # larger buffers get an allocation of their own
    has_native_graphs: bool
    prefers_native_graphs: bool
    replays_in_one: bool  # a native graph costs the driver's queue as little as one command

    def allocate(self, size: int, host: bool) -> Allocation:
        """Blocking. Device memory, or page-locked host memory."""

    def allocate_image(self, form: ImageForm) -> Allocation:
        """Blocking. It is ready for every use that `images` allows."""

    def free(self, allocation: Any) -> None:
        """Blocking."""

    def load(self, part: Part) -> Mapping[str, LoadedKernel]:
        """Blocking."""

    def refusal(self, status: int, op: Op | None) -> Error:
        """The error for what the driver has refused the player. A large transfer has no `op`."""

    def loss(self, status: int) -> DeviceLostError:
        """The error for a status after which the player can't go on."""

    def finish(self) -> None:
        """Blocking, until the device has nothing left to do. The player's thread has left."""

    def close(self) -> None:
        """Blocking. Frees what is left, after `finish` and after every allocation was freed."""


def value_places(signature: Signature, tight: bool) -> tuple[dict[int, tuple[int, int]], int]:
    """The offset and size of each value in a step's data, by its index, and the size of them all.

    They lie one after another if `tight`, and else at their push-constant offsets.
    """
    values = [(index, p) for index, p in enumerate(signature.parameters) if p.kind == "value"]
    places, end = {}, 0 if tight else signature.push_size
    if tight:
        for index, parameter in values:
            places[index] = end, parameter.type.size
            end += parameter.type.size
        return places, end
    for index, parameter in sorted(values, key=lambda pair: pair[1].offset)[::-1]:
        # The next member may begin in this one's trailing padding.
        places[index] = parameter.offset, min(parameter.type.size, end - parameter.offset)
        end = parameter.offset
    return places, -(-signature.push_size // 4) * 4


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 2


def must_share_cores(info: DeviceInfo) -> bool:
    """Whether a thread that spins would take a core from the device or from the loop."""
    return info.kind == "cpu" or cores() < 4
