"""The disk cache: checksummed files that any number of processes share without a lock.

An entry is written under a temporary name and renamed, so a reader sees all of it or none. It is
not synced: what a power cut tears fails its checksum. Nothing here raises for the disk's sake.
"""

import contextlib
import hashlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import platformdirs

from aiogpu._building.message import MalformedError, Message, decode

T = TypeVar("T")
Log = Callable[..., None]  # (level, event, **fields)

DEFAULT_LIMIT = 1 << 30
_MAGIC = b"aiogpu cache 1\n"
_OURS = re.compile(r"[0-9a-f]{64}\.aiogpu(\.[0-9a-f]{16}\.tmp)?")
_ABANDONED_AFTER = 3600.0  # seconds, for the temporary file of a writer that died

# The length of this file is the cache's size in blocks. Every writer appends to it, which is
# atomic, so the folder is listed only when the limit is passed.
_TALLY = "tally.aiogpu"
_BLOCK = 4096


@dataclass(frozen=True)
class CacheInfo:
    directory: str
    entries: int
    size: int  # bytes
    limit: int


def cache_directory(directory: str | os.PathLike[str] | None = None) -> str:
    """The folder to use: the one given, else $AIOGPU_CACHE_DIR, else the platform's."""
    chosen = directory or os.environ.get("AIOGPU_CACHE_DIR")
    chosen = chosen or platformdirs.user_cache_dir("aiogpu", appauthor=False)
    return os.path.abspath(os.path.expanduser(chosen))


def parse_size(text: str) -> int | None:
    """Bytes from "1048576", "500M", "1.5 GiB" and the like."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", text.strip().lower())
    if match is None:
        return None
    return int(float(match[1]) * (1 << 10 * " kmgt".index(match[2] or " ")))


def _limit() -> int:
    size = parse_size(os.environ.get("AIOGPU_CACHE_SIZE", ""))
    return DEFAULT_LIMIT if size is None else size


def cache_info(directory: str | os.PathLike[str] | None = None) -> CacheInfo:
    folder = cache_directory(directory)
    sizes = [stat.st_size for path, stat in _files(folder) if not path.endswith(".tmp")]
    return CacheInfo(folder, len(sizes), sum(sizes), _limit())


def clear_cache(directory: str | os.PathLike[str] | None = None) -> CacheInfo:
    """Deletes our entries and nothing else. Returns what was deleted."""
    folder = cache_directory(directory)
    removed = [(path, stat) for path, stat in _files(folder) if _remove(path)]
    sizes = [stat.st_size for path, stat in removed if not path.endswith(".tmp")]
    _remove(os.path.join(folder, _TALLY))
    return CacheInfo(folder, len(sizes), sum(sizes), _limit())


def seal(key: str, body: bytes) -> bytes:
    return b"".join((_MAGIC, _checksum(key, body), body))


def unseal(key: str, data: bytes) -> Message:
    start = len(_MAGIC) + 32
    body = memoryview(data)[start:]
    if data[:start] != _MAGIC + _checksum(key, body):
        raise MalformedError("wrong checksum")
    return decode(body)


def _checksum(key: str, body: bytes | memoryview) -> bytes:
    # With the key in it, a whole entry under the wrong name is damage too.
    digest = hashlib.sha256(key.encode())
    digest.update(body)
    return digest.digest()


class Cache:
    def __init__(self, directory: str | None) -> None:
        self.directory = cache_directory(directory)
        self.limit = _limit()
        setting = os.environ.get("AIOGPU_CACHE_SIZE", "")
        self._bad_setting = setting if parse_size(setting) is None else ""
        self._complained = False
        self._trimming = threading.Lock()

    def get(self, key: str, unpack: Callable[[Message], T], log: Log) -> T | None:
        if self.limit == 0:
            return None
        path = self._path(key)
        try:
            with open(path, "rb", buffering=0) as file:
                data = file.readall()
        except OSError:
            return None
        try:
            value = unpack(unseal(key, data))
        except MalformedError as error:
            log("warning", "damaged cache entry dropped", path=path, reason=str(error))
            _remove(path)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # trimming goes by last use
        return value

    def put(self, key: str, message: Message, log: Log) -> None:
        if setting := self._bad_setting:
            self._bad_setting = ""
            log("warning", "AIOGPU_CACHE_SIZE ignored: write it like 500M or 2G", value=setting)
        data = seal(key, message.encode())
        if len(data) > self.limit:
            return
        path = self._path(key)
        temporary = f"{path}.{os.urandom(8).hex()}.tmp"
        try:
            os.makedirs(self.directory, mode=0o700, exist_ok=True)
            with open(temporary, "xb") as file:
                file.write(data)
            os.replace(temporary, path)
            self._count(len(data))
        except OSError as error:
            _remove(temporary)
            fields: dict[str, Any] = {"directory": self.directory, "reason": str(error)}
            log("debug" if self._complained else "warning", "cache not written", **fields)
            self._complained = True

    def drop(self, key: str) -> None:
        _remove(self._path(key))

    def _path(self, key: str) -> str:
        return os.path.join(self.directory, f"{key}.aiogpu")

    def _count(self, size: int) -> None:
        with open(os.path.join(self.directory, _TALLY), "ab", buffering=0) as tally:
            tally.write(bytes(_blocks(size)))
            blocks = tally.tell()
            # A new tally knows nothing of the entries that are there already.
            due = blocks * _BLOCK > self.limit or blocks == _blocks(size)
            if due and self._trimming.acquire(blocking=False):
                try:
                    kept = self._trim()
                    meanwhile = max(0, os.fstat(tally.fileno()).st_size - blocks)
                    tally.truncate(kept + meanwhile)
                finally:
                    self._trimming.release()

    def _trim(self) -> int:
        """Deletes the entries unused for longest, and returns the blocks that are left."""
        entries = []
        for path, stat in _files(self.directory):
            if not path.endswith(".tmp"):
                entries.append((stat.st_mtime_ns, _blocks(stat.st_size), path))
            elif time.time() - stat.st_mtime > _ABANDONED_AFTER:
                _remove(path)
        total = sum(blocks for _, blocks, _ in entries)
        if total * _BLOCK > self.limit:
            # Well under the limit, so that the next write need not list the folder again.
            for _, blocks, path in sorted(entries)[:-1]:
                if total * _BLOCK <= 0.8 * self.limit:
                    break
                _remove(path)
                total -= blocks
        return total


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _files(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for name in filter(_OURS.fullmatch, names):
        path = os.path.join(folder, name)
        try:
            stat = os.lstat(path)
        except OSError:
            continue  # another process has just trimmed it
        yield path, stat


def _remove(path: str) -> bool:
    try:
        os.unlink(path)
    except OSError:
        return False
    return True
