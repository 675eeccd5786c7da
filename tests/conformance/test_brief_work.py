"""Work so brief that an await may find it ended, and lone launches whose recording is kept."""

import anyio
import anyio.lowlevel
import numpy as np
import pytest

from aiogpu._testing import Calls
from tests import kernels
from tests.conformance.core import holds, one_loop, overriding

pytestmark = pytest.mark.anyio

ROUNDS = 300
MOST_IN_A_TURN = 64


@pytest.fixture(params=["launch", "read", "write", "empty", "fence"])
async def step(request, gpu):
    """One brief await."""
    add = await kernels.kernel(gpu, "add")
    y = await gpu.zeros(64, "i4")
    await add(64, y, 1, 64)
    return {
        "launch": lambda: add(64, y, 1, 64),
        "read": y.read,
        "write": lambda: y.write(np.zeros(64, "i4")),
        "empty": lambda: gpu.empty(64, "i4"),
        "fence": gpu.fence,
    }[request.param]


@overriding(instant=True)
async def test_a_loop_of_brief_awaits_shares_the_event_loop_and_can_be_cancelled(step):
    done, seen = 0, []

    async def look():
        while True:
            seen.append(done)
            await anyio.lowlevel.checkpoint()

    async with anyio.create_task_group() as group:
        group.start_soon(look)
        while done < 2 * ROUNDS:
            if done == ROUNDS:
                group.cancel_scope.cancel()
            await step()
            done += 1
    assert done <= ROUNDS + MOST_IN_A_TURN
    # trio runs the tasks of a turn in any order, so two turns may pass between two looks.
    assert np.diff([0, *seen, ROUNDS]).max() <= 2 * MOST_IN_A_TURN


async def test_a_lone_launch_that_repeats_sees_new_values_and_buffers(gpu):
    add = await kernels.kernel(gpu, "add")
    for _ in range(3):
        y = await gpu.zeros(64, "i4")
        await gpu.fence()
        values = [1, 1, 1, 1, 2, 1, 1, 2, 2, 2]
        for value in values:
            await add(64, y, value, 64)
        assert await holds(y, sum(values))
        y.release()


async def test_a_lone_launch_may_repeat_before_the_last_has_ended(gpu):
    blend = await kernels.kernel(gpu, "blend")
    x, y = await gpu.zeros(64, "u4"), await gpu.zeros(64, "u4")
    expected = 0
    for round_ in range(40):
        task = blend(64, x, y, 1, 64)
        expected = (expected * 31 + 1) % 2**32
        await (task if round_ % 8 < 4 else anyio.lowlevel.checkpoint())
    assert await holds(y, expected)


@one_loop
async def test_lone_launches_with_uniform_values_keep_no_memory(tap, vulkan_gpu):
    source = """#version 450
    layout(local_size_x = 1) in;
    layout(binding = 0) buffer Y { int y[]; };
    layout(binding = 1) uniform Step { int by; };
    void main() { if (gl_GlobalInvocationID.x == 0) y[0] += by; }"""
    add = await vulkan_gpu.build(source).main
    y = await vulkan_gpu.zeros(1, "i4")
    before = tap.count(Calls.ALLOCATE)
    for size in range(1, 51):
        for _ in range(2):
            await add(size, y, {"by": 1})
    assert await holds(y, 100)
    assert tap.count(Calls.ALLOCATE) - before <= 2


@one_loop
async def test_rounds_of_launches_may_have_a_fill_among_them(gpu):
    add = await kernels.kernel(gpu, "add")
    y = await gpu.zeros(64, "i4")
    points = await gpu.zeros(1000, "f4,f4,f4")  # its fill takes many of the driver's commands
    for round_ in range(1, 41):
        for index in range(127):
            add(64, y, 1, 64)
            if index == 7:
                points.fill((1.0, 2.0, round_))
        assert await holds(y, 127 * round_)
    assert set((await points.read()).tolist()) == {(1, 2, 40)}
