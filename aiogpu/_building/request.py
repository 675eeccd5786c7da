"""What the runtime asks of the builder, and what it hears back. Plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from aiogpu._errors import Error


@dataclass(frozen=True)
class Source:
    """One unit of source. It is given as one of `text`, `data` and `path`."""

    text: str | None = None
    data: bytes | None = None  # SPIR-V, or the bytes of a source file
    path: str | None = None  # absolute
    language: str | None = None  # one of `LANGUAGES`, or None to guess
    defines: tuple[tuple[str, str], ...] = ()
    include_dirs: tuple[str, ...] = ()  # absolute
    headers: tuple[tuple[str, str], ...] = ()  # name and text
    options: tuple[str, ...] = ()
    instances: tuple[str, ...] = ()  # of CUDA kernel templates, as the user spells them


@dataclass(frozen=True)
class Settings:
    """How to make a program out of its units."""

    constants: tuple[tuple[str | int, bool | int | float], ...] = ()
    link_options: tuple[str, ...] = ()
    split: bool | None = None
    timeout: float = 120.0


@dataclass(frozen=True)
class Outcome:
    """How a build ended. After an `error`, kernels that were delivered still work."""

    error: Error | None = None
    log: str = ""
    cached: bool = False  # nothing had to be compiled
    # Kernels that failed for a reason of their own. Other undelivered ones fail with `error`.
    failed: Mapping[str, Error] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()  # for the runtime to log, such as a repaired entry point


class Listener(Protocol):
    """Hears of one build, on any thread. Its methods return at once and never raise."""

    def started(self) -> None:
        """A compiler has begun."""

    def loaded(self, kernels: Mapping[str, Any]) -> None:
        """These kernels, as the builder's `load` returned them, are ready. Once for each part."""

    def finished(self, outcome: Outcome) -> None:
        """The last call."""
