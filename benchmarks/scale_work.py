"""Kinds of work whose bookkeeping could grow faster than their size.

Each takes the size, and returns buffers or arrays with what they should hold once its work is done.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from structlog.testing import capture_logs

import aiogpu
from benchmarks.workloads import build, entry

Results = list[tuple[Any, Any]]
BROKEN = {
    "opencl": "kernel void broken(global float *y) { y[0] = undeclared; }",
    "vulkan": "#version 450\nlayout(local_size_x = 1) in;\nvoid main() { undeclared = 1; }",
    "cuda": "__global__ void broken(float *y) { y[0] = undeclared; }",
}


@dataclass
class Tools:
    gpu: aiogpu.Device
    axpy: aiogpu.Kernel
    width: int  # floats in a row: whole work-groups, and aligned for a kernel's argument
    ones: aiogpu.Buffer

    @classmethod
    async def make(cls, gpu: aiogpu.Device) -> "Tools":
        width = max(64, gpu.info.limits.alignment // 4)
        return cls(gpu, await build(gpu, "axpy"), width, await gpu.array(np.ones(width, "f4")))

    def zeros(self, rows: int = 1) -> Awaitable[aiogpu.Buffer]:
        return self.gpu.zeros((rows, self.width), "f4")

    def add(self, x: aiogpu.Buffer, y: aiogpu.Buffer, times: float = 1.0) -> aiogpu.Task:
        """Declares all of both buffers, and adds the first row of one to that of the other."""
        return self.axpy(self.width, x, y, times)

    def table(self, rows: int) -> Awaitable[aiogpu.Buffer]:
        return self.gpu.array(np.repeat(_numbers(rows), self.width, axis=1))


Kind = Callable[[Tools, int], Awaitable[Results]]
KINDS: dict[str, Kind] = {}


def _kind(work: str) -> Callable[[Kind], Kind]:
    return lambda function: KINDS.setdefault(work, function)


def _numbers(rows: int) -> np.ndarray:
    """A column that counts from 1."""
    return np.arange(1, rows + 1, dtype="f4")[:, None]


def _number_rows(table: aiogpu.Buffer) -> None:
    for row in range(table.shape[0]):
        table[row : row + 1].fill(row + 1)


async def _tasks(count: int, task: Callable[[int], Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*map(task, range(count)))


@_kind("rows, each written and then read with the whole")
async def growing_table(tools: Tools, size: int) -> Results:
    table, total = await tools.zeros(size), await tools.zeros()
    for row in range(size):
        table[row : row + 1].fill(row + 1)
        tools.add(table, total)
        if row % 8 == 0:
            await asyncio.sleep(0)
            await tools.gpu.drain()
    return [(table, _numbers(size)), (total, size)]


@_kind("rows written, then as many reads of the whole")
async def finished_table(tools: Tools, size: int) -> Results:
    table, total = await tools.zeros(size), await tools.zeros()
    _number_rows(table)
    for _ in range(size):
        tools.add(table, total)
    return [(table, _numbers(size)), (total, size)]


@_kind("streams that copy a row and read the whole")
async def lookups(tools: Tools, size: int) -> Results:
    table = (await tools.table(size)).readonly()

    async def look_up(row: int) -> np.ndarray:
        async with tools.gpu.stream():
            own = await tools.gpu.empty((1, tools.width), "f4")
            own.copy_from(table[row : row + 1])
            tools.add(table, own)
            return await own.read()

    return [(await _tasks(size, look_up), _numbers(size)[:, None] + 1)]


@_kind("streams that read one buffer")
async def readers(tools: Tools, size: int) -> Results:
    table = (await tools.table(size)).readonly()

    async def read(number: int) -> np.ndarray:
        async with tools.gpu.stream():
            own = await tools.zeros()
            tools.add(table, own, number + 1.0)
            return await own.read()

    return [(await _tasks(size, read), _numbers(size)[:, None])]


@_kind("tasks that launch and await a fence")
async def fences(tools: Tools, size: int) -> Results:
    total = await tools.zeros()

    async def launch(_: int) -> None:
        tools.add(tools.ones, total)
        await tools.gpu.fence()

    await _tasks(size, launch)
    return [(total, size)]


@_kind("streams of rising priority on one buffer")
async def rising_priorities(tools: Tools, size: int) -> Results:
    total = await tools.zeros()

    async def launch(number: int) -> None:
        async with tools.gpu.stream(priority=number // 8):
            await tools.add(tools.ones, total)

    await _tasks(size, launch)
    return [(total, size)]


@_kind("streams, each of its own priority")
async def distinct_priorities(tools: Tools, size: int) -> Results:
    async def launch(number: int) -> aiogpu.Buffer:
        async with tools.gpu.stream(priority=-number):
            own = await tools.zeros()
            await tools.add(tools.ones, own, float(number))
            return own

    buffers = await _tasks(size, launch)
    return [(buffers[number], number) for number in _some(size)]


@_kind("rows given to a kernel whose build fails")
async def failures(tools: Tools, size: int) -> Results:
    gpu, table = tools.gpu, await tools.zeros(size)
    try:
        with capture_logs():
            broken = gpu.build(BROKEN[gpu.backend])[entry(gpu, "broken")]
            async with gpu.stream():
                for row in range(size):
                    last = broken(1, table[row : row + 1])
    except (aiogpu.BuildError, aiogpu.DependencyError):
        return [(last.status, "failed")]
    raise AssertionError("the stream raised nothing")


@_kind("small writes behind a gate")
async def gated_writes(tools: Tools, size: int) -> Results:
    table, gate = await tools.gpu.zeros((size, 1024), "f4"), aiogpu.Gate()
    host = np.arange(1024, dtype="f4")[None]
    async with tools.gpu.stream() as stream:
        stream.after(gate)
        for row in range(size):
            await table[row : row + 1].write(host)
        gate.open()
    return [(table, host)]


@_kind("calls of after in one stream")
async def afters(tools: Tools, size: int) -> Results:
    first, second = await tools.zeros(), await tools.zeros()
    async with tools.gpu.stream() as stream:
        for number in range(size):
            stream.after(first.fill(number + 1))
            second.fill(-number - 1)
    return [(first, size), (second, -size)]


@_kind("streams, each after a fence")
async def fenced_streams(tools: Tools, size: int) -> Results:
    shared = await tools.zeros()

    async def fill(number: int) -> None:
        async with tools.gpu.stream() as stream:
            stream.after(tools.gpu.fence())
            shared.fill(number + 1)

    await _tasks(size, fill)
    return [(shared, size)]


@_kind("fills of rows, withdrawn with one of the whole")
async def withdrawals(tools: Tools, size: int) -> Results:
    table, gate = await tools.zeros(size), aiogpu.Gate()
    with contextlib.suppress(InterruptedError):
        async with tools.gpu.stream() as stream:
            stream.after(gate)
            _number_rows(table)
            table.fill(-1)
            raise InterruptedError
    return [(table, 0)]


@_kind("launches on rows in a graph, replayed four times")
async def graph(tools: Tools, size: int) -> Results:
    table = await tools.zeros(size)
    with tools.gpu.record() as recorded:
        for row in range(size):
            tools.add(tools.ones, table[row : row + 1], row + 1.0)
    for _ in range(4):
        recorded.replay()
    return [(table, 4 * _numbers(size))]


@_kind("awaited fills of every other row of a new buffer")
async def sparse_fills(tools: Tools, size: int) -> Results:
    table = await tools.gpu.empty((2 * size, tools.width), "f4")
    for row in range(0, 2 * size, 2):
        await table[row : row + 1].fill(row)
    return [(table[2 * number : 2 * number + 1], 2 * number) for number in _some(size)]


@_kind("live buffers of many sizes")
async def buffers(tools: Tools, size: int) -> Results:
    live = [await tools.gpu.zeros(1 + number % 500, "f4") for number in range(size)]
    return [(live[number], 0) for number in _some(size)]


@_kind("live pinned arrays of many sizes")
async def pinned_arrays(tools: Tools, size: int) -> Results:
    live = [await tools.gpu.pinned(1 + number % 500, "f4") for number in range(size)]
    for number, array in enumerate(live):
        array[-1] = number
    return [([array[-1] for array in live], np.arange(size))]


def _some(size: int) -> range:
    """Reading every one back would take longer than the work."""
    return range(size - 1, -1, -max(size // 20, 1))
