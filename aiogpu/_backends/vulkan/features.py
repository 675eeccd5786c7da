"""The optional features that shaders may use. A device is opened with all that it has."""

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
# Struct, structure type, the version that has it, the extension that had it before, its fields.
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
            "shaderImageFloat32Atomics": "float32_image_atomics",
            "shaderImageFloat32AtomicAdd": "float32_image_atomic_add",
        },
    ),
    (
        "ShaderImageAtomicInt64FeaturesEXT", "SHADER_IMAGE_ATOMIC_INT64_FEATURES_EXT", _NEVER,
        "VK_EXT_shader_image_atomic_int64", {"shaderImageInt64Atomics": "int64_image_atomics"},
    ),
]  # fmt: skip
_SUBGROUP = (
    "basic", "vote", "arithmetic", "ballot", "shuffle", "shuffle_relative", "clustered", "quad",
)  # fmt: skip


class Features:
    """What a device has, as names and as the chain of structs that enables it."""

    def __init__(self, physical: Any, version: tuple[int, int], offered: set[str]) -> None:
        self._structs = Structs()
        self.names: set[str] = set()
        # A portability driver such as MoltenVK must be told that we know what it is.
        wanted = {"VK_KHR_portability_subset", "VK_KHR_push_descriptor"}
        if version < (1, 3):
            wanted.add("VK_KHR_shader_non_semantic_info")
        self.extensions = sorted(offered & wanted)
        self.chain = self._structs.new("VkPhysicalDeviceFeatures2", "PHYSICAL_DEVICE_FEATURES_2")
        groups = []
        for name, kind, core, extension, fields in _GROUPS:
            if version < core:
                if extension not in offered:
                    continue
                self.extensions.append(extension)
            self.chain.pNext = struct = self._structs.new(
                f"VkPhysicalDevice{name}", f"PHYSICAL_DEVICE_{kind}", pNext=self.chain.pNext
            )
            groups.append((struct, fields))
        lib.vkGetPhysicalDeviceFeatures2(physical, self.chain)
        # Keeps a stray shader inside the allocation; with "exact_bounds", inside its own buffer.
        self._keep_only(self.chain.features, {**_CORE, "robustBufferAccess": "robust_access"})
        for struct, fields in groups:
            if "vulkanMemoryModel" in fields and not struct.vulkanMemoryModelDeviceScope:
                # Enabled alone, it forbids device scope to all shaders, and so plain GLSL atomics.
                struct.vulkanMemoryModel = 0
            self._keep_only(struct[0], fields)
        if "VK_KHR_push_descriptor" in offered:
            self.names.add("push_descriptors")

    def add_subgroups(self, properties: Any) -> None:
        if properties.supportedStages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
            for bit, name in enumerate(_SUBGROUP):
                if properties.supportedOperations >> bit & 1:
                    self.names.add(f"subgroup_{name}")

    def _keep_only(self, struct: Any, fields: dict[str, str]) -> None:
        for field, _ in ffi.typeof(struct).fields:
            if field in fields and getattr(struct, field):
                self.names.add(fields[field])
            elif field not in ("sType", "pNext"):
                setattr(struct, field, 0)
