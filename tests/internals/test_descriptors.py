"""Vulkan's descriptors are pushed where that can be done, and else their pools are recycled."""

import pytest

from tests.conformance.core import holds, one_loop
from tests.kernels import kernel

pytestmark = [pytest.mark.anyio, one_loop]


@pytest.mark.parametrize("overrides", [{}, {"push_descriptors": False}], ids=["push", "sets"])
async def test_many_launches_need_few_descriptor_pools(tap, vulkan_gpu):
    gpu = vulkan_gpu
    add = await kernel(gpu, "add")
    buffers = [await gpu.zeros(64, "i4") for _ in range(2)]
    for index in range(1500):
        task = add(64, buffers[index % 2], index, 64)
        if index % 5 == 0:  # each submission in flight has a pool, and may be of one launch
            await task
    assert await holds(buffers[1], sum(range(1, 1500, 2)))
    pools = tap.calls["vkCreateDescriptorPool"]
    assert not pools if gpu._engine.backend.context.max_push_descriptors else 0 < pools < 12
