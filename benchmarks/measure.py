"""Timing tools that all the benchmarks share."""

import asyncio
import contextlib
import dataclasses
import json
import statistics
import sys
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

Work = Callable[[], Awaitable[Any]]
failures: list[str] = []  # what `carrying_on` has caught


@dataclasses.dataclass
class Row:
    """One line of the table. `value` is ours over the peer's, or ours alone if there is none."""

    backend: str
    work: str
    ours: float
    unit: str
    peer: str = ""
    theirs: float | None = None
    at_most: float | None = None
    at_least: float | None = None

    @property
    def value(self) -> float:
        return self.ours if self.theirs is None else self.ours / self.theirs

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least

    def cells(self) -> list[str]:
        peer = "" if self.theirs is None else f"{self.peer}: {figure(self.theirs)}"
        ratio = "" if self.theirs is None else f"{self.value:.2f}"
        target = ""
        if self.met is not None:
            bound = f"≥ {self.at_least:g}" if self.at_most is None else f"≤ {self.at_most:g}"
            target = f"{bound}, {'met' if self.met else 'MISSED'}"
        return [self.backend, self.work, f"{figure(self.ours)} {self.unit}", peer, ratio, target]

    def as_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "met": self.met}

    def announce(self) -> None:
        """At once, so that a run that is cut short still tells what it found."""
        print(*self.cells(), sep="  ", file=sys.stderr, flush=True)


def against(
    backend: str,
    work: str,
    unit: str,
    figures: dict[str, float],
    factor: float = 1,
    at_most: dict[str, float] | None = None,
    at_least: dict[str, float] | None = None,
) -> list[Row]:
    """A row for each peer among the figures, or one for "ours" alone. Targets are by peer."""
    theirs = {name: number * factor for name, number in figures.items()}
    ours, most, least = theirs.pop("ours"), at_most or {}, at_least or {}
    return [
        Row(backend, work, ours, unit, name, theirs.get(name), most.get(name), least.get(name))
        for name in theirs or [""]
    ]


@contextlib.contextmanager
def carrying_on(what: str) -> Iterator[None]:
    """Notes a failure, for the report and the exit status, and lets the other rows be measured."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        failures.append(f"{what}: {error!r}")


def print_table(rows: list[Row]) -> None:
    print("| backend | work | aiogpu | peer | ratio | target |\n|---|---|---|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(row.cells())} |")


def finish(report: dict[str, Any], rows: list[Row], saved: Path | None) -> int:
    """Saves the report with its rows, names what failed, and gives the exit status."""
    if saved:
        saved.parent.mkdir(parents=True, exist_ok=True)
        whole = {**report, "rows": [row.as_json() for row in rows]}
        saved.write_text(json.dumps(whole, indent=1) + "\n")
    for error in failures:
        print("failed:", error)
    return 1 if failures else 0


def figure(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def cpu_tick() -> float:
    """The step of `time.thread_time`. Some virtual machines count in 10 ms, whatever they claim."""
    steps = []
    for _ in range(3):
        before = time.thread_time()
        while (now := time.thread_time()) == before:
            pass
        steps.append(now - before)
    return min(steps)


async def interleave(
    rounds: int, each: int = 1, warm_ups: int = 2, /, **contenders: Work
) -> dict[str, float]:
    """Each contender's median seconds. They take turns, `each` runs at a time, after a warm-up."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for round_ in range(-warm_ups, rounds):
        for name, work in contenders.items():
            for _ in range(each):
                start = time.perf_counter()
                await work()
                if round_ >= 0:
                    samples[name].append(time.perf_counter() - start)
            await asyncio.sleep(0)
    return {name: statistics.median(times) for name, times in samples.items()}


class Heartbeat:
    """Sleeps a millisecond at a time, and notes the longest that the loop took to come back."""

    async def __aenter__(self) -> "Heartbeat":
        self.worst = 0.0
        self.restart()
        self._task = asyncio.create_task(self._beat())
        await asyncio.sleep(0)
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.sleep(0.003)  # so that it sees a stall at the very end
        self._task.cancel()

    def restart(self) -> None:
        """Leaves out the caller's own time since the last beat."""
        self._last = time.perf_counter()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(0.001)
            self.worst = max(self.worst, time.perf_counter() - self._last)
            self.restart()
