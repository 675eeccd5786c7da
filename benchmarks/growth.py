"""How costs grow with the amount of work, and what is spent when there is none."""

import asyncio
import ctypes
import gc
import statistics
import time
from collections.abc import AsyncIterator
from pathlib import Path

import numpy as np

import aiogpu
from benchmarks.measure import Row
from benchmarks.peers import Peers, PyOpenCLSpinners
from benchmarks.workloads import N, Spinner, build, check


def resident_bytes() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


async def backlog(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    axpy, x = await build(gpu, "axpy"), await gpu.array(np.ones(N, "f4"))
    seconds, size = {}, {}
    for count in (100_000, 1_000_000):
        y, gate = await gpu.zeros(N, "f4"), aiogpu.Gate()
        await gpu.fence()
        before = resident_bytes()
        async with gpu.stream() as stream:
            stream.after(gate)
            start = time.perf_counter()
            for _ in range(count):
                axpy(N, x, y, 1.0)
            queueing = time.perf_counter() - start
            size[count] = (resident_bytes() - before) / count
            start = time.perf_counter()
            gate.open()
        seconds[count] = (queueing + time.perf_counter() - start) * 1e6 / count
        check(await y.read(), count)
    for what, values, unit in (("time", seconds, "µs"), ("memory", size, "bytes")):
        work = f"{what} for each of 1,000,000 queued launches"
        yield Row(gpu.backend, work, values[10**6], unit, "of 100,000", values[10**5], at_most=1.5)
    yield Row(gpu.backend, work, size[10**6], "bytes", at_most=500)


async def crowds(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    axpy, x = await build(gpu, "axpy"), await gpu.array(np.ones(N, "f4"))

    async def with_buffers(count: int) -> float:
        """Each buffer in turn gets a launch."""
        ys = [await gpu.zeros(N, "f4") for _ in range(count)]
        times = []
        for _ in range(3):
            await gpu.fence()
            start = time.perf_counter()
            for y in ys:
                axpy(N, x, y, 1.0)
            await gpu.fence()
            times.append((time.perf_counter() - start) / count)
        check(np.array([await y.read() for y in ys[:: count // 50]]), 3)
        return statistics.median(times)

    async def with_streams(count: int) -> float:
        """Each stream is opened, waits with one launch until all do, and is left."""
        ys, gate = [await gpu.zeros(N, "f4") for _ in range(count)], aiogpu.Gate()

        async def wait(y: aiogpu.Buffer) -> None:
            async with gpu.stream() as stream:
                stream.after(gate)
                axpy(N, x, y, 1.0)

        await gpu.fence()
        start = time.perf_counter()
        tasks = [asyncio.create_task(wait(y)) for y in ys]
        await asyncio.sleep(0)
        gate.open()
        await asyncio.gather(*tasks)
        seconds = time.perf_counter() - start
        check(np.array([await y.read() for y in ys[:: count // 50]]), 1)
        return seconds / count

    for work, run in (("live buffers", with_buffers), ("waiting streams", with_streams)):
        # As many operations on both sides, so that each bears its share of the collector's work.
        pairs = [
            (statistics.mean([await run(1000) for _ in range(10)]), await run(10_000))
            for _ in range(3)
        ]
        few, many = (statistics.median(times) * 1e6 for times in zip(*pairs, strict=True))
        work = f"an operation among 10,000 {work}"
        yield Row(gpu.backend, work, many, "µs", "among 1,000", few, at_most=1.5)


async def idle(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    slow = await Spinner.make(gpu, 0.7)

    async def share() -> float:
        """Percent of a core, over half a second."""
        await asyncio.sleep(0.02)
        wall, cpu = time.perf_counter(), time.process_time()
        await asyncio.sleep(0.5)
        return 100 * (time.process_time() - cpu) / (time.perf_counter() - wall)

    yield Row(gpu.backend, "CPU when idle", await share(), "% of a core", at_most=1)
    task = slow.launch()
    waiting = await share()
    await task
    await slow.verify()
    if gpu.info.kind == "cpu":
        yield Row(gpu.backend, "CPU while waiting, with the kernel's own", waiting, "% of a core")
        return
    alone = 0.0
    if gpu.backend == "opencl" and peers.pyopencl:
        # The driver by itself, which may keep a core busy: a kernel runs, and nothing waits for it.
        theirs = PyOpenCLSpinners(peers.pyopencl, 1, 0.7)
        theirs.start(1)
        alone = await share()
        theirs.verify()
    work = f"CPU added by waiting (less {alone:.0f}% that the driver burns)"
    yield Row(gpu.backend, work, waiting - alone, "% of a core", at_most=5)
