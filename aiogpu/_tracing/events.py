"""Listens to a device, and keeps one event for each command and build."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from aiogpu._core import Command, Core, StreamState, clock, lock
from aiogpu._log import logger
from aiogpu._loops.loops import Callbacks, call_all
from aiogpu._tracing.clock import Clock

MAX_EVENTS = 100_000


@dataclass(slots=True)
class Event:
    """Times are on the core's clock, but `start` and `end` are the device's if `on_device`."""

    name: str
    kind: str  # launch, graph, fill, copy, upload, download, foreign or build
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
    """One of a core's observers. It does little for each command, and leaves the rest for later."""

    def __init__(self, device: str, default_stream: StreamState) -> None:
        self.device = device
        self.began = clock()
        self.clock = Clock()
        self.events: list[Event] = []
        self.totals: dict[tuple[str, str], Total] = {}  # of the events that ran, by kind and name
        self.dropped = 0
        self.accepting = True
        self.unfinished = 0
        self.on_finished: Callbacks = {}
        self._open: dict[Command, Event] = {}
        self._streams = WeakKeyDictionary({default_stream: 0})
        self._stream_count = 0
        self._core: Core | None = None
        self._batches = 0

    def attach(self, core: Core) -> None:
        self._core = core
        core.observers.append(self)

    def detach(self) -> None:
        if self._core is not None:
            self._core.observers.remove(self)
        self._core, self._open = None, {}

    def queued(self, command: Command) -> None:
        op, stream = command.op, command.stream
        if not self.accepting or self._core is None or op is None or op.kind == "fence":
            return
        self.unfinished += 1
        self._core.callbacks_of(command)[self._ended] = None
        if self._has_room():
            if stream not in self._streams:
                self._stream_count += 1
                self._streams[stream] = self._stream_count
            event = Event(op.name, op.kind, clock(), self._streams[stream], stream.priority)
            self.events.append(event)
            self._open[command] = event

    def ran(
        self,
        work: list[tuple[Command, int, int]],
        submitted: float,
        began: float,
        ended: float,
        timings: list[tuple[float, float]],
    ) -> None:
        """Each command of a batch comes with its launches and bytes. A long graph runs in parts."""
        events = [self._open.get(command) for command, _, _ in work]
        if not any(events):
            return
        self._batches += 1
        timings = self.clock.note(timings, ended)
        for index, (event, (_, launches, size)) in enumerate(zip(events, work, strict=True)):
            if event is None:
                continue
            start, end = timings[index] if timings else (began, ended)
            if not event.ran:
                event.ran, event.on_device, event.size = True, bool(timings), size
                event.submitted, event.start, event.batch = submitted, start, self._batches
            if event.on_device == bool(timings):
                event.end = end
            event.launches += launches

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
            lock.after_release(
                partial(logger().warning, "trace is full", device=self.device, kept=MAX_EVENTS)
            )
        self.dropped += 1
        return False

    def _ended(self, command: Command) -> None:
        if event := self._open.pop(command, None):
            if event.ran:
                self._count(event)
            else:
                event.submitted = event.start = event.end = clock()
            event.status = command.status
        self.unfinished -= 1
        if not self.unfinished:
            call_all(self.on_finished)

    def _count(self, event: Event) -> None:
        total = self.totals.setdefault((event.kind, event.name), Total())
        total.count += 1
        total.running += event.end - event.start
        total.size += event.size
