"""Formats and forms of images, in the same terms for every backend."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

Encoding = Literal["unorm", "snorm", "uint", "sint", "float", "ufloat", "unorm-srgb"]
Ability = Literal["sampled", "storage", "linear", "atomic"]


@dataclass(frozen=True, eq=False)
class Format:
    name: str  # WebGPU's
    index: int  # in `FORMATS`, by which a player knows it
    order: str  # of the channels in memory
    bits: int  # of a channel; 0 where all are packed into one word
    encoding: Encoding

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        kind = {"snorm": "i", "sint": "i", "float": "f"}.get(self.encoding, "u")
        return np.dtype(f"{kind}{self.bits // 8 or 4}")

    @functools.cached_property
    def channels(self) -> int:
        """As the host counts them."""
        return len(self.order) if self.bits else 1

    @functools.cached_property
    def size(self) -> int:
        return self.channels * self.dtype.itemsize

    @property
    def number(self) -> str:
        """What a kernel reads it as: "f", "i" or "u"."""
        return {"uint": "u", "sint": "i"}.get(self.encoding, "f")


def _formats() -> dict[str, Format]:
    rows: list[tuple[str, str, int, Encoding]] = []
    encodings: dict[int, tuple[Encoding, ...]] = {
        8: ("unorm", "snorm", "uint", "sint"),
        16: ("unorm", "snorm", "uint", "sint", "float"),
        32: ("uint", "sint", "float"),
    }
    for order in ("r", "rg", "rgba"):
        for bits, each in encodings.items():
            rows += [(f"{order}{bits}{encoding}", order, bits, encoding) for encoding in each]
    rows += [
        ("rgba8unorm-srgb", "rgba", 8, "unorm-srgb"),
        ("bgra8unorm", "bgra", 8, "unorm"),
        ("bgra8unorm-srgb", "bgra", 8, "unorm-srgb"),
        ("rgb10a2unorm", "rgba", 0, "unorm"),
        ("rgb10a2uint", "rgba", 0, "uint"),
        ("rg11b10ufloat", "rgb", 0, "ufloat"),
        ("r64uint", "r", 64, "uint"),
        ("r64sint", "r", 64, "sint"),
    ]
    return {name: Format(name, index, *rest) for index, (name, *rest) in enumerate(rows)}  # type: ignore[arg-type]


FORMATS = _formats()


@dataclass(frozen=True, eq=False)
class ImageKind:
    """All that a kernel's declaration can ask of an image. Get one from `kind_of`."""

    format: Format
    dimensions: int
    layered: bool
    cubes: int  # 0; 1 if its layers are the faces of one cube; 2 if of several

    @property
    def shape(self) -> str:
        return f"{self.dimensions}d" + "[]" * self.layered


kind_of = functools.cache(ImageKind)


class ImageForm(NamedTuple):
    """Images of one form can stand in for each other."""

    kind: ImageKind
    extent: tuple[int, int, int]  # width, height, and depth or layers

    @property
    def nbytes(self) -> int:
        return math.prod(self.extent) * self.kind.format.size


@dataclass(frozen=True)
class ImageSupport:
    """What a device can do, by shape: "1d", "1d[]", "2d", "2d[]", "3d" and "texels"."""

    abilities: Mapping[tuple[str, str], frozenset[Ability]] = field(
        default_factory=dict
    )  # and format
    largest: Mapping[str, tuple[int, int, int]] = field(default_factory=dict)  # extents
    texel_alignment: int = 1
