"""Arguments that are kept for later: snapshots, and the slots of a graph."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiogpu._arguments.geometry import Indirect
from aiogpu._arguments.values import MAX_BYTES
from aiogpu._arguments.views import live
from aiogpu._core import View
from aiogpu._errors import ArgumentError


@dataclass(frozen=True, eq=False)
class Slot:
    """An argument or a size of a recorded call that `graph.replay(name=...)` can replace."""

    name: str
    value: Any

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.isidentifier():
            raise ArgumentError(f"a slot's name must be an identifier, not {self.name!r}")
        if isinstance(self.value, Slot):
            raise ArgumentError("a slot holds a buffer or a value, not another slot")

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the buffer that it holds, and so of any that replaces it. Likewise the rest."""
        shape: tuple[int, ...] = self._held().shape
        return shape

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._held().dtype
        return dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return int(self._held()._nbytes)

    def _held(self) -> Any:
        if not isinstance(self.value, View):
            raise AttributeError(
                f"slot {self.name!r} holds no buffer, and so has no shape or dtype"
            )
        return self.value


def snapshot(value: Any) -> Any:
    """A copy that later changes to `value` don't reach. A buffer's copy keeps its memory alive."""
    if isinstance(value, View):
        twin = live(value)._twin()
        twin._reach = value._reach and snapshot(value._reach)
        return twin
    if isinstance(value, Slot):
        return Slot(value.name, snapshot(value.value))
    if isinstance(value, np.ndarray | np.void):
        return value.copy() if value.nbytes <= MAX_BYTES else value  # which will be refused
    if isinstance(value, list | tuple):
        return tuple([snapshot(item) for item in value])
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, Indirect):
        return Indirect(live(value.buffer)._twin(True))
    return value


def leaves(values: Iterable[Any]) -> Iterator[View | Slot]:
    """The buffers, images and slots among them, at any depth."""
    for value in values:
        if isinstance(value, View):
            yield value
            yield from value._reach or ()
        elif type(value) is Slot:
            yield value
            yield from leaves([value.value])
        elif type(value) is Indirect:
            yield value.buffer
        elif isinstance(value, list | tuple | dict):
            yield from leaves(value.values() if isinstance(value, dict) else value)


def views_in(values: Iterable[Any]) -> list[View]:
    return [leaf for leaf in leaves(values) if isinstance(leaf, View)]


def bound(value: Any, bindings: Mapping[str, Any]) -> Any:
    """With a value in place of each slot."""
    if type(value) is Slot:
        return bindings.get(value.name, value.value)
    if isinstance(value, list | tuple):
        return tuple([bound(item, bindings) for item in value])
    if isinstance(value, dict):
        return {key: bound(item, bindings) for key, item in value.items()}
    return value


def identity(value: Any, of_values: bool = True, of_places: bool = True) -> object:
    """Equal only for snapshots that a kernel can't tell apart, but for what is left out."""
    if isinstance(value, View):
        if not of_places:
            return value._dtype, value._kind
        place = live(value)._memory, value._start, value._end, value._dtype, value._readonly
        # The last axis gives a texel buffer its format.
        return *place, value._shape, value._strides, value._reach and identity(value._reach)
    if type(value) is Slot:
        return value.name, identity(value.value, of_values, of_places)
    if type(value) is Indirect:
        return Indirect, identity(value.buffer)
    if isinstance(value, list | tuple):
        return tuple([identity(item, of_values, of_places) for item in value])
    if isinstance(value, Mapping):
        return frozenset((key, identity(item, of_values, of_places)) for key, item in value.items())
    if isinstance(value, np.ndarray | np.generic):
        return of_values and (value.dtype, value.shape, value.tobytes())
    if isinstance(value, int | float | complex | bytes) and not of_values:
        return False
    if isinstance(value, int):
        return type(value), value
    # By `repr`, as 0.0 and -0.0 are equal. Another library's array may wait to give one.
    return type(value), id(value) if hasattr(value, "__array__") else repr(value)


def take_leases(arguments: Iterable[Any]) -> list[object]:
    """Makes snapshots stop keeping their memory alive. Whoever uses them later must see to that.

    Only memory without a lease counts as on its way back, which an allocation can wait for.
    """
    return [view._take_lease() for view in views_in(arguments)]


def refuse_slots(arguments: Iterable[Any]) -> None:
    if any(isinstance(leaf, Slot) for leaf in leaves(arguments)):
        raise ArgumentError("a Slot is only for calls inside `with gpu.record()`; pass its value")
