"""The module that the driver gets: interfaces completed, and what can't run here taken out."""

from collections.abc import Iterator, Sequence

from aiogpu._languages.spirv import binary, capabilities, grammar
from aiogpu._languages.spirv.binary import Instruction
from aiogpu._languages.spirv.grammar import Decoration, Opcode, Storage
from aiogpu._languages.spirv.kernels import EntryPoint
from aiogpu._languages.spirv.module import SpirvModule
from aiogpu._languages.spirv.offer import Offer

_INDEXING = "SPV_EXT_descriptor_indexing"
# The extensions that go unless one of these capabilities is demanded.
_EXTENSIONS = {
    "SPV_AMD_gpu_shader_half_float_fetch": frozenset(),
    "SPV_AMD_shader_image_load_store_lod": frozenset(),
    "SPV_AMD_texture_gather_bias_lod": frozenset(),
    "SPV_EXT_demote_to_helper_invocation": frozenset(),
    "SPV_EXT_mesh_shader": frozenset(),
    "SPV_EXT_physical_storage_buffer": frozenset({capabilities.ADDRESSES}),
    "SPV_EXT_shader_image_int64": frozenset({capabilities.INT64_IMAGES}),
    "SPV_KHR_physical_storage_buffer": frozenset({capabilities.ADDRESSES}),
    _INDEXING: grammar.opcodes("5301-5312"),
}
# One extension under two names, and the feature that tells that a device knows each.
_DERIVATIVES = {
    "SPV_KHR_compute_shader_derivatives": "compute_derivatives_khr",
    "SPV_NV_compute_shader_derivatives": "compute_derivatives_nv",
}
_LAST_KNOWN_LANGUAGE = 5  # HLSL
_NAMES = (Opcode.Name, Opcode.MemberName)


def missing(module: SpirvModule, kernel: EntryPoint) -> list[int]:
    """The variables that a kernel uses and its interface list lacks.

    Some drivers take such a built-in for zero, so that only the first element is computed.
    """
    listed = set(kernel.entry.ids())
    return [id for id in kernel.variables if id not in listed and _is_interface(module, id)]


def rewrite(
    module: SpirvModule, kernels: Sequence[EntryPoint], demanded: set[int], prune: bool
) -> list[Instruction]:
    """`demanded` are the capabilities of the working kernels, among those that come on demand."""
    if (
        prune
        or len(kernels) < len(module.entries)
        or any(kernel.signature.unsupported for kernel in kernels)
        or (module.capabilities & capabilities.ON_DEMAND) - demanded
    ):
        items = list(_prune(module, kernels, demanded))
    else:
        entries = {kernel.entry.at: _entry(module, kernel) for kernel in kernels}
        items = [entries.get(item.at, item) for item in module.instructions]
    _declare(items, demanded - module.capabilities, module.version)
    if any(_renames(module, item) for item in items if item.op == Opcode.CopyLogical):
        # Mesa 22 refuses to copy between structs whose names differ, as Slang's do.
        structs = {item.result for item in items if item.op == Opcode.TypeStruct}
        items = [item for item in items if item.op not in _NAMES or item.words[0] not in structs]
    return list(map(_plain_source, items))


def respell(items: list[Instruction], offer: Offer) -> list[Instruction]:
    """Name the extension for derivatives as the device does, whichever the compiler knew."""
    known = [name for name, feature in _DERIVATIVES.items() if not offer.lacking({feature})]
    if len(known) != 1:
        return items
    ours = Instruction(Opcode.Extension, binary.string(known[0]))
    return [ours if i.op == Opcode.Extension and i.text in _DERIVATIVES else i for i in items]


def _declare(items: list[Instruction], added: set[int], version: tuple[int, int]) -> None:
    """Compilers leave some out, above all those for indexing."""
    new = [Instruction(Opcode.Capability, (number,)) for number in sorted(added)]
    has_extension = any(item.op == Opcode.Extension and item.text == _INDEXING for item in items)
    if added & _EXTENSIONS[_INDEXING] and version < (1, 5) and not has_extension:
        new.append(Instruction(Opcode.Extension, binary.string(_INDEXING)))
    end = next(at for at, item in enumerate(items) if item.op != Opcode.Capability)
    items[end:end] = new


def _renames(module: SpirvModule, copy: Instruction) -> bool:
    names = set()
    for id in (copy.type, module.defined[copy.words[2]].type):
        while id in module.defined and module.defined[id].op in grammar.ARRAYS:
            id = module.defined[id].words[1]
        names.add(module.name(id))
    return len(names) > 1


def _plain_source(item: Instruction) -> Instruction:
    """Older validation layers refuse a module from a language that they don't know, as Slang."""
    if item.op == Opcode.Source and item.words[0] > _LAST_KNOWN_LANGUAGE:
        return Instruction(Opcode.Source, (0, *item.words[1:]), item.at)
    return item


def _is_interface(module: SpirvModule, id: int) -> bool:
    storage = module.variables[id].words[2]
    return module.version >= (1, 4) or storage in (Storage.Input, Storage.Output)


def _entry(module: SpirvModule, kernel: EntryPoint) -> Instruction:
    """The entry point, listing just what it uses.

    To Vulkan, all that is listed is used, and would have to be in the pipeline's layout.
    """
    entry = kernel.entry
    start = entry.words[: len(entry.words) - len(entry.uses) + 1]
    used = set() if kernel.signature.unsupported else set(kernel.variables)
    in_order = dict.fromkeys(entry.ids()[1:] + kernel.variables)
    interface = (id for id in in_order if id in used and _is_interface(module, id))
    return Instruction(Opcode.EntryPoint, (*start, *interface), entry.at)


def _prune(
    module: SpirvModule, kernels: Sequence[EntryPoint], demanded: set[int]
) -> Iterator[Instruction]:
    """Keep only what the working kernels need.

    A capability holds for a whole module, so one kernel that the device can't run would make the
    driver refuse them all. Such a kernel stays as an empty one.
    """
    working = [kernel for kernel in kernels if not kernel.signature.unsupported]
    whole = {id for kernel in working for id in kernel.functions}
    starts = {kernel.entry.words[1] for kernel in kernels}
    code: list[Instruction] = []
    for id, function in module.functions.items():
        if id in whole:
            code.append(function.head)
            code += (item for item in function.body if not module.is_non_semantic(item))
        elif id in starts:
            label = next(item for item in function.body if item.op == Opcode.Label)
            code += (function.head, label, Instruction(Opcode.Return, ()), function.body[-1])
    modes = [mode for id in starts for mode in module.modes.get(id, ())]
    live = _live(module, code, modes)
    entries = {kernel.entry.at: _entry(module, kernel) for kernel in kernels}
    for item in module.preamble:
        op, words = item.op, item.words
        if op == Opcode.EntryPoint:
            if item.at in entries:
                yield entries[item.at]
        elif op == Opcode.Capability:
            if words[0] not in capabilities.ON_DEMAND or words[0] in demanded:
                yield item
            elif capabilities.SHADER not in module.capabilities:
                yield Instruction(op, (capabilities.SHADER,))  # which the removed one implied
        elif op == Opcode.MemoryModel and capabilities.ADDRESSES not in demanded:
            yield Instruction(op, (0, words[1]))  # logical addressing
        elif op in (Opcode.GroupDecorate, Opcode.GroupMemberDecorate):
            step = 1 if op == Opcode.GroupDecorate else 2
            targets = (words[at : at + step] for at in range(1, len(words), step))
            kept = (word for target in targets if target[0] in live for word in target)
            yield Instruction(op, (words[0], *kept))
        elif _stays(item, live, starts, demanded):
            yield item
    yield from code


def _stays(item: Instruction, live: set[int], starts: set[int], demanded: set[int]) -> bool:
    if item.op in (Opcode.ExecutionMode, Opcode.ExecutionModeId):
        return item.words[0] in starts
    if item.op == Opcode.Extension:
        return item.text not in _EXTENSIONS or not demanded.isdisjoint(_EXTENSIONS[item.text])
    if item.op == Opcode.Decorate and item.words[1] == Decoration.NonUniform:
        return capabilities.NON_UNIFORM in demanded and item.words[0] in live
    if item.op in grammar.ON_ONE_ID:
        return live.issuperset(item.ids())
    return not item.result or item.result in live


def _live(module: SpirvModule, code: list[Instruction], modes: list[Instruction]) -> set[int]:
    """The ids that this code defines, and the declarations that it leads to."""
    live = {item.result for item in code}
    queue = code + modes
    for item in module.preamble:
        built_in = Decoration.BuiltIn in module.decorations(item.result)
        if item.op in (Opcode.String, Opcode.DecorationGroup) or (
            built_in and item.op in grammar.CONSTANTS
        ):
            live.add(item.result)
            queue.append(item)
    for item in queue:
        for _, id in item.uses:
            if id not in live:
                live.add(id)
                queue.append(module.defined[id])
    return live
