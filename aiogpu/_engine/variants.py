"""A graph with one set of slot values, as one operation."""

from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar, cast

from aiogpu._arguments.slots import take_leases
from aiogpu._core import (
    COVERS,
    NEEDS,
    WRITES,
    ByteSet,
    Command,
    Memory,
    Op,
    Planner,
    StreamState,
    outline,
    replace_steps,
    twin_of,
)
from aiogpu._engine.builds import Build
from aiogpu._engine.calls import Call
from aiogpu._engine.engine import Engine
from aiogpu._engine.failures import Failure
from aiogpu._engine.script import Script
from aiogpu._errors import DeviceLostError, Error, NoSuchKernelError

T = TypeVar("T")

_CHANGED_AT_ONCE = 64  # calls; more than this are left to a chore
_KEPT = 8  # variants, and the revisions and cuts of each


def keep(kept: dict[object, T], key: object, latest: T) -> None:
    kept[key] = latest
    if len(kept) > _KEPT:
        del kept[next(iter(kept))]


def combine(ops: Sequence[Op], scratch: Container[Memory] = ()) -> Op:
    """One operation that touches all that these do. It has no steps yet."""
    uses: defaultdict[tuple[Memory, int, int], int] = defaultdict(int)
    covered: defaultdict[Memory, ByteSet] = defaultdict(ByteSet)
    for op in ops:
        own = op.uses()
        for memory, start, end, flags in own:
            if memory in scratch:  # nobody could mend it after a failure, and nobody need
                start, end, flags = 0, memory.size, WRITES
            elif flags & NEEDS and memory in covered and covered[memory].covers(start, end):
                flags &= ~NEEDS  # the graph itself has overwritten it by then
            uses[memory, start, end] |= flags
        for memory, start, end, flags in own:
            if flags & COVERS:
                covered[memory].add(start, end)
    return outline("graph", "graph", [(*place, flags) for place, flags in uses.items()])


class Replayable:
    """Replays wait until it has its steps, which may take a chore. Needs the lock."""

    _op: Op

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._waiting: list[Command] | None = []
        self._failure: Failure | None = None
        self.error: Error | None = None

    def queue(self, stream: StreamState) -> Command:
        command = self._engine.core.queue(self._op, stream, self._waiting is not None)
        if self._waiting is not None:
            self._waiting.append(command)
        return command

    def _prepare(self, steps: Iterator[None]) -> Iterator[None]:
        try:
            yield from steps
        except DeviceLostError:
            raise
        except Error as error:
            self.error = error
        waiting, self._waiting = self._waiting or [], None
        for command in waiting:
            failure = self.error and (self._failure or Failure(self.error, command))
            self._engine.core.resolve(command, None, failure)


class Variant(Replayable):
    """All the calls, ordered for the buffers that these bindings give them."""

    def __init__(
        self, engine: Engine, script: Script, bindings: Mapping[str, Any], native: bool | None
    ) -> None:
        super().__init__(engine)
        self._script = script
        self._bindings = bindings
        self._native = native
        self._with_slots: dict[Call, Op] = {}
        self._cuts: dict[object, dict[Op, list[Op]]] = {}  # by the names of the slots that change
        self.revisions: dict[object, Replayable] = {}  # for the graph to keep
        samples = script.samples.values()
        ops = [self._op_of(c) if c.ready() else c.guess(engine, bindings) for c in samples]
        builds = {cast(Build, call.build) for call in samples if not call.ready()}
        # While a kernel is building, what it touches is a guess, good for one replay.
        self.exact = not builds
        self._op = combine([*ops, *(build.guess_variables() for build in builds)], script.scratch)
        take_leases(bindings.values())
        self._await_builds()

    def revised(self, values: Mapping[str, Any]) -> Replayable | None:
        """With other values or sizes, in the order that it has. None if that may not hold."""
        script, is_planned = self._script, self._waiting is None
        if self.error is not None or not (is_planned or script.is_checked):
            return None
        bindings, changes = {**self._bindings, **values}, {}
        for call in {call for name in values for call in script.slots[name].kin.values()}:
            old, new = self._op_of(call), call.resolve(bindings)
            is_nothing = new.kind == "launch" and not new.launches
            if not is_nothing and (new.launches, new.uses()) != (old.launches, old.uses()):
                return None
            changes[old] = new
        revision = Replayable(self._engine)
        revision._op = twin_of(self._op)
        chore = revision._prepare(self._revise(revision._op, frozenset(values), bindings, changes))
        count = sum(len(script.slots[name].calls) for name in values)
        if is_planned and count <= len(changes) + _CHANGED_AT_ONCE:
            deque(chore, 0)
        else:
            self._engine.pump.start(chore)  # behind our own
        return revision

    def _revise(
        self, twin: Op, names: frozenset[str], bindings: Mapping[str, Any], changes: dict[Op, Op]
    ) -> Iterator[None]:
        if self.error is not None:
            raise self.error
        for call in chain(*(self._script.slots[name].calls for name in names)):
            if (old := self._op_of(call)) not in changes:
                changes[old] = call.resolve(bindings)
                yield
        keep(self._cuts, names, cuts := self._cuts.pop(names, {}))
        replace_steps(twin, self._op, changes, cuts)

    def _op_of(self, call: Call) -> Op:
        """The same object each time, for a call with slots."""
        op = self._with_slots.get(call) or self._script.resolve(call, self._bindings)
        return self._with_slots.setdefault(call, op) if call.slots else op

    def _await_builds(self) -> None:
        for call in self._script.samples.values():
            if call.ready():
                continue
            build = cast(Build, call.build)
            if error := build.error_of(call.name):
                self.error = error
                if not isinstance(error, NoSuchKernelError):  # which is the replay's own fault
                    self._failure = build.failure_of(error)
                break
            build.needed += 1
            build.want(call.name)

            def again(_: object, build: Build = build) -> None:
                build.needed -= 1
                self._await_builds()

            build.callbacks[again] = None
            return
        self._engine.pump.start(self._prepare(self._plan()))

    def _plan(self) -> Iterator[None]:
        backend, planner = self._engine.backend, Planner()
        native = backend.prefers_native_graphs if self._native is None else self._native
        for call in self._script.calls if self.error is None else ():
            planner.add(self._op_of(call), bool(call.slots))
            yield
        in_one = native and backend.replays_in_one
        planner.finish(self._op, backend.player, native, bool(self._native), in_one)
