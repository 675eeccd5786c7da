"""Kinds of descriptor, and the room in arrays of them that have no length."""

from collections import Counter
from collections.abc import Iterable, Mapping

from aiogpu._errors import BuildError
from aiogpu._languages.spirv import grammar, images
from aiogpu._languages.spirv.binary import MAX_IDS, Instruction
from aiogpu._languages.spirv.grammar import Decoration, Opcode, Storage
from aiogpu._languages.spirv.module import SpirvModule

MAX_ROOM = 1024  # each launch pads its list to this length
BOUND = (Storage.UniformConstant, Storage.Uniform, Storage.StorageBuffer)

# The limits that each kind counts against.
LIMITS = {
    "buffer": ("buffers", "resources"),
    "uniform": ("uniforms", "resources"),
    "sampler": ("samplers",),
    "sampled_image": ("sampled_images", "resources"),
    "combined_image": ("sampled_images", "samplers", "resources"),
    "storage_image": ("storage_images", "resources"),
    "sampled_texel": ("sampled_images", "resources"),
    "storage_texel": ("storage_images", "resources"),
}


def element_of(module: SpirvModule, type: Instruction) -> Instruction:
    return module.defined[type.words[1]] if type.op in grammar.ARRAYS else type


def kind_of(module: SpirvModule, storage: int, type: Instruction) -> str:
    """One of `LIMITS`, or "" if this is not the type of a descriptor."""
    if storage == Storage.UniformConstant:
        if image := images.image_of(module, type):
            use = "storage" if image.storage else "sampled"
            if image.dim == images.TEXELS:
                return f"{use}_texel"
            return "combined_image" if type.op == Opcode.TypeSampledImage else f"{use}_image"
        return "sampler" if type.op == Opcode.TypeSampler else ""
    marks = module.decorations(type.result)
    if storage not in BOUND or marks.keys().isdisjoint((Decoration.Block, Decoration.BufferBlock)):
        return ""
    old_style = Decoration.BufferBlock in marks
    return "buffer" if old_style or storage == Storage.StorageBuffer else "uniform"


def share_room(
    sized: Iterable[tuple[str, int]], unsized: Iterable[str], limits: Mapping[str, int]
) -> dict[str, int]:
    """The length of one kernel's unsized arrays, by kind: equal parts of what the rest leave."""
    left = dict(limits)
    for kind, count in sized:
        for limit in left.keys() & LIMITS[kind]:
            left[limit] -= count
    sharers = Counter(limit for kind in unsized for limit in LIMITS[kind])
    shares = {limit: max(left[limit] // max(sharers[limit], 1), 1) for limit in left}
    return {
        kind: min(MAX_ROOM, *(shares.get(limit, MAX_ROOM) for limit in counted))
        for kind, counted in LIMITS.items()
    }


def give_lengths(
    items: list[Instruction], rooms: Mapping[int, int], bound: int
) -> tuple[list[Instruction], int]:
    """Size these array types, so that any device takes them. Also returns the new bound of ids."""
    arrays = [i.words[0] for i in items if i.op == Opcode.TypeRuntimeArray and i.words[0] in rooms]
    if not arrays:
        return items, bound
    uint = next((i for i in items if i.op == Opcode.TypeInt and i.words[1:] == (32, 0)), None)
    if uint is None:
        uint, bound = Instruction(Opcode.TypeInt, (bound, 32, 0)), bound + 1
    lengths = {room: bound + at for at, room in enumerate(sorted({rooms[id] for id in arrays}))}
    if bound + len(lengths) > MAX_IDS:
        raise BuildError("The SPIR-V module leaves no ids for the lengths of its arrays.")
    ahead = [uint]
    ahead += (Instruction(Opcode.Constant, (uint.words[0], id, n)) for n, id in lengths.items())
    result: list[Instruction] = []
    for item in items:
        if item.op in grammar.TYPES:
            result += ahead
            ahead = []
        if item.op == Opcode.TypeRuntimeArray and item.words[0] in rooms:
            length = lengths[rooms[item.words[0]]]
            result.append(Instruction(Opcode.TypeArray, (*item.words, length), item.at))
        elif item is not uint:
            result.append(item)
    return result, bound + len(lengths)
