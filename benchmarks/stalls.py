"""The longest wait of a 1 ms heartbeat, during all that freezes the usual bindings."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from functools import partial

import numpy as np

import aiogpu
from aiogpu._testing import trim
from benchmarks.measure import Heartbeat, Row
from benchmarks.peers import Peers
from benchmarks.workloads import N, Spinner, build, check, entry, source_of


def fresh_source(gpu: aiogpu.Device) -> str:
    """An `axpy` that no cache has seen."""
    source = source_of(gpu, "axpy")
    return source.replace("a * x[i]", f"(a == {random.randrange(2, 2**24)}.0f ? 0.0f : a) * x[i]")


def stall_row(gpu: aiogpu.Device, work: str, heartbeat: Heartbeat) -> Row:
    return Row(gpu.backend, f"worst stall: {work}", heartbeat.worst * 1e3, "ms", at_most=5)


async def stalls(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    axpy, slow = await build(gpu, "axpy"), await Spinner.make(gpu, 1.0)
    x, y = await gpu.array(np.ones(N, "f4")), await gpu.zeros(N, "f4")
    host = np.random.default_rng(0).integers(0, 2**32, 64 << 20, dtype="u4")
    results, row = [], partial(stall_row, gpu)

    async def cold_build() -> None:
        program = gpu.build(fresh_source(gpu))
        await program[entry(gpu, "axpy")](N, x, y, 1.0)

    async with Heartbeat() as heartbeat:
        await cold_build()
    yield row("a cold build", heartbeat)

    async with Heartbeat() as heartbeat:
        big = await gpu.array(host)
        results.append(await big.read())
    yield row("256 MiB up and down", heartbeat)
    check(results.pop(), host)

    async with Heartbeat() as heartbeat:
        slow.launch()
        await asyncio.sleep(0.01)
        start = time.perf_counter()
        for _ in range(5000):
            axpy(N, x, y, 1.0)
        queueing = time.perf_counter() - start
        heartbeat.restart()
        await gpu.fence()
    yield row("5,000 launches behind a 1 s kernel", heartbeat)
    yield Row(gpu.backend, "the caller's loop of those launches", queueing * 1e3, "ms")

    out = np.empty_like(host)
    async with Heartbeat() as heartbeat:
        slow.launch()
        for buffer, target, seconds in ((slow.buffer, None, 0.02), (big, out, 0.003)):
            try:
                await asyncio.wait_for(buffer.read(target), seconds)
            except TimeoutError:
                continue
            raise AssertionError("the read ended before its timeout")
        await gpu.fence()
    yield row("a timeout in mid-read", heartbeat)

    unwanted = [await gpu.build(fresh_source(gpu)), await gpu.pinned(64 << 20, "u1")]
    async with Heartbeat() as heartbeat:
        slow.launch()
        big.fill(1)
        await asyncio.sleep(0.01)
        del big, buffer
        # Memory that goes back to the driver while a kernel runs is the harder case.
        spare = await gpu.empty(40 << 20, "u1")
        del spare
        gpu.statistics()
        trim(gpu)
        await asyncio.sleep(0.01)
        axpy(N, x, y, 1.0)
        await asyncio.sleep(0.01)
        unwanted.clear()
        gpu.statistics()
        trim(gpu)
        await asyncio.sleep(0.01)
        await axpy(N, x, y, 1.0)
    yield row("dropping buffers in use, and a program", heartbeat)

    async with Heartbeat() as heartbeat:
        slow.launch()
        building = asyncio.create_task(cold_build())
        while not building.done():
            async with gpu.stream(priority=1):
                axpy(N, x, await gpu.zeros(N, "f4"), 1.0)
                await asyncio.wait([building], timeout=0.05)
        await building
    yield row("a cold build beside a 1 s kernel", heartbeat)
    check(await y.read(), 5004)
    await slow.verify()
