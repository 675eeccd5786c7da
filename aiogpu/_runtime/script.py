"""The calls of a graph, sorted as they are recorded so that a replay needn't look at them all."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from aiogpu._runtime.buffer import Buffer
from aiogpu._runtime.calls import Call, Slot, take_leases
from aiogpu._runtime.geometry import Local
from aiogpu._runtime.pool import Lease
from aiogpu._scheduling.work import Op


class Script:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        # The first of each set of calls that differ only in values. Whatever the slots are bound
        # to, the rest touch the same memory as it does, and take or refuse the same bindings.
        self.samples: dict[object, Call] = {}
        self.slots: dict[str, dict[object, Any]] = {}  # a recorded value of each `form_of`
        self.leases: set[Lease] = set()  # on its buffers, until the graph takes them over
        self._as_recorded: dict[Call, tuple[Op, bytes]] = {}

    def add(self, call: Call) -> None:
        if call.ready():
            self.resolve(call, {})  # bad arguments raise now
        self.calls.append(call)
        self.leases.update(take_leases(call.arguments))
        self.samples.setdefault((call.site, *map(_place_of, call.arguments)), call)
        for slot in call.arguments:
            if type(slot) is Slot:
                self.slots.setdefault(slot.name, {}).setdefault(form_of(slot.value), slot.value)

    def resolve(self, call: Call, bindings: Mapping[str, Any]) -> tuple[Op, bytes]:
        if bindings and any(type(a) is Slot and a.name in bindings for a in call.arguments):
            return call.resolve(bindings)
        if call not in self._as_recorded:
            self._as_recorded[call] = call.resolve({})
        return self._as_recorded[call]


def form_of(value: Any) -> object:
    """What a slot's new value must share with the recorded one."""
    return (value.shape, value.dtype) if isinstance(value, Buffer) else None


def _place_of(argument: Any) -> object:
    if type(argument) is Slot:
        return argument.name, _place_of(argument.value)
    if isinstance(argument, Buffer):
        return argument._view()
    return argument if type(argument) is Local else None  # their sizes are checked as a sum
