"""The threads that call one library for one device, and the calls that wait for one of them."""

import itertools
from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush
from typing import Protocol

from aiogpu._core import Command, Signal, Turn
from aiogpu._engine.host_commands import when_free
from aiogpu._engine.threads import EagerThread
from aiogpu._interop.library import Library
from aiogpu._interop.regions import Regions

THREADS = 4


class Job(Protocol):
    seconds: float  # that it is expected to take

    def run(self, thread: EagerThread) -> None: ...


class Crew:
    """Its methods need the lock. A job calls `returned` and then `done`, on its thread."""

    def __init__(
        self, regions: Regions, library: Library, all_crews: "list[Crew]", finished: Signal
    ) -> None:
        self.regions = regions
        self.engine = regions.engine
        self.library = library
        self.finished = finished  # sent when a call has ended
        self._all = all_crews
        # The one that was used last goes first, as libraries keep plans and handles by thread.
        self._idle = [
            EagerThread("foreign", self.engine.driver.player.polite) for _ in range(THREADS)
        ]
        self.engine.driver.callers += self._idle
        self._jobs: dict[Command, Job] = {}  # that have not started
        self._ready: list[tuple[int, int, int, Command]] = []  # a heap
        self._is_ready: set[Command] = set()
        self._entries = itertools.count()
        self._calling = 0
        # Like any work, a call stays pending until its loop turns or somebody waits.
        self._held: dict[Turn, list[Command]] = {}

    @property
    def is_busy(self) -> bool:
        return len(self._idle) < THREADS

    def seconds_ahead(self) -> float:
        return sum([job.seconds for job in self._jobs.values()])

    def add(self, command: Command, job: Job) -> None:
        engine = self.engine
        if self._idle and not self._jobs:
            self._idle[-1].rouse()
        self._jobs[command] = job
        engine.core.callbacks_of(command)[self._forget] = None
        turn, held = engine.present_turn(), None
        if turn is not None and (held := self._held.get(turn)) is None:
            held = self._held[turn] = []
            turn.callbacks.append(lambda: self._release([turn]))
            engine.held_news[self.release_all] = None

        def free() -> None:
            if turn is not None and self._held.get(turn) is held and held is not None:
                held.append(command)
            else:
                self._push(command)
                self._start_some()

        when_free(engine, command, free)

    def returned(self) -> None:
        self._calling -= 1
        self._start_some()

    def done(self, thread: EagerThread, end: Callable[[], None]) -> None:
        """The thread is idle first, so that it takes a call that `end` sets free."""
        self._idle.append(thread)
        end()
        self._start_some()

    def _forget(self, command: Command) -> None:
        self._jobs.pop(command, None)
        self._is_ready.discard(command)

    def release_all(self, _: object = None) -> None:
        self._release(list(self._held))

    def _release(self, turns: list[Turn]) -> None:
        for turn in turns:
            for command in self._held.pop(turn, ()):
                self._push(command)
        if not self._held:
            self.engine.held_news.pop(self.release_all, None)
        self._start_some()

    def _push(self, command: Command) -> None:
        if command.pending:
            self._is_ready.add(command)
            heappush(self._ready, (-command.priority, command.seq, next(self._entries), command))

    def _start_some(self) -> None:
        core = self.engine.core
        while core.raised:
            command = core.raised.pop()
            for crew in self._all:
                if command in crew._is_ready:
                    crew._push(command)
        while self._ready and self._idle and self._calling < self.library.at_once:
            command = heappop(self._ready)[-1]
            if command.pending and self.engine.stopped is None:
                core.start_host(command)
                self._calling += 1
                thread, job = self._idle.pop(), self._jobs.pop(command)
                thread.run(partial(job.run, thread))
