"""Logging through structlog, quiet until the application configures it."""

import contextlib
import logging
import sys
from typing import Any

import structlog


class _Stderr:
    """Takes the place of structlog's own default, which prints on stdout."""

    def warning(self, message: str) -> None:
        # A daemon may have no stderr, or a broken one. What was being reported must go on.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(message + "\n")
            sys.stderr.flush()

    error = exception = critical = warning


_unconfigured = structlog.wrap_logger(
    _Stderr(),
    processors=[
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        # Quoted, or structlog 24 would spread a value with newlines over many lines.
        structlog.dev.ConsoleRenderer(
            colors=False, repr_native_str=True, exception_formatter=structlog.dev.plain_traceback
        ),
    ],
    wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING),
)


def logger() -> Any:
    """The logger for one event. Ask each time: the application may configure structlog late."""
    if structlog.is_configured():
        return structlog.get_logger("aiogpu")
    return _unconfigured.bind()


def caller_context() -> dict[str, Any]:
    """What the caller has bound, such as a request id, for events that are logged later."""
    return structlog.contextvars.get_contextvars()
