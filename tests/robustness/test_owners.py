"""A device belongs to its process: any thread or loop may use it, or have one of its own."""

import asyncio
import gc
import signal
from concurrent.futures import ThreadPoolExecutor

import anyio
import anyio.to_thread
import numpy as np
import pytest

import aiogpu
from tests.conftest import LOOPS, SELECTORS
from tests.kernels import hold, kernel, source
from tests.robustness import errands


async def belongings(gpu):
    """Every way to use a device, as functions that are plain or give an awaitable."""
    add, y = await kernel(gpu, "add"), await gpu.zeros(64, "i4")
    with gpu.record() as graph:
        add(64, y, 1, 64)
    task = add(64, y, 1, 64)
    await task
    plain = [
        lambda: add(64, y, 1, 64),
        lambda: y.fill(1),
        lambda: y[:8].copy_from(y[8:16]),
        lambda: gpu.build(source(gpu.backend, "add")),
        gpu.fence,
        gpu.stream,
        gpu.record,
        gpu.statistics,
        graph.replay,
        task.withdraw,
    ]
    awaited = [
        y.read,
        lambda: y.write(np.zeros(64, "i4")),
        lambda: gpu.empty(64, "i4"),
        lambda: gpu.pinned(64, "i4"),
        lambda: task,
        lambda: add,
        gpu.drain,
    ]
    return y, plain, awaited


async def use_all(plain, awaited):
    for call in plain:
        call()
    for call in awaited:
        await call()


@pytest.mark.anyio
async def test_another_thread_or_loop_may_use_it(gpu):
    y, plain, awaited = await belongings(gpu)
    await anyio.to_thread.run_sync(lambda: [call() for call in plain])
    assert (await y.read() == 2).all()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, use_all(plain, awaited)).result()
    assert (await y.read() == 0).all()


@pytest.mark.anyio
async def test_a_gate_opens_from_another_thread(gpu):
    y = await gpu.zeros(4, "i4")
    async with gpu.stream() as stream:
        gate = hold(stream)
        y.fill(3)
        await anyio.to_thread.run_sync(gate.open)
    assert (await y.read() == 3).all()


def test_a_device_whose_loop_has_closed_works_on_and_is_freed(tap, selector, anyio_backend):
    async def leave_open():
        things = await belongings(await aiogpu.open(selector))
        things[0].fill(2)
        return things

    backend, options = anyio_backend
    things = anyio.run(leave_open, backend=backend, backend_options=options)
    assert (aiogpu.blocking(things[0].read()) == 2).all()
    anyio.run(use_all, *things[1:], backend=backend, backend_options=options)
    with pytest.warns(ResourceWarning, match="unclosed aiogpu device"):
        del things
        assert not tap.leaked()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_read_abandoned_on_a_closed_loop_is_collected_quietly(tap, selector):
    async def abandon():
        gpu = await aiogpu.open(selector)
        y = await gpu.zeros(64, "i4")
        async with gpu.stream() as stream:
            hold(stream)
            await gpu.fence()
            loop.call_later(0.01, loop.stop)
            await y.read()

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # asyncio's own word on the pending task
    task = loop.create_task(abandon())
    loop.run_forever()
    loop.close()
    with pytest.warns(ResourceWarning, match="unclosed aiogpu device") as warned:
        task.get_coro().close()  # as the collector would, but an error is raised here
        del task
        gc.collect()
        assert not tap.leaked()
    assert len(warned) == 1


@pytest.mark.anyio
async def test_several_devices_share_one_loop(tap):
    async def use(selector):
        async with aiogpu.open(selector) as gpu, anyio.create_task_group() as group:
            for errand in errands.ALL:
                group.start_soon(errand, gpu)
        closed.append(selector)

    closed = []
    async with anyio.create_task_group() as group:
        for selector in [*SELECTORS.values()] * 2:
            group.start_soon(use, selector)
    assert len(closed) == 2 * len(SELECTORS)


def test_several_loops_have_a_device_each(tap, selector):
    async def use():
        async with aiogpu.open(selector) as gpu:
            for errand in errands.ALL:
                await errand(gpu)
            return gpu.statistics().launches

    with ThreadPoolExecutor(len(LOOPS)) as pool:
        runs = [
            pool.submit(anyio.run, use, backend=backend, backend_options=options)
            for backend, options in (loop.values[0] for loop in LOOPS)
        ]
    (launches,) = {run.result() for run in runs}
    assert launches >= 3
