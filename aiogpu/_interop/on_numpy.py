"""NumPy, on any backend: the function gets copies on the host, and those it may write go back."""

import contextlib
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from aiogpu._arguments.hosts import check_dtype
from aiogpu._core import View, lock
from aiogpu._engine.mover import Mover
from aiogpu._engine.pieces import Pieces
from aiogpu._errors import ArgumentError, Error
from aiogpu._interop.regions import Regions

_BYTE = np.dtype("u1")
_ALIGNMENT = 16


class Unsent:
    """An array among a call's result, until awaiting the task makes a buffer of it."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.buffer: Any = None


class OnNumpy:
    name = "numpy"
    at_once = 1 << 30

    def __init__(self, regions: Regions) -> None:
        self._regions = regions

    def check(self, view: View) -> None:
        """It has arrays for all."""

    def prepare(self) -> Callable[[list[View], int, list[Any]], "_Session"]:
        return partial(_Session, self._regions)


class _Session:
    def __init__(self, regions: Regions, views: list[View], priority: int, _: list[Any]) -> None:
        self._regions = regions
        self._priority = priority
        self._written = _merged(view for view in views if not view._readonly)
        # Arguments that overlap on the device do so here too.
        self._spans = _merged(views)
        self._copies: list[np.ndarray] = []
        for span in self._spans:
            skew = span._start % _ALIGNMENT
            self._copies.append(np.empty(skew + span._end - span._start, _BYTE)[skew:])
        self._by_base = {id(copy.base): index for index, copy in enumerate(self._copies)}
        self._move(self._spans, down=True)

    def current(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def lend(self, view: View) -> np.ndarray:
        array = self._bytes_of(view).view(view._dtype).reshape(view._shape)
        array.flags.writeable = not view._readonly
        return array

    def take(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray) or isinstance(value, np.ma.MaskedArray):
            return value
        try:
            dtype = check_dtype(value.dtype)
        except ArgumentError:
            return value  # such as text, which no buffer can hold
        index = self._by_base.get(id(value.base))
        if index is not None and value.size and value.flags.c_contiguous and value.dtype == dtype:
            start = self._spans[index]._start + value.ctypes.data - self._copies[index].ctypes.data
            with lock:
                whole = self._regions.whole(self._spans[index])
            return whole._part(start, start + value.nbytes, dtype, value.shape, False)
        return Unsent(np.array(value))  # a copy, as the function may use its array again

    def finish(self, succeeded: bool) -> None:
        if succeeded:
            self._move(self._written, down=False)

    def wait_later(self) -> Callable[[], object]:
        return bool  # it makes no loans

    def _bytes_of(self, view: View) -> np.ndarray:
        if view._start == view._end:
            return np.empty(0, _BYTE)
        index = bisect_right(self._spans, _place(view), key=_place) - 1
        start = self._spans[index]._start
        return self._copies[index][view._start - start : view._end - start]

    def _move(self, spans: list[View], down: bool) -> None:
        engine = self._regions.engine
        outcomes: SimpleQueue[Error | None] = SimpleQueue()
        for span in spans:
            mover = Mover(engine, span, down)
            pieces = Pieces(mover.copiers, self._bytes_of(span))
            mover.start(pieces, lambda: self._priority, outcomes.put)
        if errors := [error for _ in spans if (error := outcomes.get()) is not None]:
            raise errors[0]


def _place(view: View) -> tuple[int, int]:
    return id(view._memory), view._start


def _merged(views: Iterable[View]) -> list[View]:
    """Their bytes, as views of which no two overlap."""
    spans: list[View] = []
    for view in sorted(views, key=_place):
        start, end = view._start, view._end
        if start == end:
            continue
        if spans and spans[-1]._memory is view._memory and start <= spans[-1]._end:
            start, end = spans[-1]._start, max(spans.pop()._end, end)
        spans.append(view._part(start, end, _BYTE, (end - start,), False))
    return spans
