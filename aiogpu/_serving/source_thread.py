"""Advances a pipeline's synchronous source without holding up the loop."""

import contextvars
import queue
import threading
from collections.abc import Generator, Iterable
from typing import Any, Self

from aiogpu._loops.loops import Callbacks, Loop, call_all
from aiogpu._serving.background import log_unseen


class SourceThread:
    """An async iterator over an iterable, which is only ever touched by one thread of its own.

    Cameras and database cursors are often tied to a thread, and one that blocks for good must hold
    up neither a cancellation nor the interpreter's exit. anyio's threads give neither.
    """

    def __init__(self, loop: Loop, source: Iterable[Any]) -> None:
        self._loop = loop
        self._orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._answers: list[tuple[Any, BaseException | None]] = []
        self._answered: Callbacks = {}
        self._stopping = False
        self._ended = False
        self._on_end: Callbacks = {}
        run = contextvars.copy_context().run
        threading.Thread(
            target=run, args=(self._serve, source), name="aiogpu-source", daemon=True
        ).start()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        self._orders.put(True)
        await self._loop.wait(self._answered)
        item, error = self._answers.pop()
        if error is not None:
            raise error
        return item

    def stop(self) -> None:
        """Ends the thread after the step that is under way. A generator is closed there."""
        self._stopping = True
        self._orders.put(False)

    async def wait(self) -> None:
        if not self._ended:
            await self._loop.wait(self._on_end)

    def _serve(self, source: Iterable[Any]) -> None:
        iterator = None
        try:
            while self._orders.get() and not self._stopping:
                try:
                    iterator = iter(source) if iterator is None else iterator
                    self._answers.append((next(iterator), None))
                except StopIteration:
                    self._answers.append((None, StopAsyncIteration()))
                except BaseException as error:
                    self._answers.append((None, error))
                self._loop.from_thread(call_all, self._answered)
            for _, unseen in self._answers:
                if unseen is not None and not isinstance(unseen, StopAsyncIteration):
                    log_unseen("a pipeline's source", unseen)
            if isinstance(iterator, Generator):
                iterator.close()
        except Exception as error:
            log_unseen("closing a pipeline's source", error)
        finally:
            self._loop.from_thread(self._end)

    def _end(self) -> None:
        self._ended = True
        call_all(self._on_end)
