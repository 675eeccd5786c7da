"""Getting memory when no block is at hand: waiting for room, for the driver, or for a return."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from aiogpu._backends.images import ImageForm
from aiogpu._core import lock
from aiogpu._engine.allocator import Allocator, Claim
from aiogpu._engine.engine import Engine
from aiogpu._errors import DeviceLostError, OutOfMemoryError
from aiogpu._log import logger
from aiogpu._loops.loops import Callbacks, call_all
from aiogpu._loops.stage import current_stage

T = TypeVar("T")

_IN_A_PIPELINE = (
    ". A pipeline's later items may hold some: lower `depth`, or allocate before any other wait "
    "or inside `in_order`"
)


async def obtain(
    engine: Engine,
    allocator: Allocator,
    size: int,
    take: Callable[[], T | None],
    form: ImageForm | None = None,
) -> T:
    """`take` gives the buffer if the pool has a block, whatever the limit."""
    engine.check()
    if size > allocator.pool.largest:
        raise OutOfMemoryError(
            f"{'an image' if form else 'a buffer'} of {size:,} bytes is over this device's "
            f"max_buffer_size of {allocator.pool.largest:,}; split the data over several"
        )
    request = _Request(engine, allocator, size)
    while True:
        await request.refuse_if_hopeless()
        claim = Claim(size)
        with lock:
            allocator.enter(claim)
        try:
            if await request.is_granted(claim):
                return await request.take_block(claim, take, form)
        finally:
            engine.pump.safely(partial(request.leave, claim))


def trim(engine: Engine, then: Callable[[], object]) -> None:
    """Gives all unused memory back, and calls `then` on a thread once the driver has it."""
    with lock:
        engine.memory.trim(0)
        engine.pinned.trim(0)
    engine.driver.releaser.run(then)


class _Request:
    def __init__(self, engine: Engine, allocator: Allocator, size: int) -> None:
        self._engine = engine
        self._allocator = allocator
        self._size = size

    async def refuse_if_hopeless(self) -> None:
        allocator, pool, size = self._allocator, self._allocator.pool, self._size
        while True:
            with lock:
                self._engine.core.collect()
                if not allocator.is_hopeless(size):
                    return
                held = pool.in_use - pool.returning
            # This waits outside the line, where it would keep the earlier items from ending.
            if size > allocator.limit or not self._earlier_items_may_free():
                self._log("memory limit reached")
                raise OutOfMemoryError(
                    f"{size:,} more bytes would pass the memory_limit of {allocator.limit:,}, as "
                    f"{held:,} are in use; release buffers or raise it"
                    + _IN_A_PIPELINE
                    * (current_stage() is not None)
                )
            self._log("waiting for memory")
            await self._wait_for_return(pool.returns)

    async def is_granted(self, claim: Claim) -> bool:
        """False if it has come to the front, and waiting there is no use any more."""
        allocator = self._allocator
        if not claim.granted:
            self._log("waiting for memory")
            self._engine.expect_all_work()
            await self._wait(
                claim.callbacks,
                lambda: (
                    claim.granted
                    or (allocator.is_first(claim) and allocator.is_hopeless(claim.size))
                ),
            )
        return claim.granted

    async def take_block(
        self, claim: Claim, take: Callable[[], T | None], form: ImageForm | None
    ) -> T:
        engine, allocator, pool = self._engine, self._allocator, self._allocator.pool
        trimmed = False
        while (buffer := take()) is None:
            with lock:
                engine.check()
                order, returns = allocator.order(self._size, form), pool.returns
                engine.pump.wake()
            await self._wait(order.callbacks, lambda order=order: order.ended)  # type: ignore[misc]
            if order.error is None:
                continue
            if isinstance(order.error, DeviceLostError):
                engine.lose(order.error)
                engine.check()
            if not isinstance(order.error, OutOfMemoryError):
                raise order.error
            self._log("driver out of memory")
            if (buffer := take()) is not None:
                break
            if (
                not trimmed
                or engine.memory.pool.has_idle_slabs
                or engine.pinned.pool.has_idle_slabs
            ):
                trimmed = True
                await self._trim()
            elif pool.returning or pool.returns != returns or self._earlier_items_may_free():
                await self._wait_for_return(returns)
            else:
                raise order.error
        return buffer

    def leave(self, claim: Claim) -> None:
        self._allocator.leave(claim)
        if self._engine.usable() and self._allocator.pool.needs_care:
            self._engine.pump.wake()

    async def _trim(self) -> None:
        done: list[bool] = []
        callbacks: Callbacks = {}

        def note() -> None:
            done.append(True)
            call_all(callbacks)

        trim(self._engine, note)
        await self._wait(callbacks, lambda: done)

    async def _wait_for_return(self, returns: int) -> None:
        """Or until a pipeline's earlier items are through."""
        allocator, called = self._allocator, list[object]()
        with lock:
            allocator.watch(1)
            allocator.returned[called.append] = None
        self._engine.expect_all_work()
        try:
            await self._wait(
                allocator.returned, lambda: called or allocator.pool.returns != returns
            )
        finally:
            allocator.returned.pop(called.append, None)
            self._engine.pump.safely(partial(allocator.watch, -1))

    async def _wait(self, callbacks: Callbacks, is_done: Callable[[], object]) -> None:
        await self._engine.wait_until(callbacks, is_done)
        self._engine.check()

    def _earlier_items_may_free(self) -> bool:
        """In a pipeline, they hold memory that a sequential loop would have dropped by now."""
        item = current_stage()
        return item is not None and item.wake_when_due(self._allocator.returned)

    def _log(self, event: str) -> None:
        pool, name = self._allocator.pool, self._engine.info.name
        logger().info(event, device=name, wanted=self._size, in_use=pool.in_use, pooled=pool.pooled)
