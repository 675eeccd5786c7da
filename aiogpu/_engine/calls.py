"""Calls that become operations later: recorded ones, and launches of kernels still building."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from aiogpu._arguments.slots import Slot, bound, leaves, snapshot, views_in
from aiogpu._arguments.views import live_on
from aiogpu._core import READ, UPDATE, Op, View, outline


class KernelSource(Protocol):
    def is_launchable(self, kernel: str) -> bool: ...


class Call:
    """Arguments as they were at the call, and the function that makes an operation of them."""

    __slots__ = ("arguments", "build", "make", "name", "site", "slots", "views")

    def __init__(
        self,
        name: str,
        make: Callable[[Sequence[Any]], Op],
        arguments: Sequence[Any],
        build: KernelSource | None = None,
    ) -> None:
        self.name = name
        self.make = make
        self.arguments = [snapshot(argument) for argument in arguments]
        found = list(leaves(self.arguments))
        self.views = [leaf for leaf in found if isinstance(leaf, View)]
        self.slots = [leaf for leaf in found if isinstance(leaf, Slot)] or ()
        self.build = build  # where kernel `name` comes from
        # Equal where `make` does the same with arguments that differ only in values.
        self.site: tuple[object, ...] = (build, name)

    def ready(self) -> bool:
        return self.build is None or self.build.is_launchable(self.name)

    def bound(self, bindings: Mapping[str, Any]) -> Sequence[Any]:
        arguments: Sequence[Any] = bound(self.arguments, bindings) if self.slots else self.arguments
        return arguments

    def resolve(self, bindings: Mapping[str, Any]) -> Op:
        return self.make(self.bound(bindings))

    def guess(self, engine: object, bindings: Mapping[str, Any]) -> Op:
        """What a kernel of unknown signature may touch: it writes all that isn't read-only."""
        views = views_in(self.bound(bindings)) if self.slots else self.views
        uses = [u for v in views for u in live_on(engine, v)._uses(READ if v._readonly else UPDATE)]
        return outline(self.name, "launch", uses)
