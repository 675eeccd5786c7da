"""Which host arrays a pipeline's items read into, so that none overwrites another's result."""

import weakref
from collections import defaultdict

import numpy as np

from aiogpu._core import ByteSet
from aiogpu._loops.loops import Callbacks, call_all

Span = tuple[int, int]  # of addresses


class _Claims:
    def __init__(self) -> None:
        self._all = ByteSet()
        # An address may serve one array after another, so a claim lapses with its array.
        self._spans: list[tuple[weakref.ref[np.ndarray], Span]] = []

    def add(self, out: np.ndarray, span: Span) -> None:
        while isinstance(out.base, np.ndarray):
            out = out.base
        self._all.add(*span)
        self._spans.append((weakref.ref(out), span))

    def meet(self, span: Span) -> bool:
        if not self._all.meets(*span):
            return False
        self._spans = [each for each in self._spans if each[0]() is not None]
        return any(start < span[1] and span[0] < end for _, (start, end) in self._spans)


class Outputs:
    """Items are known by their number in the source's order."""

    def __init__(self) -> None:
        self.changed: Callbacks = {}
        self._claims: defaultdict[int, _Claims] = defaultdict(_Claims)

    def rivals(self, item: int, out: np.ndarray) -> list[int]:
        """The other items that have a result in these bytes."""
        span = _extent(out)
        return [other for other, own in self._claims.items() if other != item and own.meet(span)]

    def claim(self, item: int, out: np.ndarray) -> None:
        self._claims[item].add(out, _extent(out))

    def retire(self, item: int) -> None:
        """The consumer has finished with this item's result."""
        if self._claims.pop(item, None):
            call_all(self.changed)


def _extent(array: np.ndarray) -> Span:
    reach = [stride * (size - 1) for stride, size in zip(array.strides, array.shape, strict=True)]
    start = array.ctypes.data + sum(step for step in reach if step < 0)
    return start, start + sum(map(abs, reach)) + array.itemsize
