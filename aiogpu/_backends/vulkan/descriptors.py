"""How one kernel's buffers are bound: by push descriptors, or else by descriptor sets."""

from collections.abc import Callable
from typing import Any

from aiogpu._backends.vulkan.api import ffi, vk
from aiogpu._languages.signature import Signature

_TYPES = {
    "buffer": vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
    "uniform": vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER,
}


class Descriptors:
    def __init__(self, signature: Signature, most_pushed: int, create: Callable[..., Any]) -> None:
        self._create = create
        accesses = [p for p in signature.parameters if p.kind != "value"]
        self._bound = bound = [p for p in accesses if not p.unused]
        self.bindings = [
            (index, p.set, p.binding, _TYPES[p.kind])
            for index, p in enumerate(accesses)
            if not p.unused
        ]
        numbers = {parameter.set for parameter in bound}
        # Only one set of a layout can be pushed.
        self.pushes = len(numbers) == 1 and len(bound) <= most_pushed
        self.layouts = [
            self._layout(number, self.pushes and number in numbers)
            for number in range(max(numbers, default=-1) + 1)
        ]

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
