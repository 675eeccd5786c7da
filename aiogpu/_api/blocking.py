"""Awaiting from plain code."""

import inspect
import math
import numbers
from collections.abc import Awaitable
from typing import NoReturn, TypeVar

from aiogpu._core import lock
from aiogpu._engine.engine import all_engines
from aiogpu._errors import ArgumentError, Error
from aiogpu._loops.plain import PlainLoop

T = TypeVar("T")

_INTERRUPTED = (
    "`aiogpu.blocking` can't wait here, as this call has interrupted aiogpu's own code on its "
    "thread. From a signal handler or a destructor, set a flag or start a thread instead"
)


def blocking(awaitable: Awaitable[T], timeout: float | None = None) -> T:
    """The result of `awaitable`, for plain code: a view, a `def` route, a callback or a script.

    It takes aiogpu's awaitables, and coroutines that await only those. Other threads run meanwhile,
    and Ctrl-C works. After `timeout` seconds it cancels the wait and raises `TimeoutError`.
    """
    if not hasattr(type(awaitable), "__await__"):
        kind = type(awaitable).__name__
        cure = (
            "call it first"
            if callable(awaitable)
            else "pass the call of an `async def` that uses it"
        )
        raise ArgumentError(f"`blocking` takes something to await, not this {kind}; {cure}")
    if timeout is not None and (
        isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not timeout >= 0
    ):
        _refuse(awaitable, ArgumentError(f"`timeout` is seconds or None, not {timeout!r:.60}"))
    if lock.held:
        _refuse(awaitable, Error(_INTERRUPTED))
    with PlainLoop() as loop:
        for engine in all_engines() if loop.outer else ():  # which can't turn until this returns
            engine.pump.end_turns_here(loop.outer)
        return loop.run(awaitable, math.inf if timeout is None else float(timeout))


def _refuse(awaitable: object, error: Error) -> NoReturn:
    if inspect.iscoroutine(awaitable):
        awaitable.close()  # or Python would add a warning of its own
    raise error
