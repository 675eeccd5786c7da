"""Operations, and the commands that queue them. Plain data."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from contextvars import Context
from typing import TYPE_CHECKING, Any

from aiogpu._errors import BuildError, DependencyError, DeviceLostError, Error, FailedBuildError
from aiogpu._scheduling.ranges import Span

if TYPE_CHECKING:
    from aiogpu._scheduling.ledger import Lane

PENDING, RUNNING, DONE, FAILED, WITHDRAWN = range(5)
STATUS = ("pending", "running", "done", "failed", "withdrawn")


class Cost:
    """How long some kind of operation keeps the device busy, as last measured."""

    __slots__ = ("known", "seconds")

    def __init__(self, seconds: float, known: bool = False) -> None:
        self.seconds = seconds
        self.known = known


class Op:
    """Something that the device can do. Many commands share one, so a repeat costs little."""

    __slots__ = (
        "barriers",
        "cost",
        "covers",
        "inputs",
        "kind",
        "launches",
        "memories",
        "name",
        "parts",
        "reads",
        "settled",
        "spoils",
        "step",
        "users",
        "weight",
        "writes",
    )

    def __init__(
        self,
        name: str,
        step: Any,
        reads: Collection[Span],
        writes: Collection[Span],
        cost: Cost,
        launches: int = 0,
        overwrites: bool = False,
        kind: str = "launch",
    ) -> None:
        self.name = name
        self.kind = kind  # or graph, fill, copy, upload or download: a kernel may have any name
        self.step = step  # the backend's own form of it
        self.reads = [span for span in reads if span.start < span.end]
        self.writes = [span for span in writes if span.start < span.end]
        self.memories = [span.memory for span in (*reads, *writes)]
        # What it needs to be sound, and what it replaces without looking.
        self.inputs = self.reads if overwrites else self.reads + self.writes
        self.covers = self.writes if overwrites else []
        self.spoils = self.writes  # if it fails
        self.cost = cost
        self.launches = launches
        self.barriers = 0  # inside it
        self.weight = 1  # its share of the driver's queue
        self.parts: Sequence[Op] = ()  # if too long for one batch: what to submit in turn
        self.settled = False  # its ranges are all filled and stay so
        self.users = 0  # unfinished commands

    def take_on(self, other: Op) -> None:
        """From now on, does what `other` does."""
        self.step, self.cost = other.step, other.cost
        self.launches, self.weight, self.barriers = other.launches, other.weight, other.barriers


class Failure:
    """A first error, shared by all the work that fails because of it."""

    __slots__ = ("_raised", "context", "error", "is_loss", "logged", "origin", "seen", "seen_until")

    def __init__(self, error: Error, command: Command | None = None) -> None:
        self.error = _bare(error)
        self.is_loss = isinstance(error, DeviceLostError)  # of the device whose work it fails
        self._raised: Callable[[], Error | None] = lambda: None
        self.origin = (command.lane.key, command.seq) if command else None
        self.context = command.extra.context if command and command.extra else None
        # The last command whose failure somebody has been told of: by lane, and in any lane.
        self.seen: dict[object, int] = {}
        self.seen_until = 0
        self.logged = False

    def elsewhere(self) -> Failure:
        """The same for another device, which is not lost with this one and has its own numbers."""
        twin = Failure(self.error)
        twin.is_loss, twin._raised = False, self.first
        twin.origin, twin.context, twin.seen = self.origin, self.context, self.seen
        return twin

    def first(self) -> Error:
        """The error to raise: the same object for as long as anybody holds it.

        It isn't kept here, since its traceback would keep its catcher's buffers alive.
        """
        error = self._raised() or _bare(self.error)
        self._raised = weakref.ref(error)
        return error

    def error_of(self, lane: Lane, seq: int) -> Error:
        """What the command at this place raises."""
        first = self.first()
        if self.origin == (lane.key, seq) or self.is_loss:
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

    def mark_seen(self, lane: Lane, seq: int) -> None:
        """Whoever sees one failure has seen its first cause, and its echoes in that lane."""
        self.seen[lane.key] = seq
        lane.failures.pop(self, None)
        if self.origin is not None:
            self.seen.setdefault(*self.origin)

    def is_seen(self, lane: Lane, seq: int) -> bool:
        return seq <= max(self.seen.get(lane.key, 0), self.seen_until)


def _bare(error: Error) -> Error:
    twin = type(error)(*error.args)
    twin.__dict__.update(error.__dict__)
    twin.__cause__ = error.__cause__
    return twin


class Command:
    """One place in the order of work. A million may be queued, so it is kept small."""

    __slots__ = (
        "data",
        "dependants",
        "deps",
        "extra",
        "failure",
        "holds",
        "lane",
        "level",
        "op",
        "priority",
        "seq",
        "state",
        "waiters",
    )

    def __init__(self, op: Op, data: Any, lane: Lane) -> None:
        self.op = op
        self.data = data  # what its step needs anew each time, such as packed arguments
        self.lane = lane
        self.priority = lane.priority
        self.seq = 0
        self.state = PENDING
        self.deps: Sequence[Command] = ()
        self.dependants = 0
        self.holds = 0  # reasons why it can't join the ready queue yet
        self.waiters: list[Command] | None = None  # commands held because this one is
        self.level = 0  # in its batch, a barrier stands before each new level; -1 once ended
        self.failure: Failure | None = None
        self.extra: Extra | None = None

    def more(self) -> Extra:
        if self.extra is None:
            self.extra = Extra()
        return self.extra

    def when_ended(self, callback: Callable[[Command], None]) -> None:
        self.more().callbacks[callback] = None


class Extra:
    """What few commands need."""

    # Defaults on the class make one cheap to create.
    filled: Sequence[Span] = ()  # ranges that it is the first to write
    kept = False  # never withdrawn
    next_part = 0
    context: Context | None = None  # the caller's, for the log

    def __init__(self) -> None:
        self.callbacks: dict[Callable[[Command], None], None] = {}  # an ordered set


# Stands in a command that has ended, so that an old task keeps nothing alive.
NOTHING = Op("nothing", None, (), (), Cost(0.0, known=True))
