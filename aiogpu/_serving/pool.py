"""Several devices behind one handle, with lost ones opened again."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Generic, TypeVar

import anyio
import anyio.lowlevel

from aiogpu._api import opening
from aiogpu._api.device import Device
from aiogpu._backends.info import DeviceInfo
from aiogpu._errors import ArgumentError, ClosedError, DeviceLostError, Error
from aiogpu._log import logger
from aiogpu._loops.loops import Callbacks, call_all, event_loop
from aiogpu._serving.background import Background, log_unseen
from aiogpu._serving.block import Block
from aiogpu._serving.checks import check_function

State = TypeVar("State")
Selector = str | DeviceInfo | None

_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 30.0


class _Member(Generic[State]):
    """One opening of one device."""

    def __init__(self, gpu: Device, state: State) -> None:
        self.gpu = gpu
        self.state = state
        self.holders = 0
        self.last_turn = 0

    def works(self) -> bool:
        try:
            self.gpu.stream()  # raises on a stopped device, and otherwise does nothing
        except (DeviceLostError, ClosedError):
            return False
        return True

    def load(self) -> tuple[int, int, int]:
        now = self.gpu.statistics()
        return self.holders, now.queued + now.in_flight, self.last_turn


class Pool(Generic[State]):
    """From `aiogpu.open_pool`."""

    def __init__(self, setup: Callable[[Device], Awaitable[State]]) -> None:
        self._setup = setup
        self._loop = event_loop("a pool")
        self._working: list[_Member[State]] = []
        self._lost: list[_Member[State]] = []  # not closed yet
        self._tasks: set[Background] = set()
        self._hopeful = 0  # lost devices whose first reopening is still under way
        self._failure: BaseException | None = None  # of the latest opening that failed
        self._changed: Callbacks = {}
        self._turns = 0
        self._closed = False

    def acquire(self) -> AbstractAsyncContextManager[State]:
        """For `async with`: what `setup` returned for the least busy working device.

        A device is shared, not locked. If none works, this waits for one that is being reopened,
        and raises `DeviceLostError` once that has failed.
        """
        return Block(self._held(), "pool.acquire()", "state")

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"{len(self._working)} working"
        return f"<aiogpu.Pool {state}>"

    @asynccontextmanager
    async def _held(self) -> AsyncIterator[State]:
        member = await self._choose()
        self._turns += 1
        member.last_turn = self._turns
        member.holders += 1
        try:
            yield member.state
        finally:
            member.holders -= 1
            if not self._closed:
                self._replace_lost()
                call_all(self._changed)

    async def _choose(self) -> _Member[State]:
        if event_loop("a pool").token is not self._loop.token:
            raise Error("this pool belongs to the event loop that opened it; open one on each")
        await anyio.lowlevel.checkpoint()
        while not self._closed:
            self._replace_lost()
            if self._working:
                return min(self._working, key=_Member.load)
            if not self._hopeful:
                raise DeviceLostError(
                    "every device of this pool is lost, and reopening has failed so far. "
                    f"The pool keeps trying. The last attempt gave: {self._failure}"
                ) from self._failure
            await self._loop.wait(self._changed)
        raise ClosedError("this pool is closed; use it inside its `async with` block")

    def _start(self, work: Callable[[], Awaitable[None]]) -> None:
        self._tasks.add(Background(self._loop, work, self._ended))

    def _ended(self, task: Background) -> None:
        self._tasks.remove(task)
        if task.error is not None:
            log_unseen("looking after a pool's device", task.error)

    async def _add(self, selector: Selector) -> None:
        gpu = await opening.open(selector)
        try:
            call = self._setup(gpu)
            if not inspect.isawaitable(call):
                raise ArgumentError("a pool's `setup` must be an async function")
            state = await call
            # Taken for working, it would be reopened over and over, with no pause and no error.
            try:
                gpu.stream()
            except ClosedError:
                raise ClosedError("`setup` closed its device; leave that to the pool") from None
            self._working.append(_Member(gpu, state))
        except BaseException as error:
            await _abandon(gpu, error)
            raise

    async def _open(self, selectors: list[Selector]) -> None:
        errors: list[Exception] = []

        async def add(selector: Selector) -> None:
            try:
                await self._add(selector)
            except Exception as error:  # kept, to be raised as itself and not in a group
                errors.append(error)
                group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            for selector in selectors:
                group.start_soon(add, selector)
        _raise_first(errors)

    def _replace_lost(self) -> None:
        for member in [member for member in self._working if not member.works()]:
            self._working.remove(member)
            self._lost.append(member)
            self._hopeful += 1
            self._start(partial(self._retire, member))
            self._start(partial(self._reopen, member.gpu.info))

    async def _retire(self, member: _Member[State]) -> None:
        # Closing it under its holders would turn their DeviceLostError into a ClosedError.
        while member.holders:
            await self._loop.wait(self._changed)
        self._lost.remove(member)
        await _abandon(member.gpu, DeviceLostError())

    async def _reopen(self, info: DeviceInfo) -> None:
        try:
            opened = await self._try_to_add(info)
        finally:
            self._hopeful -= 1
        delay = _FIRST_RETRY_SECONDS
        while not opened:
            await anyio.sleep(delay)
            delay = min(2 * delay, _LAST_RETRY_SECONDS)
            opened = await self._try_to_add(info)

    async def _try_to_add(self, info: DeviceInfo) -> bool:
        try:
            await self._add(info)
        except Exception as error:
            self._failure = error
            reason = f"{type(error).__name__}: {error}"
            logger().warning("reopening a lost device failed", device=info.name, error=reason)
            return False
        finally:
            call_all(self._changed)
        logger().info("lost device reopened", device=info.name)
        return True

    async def _close(self, cause: BaseException | None) -> None:
        self._closed = True
        call_all(self._changed)
        errors: list[Exception] = []
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        try:
            with anyio.CancelScope(shield=True):
                for task in tasks:
                    await task.wait()
            for member in self._working if cause is None else ():
                try:
                    await member.gpu.aclose()
                except Exception as error:
                    errors.append(error)
        finally:
            for member in self._working + self._lost:
                await _abandon(member.gpu, cause or ClosedError())
            self._working, self._lost = [], []
        _raise_first(errors)


def open_pool(
    setup: Callable[[Device], Awaitable[State]], selectors: Iterable[Selector]
) -> AbstractAsyncContextManager[Pool[State]]:
    """For `async with`: opens a device for each selector, and runs `await setup(gpu)` on each.

    A lost device is opened and set up again in the background. Leaving closes them all.
    On CUDA, a device that a kernel's fault has lost does not open again in this process.
    """
    check_function(setup, "setup")
    if isinstance(selectors, str) or not isinstance(selectors, Iterable):
        raise ArgumentError(
            f"`selectors` is a list, such as ['vulkan:0', 'vulkan:1'], not {selectors!r:.60}"
        )
    chosen = list(selectors)
    if not chosen:
        raise ArgumentError("`selectors` is empty; a pool needs at least one device")
    return Block(_opened(setup, chosen), "aiogpu.open_pool(...)", "pool")


@asynccontextmanager
async def _opened(
    setup: Callable[[Device], Awaitable[State]], selectors: list[Selector]
) -> AsyncIterator[Pool[State]]:
    pool = Pool(setup)
    try:
        await pool._open(selectors)
        yield pool
    except BaseException as error:
        await pool._close(error)
        raise
    await pool._close(None)


async def _abandon(gpu: Device, cause: BaseException) -> None:
    """Closes a device as an exception does: at once, without waiting for its work."""
    await gpu.__aexit__(type(cause), cause, None)


def _raise_first(errors: list[Exception]) -> None:
    for error in errors[1:]:
        log_unseen("another device of the pool", error)
    if errors:
        raise errors[0]
