"""Logging through structlog, quiet until the application configures it."""

import logging
import sys
from typing import Any

import structlog

_unconfigured = structlog.wrap_logger(
    None,
    processors=[
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.dev.ConsoleRenderer(
            colors=False, exception_formatter=structlog.dev.plain_traceback
        ),
    ],
    wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING),
)


def logger() -> Any:
    """The logger for one event. Ask each time: the application may configure structlog late."""
    if structlog.is_configured():
        return structlog.get_logger("aiogpu")
    # structlog's own default prints every level, on stdout.
    bound = _unconfigured.bind()
    bound._logger = structlog.PrintLogger(sys.stderr)
    return bound


def caller_context() -> dict[str, Any]:
    """What the caller has bound, such as a request id, for events that are logged later."""
    return structlog.contextvars.get_contextvars()
