"""What users say of images: their forms, their samplers and the colours that fill them."""

import functools
import operator
import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from aiogpu._arguments import hosts
from aiogpu._backends.images import FORMATS, Format, ImageForm, ImageSupport, kind_of
from aiogpu._core import LONGEST_ROW
from aiogpu._errors import ArgumentError, UnsupportedError

# In the order of their bits in a sampler's code, as player.pxd has it.
_FILTERS = ("nearest", "linear")
_ADDRESSES = ("clamp_to_edge", "border", "repeat", "mirrored_repeat")
LINEAR, NORMALIZED, SAMPLER_CODES = 1, 8, 16


@dataclass(frozen=True)
class Sampler:
    """How a kernel reads an image between its texels, and beyond its edges."""

    filter: Literal["nearest", "linear"] = "nearest"
    address: Literal["clamp_to_edge", "repeat", "mirrored_repeat", "border"] = "clamp_to_edge"
    normalized: bool = True  # coordinates run from 0 to 1; else they count texels

    def __post_init__(self) -> None:
        for name, allowed in (("filter", _FILTERS), ("address", _ADDRESSES)):
            if not isinstance(value := getattr(self, name), str) or value not in allowed:
                raise ArgumentError(
                    f"a sampler's {name} is one of {list(allowed)}, not {hosts.shown(value)}"
                )
        if not isinstance(self.normalized, bool):
            raise ArgumentError(
                f"`normalized` is True or False, not {hosts.shown(self.normalized)}"
            )
        if "repeat" in self.address and not self.normalized:
            raise ArgumentError(f"no device has {self.address!r} without normalized=True")

    @functools.cached_property
    def _code(self) -> int:
        address = _ADDRESSES.index(self.address) << 1
        return _FILTERS.index(self.filter) | address | NORMALIZED * self.normalized


def check_form(shape: Any, format: Any, layers: Any, support: ImageSupport) -> ImageForm:
    sizes = hosts.check_shape(shape)
    if not 1 <= len(sizes) <= 3 or 0 in sizes:
        raise ArgumentError(
            f"an image's shape is (w,), (h, w) or (d, h, w), with no 0 and no channels; got {sizes}"
        )
    if layers is not None:
        if isinstance(layers, bool) or not isinstance(layers, int | np.integer) or layers < 1:
            raise ArgumentError(f"`layers` is a positive int or None, not {hosts.shown(layers)}")
        if len(sizes) == 3:
            raise ArgumentError("no device has layers of 3-D images; leave `layers` out")
    if not isinstance(format, str):
        raise ArgumentError(f"a format is a name such as 'r32float', not {hosts.shown(format)}")
    width, height, depth = (*sizes[::-1], 1, 1)[:3]
    extent = (width, height, operator.index(layers or depth))
    name = f"{len(sizes)}d" + "[]" * bool(layers)
    what = f"{'layered ' * bool(layers)}{len(sizes)}-D images"
    if (name, format) not in support.abilities:
        offered = ", ".join(each for shape, each in support.abilities if shape == name)
        hint = "" if format in FORMATS else ", which aiogpu doesn't know"
        hint += " (pad RGB to RGBA)" * bool(re.match(r"rgb(8|16|32)", format))
        raise UnsupportedError(
            f"this device has no {what} of format {format!r:.40}{hint}; it has: {offered or 'none'}"
        )
    most = support.largest[name]
    most = (min(most[0], LONGEST_ROW // FORMATS[format].size), *most[1:])
    if any(map(operator.gt, extent, most)):
        raise UnsupportedError(
            f"this device's {what} are at most of shape {most[: len(sizes)][::-1]}"
            + f", with {most[2]:,} layers" * bool(layers)
            + f"; got {hosts.shown(sizes)}. Split the data over several images"
        )
    is_cubes = len(sizes) == 2 and width == height and bool(layers) and extent[2] % 6 == 0
    cubes = min(extent[2] // 6, 2) * is_cubes
    return ImageForm(kind_of(FORMATS[format], len(sizes), bool(layers), cubes), extent)


def array_shape(form: ImageForm) -> tuple[int, ...]:
    """Of its contents on the host."""
    kind, extent = form
    channels = (kind.format.channels,) * (kind.format.channels > 1)
    return (*extent[2:] * kind.layered, *extent[: kind.dimensions][::-1], *channels)


def colour_of(value: Any, format: Format) -> bytes:
    """Takes a texel as `read` gives it. Drivers take four numbers, as a kernel would write them."""
    try:
        texel = hosts.convert(value, format.dtype)
    except ArgumentError as error:
        raise ArgumentError(f"{error}{hosts.scale_of(format)}") from None
    if texel.shape not in ((), (format.channels,)):
        raise ArgumentError(
            f"fill takes one {format.dtype}, or one for each of the {format.channels} channels of "
            f"{format.name}; for more, use `write`"
        )
    texel = np.broadcast_to(texel, format.channels)
    if format.bits == 64:
        return texel.tobytes() + bytes(8)
    numbers = _decoded(texel, format) if format.bits else _unpacked(int(texel[0]), format)
    colour = np.zeros(4, f"{format.number}4")
    colour[["rgba".index(channel) for channel in format.order]] = numbers
    return colour.tobytes()


def _decoded(texel: np.ndarray, format: Format) -> np.ndarray:
    if "norm" not in format.encoding:
        return texel
    most = np.iinfo(format.dtype).max
    if texel.min() < -most:
        raise ArgumentError(f"{format.name} is filled with {-most} and up, which stands for -1")
    numbers: np.ndarray = texel / most
    if format.encoding == "unorm-srgb":
        light = numbers[:3]
        numbers[:3] = np.where(light <= 0.04045, light / 12.92, ((light + 0.055) / 1.055) ** 2.4)
    return numbers


def _unpacked(word: int, format: Format) -> np.ndarray:
    if format.encoding == "ufloat":  # each is the top of a half, without its sign
        halves = [(word & 2047) << 4, (word >> 11 & 2047) << 4, word >> 22 << 5]
        return np.array(halves, "u2").view("f2")
    most = np.array([1023, 1023, 1023, 3])
    numbers: np.ndarray = word >> np.arange(0, 40, 10) & most
    return numbers / most if format.encoding == "unorm" else numbers
