# The Vulkan functions that the player calls. They are declared here, so no SDK is needed to build.

cdef enum:  # structure types
    SUBMIT_INFO = 4
    FENCE_CREATE_INFO = 8
    QUERY_POOL_CREATE_INFO = 11
    BUFFER_VIEW_CREATE_INFO = 13
    SAMPLER_CREATE_INFO = 31
    DESCRIPTOR_POOL_CREATE_INFO = 33
    DESCRIPTOR_SET_ALLOCATE_INFO = 34
    WRITE_DESCRIPTOR_SET = 35
    COMMAND_BUFFER_ALLOCATE_INFO = 40
    COMMAND_BUFFER_BEGIN_INFO = 42
    IMAGE_MEMORY_BARRIER = 45
    MEMORY_BARRIER = 46

cdef enum:
    ERROR_OUT_OF_HOST_MEMORY = -1
    ONE_TIME_SUBMIT = 1
    SIMULTANEOUS_USE = 4
    BIND_POINT_COMPUTE = 1
    SHADER_STAGE_COMPUTE = 0x20
    UNIFORM_TEXEL_BUFFER = 4  # the descriptor types before it are those of samplers and images
    UNIFORM_BUFFER = 6
    DESCRIPTOR_TYPES = 8
    LAYOUT_UNDEFINED = 0
    LAYOUT_GENERAL = 1
    ASPECT_COLOUR = 1
    QUERY_TYPE_TIMESTAMP = 2
    QUERY_RESULT_64 = 1
    STAGE_TOP = 0x1
    STAGE_INDIRECT = 0x2
    STAGE_COMPUTE = 0x800
    STAGE_TRANSFER = 0x1000
    STAGE_BOTTOM = 0x2000
    STAGE_HOST = 0x4000
    STAGE_ALL = 0x10000
    ACCESS_INDIRECT_READ = 0x1
    ACCESS_UNIFORM_READ = 0x8
    ACCESS_SHADER_READ = 0x20
    ACCESS_SHADER_WRITE = 0x40
    ACCESS_TRANSFER_READ = 0x800
    ACCESS_TRANSFER_WRITE = 0x1000
    ACCESS_HOST_READ = 0x2000
    ACCESS_ANY = 0x18000

ctypedef void* Handle  # a device, a queue or a command buffer
ctypedef uint64_t Object  # any other

cdef struct BufferCopy:
    uint64_t start
    uint64_t to
    uint64_t size

cdef struct DescriptorBufferInfo:
    Object buffer
    uint64_t offset
    uint64_t size

cdef struct DescriptorImageInfo:
    Object sampler
    Object view
    int layout

cdef struct Layers:  # of one level
    uint32_t aspect
    uint32_t level
    uint32_t first
    uint32_t count

cdef struct Levels:
    uint32_t aspect
    uint32_t first
    uint32_t count
    uint32_t first_layer
    uint32_t layers

cdef struct BufferImageCopy:
    uint64_t offset
    uint32_t row_length
    uint32_t height
    Layers layers
    uint32_t origin[3]
    uint32_t extent[3]

cdef struct ImageCopy:
    Layers source_layers
    uint32_t source_origin[3]
    Layers target_layers
    uint32_t target_origin[3]
    uint32_t extent[3]

cdef struct ImageBarrier:
    int type
    void* next
    uint32_t before
    uint32_t after
    int old_layout
    int new_layout
    int old_family
    int new_family
    Object image
    Levels levels

cdef struct BufferViewCreateInfo:
    int type
    void* next
    uint32_t flags
    Object buffer
    int format
    uint64_t offset
    uint64_t size

cdef struct SamplerCreateInfo:
    int type
    void* next
    uint32_t flags
    int filters[2]
    int between_levels
    int addresses[3]
    uint32_t unused[7]  # for levels, anisotropy and comparisons
    int border
    uint32_t unnormalized

cdef struct DescriptorPoolSize:
    int kind
    uint32_t count

cdef struct CommandBufferAllocateInfo:
    int type
    void* next
    Object pool
    int level
    uint32_t count

cdef struct CommandBufferBeginInfo:
    int type
    void* next
    uint32_t flags
    void* inheritance

cdef struct FenceCreateInfo:
    int type
    void* next
    uint32_t flags

cdef struct SubmitInfo:
    int type
    void* next
    uint32_t wait_count
    void* waits
    void* wait_stages
    uint32_t count
    Handle* buffers
    uint32_t signal_count
    void* signals

cdef struct GlobalBarrier:
    int type
    void* next
    uint32_t before
    uint32_t after

cdef struct QueryPoolCreateInfo:
    int type
    void* next
    uint32_t flags
    int kind
    uint32_t count
    uint32_t statistics

cdef struct DescriptorPoolCreateInfo:
    int type
    void* next
    uint32_t flags
    uint32_t sets
    uint32_t size_count
    DescriptorPoolSize* sizes

cdef struct DescriptorSetAllocateInfo:
    int type
    void* next
    Object pool
    uint32_t count
    Object* layouts

cdef struct WriteDescriptorSet:
    int type
    void* next
    Object set
    uint32_t binding
    uint32_t element
    uint32_t count
    int kind
    DescriptorImageInfo* images
    DescriptorBufferInfo* buffers
    Object* texels

cdef struct Functions:
    int (*vkAllocateCommandBuffers)(Handle, CommandBufferAllocateInfo*, Handle*) noexcept nogil
    int (*vkBeginCommandBuffer)(Handle, CommandBufferBeginInfo*) noexcept nogil
    int (*vkEndCommandBuffer)(Handle) noexcept nogil
    int (*vkQueueSubmit)(Handle, uint32_t, SubmitInfo*, Object) noexcept nogil
    int (*vkCreateFence)(Handle, FenceCreateInfo*, void*, Object*) noexcept nogil
    int (*vkResetFences)(Handle, uint32_t, Object*) noexcept nogil
    int (*vkGetFenceStatus)(Handle, Object) noexcept nogil
    int (*vkCreateQueryPool)(Handle, QueryPoolCreateInfo*, void*, Object*) noexcept nogil
    int (*vkGetQueryPoolResults)(
        Handle, Object, uint32_t, uint32_t, size_t, void*, uint64_t, uint32_t
    ) noexcept nogil
    int (*vkCreateDescriptorPool)(Handle, DescriptorPoolCreateInfo*, void*, Object*) noexcept nogil
    int (*vkResetDescriptorPool)(Handle, Object, uint32_t) noexcept nogil
    int (*vkAllocateDescriptorSets)(Handle, DescriptorSetAllocateInfo*, Object*) noexcept nogil
    void (*vkUpdateDescriptorSets)(
        Handle, uint32_t, WriteDescriptorSet*, uint32_t, void*
    ) noexcept nogil
    int (*vkCreateSampler)(Handle, SamplerCreateInfo*, void*, Object*) noexcept nogil
    int (*vkCreateBufferView)(Handle, BufferViewCreateInfo*, void*, Object*) noexcept nogil
    void (*vkDestroySampler)(Handle, Object, void*) noexcept nogil
    void (*vkDestroyBufferView)(Handle, Object, void*) noexcept nogil
    void (*vkDestroyFence)(Handle, Object, void*) noexcept nogil
    void (*vkDestroyQueryPool)(Handle, Object, void*) noexcept nogil
    void (*vkDestroyDescriptorPool)(Handle, Object, void*) noexcept nogil
    void (*vkCmdPipelineBarrier)(
        Handle, uint32_t, uint32_t, uint32_t, uint32_t, GlobalBarrier*, uint32_t, void*, uint32_t,
        ImageBarrier*
    ) noexcept nogil
    void (*vkCmdBindPipeline)(Handle, int, Object) noexcept nogil
    void (*vkCmdBindDescriptorSets)(
        Handle, int, Object, uint32_t, uint32_t, Object*, uint32_t, void*
    ) noexcept nogil
    void (*vkCmdPushConstants)(Handle, Object, uint32_t, uint32_t, uint32_t, void*) noexcept nogil
    void (*vkCmdDispatch)(Handle, uint32_t, uint32_t, uint32_t) noexcept nogil
    void (*vkCmdDispatchBase)(
        Handle, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t
    ) noexcept nogil
    void (*vkCmdDispatchIndirect)(Handle, Object, uint64_t) noexcept nogil
    void (*vkCmdCopyImage)(Handle, Object, int, Object, int, uint32_t, ImageCopy*) noexcept nogil
    void (*vkCmdCopyBufferToImage)(
        Handle, Object, Object, int, uint32_t, BufferImageCopy*
    ) noexcept nogil
    void (*vkCmdCopyImageToBuffer)(
        Handle, Object, int, Object, uint32_t, BufferImageCopy*
    ) noexcept nogil
    void (*vkCmdClearColorImage)(Handle, Object, int, void*, uint32_t, Levels*) noexcept nogil
    void (*vkCmdCopyBuffer)(Handle, Object, Object, uint32_t, BufferCopy*) noexcept nogil
    void (*vkCmdFillBuffer)(Handle, Object, uint64_t, uint64_t, uint32_t) noexcept nogil
    void (*vkCmdResetQueryPool)(Handle, Object, uint32_t, uint32_t) noexcept nogil
    void (*vkCmdWriteTimestamp)(Handle, uint32_t, Object, uint32_t) noexcept nogil
    void (*vkCmdPushDescriptorSetKHR)(
        Handle, int, Object, uint32_t, uint32_t, WriteDescriptorSet*
    ) noexcept nogil


cdef load_functions(Functions* vk, look_up, bint pushes):
    """`look_up` takes a name and the number of arguments, and gives an address."""
    load(&vk.vkAllocateCommandBuffers, look_up("vkAllocateCommandBuffers", 3))
    load(&vk.vkBeginCommandBuffer, look_up("vkBeginCommandBuffer", 2))
    load(&vk.vkEndCommandBuffer, look_up("vkEndCommandBuffer", 1))
    load(&vk.vkQueueSubmit, look_up("vkQueueSubmit", 4))
    load(&vk.vkCreateFence, look_up("vkCreateFence", 4))
    load(&vk.vkResetFences, look_up("vkResetFences", 3))
    load(&vk.vkGetFenceStatus, look_up("vkGetFenceStatus", 2))
    load(&vk.vkCreateQueryPool, look_up("vkCreateQueryPool", 4))
    load(&vk.vkGetQueryPoolResults, look_up("vkGetQueryPoolResults", 8))
    load(&vk.vkCreateDescriptorPool, look_up("vkCreateDescriptorPool", 4))
    load(&vk.vkResetDescriptorPool, look_up("vkResetDescriptorPool", 3))
    load(&vk.vkAllocateDescriptorSets, look_up("vkAllocateDescriptorSets", 3))
    load(&vk.vkUpdateDescriptorSets, look_up("vkUpdateDescriptorSets", 5))
    load(&vk.vkDestroyFence, look_up("vkDestroyFence", 3))
    load(&vk.vkDestroyQueryPool, look_up("vkDestroyQueryPool", 3))
    load(&vk.vkDestroyDescriptorPool, look_up("vkDestroyDescriptorPool", 3))
    load(&vk.vkCmdPipelineBarrier, look_up("vkCmdPipelineBarrier", 10))
    load(&vk.vkCmdBindPipeline, look_up("vkCmdBindPipeline", 3))
    load(&vk.vkCmdBindDescriptorSets, look_up("vkCmdBindDescriptorSets", 8))
    load(&vk.vkCmdPushConstants, look_up("vkCmdPushConstants", 6))
    load(&vk.vkCmdDispatch, look_up("vkCmdDispatch", 4))
    load(&vk.vkCmdCopyBuffer, look_up("vkCmdCopyBuffer", 5))
    load(&vk.vkCmdFillBuffer, look_up("vkCmdFillBuffer", 5))
    load(&vk.vkCmdResetQueryPool, look_up("vkCmdResetQueryPool", 4))
    load(&vk.vkCmdWriteTimestamp, look_up("vkCmdWriteTimestamp", 4))
    load(&vk.vkCreateSampler, look_up("vkCreateSampler", 4))
    load(&vk.vkCreateBufferView, look_up("vkCreateBufferView", 4))
    load(&vk.vkDestroySampler, look_up("vkDestroySampler", 3))
    load(&vk.vkDestroyBufferView, look_up("vkDestroyBufferView", 3))
    load(&vk.vkCmdDispatchBase, look_up("vkCmdDispatchBase", 7))
    load(&vk.vkCmdDispatchIndirect, look_up("vkCmdDispatchIndirect", 3))
    load(&vk.vkCmdCopyImage, look_up("vkCmdCopyImage", 7))
    load(&vk.vkCmdCopyBufferToImage, look_up("vkCmdCopyBufferToImage", 6))
    load(&vk.vkCmdCopyImageToBuffer, look_up("vkCmdCopyImageToBuffer", 6))
    load(&vk.vkCmdClearColorImage, look_up("vkCmdClearColorImage", 6))
    if pushes:
        load(&vk.vkCmdPushDescriptorSetKHR, look_up("vkCmdPushDescriptorSetKHR", 6))
