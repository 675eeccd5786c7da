"""Finds what a command must follow: the last writer of what it touches, and the readers of what
it writes."""

from collections.abc import Iterable

from aiogpu._errors import WithdrawnError
from aiogpu._scheduling.ranges import ABANDONED, FILLED, MIN_READERS, Segment, Span
from aiogpu._scheduling.work import DONE, Command, Failure


def track(command: Command, writes: Iterable[Span], reads: Iterable[Span]) -> list[Command]:
    """Enters the command's accesses. Returns the commands ahead of it, some perhaps twice."""
    deps: list[Command] = []
    for span in writes:
        segment = span.memory.whole
        if segment is None or not span.entire:
            _write_segments(command, span, deps)
            continue
        # The same as _write_segments, spelled out for one segment: every launch comes by here.
        writer = segment.writer
        if writer is not None and writer.state < DONE and writer is not command:
            deps.append(writer)
        segment.writer = command
        if segment.readers:
            deps += [reader for reader in segment.readers if reader.state < DONE]
            segment.readers.clear()
    for span in reads:
        segment = span.memory.whole
        if segment is None or not span.entire:
            _read_segments(command, span, deps)
            continue
        writer = segment.writer
        if writer is not None and writer.state < DONE:
            if writer is command:
                continue
            deps.append(writer)
        readers = segment.readers
        readers.append(command)
        if len(readers) > segment.prune_at:
            _prune(segment)
    return deps


def untrack(command: Command) -> None:
    """Takes back the accesses of a command that nothing depends on."""
    earlier = sorted({dep for dep in command.deps if dep.state < DONE}, key=lambda dep: dep.seq)
    for span in command.op.writes:
        for segment in _segments(span, span):
            segment.writer = None
            segment.readers.clear()
        # Whatever it displaced is among its dependencies.
        for dep in earlier:
            for other in dep.op.writes:
                for segment in _segments(span, other):
                    segment.writer = dep
                    segment.readers.clear()
            for other in dep.op.reads:
                for segment in _segments(span, other):
                    segment.readers.append(dep)
    for span in command.extra.filled if command.extra else ():
        for segment in _segments(span, span):
            segment.content = ABANDONED
        span.memory.whole = None


def _segments(span: Span, other: Span) -> list[Segment]:
    if not span.overlaps(other):
        return []
    indices = span.memory.cut(max(span.start, other.start), min(span.end, other.end))
    return span.memory.segments[indices.start : indices.stop]


def _write_segments(command: Command, span: Span, deps: list[Command]) -> None:
    memory = span.memory
    if span.entire and len(memory.segments) == 1 and not memory.users and not command.extra:
        # A new buffer's first write, which every request has.
        segment = memory.whole = memory.segments[0]
        segment.content, segment.writer = FILLED, command
        command.more().filled = (span,)
        return
    indices = memory.cut(span.start, span.end)
    filled = []
    for index in indices:
        segment = memory.segments[index]
        writer = segment.writer
        if writer is not None and writer.state < DONE and writer is not command:
            deps.append(writer)
        if segment.readers:
            deps += [reader for reader in segment.readers if reader.state < DONE]
            segment.readers.clear()
        if segment.content != FILLED:
            filled.append(Span(memory, *memory.bounds(index)))
            segment.content = FILLED
        segment.writer = command
    memory.merge(indices)
    if filled:
        extra = command.more()
        extra.filled = [*extra.filled, *filled]


def _read_segments(command: Command, span: Span, deps: list[Command]) -> None:
    for segment in _segments(span, span):
        writer = segment.writer
        if writer is command:
            continue
        if writer is not None and writer.state < DONE:
            deps.append(writer)
        if segment.content == ABANDONED and command.failure is None:
            error = WithdrawnError(
                f"{command.op.name} reads a buffer that only withdrawn work was to fill; "
                "queue that work again, or write to the buffer first"
            )
            command.failure = Failure(error, command)
        segment.readers.append(command)
        if len(segment.readers) > segment.prune_at:
            _prune(segment)


def _prune(segment: Segment) -> None:
    segment.readers = [reader for reader in segment.readers if reader.state < DONE]
    segment.prune_at = max(MIN_READERS, 2 * len(segment.readers))
