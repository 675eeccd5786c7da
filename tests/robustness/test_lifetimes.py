"""Makes many of every kind of object, drops them, and counts what is left."""

import asyncio
import contextlib
import gc
import os
import threading
import weakref
from collections import Counter

import anyio
import numpy as np
import pytest

import aiogpu
from aiogpu import _testing
from tests.conformance.core import has_command_buffers
from tests.kernels import broken, hold, kernel, source, unbuilt, until
from tests.robustness import errands

pytestmark = pytest.mark.anyio
MANY = 40


async def buffers(gpu, add, y):
    add(64, await gpu.array(np.arange(64, dtype="i4")), 1, 64)


async def views(gpu, add, y):
    (await gpu.empty(64, "i4")).reshape(8, 8)[2:4].view("u1").fill(1)


async def pinned_arrays(gpu, add, y):
    await y.read(out=await gpu.pinned(64, "i4"))


async def tasks(gpu, add, y):
    add(64, y, 1, 64)
    add(64, y, 1, 64).withdraw()
    gpu.fence()


async def streams_and_gates(gpu, add, y):
    async with gpu.stream(priority=1) as stream:
        gate = hold(stream)
        stream.after(add(64, y, 1, 64))
        stream.fence()
        gate.open()


async def abandoned_streams(gpu, add, y):
    with contextlib.suppress(KeyError):
        async with gpu.stream() as stream:
            hold(stream)
            add(64, y, 1, 64)
            raise KeyError


async def graphs(gpu, add, y):
    with gpu.record(native=has_command_buffers(gpu)) as graph:
        add(64, aiogpu.Slot("y", y), 1, 64)
    await graph.replay(y=await gpu.zeros(64, "i4"))


async def programs(gpu, add, y):
    await unbuilt(gpu, "add")(64, y, 1, 64)


async def withdrawn_programs(gpu, add, y):
    assert gpu.build(source(gpu.backend, "add")).withdraw()


async def modules(gpu, add, y):
    await gpu.link(gpu.compile(source(gpu.backend, "add")))


async def large_transfers(gpu, add, y):
    await errands.large_transfers(gpu)


async def cancelled_reads(gpu, add, y):
    async with gpu.stream() as stream, anyio.create_task_group() as group:
        hold(stream)
        group.start_soon(y.read)
        await until(lambda: gpu.statistics().queued)
        group.cancel_scope.cancel()


async def traces(gpu, add, y):
    async with gpu.trace():
        await add(64, y, 1, 64)


KINDS = [
    buffers,
    views,
    pinned_arrays,
    tasks,
    streams_and_gates,
    abandoned_streams,
    graphs,
    programs,
    withdrawn_programs,
    modules,
    large_transfers,
    cancelled_reads,
    traces,
]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("make", KINDS)
async def test_dropped_objects_leave_nothing(tap, selector, make, anyio_backend):
    async with aiogpu.open(selector) as gpu:
        add, y = await kernel(gpu, "add"), await gpu.zeros(64, "i4")

        async def count_after(times):
            for _ in range(times):
                await make(gpu, add, y)
                await gpu.fence()
            for _ in range(2):  # objects first, then the memory that they held
                left = _testing.live_objects()
                in_use = gpu.statistics().bytes_in_use
            assert in_use == y.nbytes
            return left + Counter({f"driver's {k}": n for k, n in tap.objects().items()})

        def grown(after):
            # Pools and caches settle at a few more or less; a leak is one for each.
            return {kind: n for kind, n in (after - before).items() if n >= MANY // 2}

        before = await count_after(MANY // 2)
        if grown(await count_after(MANY)):
            await anyio.sleep(0.5)  # releases and cancelled builds end on threads
            assert not grown(await count_after(0))


async def test_closed_devices_leave_nothing(tap, selector):
    async def use():
        async with aiogpu.open(selector) as gpu:
            for errand in errands.ALL:
                await errand(gpu)
        return _testing.watch(gpu)

    def is_gone():
        gc.collect()
        return all(freed() for freed in watched) and _testing.device_threads() <= earlier

    earlier, watched = _testing.device_threads(), [await use()]
    await until(is_gone)
    descriptors = len(os.listdir("/proc/self/fd"))
    watched += [await use() for _ in range(4)]
    await until(is_gone)
    # On a busy machine a further build worker may have started, which leaves when it is idle.
    await until(lambda: len(os.listdir("/proc/self/fd")) <= descriptors)
    assert len(os.listdir("/proc/self/fd")) <= descriptors


async def test_a_pinned_array_outlives_its_device(tap, selector):
    async with aiogpu.open(selector) as gpu:
        part = (await gpu.pinned(1 << 20, "i4"))[1000:]
        await (await gpu.array(np.arange(part.size, dtype="i4"))).read(out=part)
    del gpu
    gc.collect()
    part += 1
    assert np.array_equal(part, np.arange(part.size) + 1)
    assert tap.allocated >= part.nbytes
    del part
    assert not tap.leaked()


async def test_a_pinned_array_does_not_keep_the_device(selector):
    """The collector can't see through an array, so a cycle that way would last for good."""
    async with aiogpu.open(selector) as gpu:
        array = await gpu.pinned(64, "i4")
    freed = _testing.watch(gpu)
    del gpu
    with anyio.fail_after(10):
        await until(lambda: gc.collect() < 0 or freed())
    array[:] = 7
    assert array.sum() == 7 * 64


async def test_an_unclosed_device_warns_and_is_freed(tap, selector):
    gpu = await aiogpu.open(selector)
    for errand in errands.ALL:
        await errand(gpu)
    # A long batch that comes again is kept by the backend, and must not keep the device.
    y = await gpu.zeros(64, "i4")
    with gpu.record() as graph:
        y.fill(1)
    for _ in range(4):
        await gpu.fence()
        for _ in range(40):
            graph.replay()
    await gpu.fence()
    freed = _testing.watch(gpu)
    with pytest.warns(ResourceWarning, match="unclosed aiogpu device"), anyio.fail_after(10):
        del gpu, graph, y
        await until(lambda: gc.collect() < 0 or freed())
    assert not tap.leaked()


async def test_buffers_work_without_the_device_object(selector):
    gpu = await aiogpu.open(selector)
    y, close = await gpu.zeros(4, "i4"), weakref.ref(gpu)
    freed = _testing.watch(gpu)
    del gpu
    gc.collect()
    assert close() is None
    y.fill(2)
    assert (await y.read() == 2).all()
    with pytest.warns(ResourceWarning):
        del y
        await until(lambda: gc.collect() < 0 or freed())


async def test_objects_can_be_dropped_on_any_thread(gpu):
    add = await kernel(gpu, "add")
    y = await gpu.zeros(64, "i4")
    things = [await gpu.zeros(64, "i4") for _ in range(500)]
    things += [add(64, buffer, 1, 64) for buffer in things]
    things += [await gpu.pinned(64, "i4"), await kernel(gpu, "axpy")]
    dropper = threading.Thread(target=things.clear)
    dropper.start()
    for _ in range(200):
        add(64, y, 1, 64)
        await gpu.zeros(64, "i4")
    await until(lambda: not dropper.is_alive())
    assert (await y.read() == 200).all()
    await gpu.fence()
    assert gpu.statistics().bytes_in_use == y.nbytes


async def test_objects_can_be_dropped_after_closing(tap, selector):
    async with aiogpu.open(selector) as gpu:
        add, y = await kernel(gpu, "add"), await gpu.zeros(64, "i4")
        with gpu.record() as graph:
            add(64, y, 1, 64)
        task = graph.replay()
    assert not tap.leaked()
    calls = tap.calls.copy()
    assert "closed" in repr(gpu) and "done" in repr(task)
    del gpu, add, y, graph, task
    gc.collect()
    assert tap.calls == calls


@pytest.mark.parametrize("failure", ["argument", "build", "withdrawal"])
async def test_failed_work_does_not_keep_its_buffers(gpu, failure):
    async def request():
        x, y = await gpu.empty(64, "i4"), await gpu.zeros(64, "i4")
        with pytest.raises(aiogpu.Error):
            if failure == "argument":
                await unbuilt(gpu, "add")(64, y, 2.5, 64)
            elif failure == "build":
                (add := broken(gpu))(64, y, 1, 64)
                try:
                    await add
                finally:
                    await gpu.fence()
            else:
                x.fill(1).withdraw()
                await y.copy_from(x)

    await request()
    await gpu.fence()
    gc.collect()
    assert gpu.statistics().bytes_in_use == 0


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_finished_task_is_not_kept(gpu):
    await gpu.empty(64, "i4")
    await asyncio.create_task(gpu.empty(64, "i4"))
    await anyio.lowlevel.checkpoint()
    gc.collect()
    assert gpu.statistics().bytes_in_use == 0


async def test_an_unseen_failure_reaches_the_log_and_then_closing(selector, logs):
    def reports():
        return [event for event in logs if event["event"] == "work failed and nothing awaited it"]

    with pytest.raises(aiogpu.ArgumentError):
        async with aiogpu.open(selector) as gpu:
            y = await gpu.zeros(64, "i4")
            unbuilt(gpu, "add")(64, y, 2.5, 64)
            await until(reports)
    (report,) = reports()
    assert "2.5" in report["error"]


async def test_a_failure_is_logged_when_an_exception_hides_it(selector, logs):
    with pytest.raises(KeyError):
        async with aiogpu.open(selector) as gpu, gpu.stream():
            y = await gpu.zeros(64, "i4")
            task = unbuilt(gpu, "add")(64, y, 2.5, 64)
            await until(task.done)
            raise KeyError
    assert [e["error"][:13] for e in logs if e["log_level"] == "error"] == ["ArgumentError"]


async def test_the_loop_makes_no_call_that_waits_or_frees(tap, selector):
    async with aiogpu.open(selector) as gpu:
        for errand in errands.ALL:
            await errand(gpu)
            gc.collect()
    words = ("Wait", "Finish", "Release", "Destroy", "Free", "Build", "Pipelines")
    words += ("Synchronize", "Module")
    allowed = {"clReleaseEvent", "clEnqueueMarkerWithWaitList"}  # of ended work; only enqueues
    assert tap.calls
    assert {name for name in tap.on_loop if any(word in name for word in words)} <= allowed
