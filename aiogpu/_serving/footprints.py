"""Which bytes a pipeline's recent items have used, to notice when they share some."""

from __future__ import annotations

import math
from collections import defaultdict, deque

from aiogpu._core import NEEDS, SPOILS, ByteSet, Memory, Op
from aiogpu._log import logger

_Users = dict[Memory, dict[int, ByteSet]]
_NOTES_KEPT = 256


class Footprints:
    """Items are known by their number in the source's order.

    While they keep to that order and nobody asks, their operations are only noted down.
    """

    def __init__(self, depth: int) -> None:
        # The fewest allocations and uploads that an item has awaited before any other work.
        self.shortest_opening = math.inf
        self._depth = depth
        self._kept = _NOTES_KEPT + 8 * depth
        self._readers: _Users = {}
        self._writers: _Users = {}
        self._entries: defaultdict[int, list[tuple[_Users, Memory]]] = defaultdict(list)
        self._sharing = False  # some two items that can run together have met
        self._notes: deque[tuple[int, Op]] = deque()
        self._newest = 0  # the latest item to have queued work
        self._entered = 0  # the latest whose notes have been read
        self._retired = -1
        self._overtaken = False  # somewhere in the notes
        self._warned = False

    def note(self, item: int, op: Op) -> None:
        notes = self._notes
        if notes and notes[-1][1] is op and notes[-1][0] == item:
            return
        notes.append((item, op))
        if item >= self._newest:
            self._newest = item
        elif not self._warned:
            self._overtaken = True
        if self._overtaken or len(notes) > self._kept:
            self._read_notes(0 if self._overtaken else self._kept)

    def is_shared(self, item: int) -> bool:
        """Whether items may use the same written bytes. Of the first, nobody can tell yet."""
        if item and not self._sharing:
            self._read_notes(0)
        return not item or self._sharing or bool(self._notes)

    def retire(self, item: int) -> None:
        """The work of this item and of all before it has ended."""
        self._retired = item
        if self._overtaken:
            self._read_notes(0)
        # Those that could run beside a later item are kept.
        old = item - self._depth + 1
        while self._notes and self._notes[0][0] <= old:
            self._notes.popleft()
        for users, key in self._entries.pop(old, ()):
            del users[key][old]
            if not users[key]:
                del users[key]

    def _read_notes(self, leave: int) -> None:
        while len(self._notes) > leave:
            item, op = self._notes[0]
            if op.is_guess and item > self._retired:
                return  # its kernel is building, so what it writes is only a guess
            self._notes.popleft()
            if item > self._retired - self._depth:
                self._enter(item, op, False)
                self._enter(item, op, True)
        self._overtaken = False

    def _enter(self, item: int, op: Op, writes: bool) -> None:
        own = self._writers if writes else self._readers
        rivals: tuple[_Users, ...]
        rivals = (self._writers, self._readers) if writes else (self._writers,)
        self._entered = max(self._entered, item)
        if self._sharing and (item == self._entered or self._warned):
            rivals = ()  # there is nothing to learn
        for key, start, end, flags in op.uses():
            if not flags & (SPOILS if writes else NEEDS):
                continue
            for users in rivals:
                for other, ranges in users.get(key, {}).items():
                    if other != item and ranges.meets(start, end):
                        self._met(item, other, op)
            items = own.setdefault(key, {})
            if item not in items:
                items[item] = ByteSet()
                self._entries[item].append((own, key))
            items[item].add(start, end)

    def _met(self, item: int, other: int, op: Op) -> None:
        self._sharing |= abs(item - other) < self._depth
        if other > item:
            self.warn(op.name, item, other)

    def warn(self, operation: str, item: int, other: int) -> None:
        if not self._warned:
            self._warned = True
            logger().warning(
                "pipeline items used shared memory out of order",
                operation=operation,
                item=item,
                overtaken_by=other,
                cure="put all of the stage's use of it, reads included, inside one "
                "`async with aiogpu.in_order():`, or pass `buffer.readonly()` if nothing writes it",
            )
