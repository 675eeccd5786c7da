"""Launches from an offset, and those whose size is on the device."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import Indirect, Range, Slot
from aiogpu._testing import Calls
from tests import kernels
from tests.conformance.core import GatedStreams, failing, holds, one_loop, settle

pytestmark = pytest.mark.anyio

# Counts the visits to each cell of a 4 x 4 x 8 grid, in groups of 2 x 1 x 1.
VISIT = {
    "opencl": """kernel void visit(global int *y) {
        y[(get_global_id(2) * 4 + get_global_id(1)) * 8 + get_global_id(0)]++; }""",
    "vulkan": """#version 450
        layout(local_size_x = 2) in;
        layout(binding = 0) buffer Y { int y[]; };
        void main() { uvec3 p = gl_GlobalInvocationID; y[(p.z * 4 + p.y) * 8 + p.x]++; }""",
    "cuda": """__global__ void visit(int *y) {
        y[(blockIdx.z * 4 + blockIdx.y) * 8 + blockIdx.x * 2 + threadIdx.x]++; }""",
}


def unbuilt(gpu):
    return gpu.build(VISIT[gpu.backend])[kernels.entry(gpu.backend, "visit")]


@pytest.fixture
async def visit(gpu):
    return await unbuilt(gpu)


@pytest.fixture
async def y(gpu):
    return await gpu.zeros((4, 4, 8), "i4")


def visited(*counts):
    host = np.zeros((4, 4, 8), "i4")
    for x, y, z in counts:
        host[:z, :y, : 2 * x] += 1
    return host


@one_loop
async def test_a_range_starts_at_its_offset(gpu, visit, y):
    if gpu.backend == "cuda":
        with pytest.raises(aiogpu.UnsupportedError, match="as a value"):
            visit(Range(2, 2), y)
        return
    visit(Range(4, 2), y)
    unbuilt(gpu)(Range((2, 2, 1), (6, 1, 3)), y)
    visit(Range(0, 2), y)
    with gpu.record() as graph:
        visit(Slot("part", Range((2, 1), (0, 3))), y)
    graph.replay()
    graph.replay(part=Range((2, 1), (4, 2)))
    host = np.zeros((4, 4, 8), "i4")
    host[0, 0, 2:6] = host[3, 1:3, 6:] = host[0, 3, :2] = host[0, 2, 4:6] = 1
    assert_array_equal(await y.read(), host)
    with pytest.raises(aiogpu.ArgumentError, match="offset"):
        visit(Range(2, 1 << 70), y)
    if gpu.backend == "vulkan":
        with pytest.raises(aiogpu.ArgumentError, match="whole groups"):
            visit(Range(2, 1), y)
    for size, offset in [((2, 2), 1), (2, -1), (2, 0.5)]:
        with pytest.raises(aiogpu.ArgumentError, match="Range"):
            Range(size, offset)


async def test_an_indirect_size_is_read_when_its_turn_comes(gpu, visit, y):
    add, counts = await kernels.kernel(gpu, "add"), await gpu.zeros(3, "u4")
    for _ in range(4):
        visit(Indirect(counts), y, local=2)
        add(64, counts, 1, 3)
    assert_array_equal(await y.read(), visited((1, 1, 1), (2, 2, 2), (3, 3, 3)))


@one_loop
async def test_an_offset_is_for_its_own_launch_alone(vulkan_gpu):
    visit, y = await unbuilt(vulkan_gpu), await vulkan_gpu.zeros(8, "i4")
    counts = await vulkan_gpu.array([1, 1, 1], "u4")
    with vulkan_gpu.record() as graph:
        visit(Range(2, 4), y)
        visit(Indirect(counts), y)
    graph.replay()
    assert (await y.read()).tolist() == [1, 1, 0, 0, 1, 1, 0, 0]


@one_loop
async def test_an_indirect_launch_is_ordered_by_its_counts(gpu, visit, y):
    table = await gpu.array([[9, 9, 9], [0, 2, 3]], "u4")
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: table[1, 0].fill(4))
        held = [visit(Indirect(table[1]), y, local=2), unbuilt(gpu)(Indirect(table[1]), y, local=2)]
        held.append(table[1].fill(0))
        await table[0].fill(1)
        await settle(gpu)
        assert {task.status for task in held} == {"pending"}
    assert_array_equal(await y.read(), 2 * visited((4, 2, 3)))
    with pytest.raises(aiogpu.ArgumentError):
        await failing(gpu, table)
    with pytest.raises(aiogpu.DependencyError):
        await visit(Indirect(table), y, local=2)


@one_loop
@pytest.mark.parametrize("native", [None, False])
async def test_indirect_launches_in_a_graph_and_a_trace(gpu, visit, y, native):
    add, counts = await kernels.kernel(gpu, "add"), await gpu.zeros(3, "u4")
    with gpu.record(native=native) as graph:
        for _ in range(2):
            add(64, counts, 1, 3)
            visit(Indirect(counts), y, local=2)
    graph.replay()
    graph.replay()
    async with gpu.trace():
        counts.fill(0)
        graph.replay()
        visit(Indirect(counts), y, local=2)
    assert_array_equal(await y.read(), visited(*[(n, n, n) for n in (1, 2, 3, 4, 1, 2, 2)]))


@one_loop
async def test_waiting_for_the_counts_does_not_block_the_player(tap, selector):
    async with aiogpu.open(selector) as gpu:
        visit, y = await unbuilt(gpu), await gpu.zeros((4, 4, 8), "i4")
        counts = await gpu.array([1, 1, 1], "u4")
        await gpu.fence()
        tap.stall()
        task = visit(Indirect(counts), y, local=2)
        polls = tap.count(Calls.POLL)
        await kernels.until(lambda: tap.count(Calls.POLL) > polls + 3)
        assert not task.done()
        tap.resume()
        assert await holds(y[0, 0, :2], 1)


@one_loop
async def test_bad_indirect_sizes(gpu, visit, y):
    counts = await gpu.zeros(6, "u4")
    for given in (
        [1, 1, 1],
        counts[:2],
        counts[::2],
        counts.view("f4"),
        counts.view("u1")[1:13].view("u4"),
    ):
        with pytest.raises(aiogpu.ArgumentError, match="Indirect"):
            Indirect(given)
    if gpu.backend != "vulkan":
        with pytest.raises(aiogpu.ArgumentError, match="Indirect needs the size of a group"):
            visit(Indirect(counts), y)
    size = Indirect(counts)
    counts.release()
    with pytest.raises(aiogpu.ClosedError):
        visit(size, y, local=2)
