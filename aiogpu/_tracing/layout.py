"""Puts events on the host's clock, and in rows where none overlaps another.

A long trace is saved beside a running loop. So its times are kept in one array, and not as objects
that would set off a full garbage collection.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heappop, heappush

import numpy as np

from aiogpu._loops.threads import paced
from aiogpu._tracing.events import Collector, Event

_OWN_ROWS = 16  # with more streams than this, as in a pipeline or a service, they share rows
_SHARED = {"build": "builds", "upload": "uploads", "download": "downloads"}


@dataclass(slots=True)
class Slice:
    """Times are whole nanoseconds since the trace began."""

    event: Event
    queued: int
    submitted: int
    start: int
    end: int


@dataclass
class Track:
    """Slices in order, without overlaps."""

    events: list[Event]  # of the whole trace
    times: np.ndarray  # the four of a slice, for each of those
    members: list[int]

    def __iter__(self) -> Iterator[Slice]:
        return (Slice(self.events[i], *self.times[i].tolist()) for i in paced(self.members))


@dataclass
class Row:
    name: str
    tracks: list[Track]


def arrange(collector: Collector, limit: int | None = None) -> list[Row]:
    """The rows of the first `limit` events, less those that have not ended."""
    ended = [event for event in paced(collector.events[:limit]) if event.status]
    to_host, began = collector.clock.mapping(limit), collector.began
    times = np.empty((len(ended), 4), np.int64)
    shared: dict[str, list[int]] = {name: [] for name in _SHARED.values()}
    streams: dict[int, list[int]] = {}
    for index, event in enumerate(paced(ended)):
        ends = (event.start, event.end)
        start, end = map(to_host, ends) if event.on_device else ends
        start = max(start, event.queued)
        # A driver may start on a batch before the call that submits it has returned.
        moments = (event.queued, min(event.submitted, start), start, max(start, end))
        times[index] = [round((moment - began) * 1e9) for moment in moments]
        if event.kind in _SHARED:
            shared[_SHARED[event.kind]].append(index)
        else:
            streams.setdefault(event.stream, []).append(index)
    groups = {
        "builds": shared["builds"],
        "uploads": shared["uploads"],
        "default stream": streams.pop(0, []),
        **_name_streams(streams, ended, times),
        "downloads": shared["downloads"],
    }
    return [
        Row(name, [Track(ended, times, track) for track in _pack(members, times[members, 2:])])
        for name, members in groups.items()
        if members
    ]


def _name_streams(
    streams: dict[int, list[int]], events: list[Event], times: np.ndarray
) -> dict[str, list[int]]:
    named = {}
    if len(streams) <= _OWN_ROWS:
        for number, members in sorted(streams.items()):
            priority = events[members[0]].priority
            named[f"stream {number}" + f" (priority {priority})" * bool(priority)] = members
        return named
    lives = np.empty((len(streams), 2), np.int64)
    for index, members in enumerate(paced(streams.values())):
        lives[index] = times[members[0], 0], times[members, 3].max()
    for index, numbers in enumerate(_pack(list(streams), lives)):
        row = named.setdefault(f"streams, row {index % _OWN_ROWS + 1}", [])
        for number in paced(numbers):
            row += streams[number]
    return named


def _pack(items: list[int], extents: np.ndarray) -> list[list[int]]:
    """Each item goes to the first track that is free when it starts."""
    tracks: list[list[int]] = []
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    by_end = np.argsort(extents[:, 1], kind="stable")
    for position in paced(by_end[np.argsort(extents[by_end, 0], kind="stable")]):
        start, end = extents[position].tolist()
        while busy and busy[0][0] <= start:
            heappush(free, heappop(busy)[1])
        index = heappop(free) if free else len(tracks)
        if index == len(tracks):
            tracks.append([])
        tracks[index].append(items[position])
        heappush(busy, (end, index))
    return tracks
