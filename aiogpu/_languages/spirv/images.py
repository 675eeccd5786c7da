"""Image types: what they declare, and the formats that compilers only guessed."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from aiogpu._languages.signature import ImageType
from aiogpu._languages.spirv import capabilities, grammar
from aiogpu._languages.spirv.binary import Instruction
from aiogpu._languages.spirv.grammar import Opcode
from aiogpu._languages.spirv.module import SpirvModule
from aiogpu._languages.spirv.offer import Offer

CUBE, RECTANGLE, TEXELS = 3, 4, 5
SHAPES: dict[int, Literal["1d", "2d", "3d", "cube", "texels"]] = {
    0: "1d",
    1: "2d",
    2: "3d",
    CUBE: "cube",
    TEXELS: "texels",
}
# In the order of SPIR-V's numbers.
FORMATS = (
    "", "rgba32float", "rgba16float", "r32float", "rgba8unorm", "rgba8snorm", "rg32float",
    "rg16float", "rg11b10ufloat", "r16float", "rgba16unorm", "rgb10a2unorm", "rg16unorm",
    "rg8unorm", "r16unorm", "r8unorm", "rgba16snorm", "rg16snorm", "rg8snorm", "r16snorm",
    "r8snorm", "rgba32sint", "rgba16sint", "rgba8sint", "r32sint", "rg32sint", "rg16sint",
    "rg8sint", "r16sint", "r8sint", "rgba32uint", "rgba16uint", "rgba8uint", "r32uint",
    "rgb10a2uint", "rg32uint", "rg16uint", "rg8uint", "r16uint", "r8uint", "r64uint", "r64sint",
)  # fmt: skip
WITHOUT_FORMAT: dict[int, int] = {
    Opcode.ImageRead: capabilities.READ_WITHOUT_FORMAT,
    Opcode.ImageWrite: capabilities.WRITE_WITHOUT_FORMAT,
}
_SUFFIXES = {"cube": "Cube", "texels": "Buffer"}


class Image(NamedTuple):
    """The operands of an OpTypeImage."""

    id: int
    texel: int
    dim: int
    depth: int
    arrayed: int
    multisampled: int
    sampled: int
    format: int

    @property
    def storage(self) -> bool:
        return self.sampled == 2


def image_of(module: SpirvModule, type: Instruction) -> Image | None:
    """The image that this type is, with or without a sampler."""
    if type.op == Opcode.TypeSampledImage:
        type = module.defined[type.words[1]]
    return Image(*type.words[:8]) if type.op == Opcode.TypeImage else None


def operand_of(module: SpirvModule, item: Instruction) -> Image | None:
    """The image that one of `grammar.ON_IMAGES` works on."""
    type = module.type_of(item.words[0 if item.op == Opcode.ImageWrite else 2])
    if item.op == Opcode.ImageTexelPointer and type.op == Opcode.TypePointer:
        type = module.defined[type.words[2]]
    return image_of(module, type)


def describe(
    module: SpirvModule, image: Image, combined: bool, guessed: bool
) -> tuple[str, ImageType]:
    """Its name in GLSL, and all but how it is used."""
    texel, shape = module.defined[image.texel], SHAPES[image.dim]
    number: Literal["f", "i", "u"] = (
        "f" if texel.op == Opcode.TypeFloat else "i" if texel.words[2] else "u"
    )
    prefix = number.strip("f") + "64" * (texel.words[1] == 64)
    noun = "image" if image.storage else "sampler" if combined else "texture"
    name = prefix + noun + _SUFFIXES.get(shape, shape.upper()) + "Array" * image.arrayed
    # A sampled image is read in its own format, but a plain buffer has none.
    has_format = not guessed and (image.storage or shape == "texels")
    return name, ImageType(
        shape,
        layered=bool(image.arrayed),
        storage=image.storage,
        combined=combined and shape != "texels",
        number=number,
        format=FORMATS[image.format] if has_format else "",
    )


def guessed_formats(module: SpirvModule, offer: Offer) -> set[int]:
    """The image types that are better off with no format.

    In Direct3D an `RWTexture2D<float4>` takes an image of any format. Compilers declare a 32-bit
    one for it, and leave no sign that the user didn't.
    """
    if not module.is_from_hlsl:
        return set()
    images = (Image(*item.words[:8]) for item in module.preamble if item.op == Opcode.TypeImage)
    guessed = {i.id for i in images if i.storage and i.dim != TEXELS and "32" in FORMATS[i.format]}
    if not guessed:
        return guessed
    needs_format = {Opcode.ImageTexelPointer} | {
        op for op, need in WITHOUT_FORMAT.items() if offer.lacking(capabilities.features({need}))
    }
    for item in module.instructions:
        if item.op in needs_format and (image := operand_of(module, item)):
            guessed.discard(image.id)
    return guessed


def drop_formats(items: Iterable[Instruction], types: set[int]) -> Iterator[Instruction]:
    """Types that become equal are merged, as SPIR-V forbids two of a kind."""
    first: dict[tuple[int, ...], int] = {}
    merged: dict[int, int] = {}
    result = []
    for item in items:
        op, words = item.op, list(item.words)
        if op == Opcode.TypeImage and words[0] in types:
            words[7] = 0
        for at in _places_of_types(item):
            words[at] = merged.get(words[at], words[at])
        if op in (Opcode.TypeImage, Opcode.TypeSampledImage, Opcode.TypeFunction):
            same = first.setdefault((op, *words[1:]), words[0])
            if same != words[0]:
                merged[words[0]] = same
                continue
        result.append(Instruction(op, tuple(words), item.at))
    for item in result:
        if item.op == Opcode.GroupDecorate:
            yield Instruction(item.op, tuple(id for id in item.words if id not in merged))
        elif item.op not in grammar.ON_ONE_ID or item.words[0] not in merged:
            yield item


def _places_of_types(item: Instruction) -> Iterable[int]:
    """The operands that may be the type of an image or of a function."""
    if item.op in (Opcode.TypeStruct, Opcode.TypeFunction):
        return range(1, len(item.words))
    if item.op in grammar.ARRAYS or item.op == Opcode.TypeSampledImage:
        return (1,)
    if item.op == Opcode.TypePointer:
        return (2,)
    if item.op == Opcode.Function:
        return (0, 3)
    return (0,) if item.type else ()
