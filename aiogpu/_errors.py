"""Every error that aiogpu raises."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from aiogpu import _html

_DIAGNOSTICS_SHOWN = 20
_LINE_WIDTH = 160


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

    def _repr_html_(self) -> str:
        colour = {"error": _html.RED, "warning": _html.AMBER}.get(self.severity, _html.GREY)
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part)
        heading = (
            f'<div style="margin:4px 0">{_html.badge(self.severity, colour)} '
            f"{_html.escape(self.message)} {_html.note(place)}</div>"
        )
        line = self.source_line
        if not line:
            return heading
        at = min((self.column or 1) - 1, len(line))
        start = max(at - _LINE_WIDTH // 2, 0) if len(line) > _LINE_WIDTH else 0
        before, rest = line[start:at], line[at : start + _LINE_WIDTH]
        marked = ""
        if self.column:
            word = re.match(r"\w+|.?", rest)
            width = word.end() if word else 0
            marked = (
                f'<span style="background:{colour}40;border-bottom:2px solid {colour}">'
                f"{_html.escape(rest[:width] or ' ')}</span>"
            )
            rest = rest[width:]
        number = _html.note(f"{self.line} │ ")
        return heading + _html.block(number + _html.escape(before) + marked + _html.escape(rest))


class BuildError(Error):
    """A program did not compile or link. `log` is the compiler's own output."""

    def __init__(self, message: str, log: str = "", diagnostics: Iterable[Diagnostic] = ()) -> None:
        super().__init__(message)
        self.log = log
        self.diagnostics = tuple(diagnostics)

    def _repr_html_(self) -> str:
        headline = str(self).partition("\n")[0]
        return _html.card("BuildError", headline, [], self._details_html(), colour=_html.RED)

    def _details_html(self) -> str:
        errors = [each for each in self.diagnostics if each.severity == "error"]
        if not errors:
            rest = str(self).partition("\n")[2] or self.log
            return _html.block(_html.escape(rest, 20_000)) if rest else ""
        few = len(self.diagnostics) <= _DIAGNOSTICS_SHOWN
        shown = self.diagnostics if few else errors[:_DIAGNOSTICS_SHOWN]
        parts = [each._repr_html_() for each in shown]
        if not few:
            parts.append(_html.note(f"{len(self.diagnostics) - len(shown)} more in `diagnostics`"))
        if self.log:
            parts.append(_html.folded("compiler log", _html.block(_html.escape(self.log, 20_000))))
        return "".join(parts)


class BuildTimeoutError(BuildError, TimeoutError):
    """The compiler was stopped at the build's `timeout`."""


class ArgumentError(Error, TypeError, ValueError):
    """An argument has the wrong type, value, shape or size."""


class BadIndexError(ArgumentError, IndexError):
    """An index lies outside a buffer. Users know it by its bases."""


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


class FailedBuildError(DependencyError, BuildError):
    """Work needed a build that failed. Callers may catch either kind."""


class NoSuchKernelError(ArgumentError, AttributeError, KeyError):
    """So that `hasattr` and `except KeyError` work as they do elsewhere."""

    __str__ = Exception.__str__


def _show_as_parent(kind: type[Error]) -> None:
    """Makes a traceback name an error that users can catch, in place of this private one."""
    name, parent = kind.__name__, kind.__bases__[0].__name__
    kind.__module__, kind.__name__, kind.__qualname__ = "aiogpu", parent, parent

    def reduce(error: Error) -> tuple[object, ...]:
        return _make, (name, error.args), vars(error)  # by its new name, pickle finds the parent

    kind.__reduce__ = reduce  # type: ignore[assignment]


def _make(name: str, args: tuple[object, ...]) -> object:
    return globals()[name](*args)


_show_as_parent(FailedBuildError)
_show_as_parent(NoSuchKernelError)
