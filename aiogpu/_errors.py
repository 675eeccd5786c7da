"""Every error that aiogpu raises."""

from collections.abc import Iterable
from dataclasses import dataclass


class Error(Exception):
    """The base of all aiogpu errors."""


class DeviceNotFoundError(Error, LookupError):
    """No device matches. The message lists what was found and what to install."""


@dataclass(frozen=True)
class Diagnostic:
    """One compiler message, placed in the user's own file. Lines and columns count from 1."""

    file: str | None
    line: int | None
    column: int | None
    message: str
    severity: str = "error"
    source_line: str | None = None


class BuildError(Error):
    """A program did not compile or link. `log` is the compiler's own output."""

    def __init__(self, message: str, log: str = "", diagnostics: Iterable[Diagnostic] = ()) -> None:
        super().__init__(message)
        self.log = log
        self.diagnostics = tuple(diagnostics)


class BuildTimeoutError(BuildError, TimeoutError):
    """The compiler was stopped at the build's `timeout`."""


class ArgumentError(Error, TypeError, ValueError):
    """An argument has the wrong type, value, shape or size."""


class OutOfMemoryError(Error, MemoryError):
    """The device, or the `memory_limit`, has no room for an allocation."""


class OverloadedError(Error):
    """Too much work is queued already. Nothing was added."""


class DependencyError(Error):
    """Work that this work needs has failed. `__cause__` is the first error."""


class WithdrawnError(Error):
    """The work was taken back before it was submitted."""


class DeviceLostError(Error):
    """The device stopped working. Close it and open it anew."""


class UnsupportedError(Error, NotImplementedError):
    """The device, or aiogpu, lacks something that was asked for."""


class ClosedError(Error):
    """The object was closed or released."""
