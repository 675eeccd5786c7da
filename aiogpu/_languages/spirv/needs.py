"""The device features that a module needs, including those that no capability announces."""

from collections.abc import Iterable, Iterator

from aiogpu._languages.spirv import capabilities, grammar
from aiogpu._languages.spirv.binary import Instruction
from aiogpu._languages.spirv.grammar import Opcode, Storage
from aiogpu._languages.spirv.module import SpirvModule

_SUBGROUP = grammar.opcodes("336-338 345-366 4431")  # those that take a value of any type
_PLAIN_ATOMICS = (Opcode.AtomicLoad, Opcode.AtomicStore, Opcode.AtomicExchange)
_FLOAT_ATOMICS = {5614: "atomic_min_max", 5615: "atomic_min_max", 6035: "atomic_add"}
_MODES = {4421: "subgroup_uniform_control_flow", 6023: "maximal_reconvergence"}
_FLOAT_MODES = {  # each is for floats of one width
    4459: "denorm_preserve",
    4460: "denorm_flush_to_zero",
    4461: "signed_zero_inf_nan_preserve",
    4462: "rounding_mode_rte",
    4463: "rounding_mode_rtz",
}
_DEVICE, _WORKGROUP = 1, 2  # scopes
_EXTENDED_TYPES = {
    (Opcode.TypeInt, 8),
    (Opcode.TypeInt, 16),
    (Opcode.TypeInt, 64),
    (Opcode.TypeFloat, 16),
}


def needs(module: SpirvModule, instructions: Iterable[Instruction]) -> set[str]:
    found = capabilities.features(module.capabilities - capabilities.ON_DEMAND)
    announced = frozenset(found)
    for item in instructions:
        op = item.op
        if op in _SUBGROUP:
            type = module.type_of(item.ids()[2])
            type = module.defined[type.words[1]] if type.op == Opcode.TypeVector else type
            if (type.op, *type.words[1:2]) in _EXTENDED_TYPES:
                found.add("subgroup_extended_types")
            if op == Opcode.GroupNonUniformRotate and len(item.words) > 5:
                found.add("subgroup_rotate_clustered")
        elif op == Opcode.ReadClock:
            if _is_constant(module, item.words[2], _DEVICE):
                found.add("device_clock")
        elif op in grammar.COOPERATIVE_MATRICES:
            if _is_constant(module, item.words[2], _WORKGROUP):
                found.add("cooperative_matrix_workgroup_scope")
        elif op in grammar.ATOMICS:
            found.update(atomic_needs(module, item, on_images=False))
        elif op in (Opcode.TypeInt, Opcode.TypeFloat):
            # glslang forgets the capability of a type that only a constant has.
            width = item.words[1]
            if width != 32 and announced.isdisjoint((f"storage{width}", f"push{width}")):
                found.add(f"{'int' if op == Opcode.TypeInt else 'float'}{width}")
        elif op == Opcode.Variable:
            if item.words[2] == Storage.Workgroup and len(item.words) > 3:
                found.add("zero_initialize_workgroup")
        elif op == Opcode.ExecutionMode:
            if item.words[1] in _MODES:
                found.add(_MODES[item.words[1]])
            elif item.words[1] in _FLOAT_MODES:
                found.update(f"{_FLOAT_MODES[item.words[1]]}{width}" for width in item.words[2:3])
        elif op == Opcode.ExecutionModeId:
            if item.words[1] == grammar.LOCAL_SIZE_ID:
                found.add("local_size_id")
        elif op == Opcode.ExtInstImport and not item.text.startswith(
            ("NonSemantic.", "GLSL.std.450")
        ):
            found.add(f"instruction_set_{item.text}")
    return found


def _is_constant(module: SpirvModule, id: int, value: int) -> bool:
    constant = module.defined[id]
    return constant.op == Opcode.Constant and constant.words[2] == value


def atomic_needs(module: SpirvModule, atomic: Instruction, on_images: bool) -> Iterator[str]:
    """Vulkan offers atomics in buffers, in shared memory and in images apart."""
    pointer = atomic.words[0 if atomic.op == Opcode.AtomicStore else 2]
    type, storage = module.pointee(pointer), module.type_of(pointer).words[1]
    if on_images != (storage == Storage.Image):
        return
    place = "image_" if on_images else "shared_" * (storage == Storage.Workgroup)
    if type.op == Opcode.TypeVector:
        yield "float16_vector_atomics"
    elif type.op == Opcode.TypeInt:
        if type.words[1] == 64:
            yield f"int64_{place}atomics"
    elif atomic.op in _PLAIN_ATOMICS:
        yield f"float{type.words[1]}_{place}atomics"
    elif atomic.op in _FLOAT_ATOMICS:
        yield f"float{type.words[1]}_{place}{_FLOAT_ATOMICS[atomic.op]}"
