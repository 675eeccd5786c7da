"""Reads a `Source` and the files that it includes. This runs in the user's process."""

import os
import posixpath
import re
import stat
from collections.abc import Iterator

from aiogpu._building.bundle import Bundle, File, wrong_language
from aiogpu._building.options import read_options
from aiogpu._building.records import to_bytes
from aiogpu._building.request import Source
from aiogpu._errors import ArgumentError, BuildError, UnsupportedError
from aiogpu._languages.limits import check_include_depth, check_source_size
from aiogpu._languages.text import SPIRV_MAGIC, decode, guess_language, normalise, scan_includes

_LANGUAGES = {"opencl": ("opencl",), "vulkan": ("glsl", "spirv", "slang")}
_PATH = re.compile(r"[^\n;{#]*\.(?:cl|clh|ocl|c|h|comp|glsl|slang|hlsl|spv)", re.I)
# A regular expression keeps the GIL for all of a search, so long texts are searched in slices.
_SLICE = 16 * 1024


def read_bundle(source: Source, backend: str) -> Bundle:
    options = read_options(source.options, source.defines, backend)
    name = source.path or "<source>"
    data = source.data if source.path is None else _read_main(source.path)
    if data is not None and _is_spirv(data, source):
        _check_language("spirv", backend)
        if options.defines:
            raise ArgumentError("SPIR-V is compiled already: pass constants= in place of defines=")
        return Bundle("spirv", (File(name, data),))
    if source.language == "spirv":
        raise ArgumentError("SPIR-V must be given as bytes or a pathlib.Path, not as text")

    text = _normalise(source.text or "") if data is None else _decode(name, data)
    if not text or text.isspace():
        raise BuildError(f"{source.path or 'the source'} is empty")
    if data is None and len(text) < 4096 and _is_path(text.strip()):
        raise BuildError(
            f"the source {text.strip()!r} looks like a path, but a str is taken as source text: "
            f"pass pathlib.Path({text.strip()!r})"
        )
    language = source.language or _guess(text, source.path, backend)
    _check_language(language, backend)
    beside = [os.path.dirname(source.path)] if source.path else []
    folders = [*beside, *source.include_dirs, *options.folders]
    walk = _Walk(language, folders, source.headers)
    walk.add(name, text)
    walk.run()
    return Bundle(
        language,
        tuple(walk.files),
        options.defines,
        options.rest,
        tuple(folders),
        walk.complete,
        source.language is None,
    )


def _is_spirv(data: bytes, source: Source) -> bool:
    if data.startswith(SPIRV_MAGIC) or source.language == "spirv":
        return True
    return source.language is None and (source.path or "").lower().endswith(".spv")


def _is_path(text: str) -> bool:
    return bool(_PATH.fullmatch(text)) or (";" not in text and os.path.isfile(text))


def _guess(text: str, path: str | None, backend: str) -> str:
    if backend == "opencl":
        # OpenCL C may well have a `vec3`, so the code is judged only if it fails to compile.
        return guess_language("", path) or "opencl"
    return next(filter(None, (guess_language(each, path) for each in _text_slices(text))), "glsl")


def _check_language(language: str, backend: str) -> None:
    if not any(language in known for known in _LANGUAGES.values()):
        raise ArgumentError(
            f'language is {language!r}; it must be "opencl", "glsl", "spirv" or "slang"'
        )
    if language not in _LANGUAGES[backend]:
        raise UnsupportedError(wrong_language(language, backend))


def _read_main(path: str) -> bytes:
    try:
        return _read(path)
    except (OSError, ValueError) as error:
        raise BuildError(f"can't read {path}: {getattr(error, 'strerror', error)}") from error


def _read(path: str) -> bytes:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # opening a pipe might never return
        raise IsADirectoryError(0, "it is not a file")
    check_source_size(status.st_size, path)
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _decode(name: str, data: bytes) -> str:
    try:
        return decode(data)
    except BuildError as error:
        raise BuildError(f"can't read {name}: {error}") from None


def _normalise(text: str) -> str:
    check_source_size(len(text))
    if "\0" in text:  # so that the error counts lines from the top
        return normalise(text)
    return "".join(map(normalise, _text_slices(text)))


def _text_slices(text: str) -> Iterator[str]:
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


class _Walk:
    """Follows includes, those under a false `#if` too. What is missing, the compiler reports."""

    def __init__(
        self, language: str, folders: list[str], headers: tuple[tuple[str, str], ...]
    ) -> None:
        self.files: list[File] = []
        self.complete = True
        self._language = language
        self._folders = folders
        self._headers = {posixpath.normpath(name): text for name, text in headers}
        self._found: list[tuple[str, str, int]] = []  # name, text and depth
        self._index: dict[str, int] = {}

    def add(self, name: str, text: str, depth: int = 0) -> int:
        check_include_depth(depth, name)
        self._found.append((name, text, depth))
        return self._index.setdefault(_identity(name), len(self._found) - 1)

    def run(self) -> None:
        for name, text, depth in self._found:  # which grows meanwhile
            scans = [scan_includes(each, self._language) for each in _text_slices(text)]
            if self.complete and not all(scan.certain for scan in scans):
                self.complete = False
                for header in self._headers:
                    self._header(header, depth + 1)
            wanted = dict.fromkeys(each for scan in scans for each in scan.names)
            found = ((each, self._find(each, name, depth + 1)) for each in wanted)
            includes = tuple((each, index) for each, index in found if index is not None)
            self.files.append(File(name, to_bytes(text), includes))

    def _header(self, name: str, depth: int) -> int:
        if _identity(name) in self._index:
            return self._index[_identity(name)]
        return self.add(name, _normalise(self._headers[name]), depth)

    def _find(self, wanted: str, includer: str, depth: int) -> int | None:
        wanted = wanted.replace("\\", "/")  # as written on Windows
        beside = os.path.dirname(includer)
        folders = [beside] if os.path.isabs(includer) else []
        # Slang opens the headers on disk itself, and takes a file beside them before any other.
        shadowed = (
            self._language == "slang"
            and depth > 1
            and any(os.path.isfile(os.path.join(folder, wanted)) for folder in folders)
        )
        for name in map(posixpath.normpath, (posixpath.join(beside, wanted), wanted)):
            if name in self._headers and not shadowed:
                return self._header(name, depth)
        for folder in [""] if os.path.isabs(wanted) else folders + self._folders:
            path = os.path.join(folder, wanted)
            if not os.path.isfile(path):
                continue
            if (identity := _identity(path)) in self._index:
                return self._index[identity]
            # `..` after a link leads elsewhere than it seems to.
            name = identity if ".." in wanted else os.path.normpath(path)
            return self.add(name, _decode(name, _read_main(path)), depth)
        return None


def _identity(name: str) -> str:
    """One name for a file however it is reached, so that cycles end and `#pragma once` works."""
    return os.path.realpath(name) if os.path.isabs(name) else name
