"""A scheduler with no device behind it."""

from typing import NamedTuple

from aiogpu._core.core import (
    OVERWRITE,
    READ,
    UPDATE,
    Cost,
    Memory,
    Planner,
    Scheduler,
    StreamState,
    Window,
    stand_in,
)
from aiogpu._core.player import Player
from aiogpu._engine.failures import Failure
from aiogpu._engine.variants import combine
from aiogpu._errors import Error, WithdrawnError

PART = 128  # operations in each part of a long graph
LONG = 0.001  # seconds, which make an operation worth a queue of its own


class Span(NamedTuple):
    memory: Memory
    start: int
    end: int


def memory(size=100, blank=False):
    """The whole of a new piece of memory."""
    return Span(Memory(size, blank), 0, size)


def part(span, start, end):
    return Span(span.memory, start, end)


def operation(reads=(), writes=(), seconds=1e-9, overwrites=False, cost=None, weight=1):
    uses = [(*span, READ) for span in reads]
    uses += [(*span, OVERWRITE if overwrites else UPDATE) for span in writes]
    return stand_in(uses, cost or Cost(seconds, True), weight)


def graph(ops):
    whole, planner = combine(ops), Planner()
    for op in ops:
        planner.add(op)
    planner.finish(whole, Player(1, 1, True, False), False, False, False)
    return whole


def failure(command, op=None):
    return Failure(Error("on purpose"), command)


def levels_of(batch):
    entries = batch.entries
    order = [level for _, level, _ in entries]
    assert order == sorted(order)
    levels = [[] for _ in range(max(order, default=-1) + 1)]
    for command, level, _ in entries:
        levels[level].append(command)
    return levels


class Owner:
    def abandoned_read(self, command):
        return Failure(WithdrawnError("never filled"), command)


class Bench(Scheduler):
    def __init__(self, capacity=1000, batch_capacity=1000, queues=1):
        super().__init__(Owner(), Window(capacity, batch_capacity), queues, True)
        self.stream = StreamState()

    def queue(self, op=None, *, stream=None, held=False, fails=False, kept=False, **accesses):
        command = super().queue(op or operation(**accesses), stream or self.stream, held or fails)
        if fails:
            self.resolve(command, None, failure(command))
        if kept:
            self.keep(command)
        return command

    def submit(self):
        """What the next batch runs, as a list of levels. None if there is no batch."""
        batch = self.take()
        return None if batch is None else levels_of(batch)

    def retire_oldest(self):
        self.retire(self.window.batches[0])

    def finish(self):
        """Runs all that can run, and returns it in order."""
        ran = []
        while True:
            levels = self.submit()
            ran += [command for level in levels or () for command in level]
            if self.window.batches:
                self.retire_oldest()
            elif not self.has_lifts:
                return ran
