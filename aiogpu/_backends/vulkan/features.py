"""The optional features that shaders may use. A device is opened with all that it has.

Whatever extension one of these depends on must be here too. A driver that offers one offers both.
"""

from collections.abc import Sequence
from typing import Any

from aiogpu._backends.vulkan.api import Structs, ffi, lib, vk

_NEVER = (9, 9)
_CORE = {
    "shaderFloat64": "float64",
    "shaderInt64": "int64",
    "shaderInt16": "int16",
    "imageCubeArray": "cube_arrays",
    "shaderImageGatherExtended": "image_gather_extended",
    "shaderResourceMinLod": "image_min_lod",
    "shaderStorageImageExtendedFormats": "image_extended_formats",
    "shaderStorageImageReadWithoutFormat": "image_read_without_format",
    "shaderStorageImageWriteWithoutFormat": "image_write_without_format",
    "shaderUniformBufferArrayDynamicIndexing": "dynamic_uniform_arrays",
    "shaderSampledImageArrayDynamicIndexing": "dynamic_sampled_image_arrays",
    "shaderStorageBufferArrayDynamicIndexing": "dynamic_buffer_arrays",
    "shaderStorageImageArrayDynamicIndexing": "dynamic_storage_image_arrays",
}
# Struct, structure type, the version that has it, the extensions that had it before, its fields.
_GROUPS: list[tuple[str, str, tuple[int, int], str, dict[str, str]]] = [
    (
        "16BitStorageFeatures", "16BIT_STORAGE_FEATURES", (1, 1), "",
        {
            "storageBuffer16BitAccess": "storage16",
            "uniformAndStorageBuffer16BitAccess": "uniform16",
            "storagePushConstant16": "push16",
        },
    ),
    (
        "VariablePointersFeatures", "VARIABLE_POINTERS_FEATURES", (1, 1), "",
        {
            "variablePointers": "variable_pointers",
            "variablePointersStorageBuffer": "variable_pointers_storage",
        },
    ),
    (
        "8BitStorageFeatures", "8BIT_STORAGE_FEATURES", (1, 2), "VK_KHR_8bit_storage",
        {
            "storageBuffer8BitAccess": "storage8",
            "uniformAndStorageBuffer8BitAccess": "uniform8",
            "storagePushConstant8": "push8",
        },
    ),
    (
        "ShaderFloat16Int8Features", "SHADER_FLOAT16_INT8_FEATURES", (1, 2),
        "VK_KHR_shader_float16_int8", {"shaderFloat16": "float16", "shaderInt8": "int8"},
    ),
    (
        "ShaderAtomicInt64Features", "SHADER_ATOMIC_INT64_FEATURES", (1, 2),
        "VK_KHR_shader_atomic_int64",
        {
            "shaderBufferInt64Atomics": "int64_atomics",
            "shaderSharedInt64Atomics": "int64_shared_atomics",
        },
    ),
    (
        "ShaderSubgroupExtendedTypesFeatures", "SHADER_SUBGROUP_EXTENDED_TYPES_FEATURES", (1, 2),
        "VK_KHR_shader_subgroup_extended_types",
        {"shaderSubgroupExtendedTypes": "subgroup_extended_types"},
    ),
    (
        "VulkanMemoryModelFeatures", "VULKAN_MEMORY_MODEL_FEATURES", (1, 2),
        "VK_KHR_vulkan_memory_model",
        {
            "vulkanMemoryModel": "memory_model",
            "vulkanMemoryModelDeviceScope": "memory_model_device_scope",
        },
    ),
    (
        "ScalarBlockLayoutFeatures", "SCALAR_BLOCK_LAYOUT_FEATURES", (1, 2),
        "VK_EXT_scalar_block_layout", {"scalarBlockLayout": "scalar_layout"},
    ),
    (
        "UniformBufferStandardLayoutFeatures", "UNIFORM_BUFFER_STANDARD_LAYOUT_FEATURES", (1, 2),
        "VK_KHR_uniform_buffer_standard_layout",
        {"uniformBufferStandardLayout": "uniform_standard_layout"},
    ),
    (
        "BufferDeviceAddressFeatures", "BUFFER_DEVICE_ADDRESS_FEATURES", (1, 2),
        "VK_KHR_buffer_device_address", {"bufferDeviceAddress": "device_addresses"},
    ),
    (
        "DescriptorIndexingFeatures", "DESCRIPTOR_INDEXING_FEATURES", (1, 2),
        "VK_EXT_descriptor_indexing",
        {
            "shaderUniformTexelBufferArrayDynamicIndexing": "dynamic_sampled_texel_arrays",
            "shaderStorageTexelBufferArrayDynamicIndexing": "dynamic_storage_texel_arrays",
            "shaderUniformBufferArrayNonUniformIndexing": "nonuniform_uniform_arrays",
            "shaderSampledImageArrayNonUniformIndexing": "nonuniform_sampled_image_arrays",
            "shaderStorageBufferArrayNonUniformIndexing": "nonuniform_buffer_arrays",
            "shaderStorageImageArrayNonUniformIndexing": "nonuniform_storage_image_arrays",
            "shaderUniformTexelBufferArrayNonUniformIndexing": "nonuniform_sampled_texel_arrays",
            "shaderStorageTexelBufferArrayNonUniformIndexing": "nonuniform_storage_texel_arrays",
        },
    ),
    (
        "Maintenance4Features", "MAINTENANCE_4_FEATURES", (1, 3), "VK_KHR_maintenance4",
        {"maintenance4": "local_size_id"},
    ),
    (
        "ShaderIntegerDotProductFeatures", "SHADER_INTEGER_DOT_PRODUCT_FEATURES", (1, 3),
        "VK_KHR_shader_integer_dot_product", {"shaderIntegerDotProduct": "integer_dot_product"},
    ),
    (
        "ZeroInitializeWorkgroupMemoryFeatures", "ZERO_INITIALIZE_WORKGROUP_MEMORY_FEATURES",
        (1, 3), "VK_KHR_zero_initialize_workgroup_memory",
        {"shaderZeroInitializeWorkgroupMemory": "zero_initialize_workgroup"},
    ),
    (
        "Robustness2FeaturesEXT", "ROBUSTNESS_2_FEATURES_EXT", _NEVER, "VK_EXT_robustness2",
        {"robustBufferAccess2": "exact_bounds"},
    ),
    (
        "ShaderAtomicFloatFeaturesEXT", "SHADER_ATOMIC_FLOAT_FEATURES_EXT", _NEVER,
        "VK_EXT_shader_atomic_float",
        {
            "shaderBufferFloat32Atomics": "float32_atomics",
            "shaderBufferFloat32AtomicAdd": "float32_atomic_add",
            "shaderSharedFloat32Atomics": "float32_shared_atomics",
            "shaderSharedFloat32AtomicAdd": "float32_shared_atomic_add",
            "shaderBufferFloat64Atomics": "float64_atomics",
            "shaderBufferFloat64AtomicAdd": "float64_atomic_add",
            "shaderSharedFloat64Atomics": "float64_shared_atomics",
            "shaderSharedFloat64AtomicAdd": "float64_shared_atomic_add",
            "shaderImageFloat32Atomics": "float32_image_atomics",
            "shaderImageFloat32AtomicAdd": "float32_image_atomic_add",
        },
    ),
    (
        "ShaderImageAtomicInt64FeaturesEXT", "SHADER_IMAGE_ATOMIC_INT64_FEATURES_EXT", _NEVER,
        "VK_EXT_shader_image_atomic_int64", {"shaderImageInt64Atomics": "int64_image_atomics"},
    ),
    (
        "ShaderAtomicFloat2FeaturesEXT", "SHADER_ATOMIC_FLOAT_2_FEATURES_EXT", _NEVER,
        "VK_EXT_shader_atomic_float2",
        {
            "shaderBufferFloat16Atomics": "float16_atomics",
            "shaderBufferFloat16AtomicAdd": "float16_atomic_add",
            "shaderBufferFloat16AtomicMinMax": "float16_atomic_min_max",
            "shaderBufferFloat32AtomicMinMax": "float32_atomic_min_max",
            "shaderBufferFloat64AtomicMinMax": "float64_atomic_min_max",
            "shaderSharedFloat16Atomics": "float16_shared_atomics",
            "shaderSharedFloat16AtomicAdd": "float16_shared_atomic_add",
            "shaderSharedFloat16AtomicMinMax": "float16_shared_atomic_min_max",
            "shaderSharedFloat32AtomicMinMax": "float32_shared_atomic_min_max",
            "shaderSharedFloat64AtomicMinMax": "float64_shared_atomic_min_max",
            "shaderImageFloat32AtomicMinMax": "float32_image_atomic_min_max",
        },
    ),
    (
        "ShaderClockFeaturesKHR", "SHADER_CLOCK_FEATURES_KHR", _NEVER, "VK_KHR_shader_clock",
        {"shaderSubgroupClock": "shader_clock", "shaderDeviceClock": "device_clock"},
    ),
    (
        "WorkgroupMemoryExplicitLayoutFeaturesKHR", "WORKGROUP_MEMORY_EXPLICIT_LAYOUT_FEATURES_KHR",
        _NEVER, "VK_KHR_workgroup_memory_explicit_layout",
        {
            "workgroupMemoryExplicitLayout": "workgroup_explicit_layout",
            "workgroupMemoryExplicitLayoutScalarBlockLayout": "workgroup_scalar_layout",
            "workgroupMemoryExplicitLayout8BitAccess": "workgroup_explicit_layout8",
            "workgroupMemoryExplicitLayout16BitAccess": "workgroup_explicit_layout16",
        },
    ),
    (
        "ShaderSubgroupUniformControlFlowFeaturesKHR",
        "SHADER_SUBGROUP_UNIFORM_CONTROL_FLOW_FEATURES_KHR", _NEVER,
        "VK_KHR_shader_subgroup_uniform_control_flow",
        {"shaderSubgroupUniformControlFlow": "subgroup_uniform_control_flow"},
    ),
    (
        "ComputeShaderDerivativesFeaturesNV", "COMPUTE_SHADER_DERIVATIVES_FEATURES_NV", _NEVER,
        "VK_NV_compute_shader_derivatives VK_KHR_compute_shader_derivatives",
        {
            "computeDerivativeGroupQuads": "compute_derivative_quads",
            "computeDerivativeGroupLinear": "compute_derivative_linear",
        },
    ),
    (
        "ShaderSMBuiltinsFeaturesNV", "SHADER_SM_BUILTINS_FEATURES_NV", _NEVER,
        "VK_NV_shader_sm_builtins", {"shaderSMBuiltins": "sm_builtins"},
    ),
    (
        "CooperativeMatrixFeaturesKHR", "COOPERATIVE_MATRIX_FEATURES_KHR", _NEVER,
        "VK_KHR_cooperative_matrix", {"cooperativeMatrix": "cooperative_matrix"},
    ),
    (
        "CooperativeMatrixFeaturesNV", "COOPERATIVE_MATRIX_FEATURES_NV", _NEVER,
        "VK_NV_cooperative_matrix", {"cooperativeMatrix": "cooperative_matrix_nv"},
    ),
]  # fmt: skip
# Newer than the binding's header: the structure type, and a name for every field in order.
_NEWER = {
    "VK_KHR_shader_subgroup_rotate": (1000416000, "subgroup_rotate subgroup_rotate_clustered"),
    "VK_KHR_shader_maximal_reconvergence": (1000434000, "maximal_reconvergence"),
    "VK_KHR_shader_quad_control": (1000235000, "quad_control"),
    "VK_KHR_shader_float_controls2": (1000528000, "float_controls2"),
    "VK_KHR_shader_expect_assume": (1000544000, "expect_assume"),
    "VK_NV_shader_atomic_float16_vector": (1000563000, "float16_vector_atomics"),
    "VK_EXT_shader_replicated_composites": (1000564000, "replicated_composites"),
    "VK_NV_cooperative_matrix2": (
        1000593000,
        "cooperative_matrix_workgroup_scope cooperative_matrix_flexible_dimensions "
        "cooperative_matrix_reductions cooperative_matrix_conversions "
        "cooperative_matrix_per_element cooperative_matrix_tensors cooperative_matrix_block_loads",
    ),
}
# To enable one of these extensions is to have the feature.
_PLAIN = {
    "VK_KHR_push_descriptor": "push_descriptors",
    "VK_EXT_shader_subgroup_ballot": "arb_shader_ballot",
    "VK_EXT_shader_subgroup_vote": "arb_shader_group_vote",
    "VK_NV_shader_subgroup_partitioned": "subgroup_partitioned",
    # These share a struct, and the names tell the reader which spelling a module must have.
    "VK_KHR_compute_shader_derivatives": "compute_derivatives_khr",
    "VK_NV_compute_shader_derivatives": "compute_derivatives_nv",
}
_SUBGROUP = (
    "basic", "vote", "arithmetic", "ballot", "shuffle", "shuffle_relative", "clustered", "quad",
)  # fmt: skip
_FLOAT_CONTROLS = {
    "DenormPreserve": "denorm_preserve",
    "DenormFlushToZero": "denorm_flush_to_zero",
    "SignedZeroInfNanPreserve": "signed_zero_inf_nan_preserve",
    "RoundingModeRTE": "rounding_mode_rte",
    "RoundingModeRTZ": "rounding_mode_rtz",
}
_COMPONENTS = dict(
    enumerate(("f16", "f32", "f64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"))
)


class Features:
    """What a device has, as names and as the chain of structs that enables it."""

    def __init__(self, physical: Any, version: tuple[int, int], offered: set[str]) -> None:
        self._structs = Structs()
        self.names = {name for extension, name in _PLAIN.items() if extension in offered}
        # A portability driver such as MoltenVK must be told that we know what it is.
        wanted = {"VK_KHR_portability_subset", *_PLAIN, *_NEWER}
        if version < (1, 2):
            wanted.add("VK_KHR_shader_float_controls")
        if version < (1, 3):
            wanted.add("VK_KHR_shader_non_semantic_info")
        if version >= (1, 2) or "VK_KHR_shader_float_controls" in offered:
            self.names.add("float_controls")
        self.chain = self._structs.new("VkPhysicalDeviceFeatures2", "PHYSICAL_DEVICE_FEATURES_2")
        groups = []
        for name, kind, core, extensions, fields in _GROUPS:
            if version < core:
                if offered.isdisjoint(extensions.split()):
                    continue
                wanted.update(extensions.split())
            self.chain.pNext = struct = self._structs.new(
                f"VkPhysicalDevice{name}", f"PHYSICAL_DEVICE_{kind}", pNext=self.chain.pNext
            )
            groups.append((struct, fields))
        self.extensions = sorted(offered & wanted)
        newer = [
            self._add_newer(*_NEWER[extension]) for extension in _NEWER if extension in offered
        ]
        lib.vkGetPhysicalDeviceFeatures2(physical, self.chain)
        # Keeps a stray shader inside the allocation; with "exact_bounds", inside its own buffer.
        self._keep_only(self.chain.features, {**_CORE, "robustBufferAccess": "robust_access"})
        for struct, fields in groups:
            if "vulkanMemoryModel" in fields and not struct.vulkanMemoryModelDeviceScope:
                # Enabled alone, it forbids device scope to all shaders, and so plain GLSL atomics.
                struct.vulkanMemoryModel = 0
            self._keep_only(struct[0], fields)
        for flags, names in newer:
            self.names.update(name for index, name in enumerate(names) if flags[index])

    def add_subgroups(self, properties: Any) -> None:
        if properties.supportedStages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
            for bit, name in enumerate(_SUBGROUP):
                if properties.supportedOperations >> bit & 1:
                    self.names.add(f"subgroup_{name}")

    def add_float_controls(self, properties: Any) -> None:
        for field, name in _FLOAT_CONTROLS.items():
            for width in (16, 32, 64):
                if getattr(properties, f"shader{field}Float{width}"):
                    self.names.add(f"{name}{width}")

    def add_matrix_shapes(self, shapes: Sequence[Any]) -> None:
        """A shader must keep to these, such as "cooperative_matrix_16x16x16_f16_f32"."""
        for each in shapes:
            alike = each.AType == each.BType and each.CType == each.ResultType
            plain = each.scope == vk.VK_SCOPE_SUBGROUP_KHR and not each.saturatingAccumulation
            if alike and plain and {each.AType, each.CType} <= _COMPONENTS.keys():
                size = f"{each.MSize}x{each.NSize}x{each.KSize}"
                types = f"{_COMPONENTS[each.AType]}_{_COMPONENTS[each.CType]}"
                self.names.add(f"cooperative_matrix_{size}_{types}")

    def _add_newer(self, structure_type: int, fields: str) -> tuple[Any, list[str]]:
        """Chains a struct that the header lacks. Returns its flags, and their names."""
        names = fields.split()
        # The head of any struct, and then room for four flags in each further one.
        struct = self._structs.array("VkBaseOutStructure", 2 + len(names) // 4)
        struct[0].sType, struct[0].pNext = structure_type, self.chain.pNext
        self.chain.pNext = struct
        return ffi.cast("VkBool32 *", struct + 1), names

    def _keep_only(self, struct: Any, fields: dict[str, str]) -> None:
        for field, _ in ffi.typeof(struct).fields:
            if field in fields and getattr(struct, field):
                self.names.add(fields[field])
            elif field not in ("sType", "pNext"):
                setattr(struct, field, 0)
