"""A graph with one set of slot values, as one operation."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from aiogpu._arguments.slots import take_leases
from aiogpu._core import (
    COVERS,
    NEEDS,
    ByteSet,
    Command,
    Memory,
    Op,
    Planner,
    StreamState,
    outline,
)
from aiogpu._engine.builds import Build
from aiogpu._engine.engine import Engine
from aiogpu._engine.failures import Failure
from aiogpu._engine.script import Script
from aiogpu._errors import DeviceLostError, Error, NoSuchKernelError


def combine(ops: Sequence[Op]) -> Op:
    """One operation that touches all that these do. It has no steps yet."""
    uses: defaultdict[tuple[Memory, int, int], int] = defaultdict(int)
    covered: defaultdict[Memory, ByteSet] = defaultdict(ByteSet)
    for op in ops:
        own = op.uses()
        for memory, start, end, flags in own:
            if flags & NEEDS and memory in covered and covered[memory].covers(start, end):
                flags &= ~NEEDS  # the graph itself has overwritten it by then
            uses[memory, start, end] |= flags
        for memory, start, end, flags in own:
            if flags & COVERS:
                covered[memory].add(start, end)
    return outline("graph", "graph", [(*place, flags) for place, flags in uses.items()])


class Variant:
    """Replays wait until it is planned, which is a chore. Needs the lock."""

    def __init__(
        self, engine: Engine, script: Script, bindings: Mapping[str, Any], native: bool | None
    ) -> None:
        self._engine = engine
        self._script = script
        self._native = native
        self._waiting: list[Command] | None = []
        self._failure: Failure | None = None
        self.error: Error | None = None
        samples = script.samples.values()
        ops = [
            script.resolve(call, bindings) if call.ready() else call.guess(engine, bindings)
            for call in samples
        ]
        builds = {cast(Build, call.build) for call in samples if not call.ready()}
        # While a kernel is building, what it touches is a guess, good for one replay.
        self.exact = not builds
        self._op = combine([*ops, *(build.guess_variables() for build in builds)])
        take_leases(bindings.values())
        self._await_builds(bindings)

    def queue(self, stream: StreamState) -> Command:
        command = self._engine.core.queue(self._op, stream, self._waiting is not None)
        if self._waiting is not None:
            self._waiting.append(command)
        return command

    def _await_builds(self, bindings: Mapping[str, Any]) -> None:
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
                self._await_builds(bindings)

            build.callbacks[again] = None
            return
        self._engine.pump.start(self._plan(bindings))

    def _plan(self, bindings: Mapping[str, Any]) -> Iterator[None]:
        engine, script, planner = self._engine, self._script, Planner()
        backend = engine.backend
        native = backend.prefers_native_graphs if self._native is None else self._native
        try:
            for call in script.calls if self.error is None else ():
                planner.add(script.resolve(call, bindings))
                yield
            in_one = native and backend.replays_in_one
            planner.finish(self._op, backend.player, native, bool(self._native), in_one)
        except DeviceLostError:
            raise
        except Error as error:
            self.error = error
        waiting, self._waiting = self._waiting or [], None
        for command in waiting:
            failure = self.error and (self._failure or Failure(self.error, command))
            engine.core.resolve(command, None, failure)
