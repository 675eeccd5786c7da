"""The process's Vulkan instance and its physical devices."""

import functools
import os
import uuid
from typing import Any

from aiogpu._backends.artifacts import Target
from aiogpu._backends.info import DeviceInfo, Limits
from aiogpu._backends.vulkan.api import NULL, Structs, check, enumerate_all, ffi, lib, text, vk
from aiogpu._backends.vulkan.features import Features
from aiogpu._errors import UnsupportedError

_NEWEST = (1, 3)
_SPIRV = {(1, 1): (1, 3), (1, 2): (1, 5), (1, 3): (1, 6)}
_VENDORS = {0x10DE: "NVIDIA", 0x1002: "AMD", 0x8086: "Intel", 0x106B: "Apple", 0x10005: "lavapipe"}
_PORTABILITY = "VK_KHR_portability_enumeration"


class Physical:
    def __init__(
        self, instance: Any, handle: Any, index: int, instance_version: tuple[int, int]
    ) -> None:
        self.handle = handle
        self.index = index
        self._structs = structs = Structs()
        self.properties = structs.keep(ffi.new("VkPhysicalDeviceProperties *"))
        lib.vkGetPhysicalDeviceProperties(handle, self.properties)
        self.limits = self.properties.limits
        self.version = min(_version(self.properties.apiVersion), instance_version)
        self.families = enumerate_all(
            lib.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", handle
        )
        self.usable = self.version >= (1, 1) and any(
            family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT for family in self.families
        )
        if not self.usable:
            return
        extensions = enumerate_all(
            lib.vkEnumerateDeviceExtensionProperties, "VkExtensionProperties", handle, NULL
        )
        offered = {text(extension.extensionName) for extension in extensions}
        self.features = Features(handle, self.version, offered)
        self.features.add_subgroups(self._query("SubgroupProperties", "SUBGROUP_PROPERTIES"))
        if "float_controls" in self.features.names:
            controls = self._query("FloatControlsProperties", "FLOAT_CONTROLS_PROPERTIES")
            self.features.add_float_controls(controls)
        if "cooperative_matrix" in self.features.names:
            self.features.add_matrix_shapes(self._matrix_shapes(instance))
        ids = self._query("IDProperties", "ID_PROPERTIES")
        self.uuid = str(uuid.UUID(bytes=bytes(ffi.buffer(ids.deviceUUID))))
        third = self._query("Maintenance3Properties", "MAINTENANCE_3_PROPERTIES")
        self.max_allocation: int = third.maxMemoryAllocationSize
        self._max_in_set: int = third.maxPerSetDescriptors
        if "local_size_id" in self.features.names:
            fourth = self._query("Maintenance4Properties", "MAINTENANCE_4_PROPERTIES")
            self.max_allocation = min(self.max_allocation, fourth.maxBufferSize)
        self.max_push_descriptors = 0
        if "push_descriptors" in self.features.names:
            push = self._query("PushDescriptorPropertiesKHR", "PUSH_DESCRIPTOR_PROPERTIES_KHR")
            self.max_push_descriptors = push.maxPushDescriptors
        self.driver = f"driver {self.properties.driverVersion:#x}"
        if self.version >= (1, 2):
            driver = self._query("DriverProperties", "DRIVER_PROPERTIES")
            self.driver = f"{text(driver.driverName)} {text(driver.driverInfo)}"
        self.bus = (0, index, 0)
        if "VK_EXT_pci_bus_info" in offered:
            pci = self._query("PCIBusInfoPropertiesEXT", "PCI_BUS_INFO_PROPERTIES_EXT")
            self.bus = (pci.pciDomain, pci.pciBus, pci.pciDevice)
        self.memory = structs.keep(ffi.new("VkPhysicalDeviceMemoryProperties *"))
        lib.vkGetPhysicalDeviceMemoryProperties(handle, self.memory)

    def _query(self, name: str, kind: str) -> Any:
        struct = self._structs.new(f"VkPhysicalDevice{name}", f"PHYSICAL_DEVICE_{kind}")
        lib.vkGetPhysicalDeviceProperties2(
            self.handle,
            self._structs.new(
                "VkPhysicalDeviceProperties2", "PHYSICAL_DEVICE_PROPERTIES_2", pNext=struct
            ),
        )
        return struct

    def _matrix_shapes(self, instance: Any) -> list[Any]:
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        query = ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(instance, name.encode()))
        count = ffi.new("uint32_t *")
        if query == NULL or query(self.handle, count, NULL) < 0:
            return []
        blank = {"sType": vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
        shapes = self._structs.array("VkCooperativeMatrixPropertiesKHR", [blank] * count[0])
        return [] if query(self.handle, count, shapes) < 0 else list(shapes)[: count[0]]

    def _max_descriptors(self, kind: str) -> int:
        """One limit is for a stage and one for the whole layout, and either may be the lower."""
        names = (f"maxPerStageDescriptor{kind}", f"maxDescriptorSet{kind}")
        return int(min(getattr(self.limits, name) for name in names))

    def describe(self) -> DeviceInfo:
        properties, limits = self.properties, self.limits
        heaps = self.memory.memoryHeaps[0 : self.memory.memoryHeapCount]
        memory = max(h.size for h in heaps if h.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)
        kinds = {vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "cpu", vk.VK_PHYSICAL_DEVICE_TYPE_OTHER: "other"}
        largest = min(self.max_allocation, memory)
        target = Target(
            backend="vulkan",
            address=(self.index,),
            name=text(properties.deviceName),
            kind=kinds.get(properties.deviceType, "gpu"),
            driver=f"{self.driver} {bytes(ffi.buffer(properties.pipelineCacheUUID)).hex()}",
            features=frozenset(self.features.names),
            spirv_version=_SPIRV[self.version],
            max_local_size=tuple(limits.maxComputeWorkGroupSize),
            max_local_items=limits.maxComputeWorkGroupInvocations,
            max_local_memory=limits.maxComputeSharedMemorySize,
            max_buffers=self._max_descriptors("StorageBuffers"),
            max_uniforms=self._max_descriptors("UniformBuffers"),
            max_sampled_images=self._max_descriptors("SampledImages"),
            max_storage_images=self._max_descriptors("StorageImages"),
            max_samplers=self._max_descriptors("Samplers"),
            max_resources=min(limits.maxPerStageResources, self._max_in_set),
        )
        return DeviceInfo(
            backend="vulkan",
            name=target.name,
            kind=target.kind,
            uuid=self.uuid,
            memory=memory,
            driver=self.driver,
            limits=Limits(
                max_buffer_size=largest,
                max_binding_size=min(limits.maxStorageBufferRange, largest),
                max_uniform_size=limits.maxUniformBufferRange,
                max_groups=tuple(limits.maxComputeWorkGroupCount),
                max_local_size=target.max_local_size,
                max_local_items=target.max_local_items,
                max_local_memory=target.max_local_memory,
                alignment=max(
                    limits.minStorageBufferOffsetAlignment, limits.minUniformBufferOffsetAlignment
                ),
            ),
            features=target.features,
            _target=target,
            _vendor=_VENDORS.get(properties.vendorID, ""),
            _discrete=properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
        )


@functools.cache
def physical_devices() -> list[Physical]:
    """One instance serves the process and is never destroyed: some drivers can't be reloaded."""
    structs = Structs()
    loader = ffi.new("uint32_t *")
    if not hasattr(lib, "vkEnumerateInstanceVersion"):
        raise UnsupportedError("the Vulkan loader is older than 1.1")
    check(lib.vkEnumerateInstanceVersion(loader), "starting Vulkan")
    version = min(_version(loader[0]), _NEWEST)
    offered = enumerate_all(
        lib.vkEnumerateInstanceExtensionProperties, "VkExtensionProperties", NULL
    )
    extensions = [_PORTABILITY] * any(text(e.extensionName) == _PORTABILITY for e in offered)
    info = structs.new(
        "VkInstanceCreateInfo",
        "INSTANCE_CREATE_INFO",
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if extensions else 0,
        pApplicationInfo=structs.new(
            "VkApplicationInfo",
            "APPLICATION_INFO",
            pEngineName=structs.array("char", b"aiogpu"),
            apiVersion=version[0] << 22 | version[1] << 12,
        ),
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=structs.strings(extensions),
    )
    instance = ffi.new("VkInstance *")
    result = lib.vkCreateInstance(info, NULL, instance)
    if result == vk.VK_ERROR_INCOMPATIBLE_DRIVER:
        return []
    check(result, "starting Vulkan")
    handles = enumerate_all(lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", instance[0])
    return [Physical(instance[0], each, index, version) for index, each in enumerate(handles)]


def list_devices() -> list[DeviceInfo]:
    if ffi.sizeof("void *") < 8:
        raise UnsupportedError("the Vulkan backend needs a 64-bit Python")
    usable = [physical for physical in physical_devices() if physical.usable]
    nvidia = [physical for physical in usable if physical.properties.vendorID == 0x10DE]
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is not None:
        # NVIDIA's OpenCL honours this by itself; its Vulkan doesn't.
        cards = list(dict.fromkeys(p.uuid for p in sorted(nvidia, key=lambda p: p.bus)))
        shown = [p for card in visible(setting, cards) for p in nvidia if p.uuid == card]
        usable = shown + [physical for physical in usable if physical not in nvidia]
    return [physical.describe() for physical in usable]


def visible(setting: str, cards: list[str]) -> list[str]:
    """The UUIDs that a CUDA_VISIBLE_DEVICES names. As in CUDA, a bad entry ends the list."""
    chosen: list[str] = []
    for entry in setting.lower().split(","):
        entry = entry.strip()
        if entry.isdecimal():
            matches = cards[int(entry) :][:1]
        else:
            matches = [card for card in cards if entry[4:] and f"gpu-{card}".startswith(entry)]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen


def _version(packed: int) -> tuple[int, int]:
    return packed >> 22 & 0x7F, packed >> 12 & 0x3FF
