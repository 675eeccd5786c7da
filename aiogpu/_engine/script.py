"""The calls of a graph, sorted as they are recorded so that a replay needn't look at them all."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from aiogpu._arguments.geometry import Local
from aiogpu._arguments.slots import Slot, take_leases
from aiogpu._core import Op, View
from aiogpu._engine.calls import Call


class Script:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        # The first of each set of calls that differ only in values. Whatever the slots are bound
        # to, the rest touch the same memory as it does, and take or refuse the same bindings.
        self.samples: dict[object, Call] = {}
        self.slots: dict[str, dict[object, Any]] = {}  # a recorded value of each `form_of`
        self.leases: set[object] = set()  # on its buffers, until the graph takes them over
        self._as_recorded: dict[Call, Op] = {}

    def add(self, call: Call, engine: object) -> None:
        # Bad arguments raise now, or while the kernel is building, another device's buffers.
        self.resolve(call, {}) if call.ready() else call.guess(engine, {})
        self.calls.append(call)
        self.leases.update(take_leases(call.arguments))
        self.samples.setdefault((call.site, *map(_key_of, call.arguments)), call)
        for slot in call.arguments:
            if type(slot) is Slot:
                self.slots.setdefault(slot.name, {}).setdefault(form_of(slot.value), slot.value)

    def resolve(self, call: Call, bindings: Mapping[str, Any]) -> Op:
        if bindings and any(type(a) is Slot and a.name in bindings for a in call.arguments):
            return call.resolve(bindings)
        if call not in self._as_recorded:
            self._as_recorded[call] = call.resolve({})
        return self._as_recorded[call]


def form_of(value: Any) -> object:
    """What a slot's new value must share with the recorded one."""
    return (value._shape, value._dtype) if isinstance(value, View) else None


def place_of(view: View) -> object:
    """Equal for views of the same bytes of one buffer, as the same type."""
    return view._memory, view._start, view._end, view._dtype, view._readonly


def _key_of(argument: Any) -> object:
    if type(argument) is Slot:
        return argument.name, _key_of(argument.value)
    if isinstance(argument, View):
        return place_of(argument)
    return argument if type(argument) is Local else None  # their sizes are checked as a sum
