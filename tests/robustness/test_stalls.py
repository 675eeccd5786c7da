"""Work that seems never to end, and devices that are lost while everything waits."""

import gc

import anyio
import numpy as np
import pytest

import aiogpu
from aiogpu import _testing
from aiogpu._testing import Calls
from tests.kernels import hold, kernel, until
from tests.robustness.errands import LARGE, launches

pytestmark = pytest.mark.anyio


async def expect(kind, awaitable, seen):
    with pytest.raises(kind):
        await awaitable
    seen.append(awaitable)


async def releases_done(gpu):
    gc.collect()
    await _testing.releases_done(gpu)


async def test_a_timeout_fires_while_the_kernel_runs(tap, selector):
    async with aiogpu.open(selector) as gpu:
        add, y = await kernel(gpu, "add"), await gpu.zeros(64, "i4")
        await gpu.fence()
        tap.stall()
        # The work can't end before the timeout has fired, so returning at all is the proof.
        with pytest.raises(TimeoutError), anyio.fail_after(0.02):
            task = add(64, y, 5, 64)
            await y.read()
        assert not task.done()
        tap.resume()
        assert (await y.read() == 5).all()


@pytest.mark.parametrize("size", [64, LARGE])
async def test_a_cancelled_read_leaves_its_array_and_the_next_read_alone(tap, selector, size):
    async with aiogpu.open(selector) as gpu:
        a, b = await gpu.array(np.full(size, 1, "i4")), await gpu.array(np.full(size, 2, "i4"))
        out = np.zeros(size, "i4")
        await gpu.fence()
        tap.stall()
        async with anyio.create_task_group() as group:
            group.start_soon(a.read, out)
            await until(lambda: gpu.statistics().in_flight)
            group.cancel_scope.cancel()
        a.release()
        async with anyio.create_task_group() as group:
            group.start_soon(b.read, second := np.zeros(size, "i4"))
            await anyio.wait_all_tasks_blocked()
            tap.resume()
        await gpu.fence()
        assert (second == 2).all()
        assert not out.any()


@pytest.mark.parametrize("size", [64, LARGE])
async def test_memory_is_not_reused_or_freed_under_running_work(tap, selector, size):
    async with aiogpu.open(selector) as gpu:
        a, b = await gpu.array(np.full(size, 3, "i4")), await gpu.empty(size, "i4")
        await gpu.fence()
        memory = _testing.memory_of(a)
        tap.stall()
        task = b.copy_from(a)
        del a
        await until(lambda: task.status == "running")
        others = [await gpu.empty(size, "i4") for _ in range(4)]
        assert memory not in [_testing.memory_of(other) for other in others]
        assert gpu.statistics().bytes_in_use == 6 * b.nbytes
        tap.resume()
        assert (await b.read() == 3).all()
        assert gpu.statistics().bytes_in_use == 5 * b.nbytes


async def test_closing_gives_up_on_work_that_never_ends(tap, selector, logs):
    gpu = await aiogpu.open(selector, close_timeout=0.05)
    add, y = await kernel(gpu, "add"), await gpu.zeros(64, "i4")
    await gpu.fence()
    tap.stall()
    task, seen = add(64, y, 1, 64), []
    await until(lambda: task.status == "running")
    with anyio.fail_after(30):
        async with anyio.create_task_group() as group:
            for awaitable in (task, gpu.fence()):
                group.start_soon(expect, aiogpu.DeviceLostError, awaitable, seen)
            await gpu.aclose()
    assert len(seen) == 2
    assert "closing gave up on work that did not end" in [event["event"] for event in logs]
    with pytest.raises(aiogpu.ClosedError):
        await y.read()


async def test_closing_gives_up_on_a_gate_that_never_opens(selector, logs):
    gpu = await aiogpu.open(selector, close_timeout=0.05)
    y = await gpu.zeros(64, "i4")
    with pytest.raises(aiogpu.ClosedError), anyio.fail_after(30):
        async with gpu.stream() as stream:
            hold(stream)
            task = y.fill(1)
            await gpu.aclose()
            y.fill(2)
    assert task.status == "withdrawn"


@pytest.mark.parametrize("why", ["closed", "failed wait"])
async def test_nothing_is_freed_under_work_that_was_given_up(tap, selector, why, logs):
    gpu = await aiogpu.open(selector, close_timeout=0.05)
    add, y = await kernel(gpu, "add"), await gpu.zeros(64, "i4")
    await add(64, y, 1, 64)
    await releases_done(gpu)
    tap.stall()
    task = add(64, y, 1, 64)
    await until(lambda: task.status == "running")
    del add, y
    await releases_done(gpu)
    before = tap.objects()
    if why == "failed wait":
        await gpu.empty(1, "i4")
        tap.fail_next(Calls.POLL, "refused")
        _testing.poll(gpu)
        await until(task.done)
        await releases_done(gpu)
    idles = tap.count(Calls.IDLE)
    await gpu.aclose()
    if gpu.backend != "opencl":  # OpenCL's waiter can't be called back, so it gets no further
        await until(lambda: tap.count(Calls.IDLE) > idles)
    assert task.status == "failed"
    assert all(tap.live[kind] >= count for kind, count in before.items())


async def test_awaits_end_when_a_stuck_device_is_left_by_an_exception(tap, selector, logs):
    with pytest.raises(KeyError):
        async with aiogpu.open(selector, close_timeout=0.05) as gpu:
            y = await gpu.zeros(64, "i4")
            await gpu.fence()
            tap.stall()
            task = y.fill(1)
            await until(lambda: task.status == "running")
            raise KeyError
    with pytest.raises(aiogpu.DeviceLostError), anyio.fail_after(10):
        await task


async def test_a_loss_ends_every_kind_of_wait(tap, selector, logs):
    async with aiogpu.open(selector, memory_limit=8 << 20, max_queued=40) as gpu:
        add = await kernel(gpu, "add")
        y, large = await gpu.zeros(64, "i4"), await gpu.zeros(LARGE, "i4")
        pinned, ballast = await gpu.pinned(LARGE, "i4"), await gpu.empty(6 << 20, "u1")
        with gpu.record() as graph:
            add(64, y, 1, 64)
        await gpu.fence()
        tap.stall()

        async def gated():
            async with gpu.stream() as stream:
                hold(stream)
                y.fill(0)

        ballast.fill(0)
        del ballast
        large.fill(1)
        waits = [add(64, y, 1, 64) for _ in range(21)]
        waits += [graph.replay(), y.read(), large.read(), large.write(pinned), gpu.fence()]
        waits += [gpu.drain(), gpu.empty(6 << 20, "u1"), gated()]
        seen = []
        with anyio.fail_after(30):
            async with anyio.create_task_group() as group:
                for awaitable in waits:
                    group.start_soon(expect, aiogpu.DeviceLostError, awaitable, seen)
                await anyio.wait_all_tasks_blocked()
                assert not seen
                tap.fail_next(Calls.POLL + Calls.WAIT, "lost")
                tap.resume()
        assert len(seen) == len(waits)
        for call in (gpu.fence, lambda: y.fill(0), lambda: add(64, y, 1, 64), graph.replay):
            with pytest.raises(aiogpu.DeviceLostError):
                call()
    assert [event["event"] for event in logs].count("device lost") == 1
    tap.reset()
    async with aiogpu.open(selector) as gpu:
        await launches(gpu)


async def test_a_loss_fails_what_waits_on_another_device(tap, selector, logs):
    async with aiogpu.open(selector) as first, aiogpu.open(selector) as second:
        a, b = await first.zeros(64, "i4"), await second.zeros(64, "i4")
        await first.fence()
        await second.fence()
        tap.fail_next(Calls.FLUSH, "lost")
        with pytest.raises(aiogpu.Error) as caught:
            async with second.stream() as stream:
                stream.after(a.fill(1))
                b.fill(2)
        tap.reset()
        assert aiogpu.DeviceLostError in (caught.type, type(caught.value.__cause__))
        await launches(second)
