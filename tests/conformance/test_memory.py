"""The pool: when memory comes back, and what happens at the limits."""

import anyio
import numpy as np
import pytest

import aiogpu
from aiogpu._testing import Calls
from tests import kernels
from tests.conformance.core import GatedStreams, both_sizes, holds, one_loop, overriding, settle

pytestmark = pytest.mark.anyio

MIB = 1 << 20


def in_use(gpu):
    return gpu.statistics().bytes_in_use


@pytest.fixture
async def limited(selector, anyio_backend):
    async with aiogpu.open(selector, memory_limit=4 * MIB) as gpu:
        yield gpu


async def test_memory_returns_when_its_views_are_gone_and_its_work_has_ended(gpu):
    buffer = await gpu.zeros(1000, "u1")
    views = [buffer[10:20], buffer.readonly(), buffer.view("i4"), buffer.reshape(10, 100)]
    pooled = gpu.statistics().bytes_pooled
    buffer.release()
    while len(views) > 1:
        views.pop()
        assert in_use(gpu) == 1000
    async with GatedStreams(gpu) as beside:
        task = await beside.queue(lambda: views.pop().fill(1))
        await settle(gpu)
        assert in_use(gpu) == 1000
    assert task.done()  # and though it is still held, it keeps nothing
    assert in_use(gpu) == 0
    assert gpu.statistics().bytes_pooled >= pooled + 1000


@both_sizes
async def test_a_dropped_source_is_not_reused_under_its_copy(gpu, n):
    sources, target = [await gpu.array(np.ones(n, "i4"))], await gpu.empty(n, "i4")
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: target.copy_from(sources.pop()))
        for _ in range(3):
            await (await gpu.empty(n, "i4")).fill(2)
    assert await holds(target, 1)


async def test_a_launch_still_building_keeps_its_buffers(gpu):
    x, y = await gpu.array(np.ones(64, "f4")), await gpu.zeros(64, "f4")
    kernels.unbuilt(gpu, "axpy")(64, x, y, 2, 64)
    x.release()
    (await gpu.empty(64, "f4")).fill(100)
    assert await holds(y, 2)
    assert in_use(gpu) == y.nbytes


async def test_withdrawing_work_frees_what_only_it_held(gpu):
    task = (await gpu.empty(100, "u1")).fill(1)
    assert in_use(gpu) == 100
    assert task.withdraw()
    assert in_use(gpu) == 0


@one_loop
async def test_dropped_memory_is_reused_without_asking_the_driver(tap, gpu):
    for size in (100, 4 * MIB):
        await gpu.empty(size, "u1")
    pooled, allocations = gpu.statistics().bytes_pooled, tap.count(Calls.ALLOCATE)
    with anyio.fail_after(30):
        for size in (100, 4 * MIB, 90, 4 * MIB - 1) * 20:
            await gpu.empty(size, "u1")
    assert tap.count(Calls.ALLOCATE) == allocations
    assert gpu.statistics().bytes_pooled == pooled


@one_loop
async def test_reused_memory_is_checked_and_bound_as_its_new_buffer(gpu):
    add = await kernels.kernel(gpu, "add")
    for size in (64, 60, 64, 1):
        y = await gpu.zeros(size, "i4")
        add(64, y, size, size)
        assert await holds(y, size)
        y.release()
    with pytest.raises(aiogpu.ArgumentError):
        add(64, await gpu.empty(1, "f4"), 1, 1)


async def test_neighbours_do_not_overlap(gpu):
    add, made = await kernels.kernel(gpu, "add"), {}

    async def make(value):
        size = [1, 63, 64, 65, 129, 1100, 70_000][value % 7]
        made[value] = await gpu.zeros(size, "i4")
        add(size, made[value], value, size)

    async with anyio.create_task_group() as group:
        for value in range(140):
            group.start_soon(make, value)
    assert all([await holds(buffer, value) for value, buffer in made.items()])


@one_loop
@overriding(max_buffer_size=MIB)  # the real limit is too much to allocate in a test
async def test_too_large_a_buffer_does_not_get_the_largest_pooled_block(gpu):
    (await gpu.empty(MIB, "u1")).release()
    with pytest.raises(aiogpu.OutOfMemoryError, match="max_buffer_size"):
        await gpu.empty(2 * MIB, "u1")


@one_loop
async def test_too_large_a_buffer_names_the_limit(gpu):
    for make in (gpu.empty, gpu.zeros, gpu.pinned):
        for shape in (gpu.info.limits.max_buffer_size + 1, 2**70, (2**40, 2**40)):
            with pytest.raises(aiogpu.OutOfMemoryError, match="max_buffer_size"):
                await make(shape, "u1")
    with pytest.raises(aiogpu.OutOfMemoryError):
        await gpu.array(np.broadcast_to(np.uint8(0), 2**60))
    assert await holds(await gpu.zeros(4, "i4"), 0)


@one_loop
async def test_too_large_a_binding_names_the_limit(vulkan_gpu):
    gpu, limits = vulkan_gpu, vulkan_gpu.info.limits
    if limits.max_binding_size + 4 > limits.max_buffer_size:
        with pytest.raises(aiogpu.OutOfMemoryError):
            await gpu.empty(limits.max_binding_size + 4, "u1")
        return
    add = await kernels.kernel(gpu, "add")
    y = await gpu.empty(limits.max_binding_size // 4 + 1, "i4")
    with pytest.raises(aiogpu.ArgumentError, match="max_binding_size"):
        add(4, y, 1, 4)
    y[:4].fill(1)
    add(4, y[:-1], 1, 4)
    assert await holds(y[:4], 2)


async def test_past_the_limit_with_nothing_on_its_way_back(limited):
    kept = await limited.zeros(3 * MIB, "u1")
    for make in (limited.empty, limited.zeros):
        with pytest.raises(aiogpu.OutOfMemoryError, match="memory_limit"):
            await make(MIB + 1, "u1")
    rest = await limited.zeros(MIB, "u1")
    assert in_use(limited) == 4 * MIB
    kept.release()
    rest.release()
    assert await holds(await limited.zeros(4 * MIB, "u1"), 0)


async def test_at_the_limit_an_allocation_waits_for_memory_on_its_way_back(limited):
    dropped, made = [await limited.empty(3 * MIB, "u1")], []

    async def allocate():
        made.append(await limited.empty(2 * MIB, "u1"))

    async with anyio.create_task_group() as group, GatedStreams(limited) as beside:
        await beside.queue(lambda: dropped.pop().fill(1))
        with anyio.move_on_after(0.01) as scope:
            await allocate()
        assert scope.cancelled_caught
        group.start_soon(allocate)
        with pytest.raises(aiogpu.OutOfMemoryError):
            await limited.empty(4 * MIB + 1, "u1")
        await settle(limited)
        assert not made
    assert in_use(limited) == 2 * MIB


async def test_tasks_that_drop_their_buffers_never_pass_the_limit(limited):
    peaks = []

    async def work(size):
        for _ in range(10):
            (await limited.empty(size, "u1")).fill(1)
            peaks.append(in_use(limited))

    async with anyio.create_task_group() as group:
        for size in (MIB, MIB, MIB - 5000, 1000):
            group.start_soon(work, size)
    assert len(peaks) == 40
    assert max(peaks) <= 4 * MIB


@one_loop
async def test_the_pool_gives_way_at_the_limit(limited):
    for size in range(MIB, 4 * MIB + 1, MIB // 2):
        buffer = await limited.empty(size, "u1")
        assert in_use(limited) + limited.statistics().bytes_pooled <= 4 * MIB
        buffer.release()


@one_loop
@pytest.mark.parametrize("user", ["launch", "rebound replay", "dropped graph"])
@pytest.mark.parametrize("building", [True, False], ids=["building", "built"])
async def test_memory_is_on_its_way_back_before_its_work_is_prepared(limited, user, building):
    ones, y = np.ones(3 * MIB // 8, "f4"), await limited.zeros(64, "f4")
    axpy = await kernels.kernel(limited, "axpy")
    x, other = await limited.array(ones), await limited.array(2 * ones)
    axpy = kernels.unbuilt(limited, "axpy") if building else axpy
    if user == "launch":
        axpy(64, other, y, 1, 64)
    else:
        with limited.record() as graph:
            axpy(64, aiogpu.Slot("x", x if user == "rebound replay" else other), y, 1, 64)
        graph.replay(**({"x": other} if user == "rebound replay" else {}))
        if user == "dropped graph":
            del graph
    other.release()
    await (await limited.empty(ones.size, "f4")).fill(9)
    assert await holds(y, 2)


@one_loop
async def test_a_withdrawn_replay_keeps_its_memory_until_it_is_recorded(limited):
    y, other = [await limited.zeros(3 * MIB // 8, "i4") for _ in range(2)]
    with limited.record() as graph:
        kernels.unbuilt(limited, "add")(64, aiogpu.Slot("y", y), 1, 64)
    assert graph.replay(y=other).withdraw()
    other.release()
    assert in_use(limited) == 2 * y.nbytes
    larger = await limited.empty(2 * MIB, "u1")
    assert in_use(limited) == y.nbytes + larger.nbytes


@one_loop
@pytest.mark.parametrize("size", [0, 64])
async def test_a_replay_keeps_the_memory_of_an_empty_view(gpu, size):
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(0, "i4")
    with gpu.record() as graph:
        add(64, aiogpu.Slot("y", y), 1, 0)
    other = await gpu.empty(size, "i4")
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: graph.replay(y=other[:0]))
        await settle(gpu)
        pooled = gpu.statistics().bytes_pooled
        other.release()
        assert gpu.statistics().bytes_pooled == pooled
    assert gpu.statistics().bytes_pooled > pooled
