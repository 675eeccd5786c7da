"""What each entry point uses, and the signature that follows from it."""

from collections import defaultdict
from dataclasses import dataclass, replace

from aiogpu._errors import BuildError
from aiogpu._languages.signature import Parameter, Signature
from aiogpu._languages.spirv import capabilities, descriptors, grammar
from aiogpu._languages.spirv.binary import Instruction
from aiogpu._languages.spirv.constants import Constants
from aiogpu._languages.spirv.demands import Demand, Demands
from aiogpu._languages.spirv.grammar import Decoration, Opcode, Storage
from aiogpu._languages.spirv.module import SpirvModule
from aiogpu._languages.spirv.offer import Offer
from aiogpu._languages.spirv.parameters import SLANG_PARAMETERS, Parameters
from aiogpu._languages.spirv.tracing import trace_images
from aiogpu._languages.spirv.types import unique

# Entry points share functions and types, so their sum can be far larger than the module.
MAX_STEPS = 1_000_000

__all__ = ["SLANG_PARAMETERS", "EntryPoint", "EntryPointReader"]

_Place = tuple[int, int]  # a set and a binding


@dataclass(frozen=True)
class EntryPoint:
    entry: Instruction
    signature: Signature
    functions: set[int]
    variables: list[int]  # the global ones that it uses
    local_memory: int
    scalar_layout: bool
    demand: Demand
    unsized: dict[_Place, list[int]]  # the types of its unsized arrays of descriptors


class EntryPointReader:
    def __init__(
        self, module: SpirvModule, constants: Constants, offer: Offer, guessed: set[int]
    ) -> None:
        self._module = module
        self._constants = constants
        self._offer = offer
        self._parameters = Parameters(module, constants, guessed, self._spend)
        self._demands = Demands(module, guessed)
        self._image_uses = trace_images(module)
        self._steps = 0
        self._reads: dict[tuple[int, int], set[int] | None] = {}
        self.rooms: dict[int, int] = {}  # the length for each unsized type of descriptor array
        # In HLSL and Slang, all entry points see every global.
        self._shared = [
            id
            for id in (module.variables if module.is_from_hlsl else ())
            if module.name(id).partition(".")[0] != SLANG_PARAMETERS
        ]
        self._refused = {
            id: " and ".join(sorted(why))
            for id in module.variables
            if (why := self._demands.of([id]).refused)
        }
        for item in module.preamble:
            if item.op == Opcode.TypeArray:
                constants.length(item)  # a driver sizes every array, used or not

    def read_all(self) -> list[EntryPoint]:
        entries = (entry for entry in self._module.entries if entry.words[0] == grammar.GL_COMPUTE)
        # Kernels share types, so an array's room is known only when all have been read.
        return list(map(self._with_rooms, list(map(self._read, entries))))

    def _read(self, entry: Instruction) -> EntryPoint:
        module, describe = self._module, self._parameters
        functions, used = self._reach(entry.words[1])
        demand = self._demands.of((*used, *functions))
        unused = self._unused(entry, used)
        in_use, spare = set(used), set(filter(self._is_spare, unused))
        declared = sorted(used + unused, key=spare.__contains__)
        bindings: dict[_Place, list[int]] = {}
        for id in declared:
            if self._storage(id) in descriptors.BOUND:
                ids = bindings.setdefault(describe.place(id), [])
                if not ids or id not in spare:
                    ids.append(id)
        bindings = dict(sorted(bindings.items()))
        uses = self._uses(functions)
        parameters, owners = [], []
        for place, ids in bindings.items():
            kinds = {id: id in self._refused or describe.likeness(id) for id in ids}
            if len({kinds[id] for id in ids if id in in_use}) > 1:
                where = f"set {place[0]}, binding {place[1]}"
                demand.refused.add(f"descriptors of different kinds at {where}")
            ids[:] = (id for id in ids if kinds[id] == kinds[ids[0]])
            if why := self._refused.get(ids[0]):
                parameters.append(describe.refused(ids[0], why))
            else:
                parameters.append(replace(describe.binding(ids, uses), unused=ids[0] not in in_use))
            owners.append(ids[0])
        pushed = [id for id in declared if self._storage(id) == Storage.PushConstant]
        if len(in_use.intersection(pushed)) > 1:
            raise BuildError(
                f"Kernel {entry.text!r} uses several push-constant blocks; Vulkan allows one."
            )
        values = self._values(pushed[0], functions) if pushed else []
        owners += pushed[:1] * len(values)
        # Among several entry points, what one doesn't use must not take a name from what it does.
        ranks = [(id in spare, len(module.entries) > 1 and id not in in_use) for id in owners]
        ends = (value.offset + (8 if value.by_address else value.type.size) for value in values)
        signature = Signature(
            entry.text,
            _with_unique_names(parameters + values, ranks),
            self._constants.local_size(entry),
            push_size=max(ends, default=0),
            unsupported=self._obstacle(demand),
            uses_addresses=capabilities.ADDRESSES in demand.capabilities,
        )
        memory = self._local_memory(used)
        scalar = any(id in describe.scalar_layout and id not in spare for id in declared)
        unsized = self._share_room(bindings, in_use)
        return EntryPoint(entry, signature, functions, used, memory, scalar, demand, unsized)

    def _local_memory(self, used: list[int]) -> int:
        module, layouts = self._module, self._parameters.layouts
        types = [module.pointee(id).result for id in used if self._storage(id) == Storage.Workgroup]
        # Blocks have a layout of their own, and all lie over the same memory.
        blocks = {type for type in types if Decoration.Block in module.decorations(type)}
        largest = max((layouts.of(type, uniform=False).end for type in blocks), default=0)
        return largest + sum(layouts.packed_size(type) for type in types if type not in blocks)

    def _obstacle(self, demand: Demand) -> str:
        if demand.refused:
            return f"it uses {' and '.join(sorted(demand.refused))}"
        if lacking := sorted(self._offer.lacking(demand.all_features())):
            return f"it needs features that the device does not offer: {', '.join(lacking)}"
        return ""

    def _unused(self, entry: Instruction, used: list[int]) -> list[int]:
        """Users count what they wrote, used or not, if it is something that they could pass."""
        module = self._module
        if len(module.entries) == 1:
            return [
                id
                for id in sorted(module.variables.keys() - set(used) - self._refused.keys())
                if self._is_passed(id) or not self._is_spare(id)
            ]
        self._spend(len(self._shared))
        place = self._parameters.place
        taken = {place(id) for id in used if self._storage(id) in descriptors.BOUND}
        return [
            id
            for id in sorted({*entry.ids()[1:], *self._shared} - set(used) - self._refused.keys())
            if self._is_passed(id)
            and (self._storage(id) == Storage.PushConstant or place(id) not in taken)
        ]

    def _is_passed(self, id: int) -> bool:
        marks = self._module.decorations(id)
        return Decoration.Binding in marks or self._storage(id) == Storage.PushConstant

    def _is_spare(self, id: int) -> bool:
        """Unused, all but a plain block gives way: it takes no name, binding or feature."""
        return (
            self._storage(id) == Storage.UniformConstant
            or self._module.pointee(id).op in grammar.ARRAYS
            or bool(self._demands.of([id]).capabilities)
        )

    def _values(self, block: int, functions: set[int]) -> list[Parameter]:
        if block in self._refused:
            return []
        read = self._members_read(block, functions)
        return [
            replace(value, unused=read is not None and index not in read)
            for index, value in enumerate(self._parameters.pushed(block))
        ]

    def _uses(self, functions: set[int]) -> dict[int, int]:
        uses: dict[int, int] = defaultdict(int)
        for function in functions if self._image_uses else ():
            for id in self._module.functions[function].variables:
                uses[id] |= self._image_uses.get((function, id), 0)
        return uses

    def _share_room(
        self, bindings: dict[_Place, list[int]], in_use: set[int]
    ) -> dict[_Place, list[int]]:
        """Narrows `rooms` to what this kernel has left. Returns its unsized types."""
        describe = self._parameters
        bindings = {place: ids for place, ids in bindings.items() if ids[0] not in self._refused}
        unsized = {
            place: types
            for place, ids in bindings.items()
            if (types := [self._module.pointee(id).result for id in ids if describe.is_unsized(id)])
        }
        if not unsized:
            return unsized
        kinds = {place: describe.kind(ids[0]) for place, ids in bindings.items()}
        used = {place for place, ids in bindings.items() if ids[0] in in_use}
        rooms = descriptors.share_room(
            ((kinds[at], max(1, *map(describe.count, bindings[at]))) for at in used - set(unsized)),
            (kinds[at] for at in used.intersection(unsized)),
            self._offer.limits,
        )
        for place, types in unsized.items():
            room = rooms[kinds[place]] if place in used else descriptors.MAX_ROOM
            for type in types:
                self.rooms[type] = min(room, self.rooms.get(type, room))
        return unsized

    def _with_rooms(self, kernel: EntryPoint) -> EntryPoint:
        if not kernel.unsized:
            return kernel
        parameters = list(kernel.signature.parameters)
        for index, each in enumerate(parameters):
            is_bound = each.kind != "value" and not each.by_address
            if is_bound and (types := kernel.unsized.get((each.set, each.binding))):
                count = max(each.count, *(self.rooms[type] for type in types))
                parameters[index] = replace(each, count=count, unsized=True)
        return replace(kernel, signature=replace(kernel.signature, parameters=tuple(parameters)))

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


def _with_unique_names(
    parameters: list[Parameter], ranks: list[tuple[bool, bool]]
) -> tuple[Parameter, ...]:
    """Those of the lowest rank choose first."""
    taken = {"local": 1}  # a launch keeps that keyword for itself
    order = sorted(range(len(parameters)), key=ranks.__getitem__)
    names = {index: unique(parameters[index].name, taken) for index in order}
    return tuple(replace(each, name=names[index]) for index, each in enumerate(parameters))


def _members_named(module: SpirvModule, function: int, block: int) -> set[int] | None:
    members = set()
    for item in module.functions[function].body:
        if block in item.ids() and not module.is_non_semantic(item):
            is_chain = item.op in grammar.CHAINS and len(item.words) > 3
            if not is_chain or (index := module.defined[item.words[3]]).op != Opcode.Constant:
                return None
            members.add(index.words[2])
    return members
