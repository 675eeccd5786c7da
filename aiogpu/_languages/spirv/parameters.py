"""The parameters that a module's variables stand for."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from aiogpu._errors import BuildError
from aiogpu._languages.signature import ImageType, Parameter, StructMember, Type
from aiogpu._languages.spirv import descriptors, images
from aiogpu._languages.spirv.binary import Instruction
from aiogpu._languages.spirv.constants import Constants
from aiogpu._languages.spirv.grammar import Decoration, Opcode
from aiogpu._languages.spirv.module import SpirvModule
from aiogpu._languages.spirv.tracing import ATOMIC, READS, WRITES
from aiogpu._languages.spirv.types import Layouts

SLANG_PARAMETERS = "entryPointParams"  # the struct in which it gathers an entry point's parameters

_BLOCKS = (Decoration.Block, Decoration.BufferBlock)
_RAW_BLOCKS = ("type.ByteAddressBuffer", "type.RWByteAddressBuffer")  # as DXC names them
_LAID_OUT = (
    *(Opcode.TypeInt, Opcode.TypeFloat, Opcode.TypeVector),
    *(Opcode.TypeArray, Opcode.TypeStruct, Opcode.TypePointer),
)


class Parameters:
    def __init__(
        self,
        module: SpirvModule,
        constants: Constants,
        guessed: set[int],
        spend: Callable[[int], None],
    ) -> None:
        self._module = module
        self._constants = constants
        self._guessed = guessed
        self._spend = spend
        self.layouts = Layouts(module, constants.length)
        self.scalar_layout: set[int] = set()  # the variables that were found to need it

    def place(self, id: int) -> tuple[int, int]:
        marks = self._module.decorations(id)
        if Decoration.Binding not in marks:
            raise BuildError(f"The shader's resource {self._name(id) or id!r} has no binding.")
        return marks.get(Decoration.DescriptorSet, 0), marks[Decoration.Binding]

    def kind(self, id: int) -> str:
        storage = self._module.variables[id].words[2]
        if kind := descriptors.kind_of(self._module, storage, self._one(id)):
            return kind
        raise self._module.variables[id].error("is a resource, but not a block")

    def likeness(self, id: int) -> str | ImageType:
        """Equal for variables that one argument can serve."""
        return self._image_type(id)[1] or self.kind(id)

    def count(self, id: int) -> int:
        """The length of a sized array of descriptors, or 0."""
        type = self._module.pointee(id)
        return self._constants.length(type) if type.op == Opcode.TypeArray else 0

    def is_unsized(self, id: int) -> bool:
        return self._module.pointee(id).op == Opcode.TypeRuntimeArray

    def refused(self, id: int, why: str) -> Parameter:
        return replace(self._start(id), type=Type("opaque", why, 0), lacks=why)

    def binding(self, ids: list[int], uses: Mapping[int, int]) -> Parameter:
        """For variables at one binding, which are alike."""
        kind = self.kind(ids[0])
        start = replace(self._start(ids[0]), count=max(map(self.count, ids)))
        if kind == "sampler":
            return replace(start, kind="sampler", type=Type("opaque", "sampler", 0), readonly=True)
        if kind not in ("buffer", "uniform"):
            return self._image(start, ids, uses)
        blocks = [self._block(id, self._one(id), kind == "uniform") for id in ids]
        types = blocks if kind == "uniform" else list(map(_element, blocks))
        first, *aliases = dict.fromkeys(types) if len(types) > 1 else types
        if any(self._module.name(self._one(id).result) in _RAW_BLOCKS for id in ids):
            aliases.append(Type("opaque", "void", 0))  # it takes a buffer of any dtype
        return replace(
            start,
            kind="uniform" if kind == "uniform" else "buffer",
            type=first,
            readonly=kind == "uniform" or all(map(self._is_readonly, ids)),
            aliases=tuple(aliases),
            min_size=max(block.size for block in blocks),
            whole_block=first is blocks[0],
        )

    def pushed(self, id: int) -> Iterator[Parameter]:
        """One for each member of a block of push constants."""
        module, block = self._module, self._module.pointee(id)
        if module.decorations(block.result).keys().isdisjoint(_BLOCKS):
            raise module.variables[id].error("is a resource, but not a block")
        members = self._block(id, block, uniform=False).members
        for member, type in zip(members, block.words[1:], strict=False):
            value = Parameter(member.name, "value", member.type, True, offset=member.offset)
            pointer = module.defined[type]
            yield self._address(id, value, pointer) if pointer.op == Opcode.TypePointer else value

    def _address(self, variable: int, value: Parameter, pointer: Instruction) -> Parameter:
        module, target = self._module, self._module.defined[pointer.words[2]]
        buffer = replace(
            value, kind="buffer", by_address=True, readonly=value.type.address == "readonly"
        )
        if Decoration.Block in module.decorations(target.result):
            block = self._block(variable, target, uniform=False)
            element = _element(block)
            return replace(buffer, type=element, min_size=block.size, whole_block=element is block)
        if target.op not in _LAID_OUT:
            return replace(buffer, type=Type("opaque", "void", 0))
        element = self._lay_out(variable, target, uniform=False)
        stride = module.decorations(pointer.result).get(Decoration.ArrayStride, 0)
        return replace(buffer, type=replace(element, size=max(stride, element.size)))

    def _image(self, start: Parameter, ids: list[int], uses: Mapping[int, int]) -> Parameter:
        name, image = self._image_type(ids[0])
        assert image is not None
        marks = [self._module.decorations(id) for id in ids]
        readonly = not image.storage or all(Decoration.NonWritable in each for each in marks)
        if image.storage:
            reads, writes, atomic = (
                any(uses.get(id, 0) & use for id in ids) for use in (READS, WRITES, ATOMIC)
            )
            # GLSL's `readonly writeonly` is for an image of which only the size is asked.
            writes |= not readonly and all(Decoration.NonReadable in each for each in marks)
            image = replace(image, reads=reads, writes=writes, atomic=atomic)
        opaque = Type("opaque", name, 0)
        readonly = readonly and not image.writes
        return replace(start, kind="image", type=opaque, readonly=readonly, image=image)

    def _image_type(self, id: int) -> tuple[str, ImageType | None]:
        type = self._one(id)
        image = images.image_of(self._module, type)
        if image is None:
            return "", None
        combined = type.op == Opcode.TypeSampledImage
        return images.describe(self._module, image, combined, image.id in self._guessed)

    def _start(self, id: int) -> Parameter:
        set, binding = self.place(id)
        name = self._name(id) or f"set{set}_" * (set != 0) + f"binding{binding}"
        return Parameter(name, "unsupported", Type("opaque", "", 0), set=set, binding=binding)

    def _one(self, id: int) -> Instruction:
        """The type of a variable's descriptor, or of each of them."""
        return descriptors.element_of(self._module, self._module.pointee(id))

    def _name(self, id: int) -> str:
        module, block = self._module, self._one(id)
        name = module.name(id).removeprefix(f"{SLANG_PARAMETERS}.").removeprefix("globalParams.")
        if not name and block.op == Opcode.TypeStruct and len(block.words) == 2:
            name = module.name(block.result, 0)
        return name or module.name(block.result)

    def _lay_out(self, variable: int, type: Instruction, uniform: bool) -> Type:
        layout = self.layouts.of(type.result, uniform)
        self._spend(layout.nodes)
        if not layout.standard:
            self.scalar_layout.add(variable)
        return layout.type

    def _block(self, variable: int, type: Instruction, uniform: bool) -> Type:
        if type.op != Opcode.TypeStruct:
            raise self._module.variables[variable].error("is a resource, but not a block")
        block = self._lay_out(variable, type, uniform)
        if block.kind == "struct":
            return block
        member = StructMember("data", 0, block)  # a box of Slang's is the block itself
        return Type("struct", "struct", block.size, members=(member,))

    def _is_readonly(self, id: int) -> bool:
        marks = self._module.decorations(id)
        return Decoration.NonWritable in marks or self.layouts.is_readonly(self._one(id))


def _element(block: Type) -> Type:
    """A block's lone number, or the element of its lone array with its padding; else the block."""
    if len(block.members) == 1 and block.members[0].offset == 0:
        array = block.members[0].type
        if array.kind == "scalar":
            return array
        if array.element is not None and array.name.endswith("]"):  # not a vector or a matrix
            return replace(array.element, size=array.stride)
    return block
