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
    vk,
)
from aiogpu._backends.vulkan.devices import physical_devices
from aiogpu._core import WORK_QUEUE_COUNT, Allocation
from aiogpu._errors import OutOfMemoryError

_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_STORAGE_TEXEL_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_UNIFORM_TEXEL_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_USAGE_BY_ADDRESS, _ALLOCATE_ADDRESS = 0x20000, 2  # the binding has no names for these bits
_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
# Every device has coherent host memory, and with it no range needs flushing or invalidating.
_HOST = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT  # or else reading it crawls

Made = list[tuple[str, Any]]  # a buffer or an image, its memory, then any views: kinds and handles


class Bound(Allocation):
    """One buffer or image that spans one allocation of memory."""

    def __init__(self, size: int, made: Made, address: int = 0, device_address: int = 0) -> None:
        super().__init__(size, number(made[0][1]), address, device_address)
        self.made = made


def choose_queues(families: Any) -> list[tuple[int, int]]:
    """The family and index of each queue: those for kernels, then for uploads and downloads."""
    flags = [family.queueFlags for family in families]
    engines = vk.VK_QUEUE_COMPUTE_BIT | vk.VK_QUEUE_GRAPHICS_BIT
    able = [i for i, f in enumerate(flags) if f & vk.VK_QUEUE_COMPUTE_BIT]
    # NVIDIA runs the queues of a family without graphics side by side, and the others in turn.
    plain = [i for i in able if not flags[i] & vk.VK_QUEUE_GRAPHICS_BIT]
    main = next((i for i in plain if families[i].queueCount > 1), able[0])
    # A family that can do nothing but copy is the DMA engines, which run beside kernels.
    dma = [i for i, f in enumerate(flags) if f & vk.VK_QUEUE_TRANSFER_BIT and not f & engines]
    side = dma[0] if dma else main
    work = max(min(families[main].queueCount - (0 if dma else 2), WORK_QUEUE_COUNT), 1)
    count = min(families[side].queueCount, 2 if dma else work + 2)
    return [*((main, index) for index in range(work)), (side, max(count - 2, 0)), (side, count - 1)]


class Context:
    def __init__(self, target: Target, for_work: bool = True) -> None:
        """One that is not `for_work` only compiles, and is spared the cost of many queues."""
        self.physical = physical = physical_devices()[target.address[0]]
        self.garbage = Garbage()
        # Past this count a driver need not refuse: what it does is undefined.
        self._allocations_left = threading.Semaphore(physical.limits.maxMemoryAllocationCount)
        places = choose_queues(physical.families)[: None if for_work else 1]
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
        self.api = Functions(self.device)
        self.queues = [(family, self._queue(family, index)) for family, index in places]
        self.families = list(counts)
        self.max_push_descriptors = physical.max_push_descriptors
        self.pipelines: set[Any] = set()  # the driver objects of kernels that are still loaded

    def create(self, kind: str, structure_type: str, **fields: Any) -> Any:
        """Makes a `VkKind` with `vkCreateKind`."""
        info = Structs().new(f"Vk{kind}CreateInfo", f"{structure_type}_CREATE_INFO", **fields)
        function = getattr(self.api, f"vkCreate{kind}")
        return create(function, f"Vk{kind}", f"creating a {kind}", self.device, info)

    def destroy(self, kind: str, handle: Any) -> None:
        getattr(self.api, f"vkDestroy{kind}")(self.device, handle, NULL)

    def create_shared(self, kind: str, **fields: Any) -> Any:
        """A buffer or an image that all the queues may use."""
        shared = len(self.families) > 1
        families = ffi.new("uint32_t[]", self.families)
        return self.create(
            kind,
            kind.upper(),
            sharingMode=vk.VK_SHARING_MODE_CONCURRENT if shared else vk.VK_SHARING_MODE_EXCLUSIVE,
            queueFamilyIndexCount=len(families) if shared else 0,
            pQueueFamilyIndices=families,
            **fields,
        )

    def allocate(self, size: int, host: bool) -> Bound:
        has_address = not host and "device_addresses" in self.physical.features.names
        usage = _USAGE | _USAGE_BY_ADDRESS * has_address
        buffer = self.create_shared("Buffer", size=size, usage=usage)
        made: Made = [("Buffer", buffer)]
        doing, address = f"allocating {size:,} bytes", ffi.new("void **")
        try:
            memory = self.give_memory(made, doing, host, has_address)
            if host:
                check(self.api.vkMapMemory(self.device, memory, 0, size, 0, address), doing)
            device_address = self._address_of(buffer) if has_address else 0
        except BaseException:
            self.unmake(made)
            raise
        return Bound(size, made, number(address[0]), device_address)

    def give_memory(
        self, made: Made, doing: str, host: bool = False, has_address: bool = False
    ) -> Any:
        [(kind, handle)], needs = made, ffi.new("VkMemoryRequirements *")
        getattr(self.api, f"vkGet{kind}MemoryRequirements")(self.device, handle, needs)
        memory = self._allocate_memory(needs, host, has_address, doing)
        made.append(("Memory", memory))
        check(getattr(self.api, f"vkBind{kind}Memory")(self.device, handle, memory, 0), doing)
        return memory

    def free(self, allocation: Bound) -> None:
        self.unmake(allocation.made)

    def unmake(self, made: Made) -> None:
        for kind, handle in made[2:] + made[:1]:
            self.destroy(kind, handle)
        for _, memory in made[1:2]:
            self.api.vkFreeMemory(self.device, memory, NULL)
            self._allocations_left.release()

    def close(self) -> None:
        for objects in list(self.pipelines):
            objects.destroy()
        self.api.vkDestroyDevice(self.device, NULL)

    def _address_of(self, buffer: Any) -> int:
        name = "vkGetBufferDeviceAddress" + "KHR" * (self.physical.version < (1, 2))
        info = Structs().new(
            "VkBufferDeviceAddressInfo", "BUFFER_DEVICE_ADDRESS_INFO", buffer=buffer
        )
        return int(getattr(self.api, name)(self.device, info))

    def _allocate_memory(self, needs: Any, host: bool, has_address: bool, doing: str) -> Any:
        structs = Structs()
        flags = structs.new(
            "VkMemoryAllocateFlagsInfo",
            "MEMORY_ALLOCATE_FLAGS_INFO",
            flags=_ALLOCATE_ADDRESS,
        )
        info = structs.new(
            "VkMemoryAllocateInfo",
            "MEMORY_ALLOCATE_INFO",
            pNext=flags if has_address else NULL,
            allocationSize=needs.size,
            memoryTypeIndex=self._memory_type(needs, host),
        )
        if not self._allocations_left.acquire(blocking=False):
            most = self.physical.limits.maxMemoryAllocationCount
            raise OutOfMemoryError(
                f"the driver's limit of {most:,} allocations was reached while {doing}; "
                "release buffers or images, or use fewer and larger ones"
            )
        try:
            allocate = self.api.vkAllocateMemory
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

    def _queue(self, family: int, index: int) -> int:
        handle = ffi.new("VkQueue *")
        self.api.vkGetDeviceQueue(self.device, family, index, handle)
        return number(handle[0])
