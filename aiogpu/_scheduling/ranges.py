"""Which unfinished commands last wrote and read each range of a piece of memory."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aiogpu._scheduling.work import Command, Failure

FILLED = 0  # some command has written it, or is queued to
BLANK = 1  # nothing has
ABANDONED = 2  # only withdrawn work was to

MIN_READERS = 64


class Segment:
    """A range, up to the next segment's start, whose bytes all have the same history."""

    __slots__ = ("content", "prune_at", "readers", "writer")

    def __init__(self, content: int) -> None:
        self.content = content
        self.writer: Command | None = None
        self.readers: list[Command] = []  # since the writer; finished ones are pruned lazily
        self.prune_at = MIN_READERS

    def copy(self) -> Segment:
        twin = Segment(self.content)
        twin.writer = self.writer
        twin.readers = self.readers.copy()
        twin.prune_at = self.prune_at
        return twin


class Memory:
    """One allocation, as the scheduler sees it."""

    __slots__ = ("dropped", "faults", "generation", "segments", "size", "starts", "users", "whole")

    def __init__(self, size: int, content: int = BLANK) -> None:
        self.users = 0  # operations with unfinished commands
        self.generation = 0  # how many buffers have had it
        self.reset(size, content)

    def reset(self, size: int, content: int = BLANK) -> None:
        self.size = size
        self.dropped = False  # its owner is gone: report it once it has no users
        self.faults: list[tuple[int, int, Failure]] = []
        self.starts = [0]
        self.segments = [Segment(content)]
        # The only segment, if it is filled: the common case, which needs no search.
        self.whole = self.segments[0] if content == FILLED else None

    def clear(self) -> None:
        """Lets go of all that it refers to, until it is `reset` for its next owner."""
        self.whole = None
        self.segments.clear()
        self.faults.clear()

    def cut(self, start: int, end: int) -> range:
        """The indices of the segments that make up exactly this range, splitting if need be."""
        if start == 0 and end == self.size:
            return range(len(self.segments))
        return range(self._boundary(start), self._boundary(end))

    def bounds(self, index: int) -> tuple[int, int]:
        starts = self.starts
        return starts[index], starts[index + 1] if index + 1 < len(starts) else self.size

    def merge(self, indices: range) -> None:
        """Joins segments that now have the same history."""
        del self.starts[indices.start + 1 : indices.stop]
        del self.segments[indices.start + 1 : indices.stop]
        if len(self.segments) == 1 and self.segments[0].content == FILLED:
            self.whole = self.segments[0]

    def forget(self) -> None:
        """Drops the history, once no command uses the memory."""
        whole = self.whole
        if whole is not None:
            whole.writer = None
            whole.readers.clear()
            whole.prune_at = MIN_READERS
            return
        starts: list[int] = []
        segments: list[Segment] = []
        for start, segment in zip(self.starts, self.segments, strict=True):
            if not segments or segments[-1].content != segment.content:
                starts.append(start)
                segments.append(Segment(segment.content))
        self.starts, self.segments = starts, segments
        self.merge(range(1))

    def _boundary(self, offset: int) -> int:
        if offset == self.size:
            return len(self.starts)
        index = bisect_right(self.starts, offset) - 1
        if self.starts[index] != offset:
            self.whole = None
            self.segments.insert(index + 1, self.segments[index].copy())
            self.starts.insert(index + 1, offset)
            index += 1
        return index


class Span:
    """A range of bytes in a piece of memory."""

    __slots__ = ("end", "entire", "memory", "start")

    def __init__(self, memory: Memory, start: int, end: int) -> None:
        self.memory = memory
        self.start = start
        self.end = end
        self.entire = start == 0 and end == memory.size

    def overlaps(self, other: Span) -> bool:
        return self.memory is other.memory and self.start < other.end and other.start < self.end


class Ranges:
    """A set of bytes of one memory."""

    __slots__ = ("_edges",)

    def __init__(self) -> None:
        self._edges: list[int] = []  # where ranges start and end, in turn

    def add(self, span: Span) -> None:
        low, high = bisect_left(self._edges, span.start), bisect_right(self._edges, span.end)
        # At an odd index, that end of the span falls in a range that is there already.
        self._edges[low:high] = [span.start][low % 2 :] + [span.end][high % 2 :]

    def covers(self, span: Span) -> bool:
        index = bisect_right(self._edges, span.start)
        return index % 2 == 1 and span.end <= self._edges[index]

    def meets(self, span: Span) -> bool:
        index = bisect_right(self._edges, span.start)
        return index % 2 == 1 or (index < len(self._edges) and self._edges[index] < span.end)
