"""Long runs of launches, as iterative work makes them.

After a few launches in a row on one stream, further ones are only noted down. Anything else that
happens on the device first turns the notes into ordinary commands, so nothing can tell. But if the
same run has come before and the device can take it at once, it goes as one command, from a
recording that is kept, as a graph would. Its launches would have shared a batch anyway, so they end
together as before, and being submitted they can't be withdrawn in any case.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, TypeVar

from aiogpu._errors import DeviceLostError, Error
from aiogpu._runtime.task import Task
from aiogpu._scheduling.ledger import Lane
from aiogpu._scheduling.plan import arrange, combine
from aiogpu._scheduling.work import STATUS, Command, Op

if TYPE_CHECKING:
    from aiogpu._runtime.engine import Engine

T = TypeVar("T")
_SHORTEST = 16
_KEPT = 16


class Run:
    __slots__ = ("commands", "data", "engine", "lane", "ops")

    def __init__(self, engine: Engine, lane: Lane) -> None:
        self.engine = engine
        self.lane = lane
        self.ops: list[Op] = []
        self.data: list[bytes] = []
        self.commands: list[Command] = []  # one for each launch, once they have their place

    def queue_each(self) -> None:
        add, lane = self.engine.scheduler.add, self.lane
        for op, data in zip(self.ops, self.data, strict=True):
            self.commands.append(command := Command(op, data, lane))
            add(command)
        self.ops, self.data = [], []

    def queue_as(self, whole: Op) -> None:
        command = Command(whole, b"", self.lane)
        self.engine.scheduler.add(command)
        self.commands = [command] * len(self.ops)
        self.ops, self.data = [], []


class RunTask(Task):
    """The task of a launch in a run."""

    __slots__ = ("_index", "_run")
    _run: Run
    _index: int

    @property
    def _engine(self) -> Engine:  # type: ignore[override]
        return self._run.engine

    @property
    def _command(self) -> Command:  # type: ignore[override]
        return self._run.commands[self._index]

    @property
    def status(self) -> str:
        return super().status if self._run.commands else STATUS[0]

    def done(self) -> bool:
        return bool(self._run.commands) and super().done()


class Repeats:
    """Recordings of the runs that have come more than once."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._seen: set[int] = set()
        self._kept: dict[object, Op] = {}  # least recently used first

    def find(self, run: Run) -> Op | None:
        """The run as one operation, if it is a repeat and can be submitted right now."""
        if len(run.ops) < _SHORTEST or not self._engine.scheduler.is_clear(run.lane):
            return None
        key = (tuple(run.ops), tuple(run.data))
        whole = self._kept.pop(key, None)
        if whole is None:
            if hash(key) not in self._seen:
                if len(self._seen) >= 4 * _KEPT:
                    self._seen.clear()
                self._seen.add(hash(key))
                return None
            if (whole := self._record(run)) is None:
                return None
            if len(self._kept) >= _KEPT:
                del self._kept[next(iter(self._kept))]
        self._kept[key] = whole
        window = self._engine.scheduler.window
        weight, seconds = window.room(run.lane.priority)
        fits = whole.weight <= weight and seconds > 0 and whole.cost.seconds < window.budget
        return whole if fits and all(span.memory.whole for span in whole.reads) else None

    def clear(self) -> None:
        """Recordings keep kernels loaded."""
        self._kept.clear()

    def _record(self, run: Run) -> Op | None:
        backend = self._engine.backend
        # A fill or a copy is a new operation each time: only its address can have come before.
        if not all(op.cost.known and op.launches for op in run.ops):
            return None
        try:
            commands = _finish(arrange(zip(run.ops, run.data, strict=True)))
            ((step, weight, _),) = _finish(backend.record(commands, backend.prefers_native_graphs))
        except DeviceLostError:
            raise
        except Error:
            return None  # the launches can still go one by one
        whole = combine(run.ops[0].name, run.ops)
        whole.step, whole.weight, whole.barriers = step, weight, commands[-1].level
        whole.cost.seconds = sum(op.cost.seconds for op in run.ops)
        return whole


def _finish(work: Generator[None, None, T]) -> T:
    while True:
        try:
            next(work)
        except StopIteration as end:
            result: T = end.value
            return result
