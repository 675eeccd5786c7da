"""The longest wait of a 1 ms heartbeat, while the runtime has a great deal to do at once."""

import asyncio
import contextlib
import json
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

import numpy as np

import aiogpu
from benchmarks.measure import Heartbeat, Row
from benchmarks.peers import Peers
from benchmarks.stalls import stall_row
from benchmarks.workloads import N, build, check

COMMANDS = 1_000_000
EVENTS = 80_000


class LeaveError(Exception):
    pass


async def long_stalls(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    yield stall_row(gpu, "withdrawing a million commands", await _withdrawing(gpu))
    yield stall_row(gpu, "closing on a million gated commands", await _closing(gpu.info))
    yield stall_row(gpu, "saving a trace of 80,000 events", await _saving(gpu))


async def _withdrawing(gpu: aiogpu.Device) -> Heartbeat:
    axpy, x, y = await _arguments(gpu)
    gate = aiogpu.Gate()
    async with Heartbeat() as heartbeat:
        with contextlib.suppress(LeaveError):
            async with gpu.stream() as stream:
                stream.after(gate)
                last = _launch(axpy, x, y, COMMANDS)
                heartbeat.restart()
                raise LeaveError
        gate.open()
        await gpu.fence()
        await _quiet()
    check(await y.read(), 0)
    if last.status != "withdrawn" or gpu.statistics().queued:
        raise AssertionError(f"the last command is {last.status}: {gpu.statistics()}")
    return heartbeat


async def _closing(info: aiogpu.DeviceInfo) -> Heartbeat:
    """The stream is another task's, so that it is the closing that finds the commands."""
    queued: asyncio.Future[aiogpu.Task] = asyncio.Future()

    async def hold(gpu: aiogpu.Device) -> None:
        axpy, x, y = await _arguments(gpu)
        async with gpu.stream() as stream:
            stream.after(gate := aiogpu.Gate())
            queued.set_result(_launch(axpy, x, y, COMMANDS))
        del gate  # kept until here, shut

    async with contextlib.AsyncExitStack() as stack:
        with contextlib.suppress(LeaveError):
            async with aiogpu.open(info) as gpu:
                holder = asyncio.create_task(hold(gpu))
                await asyncio.wait([queued, holder], return_when=asyncio.FIRST_COMPLETED)
                if holder.done():
                    holder.result()
                heartbeat = await stack.enter_async_context(Heartbeat())
                raise LeaveError
        with contextlib.suppress(aiogpu.ClosedError, aiogpu.WithdrawnError):
            await holder
        await _quiet()
    if (status := queued.result().status) not in ("withdrawn", "failed"):
        raise AssertionError(f"the last command is {status}")
    return heartbeat


async def _saving(gpu: aiogpu.Device) -> Heartbeat:
    axpy, x, y = await _arguments(gpu)
    async with gpu.trace() as trace:
        for _ in range(EVENTS // 1000):
            _launch(axpy, x, y, 1000)
            await gpu.drain()
    check(await y.read(), EVENTS // 1000 * sum(number % 7 for number in range(1000)))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        async with Heartbeat() as heartbeat:
            await asyncio.to_thread(trace.save, path)
        events = json.loads(path.read_text())["traceEvents"]
    check(sum(event["ph"] == "X" and event["name"] == axpy.name for event in events), EVENTS)
    return heartbeat


async def _arguments(gpu: aiogpu.Device) -> tuple[aiogpu.Kernel, aiogpu.Buffer, aiogpu.Buffer]:
    axpy = await build(gpu, "axpy")
    x, y = await gpu.array(np.ones(N, "f4")), await gpu.zeros(N, "f4")
    await axpy(N, x, y, 0.0)
    return axpy, x, y


def _launch(axpy: aiogpu.Kernel, x: aiogpu.Buffer, y: aiogpu.Buffer, count: int) -> aiogpu.Task:
    for number in range(count):
        task = axpy(N, x, y, float(number % 7))
    return task


async def _quiet() -> None:
    """Waits for the process to come to rest, so that work which was put off is timed too."""
    for _ in range(50):
        before = time.process_time()
        await asyncio.sleep(0.1)
        if time.process_time() - before < 0.03:
            return
