"""Writes the Chrome trace format, which Perfetto reads. Its times are microseconds."""

import json
from array import array
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np

from aiogpu._loops.threads import paced
from aiogpu._tracing.layout import Row, Slice

_PROCESS = 1


def write(file: TextIO, rows: list[Row], device: str, about: dict[str, object]) -> None:
    # An event at a time: one large `dumps` would keep the GIL, even from a thread.
    file.write(f'{{"displayTimeUnit": "ns", "otherData": {json.dumps(about)}, "traceEvents": [')
    for index, event in enumerate(_events(rows, device)):
        file.write(("\n" if not index else ",\n") + json.dumps(event))
    file.write("\n]}\n")


def _events(rows: list[Row], device: str) -> Iterator[dict[str, Any]]:
    yield _metadata("process_name", 0, name=device)
    queued, started = array("q"), array("q")
    # Viewers take a thread with the process's own number for its main thread, and mark it so.
    thread = _PROCESS
    for row in rows:
        # Slices of one thread must nest, so those that merely overlap get a thread each.
        for index, track in enumerate(row.tracks):
            thread += 1
            name = f"{row.name} #{index + 1}" if index else row.name
            yield _metadata("thread_name", thread, name=name)
            yield _metadata("thread_sort_index", thread, sort_index=thread)
            for piece in track:
                yield _slice(piece, thread)
                if piece.event.kind != "build":
                    queued.append(piece.queued)
                    started.append(piece.start)
    ins, outs = np.sort(queued), np.sort(started)
    moments = np.sort(np.concatenate([ins, outs]))
    moments = moments[np.diff(moments, prepend=moments[:1] - 1) > 0]
    backlog = np.searchsorted(ins, moments, "right") - np.searchsorted(outs, moments, "right")
    for moment, waiting in paced(zip(map(int, moments), map(int, backlog), strict=True)):
        where = {"pid": _PROCESS, "tid": 0, "ts": moment / 1000}
        yield {"ph": "C", "name": "queued", **where, "args": {"commands": waiting}}


def _metadata(what: str, thread: int, **args: object) -> dict[str, Any]:
    return {"ph": "M", "name": what, "pid": _PROCESS, "tid": thread, "args": args}


def _slice(piece: Slice, thread: int) -> dict[str, Any]:
    event = piece.event
    args: dict[str, object] = {"status": event.status}
    if event.kind == "build":
        args["cached"] = event.cached
    else:
        args["stream"] = event.stream
        args["queued_us"] = (piece.start - piece.queued) / 1000
    shape: dict[str, object] = {"ph": "i", "s": "t"}
    if event.ran:
        # A nanosecond short, so that a reader's rounding can't make neighbours overlap.
        shape = {"ph": "X", "dur": max(piece.end - piece.start - 1, 0) / 1000}
        args["clock"] = "device" if event.on_device else "host"
    if event.batch:
        args["batch"] = event.batch
        args["before_submit_us"] = (piece.submitted - piece.queued) / 1000
    if event.size:
        args["bytes"] = event.size
    if event.kind == "graph":
        args["launches"] = event.launches
    where = {"pid": _PROCESS, "tid": thread, "ts": piece.start / 1000}
    return {"name": event.name, "cat": event.kind, **shape, **where, "args": args}
