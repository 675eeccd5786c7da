"""Pooled memory. Sizes are rounded up to a few classes, and small blocks are cut from slabs."""

from __future__ import annotations

from bisect import bisect_right, insort
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from aiogpu._backends.seam import Allocation, Region
from aiogpu._errors import DeviceLostError, Error, OutOfMemoryError
from aiogpu._log import logger
from aiogpu._runtime import stage
from aiogpu._runtime.loop import Callbacks, call_all
from aiogpu._scheduling.ranges import BLANK, FILLED, Memory, Span
from aiogpu._scheduling.work import Op

if TYPE_CHECKING:
    from aiogpu._runtime.engine import Engine

_FIRST_SLAB = 1 << 20
_BLOCKS_IN_SLAB = 256
_VIEWS_KEPT = 16

_IN_A_PIPELINE = (
    ". A pipeline's later items may hold some: lower `depth`, or allocate before any other wait "
    "or inside `in_order`"
)


class Slab:
    __slots__ = ("allocation", "blocks", "used")

    def __init__(self, pool: Pool, allocation: Allocation, capacity: int) -> None:
        self.allocation = allocation
        self.used = 0
        offsets = range(0, allocation.size - capacity + 1, capacity)
        self.blocks = [Block(pool, self, offset, capacity) for offset in offsets]


class Block(Memory):
    """The memory of one buffer, and later of the next."""

    __slots__ = ("capacity", "offset", "pool", "slab", "views")

    def __init__(self, pool: Pool, slab: Slab, offset: int, capacity: int) -> None:
        super().__init__(0)
        self.pool = pool
        self.slab = slab
        self.offset = offset
        self.capacity = capacity
        self.views: dict[tuple[int, int, np.dtype[Any], bool], View] = {}

    def view(self, start: int, end: int, dtype: np.dtype[Any], readonly: bool = False) -> View:
        """Equal views are one object, so that a repeated launch is known by its arguments."""
        key = (start, end, dtype, readonly)
        view = self.views.get(key)
        if view is None:
            if len(self.views) >= _VIEWS_KEPT:
                self.views.clear()
            view = self.views[key] = View(self, *key)
        return view

    def drop(self) -> None:
        self.pool.returning += self.size
        self.pool.engine.scheduler.drop(self)


class View(Span):
    """A typed range of a block. It doesn't keep the block from being reused; a `Lease` does."""

    __slots__ = ("block", "download", "dtype", "readonly", "region", "upload")

    def __init__(self, block: Block, start: int, end: int, dtype: np.dtype[Any], readonly: bool):
        super().__init__(block, start, end)
        self.block = block
        self.dtype = dtype
        self.readonly = readonly
        self.upload: Op | None = None  # through staging memory, once it has been done
        self.download: Op | None = None
        slab = block.slab
        offset = block.offset + (start if start < end else 0)
        alone = self.entire and len(slab.blocks) == 1
        self.region = Region(slab.allocation, offset, end - start, alone)
        self.region.room = block.offset + block.capacity - offset


class Lease:
    """Held by a buffer and its views. When the last is gone, the block starts on its way back."""

    __slots__ = ("block",)

    def __init__(self, block: Block) -> None:
        self.block = block

    def __del__(self) -> None:
        self.block.pool.engine.leave_note(self.block.drop)


class _Order:
    """Blocks of one size that the driver is being asked for."""

    def __init__(self) -> None:
        self.callbacks: Callbacks = {}
        self.error: Error | None = None


class Pool:
    def __init__(self, engine: Engine, host: bool, limit: int | None) -> None:
        self.engine = engine
        self._host = host
        self._limit = limit
        self.in_use = 0  # bytes asked for, including those that are `returning`
        self.returning = 0  # dropped, but queued work still uses them
        self.pooled = 0
        self._most_pooled = max(512 << 20, 0 if host else engine.info.memory // 8)
        self._least = max(256, engine.info.limits.alignment)
        self._largest = engine.info.limits.max_buffer_size
        self._free: dict[int, dict[Block, None]] = {}
        self._totals: dict[int, int] = {}  # blocks of each class
        self._idle: dict[Slab, None] = {}  # longest unused first
        self._by_address: list[tuple[int, Slab]] = []
        self._orders: dict[int, _Order] = {}
        self._returned: Callbacks = {}

    def take(self, size: int) -> Lease | None:
        """A block, if one is at hand."""
        engine = self.engine
        if engine.dropped or engine.scheduler.freed:
            engine.collect()
        free = self._free.get(self._capacity(size))
        if not free or (self._limit is not None and self.in_use + size > self._limit):
            return None
        block = free.popitem()[0]
        if block.size != size:
            block.views.clear()
        block.reset(size, FILLED if self._host else BLANK)
        block.generation += 1
        if not block.slab.used:
            del self._idle[block.slab]
        block.slab.used += 1
        self.in_use += size
        self.pooled -= block.capacity
        return Lease(block)

    async def obtain(self, size: int) -> Lease:
        engine, trimmed = self.engine, False
        if size > self._largest:
            raise OutOfMemoryError(
                f"a buffer of {size:,} bytes is over this device's max_buffer_size of "
                f"{self._largest:,}; split the data over several buffers"
            )
        while (lease := self.take(size)) is None:
            if self._limit is not None and self.in_use + size > self._limit:
                hopeless = self.in_use - self.returning + size > self._limit
                if hopeless and (size > self._limit or not self._earlier_items_may_free()):
                    self._log("memory limit reached", size)
                    raise OutOfMemoryError(
                        f"{size:,} more bytes would pass the memory_limit of {self._limit:,}, as "
                        f"{self.in_use - self.returning:,} are in use; release buffers or raise it"
                        + _IN_A_PIPELINE
                        * (stage.current.get() is not None)
                    )
                self._log("waiting for memory", size)
                await self._wait(self._returned)
                continue
            order = self._order(self._capacity(size))
            await self._wait(order.callbacks)
            if order.error is None:
                continue
            if not isinstance(order.error, OutOfMemoryError):
                raise order.error
            self._log("driver out of memory", size)
            if engine.pool._idle or engine.pinned._idle or not trimmed:
                trimmed = True
                released: Callbacks = {}
                engine.trim(partial(call_all, released))
                await self._wait(released)
            elif self.returning or self._earlier_items_may_free():
                await self._wait(self._returned)
            elif not self._free.get(self._capacity(size)):
                raise order.error
        self._trim_excess()
        return lease

    def take_back(self, block: Block) -> None:
        self.in_use -= block.size
        self.returning -= block.size
        self.pooled += block.capacity
        self._free[block.capacity][block] = None
        block.slab.used -= 1
        if not block.slab.used:
            self._idle[block.slab] = None
            if self._limit is not None or self.pooled > self._most_pooled:
                self._trim_excess()
        if self._returned:
            call_all(self._returned)

    def find(self, address: int, size: int) -> Span | None:
        """The pinned memory at this address, if it is this pool's."""
        index = bisect_right(self._by_address, address, key=lambda pair: pair[0])
        if index:
            base, slab = self._by_address[index - 1]
            number, start = divmod(address - base, slab.blocks[0].capacity)
            if number < len(slab.blocks) and start + size <= slab.blocks[number].size:
                return Span(slab.blocks[number], start, start + size)
        return None

    def trim(self, keep: int) -> None:
        """Gives unused slabs back to the driver until at most `keep` bytes are pooled."""
        while self._idle and self.pooled > keep:
            slab = next(iter(self._idle))
            del self._idle[slab]
            for block in slab.blocks:
                del self._free[block.capacity][block]
                self._totals[block.capacity] -= 1
                self.pooled -= block.capacity
                block.views.clear()
            if self._host:
                self._by_address.remove((slab.allocation.address, slab))
            slab.blocks = []
            self.engine.driver.release(slab.allocation)

    def _earlier_items_may_free(self) -> bool:
        """In a pipeline, they hold memory that a sequential loop would have dropped by now."""
        item = stage.current.get()
        return item is not None and item.wake_when_due(self._returned)

    def _trim_excess(self) -> None:
        keep = self._most_pooled
        if self._limit is not None:
            keep = min(keep, self._limit - self.in_use)
        if self.pooled > keep and not self._orders:
            self.trim(keep)

    def _capacity(self, size: int) -> int:
        """Eight classes to each doubling, so that at most an eighth is wasted."""
        step = 1 << (size - 1).bit_length() >> 4
        if step < self._least:
            step = self._least
        capacity = -(-size // step) * step or step
        # A size over the device's limit must not fall into the class of the largest blocks.
        return capacity if capacity <= self._largest else max(size, self._largest)

    async def _wait(self, callbacks: Callbacks) -> None:
        await self.engine.wait_for(callbacks)
        self.engine.check()

    def _order(self, capacity: int) -> _Order:
        order = self._orders.get(capacity)
        if order is None:
            # Sent at the end of the turn, so that all who ask in it are served, and woken, as one.
            order = self._orders[capacity] = _Order()
            self.engine.loop.soon(self._send, capacity, order)
        return order

    def _send(self, capacity: int, order: _Order) -> None:
        engine, backend = self.engine, self.engine.backend
        wanted = len(order.callbacks)
        if self._limit is not None:
            self.trim(self._limit - self.in_use - capacity * wanted)
            wanted = min(wanted, max((self._limit - self.in_use) // capacity, 1))
        each = 1
        if capacity <= backend.max_slab_block:
            each = max(wanted, self._totals.get(capacity, 0), _FIRST_SLAB // capacity)
            each = min(each, _BLOCKS_IN_SLAB, backend.slab_size // capacity)
            if self._limit is not None:
                each = min(each, max((self._limit - self.in_use - self.pooled) // capacity, 1))

        def allocate() -> None:
            made, blocks, size = [], 0, each
            while blocks < wanted and not engine.driver.stopping.is_set():
                try:
                    made.append(engine.driver.allocate(capacity * size, self._host))
                    blocks += size
                except Error as error:
                    if size == 1 or not isinstance(error, OutOfMemoryError):
                        order.error = (
                            None if made and isinstance(error, OutOfMemoryError) else error
                        )
                        break
                    size = 1
                except Exception as bug:
                    order.error = Error(f"an allocation failed: {bug!r}")
                    break
            engine.loop.from_thread(self._receive, capacity, order, made)

        if engine.stopped is None:
            engine.driver.allocator.run(allocate)

    def _receive(self, capacity: int, order: _Order, made: list[Allocation]) -> None:
        del self._orders[capacity]
        if isinstance(order.error, DeviceLostError):
            self.engine.lose(order.error)
        for allocation in made:
            slab = Slab(self, allocation, capacity)
            self._free.setdefault(capacity, {}).update(dict.fromkeys(reversed(slab.blocks)))
            self._totals[capacity] = self._totals.get(capacity, 0) + len(slab.blocks)
            self._idle[slab] = None
            self.pooled += capacity * len(slab.blocks)
            if self._host:
                insort(self._by_address, (allocation.address, slab), key=lambda pair: pair[0])
        call_all(order.callbacks)

    def _log(self, event: str, size: int) -> None:
        logger().info(
            event, device=self.engine.info.name, wanted=size, in_use=self.in_use, pooled=self.pooled
        )
