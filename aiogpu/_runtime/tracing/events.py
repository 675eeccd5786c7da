"""Listens to an engine, and keeps one event for each command and build."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

from aiogpu._log import logger
from aiogpu._runtime.loop import Callbacks, call_all
from aiogpu._runtime.tracing.clock import Clock
from aiogpu._scheduling.window import Batch
from aiogpu._scheduling.work import STATUS, Command

MAX_EVENTS = 100_000


@dataclass(slots=True)
class Event:
    """Times are `perf_counter` seconds, but `start` and `end` are the device's if `on_device`."""

    name: str
    kind: str  # launch, graph, fill, copy, upload, download or build
    queued: float
    stream: int = 0  # numbered as they turn up; 0 is the default stream
    priority: int = 0
    status: str = ""  # empty until it has ended
    ran: bool = False  # if not, `start` and `end` are when it failed or was withdrawn
    on_device: bool = False
    submitted: float = 0.0
    start: float = 0.0
    end: float = 0.0
    batch: int = 0  # 0 outside any batch
    size: int = 0
    launches: int = 0
    cached: bool = False


@dataclass(slots=True)
class Total:
    count: int = 0
    running: float = 0.0
    size: int = 0


class Collector:
    """The engine's `Observer`. It does little for each command, and leaves the rest for later."""

    def __init__(self, device: str, default_stream: object) -> None:
        self.device = device
        self.began = perf_counter()
        self.clock = Clock()
        self.events: list[Event] = []
        self.totals: dict[tuple[str, str], Total] = {}  # of the events that ran, by kind and name
        self.dropped = 0
        self.accepting = True
        self.unfinished = 0
        self.on_finished: Callbacks = {}
        self._open: dict[Command, Event] = {}
        self._streams = {default_stream: 0}
        self._batches = 0

    def close(self) -> None:
        self.accepting = False
        self._open = {}

    def queued(self, command: Command) -> None:
        if not self.accepting:
            return
        self.unfinished += 1
        command.when_ended(self._ended)
        if self._has_room():
            op, lane = command.op, command.lane
            stream = self._streams.setdefault(lane.key, len(self._streams))
            event = Event(op.name, op.kind, perf_counter(), stream, lane.priority)
            self.events.append(event)
            self._open[command] = event

    def ran(
        self, batch: Batch, submitted: float, ended: float, timings: list[tuple[float, float]]
    ) -> None:
        # A long graph runs in parts, each of which points to the command that it stands for.
        events = [self._open.get(each if each.seq else each.deps[0]) for each in batch.runnable]
        if not any(events):
            return
        self._batches += 1
        timings = self.clock.note(timings, ended) if len(timings) == len(events) else []
        for index, (command, event) in enumerate(zip(batch.runnable, events, strict=True)):
            if event is None:
                continue
            start, end = timings[index] if timings else (submitted, ended)
            if not event.ran:
                op = command.op
                event.ran, event.on_device = True, bool(timings)
                event.submitted, event.start, event.batch = submitted, start, self._batches
                if event.kind not in ("launch", "graph"):
                    event.size = sum(span.end - span.start for span in op.writes or op.reads[:1])
            if event.on_device == bool(timings):
                event.end = end
            event.launches += command.op.launches

    def transferred(self, command: Command, started: float, ended: float, size: int) -> None:
        if event := self._open.get(command):
            event.ran, event.size = True, size
            event.submitted, event.start, event.end = started, started, ended

    def built(
        self,
        name: str,
        started: float,
        ended: float,
        status: str,
        cached: bool,
        kernels: Sequence[str] = (),
    ) -> None:
        if not self._has_room():
            return
        if name == "<source>" and kernels:
            name = ", ".join(kernels[:3]) + ", …" * (len(kernels) > 3)
        start = max(started, self.began)
        event = Event(f"build {name}", "build", start, status=status, ran=True, cached=cached)
        event.submitted, event.start, event.end = start, start, ended
        self.events.append(event)
        self._count(event)

    def _has_room(self) -> bool:
        if len(self.events) < MAX_EVENTS:
            return True
        if not self.dropped:
            logger().warning("trace is full", device=self.device, kept=MAX_EVENTS)
        self.dropped += 1
        return False

    def _ended(self, command: Command) -> None:
        if event := self._open.pop(command, None):
            if event.ran:
                self._count(event)
            else:
                event.submitted = event.start = event.end = perf_counter()
            event.status = STATUS[command.state]
        self.unfinished -= 1
        if not self.unfinished:
            call_all(self.on_finished)

    def _count(self, event: Event) -> None:
        total = self.totals.setdefault((event.kind, event.name), Total())
        total.count += 1
        total.running += event.end - event.start
        total.size += event.size
