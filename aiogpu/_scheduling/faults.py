"""Ranges that failed work was to write. They fail whatever reads them, until overwritten."""

from collections.abc import Iterable

from aiogpu._scheduling.ranges import Memory, Span
from aiogpu._scheduling.work import Command, Failure

Ranges = list[tuple[int, int, Failure]]


class Faults:
    """Commands pass through here in the order in which they run."""

    def __init__(self) -> None:
        self.memories: set[Memory] = set()

    def judge(self, command: Command) -> None:
        """Fails the command if its input is bad, then marks what it writes."""
        if command.failure is None:
            command.failure = self.met_by(command)
        self.mark(command)

    def judge_again(self, commands: Iterable[Command]) -> None:
        """For the commands that were judged last, in order, when some have failed since."""
        # The memory's own faults are those after all of them, so they can't tell what each met.
        so_far: dict[Memory, Ranges] = {}
        for command in commands:
            for span in command.op.inputs:
                command.failure = command.failure or _find(so_far.get(span.memory, []), span)
            for span in command.op.covers if command.failure is None else command.op.spoils:
                so_far[span.memory] = _replace(so_far.get(span.memory, []), span, command.failure)
            self.mark(command)

    def met_by(self, command: Command) -> Failure | None:
        for span in command.op.inputs:
            if span.memory.faults and (failure := _find(span.memory.faults, span)):
                return failure
        return None

    def mark(self, command: Command) -> None:
        for span in command.op.covers if command.failure is None else command.op.spoils:
            self._set(span, command.failure)

    def _set(self, span: Span, failure: Failure | None) -> None:
        memory = span.memory
        if failure is None and not memory.faults:
            return
        memory.faults = _replace(memory.faults, span, failure)
        if memory.faults:
            self.memories.add(memory)
        else:
            self.memories.discard(memory)


def _find(faults: Ranges, span: Span) -> Failure | None:
    for start, end, failure in faults:
        if start < span.end and span.start < end:
            return failure
    return None


def _replace(faults: Ranges, span: Span, failure: Failure | None) -> Ranges:
    left = []
    for start, end, old in faults:
        if start < span.start:
            left.append((start, min(end, span.start), old))
        if end > span.end:
            left.append((max(start, span.end), end, old))
    if failure is not None:
        left.append((span.start, span.end, failure))
    return left
