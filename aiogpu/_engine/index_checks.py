"""Failing the work of a debug kernel that has met a bad index.

Each launch notes its first one in a slot of a table on the device. A held command follows the
launch, on all that it writes, and is let go once a thread has read that slot.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from aiogpu._building.flows import DaemonExecutor
from aiogpu._core import SPOILS, WRITES, Command, Lender, Memory, Op, View, lock, outline
from aiogpu._engine.engine import Engine
from aiogpu._engine.failures import Failure
from aiogpu._engine.transfers import download
from aiogpu._errors import BadIndexError, Error
from aiogpu._languages.python.request import FAULT_WORDS
from aiogpu._loops.plain import PlainLoop

_SLOTS = 1024  # a launch waits for the check of the one that many before it
_WORD = np.dtype("i4")


class Watch(NamedTuple):
    slot: View
    # From the number of a check, the index and the length. None if it is another kernel's check.
    describe: Callable[[int, int, int], str | None]


class IndexChecks:
    """One device's. The table is allocated by the first debug build, before that can run."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lender = Lender(engine.core.pool)
        self._step = max(engine.info.limits.alignment, FAULT_WORDS * _WORD.itemsize)
        self._ordered = self._lender.stand_in(engine, Memory(_SLOTS * self._step))
        self._direct: View | None = None  # the same bytes, outside the order of launches
        self._preparing = threading.Lock()
        self._numbers = count()
        self._due: deque[tuple[Command, Op, Sequence[Watch]]] = deque()
        self._thread = DaemonExecutor("aiogpu-check", 1)

    def prepare(self) -> None:
        """Blocking."""
        with self._preparing:
            if self._direct is None:
                allocation = self._engine.driver.allocate(self._ordered._end, False)
                direct = self._lender.stand_in(self._engine, self._lender.borrow(allocation))
                self._clear(direct)
                self._lender.borrow(allocation, self._ordered._memory)
                self._direct = direct

    def next_slot(self) -> View:
        """Launches count as reading it, so that one which fails doesn't spoil it."""
        start = next(self._numbers) % _SLOTS * self._step
        end = start + FAULT_WORDS * _WORD.itemsize
        return self._ordered._part(start, end, _WORD, (FAULT_WORDS,), True)

    def follow(self, launch: Command, watches: Sequence[Watch]) -> Command:
        """Needs the lock, which has been held since the launch was queued."""
        core, op = self._engine.core, launch.op
        assert op is not None
        slots = [use for watch in watches for use in watch.slot._uses(WRITES)]
        check = core.queue(outline(op.name, "launch", slots + _outputs(op)), launch.stream, True)

        def ended(_: object) -> None:
            self._due.append((check, op, watches if launch.succeeded else ()))
            self._thread.submit(self._check)

        core.callbacks_of(launch)[ended] = None
        return check

    def _check(self) -> None:
        """Takes all that are due, so that a run of launches costs one download."""
        due = [self._due.popleft() for _ in range(len(self._due))]
        slots = sorted({watch.slot._start for *_, watches in due for watch in watches})
        error: Error | None = None
        try:
            faults = self._faults_in(slots)
        except Error as trouble:
            faults, error = {}, trouble
        for check, op, watches in due:
            met = [w.describe(*faults[w.slot._start]) for w in watches if w.slot._start in faults]
            words = next(filter(None, met), "an index is out of range")
            cause = error or (BadIndexError(words) if met else None)
            with lock:
                exact = outline(op.name, "launch", _outputs(op))
                self._engine.core.resolve(check, exact, cause and Failure(cause, check))
                if self._engine.stopped is None:
                    self._engine.pump.run_now()

    def _faults_in(self, starts: list[int]) -> dict[int, tuple[int, int, int]]:
        faults, step = {}, self._step
        for run in np.split(starts, np.flatnonzero(np.diff(starts) != step) + 1) if starts else ():
            assert self._direct is not None
            words = np.empty((len(run), step // _WORD.itemsize), _WORD)
            view = self._direct._part(run[0], run[-1] + step, _WORD, words.shape, False)
            _wait(download(self._engine, view, words, self._engine.default))
            for start, (site, low, high, length) in zip(run, words[:, :4].tolist(), strict=True):
                if site:
                    faults[int(start)] = site, (high << 32) + low % 2**32, length
            if words.any():
                self._clear(view)
        return faults

    def _clear(self, view: View) -> None:
        engine = self._engine
        command = engine.core.queue(engine.copies.fill(view, b"\0"), engine.default)

        async def end() -> None:
            await engine.wait(command)

        _wait(end())
        if not command.succeeded:
            raise engine.error_of(command)


def index_checks_of(engine: Engine) -> IndexChecks:
    with lock:
        checks: IndexChecks = engine.index_checks or IndexChecks(engine)
        engine.index_checks = checks
    return checks


def _outputs(op: Op) -> list[tuple[Memory, int, int, int]]:
    return [(*place, WRITES | SPOILS) for *place, flags in op.uses() if flags & SPOILS]  # type: ignore[misc]


def _wait(work: Any) -> None:
    with PlainLoop() as loop:
        loop.run(work, float("inf"))
