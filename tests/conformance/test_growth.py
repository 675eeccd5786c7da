"""Turns under a memory limit, very long tails, and what must not add up."""

import contextlib
import random

import anyio
import anyio.lowlevel
import pytest

import aiogpu
from aiogpu import _testing
from tests import kernels
from tests.conformance.core import frozen, holds, one_loop

pytestmark = pytest.mark.anyio

MIB = 1 << 20
LONG = 10_000  # commands: several slices


async def use_and_drop(gpu, size, served=None):
    (await gpu.empty(size, "u1"))[:1].fill(1)
    if served is not None:
        served.append(size)


async def test_waiters_for_memory_are_served_in_order(selector, anyio_backend):
    served = []
    async with aiogpu.open(selector, memory_limit=1000) as gpu, anyio.create_task_group() as group:
        with frozen(gpu):
            await use_and_drop(gpu, 600)
            group.start_soon(use_and_drop, gpu, 900, served)
            await kernels.until(lambda: _testing.activity(gpu).waiting_for_memory)
            group.start_soon(use_and_drop, gpu, 200, served)  # which would fit at once
            await anyio.wait_all_tasks_blocked()
            assert not served
    assert served == [900, 200]


async def test_a_waiter_behind_a_gate_does_not_keep_its_opener_waiting(selector, anyio_backend):
    async with aiogpu.open(selector, memory_limit=1000) as gpu, gpu.stream() as stream:
        gate = kernels.hold(stream)
        await use_and_drop(gpu, 600)
        async with anyio.create_task_group() as group:
            group.start_soon(gpu.empty, 900, "u1")
            await kernels.until(lambda: _testing.activity(gpu).waiting_for_memory)
            assert (await gpu.empty(200, "u1")).nbytes == 200
            gate.open()


@one_loop
async def test_a_return_wakes_only_the_waiters_that_it_has_room_for(selector, anyio_backend, logs):
    async with aiogpu.open(selector, memory_limit=1024) as gpu, anyio.create_task_group() as group:
        for _ in range(200):
            group.start_soon(use_and_drop, gpu, 256)
    assert 0 < sum(entry["event"] == "waiting for memory" for entry in logs) <= 200


@one_loop
async def test_pooled_memory_stays_near_the_limit_too(selector, anyio_backend):
    async def one(size):
        await use_and_drop(gpu, size)
        now = gpu.statistics()
        totals.append(now.bytes_in_use + now.bytes_pooled)

    totals, sizes = [], random.Random(1)
    async with aiogpu.open(selector, memory_limit=16 * MIB) as gpu:
        async with anyio.create_task_group() as group:
            for _ in range(150):
                group.start_soon(one, sizes.randrange(1, 2 * MIB))
        assert max(totals) <= 24 * MIB


@one_loop
async def test_streams_begun_inside_one_another_do_not_add_up(gpu):
    async def tick(left):
        async with gpu.stream():
            await y.fill(left)
            if left:
                group.start_soon(tick, left - 1)
            else:
                alive.append(_testing.live_objects()["StreamState"])

    y, alive = await gpu.zeros(4, "i4"), []
    for count in (5, 200):
        async with anyio.create_task_group() as group:
            group.start_soon(tick, count)
    assert alive[1] <= alive[0] + 5


async def test_a_long_tail_is_withdrawn_in_slices_and_none_of_it_starts(gpu):
    async def look():
        while not backlogs or backlogs[-1]:
            backlogs.append(gpu.statistics().queued)
            gate.open()
            await anyio.lowlevel.checkpoint()

    y, backlogs = await gpu.zeros(4, "i4"), []
    async with anyio.create_task_group() as group:
        with contextlib.suppress(KeyError):
            async with gpu.stream() as stream:
                gate = kernels.hold(stream)
                tasks = [y.fill(1) for _ in range(LONG)]
                group.start_soon(look)
                raise KeyError
        assert {task.status for task in tasks} == {"withdrawn"}
    assert any(0 < backlog < LONG for backlog in backlogs)
    assert await holds(y, 0)


async def test_closing_on_a_long_backlog_withdraws_all_of_it(selector, anyio_backend):
    gpu = await aiogpu.open(selector)
    y, stream = await gpu.zeros(4, "i4"), await gpu.stream().__aenter__()
    kernels.hold(stream)
    tasks = [y.fill(1) for _ in range(LONG)]
    await gpu.__aexit__(KeyError, None, None)
    assert tasks[-1].status == "withdrawn"
    with pytest.raises(aiogpu.WithdrawnError):
        await tasks[1]
    await stream.__aexit__(KeyError, None, None)
