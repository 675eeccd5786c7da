"""All that the runtime asks of a backend.

The runtime validates and orders; a backend does neither. Its methods raise only aiogpu's errors.
Those marked "blocking" are called on the runtime's threads, several at once. The others are called
on the event loop and must never wait for the device.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from aiogpu._backends.artifacts import Part
from aiogpu._errors import Error
from aiogpu._languages.signature import Signature
from aiogpu._scheduling.work import Command

Triple = tuple[int, int, int]


class Allocation(Protocol):
    size: int
    address: int  # where the host sees it; 0 for device memory


class Region:
    """A range of an allocation."""

    __slots__ = ("allocation", "binding", "entire", "offset", "room", "size")

    def __init__(self, allocation: Any, offset: int, size: int, entire: bool = False) -> None:
        self.allocation = allocation
        self.offset = offset
        self.size = size
        self.room = size  # how far it could reach before it met another buffer
        self.entire = entire  # its user has the whole allocation to itself
        self.binding: Any = None  # the backend's form of it as a kernel argument, once made


class LoadedKernel(Protocol):
    """A kernel in the driver. Dropping it, on any thread, frees it through `Garbage`."""

    signature: Signature
    max_local_items: int
    local_memory: int  # what it uses before any `Local` argument


@dataclass(frozen=True, slots=True)
class Grid:
    dimensions: int
    items: Triple
    groups: Triple | None  # None, like `local`, where the driver chooses
    local: Triple | None


class Garbage:
    """Driver objects to free. Destructors only leave a note here, since a release may block."""

    def __init__(self) -> None:
        self.releases: deque[Callable[[], object]] = deque()
        self.wake: Callable[[], object] = lambda: None
        self.held = False  # work was given up on, and may still be using any of it

    def add(self, release: Callable[[], object]) -> None:
        self.releases.append(release)
        self.wake()

    def collect(self) -> None:
        """Blocking, and only ever on one thread."""
        while self.releases and not self.held:
            self.releases.popleft()()


class Refused(Exception):
    """The driver refused commands `start` to `stop`. Those before them were taken."""

    def __init__(self, error: Error, start: int, stop: int) -> None:
        self.error = error
        self.start = start
        self.stop = stop


class Backend(Protocol):
    """An open device. A *step* is its own form of one operation; a *ticket*, of one submission."""

    garbage: Garbage
    window: int  # how many commands the driver takes without blocking
    batch_size: int  # how many can be encoded in about a millisecond or two
    slab_size: int  # small buffers are cut from allocations of up to this size
    max_slab_block: int  # larger buffers get an allocation of their own
    calls_block_each_other: bool  # `allocate` and `load` can hold up calls on other threads
    has_native_graphs: bool
    prefers_native_graphs: bool

    def allocate(self, size: int, host: bool) -> Allocation:
        """Blocking. Device memory, or page-locked host memory."""

    def free(self, allocation: Any) -> None:
        """Blocking."""

    def load(self, part: Part) -> Mapping[str, LoadedKernel]:
        """Blocking."""

    def launch(self, kernel: Any, grid: Grid, arguments: Sequence[Region | int | None]) -> Any:
        """A step. One argument for each parameter that is not a value: a buffer, the size of a
        `local` array, or None: a uniform block that comes in the command's data, or one left out.

        A command's data is the values (packed tight for OpenCL, at their offsets for Vulkan),
        then those uniform blocks.
        """

    def copy(self, source: Region, target: Region) -> Any:
        """A step. One side may be host memory."""

    def stage(self, region: Region, staging: Any, down: bool) -> Any:
        """A step that copies from or `down` to host memory, at the offset in the command's data."""

    def fill(self, target: Region, pattern: bytes) -> tuple[Any, int]:
        """A step, and how many of the driver's commands it takes."""

    def record(
        self, commands: Sequence[Command], native: bool
    ) -> Generator[None, None, list[tuple[Any, int, int]]]:
        """Steps that together replay these commands, each with its weight and the number of
        commands in it. Up to 128 launches make one step. Yields often, so that the loop can go on.
        """

    def submit(self, commands: Sequence[Command], timed: bool) -> Any:
        """Runs the steps after those submitted before, with a barrier wherever the level rises.
        Returns a ticket or raises `Refused`; the rest of the commands are then submitted anew.
        """

    def poll(self, ticket: Any) -> bool:
        """Whether that submission has ended, with its writes visible to the host."""

    def wait(self, ticket: Any, stop: threading.Event, until: float = math.inf) -> None:
        """Blocking, without keeping a core busy, until it has ended or `stop` is set. It may give
        up at `until`, a `perf_counter` time."""

    def timings(self, ticket: Any) -> list[tuple[float, float]]:
        """When each command of an ended, timed submission ran: seconds on the device's clock."""

    def recycle(self, ticket: Any) -> None:
        """Takes back the ticket of an ended submission."""

    def transfer(self, source: Region, target: Region) -> None:
        """Blocking. A copy to or from host memory, beside the submitted work if possible."""

    def start_transfer(self, source: Region, target: Region) -> Any:
        """Starts the same copy, and returns a ticket."""

    def finish(self) -> None:
        """Blocking, until the device has nothing left to do."""

    def close(self) -> None:
        """Blocking. Frees what is left, after `finish` and after every allocation was freed."""
