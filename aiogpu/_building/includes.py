"""Finds and reads the files that a source includes. This runs in the user's process."""

import os
import posixpath
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from aiogpu._building.bundle import File
from aiogpu._building.records import to_bytes
from aiogpu._errors import BuildError
from aiogpu._languages.expansion import Definitions
from aiogpu._languages.limits import check_include_depth, check_source_size
from aiogpu._languages.text import decode, module_files, normalise, scan_includes

Pairs = tuple[tuple[str, str], ...]

# A regular expression keeps the GIL for all of a search, so long texts are searched in slices.
_SLICE = 16 * 1024


def read_file(path: str) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # opening a pipe might never return
            raise IsADirectoryError(0, "it is not a file")
        check_source_size(status.st_size, path)
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except (OSError, ValueError) as error:
        raise BuildError(f"can't read {path}: {getattr(error, 'strerror', error)}") from error


def text_of(name: str, content: str | bytes) -> str:
    if isinstance(content, bytes):
        try:
            return decode(content)
        except BuildError as error:
            raise BuildError(f"can't read {name}: {error}") from None
    check_source_size(len(content))
    if "\0" in content:  # so that the error counts lines from the top
        return normalise(content)
    return "".join(map(normalise, slices(content)))


def slices(text: str) -> Iterator[str]:
    """Pieces of whole lines. One that starts inside a comment can only show too many includes."""
    start = 0
    while start < len(text):
        # A very long line, such as a generated table, is kept apart from the directives above it.
        end = text.rfind("\n", start, start + _SLICE)
        if end <= start or len(text) <= start + _SLICE:
            end = text.find("\n", start + _SLICE)
        while end > 0 and text[end - 1 : end] == "\\":
            end = text.find("\n", end + 1)
        end = len(text) if end < 0 else end + 1
        yield text[start:end]
        start = end


@dataclass
class _Found:
    name: str
    text: str
    depth: int
    includes: dict[str, int | None] = field(default_factory=dict)
    computed: list[str] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)


class Walk:
    """Follows includes, those under a false `#if` too. What is missing, the compiler reports."""

    def __init__(self, language: str, folders: list[str], headers: Pairs, defines: Pairs) -> None:
        self.complete = True
        self.paths: dict[str, int | None] = {}  # each that was tried, and which file was there
        self._language = language
        self._folders = folders
        self._headers = {posixpath.normpath(name): text for name, text in headers}
        self._definitions = Definitions(defines)
        self._found: list[_Found] = []
        self._index: dict[str, int] = {}

    def run(self, name: str, text: str) -> tuple[File, ...]:
        """The file itself, then all that it includes."""
        self._add(name, _identity(name), text, 0)
        scanned = defined = 0
        while scanned < len(self._found):  # which grows meanwhile
            self._scan(self._found[scanned])
            scanned += 1
            if scanned == len(self._found) and any(f.computed or f.modules for f in self._found):
                for file in self._found[defined:]:
                    self._definitions.read(file.text)
                defined = scanned
                for file in self._found[:scanned]:
                    self._follow(file, self._named_by_macros(file))
        return tuple(
            File(
                file.name,
                to_bytes(file.text),
                tuple((each, at) for each, at in file.includes.items() if at is not None),
            )
            for file in self._found
        )

    def _add(self, name: str, identity: str, text: str, depth: int) -> int:
        check_include_depth(depth, name)
        self._index[identity] = len(self._found)
        self._found.append(_Found(name, text, depth))
        return self._index[identity]

    def _scan(self, file: _Found) -> None:
        for piece in slices(file.text):
            scan = scan_includes(piece, self._language)
            file.computed += scan.computed
            file.modules += scan.modules
            if self.complete and not scan.certain:
                self.complete = False
                for header in self._headers:
                    self._header(header, file.depth + 1)
            self._follow(file, scan.names)

    def _named_by_macros(self, file: _Found) -> Iterator[str]:
        for operand in file.computed:
            for text in self._definitions.expansions(operand):
                if text.startswith(('"', "<")):
                    yield text[1:].partition('"' if text[0] == '"' else ">")[0]
        for module in file.modules:
            for text in self._definitions.expansions(module):
                yield from module_files(text)

    def _follow(self, file: _Found, names: Iterable[str]) -> None:
        for name in names:
            if name not in file.includes:
                file.includes[name] = self._find(name, file.name, file.depth + 1)

    def _header(self, name: str, depth: int) -> int:
        if (identity := _identity(name)) in self._index:
            return self._index[identity]
        return self._add(name, identity, text_of(name, self._headers[name]), depth)

    def _find(self, wanted: str, includer: str, depth: int) -> int | None:
        wanted = wanted.replace("\\", "/")  # as written on Windows
        beside = os.path.dirname(includer)
        folders = [beside] if os.path.isabs(includer) else []
        # Slang takes a file beside a header on disk before any other.
        if self._language in ("hlsl", "slang") and depth > 1 and folders:
            index = self._on_disk(beside, wanted, depth)
            if index is not None:
                return index
        for name in map(posixpath.normpath, (posixpath.join(beside, wanted), wanted)):
            if name in self._headers:
                return self._header(name, depth)
        for folder in [""] if os.path.isabs(wanted) else folders + self._folders:
            if (index := self._on_disk(folder, wanted, depth)) is not None:
                return index
        return None

    def _on_disk(self, folder: str, wanted: str, depth: int) -> int | None:
        path = os.path.join(folder, wanted)
        if path not in self.paths:
            self.paths[path] = None
            if os.path.isfile(path):
                if (identity := _identity(path)) not in self._index:
                    # `..` after a link leads elsewhere than it seems to.
                    name = identity if ".." in wanted else os.path.normpath(path)
                    self._add(name, identity, text_of(name, read_file(path)), depth)
                self.paths[path] = self.paths[identity] = self._index[identity]
        return self.paths[path]


def _identity(name: str) -> str:
    """One name for a file however it is reached, so that cycles end and `#pragma once` works."""
    return os.path.realpath(name) if os.path.isabs(name) else name
