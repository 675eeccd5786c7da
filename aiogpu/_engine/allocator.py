"""Feeds a pool from the driver, and decides who is next under a memory limit. Needs the lock."""

from collections import OrderedDict

from aiogpu._backends.images import ImageForm
from aiogpu._backends.info import DeviceInfo
from aiogpu._core import Allocation, MemoryPool, lock
from aiogpu._engine.driver import Driver
from aiogpu._errors import Error, OutOfMemoryError
from aiogpu._loops.loops import Callbacks, call_all

_FIRST_SLAB = 1 << 20
_BLOCKS_IN_SLAB = 256
_SLABS_IN_LIMIT = 256  # so that the classes' partly used slabs come to little beside a limit
_NO_LIMIT = 1 << 62


class Claim:
    """One allocation's place in the line for room under the limit."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.granted = False
        self.callbacks: Callbacks = {}


class SlabOrder:
    """Blocks of one size, or images of one form, that the driver is being asked for."""

    def __init__(self, capacity: int, form: ImageForm | None) -> None:
        self.capacity = capacity
        self.form = form
        self.key = form or capacity
        self.wanted = 0
        self.ended = False
        self.error: Error | None = None
        self.callbacks: Callbacks = {}


class Allocator:
    def __init__(self, driver: Driver, info: DeviceInfo, host: bool, limit: int | None) -> None:
        self.host = host
        self.limit = min(limit or _NO_LIMIT, _NO_LIMIT)
        most_pooled = max(512 << 20, 0 if host else info.memory // 8)
        least = max(256, info.limits.alignment)
        self.pool = MemoryPool(driver.player, host, least, info.limits.max_buffer_size, most_pooled)
        self.pool.room = self.limit
        self.returned: Callbacks = {}  # called when a block comes back
        self.line: OrderedDict[Claim, None] = OrderedDict()
        self._driver = driver
        self._claims = 0  # in line or granted
        self._granted = 0  # bytes that their claimants have yet to take
        self._smallest = _NO_LIMIT  # no claim in line is for less
        self._returns = 0
        self._orders: dict[object, SlabOrder] = {}
        self._unsent: list[SlabOrder] = []

    def is_hopeless(self, size: int) -> bool:
        """Whether it would pass the limit even once all dropped buffers are back."""
        return self.pool.in_use - self.pool.returning + size > self.limit

    def is_first(self, claim: Claim) -> bool:
        return next(iter(self.line), None) is claim

    def enter(self, claim: Claim) -> None:
        self.line[claim] = None
        self._smallest = min(self._smallest, claim.size)
        self._count(1)
        self._grant(False)

    def leave(self, claim: Claim) -> None:
        self.line.pop(claim, None)
        self._granted -= claim.size * claim.granted
        claim.granted = False
        self._count(-1)
        self._grant(False)

    def watch(self, change: int) -> None:
        """Counts those who wait for `returned` without a claim."""
        self._count(change)

    def order(self, size: int, form: ImageForm | None) -> SlabOrder:
        """Sent by the next `serve`, so that all who ask in one turn are served as one."""
        new = SlabOrder(size if form else self.pool.capacity_of(size), form)
        order = self._orders.setdefault(new.key, new)
        if order is new:
            self._unsent.append(order)
        order.wanted += 1
        return order

    def serve(self, stuck: bool) -> None:
        """While the device is `stuck` behind a gate, a claim that fits may pass one that doesn't:
        its task may be the one to open the gate."""
        pool = self.pool
        self._grant(stuck)
        if self._returns != pool.returns:
            self._returns = pool.returns
            call_all(self.returned)
        while self._unsent:
            self._send(self._unsent.pop(0))
        if not self._granted:  # or a slab could go before those who ordered it have woken
            self.trim(min(pool.most_pooled, self.limit - pool.in_use))

    def trim(self, keep: int) -> None:
        """Gives unused slabs back to the driver until at most `keep` bytes are pooled."""
        for allocation in self.pool.trim(keep):
            self._driver.release(allocation)

    def _count(self, change: int) -> None:
        self._claims += change
        self.pool.waited_for = self._claims > 0

    def _grant(self, passing: bool) -> None:
        line, pool = self.line, self.pool
        while line and self._try(next(iter(line))):
            pass
        if line and passing and pool.in_use + self._granted + self._smallest <= self.limit:
            self._smallest = min((c.size for c in list(line) if not self._try(c)), default=0)
        if line and self.is_hopeless((first := next(iter(line))).size):
            call_all(first.callbacks)  # it judges for itself, when no other task is half way
        if not line:
            self._smallest = _NO_LIMIT
        pool.room = -1 if line else self.limit - self._granted

    def _try(self, claim: Claim) -> bool:
        if self.pool.in_use + self._granted + claim.size > self.limit:
            return False
        del self.line[claim]
        self._granted += claim.size
        claim.granted = True
        call_all(claim.callbacks)
        return True

    def _send(self, order: SlabOrder) -> None:
        driver, pool, capacity, form = self._driver, self.pool, order.capacity, order.form
        backend, wanted, each = driver.backend, order.wanted, 1
        if form is None and capacity <= backend.max_slab_block:
            each = max(wanted, pool.blocks_of(capacity)[0], _FIRST_SLAB // capacity)
            largest = min(backend.slab_size, self.limit // _SLABS_IN_LIMIT)
            each = max(min(each, _BLOCKS_IN_SLAB, largest // capacity), 1)
        coming = sum(other.capacity * other.wanted for other in self._orders.values())
        self.trim(self.limit - pool.in_use - coming - capacity * (each - 1))

        def allocate() -> None:
            made: list[Allocation] = []
            blocks, size = 0, each
            while blocks < wanted and not driver.stopping.is_set():
                try:
                    made.append(
                        driver.allocate_image(form)
                        if form
                        else driver.allocate(capacity * size, self.host)
                    )
                    blocks += size
                except Error as error:
                    is_full = isinstance(error, OutOfMemoryError)
                    if size == 1 or not is_full:
                        order.error = None if made and is_full else error
                        break
                    size = 1
                except Exception as bug:
                    order.error = Error(f"an allocation failed: {bug!r}")
                    break
            for allocation in made:
                with lock:
                    pool.add_slab(allocation, capacity, order.key)
            with lock:
                del self._orders[order.key]
                order.ended = True
                call_all(order.callbacks)
                if not self._claims:  # all have left, so nobody else would see to any excess
                    driver.player.alert()

        if form:  # it may wait for the queue of uploads, which on some devices runs kernels too
            driver.copiers[False].run(allocate, _NO_LIMIT)
        else:
            driver.allocator.run(allocate)
