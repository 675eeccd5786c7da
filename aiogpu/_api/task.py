"""The awaitable that stands for queued work."""

from collections.abc import Generator
from typing import Any

from aiogpu._core import Command, Handle, lock
from aiogpu._engine.calls import Call
from aiogpu._engine.engine import Engine
from aiogpu._engine.failures import Failure, unseen_in
from aiogpu._engine.recorder import Recorder
from aiogpu._errors import Error, WithdrawnError
from aiogpu._loops.stage import current_stage, in_turn


class Task(Handle):
    """Queued work. It runs whether or not it is awaited, and can be awaited any number of times.

    Cancelling an `await` only stops the waiting; `withdraw` takes the work back.
    """

    __slots__ = ("__weakref__",)
    _engine: Engine

    @property
    def status(self) -> str:
        """One of "pending", "running", "done", "failed" and "withdrawn"."""
        return self._command.status

    def done(self) -> bool:
        """Whether the work has ended, in any way. Never waits."""
        return self._command.has_ended()

    def withdraw(self) -> bool:
        """Takes back work that is not yet submitted and that nothing depends on, if it can."""
        self._engine.check_process()
        with lock:
            return self._engine.withdraw(self._command)

    def __await__(self) -> Generator[Any, None, Any]:
        engine, command = self._engine, self._command
        if not engine.core.submit_awaited(command):
            # A pipeline's stage that awaits its launch may read the state next, so it keeps its
            # turn. Not while there are gates, as a later item may be the one to open them.
            item, wait = current_stage(), engine.wait(command)
            keeps = item is not None and not engine.gated and item.holds_up_for_tasks()
            yield from (in_turn(wait) if keeps else wait).__await__()
        self._raise()

    def __repr__(self) -> str:
        return f"<aiogpu.Task {self.status}>"

    def _raise(self) -> None:
        if not self._command.succeeded:
            raise self._engine.error_of(self._command)

    def _failure(self) -> Failure | None:
        """Of an ended task: what fails the work that waits for it."""
        if self._command.status == "withdrawn":
            return Failure(self._engine.withdrawal())
        failure: Failure | None = self._command.failure
        return failure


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
            with lock:
                failure.mark_seen(self._command.stream, self._engine.core.seq)
                raise failure.error_of(self._command.stream, first)

    def _failure(self) -> Failure | None:
        return super()._failure() or next((failure for _, failure in self._first()), None)

    def _first(self) -> list[tuple[int, Failure]]:
        with lock:
            if self._found is None:
                fence = self._command
                found, cut = unseen_in(fence.stream)[:1], fence.stream.cut_short
                if cut and not found:
                    error = WithdrawnError(
                        "the device was closed before this stream's work had run"
                    )
                    found = [(fence.seq, Failure(error, fence))] if cut < fence.seq else []
                self._found = [pair for pair in found if pair[0] <= fence.seq]
            return self._found


class CheckedTask(Task):
    """Work with debug kernels. It ends with the check of their indices, which follows it."""

    __slots__ = ("_work",)

    def __init__(self, engine: Engine, work: Command, check: Command) -> None:
        super().__init__(engine, check)
        self._work = Task(engine, work)

    @property
    def status(self) -> str:
        own, work = super().status, self._work.status
        if own == "pending":
            return own if work == "pending" else "running"
        return work if own == "done" else own

    def withdraw(self) -> bool:
        with lock:
            work = self._work._command
            is_free = work.pending and work.dependants == 1
            return is_free and super().withdraw() and self._work.withdraw()

    def _raise(self) -> None:
        if self._work.done():
            self._work._raise()
        super()._raise()

    def _failure(self) -> Failure | None:
        return self._work._failure() or super()._failure()


class RecordedTask(Task):
    """What a call returns while a graph is being recorded."""

    __slots__ = ()

    def __await__(self) -> Generator[Any, None, None]:
        raise Error("this work was recorded in a graph, not run; await `graph.replay()` instead")


def record(engine: Engine, recorder: Recorder, call: Call) -> Task:
    assert recorder.script is not None
    recorder.script.add(call, engine)
    return RecordedTask(engine, Command())
