"""Devices with other limits and abilities than the real ones."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest.mock import patch

from aiogpu._api import opening
from aiogpu._engine import large_transfers
from aiogpu._engine.engine import Engine
from aiogpu._tracing import events, timeline
from aiogpu._tracing.clock import Clock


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
    ended by the time that a lone request looks.
    """

    def make_engine(*arguments: Any) -> Engine:
        engine = Engine(*arguments)
        backend: Any = engine.backend
        if max_buffer_size is not None:
            engine.memory.pool.largest = engine.pinned.pool.largest = max_buffer_size
        if not native_graphs:
            backend.has_native_graphs = backend.prefers_native_graphs = False
        if not push_descriptors:
            backend.context.max_push_descriptors = 0
        if not staging:
            vars(engine.ring)["piece"] = _staged
            vars(engine)["core"] = _Unstaged(engine.core)
        if instant:
            engine.core.spin_seconds = 60
        return engine

    with contextlib.ExitStack() as stack:
        for module, name, value in (
            (opening, "Engine", make_engine),
            (events, "MAX_EVENTS", trace_events),
            (timeline, "DRAWN", drawn_events),
            (large_transfers, "_HELD_SECONDS", held_write_seconds),
            (Clock, "note", None if timestamps else lambda *_: []),
        ):
            if value is not None:
                stack.enter_context(patch.object(module, name, value))
        yield


def _staged(*_: object) -> NoReturn:
    raise AssertionError("a transfer asked for staging memory")


class _Unstaged:
    def __init__(self, core: Any) -> None:
        self._core = core

    def __getattr__(self, name: str) -> Any:
        return _staged if name in ("upload", "download_op") else getattr(self._core, name)
