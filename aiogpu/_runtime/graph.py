"""Work that is recorded once and replayed as one command."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import Token
from types import TracebackType
from typing import Any, Self

import numpy as np

from aiogpu._errors import (
    ArgumentError,
    DeviceLostError,
    Error,
    NoSuchKernelError,
    UnsupportedError,
)
from aiogpu._runtime.buffer import Buffer
from aiogpu._runtime.calls import snapshot, take_leases
from aiogpu._runtime.engine import Engine, Recorder
from aiogpu._runtime.hosts import as_array
from aiogpu._runtime.pool import Lease
from aiogpu._runtime.script import Script, form_of
from aiogpu._runtime.task import Task
from aiogpu._scheduling.ledger import Lane
from aiogpu._scheduling.plan import arrange, combine
from aiogpu._scheduling.work import DONE, PENDING, Command, Cost, Failure, Op

_VARIANTS_KEPT = 8


class Graph:
    """From `with gpu.record() as graph`. It keeps its buffers alive."""

    def __init__(self, engine: Engine, native: bool | None) -> None:
        if native is not None and not isinstance(native, bool):
            raise ArgumentError(f"`native` is True, False or None, not {native!r}")
        if native and not engine.backend.has_native_graphs:
            raise UnsupportedError(
                f"{engine.info.name} has no command buffers (cl_khr_command_buffer); "
                "leave `native` out"
            )
        self._engine = engine
        self._native = engine.backend.prefers_native_graphs if native is None else native
        self._recorder: Recorder | None = None
        self._token: Token[Lane] | None = None
        self._script: Script | None = None  # set once it is recorded
        self._leases: set[Lease] = set()
        self._variants: dict[object, _Variant] = {}  # least recently used first

    @property
    def native(self) -> bool:
        """Whether it is replayed from the driver's own command buffers."""
        return self._native

    def replay(self, /, **slots: Any) -> Task:
        """Queues the recorded work, with the named slots rebound for this replay alone."""
        engine, script = self._engine, self._script
        lane = engine.lane("a replay")
        if script is None:
            raise Error(
                "this graph is not recorded: replay it after its `with` block has succeeded"
            )
        key = tuple([_key(script, name, slots[name]) for name in sorted(slots)]) if slots else ()
        variant = self._variants.pop(key, None)
        if variant is None or variant.error is not None:
            bindings = {name: snapshot(_plain(value)) for name, value in slots.items()}
            variant = _Variant(engine, script, bindings, self._native)
        if variant.exact:
            self._variants[key] = variant
            if len(self._variants) > _VARIANTS_KEPT:
                del self._variants[next(iter(self._variants))]
        return variant.queue(lane)

    def __enter__(self) -> Self:
        engine = self._engine
        if self._recorder is not None:
            raise Error("a graph is recorded once; call `gpu.record()` again")
        lane = engine.lane("another recording")
        self._recorder = Recorder(lane, engine.loop.current_task(), Script())
        self._token = engine.current.set(self._recorder)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        recorder = self._recorder
        assert recorder is not None and self._token is not None
        script, recorder.script, recorder.task = recorder.script, None, None
        with contextlib.suppress(ValueError):
            self._engine.current.reset(self._token)
        if kind is not None or script is None:
            return
        if recorder.bypassed and not script.calls:
            raise Error(
                "the graph is empty: its work came from other tasks, such as those of `gather`, "
                "`wait_for` or a task group, and ran at once. Only the task that entered "
                "`with gpu.record()` is recorded; call or `await` the work directly"
            )
        self._script = script
        self._leases, script.leases = script.leases, set()
        if all(call.ready() for call in script.samples.values()) and self._engine.stopped is None:
            self._variants[()] = _Variant(self._engine, script, {}, self._native)

    def __repr__(self) -> str:
        script = self._script
        if script is None:
            return "<aiogpu.Graph, not recorded>"
        return f"<aiogpu.Graph of {len(script.calls)} commands, slots {list(script.slots)}>"


class _Variant:
    """The graph with one set of slot values, and the replays that wait for it to be recorded."""

    def __init__(
        self, engine: Engine, script: Script, bindings: Mapping[str, Any], native: bool
    ) -> None:
        self._engine = engine
        self._script = script
        self._native = native
        self._waiting: list[Command] | None = []
        self._failure: Failure | None = None
        self.error: Error | None = None
        samples = script.samples.values()
        ops = [
            script.resolve(call, bindings)[0] if call.ready() else call.guess(engine, bindings)
            for call in samples
        ]
        builds = {call.build for call in samples if call.build and not call.ready()}
        # While a kernel is building, what it touches is a guess, good for one replay.
        self.exact = not builds
        self._op = combine("graph", [*ops, *(build.guess_globals() for build in builds)])
        # Recording names the memory to the driver, even if no replay is left by then.
        engine.scheduler.retain(self._op)
        take_leases(bindings.values())
        self._await_builds(bindings)

    def queue(self, lane: Lane) -> Task:
        engine, op = self._engine, self._op
        command = engine.queue(op, b"", lane, held=self._waiting is not None)
        if self._waiting is not None:
            self._waiting.append(command)
        if self.exact and not op.settled:
            command.when_ended(self._settle)
        return Task(engine, command)

    def _settle(self, command: Command) -> None:
        op = self._op
        if command.state == DONE and not op.users:
            op.settled = all(memory.whole is not None for memory in op.memories)

    def _await_builds(self, bindings: Mapping[str, Any]) -> None:
        for call in self._script.samples.values():
            build = call.build
            if build is None or call.ready():
                continue
            if error := build.error_of(call.name):
                self.error = error
                if not isinstance(error, NoSuchKernelError):  # which is the replay's own fault
                    self._failure = build.failure_of(error)
                break
            build.needed += 1

            def again(_: object, build: Any = build) -> None:
                build.needed -= 1
                self._await_builds(bindings)

            build.callbacks[again] = None
            return
        self._engine.start(self._record(bindings))

    def _record(self, bindings: Mapping[str, Any]) -> Iterator[None]:
        engine, script = self._engine, self._script
        try:
            calls = script.calls if self.error is None else []
            commands = yield from arrange(script.resolve(call, bindings) for call in calls)
            if commands:
                steps = yield from engine.backend.record(commands, self._native)
                yield from self._adopt(commands, steps)
        except DeviceLostError:
            raise
        except Error as error:
            self.error = error
        engine.scheduler.release(self._op)
        waiting, self._waiting = self._waiting or [], None
        for command in waiting:
            if command.state == PENDING:
                if self.error is not None and command.failure is None:
                    command.failure = self._failure or Failure(self.error, command)
                engine.lift(command)

    def _adopt(self, commands: list[Command], steps: list[tuple[Any, int, int]]) -> Iterator[None]:
        parts, start = [], 0
        for step, weight, count in steps:
            ops = [command.op for command in commands[start : start + count]]
            cost = Cost(sum(op.cost.seconds for op in ops))
            launches = sum(op.launches for op in ops)
            parts.append(Op("graph", step, (), (), cost, launches, kind="graph"))
            parts[-1].weight = weight
            parts[-1].barriers = commands[start + count - 1].level - commands[start].level
            start += count
            yield
        if len(parts) > 1:
            self._op.parts = parts
        else:
            self._op.take_on(parts[0])


def _key(script: Script, name: str, value: Any) -> object:
    if name not in script.slots:
        raise ArgumentError(f"the graph has no slot {name!r}; it has {list(script.slots)}")
    for form, recorded in script.slots[name].items():
        if form != form_of(value):
            raise ArgumentError(
                f"slot {name!r} was recorded with {recorded!r:.80} and needs the like, "
                f"of the same shape and dtype; got {value!r:.80}"
            )
    return name, _identity(value)


def _plain(value: Any) -> Any:
    """Another library's tensor as NumPy's: it may change later, and its `repr` may be rounded."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    known = isinstance(value, Buffer | np.ndarray | np.generic)
    return as_array(value) if not known and hasattr(value, "__array__") else value


def _identity(value: Any) -> object:
    """Equal only for values that a kernel can't tell apart."""
    if isinstance(value, Buffer):
        view = value._view()
        return view.block, view.block.generation, view.start, view.end, view.dtype, view.readonly
    if hasattr(value, "__array__"):
        value = _plain(value)
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, list | tuple):
        return tuple([_identity(item) for item in value])
    if isinstance(value, Mapping):
        return frozenset((key, _identity(item)) for key, item in value.items())
    return type(value), repr(value)  # 0.0 and -0.0 are equal, and so are 1 and 1.0
