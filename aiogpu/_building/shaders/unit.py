"""One unit of shader source, as the compilers are given it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Pairs = Mapping[str, str] | Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Unit:
    name: str  # the file name that the user knows
    text: str
    defines: Pairs = ()
    include_dirs: Sequence[str] = ()
    headers: Pairs = ()  # name and text; these are found before any file on disk
    options: Sequence[str] = ()  # with no -D, -U or -I left
