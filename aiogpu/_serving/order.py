"""Keeps a pipeline's items in the source's order.

One item at a time has the turn. It keeps it through aiogpu's allocations and uploads, so what it
launches then is queued ahead of all that the next item does. The turn ends at a read, which leaves
the item's kernels and download to run beside the next one's upload, or at any other wait.

A stage may come back to shared state after a read. So where items share any, a read only lets the
next item begin. That one uploads, and stops at its last await before it launches, until this one
has ended or waits for something else. Earlier items tell which await that is.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
)

import anyio.lowlevel
import numpy as np

from aiogpu._core import Memory, Op
from aiogpu._loops import stage
from aiogpu._loops.loops import Callbacks, Loop, call_all
from aiogpu._serving.block import Block
from aiogpu._serving.footprints import Footprints
from aiogpu._serving.outputs import Outputs

# Uploads under `gather`, `wait_for` or a task group run in other tasks, which take a few turns of
# the loop to start and to be joined. An item that is still for longer waits for something else.
_STILL_TURNS = 8


def in_order() -> AbstractAsyncContextManager[None]:
    """For `async with` in a pipeline's stage: items pass through one at a time, in order.

    A stage may have several such blocks, which are matched between items by their count. An item
    that ends without entering one holds up nobody. Outside a pipeline this does nothing.
    """
    return Block(_in_order(), "aiogpu.in_order()")


@asynccontextmanager
async def _in_order() -> AsyncIterator[None]:
    place = stage.current.get()
    if isinstance(place, Place) and not place.ended:
        async with place.block():
            yield
    else:
        yield


class Place:
    """An item's place among those whose stages have not returned. It is a `Stage`."""

    def __init__(
        self,
        loop: Loop,
        footprints: Footprints,
        outputs: Outputs,
        number: int,
        before: Place | None,
        outer: stage.Stage | None,
    ) -> None:
        self.ended = False
        self.before = before
        self._after: Place | None = None
        if before is not None:
            before._after = self
        self._loop = loop
        self._footprints = footprints
        self._outputs = outputs
        self._number = number
        self._outer = outer  # of a pipeline around this one
        self._changed: Callbacks = {}
        self._begun = self._launched = False
        self._passed = False  # the next item may begin
        self._through = False  # and may go on to launch
        self._opening = 0  # the allocations and uploads that it has awaited
        self._used: set[Memory] = set()
        self._waits = self._waits_begun = 0  # that keep the turn
        self._blocks = 0  # that it has come to
        self._inside: set[int] = set()  # those of them that it waits for or is in
        self._skipped = False  # it gave up waiting for one
        self._due: list[Callbacks] | None = [] if number else None

    async def begin(self) -> None:
        """Waits for the turn."""
        await self._wait_until(lambda before: before._passed)
        if not self._footprints.shortest_opening:
            await self._wait_until(lambda before: before._through)
        # The item ahead may have failed just now, and then this one must not run.
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._begun = True
        call_all(self._changed)

    async def before_write(self, memory: Memory | None) -> None:
        if self.before is not None and memory in self.before._used:
            await self._follow()

    async def before_return(self) -> None:
        self._opening += 1
        if self._opening >= self._footprints.shortest_opening:
            await self._follow()

    async def claim(self, out: np.ndarray) -> None:
        outputs, number = self._outputs, self._number
        while out.size and not self.ended:
            rivals = outputs.rivals(number, out)
            if min(rivals, default=number) >= number:
                if rivals:
                    self._footprints.warn("read", number, rivals[0])
                outputs.claim(number, out)
                return
            with self.keeping_turn():
                await self._loop.wait(outputs.changed)

    def end(self) -> None:
        self.ended = True
        before, after, self.before, self._after = self.before, self._after, None, None
        if before is not None:
            before._after = after
        if after is not None:
            after.before = before
        call_all(self._changed)

    def make_due(self) -> None:
        due, self._due = self._due, None
        for callbacks in due or ():
            call_all(callbacks)

    @asynccontextmanager
    async def block(self) -> AsyncIterator[None]:
        index, self._blocks = self._blocks, self._blocks + 1
        self._inside.add(index)
        entered = False
        try:
            while (ahead := self._ahead_at(index)) is not None:
                await self._loop.wait(ahead._changed)
            await anyio.lowlevel.checkpoint_if_cancelled()
            entered = True
            yield
        finally:
            self._skipped |= not entered
            self._inside.remove(index)
            call_all(self._changed)

    def queues(self, op: Op, fresh: bool = False) -> None:
        if self._outer is not None:
            self._outer.queues(op, fresh)
        if self.ended or self._loop.running() is not self._loop.token:
            return  # a stage's helper thread can't be kept in order
        footprints = self._footprints
        footprints.note(self._number, op)
        if not self._through:
            self._used.update([use[0] for use in op.uses()])
        if not fresh and op.kind != "upload":
            self._launched |= op.kind != "fill"
            if self._opening < footprints.shortest_opening:
                footprints.shortest_opening = self._opening

    def reading(self, gated: bool) -> AbstractContextManager[None]:
        if not (self._through or self.ended):
            self._through = gated or not self._footprints.is_shared(self._number)
            self._passed = True
            call_all(self._changed)
        return self.keeping_turn()

    @contextmanager
    def keeping_turn(self) -> Iterator[None]:
        self._waits += 1
        self._waits_begun += 1
        try:
            yield
        finally:
            self._waits -= 1
            call_all(self._changed)

    def holds_up_for_tasks(self) -> bool:
        """Before a launch, it waits for its uploads. After one, it may read shared state next."""
        if self._through or self.ended:
            return False
        return not self._launched or self._footprints.is_shared(self._number)

    def wake_when_due(self, callbacks: Callbacks) -> bool:
        if self._due is None or self.ended:
            return self._outer is not None and self._outer.wake_when_due(callbacks)
        if not any(callbacks is other for other in self._due):
            self._due.append(callbacks)
        return True

    async def _follow(self) -> None:
        if self.before is not None and not self.before._through:
            with self.keeping_turn():
                await self._wait_until(lambda before: before._through)
                await anyio.lowlevel.checkpoint_if_cancelled()

    async def _wait_until(self, is_ready: Callable[[Place], bool]) -> None:
        """Or until the item ahead is still."""
        still = 0
        while (before := self.before) is not None and not is_ready(before):
            if before._waits or not before._begun:
                await self._loop.wait(before._changed)
                still = 0
            elif still == _STILL_TURNS:
                before._passed = before._through = True
            else:
                seen = before._waits_begun
                await anyio.lowlevel.checkpoint()
                same = before is self.before and before._waits_begun == seen
                still = still + 1 if same else 0

    def _ahead_at(self, index: int) -> Place | None:
        """The nearest earlier item that has yet to get through this block."""
        other = self.before
        while other is not None:
            if other._blocks <= index or index in other._inside:
                return other
            if not other._skipped:
                return None  # it has waited for the rest
            other = other.before
        return None
