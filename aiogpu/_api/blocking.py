"""Awaiting from plain code."""

import inspect
import math
from collections.abc import Awaitable
from typing import TypeVar

from aiogpu._engine.engine import all_engines
from aiogpu._errors import ArgumentError
from aiogpu._loops.loops import find_loop
from aiogpu._loops.plain import PlainLoop

T = TypeVar("T")


def blocking(awaitable: Awaitable[T], timeout: float | None = None) -> T:
    """The result of `awaitable`, for plain code: a view, a `def` route, a callback or a script.

    It takes aiogpu's awaitables, and coroutines that await only those. Other threads run meanwhile,
    and Ctrl-C works. After `timeout` seconds it cancels the wait and raises `TimeoutError`.
    """
    if not hasattr(type(awaitable), "__await__"):
        cure = "; call it first" if callable(awaitable) else ""
        raise ArgumentError(f"`blocking` takes something to await, not {awaitable!r:.60}{cure}")
    if timeout is not None and (
        isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0
    ):
        if inspect.iscoroutine(awaitable):
            awaitable.close()
        raise ArgumentError(f"`timeout` is a number of seconds or None, not {timeout!r:.60}")
    outer = find_loop()
    if outer is not None:  # it can't turn until this returns
        for engine in all_engines():
            engine.pump.end_turn_of(outer)
    return PlainLoop().run(awaitable, math.inf if timeout is None else timeout)
