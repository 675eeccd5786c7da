"""Both ways to bind buffers on Vulkan, and the validation layer that watches over them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from tests import kernels
from tests.absent import VALIDATION_LAYER
from tests.conformance.core import holds, one_loop
from tests.conftest import VALIDATING

pytestmark = [pytest.mark.anyio, one_loop]

# Declared out of order, with a gap, a uniform block and members that need padding.
MIXED = """#version 450
layout(push_constant) uniform Push { float first; vec2 pair; };
layout(binding = 5) buffer Y { float y[]; };
layout(binding = 2) uniform Settings { float scale; vec3 shift; float table[2]; } settings;
layout(binding = 0) readonly buffer X { float x[]; };
void main() {
    y[0] = y[0] * 2 + x[0] * settings.scale + settings.shift.z + settings.table[1];
    y[1] = first; y[2] = pair.y; y[3] = y.length(); }"""
TWO_SETS = """#version 450
layout(set = 2, binding = 0) buffer Y { int y[]; };
layout(set = 0, binding = 1) readonly buffer X { int x[]; };
void main() { y[0] += x[0]; }"""


@pytest.fixture(params=["push", "sets"])
def overrides(request):
    return {"push_descriptors": request.param == "push"}


@pytest.fixture
def gpu(vulkan_gpu):
    return vulkan_gpu


def settings(scale):
    return {"scale": scale, "shift": (0, 0, 100), "table": [0, 1000]}


async def test_5000_launches_on_alternating_buffers_neither_wait_nor_run_out(gpu):
    add = await kernels.kernel(gpu, "add")
    buffers = [await gpu.zeros(64, "i4") for _ in range(2)]
    for index in range(5000):
        add(64, buffers[index % 2], index, 64)
    assert await holds(buffers[0], sum(range(0, 5000, 2)))
    assert await holds(buffers[1], sum(range(1, 5000, 2)))
    assert gpu.statistics().submissions < 2500


async def test_more_buffers_in_flight_than_one_descriptor_pool_holds(gpu):
    add, step = await kernels.kernel(gpu, "add"), gpu.info.limits.alignment
    rows = await gpu.zeros((300, step), "i4")
    for _ in range(2):
        for index in range(300):
            add(step, rows[index : index + 1], index, step)
    assert await holds(rows, 2 * np.arange(300)[:, None])


async def test_kernels_that_take_turns_on_the_same_buffers_are_bound_anew(gpu):
    add, blend = await kernels.kernel(gpu, "add"), await kernels.kernel(gpu, "blend")
    twin = await kernels.kernel(gpu, "add")
    x, y = await gpu.zeros(1, "u4"), await gpu.zeros(1, "u4")
    for _ in range(2):
        add(1, x, 1, 1)
        twin(1, x, 1, 1)
        blend(1, x, y, 1, 1)
    assert await holds(y, 3 * 31 + 5)


async def test_bindings_come_in_order_and_then_push_constants(gpu):
    kernel = await gpu.build(MIXED).main
    x, y = await gpu.array(np.ones(1, "f4")), await gpu.zeros(7, "f4")
    kernel(1, x, settings(2), y, 3, (0, 4))
    assert (await y.read()).tolist()[:4] == [1102, 3, 4, 7]
    kernel(1, pair=(0, 6), y=y[:5], first=5, settings=settings(3), x=x)
    assert (await y.read()).tolist()[:4] == [2204 + 1103, 5, 6, 5]


async def test_a_uniform_block_takes_a_buffer_or_a_dict(gpu):
    kernel = await gpu.build(MIXED).main
    x, y = await gpu.array(np.ones(1, "f4")), await gpu.zeros(4, "f4")
    block = np.zeros(16, "f4")
    block[[0, 6, 12]] = 2, 100, 1000  # std140
    buffer = await gpu.array(block)
    kernel(1, x, buffer, y, 0, (0, 0))
    buffer.fill(0)
    for bad, reason in [
        (buffer[:4], "needs"),
        ({"scale": 1}, "members"),
        ({**settings(1), "more": 1}, "members"),
        (settings("1"), "'scale'"),
        (block, "settings"),
        (None, "settings"),
    ]:
        with pytest.raises(aiogpu.ArgumentError, match=reason):
            kernel(1, x, bad, y, 0, (0, 0))
    assert await holds(y[:1], 1102)


@pytest.mark.parametrize("native", [None, True, False], ids=["queued", "native", "plain"])
async def test_each_launch_keeps_its_own_uniform_values(gpu, native):
    kernel, count = await gpu.build(MIXED).main, 1100  # more than one piece of scratch memory
    x, y = await gpu.array(np.ones(1, "f4")), await gpu.zeros(4, "f4")
    results, values = await gpu.zeros(count, "f4"), settings(0)

    def work():
        for index in range(count):
            values["scale"] = index
            y.fill(0)
            kernel(1, x, values, y, 0, (0, 0))
            results[index : index + 1].copy_from(y[:1])

    if native is None:
        work()
    else:
        with gpu.record(native=native) as graph:
            work()
        await kernel(1, x, settings(-1), y, 0, (0, 0))
        graph.replay()
    assert_array_equal(await results.read(), np.arange(count) + 1100)


async def test_several_sets_with_a_gap(gpu):
    kernel = await gpu.build(TWO_SETS).main
    x, y = await gpu.array(np.ones(1, "i4")), await gpu.array(np.ones(1, "i4"))
    for _ in range(3):
        kernel(1, x, y)
        kernel(1, y, x)
    assert await holds(x, 21)


@pytest.mark.needs(VALIDATION_LAYER)
@pytest.mark.skipif(not VALIDATING, reason="AIOGPU_TEST_VALIDATION is 0")
async def test_the_validation_layer_would_catch_a_missing_barrier(tap, gpu, capfd):
    axpy = await kernels.kernel(gpu, "axpy")
    x, y, z = [await gpu.zeros(64, "f4") for _ in range(3)]
    await gpu.fence()

    async def messages():
        axpy(64, x, y, 1, 64)
        await axpy(64, y, z, 1, 64)
        return "".join(capfd.readouterr())

    assert "Validation" not in await messages()
    tap.skipped.add("vkCmdPipelineBarrier")
    assert "Validation Error: [ SYNC-HAZARD-READ-AFTER-WRITE ]" in await messages()
