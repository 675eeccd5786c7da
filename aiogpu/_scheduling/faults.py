"""Ranges that failed work was to write. They fail whatever reads them, until overwritten."""

from aiogpu._scheduling.ranges import Memory, Span
from aiogpu._scheduling.work import Command, Failure


class Faults:
    """Commands pass through here in the order in which they run."""

    def __init__(self) -> None:
        self.memories: set[Memory] = set()

    def judge(self, command: Command) -> None:
        """Fails the command if its input is bad, then marks what it writes."""
        if command.failure is None:
            command.failure = self.met_by(command)
        self.mark(command)

    def met_by(self, command: Command) -> Failure | None:
        for span in command.op.inputs:
            for start, end, failure in span.memory.faults:
                if start < span.end and span.start < end:
                    return failure
        return None

    def mark(self, command: Command) -> None:
        for span in command.op.covers if command.failure is None else command.op.spoils:
            self._set(span, command.failure)

    def _set(self, span: Span, failure: Failure | None) -> None:
        memory = span.memory
        if failure is None and not memory.faults:
            return
        faults = []
        for start, end, old in memory.faults:
            if start < span.start:
                faults.append((start, min(end, span.start), old))
            if end > span.end:
                faults.append((max(start, span.end), end, old))
        if failure is not None:
            faults.append((span.start, span.end, failure))
        memory.faults = faults
        if faults:
            self.memories.add(memory)
        else:
            self.memories.discard(memory)
