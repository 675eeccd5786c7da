"""Vulkan's formats, what a device can do with them, and making images."""

import functools
from typing import Any

from aiogpu._backends.images import FORMATS, Ability, Format, ImageForm, ImageSupport
from aiogpu._backends.vulkan.api import ffi, lib, number, vk
from aiogpu._backends.vulkan.context import Bound, Context, Made
from aiogpu._backends.vulkan.devices import Physical
from aiogpu._errors import UnsupportedError

_ENCODINGS = {"float": "SFLOAT", "unorm-srgb": "SRGB"}
_ON_IMAGES: dict[Ability, int] = {
    "sampled": vk.VK_FORMAT_FEATURE_SAMPLED_IMAGE_BIT,
    "storage": vk.VK_FORMAT_FEATURE_STORAGE_IMAGE_BIT,
    "linear": vk.VK_FORMAT_FEATURE_SAMPLED_IMAGE_FILTER_LINEAR_BIT,
    "atomic": vk.VK_FORMAT_FEATURE_STORAGE_IMAGE_ATOMIC_BIT,
}
_ON_TEXELS: dict[Ability, int] = {
    "sampled": vk.VK_FORMAT_FEATURE_UNIFORM_TEXEL_BUFFER_BIT,
    "storage": vk.VK_FORMAT_FEATURE_STORAGE_TEXEL_BUFFER_BIT,
    "atomic": vk.VK_FORMAT_FEATURE_STORAGE_TEXEL_BUFFER_ATOMIC_BIT,
}
_COPIED = 0xC000  # VK_FORMAT_FEATURE_TRANSFER_SRC_BIT and _DST_BIT, which the binding lacks


def _number_of(format: Format) -> int:
    channels = "".join(f"{channel.upper()}{format.bits}" for channel in format.order)
    name = f"{channels}_{_ENCODINGS.get(format.encoding, format.encoding.upper())}"
    if not format.bits:
        channels = "A2B10G10R10" if format.order == "rgba" else "B10G11R11"
        name = f"{channels}_{format.encoding.upper()}_PACK32"
    return int(getattr(vk, f"VK_FORMAT_{name}"))


NUMBERS = [_number_of(format) for format in FORMATS.values()]


@functools.cache
def support_of(physical: Physical) -> ImageSupport:
    limits, properties = physical.limits, ffi.new("VkFormatProperties *")
    line, side, edge = (getattr(limits, f"maxImageDimension{n}D") for n in (1, 2, 3))
    largest = {
        "1d": (line, 1, 1),
        "1d[]": (line, 1, limits.maxImageArrayLayers),
        "2d": (side, side, 1),
        "2d[]": (side, side, limits.maxImageArrayLayers),
        "3d": (edge, edge, edge),
        "texels": (limits.maxTexelBufferElements, 1, 1),
    }
    abilities = {}
    for format in FORMATS.values():
        lib.vkGetPhysicalDeviceFormatProperties(physical.handle, NUMBERS[format.index], properties)
        tiled = properties.optimalTilingFeatures
        for shape in largest:
            bits, names = tiled * (tiled & _COPIED == _COPIED), _ON_IMAGES
            if shape == "texels":
                bits, names = properties.bufferFeatures, _ON_TEXELS
            if able := frozenset(name for name, bit in names.items() if bits & bit):
                abilities[shape, format.name] = able
    return ImageSupport(abilities, largest, limits.minTexelBufferOffsetAlignment)


def allocate(context: Context, form: ImageForm) -> Bound:
    """Its layout is still undefined."""
    kind, (width, height, depth) = form
    physical = context.physical
    able = support_of(physical).abilities[kind.shape, kind.format.name]
    usage = vk.VK_IMAGE_USAGE_TRANSFER_SRC_BIT | vk.VK_IMAGE_USAGE_TRANSFER_DST_BIT
    usage |= vk.VK_IMAGE_USAGE_SAMPLED_BIT * ("sampled" in able)
    usage |= vk.VK_IMAGE_USAGE_STORAGE_BIT * ("storage" in able)
    depth, layers = (1, depth) if kind.layered else (depth, 1)
    fields = {
        "format": NUMBERS[kind.format.index],
        "imageType": kind.dimensions - 1,
        "tiling": vk.VK_IMAGE_TILING_OPTIMAL,
        "usage": usage,
        "flags": vk.VK_IMAGE_CREATE_CUBE_COMPATIBLE_BIT * bool(kind.cubes),
    }
    _check(physical, form, fields)
    image = context.create_shared(
        "Image", extent=(width, height, depth), mipLevels=1, arrayLayers=layers, samples=1, **fields
    )
    made: Made = [("Image", image)]

    def view(name: str, wanted: object = True) -> int:
        if not wanted:
            return 0
        handle = context.create(
            "ImageView",
            "IMAGE_VIEW",
            image=image,
            viewType=getattr(vk, f"VK_IMAGE_VIEW_TYPE_{name}"),
            format=fields["format"],
            subresourceRange=(vk.VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, layers),
        )
        made.append(("ImageView", handle))
        return number(handle)

    try:
        context.give_memory(made, f"allocating an image of {form.nbytes:,} bytes")
        views = (
            view(f"{kind.dimensions}D" + "_ARRAY" * kind.layered),
            view("CUBE", kind.cubes == 1),
            view("CUBE_ARRAY", kind.cubes and "cube_arrays" in physical.features.names),
        )
    except BaseException:
        context.unmake(made)
        raise
    bound = Bound(form.nbytes, made)
    # A queue that only copies may want whole tiles, and wants each row to begin at a word.
    grain = physical.families[context.queues[-1][0]].minImageTransferGranularity
    any_queue = grain.width == grain.height == grain.depth == 1 and not width * kind.format.size % 4
    bound.hold_image(form, any_queue, views)
    return bound


def _check(physical: Physical, form: ImageForm, fields: dict[str, Any]) -> None:
    """A format may have lower limits than the device, and past them nothing is defined."""
    most = ffi.new("VkImageFormatProperties *")
    lib.vkGetPhysicalDeviceImageFormatProperties(physical.handle, *fields.values(), most)
    extent = most.maxExtent
    room = (extent.width, extent.height, most.maxArrayLayers if form.kind.layered else extent.depth)
    if any(map(int.__gt__, form.extent, room)) or form.nbytes > most.maxResourceSize:
        raise UnsupportedError(
            f"this device's {form.kind.dimensions}-D images of {form.kind.format.name} are at most "
            f"{room} large (width, height, depth or layers), and {most.maxResourceSize:,} bytes; "
            "use smaller ones, or another format"
        )
