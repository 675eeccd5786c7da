"""The barrier plan for images and indirect launches, as Vulkan is given it."""

import ctypes

import pytest

import aiogpu
from aiogpu._testing.functions import wrapped
from tests.conformance.core import one_loop
from tests.conformance.imaging import shader
from tests.conftest import SELECTORS

pytestmark = [pytest.mark.anyio, one_loop, pytest.mark.backends("vulkan")]

COPY = """layout(binding = 0, r32f) readonly uniform image2D x;
layout(binding = 1, r32f) writeonly uniform image2D y;
void main() { imageStore(y, ivec2(0), imageLoad(x, ivec2(0))); }"""
NAMES = {
    "vkCmdDispatch": "launch",
    "vkCmdClearColorImage": "fill",
    "vkCmdDispatchIndirect": "indirect",
}
UNDEFINED, GENERAL, INDIRECT_STAGE = 0, 1, 2


@pytest.fixture
def plan():
    found = []

    def wrap(name, function):
        def call(*arguments):
            if name == "vkCmdPipelineBarrier" and arguments[8] & 0xFFFFFFFF:
                found.append(tuple((ctypes.c_int * 2).from_address(arguments[9] + 24)))
            elif name == "vkCmdPipelineBarrier":
                found.append("for counts" if arguments[2] & INDIRECT_STAGE else "barrier")
            elif name in NAMES:
                found.append(NAMES[name])
            return function(*arguments)

        return call

    with wrapped(wrap):
        yield found


async def test_an_image_changes_its_layout_once_and_barriers_stand_only_between_conflicts(plan):
    async with aiogpu.open(SELECTORS["vulkan"]) as gpu:
        copy, counts = await shader(gpu, COPY), await gpu.array([1, 1, 1], "u4")
        images = []
        for _ in range(4):
            await gpu.fence()
            plan.clear()
            images.append(await gpu.image((2, 2), "r32float"))
            await gpu.fence()
            assert plan == [(UNDEFINED, GENERAL), "fill"]
        del images[-1]
        plan.clear()
        await gpu.image((2, 2), "r32float")  # from the pool
        await gpu.fence()
        assert plan == ["fill"]
        a, b, c = images
        with gpu.record() as graph:
            a.fill(1)
            copy(1, a, b)
            copy(1, a, c)
            a.fill(2)
            copy(aiogpu.Indirect(counts), a, b)
        plan.clear()
        await graph.replay()
        assert plan == [
            *("fill", "barrier", "launch", "launch", "barrier", "fill", "barrier"),
            *("for counts", "indirect", "barrier"),
        ]
        assert (await b.read())[0, 0] == 2
