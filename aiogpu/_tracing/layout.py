"""Puts events on the host's clock, and in rows where none overlaps another."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import TypeVar

from aiogpu._tracing.events import Collector, Event

T = TypeVar("T")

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
class Row:
    name: str
    tracks: list[list[Slice]]  # each in order, without overlaps


def arrange(collector: Collector, limit: int | None = None) -> list[Row]:
    """The rows of the first `limit` events, less those that have not ended."""
    ended = [event for event in collector.events[:limit] if event.status]
    to_host, began = collector.clock.mapping(limit), collector.began
    shared: dict[str, list[Slice]] = {name: [] for name in _SHARED.values()}
    streams: dict[int, list[Slice]] = {}
    for event in ended:
        times = (event.start, event.end)
        start, end = map(to_host, times) if event.on_device else times
        start = max(start, event.queued)
        # A driver may start on a batch before the call that submits it has returned.
        moments = (event.queued, min(event.submitted, start), start, max(start, end))
        piece = Slice(event, *[round((moment - began) * 1e9) for moment in moments])
        if event.kind in _SHARED:
            shared[_SHARED[event.kind]].append(piece)
        else:
            streams.setdefault(event.stream, []).append(piece)
    groups = {
        "builds": shared["builds"],
        "uploads": shared["uploads"],
        "default stream": streams.pop(0, []),
        **_name_streams(streams),
        "downloads": shared["downloads"],
    }
    return [
        Row(name, _pack(pieces, lambda piece: (piece.start, piece.end)))
        for name, pieces in groups.items()
        if pieces
    ]


def _name_streams(streams: dict[int, list[Slice]]) -> dict[str, list[Slice]]:
    named = {}
    if len(streams) <= _OWN_ROWS:
        for number, pieces in sorted(streams.items()):
            priority = pieces[0].event.priority
            named[f"stream {number}" + f" (priority {priority})" * bool(priority)] = pieces
        return named

    def life(pieces: list[Slice]) -> tuple[int, int]:
        return pieces[0].queued, max(piece.end for piece in pieces)

    for index, members in enumerate(_pack(streams.values(), life)):
        name = f"streams, row {index % _OWN_ROWS + 1}"
        named.setdefault(name, []).extend(piece for pieces in members for piece in pieces)
    return named


def _pack(items: Iterable[T], extent: Callable[[T], tuple[int, int]]) -> list[list[T]]:
    """Each item goes to the first track that is free when it starts."""
    tracks: list[list[T]] = []
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for item in sorted(items, key=extent):
        start, end = extent(item)
        while busy and busy[0][0] <= start:
            heappush(free, heappop(busy)[1])
        index = heappop(free) if free else len(tracks)
        if index == len(tracks):
            tracks.append([])
        tracks[index].append(item)
        heappush(busy, (end, index))
    return tracks
