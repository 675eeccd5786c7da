"""Sizes, order and batching of launches."""

import threading

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from tests import kernels
from tests.conformance.core import holds, one_loop

pytestmark = pytest.mark.anyio

# Each marks the work-items that run, in an array of shape (8, 8, 8), with the size of their group.
MARK = {
    "opencl": """
#define MARK(y) y[(get_global_id(2) * 8 + get_global_id(1)) * 8 + get_global_id(0)] = \\
    get_local_size(0) * 100 + get_local_size(1) * 10 + get_local_size(2)
kernel void loose(global int *y) { MARK(y); }
__attribute__((reqd_work_group_size(4, 2, 1))) kernel void fixed(global int *y) { MARK(y); }""",
    "vulkan": """#version 450
layout(local_size_x = 4, local_size_y = 2) in;
layout(binding = 0) buffer Y { int y[]; };
void main() { uvec3 i = gl_GlobalInvocationID; y[(i.z * 8 + i.y) * 8 + i.x] = 421; }""",
    "cuda": """
#define AT(axis) (blockIdx.axis * blockDim.axis + threadIdx.axis)
__global__ void loose(int *y) {
    y[(AT(z) * 8 + AT(y)) * 8 + AT(x)] = blockDim.x * 100 + blockDim.y * 10 + blockDim.z; }""",
}


async def fixed_kernel(gpu):
    program = gpu.build(MARK[gpu.backend])
    if gpu.backend == "cuda":  # whose source fixes no block
        loose = await program.loose
        return lambda size, y, local=None: loose(size, y, local=local or (4, 2))
    return await program[kernels.entry(gpu.backend, "fixed")]


async def assert_marks(gpu, kernel, size, extent, mark=None, local=None):
    y = await gpu.zeros((8, 8, 8), "i4")
    kernel(size, y, local=local)
    expected, marks = np.zeros((8, 8, 8), "i4"), await y.read()
    expected[: extent[2], : extent[1], : extent[0]] = mark or 1
    assert_array_equal(marks if mark else marks != 0, expected)


async def test_three_increments_in_one_batch(gpu):
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(100, "i4")
    await gpu.fence()
    before = gpu.statistics().submissions
    await [add(100, y, 1, 100) for _ in range(3)][-1]
    assert gpu.statistics().submissions == before + 1
    assert await holds(y, 3)


async def test_launches_before_the_build_ends_wait_and_keep_their_places(gpu):
    x, y = await gpu.array(np.arange(1000, dtype="f4")), await gpu.zeros(1000, "f4")
    axpy = kernels.unbuilt(gpu, "axpy")
    tasks = [axpy(1000, x, y, a=2.0, n=1000) for _ in range(3)]
    assert [task.status for task in tasks] == ["pending"] * 3
    x.fill(1)
    await axpy
    axpy(1000, x, y, 0.5, 1000)
    assert_array_equal(await y.read(), np.arange(1000) * 6 + 0.5)


async def test_work_starts_without_being_awaited(gpu):
    # The whole program, since on some drivers submissions pause while a part of it is loaded.
    program = await gpu.build(kernels.source(gpu.backend, "add"))
    add, y = program[kernels.entry(gpu.backend, "add")], await gpu.empty(4, "i4")
    task = add(4, y, 1, 4)
    for _ in range(3):  # trio runs the tasks of one turn in any order
        await anyio.lowlevel.checkpoint()
    assert task.status != "pending"
    await kernels.until(task.done)


@one_loop
async def test_sizes_count_items_or_groups_with_x_first(gpu):
    kernel = await fixed_kernel(gpu)
    for size, extent in [
        ((8, 2), (8, 2, 1)),
        ([4, 6], (4, 6, 1)),
        ((np.int64(4), np.uint8(4), 3), (4, 4, 3)),
        (aiogpu.Groups(2), (8, 2, 1)),
        (aiogpu.Groups(1, 3), (4, 6, 1)),
        (aiogpu.Groups(2, 1, 5), (8, 2, 5)),
    ]:
        await assert_marks(gpu, kernel, size, extent, 421)
    await assert_marks(gpu, kernel, (4, 2), (4, 2, 1), 421, local=(4, 2))
    if gpu.backend != "cuda":
        with pytest.raises(aiogpu.ArgumentError, match="fixes the local size"):
            kernel((8, 8), await gpu.empty(512, "i4"), local=(2, 2))


@one_loop
async def test_vulkan_rounds_up_to_whole_groups(vulkan_gpu):
    kernel = await fixed_kernel(vulkan_gpu)
    await assert_marks(vulkan_gpu, kernel, 1, (4, 2, 1))
    await assert_marks(vulkan_gpu, kernel, (5, 3, 2), (8, 4, 2))


@one_loop
async def test_cuda_rounds_up_to_whole_blocks_only_if_local_is_given(cuda_gpu):
    gpu = cuda_gpu
    loose = await gpu.build(MARK["cuda"]).loose
    await assert_marks(gpu, loose, (5, 3, 7), (5, 3, 7))
    await assert_marks(gpu, loose, 1, (4, 2, 1), 421, local=(4, 2))
    await assert_marks(gpu, loose, (5, 3, 2), (8, 4, 2), 421, local=(4, 2))
    await assert_marks(gpu, loose, (5, 3), (6, 3, 1), 211, local=2)
    await assert_marks(gpu, loose, aiogpu.Groups(3, 2), (6, 2, 2), 212, local=(2, 1, 2))


@one_loop
async def test_opencl_runs_exactly_the_size_in_groups_of_local(opencl_gpu):
    gpu = opencl_gpu
    program, y = await gpu.build(MARK["opencl"]), await gpu.empty(512, "i4")
    limits = gpu.info.limits
    for size, local, cure in [
        (7, 2, "divide"),
        ((8, 3), (4, 2), "divide"),
        (8, (4, 2), "divide"),
        (8, 0, "can't be 0"),
        (8, 2.0, "local"),
        (2 * limits.max_local_size[0], 2 * limits.max_local_size[0], "max_local_size"),
        (limits.max_local_size, limits.max_local_size, "work-items"),
        (aiogpu.Groups(2), None, "local="),
    ]:
        with pytest.raises(aiogpu.ArgumentError, match=cure):
            program.loose(size, y, local=local)
    with pytest.raises(aiogpu.ArgumentError, match="divide"):
        program.fixed((5, 2), y)
    await assert_marks(gpu, program.loose, (5, 3, 2), (5, 3, 2))
    await assert_marks(gpu, program.loose, 6, (6, 1, 1), 211, local=2)
    await assert_marks(gpu, program.loose, (6, 3), (6, 3, 1), 211, local=2)
    await assert_marks(gpu, program.loose, aiogpu.Groups(3, 2), (6, 2, 2), 212, local=(2, 1, 2))


async def test_a_size_of_zero_does_nothing(gpu):
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(4, "i4")
    for size in (0, (4, 0), (0, 0, 0)):
        await add(size, y, 1, 4)
    await kernels.unbuilt(gpu, "add")(0, y, 1, 4)
    await (await fixed_kernel(gpu))(aiogpu.Groups(0), y)
    assert await holds(y, 0)
    assert gpu.statistics().launches == 0
    with pytest.raises(aiogpu.ArgumentError):
        add(0, y, 0.5, 4)


async def test_an_empty_array_is_uploaded_launched_on_and_read(gpu):
    add, y = await kernels.kernel(gpu, "add"), await gpu.array(np.empty((0, 3), "i4"))
    add(y.size, y, 1, y.size)
    await add(64, y, 1, 0)  # runs, with nothing bound
    await add(64, (await gpu.zeros(7, "i4"))[7:], 1, 0)
    result = await y.read()
    assert (result.shape, result.dtype) == ((0, 3), "i4")


@one_loop
async def test_bad_sizes_raise_at_the_call(gpu):
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(4, "i4")
    add(1, y, 0, 4)  # so that what equals 1 could pass for a launch that was seen before
    for kernel in (add, kernels.unbuilt(gpu, "add")):
        for size in (-1, 1.0, True, None, "4", (), (1, 1, 1, 1), (4, -1), (1, 1.0), y):
            with pytest.raises(aiogpu.ArgumentError, match="launch size"):
                kernel(size, y, 1, 4)
    for counts in ((-1,), (1.5,), (1, None), ((1, 2),)):
        with pytest.raises(aiogpu.ArgumentError, match="Groups"):
            aiogpu.Groups(*counts)
    assert await holds(y, 0)


@one_loop
async def test_too_many_groups_name_the_limit(gpu):
    kernel, y = await fixed_kernel(gpu), await gpu.zeros(512, "i4")
    x, y_most, z = most = gpu.info.limits.max_groups
    groups = aiogpu.Groups
    for size in (groups(x + 1), groups(1, y_most + 1), groups(1, 1, z + 1), (2**70, 2)):
        with pytest.raises(aiogpu.ArgumentError, match="max_groups") as caught:
            kernel(size, y)
        assert str(most) in str(caught.value)
    with pytest.raises(aiogpu.ArgumentError, match="max_groups"):
        (await kernels.kernel(gpu, "add"))(2**64 + 4, y, 1, 4)
    await assert_marks(gpu, kernel, (4, 2), (4, 2, 1))


async def test_200_tasks_each_get_their_own_value_and_no_thread(gpu):
    add = await kernels.kernel(gpu, "add")
    threads, results, seen = set(threading.enumerate()), {}, set()

    async def request(value):
        y = await gpu.zeros(64, "i4")
        await add(64, y, value, 64)
        results[value] = set(await y.read())
        seen.update(threading.enumerate())

    async with anyio.create_task_group() as group:
        for value in range(200):
            group.start_soon(request, value)
    assert results == {value: {value} for value in range(200)}
    assert seen <= threads


async def test_5000_launches_on_alternating_buffers(gpu):
    add = await kernels.kernel(gpu, "add")
    buffers = [await gpu.zeros(64, "i4") for _ in range(2)]
    for index in range(5000):
        add(64, buffers[index % 2], index, 64)
    assert await holds(buffers[0], sum(range(0, 5000, 2)))
    assert await holds(buffers[1], sum(range(1, 5000, 2)))
    statistics = gpu.statistics()
    assert statistics.launches == 5000
    assert statistics.submissions < 2500


async def test_a_timeout_fires_while_kernels_run_and_the_device_works_afterwards(gpu):
    spin, y = await kernels.kernel(gpu, "spin"), await gpu.zeros(2, "u4")
    await spin(1, y, 1)
    for count in (4**power for power in range(4, 8)):  # until it is too much for the device
        y[1:].fill(count)
        last = [spin(1, y, 50) for _ in range(count)][-1]
        with anyio.move_on_after(0.02) as scope:
            await y.read()
        if not last.done():
            break
    assert scope.cancelled_caught
    assert not last.done()
    assert (await y.read())[1] == count
    assert last.status == "done"
