"""Logs on behalf of code that holds the lock."""

from contextvars import Context, copy_context

from aiogpu._core import lock
from aiogpu._log import logger


def log_soon(level: str, event: str, context: Context | None = None, **fields: object) -> None:
    """Once the lock is free: a handler may be slow, raise, or use a device itself."""
    own = copy_context() if context is None else context.copy()
    lock.after_release(lambda: own.run(lambda: getattr(logger(), level)(event, **fields)))
