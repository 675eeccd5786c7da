"""A scheduler with no device behind it."""

from aiogpu._scheduling.ledger import Lane
from aiogpu._scheduling.ranges import FILLED, Memory, Span
from aiogpu._scheduling.scheduler import Scheduler
from aiogpu._scheduling.window import Window
from aiogpu._scheduling.work import Command, Cost, Failure, Op

from aiogpu._errors import Error


def memory(size=100, content=FILLED):
    """The whole of a new piece of memory."""
    return Span(Memory(size, content), 0, size)


def part(span, start, end):
    return Span(span.memory, start, end)


def operation(reads=(), writes=(), seconds=1e-9, overwrites=False):
    return Op("op", "step", reads, writes, Cost(seconds, known=True), 1, overwrites)


def conflict(first, second):
    """Worked out byte by byte, apart from the code under test."""

    def touched(spans):
        return {(span.memory, byte) for span in spans for byte in range(span.start, span.end)}

    return bool(
        touched(first.writes) & touched([*second.reads, *second.writes])
        or touched(first.reads) & touched(second.writes)
    )


class Bench(Scheduler):
    def __init__(self, capacity=1000, batch_capacity=1000):
        super().__init__(Window(capacity, batch_capacity))
        self.lane = Lane()

    def queue(self, op=None, *, lane=None, held=False, fails=False, **accesses):
        command = Command(op or operation(**accesses), b"", self.lane if lane is None else lane)
        command.holds = int(held)
        self.add(command)
        if fails:
            command.failure = Failure(Error("on purpose"), command)
        return command

    def submit(self):
        """What the next batch runs, as a list of levels. None if there is no batch."""
        batch = self.take()
        if batch is None:
            return None
        levels = [[] for _ in range(max((c.level + 1 for c in batch.runnable), default=0))]
        assert batch.runnable == sorted(batch.runnable, key=lambda command: command.level)
        for command in batch.runnable:
            levels[command.level].append(command)
        self.submitted(batch)
        return levels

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
            elif not self.lifts:
                return ran
