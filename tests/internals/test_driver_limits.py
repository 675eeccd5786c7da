"""What the specifications let a device lack, on real drivers that are made to say they lack it."""

import dataclasses

import numpy as np
import pytest

import aiogpu
from aiogpu._backends.discovery import open_backend, select
from aiogpu._backends.vulkan import features
from aiogpu._backends.vulkan.api import ffi, lib, vk
from aiogpu._backends.vulkan.context import Context
from aiogpu._backends.vulkan.devices import physical_devices
from tests.conformance.core import has_command_buffers, holds, one_loop
from tests.conftest import SELECTORS
from tests.kernels import kernel

INVALID_OPERATION = -59
TWO_OF_EACH = """#version 450
layout(binding = 0) buffer X { int x; };
layout(binding = 1) buffer Y { int y; };
layout(binding = 2) uniform A { int a; };
layout(binding = 3) uniform B { int b; };
void main() { x = a; y = b; }"""


@pytest.fixture
def physical():
    return physical_devices()[select(SELECTORS["vulkan"])._target.address[0]]


@pytest.mark.backends("vulkan")
def test_vulkan_is_never_asked_for_more_allocations_than_it_allows(physical, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(physical.limits, "maxMemoryAllocationCount", 2)
        context = Context(physical.describe()._target)
        with monkeypatch.context() as full:  # a refusal doesn't use one up
            full.setattr(
                context.api, "vkAllocateMemory", lambda *_: vk.VK_ERROR_OUT_OF_DEVICE_MEMORY
            )
            with pytest.raises(aiogpu.OutOfMemoryError, match="OUT_OF_DEVICE_MEMORY"):
                context.allocate(256, host=False)
        held = [context.allocate(256, host) for host in (False, True)]
        for _ in range(2):
            with pytest.raises(aiogpu.OutOfMemoryError, match="limit of 2 allocations"):
                context.allocate(256, host=False)
            context.free(held.pop())
            held.append(context.allocate(256, host=False))
    for allocation in held:
        context.free(allocation)
    context.close()


@one_loop
@pytest.mark.anyio
@pytest.mark.parametrize(
    ("limit", "what"),
    [
        ("maxDescriptorSetStorageBuffers", "2 storage buffers"),
        ("maxDescriptorSetUniformBuffers", "2 uniform blocks"),
    ],
)
async def test_a_layout_keeps_to_its_own_limits(vulkan_gpu, physical, monkeypatch, limit, what):
    monkeypatch.setattr(physical.limits, limit, 1)
    with pytest.raises(aiogpu.UnsupportedError, match=f"{what}; this device allows 1"):
        await vulkan_gpu.build(TWO_OF_EACH)


@pytest.mark.parametrize("device_scope", [False, True])
@pytest.mark.backends("vulkan")
def test_the_memory_model_is_enabled_only_with_device_scope(physical, monkeypatch, device_scope):
    found = []

    class Loader:
        def vkGetPhysicalDeviceFeatures2(self, handle, chain):
            lib.vkGetPhysicalDeviceFeatures2(handle, chain)
            link = ffi.cast("VkBaseOutStructure *", chain)
            while link.sType != vk.VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_MEMORY_MODEL_FEATURES:
                link = link.pNext
            model = ffi.cast("VkPhysicalDeviceVulkanMemoryModelFeatures *", link)
            model.vulkanMemoryModel, model.vulkanMemoryModelDeviceScope = True, device_scope
            found.append(model)

    monkeypatch.setattr(features, "lib", Loader())
    enabled = features.Features(physical.handle, physical.version, {"VK_KHR_vulkan_memory_model"})
    assert found[0].vulkanMemoryModel == device_scope
    assert ("memory_model" in enabled.names) == device_scope


@one_loop
@pytest.mark.anyio
@pytest.mark.backends("opencl")
async def test_fills_keep_to_the_widest_vector_of_a_device_without_64_bit_types(monkeypatch, hooks):
    def narrowed(info, context):
        target = dataclasses.replace(info._target, features=info.features - {"int64", "float64"})
        return open_backend(dataclasses.replace(info, _target=target), context)

    monkeypatch.setattr("aiogpu._engine.driver.open_backend", narrowed)
    async with aiogpu.open(SELECTORS["opencl"]) as gpu:
        sizes = []
        hooks["clEnqueueFillBuffer"] = lambda fill, *a: sizes.append(a[3]) or fill(*a)
        records = await gpu.empty(5, [("row", "i4", 32)])
        records.fill((np.arange(32),))
        assert (await records.read())["row"].tolist() == [list(range(32))] * 5
        assert max(sizes) == 64


@one_loop
@pytest.mark.anyio
async def test_a_kernel_that_command_buffers_refuse_fails_only_those_who_insist(hooks, opencl_gpu):
    gpu, backend = opencl_gpu, opencl_gpu._engine.backend
    if not has_command_buffers(gpu):
        return
    add, y = await kernel(gpu, "add"), await gpu.zeros(64, "i4")
    hooks["clCommandNDRangeKernelKHR"] = lambda *_: INVALID_OPERATION

    async def replay(native):
        with gpu.record(native=native) as graph:
            y.fill(1)
            add(64, y, 2, 64)
        await graph.replay()

    backend.prefers_native_graphs = False
    with pytest.raises(aiogpu.UnsupportedError, match="printf"):
        await replay(native=True)
    backend.prefers_native_graphs = True
    await replay(native=None)
    assert await holds(y, 3)
