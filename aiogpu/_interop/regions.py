"""Which of our memories lies at an address that another library knows.

So memory that comes back to us, or comes twice, is ordered as one buffer.
"""

import contextlib
import weakref
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from aiogpu._core import Allocation, Lender, Memory, View, lock
from aiogpu._engine.driver import Driver
from aiogpu._engine.engine import Engine
from aiogpu._errors import ArgumentError, DeviceLostError

# A memory object and an offset in it. On CUDA, 0 and an address.
Place = tuple[int, int]


@dataclass(slots=True)
class Found:
    """A contiguous array of another library's."""

    place: Place
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    size: int  # in bytes
    extent: tuple[int, int]  # the start and end of all the memory that the library ties it to
    # Gives an allocation that ends with the extent, and what frees that and lets the array go.
    borrow: Callable[[], tuple[Allocation, Callable[[Any], None]]]
    readonly: bool = False


class Loan:
    """Another library's array keeps one of these for as long as it refers to our memory."""

    __slots__ = ("__weakref__", "_end", "_lease", "allocation", "memory")

    def __init__(self, memory: Memory, allocation: Allocation) -> None:
        self.memory = memory
        self.allocation = allocation
        self._lease: object = None
        self._end: Callable[[], None] | None = None  # none is needed while a command has it

    def __del__(self) -> None:
        self._lease = None  # so an allocation knows that it can wait for this memory
        if self._end is not None:
            self._end()


class Regions:
    """Its methods need the lock."""

    def __init__(self, engine: Engine, buffer: type[View]) -> None:
        self.engine = engine
        self.lender = Lender(engine.core.pool)
        self._buffer = buffer
        self._starts: list[Place] = []  # in order; no two regions overlap
        self._regions: dict[Place, tuple[int, weakref.ref[Memory]]] = {}  # with their ends
        self._entered: weakref.WeakSet[Memory] = weakref.WeakSet()
        self._gone: deque[Place] = deque()
        self._borrowed: dict[Allocation, weakref.ref[Memory]] = {}

    def expose(self, view: View, space: int, base: int) -> Loan:
        """`space` and `base` are the place of the allocation that the view lies in."""
        memory, (allocation, offset, _) = view._memory, view._address()
        assert memory is not None
        if memory not in self._entered:
            self.lender.expose(memory)
            start = base + offset - view._start
            self._enter((space, start), start + memory.size, memory)
        return Loan(memory, allocation)

    def extend(self, loan: Loan, wait: Callable[[], object]) -> None:
        """For one that no command covers. `wait` blocks until the library's work on it is over."""
        driver, memory = self.engine.driver, loan.memory
        pin = driver.pin(loan.allocation)
        if self.engine.stopped is not None:  # so nothing is reused, and it need only not be freed
            loan._end = partial(driver.releaser.run, partial(_unpin, driver, pin, wait))
            return
        loan._lease = self.lender.lend(memory)
        job = partial(_take_back, driver, self.lender, memory, pin, wait)
        loan._end = partial(driver.releaser.run, job)

    def whole(self, view: View) -> View:
        """A buffer on all the memory of a view that a command has. It may have been dropped."""
        assert view._memory is not None
        self.lender.expose(view._memory)
        return self.lender.view(self._buffer, self.engine, view._memory)

    def buffer_on(self, found: Found) -> Any:
        space, start = found.place
        met = self._meeting(space, start, start + found.size)
        if len(met) == 1 and met[0][0] <= start and start + found.size <= met[0][1]:
            _, end, memory = met[0]
        elif self._meeting(space, *found.extent):
            raise ArgumentError(
                "this array overlaps a part of its memory that was adopted before; adopt the whole "
                "first, and slice the buffer"
            )
        else:
            end, memory = found.extent[1], self._borrow(found)
        offset = memory.size - (end - start)
        whole = self.lender.view(self._buffer, self.engine, memory)
        return whole._part(offset, offset + found.size, found.dtype, found.shape, found.readonly)

    def _borrow(self, found: Found) -> Memory:
        driver, borrowed = self.engine.driver, self._borrowed
        allocation, free = found.borrow()
        driver.own(allocation, free)
        memory = self.lender.borrow(allocation)

        def give_back(_: object) -> None:
            del borrowed[allocation]
            driver.release(allocation)

        # Queued work and graphs have the memory too, so it goes only after the last of them.
        borrowed[allocation] = weakref.ref(memory, give_back)
        self._enter((found.place[0], found.extent[0]), found.extent[1], memory)
        return memory

    def _enter(self, start: Place, end: int, memory: Memory) -> None:
        self._entered.add(memory)
        if start[1] < end:
            self._meeting(*start, end)  # clears away those that were here before
            self._starts.insert(bisect_left(self._starts, start), start)
            gone = self._gone
            self._regions[start] = end, weakref.ref(memory, lambda _: gone.append(start))

    def _meeting(self, space: int, start: int, end: int) -> list[tuple[int, int, Memory]]:
        self.engine.core.collect()
        while self._gone:
            self._memory_at(self._gone.popleft())
        first = max(bisect_right(self._starts, (space, start)) - 1, 0)
        met = []
        for place in self._starts[first : bisect_left(self._starts, (space, end))]:
            stop = self._regions[place][0]
            if place[0] == space and start < min(stop, end) and (memory := self._memory_at(place)):
                met.append((place[1], stop, memory))
        return met

    def _memory_at(self, place: Place) -> Memory | None:
        """Forgets the region if its memory has been freed."""
        if place not in self._regions:
            return None
        memory = self._regions[place][1]()
        if memory is not None and memory.exposed:
            return memory
        del self._regions[place], self._starts[bisect_left(self._starts, place)]
        return None


def _take_back(
    driver: Driver, lender: Lender, memory: Memory, pin: object, wait: Callable[[], object]
) -> None:
    _unpin(driver, pin, wait)
    with lock:
        lender.take_back(memory)
    driver.player.alert()


def _unpin(driver: Driver, pin: object, wait: Callable[[], object]) -> None:
    # A library drops an array as soon as it has queued the last work on it.
    with contextlib.suppress(DeviceLostError):  # then nothing runs, as our next work will find
        wait()
    driver.unpin(pin)
