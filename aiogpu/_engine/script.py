"""The calls of a graph, sorted as they are recorded so that a replay needn't look at them all."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from aiogpu._arguments.slots import identity
from aiogpu._core import Memory, Op, View
from aiogpu._engine.calls import Call
from aiogpu._engine.temporaries import Temporaries


@dataclass
class SlotUses:
    forms: dict[object, Any] = field(default_factory=dict)  # a recorded value of each `form_of`
    calls: list[Call] = field(default_factory=list)
    # One of each set of those that take or refuse the same values, though on other buffers.
    kin: dict[object, Call] = field(default_factory=dict)


class Script:
    def __init__(self) -> None:
        self.calls: list[Call] = []  # of equal ones with slots, the first stands for the rest
        # The first of each set of calls that differ only in values. Whatever the slots are bound
        # to, the rest touch the same memory as it does, and take or refuse the same bindings.
        self.samples: dict[object, Call] = {}
        self.slots: dict[str, SlotUses] = {}
        self.temporaries = Temporaries()
        self.scratch: set[Memory] = set()  # holds nothing from one replay to the next
        self.is_checked = True  # every kernel was built when its call was recorded
        self.watches: list[Any] = []  # of its debug kernels' launches
        self._unbuilt: list[Call] = []
        self._distinct: dict[object, Call] = {}
        self._as_recorded: dict[Call, Op] = {}

    def add(self, call: Call, engine: object) -> None:
        # Bad arguments raise now, or while the kernel is building, another device's buffers.
        if call.ready():
            op = self._as_recorded[call] = call.resolve({})
        else:
            op, self.is_checked = call.guess(engine, {}), False
            self._unbuilt.append(call)
        self.temporaries.note_use(call.views, op, len(self.calls))
        first = (
            self._distinct.setdefault((call.site, identity(call.arguments)), call)
            if call.slots
            else call
        )
        self.calls.append(first)
        if first is not call:
            self._as_recorded.pop(call, None)
            return
        self.samples.setdefault((call.site, identity(call.arguments, False)), call)
        for slot in call.slots:
            uses = self.slots.setdefault(slot.name, SlotUses())
            uses.forms.setdefault(form_of(slot.value), slot.value)
            uses.calls.append(call)
            uses.kin.setdefault((call.site, identity(call.arguments, False, False)), call)

    def finish(self) -> set[object]:
        """Returns the leases on its buffers, for the graph to keep."""
        leases, self.scratch = self.temporaries.finish()
        self.temporaries, self._distinct = Temporaries(), {}
        if self.scratch:  # some of their buffers have moved
            self._as_recorded.clear()
        return leases

    def ready(self) -> bool:
        while self._unbuilt and self._unbuilt[-1].ready():
            self._unbuilt.pop()
        return not self._unbuilt

    def resolve(self, call: Call, bindings: Mapping[str, Any]) -> Op:
        if bindings and any(slot.name in bindings for slot in call.slots):
            return call.resolve(bindings)
        if call not in self._as_recorded:
            self._as_recorded[call] = call.resolve({})
        return self._as_recorded[call]


def form_of(value: Any) -> object:
    """What a slot's new value must share with the recorded one."""
    return (value._shape, value._dtype, value._kind) if isinstance(value, View) else None
