"""Submits batches and notices their end: by polling on the loop at first, then by a thread."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol

from aiogpu._backends.seam import Refused
from aiogpu._errors import DeviceLostError
from aiogpu._runtime.driver import Driver
from aiogpu._runtime.loop import Loop
from aiogpu._scheduling.scheduler import Scheduler
from aiogpu._scheduling.window import Batch
from aiogpu._scheduling.work import Command

# Waking a thread and being woken by it costs about as much as a small launch takes, so short work
# is polled for, once each turn of the loop.
_POLL_SECONDS = 60e-6
_SHORT_SECONDS = 400e-6


class Observer(Protocol):
    """Hears of all work while a trace is on. Times are `perf_counter` seconds."""

    def queued(self, command: Command) -> None: ...

    def ran(
        self, batch: Batch, submitted: float, ended: float, timings: list[tuple[float, float]]
    ) -> None:
        """`timings` go with `batch.runnable`, on the device's clock; empty if it has none."""

    def transferred(self, command: Command, started: float, ended: float, size: int) -> None:
        """A large transfer, which runs outside any batch."""

    def built(
        self, name: str, started: float, ended: float, status: str, cached: bool, kernels: list[str]
    ) -> None: ...


class Flight:
    """A batch in the driver."""

    __slots__ = ("batch", "ended", "missed", "retired", "submitted", "ticket", "watched")

    def __init__(self, batch: Batch, ticket: Any) -> None:
        self.batch = batch
        self.ticket = ticket  # None if the batch has nothing to run
        self.submitted = perf_counter()
        self.ended = 0.0  # when the waiter saw it end
        self.missed = 0.0  # when the loop last saw that it hadn't
        self.watched = False  # the waiter is using the ticket
        self.retired = False


class Completion:
    def __init__(self, loop: Loop, driver: Driver, scheduler: Scheduler) -> None:
        self._loop = loop
        self._driver = driver
        self._backend = driver.backend
        self._scheduler = scheduler
        self._last_end = 0.0
        self._spent: list[Any] = []  # tickets that the waiter gave up after their batch had ended
        self.flights: deque[Flight] = deque()
        self.observers: list[Observer] = []
        self.launches = 0
        self.submissions = 0
        self.barriers = 0

    def submit(self, batch: Batch) -> None:
        while self._spent:
            self._backend.recycle(self._spent.pop())
        ticket = None
        commands, taken, refused = batch.runnable, 0, False
        while commands or refused:
            try:
                ticket = self._backend.submit(commands, bool(self.observers))
            except Refused as refusal:
                if not commands:
                    break
                rejected = commands[refusal.start : refusal.stop]
                self._scheduler.reject(batch, rejected, refusal.error)
                # Even with nothing left, what was taken needs a ticket.
                taken, refused = taken + refusal.start, True
                commands = batch.runnable[taken:]
            else:
                self.submissions += 1
                break
        launches, barriers = self._scheduler.submitted(batch)
        self.launches += launches
        self.barriers += barriers
        self.flights.append(Flight(batch, ticket))

    def reap(self) -> None:
        """Retires the batches that have ended."""
        flights = self.flights
        while flights:
            flight = flights[0]
            if flight.ticket is not None and not self._backend.poll(flight.ticket):
                flight.missed = perf_counter()
                return
            flights.popleft()
            self._retire(flight)

    def watch_briefly(self) -> None:
        """Polls without letting the loop turn, if the only batch should end in a moment."""
        if len(self.flights) == 1 and self.flights[0].batch.seconds < _POLL_SECONDS:
            flight, poll = self.flights[0], self._backend.poll
            while flight.ticket is not None and not poll(flight.ticket):
                flight.missed = perf_counter()
                if flight.missed - flight.submitted > _POLL_SECONDS:
                    return
            self._retire(self.flights.popleft())

    def keep_polling(self, woken: Callable[[DeviceLostError | None], None]) -> bool:
        """Whether to look again next turn. If not, the waiter calls `woken` when it is time."""
        flight = self.flights[0]
        if flight.watched:
            return False
        if not flight.missed:
            return True
        patience = _POLL_SECONDS
        if flight.batch.seconds < _SHORT_SECONDS:
            patience += 2 * flight.batch.seconds
        if flight.missed - max(flight.submitted, self._last_end) < patience:
            return True
        flight.watched = True

        def watch() -> None:
            failure = None
            try:
                self._backend.wait(flight.ticket, self._driver.stopping)
            except DeviceLostError as error:
                failure = error
            flight.ended = perf_counter()
            self._loop.from_thread(report, failure)

        def report(failure: DeviceLostError | None) -> None:
            flight.watched = False
            if flight.retired:
                self._spent.append(flight.ticket)
            woken(failure)

        self._driver.waiter.run(watch)
        return False

    def _retire(self, flight: Flight) -> None:
        batch, ended = flight.batch, flight.ended or perf_counter()
        if flight.ticket is not None:
            ran = ended - max(flight.submitted, self._last_end) if flight.missed else 0.0
            self._scheduler.window.learn(batch, max(ran, 0.0), ended - flight.submitted, ended)
            self._last_end = ended
            if self.observers:
                timings = self._backend.timings(flight.ticket)
                for observer in self.observers:
                    observer.ran(batch, flight.submitted, ended, timings)
            # A fence must not be reset under a thread that waits for it.
            if not flight.watched:
                self._backend.recycle(flight.ticket)
        flight.retired = True
        self._scheduler.retire(batch)
