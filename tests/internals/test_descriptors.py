"""Vulkan's descriptor sets are written once for each set of buffers, and not at all if pushed."""

import pytest

from aiogpu._backends.vulkan.descriptors import Descriptors
from tests.conformance.core import holds, one_loop
from tests.kernels import kernel

pytestmark = [pytest.mark.anyio, one_loop]


@pytest.mark.parametrize("overrides", [{}, {"push_descriptors": False}], ids=["push", "sets"])
async def test_launches_on_alternating_buffers_write_each_set_once(vulkan_gpu, monkeypatch):
    gpu, written, write = vulkan_gpu, [], Descriptors.write
    monkeypatch.setattr(Descriptors, "write", lambda *a: written.append(1) or write(*a))
    add = await kernel(gpu, "add")
    buffers = [await gpu.zeros(64, "i4") for _ in range(2)]
    for index in range(5000):
        add(64, buffers[index % 2], index, 64)
    assert await holds(buffers[1], sum(range(1, 5000, 2)))
    assert len(written) == (0 if gpu._engine.backend.context.max_push_descriptors else 2)
