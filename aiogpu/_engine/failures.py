"""Failures: one first error, the work that it reaches, and who has seen it."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from aiogpu._core import Command, StreamState
from aiogpu._errors import BuildError, DependencyError, DeviceLostError, Error, FailedBuildError


class Failure:
    """A first error, shared by all the work that fails because of it."""

    __slots__ = ("_raised", "context", "error", "is_loss", "logged", "origin", "seen", "seen_until")

    def __init__(self, error: Error, command: Command | None = None) -> None:
        self.error = _bare(error)
        self.is_loss = isinstance(error, DeviceLostError)  # of the device whose work it fails
        self._raised: Callable[[], Exception | None] = lambda: None
        self.origin = (weakref.ref(command.stream), command.seq) if command else None
        self.context = command.context if command else None
        # The last command whose failure somebody has been told of: by stream, and in any stream.
        self.seen: weakref.WeakKeyDictionary[StreamState, int] = weakref.WeakKeyDictionary()
        self.seen_until = 0
        self.logged = False

    def elsewhere(self) -> Failure:
        """The same for another device, which is not lost with this one and has its own numbers."""
        twin = Failure(self.error)
        twin.is_loss, twin._raised = False, self.first
        twin.origin, twin.context, twin.seen = self.origin, self.context, self.seen
        return twin

    def first(self) -> Exception:
        """The error to raise: the same object for as long as anybody holds it.

        It isn't kept here, since its traceback would keep its catcher's buffers alive.
        """
        error = self._raised() or _bare(self.error)
        self._raised = weakref.ref(error)
        return error

    def began_at(self, stream: StreamState, seq: int) -> bool:
        return self.origin is not None and self.origin[0]() is stream and self.origin[1] == seq

    def error_of(self, stream: StreamState, seq: int) -> Exception:
        """What the command at this place raises."""
        first = self.first()
        if self.began_at(stream, seq) or self.is_loss:
            return first.with_traceback(None)
        error: Error
        if isinstance(first, BuildError):
            message = f"a build that this work needs has failed: {first}"
            error = FailedBuildError(message, first.log, first.diagnostics)
        else:
            error = DependencyError(
                f"work that this needs has failed ({type(first).__name__}: {first}). Buffers that "
                "it was to write work again once a write, fill or copy_from covers them"
            )
        error.__cause__ = first
        return error

    def mark_seen(self, stream: StreamState, seq: int) -> None:
        """Whoever sees one failure has seen its first cause, and its echoes in that stream."""
        self.seen[stream] = seq
        if stream.failures:
            stream.failures.pop(self, None)
        if self.origin is not None and (first := self.origin[0]()) is not None:
            self.seen.setdefault(first, self.origin[1])

    def is_seen(self, stream: StreamState, seq: int) -> bool:
        return seq <= max(self.seen.get(stream, 0), self.seen_until)


def unseen_in(stream: StreamState) -> list[tuple[int, Failure]]:
    """Its unseen failures, earliest first, each with the first command that it reached."""
    failures = stream.failures or {}
    for failure, (_, last) in list(failures.items()):
        if failure.is_seen(stream, last):
            del failures[failure]
    found = [(first, failure) for failure, (first, _) in failures.items()]
    return sorted(found, key=lambda pair: pair[0])


def _bare(error: Error) -> Error:
    twin = type(error)(*error.args)
    twin.__dict__.update(error.__dict__)
    twin.__cause__ = error.__cause__
    return twin
