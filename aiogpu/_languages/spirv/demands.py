"""What images, descriptor arrays and device addresses ask of a device, kernel by kernel.

A capability holds for a whole module, and compilers declare some on sight of a declaration. So
these are worked out from the code, and one kernel's wants don't keep the others from running.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from aiogpu._languages.spirv import capabilities, descriptors, grammar, images, needs
from aiogpu._languages.spirv.binary import Instruction
from aiogpu._languages.spirv.grammar import Decoration, Opcode, Storage, opcodes
from aiogpu._languages.spirv.module import Function, SpirvModule

_UNBOUND = (Storage.Input, Storage.Workgroup, Storage.Private, Storage.PushConstant)
_REFUSED = {
    **dict.fromkeys(opcodes("89 90 93 94 97"), "depth-comparison samplers"),
    **dict.fromkeys(opcodes("305-316 320"), "sparse images"),
}
_NO_LEVELS = (Opcode.ImageGather, Opcode.ImageRead, Opcode.ImageWrite)
_BIAS_OR_LOD, _OFFSETS, _MIN_LOD = 0x3, 0x30, 0x80  # in the mask of image operands
_SAME_DESCRIPTOR = grammar.CHAINS | {Opcode.Load, Opcode.CopyObject, Opcode.SampledImage}


@dataclass
class Demand:
    capabilities: set[int] = field(default_factory=set)
    features: set[str] = field(default_factory=set)  # those that no capability stands for
    refused: set[str] = field(default_factory=set)  # what aiogpu runs on no device

    def add(self, other: "Demand") -> None:
        self.capabilities |= other.capabilities
        self.features |= other.features
        self.refused |= other.refused

    def all_features(self) -> set[str]:
        return self.features | capabilities.features(self.capabilities)


class Demands:
    """The demand of each type, global variable and function."""

    def __init__(self, module: SpirvModule, guessed: set[int]) -> None:
        self._module = module
        self._guessed = guessed
        self._known = {id: Demand({capabilities.ADDRESSES}) for id in module.forward_pointers}
        for item in module.preamble:
            if item.op in grammar.TYPES or item.op == Opcode.Variable:
                self._note(item.result, self._declaration(item))
        for id, function in module.functions.items():
            self._note(id, self._function(function))

    def of(self, ids: Iterable[int]) -> Demand:
        total = Demand()
        for id in ids:
            if id in self._known:
                total.add(self._known[id])
        return total

    def _note(self, id: int, demand: Demand) -> None:
        if demand.capabilities or demand.features or demand.refused:
            self._known[id] = demand

    def _declaration(self, item: Instruction) -> Demand:
        module, demand = self._module, self.of(item.ids())
        if item.op == Opcode.TypeImage:
            self._image_type(images.Image(*item.words[:8]), demand)
        elif item.op == Opcode.TypePointer and item.words[1] == Storage.PhysicalStorageBuffer:
            demand.capabilities.add(capabilities.ADDRESSES)
        elif item.op == Opcode.Variable and (storage := item.words[2]) not in _UNBOUND:
            type = descriptors.element_of(module, module.pointee(item.result))
            if storage not in descriptors.BOUND:
                demand.refused = {f"storage class {storage}"}
            elif type.op in grammar.ARRAYS:
                demand.refused = {"arrays of descriptor arrays"}
            elif storage == Storage.UniformConstant and not descriptors.kind_of(
                module, storage, type
            ):
                demand.refused = demand.refused or {"uniforms outside a block"}
        return demand

    def _image_type(self, image: images.Image, demand: Demand) -> None:
        texel = self._module.defined[image.texel]
        if image.dim not in images.SHAPES:
            shape = "rectangle" if image.dim == images.RECTANGLE else "subpass"
            demand.refused.add(f"{shape} images")
        elif image.multisampled:
            demand.refused.add("multisampled images")
        elif (texel.op, texel.words[1]) == (Opcode.TypeInt, 64):
            demand.capabilities.add(capabilities.INT64_IMAGES)
        elif texel.words[1] != 32:
            demand.refused.add(f"images that are read as {texel.words[1]}-bit numbers")
        if image.dim == images.CUBE and image.arrayed:
            demand.capabilities.add(capabilities.CUBE_ARRAYS[image.storage])

    def _function(self, function: Function) -> Demand:
        module = self._module
        code = [item for item in function.body if not module.is_non_semantic(item)]
        operands = (module.defined[id].type for item in code for id in item.ids())
        demand = self.of({*operands, *(item.type for item in code)})
        chosen: dict[int, str] = {}  # the kind of each descriptor that is picked at run time
        for item in code:
            if item.op in _REFUSED:
                demand.refused.add(_REFUSED[item.op])
            elif item.op in grammar.ON_IMAGES:
                self._image_use(item, demand)
            elif item.op in grammar.ATOMICS:
                demand.features.update(needs.atomic_needs(module, item, on_images=True))
            if item.op in _SAME_DESCRIPTOR:
                self._indexing(item, chosen, demand)
        return demand

    def _image_use(self, item: Instruction, demand: Demand) -> None:
        image = images.operand_of(self._module, item)
        assert image is not None
        if item.op in images.WITHOUT_FORMAT and (not image.format or image.id in self._guessed):
            demand.capabilities.add(images.WITHOUT_FORMAT[item.op])
        for mask in item.words[len(grammar.SHAPES[item.op][0]) :][:1]:
            if mask & _OFFSETS:
                demand.capabilities.add(capabilities.GATHER_EXTENDED)
            if mask & _MIN_LOD:
                demand.capabilities.add(capabilities.MIN_LOD)
            if mask & _BIAS_OR_LOD and item.op in _NO_LEVELS:
                demand.refused.add("AMD's levels of detail for images")

    def _indexing(self, item: Instruction, chosen: dict[int, str], demand: Demand) -> None:
        module, base = self._module, item.words[2]
        kind, marked = chosen.get(base, ""), [item.result]
        if item.op in grammar.CHAINS and len(item.words) > 3 and not kind:
            array, index = module.pointee(base), module.defined[item.words[3]]
            if array.op in grammar.ARRAYS and index.op not in grammar.CONSTANTS:
                storage = module.type_of(base).words[1]
                kind = descriptors.kind_of(module, storage, module.defined[array.words[1]])
                marked.append(index.result)
        if kind:
            chosen[item.result] = kind
            dynamic, non_uniform = capabilities.INDEXING[kind]
            demand.capabilities.add(dynamic)
            if any(Decoration.NonUniform in module.decorations(id) for id in marked):
                demand.capabilities |= {non_uniform, capabilities.NON_UNIFORM}
