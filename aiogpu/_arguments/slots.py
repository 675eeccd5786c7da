"""Arguments that are kept for later: snapshots, and the slots of a graph."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiogpu._arguments.values import MAX_BYTES
from aiogpu._arguments.views import live
from aiogpu._core import View
from aiogpu._errors import ArgumentError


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


def snapshot(value: Any) -> Any:
    """A copy that later changes to `value` don't reach. A buffer's copy keeps its memory alive."""
    if isinstance(value, View):
        live(value)
        return value._part(value._start, value._end, value._dtype, value._shape, value._readonly)
    if isinstance(value, Slot):
        return Slot(value.name, snapshot(value.value))
    if isinstance(value, np.ndarray | np.void):
        return value.copy() if value.nbytes <= MAX_BYTES else value  # which will be refused
    if isinstance(value, list | tuple):
        return tuple([snapshot(item) for item in value])
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    return value


def take_leases(arguments: Iterable[Any]) -> list[object]:
    """Makes snapshots stop keeping their memory alive. Whoever uses them later must see to that.

    Only memory without a lease counts as on its way back, which an allocation can wait for.
    """
    leases = []
    for argument in arguments:
        value = argument.value if type(argument) is Slot else argument
        if isinstance(value, View):
            leases.append(value._take_lease())
    return leases


def refuse_slots(arguments: Iterable[Any]) -> None:
    if any(isinstance(argument, Slot) for argument in arguments):
        raise ArgumentError("a Slot is only for calls inside `with gpu.record()`; pass its value")
