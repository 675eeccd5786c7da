"""Gathers single requests into batches."""

import inspect
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from time import monotonic
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

import anyio.lowlevel

from aiogpu._api.buffer import Buffer
from aiogpu._errors import ArgumentError, ClosedError, Error, OverloadedError
from aiogpu._loops.loops import Callbacks, EventLoop, call_all, event_loop
from aiogpu._serving.background import Background, deliverable, log_unseen
from aiogpu._serving.checks import check_count, check_function, check_wait

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Request:
    def __init__(self, item: Any, key: Hashable, due: float) -> None:
        self.caller = anyio.get_current_task()
        self.item = item
        self.key = key
        self.due = due  # when it stops waiting for a fuller batch
        self.batch: _Batch | None = None
        self.ended = False
        self.outcome: Any = None
        self.traceback: TracebackType | None = None
        self.waiters: Callbacks = {}

    def end(self, outcome: Any) -> None:
        self.ended, self.outcome, self.batch = True, outcome, None
        if isinstance(outcome, BaseException):
            self.outcome = deliverable(outcome)
            self.traceback = self.outcome.__traceback__
        call_all(self.waiters)


class _Batch:
    task: Background

    def __init__(self) -> None:
        self.requests: list[_Request] = []
        self.callers = 0  # that are still waiting


class Batcher(Generic[Item, Result]):
    """Turns calls of `await batcher(item)` into calls of `await fn(items)`.

    `fn` returns one result for each item; an exception among them is raised by that item's caller
    alone. Items with equal `key(item)` batch together, `max_size` at most, and `concurrency`
    batches run at once. An item that finds the batcher idle never waits; otherwise a batch that is
    not full may wait `max_wait` seconds for more. With `max_pending` items waiting for a batch, a
    call raises `OverloadedError`.

    A cancelled call's item is dropped, and a batch is cancelled when all its callers have left.
    """

    def __init__(
        self,
        fn: Callable[[list[Item]], Awaitable[Sequence[Result | BaseException]]],
        *,
        max_size: int,
        max_wait: float = 0.0,
        max_pending: int = 10_000,
        concurrency: int = 2,
        key: Callable[[Item], Hashable] | None = None,
    ) -> None:
        check_function(fn, "fn")
        if key is not None:
            check_function(key, "key")
            if inspect.iscoroutinefunction(key):  # every call would give a key of its own
                raise ArgumentError("a batcher's `key` must be a plain function, not an async one")
        self._fn = fn
        self._key = key
        self._max_size = check_count(max_size, "max_size")
        self._max_wait = check_wait(max_wait, "max_wait")
        self._max_pending = check_count(max_pending, "max_pending")
        self._concurrency = check_count(concurrency, "concurrency")
        self._groups: OrderedDict[Hashable, OrderedDict[_Request, None]] = OrderedDict()
        self._pending = 0
        self._batches: set[_Batch] = set()
        self._starting: _Batch | None = None  # has a task, but has not taken its items yet
        self._loop: EventLoop | None = None
        self._timer_set = False
        self._closed = False
        self._idle: Callbacks = {}

    async def __call__(self, item: Item) -> Result:
        event_loop("a batcher")
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._closed:
            raise ClosedError("this batcher is closed; make a new one")
        loop = self._own_loop()
        if self._pending >= self._max_pending:
            raise OverloadedError(
                f"{self._pending:,} items are waiting for a batch already (max_pending). "
                "Try again later"
            )
        key = None if self._key is None else self._key(item)
        patient = self._max_wait and (self._batches or self._pending)
        request = _Request(item, key, monotonic() + self._max_wait if patient else 0.0)
        if key not in self._groups:
            self._groups[key] = OrderedDict()
        group = self._groups[key]
        group[request] = None
        self._pending += 1
        try:
            # Looking through every key at every call would stall the loop when they are many.
            if not (patient and self._timer_set) or len(group) >= self._max_size:
                self._start_if_ready()
            await loop.wait(request.waiters)
        finally:
            if not request.ended:
                self._drop(request)
        if isinstance(request.outcome, BaseException):
            # A whole batch may share this error, and each raise would lengthen its traceback.
            raise request.outcome.with_traceback(request.traceback)
        result: Result = request.outcome
        return result

    async def aclose(self) -> None:
        """Refuses new items and finishes the accepted ones. If cancelled, it fails them instead."""
        loop = self._own_loop()
        self._closed = True
        try:
            self._start_if_ready()
            await anyio.lowlevel.checkpoint()
            while self._batches or self._pending:
                await loop.wait(self._idle)
        finally:
            self._abort()

    async def __aenter__(self) -> Self:
        if self._closed:
            raise ClosedError("this batcher is closed; make a new one")
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            await self.aclose()
        else:
            self._own_loop()
            self._abort()

    def __repr__(self) -> str:
        state = ", closed" if self._closed else ""
        return f"<aiogpu.Batcher {self._pending} pending, {len(self._batches)} running{state}>"

    def _own_loop(self) -> EventLoop:
        loop = self._loop
        if loop is None or loop.running() is not loop.token:
            if self._batches or self._pending:
                raise Error("this batcher is busy on another event loop; make one for each loop")
            loop = self._loop = event_loop("a batcher")
            self._timer_set = False
        return loop

    def _drop(self, request: _Request) -> None:
        batch = request.batch
        request.end(None)
        if batch is not None:
            batch.callers -= 1
            if not batch.callers:
                batch.task.cancel()
            return
        group = self._groups[request.key]
        del group[request]
        self._pending -= 1
        if not group:
            del self._groups[request.key]
        call_all(self._idle)

    def _ready_group(self) -> OrderedDict[_Request, None] | None:
        """The first group that is full or has waited enough. If none is, sets the timer."""
        now, soonest = monotonic(), math.inf
        for group in self._groups.values():
            due = next(iter(group)).due
            if due <= now or len(group) >= self._max_size or self._closed:
                return group
            soonest = min(soonest, due)
        if self._groups and not self._timer_set and self._loop is not None:
            self._timer_set = True
            self._loop.later(soonest - now, self._on_timer)
        return None

    def _on_timer(self) -> None:
        self._timer_set = False
        self._start_if_ready()

    def _start_if_ready(self) -> None:
        if self._starting or len(self._batches) >= self._concurrency or not self._ready_group():
            return
        assert self._loop is not None
        batch = self._starting = _Batch()
        self._batches.add(batch)
        batch.task = Background(self._loop, lambda: self._run(batch), lambda _: self._end(batch))

    def _take(self, batch: _Batch) -> None:
        group = self._ready_group()
        if group is None:
            return
        key = next(iter(group)).key
        while group and len(batch.requests) < self._max_size:
            request, _ = group.popitem(last=False)
            self._pending -= 1
            if request.caller.has_pending_cancellation():  # but it has not run since, to say so
                request.end(Error("this call was cancelled"))
            else:
                request.batch = batch
                batch.requests.append(request)
        batch.callers = len(batch.requests)
        if group:
            self._groups.move_to_end(key)  # so that a busy key can't starve the others
        else:
            del self._groups[key]

    async def _run(self, batch: _Batch) -> list[Any]:
        # Items are taken only now, a turn later: that turn's arrivals join, and its leavers don't.
        self._starting = None
        self._take(batch)
        self._start_if_ready()
        count = len(batch.requests)
        if not count:
            return []
        call = self._fn([request.item for request in batch.requests])
        if not inspect.isawaitable(call):
            raise ArgumentError("a batcher's `fn` must be an async function")
        results: Any = await call
        if isinstance(results, Buffer):
            raise ArgumentError("a batcher's `fn` returned a buffer; return `await buffer.read()`")
        if isinstance(results, str | bytes | Mapping) or not hasattr(results, "__getitem__"):
            raise ArgumentError(
                f"a batcher's `fn` must return a list of results, not {type(results).__name__}"
            )
        if len(results) != count:
            raise ArgumentError(
                f"a batcher's `fn` returned {len(results)} results for {count} items; "
                "return one for each, with an exception in the place of an item that failed"
            )
        return [results[index] for index in range(count)]

    def _end(self, batch: _Batch) -> None:
        self._batches.remove(batch)
        if self._starting is batch:
            self._starting = None
        results, error = batch.task.result, batch.task.error
        if error is not None and batch.requests and not batch.callers:
            log_unseen("a batch", error)
        for index, request in enumerate(batch.requests):
            if not request.ended:
                request.end(results[index] if error is None else error)
        self._start_if_ready()
        call_all(self._idle)

    def _abort(self) -> None:
        self._closed = True
        queues = [*self._groups.values(), *(batch.requests for batch in self._batches)]
        for request in [request for queue in queues for request in queue if not request.ended]:
            self._drop(request)
            request.end(ClosedError("the batcher was closed before this item was done"))
