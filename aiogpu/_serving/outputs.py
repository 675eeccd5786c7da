"""Which host arrays a pipeline's items read into, so that none overwrites another's result."""

import weakref

import numpy as np

from aiogpu._runtime.loop import Callbacks, call_all
from aiogpu._scheduling.ranges import FILLED, Memory, Ranges, Span

_HOST = Memory(0, FILLED)


class Outputs:
    """Items are known by their number in the source's order, until their results are taken."""

    def __init__(self) -> None:
        self.changed: Callbacks = {}
        # An address may serve one array after another, so each is noted with its owner.
        self._claims: dict[int, dict[int, tuple[weakref.ref[np.ndarray], Ranges]]] = {}

    def claim(self, item: int, out: np.ndarray) -> bool:
        """False while an earlier item has some of these bytes."""
        owner = out
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        span = _extent(out)
        for other, claims in self._claims.items():
            claim = claims.get(id(owner)) if other < item else None
            if claim is not None and claim[0]() is owner and claim[1].meets(span):
                return False
        own = self._claims.setdefault(item, {})
        if id(owner) not in own or own[id(owner)][0]() is not owner:
            own[id(owner)] = weakref.ref(owner), Ranges()
        own[id(owner)][1].add(span)
        return True

    def retire(self, item: int) -> None:
        if self._claims.pop(item, None):
            call_all(self.changed)


def _extent(array: np.ndarray) -> Span:
    reach = [stride * (size - 1) for stride, size in zip(array.strides, array.shape, strict=True)]
    start = array.ctypes.data + sum(step for step in reach if step < 0)
    return Span(_HOST, start, start + sum(map(abs, reach)) + array.itemsize)
