"""Runs a stage on several items at once, and gives the results in order."""

import inspect
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
)
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from contextvars import copy_context
from typing import Any, Generic, Literal, Self, TypeVar

import anyio
import anyio.lowlevel

from aiogpu._api.opening import open_devices
from aiogpu._errors import ArgumentError, ClosedError, DeviceLostError
from aiogpu._loops.loops import Callbacks, call_all, event_loop
from aiogpu._loops.stage import current as current_stage
from aiogpu._serving.background import Background, log_unseen
from aiogpu._serving.block import Block
from aiogpu._serving.checks import check_count, check_function
from aiogpu._serving.footprints import Footprints
from aiogpu._serving.order import Place
from aiogpu._serving.outputs import Outputs
from aiogpu._serving.source_thread import SourceThread

Item = TypeVar("Item")
Result = TypeVar("Result")

# How long leaving waits for a synchronous source to finish its step, as a thread can't be stopped.
_PATIENCE = 1.0
_PATIENCE_WHEN_CANCELLED = 0.01


def pipeline(
    source: Iterable[Item] | AsyncIterable[Item],
    stage: Callable[[Item], Awaitable[Result]],
    *,
    depth: int = 3,
    overflow: Literal["wait", "drop_oldest"] = "wait",
) -> AbstractAsyncContextManager[AsyncIterator[Result]]:
    """For `async with`: gives `await stage(item)` for each item of `source`, in order.

    At most `depth` items are in a stage or wait to be taken, each stage in a stream of its own.
    When that many are, the source waits; with `overflow="drop_oldest"` it runs on, and only its
    newest item is kept. A failure is raised in its item's place and ends the pipeline. Leaving
    cancels the stages, stops the source, and closes it if it is a generator.

    A stage that awaits only aiogpu's allocations and uploads before it launches, and then reads,
    gives the results of a sequential loop. `in_order` orders any other part of a stage.
    """
    if not isinstance(source, Iterable | AsyncIterable) and not hasattr(source, "__getitem__"):
        raise ArgumentError(f"`source` is an iterable or an async iterable, not {source!r:.60}")
    check_function(stage, "stage")
    if overflow not in ("wait", "drop_oldest"):
        raise ArgumentError(f"`overflow` is 'wait' or 'drop_oldest', not {overflow!r:.60}")
    running = _running(source, stage, check_count(depth, "depth"), overflow == "drop_oldest")
    return Block(running, "aiogpu.pipeline(...)", "results")


@asynccontextmanager
async def _running(
    source: Iterable[Item] | AsyncIterable[Item],
    stage: Callable[[Item], Awaitable[Result]],
    depth: int,
    drops: bool,
) -> AsyncIterator[AsyncIterator[Result]]:
    results = _Results(source, stage, depth, drops)
    patience = _PATIENCE
    try:
        yield results
    except BaseException as error:
        if not isinstance(error, Exception):
            patience = _PATIENCE_WHEN_CANCELLED
        raise
    finally:
        await results._leave(patience)


class _Results(Generic[Item, Result]):
    def __init__(
        self,
        source: Iterable[Item] | AsyncIterable[Item],
        stage: Callable[[Item], Awaitable[Result]],
        depth: int,
        drops: bool,
    ) -> None:
        self._loop = loop = event_loop("a pipeline")
        self._context = copy_context()
        self._stage = stage
        self._depth = depth
        self._drops = drops
        self._line: deque[Background] = deque()  # stages whose results are not taken yet, in order
        self._running: dict[Background, Place] = {}
        self._footprints = Footprints(depth)
        self._outputs = Outputs()
        self._taken = 0
        self._unstarted: deque[Item] = deque(maxlen=1)
        self._changed: Callbacks = {}
        self._stopped = False
        self._left = False
        self._source_error: BaseException | None = None
        self._thread = None
        if not isinstance(source, AsyncIterable):
            source = self._thread = SourceThread(loop, source)
        self._feeder = Background(loop, lambda: self._feed(source), self._fed, copy_context())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        await anyio.lowlevel.checkpoint()
        self._outputs.retire(self._taken - 1)
        line = self._line
        while not self._left and not (line[0].done if line else self._stopped or self._feeder.done):
            if line:
                self._running[line[0]].make_due()
            await self._loop.wait(self._changed)
        if self._left:
            raise ClosedError("this pipeline was left; take results inside its `async with` block")
        if not line:
            error, self._source_error = self._source_error, None
            raise StopAsyncIteration if error is None else error
        self._footprints.retire(self._taken)
        self._taken += 1
        task = line.popleft()
        if task.error is not None:
            raise task.error
        self._fill()
        call_all(self._changed)
        result: Result = task.result
        return result

    async def _feed(self, source: AsyncIterable[Item]) -> None:
        iterator = aiter(source)
        try:
            async for item in iterator:
                self._unstarted.append(item)
                del item  # it may be large, and the wait long
                self._fill()
                await anyio.lowlevel.checkpoint()  # the source itself may never suspend
                while not self._drops and len(self._line) >= self._depth:
                    await self._loop.wait(self._changed)
        finally:
            if isinstance(iterator, AsyncGenerator):
                with anyio.CancelScope(shield=True):
                    await iterator.aclose()

    def _fed(self, feeder: Background) -> None:
        if feeder.error is not None and self._stopped:
            log_unseen("a pipeline's source", feeder.error)
        else:
            self._source_error = feeder.error
        call_all(self._changed)

    def _fill(self) -> None:
        if self._unstarted and len(self._line) < self._depth and not self._stopped:
            item = self._unstarted.pop()
            context, number = self._context.copy(), self._taken + len(self._line)
            before = next((p for p in reversed(self._running.values()) if not p.ended), None)
            outer = context.get(current_stage)
            place = Place(self._loop, self._footprints, self._outputs, number, before, outer)
            task = Background(self._loop, lambda: self._run(item, place), self._ran, context)
            self._line.append(task)
            self._running[task] = place
            if len(self._line) == 1:
                call_all(self._changed)  # whoever waits for a result now waits for this one

    async def _run(self, item: Item, place: Place) -> Any:
        await place.begin()
        current_stage.set(place)
        async with AsyncExitStack() as streams:
            # Any device may be the one that the stage uses, and an unused stream costs little.
            for gpu in open_devices():
                with suppress(ClosedError, DeviceLostError):  # by another thread, just now
                    priority = gpu._engine.stream("a stage").priority
                    await streams.enter_async_context(gpu.stream(priority))
            call = self._stage(item)
            if not inspect.isawaitable(call):
                raise ArgumentError("a pipeline's `stage` must be an async function")
            try:
                return await call
            except StopAsyncIteration as error:  # it would pass for the end of the results
                raise RuntimeError("a pipeline's stage raised StopAsyncIteration") from error
            finally:
                place.end()

    def _ran(self, task: Background) -> None:
        self._running.pop(task).end()
        if task.error is not None:
            if task not in self._line:
                log_unseen("a pipeline's stage", task.error)
            elif isinstance(task.error, Exception):
                self._stop(keep=self._line.index(task) + 1)
            else:  # an interrupt doesn't wait for its turn
                self._line.remove(task)
                self._stop(keep=0)
                self._line.append(task)
        call_all(self._changed)

    def _stop(self, keep: int) -> None:
        """Stops the source, and all but the first `keep` stages."""
        self._stopped = True
        self._unstarted.clear()
        self._feeder.cancel()
        if self._thread is not None:
            self._thread.stop()
        if self._source_error is not None:
            log_unseen("a pipeline's source", self._source_error)
            self._source_error = None
        while len(self._line) > keep:
            task = self._line.pop()
            task.cancel()
            if task.error is not None:
                log_unseen("a pipeline's stage", task.error)

    async def _leave(self, patience: float) -> None:
        self._left = True
        self._stop(keep=0)
        call_all(self._changed)
        # As a task group does: once this returns, nothing of the pipeline runs or queues work.
        with anyio.CancelScope(shield=True):
            for task in (self._feeder, *self._running):
                await task.wait()
        if self._thread is not None:
            with anyio.move_on_after(patience, shield=patience < _PATIENCE):
                await self._thread.wait()
