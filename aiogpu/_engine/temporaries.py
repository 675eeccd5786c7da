"""Buffers and images that are made inside a recording. Those that are dropped there share memory.

Each begins with memory of its own, since one that outlives the recording may be written between
replays. Once it is dropped, its recorded uses can go to a home that others use at other times.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict, deque
from dataclasses import dataclass, field

from aiogpu._core import WRITES, Memory, Op, View

_LOOKS = 32  # at homes on either side of a size, so that a recording's cost stays linear


@dataclass
class _Tenancy:
    """A memory, and the recorded views that are to lie in it."""

    memory: Memory
    lease: object
    form: object  # what else a home must have in common with it
    views: list[View] = field(default_factory=list)
    first: int = -1  # of the calls that use it
    last: int = -1
    is_state: bool = False  # its first call only reads it, so it has what the last replay left


class _Watch:
    """Stands in for the lease of the user's buffer and its views."""

    def __init__(self, tenancy: _Tenancy, dropped: deque[Memory]) -> None:
        self._lease, self._memory, self._dropped = tenancy.lease, tenancy.memory, dropped

    def __del__(self) -> None:
        self._dropped.append(self._memory)


class Temporaries:
    def __init__(self) -> None:
        self._held: dict[Memory, _Tenancy] = {}  # by the user
        self._dropped: deque[Memory] = deque()
        self._homes: defaultdict[object, list[_Tenancy]] = defaultdict(list)  # by size
        self._leases: set[object] = set()  # of all that keeps its own memory

    def add(self, view: View) -> None:
        assert view._memory is not None
        form = view._kind and (view._kind, view._shape)
        tenancy = self._held[view._memory] = _Tenancy(view._memory, view._lease, form)
        view._lease = _Watch(tenancy, self._dropped)

    def is_held(self, memory: Memory) -> bool:
        return memory in self._held

    def note_use(self, views: list[View], op: Op, position: int) -> None:
        """Takes the leases from a recorded call's own views."""
        for view in views:
            lease = view._take_lease()
            if (tenancy := self._held.get(view._memory)) is None:  # type: ignore[arg-type]
                self._leases.add(lease)
                continue
            if tenancy.first < 0:
                flags = [flags for memory, _, _, flags in op.uses() if memory is tenancy.memory]
                tenancy.first = position
                tenancy.is_state = bool(flags) and not any(each & WRITES for each in flags)
            tenancy.views.append(view)
            tenancy.last = position

    def settle(self) -> None:
        """Finds homes for those that have been dropped, and lets go of what that leaves unused."""
        while self._dropped:
            tenancy = self._held.pop(self._dropped.popleft())
            if tenancy.views and (tenancy.is_state or not tenancy.memory.unused):
                self._leases.add(tenancy.lease)  # its contents may have come from outside
            elif tenancy.views:
                self._house(tenancy)

    def finish(self) -> tuple[set[object], set[Memory]]:
        """Moves the recorded views. Returns all the leases, and the homes' memories."""
        self.settle()
        homes = [home for alike in self._homes.values() for home in alike]
        for home in homes:
            for view in home.views:
                view._move_to(home.memory)
        self._leases.update(each.lease for each in (*homes, *self._held.values()) if each.views)
        return self._leases, {home.memory for home in homes}

    def _house(self, new: _Tenancy) -> None:
        homes = self._homes[new.form]
        at = bisect_left(homes, _size(new), key=_size)
        # The smallest that it fits, or else the largest, which then grows.
        for index in (*range(at, len(homes))[:_LOOKS], *range(at)[: -_LOOKS - 1 : -1]):
            home = homes[index]
            if home.last < new.first or new.last < home.first:
                home.views += new.views
                home.first, home.last = min(home.first, new.first), max(home.last, new.last)
                if index < at:
                    home.memory, home.lease = new.memory, new.lease
                    homes.insert(at - 1, homes.pop(index))
                return
        # First among those of its size: the others have just been found to be in use.
        homes.insert(at, new)


def _size(tenancy: _Tenancy) -> int:
    return tenancy.memory.size
