"""What each SPIR-V capability asks of a device."""

from collections.abc import Collection

from aiogpu._languages.spirv.grammar import opcodes

SHADER, KERNEL, MEMORY_MODEL, ADDRESSES = 1, 6, 5345, 5347

# Every Vulkan 1.1 device has these.
_FREE = opcodes("0 1 40 43 44 46 47 49-51 71 4437")

GATHER_EXTENDED, MIN_LOD, READ_WITHOUT_FORMAT, WRITE_WITHOUT_FORMAT = 25, 42, 55, 56
INT64_IMAGES, NON_UNIFORM = 5016, 5301
CUBE_ARRAYS = (45, 34)  # sampled, and storage
# For an index that is not constant, and for one that differs between work-items.
INDEXING = {
    "uniform": (28, 5306),
    "sampler": (29, 5307),
    "sampled_image": (29, 5307),
    "combined_image": (29, 5307),
    "buffer": (30, 5308),
    "storage_image": (31, 5309),
    "sampled_texel": (5304, 5311),
    "storage_texel": (5305, 5312),
}

# Only images, descriptor arrays, device addresses and the graphics stages use these. Whatever a
# module declares, a driver sees just those that its working kernels demand.
ON_DEMAND = opcodes(
    "2 3 23-25 27-37 41 42 45 48 52-57 69 70 4422 4427 4436 4439 4447 5008-5010 5013 5015 5016 "
    "5254 5266 5283 5284 5301-5312 5347 5379"
)

_FEATURES = {
    9: "float16",
    10: "float64",
    11: "int64",
    12: "int64 int64_atomics",
    22: "int16",
    25: "image_gather_extended",
    28: "dynamic_uniform_arrays",
    29: "dynamic_sampled_image_arrays",
    30: "dynamic_buffer_arrays",
    31: "dynamic_storage_image_arrays",
    34: "cube_arrays",
    39: "int8",
    42: "image_min_lod",
    45: "cube_arrays",
    55: "image_read_without_format",
    56: "image_write_without_format",
    61: "subgroup_basic",
    62: "subgroup_basic subgroup_vote",
    63: "subgroup_basic subgroup_arithmetic",
    64: "subgroup_basic subgroup_ballot",
    65: "subgroup_basic subgroup_shuffle",
    66: "subgroup_basic subgroup_shuffle_relative",
    67: "subgroup_basic subgroup_clustered",
    68: "subgroup_basic subgroup_quad",
    4423: "arb_shader_ballot",
    4428: "workgroup_explicit_layout",
    4429: "workgroup_explicit_layout workgroup_explicit_layout8",
    4430: "workgroup_explicit_layout workgroup_explicit_layout16",
    4431: "arb_shader_group_vote",
    4433: "storage16",
    4434: "storage16 uniform16",
    4435: "push16",
    4441: "variable_pointers_storage",
    4442: "variable_pointers_storage variable_pointers",
    4448: "storage8",
    4449: "storage8 uniform8",
    4450: "push8",
    **dict.fromkeys(range(4464, 4469), "float_controls"),  # its execution modes say which
    5016: "int64_image_atomics",
    5055: "shader_clock",
    5087: "quad_control",
    5288: "compute_derivative_quads",
    5297: "subgroup_basic subgroup_partitioned",
    5304: "dynamic_sampled_texel_arrays",
    5305: "dynamic_storage_texel_arrays",
    5306: "nonuniform_uniform_arrays",
    5307: "nonuniform_sampled_image_arrays",
    5308: "nonuniform_buffer_arrays",
    5309: "nonuniform_storage_image_arrays",
    5311: "nonuniform_sampled_texel_arrays",
    5312: "nonuniform_storage_texel_arrays",
    5345: "memory_model",
    5346: "memory_model_device_scope",
    5347: "device_addresses",
    5350: "compute_derivative_linear",
    5357: "cooperative_matrix_nv",
    5373: "sm_builtins",
    5404: "float16_vector_atomics",
    5430: "cooperative_matrix_reductions",
    5431: "cooperative_matrix_conversions",
    5432: "cooperative_matrix_per_element",
    5433: "cooperative_matrix_tensors",
    5434: "cooperative_matrix_block_loads",
    5439: "cooperative_matrix_tensors",
    5612: "float32_atomic_min_max",
    5613: "float64_atomic_min_max",
    5616: "float16_atomic_min_max",
    5629: "expect_assume",
    6016: "integer_dot_product",
    6017: "integer_dot_product int8",
    6018: "integer_dot_product",
    6019: "integer_dot_product",
    6022: "cooperative_matrix",
    6024: "replicated_composites",
    6026: "subgroup_basic subgroup_rotate",
    6029: "float_controls2",
    6033: "float32_atomic_add",
    6034: "float64_atomic_add",
    6095: "float16_atomic_add",
}

# No device offers these, so they only ever appear in an error.
_FOREIGN = {
    4: "physical_addresses",
    5: "linkage",
    18: "amd_group_operations",
    21: "atomic_counters",
    4212: "float8",
    4472: "acceleration_structures (ray_query)",
    4473: "untyped_pointers",
    4479: "acceleration_structures (ray_tracing)",
    5116: "bfloat16",
    5394: "cooperative_vector",
    5435: "cooperative_vector_training",
}


def features(capabilities: Collection[int]) -> set[str]:
    return {
        name
        for number in capabilities
        if number not in _FREE and number != NON_UNIFORM
        for name in _FEATURES.get(number, "").split() or [_foreign_name(number)]
    }


def foreign(capabilities: Collection[int]) -> str:
    """A list of those that aiogpu knows nothing of, and which may bring unknown instructions."""
    unknown = set(capabilities) - _FREE - ON_DEMAND - _FEATURES.keys()
    if KERNEL in unknown:
        return "OpenCL's kind of SPIR-V"
    return ", ".join(sorted(map(_foreign_name, unknown)))


def fit_model(capabilities: Collection[int], addressing: int, memory: int) -> bool:
    if addressing != 0 and (addressing != 5348 or ADDRESSES not in capabilities):
        return False
    if memory not in ((3,) if MEMORY_MODEL in capabilities else (0, 1)):
        return False
    # Geometry, Tessellation and the variable pointers imply Shader.
    return any(number in capabilities for number in (SHADER, 2, 3, 4441, 4442))


def _foreign_name(number: int) -> str:
    return _FOREIGN.get(number, f"spirv_capability_{number}")
