"""OpenCL's formats and descriptions of images, and which of them a device has."""

import ctypes
import re
from ctypes import byref, c_size_t, c_uint32, c_void_p
from typing import Any

from aiogpu._backends.images import FORMATS, Ability, Format, ImageForm, ImageSupport
from aiogpu._backends.opencl.api import MEM_READ_WRITE, Functions, check

Extents = dict[str, tuple[int, int, int]]

_TYPES = {
    "2d": 0x10F1,
    "3d": 0x10F2,
    "2d[]": 0x10F3,
    "1d": 0x10F4,
    "1d[]": 0x10F5,
    "texels": 0x10F6,
}
_ORDERS = {"r": 0x10B0, "rg": 0x10B2, "rgba": 0x10B5, "bgra": 0x10B6}
_SRGB_ORDERS = {"rgba": 0x10C1, "bgra": 0x10C2}
_CHANNELS = {
    "snorm8": 0x10D0, "snorm16": 0x10D1, "unorm8": 0x10D2, "unorm16": 0x10D3, "sint8": 0x10D7,
    "sint16": 0x10D8, "sint32": 0x10D9, "uint8": 0x10DA, "uint16": 0x10DB, "uint32": 0x10DC,
    "float16": 0x10DD, "float32": 0x10DE, "unorm-srgb8": 0x10D2,
}  # fmt: skip
_MOST_LISTED = 1024


class _Description(ctypes.Structure):
    _fields_ = (
        ("type", c_uint32),
        ("extent", c_size_t * 3),
        ("layers", c_size_t),
        ("pitches", c_size_t * 2),
        ("levels_and_samples", c_uint32 * 2),
        ("buffer", c_void_p),
    )


def codes_of(format: Format) -> tuple[int, int]:
    """Its channels' order and type. A zero says that OpenCL has no such format."""
    orders = _SRGB_ORDERS if format.encoding == "unorm-srgb" else _ORDERS
    return orders.get(format.order, 0), _CHANNELS.get(f"{format.encoding}{format.bits}", 0)


def describe(form: ImageForm) -> tuple[Any, Any]:
    """The format and the description that `clCreateImage` takes."""
    kind = form.kind
    extent = form.extent[: kind.dimensions]
    description = _Description(_TYPES[kind.shape], extent, form.extent[2] * kind.layered)
    return (c_uint32 * 2)(*codes_of(kind.format)), byref(description)


def largest_of(device: Any) -> Extents:
    if not device.image_support:
        return {}
    width, height, layers = (
        device.image2d_max_width,
        device.image2d_max_height,
        device.image_max_array_size,
    )
    return {
        "1d": (width, 1, 1),
        "1d[]": (width, 1, layers),
        "2d": (width, height, 1),
        "2d[]": (width, height, layers),
        "3d": (device.image3d_max_width, device.image3d_max_height, device.image3d_max_depth),
        "texels": (device.image_max_buffer_size, 1, 1),
    }


def unsound_formats(device: Any) -> tuple[str, ...]:
    """PoCL 3 lists these, and its kernels read garbage from them. PoCL 7 is right."""
    return ("r16float",) if re.search(r"PoCL [123]\.", device.platform.version, re.I) else ()


def support_of(
    cl: Functions, context: c_void_p, largest: Extents, alignment: int, unsound: tuple[str, ...]
) -> ImageSupport:
    abilities = {}
    for shape in largest:
        listed, count = (c_uint32 * 2 * _MOST_LISTED)(), c_uint32()
        status = cl.clGetSupportedImageFormats(
            context, MEM_READ_WRITE, _TYPES[shape], _MOST_LISTED, listed, byref(count)
        )
        check(status, "opening it")
        offered = {tuple(codes) for codes in listed[: count.value]}
        for format in FORMATS.values():
            if codes_of(format) in offered and format.name not in unsound:
                able: list[Ability] = ["sampled", "storage", "linear"]
                abilities[shape, format.name] = frozenset(able[: 2 + (format.number == "f")])
    return ImageSupport(abilities, largest, alignment)
