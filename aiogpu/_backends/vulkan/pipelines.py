"""Makes compute pipelines, with their layouts, from SPIR-V and its signatures."""

import functools
from typing import Any

from aiogpu._backends.artifacts import Part, Target
from aiogpu._backends.vulkan import player
from aiogpu._backends.vulkan.api import NULL, Structs, check, ffi, number, vk
from aiogpu._backends.vulkan.context import Context
from aiogpu._backends.vulkan.descriptors import Descriptors, bindings_of, pointers_of
from aiogpu._core import Code
from aiogpu._errors import BuildError, DeviceLostError, Error, OutOfMemoryError, UnsupportedError
from aiogpu._languages.signature import Signature


class Objects:
    """The driver objects of one kernel. They go together, when it does or when the device does."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._made: list[tuple[str, Any]] = []
        context.pipelines.add(self)

    def create(self, kind: str, structure_type: str, **fields: Any) -> Any:
        return self.adopt(kind, self._context.create(kind, structure_type, **fields))

    def adopt(self, kind: str, handle: Any) -> Any:
        self._made.append((kind, handle))
        return handle

    def destroy(self) -> None:
        self._context.pipelines.discard(self)
        while self._made:
            self._context.destroy(*self._made.pop())


class Pipeline:
    local_memory = 0  # checked when the module was read

    def __init__(self, context: Context, signature: Signature) -> None:
        self.signature = signature
        self.max_local_items: int = context.physical.limits.maxComputeWorkGroupInvocations
        self._context = context
        self._objects = Objects(context)
        self.push_size = -(-signature.push_size // 4) * 4
        self.code: Code | None = None

    def __del__(self) -> None:
        self._context.garbage.add(self._objects.destroy)

    def build(self, module: Any, cache: Any, part: Part) -> None:
        context, structs = self._context, Structs()
        _check_limits(self.signature, context.physical.limits)
        descriptors = Descriptors(
            self.signature, context.max_push_descriptors, self._objects.create
        )
        push = {"stageFlags": vk.VK_SHADER_STAGE_COMPUTE_BIT, "size": self.push_size}
        layout = self._objects.create(
            "PipelineLayout",
            "PIPELINE_LAYOUT",
            setLayoutCount=len(descriptors.layouts),
            pSetLayouts=structs.array("VkDescriptorSetLayout", descriptors.layouts),
            pushConstantRangeCount=1 if self.push_size else 0,
            pPushConstantRanges=structs.array("VkPushConstantRange", [push]),
        )
        info = structs.new(
            "VkComputePipelineCreateInfo",
            "COMPUTE_PIPELINE_CREATE_INFO",
            flags=0x10,  # VK_PIPELINE_CREATE_DISPATCH_BASE_BIT, for a `Range`
            stage={
                "sType": vk.VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                "stage": vk.VK_SHADER_STAGE_COMPUTE_BIT,
                "module": module,
                "pName": structs.array("char", self.signature.name.encode()),
                "pSpecializationInfo": _specialisation(structs, part),
            },
            layout=layout,
        )
        out = ffi.new("VkPipeline *")
        result = context.api.vkCreateComputePipelines(context.device, cache, 1, info, NULL, out)
        try:
            check(result, "compiling")
        except (OutOfMemoryError, DeviceLostError):
            raise
        except Error as error:
            raise BuildError(f"kernel {self.signature.name!r}: {error}") from error.__cause__
        self.code = player.VulkanCode(
            number(self._objects.adopt("Pipeline", out[0])),
            number(layout),
            self.push_size,
            descriptors.pushes,
            [number(each) for each in descriptors.layouts],
            descriptors.bindings,
            pointers_of(self.signature),
        )


def load(context: Context, part: Part, keep_cache: bool) -> tuple[dict[str, Pipeline], bytes]:
    """The part's kernels and, if asked for, a pipeline cache that holds them."""
    kernels = {signature.name: Pipeline(context, signature) for signature in part.signatures}
    wanted = [kernel for kernel in kernels.values() if not kernel.signature.unsupported]
    if not wanted:
        return kernels, b""
    scratch = Objects(context)
    try:
        code = ffi.new("uint32_t[]", len(part.binary) // 4)
        ffi.memmove(code, part.binary, len(part.binary))
        module = scratch.create(
            "ShaderModule", "SHADER_MODULE", codeSize=len(part.binary), pCode=code
        )
        data = ffi.from_buffer(part.pipeline_data)
        cache = scratch.create(
            "PipelineCache", "PIPELINE_CACHE", initialDataSize=len(data), pInitialData=data
        )
        for kernel in wanted:
            kernel.build(module, cache, part)
        return kernels, _cache_data(context, cache) if keep_cache else b""
    finally:
        scratch.destroy()


def precompile(target: Target, part: Part) -> bytes:
    """For a build worker: lets the driver compile here, and returns what makes it quick again."""
    context = _worker_context(target, for_work=False)
    try:
        return load(context, part, keep_cache=True)[1]
    finally:
        context.garbage.collect()


_worker_context = functools.cache(Context)


def _cache_data(context: Context, cache: Any) -> bytes:
    size = ffi.new("size_t *")
    read = context.api.vkGetPipelineCacheData
    check(read(context.device, cache, size, NULL), "saving a pipeline")
    data = ffi.new("char[]", size[0])
    check(read(context.device, cache, size, data), "saving a pipeline")
    return bytes(ffi.buffer(data, size[0]))


def _specialisation(structs: Structs, part: Part) -> Any:
    if not part.constants:
        return NULL
    entries, data = [], b""
    for identifier, value in part.constants:
        entries.append({"constantID": identifier, "offset": len(data), "size": len(value)})
        data += value
    info = {
        "mapEntryCount": len(entries),
        "pMapEntries": structs.array("VkSpecializationMapEntry", entries),
        "dataSize": len(data),
        "pData": structs.array("char", data),
    }
    return structs.array("VkSpecializationInfo", [info])


def _check_limits(signature: Signature, limits: Any) -> None:
    bound = bindings_of(signature)
    blocks = [p.type.size for p in signature.parameters if p.kind == "uniform" and not p.unused]

    def count(*names: str) -> int:
        types = [getattr(vk, f"VK_DESCRIPTOR_TYPE_{name}") for name in names]
        return sum(binding.length for binding in bound if binding.type in types)

    def limit(name: str) -> int:
        """One is for a stage and one for the whole layout, and either may be the lower."""
        return int(
            min(getattr(limits, f"max{of}{name}") for of in ("PerStageDescriptor", "DescriptorSet"))
        )

    sampled = count("COMBINED_IMAGE_SAMPLER", "SAMPLED_IMAGE", "UNIFORM_TEXEL_BUFFER")
    in_all = sum(binding.length for binding in bound) - count("SAMPLER")
    for what, used, most in (
        ("bytes of push constants", signature.push_size, limits.maxPushConstantsSize),
        ("sets", max((b.set + 1 for b in bound), default=0), limits.maxBoundDescriptorSets),
        ("storage buffers", count("STORAGE_BUFFER"), limit("StorageBuffers")),
        ("uniform blocks", count("UNIFORM_BUFFER"), limit("UniformBuffers")),
        ("samplers", count("SAMPLER", "COMBINED_IMAGE_SAMPLER"), limit("Samplers")),
        ("sampled images", sampled, limit("SampledImages")),
        ("storage images", count("STORAGE_IMAGE", "STORAGE_TEXEL_BUFFER"), limit("StorageImages")),
        ("buffers and images in all", in_all, limits.maxPerStageResources),
        ("bytes in a uniform block", max(blocks, default=0), limits.maxUniformBufferRange),
        # Drivers make tables as long as the highest binding number.
        ("as a binding number", max((b.number for b in bound), default=0), 65535),
    ):
        if used > most:
            raise UnsupportedError(
                f"kernel {signature.name!r} uses {used} {what}; this device allows {most}"
            )
