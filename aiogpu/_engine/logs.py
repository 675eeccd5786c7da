"""Logs on behalf of code that holds the lock."""

import os
import threading
from collections import deque
from contextvars import Context, copy_context
from functools import partial

from aiogpu._core import lock
from aiogpu._log import logger

_pending: deque[tuple[Context, str, str, dict[str, object]]] = deque()
_emitting = threading.RLock()


def log_soon(level: str, event: str, context: Context | None = None, **fields: object) -> None:
    """Once the lock is free: a handler may be slow, raise, or use a device itself."""
    _pending.append((copy_context() if context is None else context.copy(), level, event, fields))
    catch_up()


def catch_up() -> None:
    """For a caller that is about to hear of something, which must be in the log by then."""
    lock.after_release(_emit)


def _emit() -> None:
    with _emitting:
        while _pending:
            lock.after_release(partial(_emit_one, *_pending.popleft()))  # which reports any error


def _emit_one(context: Context, level: str, event: str, fields: dict[str, object]) -> None:
    context.run(lambda: getattr(logger(), level)(event, **fields))


def _after_fork() -> None:
    global _emitting
    _emitting = threading.RLock()
    _pending.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
