"""Devices with other limits and abilities than the real ones."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest.mock import patch

from aiogpu._runtime import completion, jobs, opening
from aiogpu._runtime.engine import Engine
from aiogpu._runtime.tracing import events, timeline


@contextlib.contextmanager
def overridden(
    *,
    max_buffer_size: int | None = None,
    trace_events: int | None = None,
    drawn_events: int | None = None,
    held_write_seconds: float | None = None,
    native_graphs: bool = True,
    timestamps: bool = True,
    push_descriptors: bool = True,
    staging: bool = True,
    instant: bool = False,
) -> Iterator[None]:
    """Changes the devices that are opened and used inside the block.

    `max_buffer_size` lowers that limit for allocations. A trace keeps `trace_events` and draws
    `drawn_events`. A large write behind a gate holds its caller for `held_write_seconds`.
    `native_graphs`, `timestamps` and `push_descriptors` take that ability from the driver, and
    without `staging` only pinned arrays can be moved. On an `instant` device, work has always
    ended by the time that anything asks.
    """

    def make_engine(*arguments: Any) -> Engine:
        engine = Engine(*arguments)
        backend: Any = engine.backend
        if max_buffer_size is not None:
            engine.pool._largest = max_buffer_size
        if not native_graphs:
            backend.has_native_graphs = backend.prefers_native_graphs = False
        if not timestamps:
            backend.timings = lambda ticket: []
        if not push_descriptors:
            backend.context.max_push_descriptors = 0
        if not staging:
            vars(engine.transfers.staging)["take"] = vars(engine.transfers.ring)["piece"] = _staged
        if instant:
            stopping = engine.driver.stopping
            backend.poll = lambda ticket: backend.wait(ticket, stopping) or True
        return engine

    with contextlib.ExitStack() as stack:
        for module, name, value in (
            (opening, "Engine", make_engine),
            (events, "MAX_EVENTS", trace_events),
            (timeline, "DRAWN", drawn_events),
            (jobs, "_HELD_SECONDS", held_write_seconds),
            (completion, "_POLL_SECONDS", 60.0 if instant else None),
        ):
            if value is not None:
                stack.enter_context(patch.object(module, name, value))
        yield


def _staged(*_: object) -> NoReturn:
    raise AssertionError("a transfer asked for staging memory")
