"""How one kernel's resources are bound: by push descriptors, or else by descriptor sets."""

from collections.abc import Callable
from typing import Any, NamedTuple

from aiogpu._backends.vulkan.api import ffi, vk
from aiogpu._languages.signature import Parameter, Signature


class Binding(NamedTuple):
    access: int  # which of a step's it takes
    set: int
    number: int
    type: int
    length: int
    view: int  # of an image: 0 for its own, 1 as a cube, 2 as an array of cubes


def bindings_of(signature: Signature) -> list[Binding]:
    return [
        Binding(index, p.set, p.binding, _type_of(p), p.count or 1, _view_of(p))
        for index, p in _accesses(signature)
        if not (p.unused or p.by_address)
    ]


def pointers_of(signature: Signature) -> list[tuple[int, int]]:
    """The access and the offset of each device address among the push constants."""
    return [(index, p.offset) for index, p in _accesses(signature) if p.by_address]


def _accesses(signature: Signature) -> "enumerate[Parameter]":
    return enumerate(p for p in signature.parameters if p.kind != "value")


def _type_of(parameter: Parameter) -> int:
    image = parameter.image
    if image is None:
        name = {"buffer": "STORAGE_BUFFER", "uniform": "UNIFORM_BUFFER"}.get(
            parameter.kind, "SAMPLER"
        )
    elif image.shape == "texels":
        name = "STORAGE_TEXEL_BUFFER" if image.storage else "UNIFORM_TEXEL_BUFFER"
    elif image.combined:
        name = "COMBINED_IMAGE_SAMPLER"
    else:
        name = "STORAGE_IMAGE" if image.storage else "SAMPLED_IMAGE"
    return int(getattr(vk, f"VK_DESCRIPTOR_TYPE_{name}"))


def _view_of(parameter: Parameter) -> int:
    image = parameter.image
    return 1 + image.layered if image is not None and image.shape == "cube" else 0


class Descriptors:
    def __init__(self, signature: Signature, most_pushed: int, create: Callable[..., Any]) -> None:
        self._create = create
        self.bindings = bindings = bindings_of(signature)
        numbers = {binding.set for binding in bindings}
        # Only one set of a layout can be pushed.
        self.pushes = len(numbers) == 1 and sum(each.length for each in bindings) <= most_pushed
        self.layouts = [
            self._layout(number, self.pushes and number in numbers)
            for number in range(max(numbers, default=-1) + 1)
        ]

    def _layout(self, number: int, pushed: bool) -> Any:
        bindings = [
            {
                "binding": binding.number,
                "descriptorType": binding.type,
                "descriptorCount": binding.length,
                "stageFlags": vk.VK_SHADER_STAGE_COMPUTE_BIT,
            }
            for binding in self.bindings
            if binding.set == number
        ]
        array = ffi.new("VkDescriptorSetLayoutBinding[]", bindings)
        return self._create(
            "DescriptorSetLayout",
            "DESCRIPTOR_SET_LAYOUT",
            flags=vk.VK_DESCRIPTOR_SET_LAYOUT_CREATE_PUSH_DESCRIPTOR_BIT_KHR if pushed else 0,
            bindingCount=len(bindings),
            pBindings=array,
        )
