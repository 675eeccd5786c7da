"""Calls that become operations later: recorded ones, and launches of kernels still building."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from aiogpu._arguments.slots import Slot, snapshot
from aiogpu._arguments.views import live_on
from aiogpu._core import READ, UPDATE, Op, View, outline


class KernelSource(Protocol):
    def is_launchable(self, kernel: str) -> bool: ...


class Call:
    """Arguments as they were at the call, and the function that makes an operation of them."""

    __slots__ = ("arguments", "build", "make", "name", "site")

    def __init__(
        self,
        name: str,
        make: Callable[[Sequence[Any]], Op],
        arguments: Sequence[Any],
        build: KernelSource | None = None,
        form: object = None,
    ) -> None:
        self.name = name
        self.make = make
        self.arguments = [snapshot(argument) for argument in arguments]
        self.build = build  # where kernel `name` comes from
        self.site = (build, name, form)  # equal where `make` does the same with equal arguments

    def ready(self) -> bool:
        return self.build is None or self.build.is_launchable(self.name)

    def bound(self, bindings: Mapping[str, Any]) -> list[Any]:
        return [bindings.get(a.name, a.value) if type(a) is Slot else a for a in self.arguments]

    def resolve(self, bindings: Mapping[str, Any]) -> Op:
        return self.make(self.bound(bindings))

    def guess(self, engine: object, bindings: Mapping[str, Any]) -> Op:
        """What a kernel of unknown signature may touch: it writes all that isn't read-only."""
        views = [live_on(engine, a) for a in self.bound(bindings) if isinstance(a, View)]
        uses = [(v._memory, v._start, v._end, READ if v._readonly else UPDATE) for v in views]
        return outline(self.name, "launch", uses)
