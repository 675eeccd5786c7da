"""Submits batches and notices their end: by polling on the loop at first, then by a thread."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol

from aiogpu._backends.seam import Refused, Region
from aiogpu._errors import DeviceLostError, Error
from aiogpu._runtime.driver import Driver, Threads
from aiogpu._runtime.loop import Loop
from aiogpu._scheduling.scheduler import Scheduler
from aiogpu._scheduling.window import Batch
from aiogpu._scheduling.work import Command

# Waking a thread and being woken by it costs about as much as a small launch takes, so short work
# is polled for, once each turn of the loop.
_POLL_SECONDS = 60e-6
_SHORT_SECONDS = 400e-6
# For longer work the waiter wakes the loop this much early, and it polls for the rest.
_LEAD_SECONDS = 300e-6
_FORESEEABLE_SECONDS = 0.02
_COPIES = 6  # direct copies in the driver at a time
_SHORT_COPY = 48 << 20  # is polled for, for as long as it would take at this rate:
_SLOW_COPY_RATE = 12e9


Done = Callable[[Error | None], None]
Woken = Callable[[DeviceLostError | None], None]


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
    """Something in the driver."""

    __slots__ = ("ended", "missed", "poll_until", "retired", "submitted", "ticket", "watched")

    def __init__(self, ticket: Any) -> None:
        self.ticket = ticket  # None if there is nothing to run
        self.submitted = perf_counter()
        self.ended = 0.0  # when the waiter saw it end
        self.missed = 0.0  # when the loop last saw that it hadn't
        self.poll_until = 0.0
        self.watched = False  # a thread is using the ticket
        self.retired = False


class BatchFlight(Flight):
    __slots__ = ("batch",)
    batch: Batch


class CopyFlight(Flight):
    __slots__ = ("done", "down", "size")
    done: Done
    down: bool
    size: int


class Completion:
    def __init__(self, loop: Loop, driver: Driver, scheduler: Scheduler) -> None:
        self._loop = loop
        self._driver = driver
        self._backend = driver.backend
        self._scheduler = scheduler
        self._last_end = 0.0
        self.spent: list[Any] = []  # tickets that the waiter gave up after their batch had ended
        self.flights: deque[BatchFlight] = deque()
        self.new_copies: list[tuple[Region, Region, Done]] = []
        self.copies: dict[CopyFlight, None] = {}
        self._copy_rates = [_SLOW_COPY_RATE] * 2  # bytes a second up and down, as last seen alone
        self.observers: list[Observer] = []
        self.launches = 0
        self.submissions = 0
        self.barriers = 0

    def submit(self, batch: Batch) -> None:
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
        flight = BatchFlight(ticket)
        flight.batch = batch
        self.flights.append(flight)

    def reap(self, deadline: float) -> bool:
        """Retires what has ended. True if it had to stop at the deadline."""
        while self.spent:
            self._backend.recycle(self.spent.pop())
        flights = self.flights
        while flights and self._has_ended(flights[0]):
            self._retire(flights.popleft())
            if flights and perf_counter() > deadline:
                return True
        return False

    def has_room_for_copy(self) -> bool:
        return len(self.copies) + len(self.new_copies) < _COPIES

    def move_copies(self) -> None:
        """Ends and starts direct copies of pinned memory, which run beside the batches."""
        for flight in [flight for flight in self.copies if self._has_ended(flight)]:
            self._let_go(flight)
            del self.copies[flight]
            if flight.size > _SHORT_COPY and not self.copies:
                seconds = (flight.ended or perf_counter()) - flight.submitted
                self._copy_rates[flight.down] = flight.size / seconds
            flight.done(None)
        while self.new_copies:
            source, target, done = self.new_copies.pop(0)
            try:
                flight = CopyFlight(self._backend.start_transfer(source, target))
            except Error as error:
                done(error)
                continue
            if source.size <= _SHORT_COPY:
                flight.poll_until = flight.submitted + source.size / _SLOW_COPY_RATE
            flight.done, flight.down, flight.size = (
                done,
                bool(target.allocation.address),
                source.size,
            )
            self.copies[flight] = None

    def watch_briefly(self) -> None:
        """Polls without letting the loop turn, if the only batch should end in a moment."""
        if len(self.flights) == 1 and self.flights[0].batch.seconds < _POLL_SECONDS:
            flight = self.flights[0]
            while not self._has_ended(flight):
                if flight.missed - flight.submitted > _POLL_SECONDS:
                    return
            self._retire(self.flights.popleft())

    def keep_polling(self, woken: Woken) -> bool:
        """Whether to look again next turn. If not, a thread calls `woken` when it is time."""
        again = bool(self.copies or self.new_copies) and self._keep_polling_copies(woken)
        if not self.flights:
            return again
        flight = self.flights[0]
        if flight.watched:
            return again or flight.missed < flight.poll_until
        started, expected = max(flight.submitted, self._last_end), flight.batch.seconds
        patience = _POLL_SECONDS + (2 * expected if expected < _SHORT_SECONDS else 0)
        if not flight.missed or flight.missed - started < patience:
            return True
        # With more work behind it the device has no gap to fear, and nobody is likely to wait.
        early = len(self.flights) == 1 and 2 * _LEAD_SECONDS < expected < _FORESEEABLE_SECONDS
        alarm = started + expected - _LEAD_SECONDS if early else 0.0
        self._hand_over(flight, self._driver.waiter, woken, alarm)
        return again

    def _keep_polling_copies(self, woken: Woken) -> bool:
        again = bool(self.new_copies)
        for flight in self.copies:
            if flight.missed <= flight.poll_until:
                again = True
            elif not flight.watched:
                end = flight.submitted + flight.size / self._copy_rates[flight.down]
                alarm = end - _LEAD_SECONDS if flight.size > _SHORT_COPY else 0.0
                self._hand_over(flight, self._driver.copiers[flight.down], woken, alarm)
        return again

    def _hand_over(self, flight: Flight, threads: Threads, woken: Woken, alarm: float) -> None:
        flight.watched = True
        wait, stopping = self._backend.wait, self._driver.stopping

        def watch() -> None:
            failure = None
            try:
                if alarm:
                    wait(flight.ticket, stopping, alarm)
                    flight.poll_until = alarm + 3 * _LEAD_SECONDS
                    self._loop.from_thread(woken, None)
                wait(flight.ticket, stopping)
            except DeviceLostError as error:
                failure = error
            flight.ended = perf_counter()
            self._loop.from_thread(report, failure)

        def report(failure: DeviceLostError | None) -> None:
            flight.watched = False
            if flight.retired:
                self.spent.append(flight.ticket)
            woken(failure)

        threads.run(watch)

    def _has_ended(self, flight: Flight) -> bool:
        if flight.ticket is None or self._backend.poll(flight.ticket):
            return True
        flight.missed = perf_counter()
        return False

    def _let_go(self, flight: Flight) -> None:
        flight.retired = True
        # A fence must not be reset under a thread that waits for it.
        if not flight.watched:
            self._backend.recycle(flight.ticket)

    def _retire(self, flight: BatchFlight) -> None:
        batch, ended = flight.batch, flight.ended or perf_counter()
        if flight.ticket is not None:
            ran = ended - max(flight.submitted, self._last_end) if flight.missed else 0.0
            self._scheduler.window.learn(batch, max(ran, 0.0), ended - flight.submitted, ended)
            self._last_end = ended
            if self.observers:
                timings = self._backend.timings(flight.ticket)
                for observer in self.observers:
                    observer.ran(batch, flight.submitted, ended, timings)
            self._let_go(flight)
        self._scheduler.retire(batch)
