"""Whether ten times as much work costs the loop about ten times as much."""

import gc
import statistics
import time
from collections.abc import AsyncIterator

import aiogpu
from benchmarks.measure import Row, cpu_tick
from benchmarks.peers import Peers
from benchmarks.scale_work import KINDS, Kind, Tools
from benchmarks.workloads import check

SIZE = 1000
SAMPLE_SECONDS = 2  # work that mostly waits would take too long to outlast a coarse clock


async def scale(gpu: aiogpu.Device, peers: Peers, size: int = SIZE) -> AsyncIterator[Row]:
    tools = await Tools.make(gpu)
    tick = cpu_tick()
    least = max(10 * tick, 0.005)
    if tick > 1e-4:
        yield Row(gpu.backend, "the CPU clock is coarse: a tick", tick * 1e3, "ms")
    for work, kind in KINDS.items():
        await _run(tools, kind, size)
        pairs = [[await _sample(tools, kind, n, least) for n in (size, 10 * size)] for _ in "123"]
        few, many = (statistics.median(times) * 1e3 for times in zip(*pairs, strict=True))
        label = f"the loop's CPU for {10 * size:,} {work}"
        yield Row(gpu.backend, label, many, "ms", f"for {size:,}", few, at_most=15)


async def _sample(tools: Tools, kind: Kind, size: int, least: float) -> float:
    """The mean of as many runs as the clock needs."""
    gc.collect()
    times: list[float] = []
    end = time.perf_counter() + SAMPLE_SECONDS
    while not any(times) or (sum(times) < least and time.perf_counter() < end):
        times.append(await _run(tools, kind, size))
    return statistics.mean(times)


async def _run(tools: Tools, kind: Kind, size: int) -> float:
    await tools.gpu.fence()
    start = time.thread_time()
    results = await kind(tools, size)
    await tools.gpu.fence()
    seconds = time.thread_time() - start
    for actual, expected in results:
        check(await actual.read() if isinstance(actual, aiogpu.Buffer) else actual, expected)
    return seconds
