"""One unit of shader source, as the compilers are given it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from aiogpu._building.bundle import Bundle
from aiogpu._errors import BuildError
from aiogpu._languages.text import decode

Pairs = Mapping[str, str] | Sequence[tuple[str, str]]


@dataclass(frozen=True)
class ShaderUnit:
    name: str  # the file name that the user knows
    text: str
    defines: Pairs = ()
    include_dirs: Sequence[str] = ()
    headers: Pairs = ()  # name and text; these are found before any file on disk
    options: Sequence[str] = ()  # with no -D, -U or -I left
    # The disk as it was at the call: for each path, which header was there, if any.
    paths: Mapping[str, str | None] = field(default_factory=dict)
    read_late: list[str] = field(default_factory=list)  # files that no cache key covers
    hlsl: bool = False  # Slang is to read it as that

    @property
    def sources(self) -> dict[str, str]:
        """For quoting in errors."""
        return {**dict(self.headers), self.name: self.text}

    @cached_property
    def _texts(self) -> dict[str, str]:
        return {os.path.normpath(name): text for name, text in dict(self.headers).items()}

    @cached_property
    def _paths(self) -> dict[str, str | None]:
        return {os.path.normpath(path): name for path, name in self.paths.items()} | {**self.paths}

    def header(self, name: str) -> tuple[str, str] | None:
        """The name and text of one of `headers`."""
        name = os.path.normpath(name)
        return (name, self._texts[name]) if name in self._texts else None

    def file(self, path: str) -> tuple[str, str] | None:
        """The name and text of what was at a path. Only an unforeseen one is read now."""
        for known in (path, os.path.abspath(path), real := os.path.realpath(path)):
            if known in self._paths:
                name = self._paths[known]
                return None if name is None else self.header(name)
        if (found := self.header(os.path.abspath(path))) or not os.path.isfile(real):
            return found
        self.read_late.append(real)
        try:
            return real, decode(Path(real).read_bytes())
        except OSError as error:
            raise BuildError(f"{real} can't be read: {error.strerror}") from error


def unit_of(bundle: Bundle) -> ShaderUnit:
    # Files on disk go as headers too, so that what is compiled is what the key covers.
    headers = [(file.name, file.text) for file in bundle.files[1:]]
    main = bundle.main
    if any(index == 0 for _, index in bundle.paths):  # something includes the source itself
        headers.append((main.name, main.text))
    paths = {path: None if at is None else bundle.files[at].name for path, at in bundle.paths}
    return ShaderUnit(
        main.name, main.text, bundle.defines, bundle.search, headers, bundle.options, paths
    )
