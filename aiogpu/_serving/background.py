"""Tasks without a task group.

A batcher has no block to hold one, and around a pipeline's body one would wrap the user's own
exceptions in an ExceptionGroup.
"""

import asyncio
import contextvars
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from aiogpu._errors import Error
from aiogpu._log import logger
from aiogpu._loops.loops import Callbacks, Loop, call_all

_alive: set[asyncio.Task[None]] = set()  # asyncio holds its tasks only weakly


class Background:
    """Runs `work` from the loop's next turn, in `context` or else an empty one.

    Then `ended` is called with this object, whatever happened. It must not raise.
    """

    def __init__(
        self,
        loop: Loop,
        work: Callable[[], Awaitable[Any]],
        ended: Callable[["Background"], object],
        context: contextvars.Context | None = None,
    ) -> None:
        self.done = False
        self.cancelled = False
        self.result: Any = None
        self.error: BaseException | None = None  # None too if `cancel` ended it
        self._loop = loop
        self._ended = ended
        self._scope: anyio.CancelScope | None = None
        self._waiters: Callbacks = {}
        context = contextvars.Context() if context is None else context
        if isinstance(loop.token, asyncio.AbstractEventLoop):
            # Not `create_task`, whose factory may be one that starts the task before it returns.
            task = asyncio.Task(self._run(work), loop=loop.token, context=context)
            _alive.add(task)
            task.add_done_callback(self._forget)
        else:
            sys.modules["trio"].lowlevel.spawn_system_task(self._run, work, context=context)

    def cancel(self) -> None:
        self.cancelled = True
        if self._scope is not None:
            self._scope.cancel()

    async def wait(self) -> None:
        if not self.done:
            await self._loop.wait(self._waiters)

    async def _run(self, work: Callable[[], Awaitable[Any]]) -> None:
        try:
            with anyio.CancelScope() as self._scope:
                if not self.cancelled:
                    self.result = await work()
        except GeneratorExit:  # the loop was closed under us
            raise
        except BaseException as error:  # on trio, anything that escapes would end the whole run
            # A loop that is ending cancels it too, and then our scope lets the cancellation by.
            if not (self.cancelled and _is_cancellation(error)):
                self.error = deliverable(error)
        self._end()

    def _forget(self, task: asyncio.Task[None]) -> None:
        _alive.discard(task)
        if not self.done:  # asyncio cancelled it before its first step
            self.error = None if self.cancelled else deliverable(asyncio.CancelledError())
            self._end()

    def _end(self) -> None:
        self.done, self._scope = True, None
        ended = self._ended
        del self._ended  # it usually refers back to us, and a result can be large
        ended(self)
        call_all(self._waiters)


def deliverable(error: BaseException) -> BaseException:
    """The error in a form that another task can raise without seeming to be cancelled itself."""
    if _is_cancellation(error):
        wrapped = Error("this work was cancelled by something other than its caller")
        wrapped.__cause__ = error
        return wrapped
    return error


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_cancellation, error.exceptions))
    trio = sys.modules.get("trio")
    return isinstance(error, (asyncio.CancelledError, trio.Cancelled if trio else ()))


def log_unseen(what: str, error: BaseException) -> None:
    logger().error(
        f"{what} failed and nothing awaited it", error=f"{type(error).__name__}: {error}"
    )
