"""The one format of worker traffic and cache entries: a JSON header, then raw byte strings."""

import json
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_COUNTS = struct.Struct("<QI")  # bytes that follow, and how many pieces they hold
_MAX_BYTES = 1 << 32

# A worker's first output. Whatever comes before it is the noise of Python's start-up.
GREETING = b"\0aiogpu worker\0"


class MalformedError(ValueError):
    """Bytes or fields that we did not write."""


@dataclass(frozen=True)
class Message:
    fields: dict[str, Any]
    blobs: tuple[bytes, ...] = ()

    def encode(self) -> bytes:
        pieces = (json.dumps(self.fields, separators=(",", ":")).encode(), *self.blobs)
        sizes = struct.pack(f"<{len(pieces)}Q", *map(len, pieces))
        total = len(sizes) + sum(map(len, pieces))
        return b"".join((_COUNTS.pack(total, len(pieces)), sizes, *pieces))


def decode(data: bytes | memoryview) -> Message:
    if len(data) < _COUNTS.size:
        raise MalformedError("cut short")
    total, count = _COUNTS.unpack_from(data)
    if total != len(data) - _COUNTS.size:
        raise MalformedError("wrong length")
    return _decode_pieces(memoryview(data)[_COUNTS.size :], count)


def _decode_pieces(body: memoryview, count: int) -> Message:
    position = 8 * count
    if not 0 < position <= len(body):
        raise MalformedError("wrong count of pieces")
    sizes = struct.unpack_from(f"<{count}Q", body)
    if position + sum(sizes) != len(body):
        raise MalformedError("wrong length of pieces")
    pieces = []
    for size in sizes:
        pieces.append(bytes(body[position : position + size]))
        position += size
    try:
        fields = json.loads(pieces[0])
    except (ValueError, RecursionError) as error:
        raise MalformedError("the header is not JSON") from error
    if not isinstance(fields, dict):
        raise MalformedError("the header is not an object")
    return Message(fields, tuple(pieces[1:]))


def send(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


def receive(read: Callable[[int], bytes]) -> Message:
    """The next message. `read` gives fewer bytes than asked only at the end: an EOFError."""
    counts = read(_COUNTS.size)
    if len(counts) < _COUNTS.size:
        raise EOFError
    total, count = _COUNTS.unpack(counts)
    if total > _MAX_BYTES:
        raise MalformedError("wrong length")
    body = read(total)
    if len(body) < total:
        raise EOFError
    return _decode_pieces(memoryview(body), count)


def reader(fd: int) -> Callable[[int], bytes]:
    """A `read` for `receive`. A file object's lock could be left held in a forked child."""
    spare = b""

    def read(size: int) -> bytes:
        nonlocal spare
        chunks, have = [spare], len(spare)
        while have < size and (chunk := os.read(fd, 1 << 20)):
            chunks.append(chunk)
            have += len(chunk)
        data = b"".join(chunks)
        spare = data[size:]
        return data[:size]

    return read
