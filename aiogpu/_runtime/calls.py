"""Calls that become operations later: recorded ones, and launches of kernels still building."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from aiogpu._errors import ArgumentError
from aiogpu._runtime.task import RecordedTask, Task
from aiogpu._runtime.values import MAX_BYTES
from aiogpu._scheduling.work import NOTHING, Command, Cost, Op

if TYPE_CHECKING:
    from aiogpu._runtime.engine import Engine, Recorder
    from aiogpu._runtime.pool import Lease
    from aiogpu._runtime.program import Build


@dataclass(frozen=True, eq=False)
class Slot:
    """An argument of a recorded call that `graph.replay(name=...)` can replace."""

    name: str
    value: Any

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.isidentifier():
            raise ArgumentError(f"a slot's name must be an identifier, not {self.name!r}")
        if isinstance(self.value, Slot):
            raise ArgumentError("a slot holds a buffer or a value, not another slot")


class Call:
    """Arguments as they were at the call, and the function that makes an operation of them."""

    __slots__ = ("arguments", "build", "make", "name", "site")

    def __init__(
        self,
        name: str,
        make: Callable[[Sequence[Any]], tuple[Op, bytes]],
        arguments: Sequence[Any],
        build: Build | None = None,
        form: object = None,
    ) -> None:
        self.name = name
        self.make = make
        self.arguments = [snapshot(argument) for argument in arguments]
        self.build = build  # where kernel `name` comes from
        self.site = (build, name, form)  # equal where `make` does the same with equal arguments

    def ready(self) -> bool:
        return self.build is None or self.name in self.build.plans

    def bound(self, bindings: Mapping[str, Any]) -> list[Any]:
        return [bindings.get(a.name, a.value) if type(a) is Slot else a for a in self.arguments]

    def resolve(self, bindings: Mapping[str, Any]) -> tuple[Op, bytes]:
        return self.make(self.bound(bindings))

    def guess(self, engine: Engine, bindings: Mapping[str, Any]) -> Op:
        """What a kernel of unknown signature may touch: it writes all that isn't read-only."""
        views = [a._view_on(engine) for a in self.bound(bindings) if hasattr(a, "_view_on")]
        reads = [view for view in views if view.readonly]
        return Op(self.name, None, reads, [view for view in views if not view.readonly], Cost(0))


def snapshot(value: Any) -> Any:
    """A copy that later changes to `value` don't reach. A buffer's copy keeps its memory alive."""
    if hasattr(value, "_view_on"):
        return value._twin()
    if isinstance(value, Slot):
        return Slot(value.name, snapshot(value.value))
    if isinstance(value, np.ndarray | np.void):
        return value.copy() if value.nbytes <= MAX_BYTES else value  # which will be refused
    if isinstance(value, list | tuple):
        return tuple([snapshot(item) for item in value])
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    return value


def take_leases(arguments: Iterable[Any]) -> list[Lease]:
    """Makes snapshots stop keeping their memory alive. Whoever uses them later must see to that.

    Only memory without a lease counts as on its way back, which an allocation can wait for.
    """
    leases = []
    for argument in arguments:
        value = argument.value if type(argument) is Slot else argument
        if hasattr(value, "_view_on"):
            leases.append(value._lease)
            value._lease = None
    return leases


def record(engine: Engine, recorder: Recorder, call: Call) -> Task:
    if not call.ready():
        call.guess(engine, {})  # another device's buffer raises now
    assert recorder.script is not None
    recorder.script.add(call)
    command = Command(NOTHING, b"", recorder)
    command.more().kept = True
    return RecordedTask(engine, command)


def refuse_slots(arguments: Sequence[Any]) -> None:
    if any(isinstance(argument, Slot) for argument in arguments):
        raise ArgumentError("a Slot is only for calls inside `with gpu.record()`; pass its value")
