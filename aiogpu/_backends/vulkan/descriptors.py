"""The two ways to bind buffers: push descriptors, or else descriptor sets."""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

from aiogpu._backends.vulkan.api import Structs, check, ffi, pointer, vk
from aiogpu._backends.vulkan.context import Allocation, Context
from aiogpu._languages.signature import Signature

_TYPES = {
    "buffer": vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
    "uniform": vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER,
}
_COMPUTE = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_INFO = struct.Struct("QQQ")  # VkDescriptorBufferInfo
_SETS_IN_POOL = 64


def describe(allocation: Allocation, offset: int, size: int) -> bytes:
    # A range can't be empty. One byte holds no element, so `length()` is still 0.
    return _INFO.pack(allocation.handle.value, offset, max(size, 1))


class Sets:
    """Descriptor sets, written once. Recordings hold them, so none is reused while in flight."""

    __slots__ = ("_spare", "handles")

    def __init__(self, handles: Any, spare: list[Any]) -> None:
        self.handles = handles
        self._spare = spare

    def __del__(self) -> None:
        self._spare.append(self.handles)


class Descriptors:
    """Binds the buffers of one kernel."""

    def __init__(self, context: Context, signature: Signature, create: Callable[..., Any]) -> None:
        self._context = context
        self._create = create
        self._bound = bound = [
            p for p in signature.parameters if p.kind != "value" and not p.unused
        ]
        numbers = {parameter.set for parameter in bound}
        # Only one set of a layout can be pushed.
        self.pushes = len(numbers) == 1 and len(bound) <= context.max_push_descriptors
        self.layouts = [
            self._layout(number, self.pushes and number in numbers)
            for number in range(max(numbers, default=-1) + 1)
        ]
        # One array of writes serves every launch; only the buffers that it points to change.
        self._infos = ffi.new("VkDescriptorBufferInfo[]", len(bound))
        self._view = memoryview(ffi.buffer(self._infos))
        self._writes = ffi.new(
            "VkWriteDescriptorSet[]",
            [
                {
                    "sType": vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                    "dstBinding": parameter.binding,
                    "descriptorCount": 1,
                    "descriptorType": _TYPES[parameter.kind],
                    "pBufferInfo": self._infos + index,
                }
                for index, parameter in enumerate(bound)
            ],
        )
        self._pushed = (len(self.layouts) - 1, len(bound), pointer(self._writes))
        self._spare: list[Any] = []

    def push(self, commands: Any, layout: Any, infos: bytes) -> None:
        self._view[:] = infos
        self._context.quick.vkCmdPushDescriptorSetKHR(commands, _COMPUTE, layout, *self._pushed)

    def write(self, infos: bytes) -> Sets:
        if not self._spare:
            self._add_pool()
        sets = Sets(self._spare.pop(), self._spare)
        self._view[:] = infos
        for write, parameter in zip(self._writes, self._bound, strict=True):
            write.dstSet = ffi.cast("VkDescriptorSet", sets.handles[parameter.set])
        self._context.quick.vkUpdateDescriptorSets(self._context.handle, *self._pushed[1:], 0, None)
        return sets

    def bind(self, commands: Any, layout: Any, sets: Sets) -> None:
        self._context.quick.vkCmdBindDescriptorSets(
            commands, _COMPUTE, layout, 0, len(sets.handles), sets.handles, 0, None
        )

    def _layout(self, number: int, pushed: bool) -> Any:
        bindings = [
            {
                "binding": parameter.binding,
                "descriptorType": _TYPES[parameter.kind],
                "descriptorCount": 1,
                "stageFlags": vk.VK_SHADER_STAGE_COMPUTE_BIT,
            }
            for parameter in self._bound
            if parameter.set == number
        ]
        array = ffi.new("VkDescriptorSetLayoutBinding[]", bindings)
        return self._create(
            "DescriptorSetLayout",
            "DESCRIPTOR_SET_LAYOUT",
            flags=vk.VK_DESCRIPTOR_SET_LAYOUT_CREATE_PUSH_DESCRIPTOR_BIT_KHR if pushed else 0,
            bindingCount=len(bindings),
            pBindings=array,
        )

    def _add_pool(self) -> None:
        structs, each = Structs(), len(self.layouts)
        kinds = [parameter.kind for parameter in self._bound]
        sizes = [(_TYPES[kind], kinds.count(kind) * _SETS_IN_POOL) for kind in set(kinds)]
        pool = self._create(
            "DescriptorPool",
            "DESCRIPTOR_POOL",
            maxSets=each * _SETS_IN_POOL,
            poolSizeCount=len(sizes),
            pPoolSizes=structs.array("VkDescriptorPoolSize", sizes),
        )
        info = structs.new(
            "VkDescriptorSetAllocateInfo",
            "DESCRIPTOR_SET_ALLOCATE_INFO",
            descriptorPool=pool,
            descriptorSetCount=each * _SETS_IN_POOL,
            pSetLayouts=structs.array("VkDescriptorSetLayout", self.layouts * _SETS_IN_POOL),
        )
        handles = (ctypes.c_uint64 * each * _SETS_IN_POOL)()
        allocate = self._context.quick.vkAllocateDescriptorSets
        check(allocate(self._context.handle, pointer(info), handles), "binding buffers")
        self._spare += handles
