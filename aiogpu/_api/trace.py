"""Timings of a device's builds, transfers and launches."""

from __future__ import annotations

import os
from types import TracebackType
from typing import Self

from aiogpu._api.async_only import AsyncOnly
from aiogpu._core import lock
from aiogpu._engine.engine import Engine
from aiogpu._errors import ArgumentError, Error
from aiogpu._loops.loops import current_loop
from aiogpu._tracing import chrome
from aiogpu._tracing.events import Collector
from aiogpu._tracing.layout import arrange
from aiogpu._tracing.timeline import timeline_html


class Trace(AsyncOnly):
    """From `async with gpu.trace()`. It keeps the first 100,000 commands and builds of any task.

    Leaving waits for the work that was queued inside; leaving by an exception returns at once.
    A trace only watches: it neither withdraws work nor raises its failures.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine  # let go at the end: a kept trace holds no device
        self._backend = engine.info.backend
        self._collector = Collector(engine.info.name, engine.default)
        self._state = "not started"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes what has ended so far as Chrome trace JSON. Safe from any thread."""
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"`save` takes a path, not {type(path).__name__}")
        if self._state == "not started":
            raise Error("this trace has recorded nothing; use `async with gpu.trace() as trace`")
        collector = self._collector
        rows = arrange(collector)
        about = {"device": collector.device, "backend": self._backend, "dropped": collector.dropped}
        with open(path, "w", encoding="utf-8") as file:
            chrome.write(file, rows, f"{collector.device} ({self._backend})", about)

    async def __aenter__(self) -> Self:
        engine = self._engine
        if engine is None or self._state != "not started":
            raise Error("a trace is entered once; call `gpu.trace()` again")
        engine.stream("a trace")
        self._collector = Collector(engine.info.name, engine.default)
        self._state = "recording"
        with lock:
            self._collector.attach(engine.core)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        engine, collector = self._engine, self._collector
        if engine is None:
            return
        collector.accepting = False
        try:
            if kind is None and collector.unfinished and engine.usable():
                await current_loop().wait(collector.on_finished, lambda: not collector.unfinished)
        finally:
            self._engine, self._state = None, "ended"
            engine.pump.safely(collector.detach)

    def __repr__(self) -> str:
        collector = self._collector
        dropped = f", {collector.dropped:,} dropped" * bool(collector.dropped)
        return f"<aiogpu.Trace of {len(collector.events):,} events{dropped} ({self._state})>"

    def _repr_html_(self) -> str:
        return timeline_html(self._collector, self._state)
