"""A logical device, its queues and its memory."""

import threading
from typing import Any

from aiogpu._backends.artifacts import Target
from aiogpu._backends.seam import Garbage
from aiogpu._backends.vulkan.api import (
    NULL,
    Functions,
    Structs,
    check,
    create,
    ffi,
    lib,
    number,
    pointer,
    vk,
)
from aiogpu._backends.vulkan.devices import physical_devices
from aiogpu._errors import OutOfMemoryError

_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
# Every device has coherent host memory, and with it no range needs flushing or invalidating.
_HOST = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT  # or else reading it crawls


class Queue:
    def __init__(self, handle: Any, family: int) -> None:
        self.handle = pointer(handle)
        self.family = family
        self.lock = threading.Lock()  # Vulkan leaves it to us to keep submits apart


class Allocation:
    """One buffer that spans one allocation of memory."""

    def __init__(self, size: int, buffer: Any) -> None:
        self.size = size
        self.buffer = buffer
        self.handle = pointer(buffer)
        self.memory = NULL
        self.address = 0


def choose_queues(families: Any) -> list[tuple[int, int]]:
    """The family and index of the queues for kernels, for uploads and for downloads."""
    flags = [family.queueFlags for family in families]
    engines = vk.VK_QUEUE_COMPUTE_BIT | vk.VK_QUEUE_GRAPHICS_BIT
    main = next(i for i, f in enumerate(flags) if f & vk.VK_QUEUE_COMPUTE_BIT)
    # A family that can do nothing but copy is the DMA engines, which run beside kernels.
    dma = [i for i, f in enumerate(flags) if f & vk.VK_QUEUE_TRANSFER_BIT and not f & engines]
    side = dma[0] if dma else main
    count = min(families[side].queueCount, 2 if dma else 3)
    return [(main, 0), (side, max(count - 2, 0)), (side, count - 1)]


class Context:
    def __init__(self, target: Target) -> None:
        self.physical = physical = physical_devices()[target.address[0]]
        self.garbage = Garbage()
        # Past this count a driver need not refuse: what it does is undefined.
        self._allocations_left = threading.Semaphore(physical.limits.maxMemoryAllocationCount)
        places = choose_queues(physical.families)
        counts = {family: index + 1 for family, index in sorted(places)}
        structs = Structs()
        queues = [
            {
                "sType": vk.VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                "queueFamilyIndex": family,
                "queueCount": count,
                "pQueuePriorities": structs.array("float", [1.0] * count),
            }
            for family, count in counts.items()
        ]
        extensions = physical.features.extensions
        info = structs.new(
            "VkDeviceCreateInfo",
            "DEVICE_CREATE_INFO",
            pNext=physical.features.chain,
            queueCreateInfoCount=len(queues),
            pQueueCreateInfos=structs.array("VkDeviceQueueCreateInfo", queues),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=structs.strings(extensions),
        )
        self.device = create(lib.vkCreateDevice, "VkDevice", "opening it", physical.handle, info)
        self.handle = pointer(self.device)
        self.blocking = Functions(self.device, keep_gil=False)
        self.quick = Functions(self.device, keep_gil=True)
        made = {place: self._queue(*place) for place in set(places)}
        self.queue, self.upload_queue, self.download_queue = (made[place] for place in places)
        self.families = list(counts)
        self.max_push_descriptors = physical.max_push_descriptors
        self.pipelines: set[Any] = set()  # the driver objects of kernels that are still loaded

    def create(self, kind: str, structure_type: str, **fields: Any) -> Any:
        """Makes a `VkKind` with `vkCreateKind`."""
        info = Structs().new(f"Vk{kind}CreateInfo", f"{structure_type}_CREATE_INFO", **fields)
        function = getattr(self.blocking, f"vkCreate{kind}")
        return create(function, f"Vk{kind}", f"creating a {kind}", self.device, info)

    def destroy(self, kind: str, handle: Any) -> None:
        getattr(self.blocking, f"vkDestroy{kind}")(self.device, handle, NULL)

    def allocate(self, size: int, host: bool) -> Allocation:
        shared = len(self.families) > 1
        families = ffi.new("uint32_t[]", self.families)
        buffer = self.create(
            "Buffer",
            "BUFFER",
            size=size,
            usage=_USAGE,
            sharingMode=vk.VK_SHARING_MODE_CONCURRENT if shared else vk.VK_SHARING_MODE_EXCLUSIVE,
            queueFamilyIndexCount=len(families) if shared else 0,
            pQueueFamilyIndices=families,
        )
        allocation = Allocation(size, buffer)
        try:
            self._back(allocation, host)
        except BaseException:
            self.free(allocation)
            raise
        return allocation

    def free(self, allocation: Allocation) -> None:
        self.destroy("Buffer", allocation.buffer)
        if allocation.memory != NULL:
            self.blocking.vkFreeMemory(self.device, allocation.memory, NULL)
            self._allocations_left.release()

    def close(self) -> None:
        for objects in list(self.pipelines):
            objects.destroy()
        self.blocking.vkDestroyDevice(self.device, NULL)

    def _back(self, allocation: Allocation, host: bool) -> None:
        doing = f"allocating {allocation.size:,} bytes"
        api, device = self.blocking, self.device
        needs = ffi.new("VkMemoryRequirements *")
        api.vkGetBufferMemoryRequirements(device, allocation.buffer, needs)
        info = Structs().new(
            "VkMemoryAllocateInfo",
            "MEMORY_ALLOCATE_INFO",
            allocationSize=needs.size,
            memoryTypeIndex=self._memory_type(needs, host),
        )
        allocation.memory = self._allocate_memory(info, doing)
        check(api.vkBindBufferMemory(device, allocation.buffer, allocation.memory, 0), doing)
        if host:
            address = ffi.new("void **")
            check(api.vkMapMemory(device, allocation.memory, 0, needs.size, 0, address), doing)
            allocation.address = number(address[0])

    def _allocate_memory(self, info: Any, doing: str) -> Any:
        if not self._allocations_left.acquire(blocking=False):
            most = self.physical.limits.maxMemoryAllocationCount
            raise OutOfMemoryError(
                f"the driver's limit of {most:,} allocations was reached while {doing}; "
                "release buffers, or use fewer and larger ones"
            )
        try:
            allocate = self.blocking.vkAllocateMemory
            return create(allocate, "VkDeviceMemory", doing, self.device, info)
        except BaseException:
            self._allocations_left.release()
            raise

    def _memory_type(self, needs: Any, host: bool) -> int:
        memory = self.physical.memory
        # Drivers list types with fewer extra properties first, so the first match is the plainest.
        for wanted in (_HOST | _CACHED, _HOST) if host else (_LOCAL, 0):
            for index in range(memory.memoryTypeCount):
                kind = memory.memoryTypes[index]
                if (
                    needs.memoryTypeBits >> index & 1
                    and kind.propertyFlags & wanted == wanted
                    and needs.size <= memory.memoryHeaps[kind.heapIndex].size
                ):
                    return index
        raise OutOfMemoryError(f"no memory of the device can hold {needs.size:,} bytes")

    def _queue(self, family: int, index: int) -> Queue:
        handle = ffi.new("VkQueue *")
        self.blocking.vkGetDeviceQueue(self.device, family, index, handle)
        return Queue(handle[0], family)
