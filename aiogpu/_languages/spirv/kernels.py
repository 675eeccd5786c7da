"""What each entry point uses, and the signature that follows from it."""

from dataclasses import dataclass, replace

from aiogpu._errors import BuildError
from aiogpu._languages.signature import Parameter, Signature, StructMember, Type
from aiogpu._languages.spirv import grammar
from aiogpu._languages.spirv.binary import Instruction
from aiogpu._languages.spirv.constants import Constants
from aiogpu._languages.spirv.grammar import Decoration, Opcode, Storage
from aiogpu._languages.spirv.module import SpirvModule
from aiogpu._languages.spirv.types import Layouts, unique

# Entry points share functions and types, so their sum can be far larger than the module.
MAX_STEPS = 1_000_000

_BOUND = (Storage.UniformConstant, Storage.Uniform, Storage.StorageBuffer)
_UNBOUND = (Storage.Input, Storage.Workgroup, Storage.Private, Storage.PushConstant)
_OPAQUE: dict[int, str] = {
    Opcode.TypeImage: "images",
    Opcode.TypeSampledImage: "images",
    Opcode.TypeSampler: "samplers",
}
_ADDRESSES = "device addresses"
_ONE_FILE = (5, 11)  # HLSL and Slang, whose entry points all see every global
SLANG_PARAMETERS = "entryPointParams"  # the struct in which it gathers an entry point's parameters


@dataclass(frozen=True)
class EntryPoint:
    entry: Instruction
    signature: Signature
    functions: set[int]
    variables: list[int]  # the global ones that it uses
    local_memory: int
    scalar_layout: bool


class EntryPointReader:
    def __init__(self, module: SpirvModule, constants: Constants) -> None:
        self._module = module
        self._constants = constants
        self._layouts = Layouts(module, constants.length)
        self._steps = 0
        self._scalar_layout = False
        self._reads: dict[tuple[int, int], set[int] | None] = {}
        languages = {item.words[0] for item in module.preamble if item.op == Opcode.Source}
        self._shared = [
            id
            for id in (() if languages.isdisjoint(_ONE_FILE) else module.variables)
            if module.name(id).partition(".")[0] != SLANG_PARAMETERS
        ]
        # What aiogpu lacks for a type, a variable or a function.
        self._lacks = dict.fromkeys(module.forward_pointers, _ADDRESSES)
        for item in module.preamble:
            if (item.op in grammar.TYPES or item.op == Opcode.Variable) and (
                why := self._lack(item)
            ):
                self._lacks[item.result] = why
            if item.op == Opcode.TypeArray:
                constants.length(item)  # a driver sizes every array, used or not
        for id, function in module.functions.items():
            for item in function.body:
                if item.type in self._lacks:
                    self._lacks.setdefault(id, self._lacks[item.type])

    def read(self, entry: Instruction) -> EntryPoint:
        module = self._module
        functions, used = self._reach(entry.words[1])
        lacks = {self._lacks[id] for id in (*used, *functions) if id in self._lacks}
        declared = used + self._unused(entry, used)
        bindings: dict[tuple[int, int], list[int]] = {}
        for id in declared:
            if self._storage(id) in _BOUND:
                bindings.setdefault(self._place(id), []).append(id)
        self._scalar_layout = False
        parameters = []
        in_use = set(used)
        for place, ids in sorted(bindings.items()):
            kinds = {self._kind(id) for id in ids if id in in_use}
            if len(kinds) > 1:
                lacks.add(f"descriptors of different kinds at set {place[0]}, binding {place[1]}")
            alike = [id for id in ids if self._kind(id) == self._kind(ids[0])]
            parameters.append(replace(self._binding(place, alike), unused=not kinds))
        pushed = [id for id in declared if self._storage(id) == Storage.PushConstant]
        if len(in_use.intersection(pushed)) > 1:
            raise BuildError(
                f"Kernel {entry.text!r} uses several push-constant blocks; Vulkan allows one."
            )
        values: list[Parameter] = []
        if pushed and pushed[0] not in self._lacks:
            members = self._block(pushed[0], uniform=False).members
            read = self._members_read(pushed[0], functions)
            values = [
                Parameter(m.name, "value", m.type, True, offset=m.offset, unused=not is_read)
                for m, is_read in ((m, read is None or i in read) for i, m in enumerate(members))
            ]
        # Among several entry points, what one doesn't use must not take a name from what it does.
        last = [len(module.entries) > 1 and parameter.unused for parameter in parameters]
        last += [len(module.entries) > 1 and pushed[0] not in in_use for _ in values]
        parameters += values
        taken = {"local": 1}  # a launch keeps that keyword for itself
        for index in sorted(range(len(parameters)), key=last.__getitem__):
            name = unique(parameters[index].name, taken)
            parameters[index] = replace(parameters[index], name=name)
        signature = Signature(
            entry.text,
            tuple(parameters),
            self._constants.local_size(entry),
            push_size=max((value.offset + value.type.size for value in values), default=0),
            unsupported=f"it uses {' and '.join(sorted(lacks))}" if lacks else "",
        )
        shared = [module.pointee(id) for id in used if self._storage(id) == Storage.Workgroup]
        memory = sum(self._layouts.packed_size(type.result) for type in shared)
        return EntryPoint(entry, signature, functions, used, memory, self._scalar_layout)

    def _unused(self, entry: Instruction, used: list[int]) -> list[int]:
        """Users count what they wrote, used or not; but they could not pass an image."""
        module = self._module
        if len(module.entries) == 1:
            return sorted(module.variables.keys() - set(used) - self._lacks.keys())
        self._spend(len(self._shared))
        taken = {self._place(id) for id in used if self._storage(id) in _BOUND}
        return [
            id
            for id in sorted({*entry.ids()[1:], *self._shared} - set(used) - self._lacks.keys())
            if self._storage(id) == Storage.PushConstant
            or (Decoration.Binding in module.decorations(id) and self._place(id) not in taken)
        ]

    def _members_read(self, block: int, functions: set[int]) -> set[int] | None:
        """The indices of the members that this code may read. None for all."""
        module, read = self._module, set()
        for id in functions:
            if block not in module.functions[id].variables:
                continue
            if (id, block) not in self._reads:
                self._reads[id, block] = _members_named(module, id, block)
            if (members := self._reads[id, block]) is None:
                return None
            read |= members
        return read

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise BuildError(
                "Taken together, the shader's kernels use more functions, variables and types "
                f"than the limit of {MAX_STEPS:,}."
            )

    def _lack(self, item: Instruction) -> str:
        if item.op in _OPAQUE:
            return _OPAQUE[item.op]
        if item.op == Opcode.TypePointer and item.words[1] == Storage.PhysicalStorageBuffer:
            return _ADDRESSES
        inherited = next((self._lacks[id] for id in item.ids() if id in self._lacks), "")
        if inherited or item.op != Opcode.Variable or item.words[2] in _UNBOUND:
            return inherited
        if item.words[2] not in _BOUND:
            return f"storage class {item.words[2]}"
        if self._module.pointee(item.result).op in grammar.ARRAYS:
            return "descriptor arrays"
        return "uniforms outside a block" if item.words[2] == Storage.UniformConstant else ""

    def _reach(self, start: int) -> tuple[set[int], list[int]]:
        module = self._module
        functions, variables, queue = {start}, set[int](), [start]
        for id in queue:
            function = module.functions[id]
            self._spend(1 + len(function.calls) + len(function.variables))
            variables |= function.variables
            queue += function.calls - functions
            functions |= function.calls
        queue = list(variables)
        for id in queue:  # a pointer may start out at another variable
            for initial in module.variables[id].words[3:]:
                if initial in module.variables and initial not in variables:
                    self._spend(1)
                    variables.add(initial)
                    queue.append(initial)
        return functions, sorted(variables, key=lambda id: module.variables[id].at)

    def _storage(self, id: int) -> int:
        return self._module.variables[id].words[2]

    def _place(self, id: int) -> tuple[int, int]:
        marks = self._module.decorations(id)
        if Decoration.Binding not in marks:
            raise BuildError(f"The shader's resource {self._name(id) or id!r} has no binding.")
        return marks.get(Decoration.DescriptorSet, 0), marks[Decoration.Binding]

    def _kind(self, id: int) -> str:
        if id in self._lacks:
            return "unsupported"
        old_style = Decoration.BufferBlock in self._module.decorations(
            self._module.pointee(id).result
        )
        return "buffer" if old_style or self._storage(id) == Storage.StorageBuffer else "uniform"

    def _name(self, id: int) -> str:
        module, block = self._module, self._module.pointee(id)
        name = module.name(id).removeprefix(f"{SLANG_PARAMETERS}.").removeprefix("globalParams.")
        if not name and block.op == Opcode.TypeStruct and len(block.words) == 2:
            name = module.name(block.result, 0)
        return name or module.name(block.result)

    def _block(self, id: int, uniform: bool) -> Type:
        type = self._module.pointee(id)
        marks = self._module.decorations(type.result)
        if type.op != Opcode.TypeStruct or not marks.keys() & {
            Decoration.Block,
            Decoration.BufferBlock,
        }:
            raise self._module.variables[id].error("is a resource, but not a block")
        layout = self._layouts.of(type.result, uniform)
        self._spend(layout.nodes)
        self._scalar_layout |= not layout.standard
        if layout.type.kind == "struct":
            return layout.type
        member = StructMember("data", 0, layout.type)  # a box of Slang's is the block itself
        return Type("struct", "struct", layout.type.size, members=(member,))

    def _binding(self, place: tuple[int, int], ids: list[int]) -> Parameter:
        set, binding = place
        name = self._name(ids[0]) or f"set{set}_" * (set != 0) + f"binding{binding}"
        kind = self._kind(ids[0])
        if kind == "unsupported":
            opaque = Type("opaque", self._lacks[ids[0]], 0)
            return Parameter(
                name, "unsupported", opaque, set=set, binding=binding, lacks=opaque.name
            )
        blocks = [self._block(id, kind == "uniform") for id in ids]
        types = blocks if kind == "uniform" else list(map(_element, blocks))
        first, *aliases = dict.fromkeys(types) if len(types) > 1 else types
        return Parameter(
            name,
            "uniform" if kind == "uniform" else "buffer",
            first,
            readonly=kind == "uniform" or all(map(self._is_readonly, ids)),
            set=set,
            binding=binding,
            aliases=tuple(aliases),
            min_size=max(block.size for block in blocks),
            whole_block=first is blocks[0],
        )

    def _is_readonly(self, id: int) -> bool:
        marks, block = self._module.decorations, self._module.pointee(id)
        members = range(len(block.words) - 1)
        return Decoration.NonWritable in marks(id) or all(
            Decoration.NonWritable in marks(block.result, index) for index in members
        )


def _members_named(module: SpirvModule, function: int, block: int) -> set[int] | None:
    members = set()
    for item in module.functions[function].body:
        if block in item.ids() and not module.is_non_semantic(item):
            is_chain = (
                item.op in (Opcode.AccessChain, Opcode.InBoundsAccessChain) and len(item.words) > 3
            )
            if not is_chain or (index := module.defined[item.words[3]]).op != Opcode.Constant:
                return None
            members.add(index.words[2])
    return members


def _element(block: Type) -> Type:
    """A block's lone number, or the element of its lone array with its padding; else the block."""
    if len(block.members) == 1 and block.members[0].offset == 0:
        array = block.members[0].type
        if array.kind == "scalar":
            return array
        if array.element is not None and array.name.endswith("]"):  # not a vector or a matrix
            return replace(array.element, size=array.stride)
    return block
