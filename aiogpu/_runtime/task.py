"""The awaitable that stands for queued work."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from aiogpu._errors import Error, WithdrawnError
from aiogpu._scheduling.work import DONE, STATUS, WITHDRAWN, Command, Failure

if TYPE_CHECKING:
    from aiogpu._runtime.engine import Engine


class Task:
    """Queued work. It runs whether or not it is awaited, and can be awaited any number of times.

    Cancelling an `await` only stops the waiting; `withdraw` takes the work back.
    """

    __slots__ = ("__weakref__", "_command", "_engine")

    def __init__(self, engine: Engine, command: Command) -> None:
        self._engine = engine
        self._command = command

    @property
    def status(self) -> str:
        """One of "pending", "running", "done", "failed" and "withdrawn"."""
        return STATUS[self._command.state]

    def done(self) -> bool:
        """Whether the work has ended, in any way. Never waits."""
        return self._command.state >= DONE

    def withdraw(self) -> bool:
        """Takes back work that is not yet submitted and that nothing depends on, if it can."""
        self._engine.check_loop()
        return self._engine.withdraw(self._command)

    def __await__(self) -> Generator[Any, None, None]:
        engine = self._engine
        engine.before_wait()
        command = self._command
        if command.state >= DONE or not engine.hurry(command):
            yield from engine.wait_for_task(command).__await__()
        self._raise()

    def __repr__(self) -> str:
        return f"<aiogpu.Task {self.status}>"

    def _raise(self) -> None:
        if self._command.state != DONE:
            raise error_of(self._engine, self._command)

    def _failure(self) -> Failure | None:
        """Of an ended task: what fails the work that waits for it."""
        if self._command.state == WITHDRAWN:
            return Failure(error_of(self._engine, self._command))
        return self._command.failure


class StreamFence(Task):
    """Ends with the first unseen failure among the work ahead of it."""

    __slots__ = ("_found",)

    def __init__(self, engine: Engine, command: Command) -> None:
        super().__init__(engine, command)
        self._found: list[tuple[int, Failure]] | None = None

    @property
    def status(self) -> str:
        return "failed" if self.done() and self._failure() else super().status

    def _raise(self) -> None:
        super()._raise()
        for first, failure in self._first():
            failure.mark_seen(self._command.lane, self._engine.scheduler.seq)
            raise failure.error_of(self._command.lane, first)

    def _failure(self) -> Failure | None:
        return super()._failure() or next((failure for _, failure in self._first()), None)

    def _first(self) -> list[tuple[int, Failure]]:
        if self._found is None:
            fence = self._command
            self._found = [pair for pair in fence.lane.unseen()[:1] if pair[0] < fence.seq]
        return self._found


class RecordedTask(Task):
    """What a call returns while a graph is being recorded."""

    __slots__ = ()

    def __await__(self) -> Generator[Any, None, None]:
        raise Error("this work was recorded in a graph, not run; await `graph.replay()` instead")


def error_of(engine: Engine, command: Command) -> Error:
    """The error of a command that failed or was withdrawn, which now counts as seen."""
    failure = command.failure
    if failure is None:
        why = ", as the device closed" if engine.stopped else ""
        return WithdrawnError(f"this work was withdrawn before it ran{why}; queue it again")
    failure.mark_seen(command.lane, engine.scheduler.seq)
    return failure.error_of(command.lane, command.seq)
