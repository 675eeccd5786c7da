# The CUDA functions that the player calls, as of version 12.0. No SDK is needed to build.

cdef enum:
    OUT_OF_MEMORY = 2
    NOT_READY = 600
    STREAM_NON_BLOCKING = 1
    EVENT_BLOCKING_SYNC = 1
    EVENT_DISABLE_TIMING = 2
    CAPTURE_MODE_RELAXED = 2
    MEMORY_TYPE_HOST = 1
    MEMORY_TYPE_DEVICE = 2
    NOT_IN_A_GRAPH = 900  # its status for what a capture can't take

ctypedef void* Handle
ctypedef int (*Unary)(Handle) noexcept nogil

cdef struct KernelNode:
    Handle function
    uint32_t grid[3]
    uint32_t block[3]
    uint32_t shared
    void** parameters
    void** extra
    Handle kernel
    Handle context

cdef struct MemsetNode:
    uint64_t target
    size_t pitch
    uint32_t value
    uint32_t element_size
    size_t width
    size_t height

cdef struct CopySide:
    size_t corner[4]
    int memory_type
    void* host
    uint64_t device
    void* unused[2]
    size_t pitch
    size_t height

cdef struct CopyNode:
    CopySide source
    CopySide target
    size_t extent[3]

cdef struct Functions:
    Unary cuCtxSetCurrent
    int (*cuThreadExchangeStreamCaptureMode)(int*) noexcept nogil
    int (*cuStreamCreateWithPriority)(Handle*, uint32_t, int) noexcept nogil
    int (*cuStreamWaitEvent)(Handle, Handle, uint32_t) noexcept nogil
    int (*cuEventCreate)(Handle*, uint32_t) noexcept nogil
    int (*cuEventRecord)(Handle, Handle) noexcept nogil
    int (*cuEventElapsedTime)(float*, Handle, Handle) noexcept nogil
    Unary cuEventQuery
    Unary cuEventSynchronize
    Unary cuEventDestroy
    int (*cuLaunchKernel)(
        Handle, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, Handle,
        void**, void**
    ) noexcept nogil
    int (*cuMemcpyHtoDAsync)(uint64_t, void*, size_t, Handle) noexcept nogil
    int (*cuMemcpyDtoHAsync)(void*, uint64_t, size_t, Handle) noexcept nogil
    int (*cuMemcpyDtoDAsync)(uint64_t, uint64_t, size_t, Handle) noexcept nogil
    int (*cuMemcpy3DAsync)(CopyNode*, Handle) noexcept nogil
    int (*cuMemsetD8Async)(uint64_t, uint8_t, size_t, Handle) noexcept nogil
    int (*cuMemsetD16Async)(uint64_t, uint16_t, size_t, Handle) noexcept nogil
    int (*cuMemsetD32Async)(uint64_t, uint32_t, size_t, Handle) noexcept nogil
    int (*cuGraphCreate)(Handle*, uint32_t) noexcept nogil
    int (*cuGraphAddKernelNode)(Handle*, Handle, Handle*, size_t, KernelNode*) noexcept nogil
    int (*cuGraphAddMemcpyNode)(Handle*, Handle, Handle*, size_t, CopyNode*, Handle) noexcept nogil
    int (*cuGraphAddMemsetNode)(
        Handle*, Handle, Handle*, size_t, MemsetNode*, Handle
    ) noexcept nogil
    int (*cuGraphInstantiateWithFlags)(Handle*, Handle, uint64_t) noexcept nogil
    int (*cuGraphLaunch)(Handle, Handle) noexcept nogil
    Unary cuGraphDestroy
    Unary cuGraphExecDestroy


cdef load_functions(Functions* cu, look_up):
    """`look_up` takes a name and the number of arguments, and gives an address."""
    load(&cu.cuCtxSetCurrent, look_up("cuCtxSetCurrent", 1))
    load(&cu.cuThreadExchangeStreamCaptureMode, look_up("cuThreadExchangeStreamCaptureMode", 1))
    load(&cu.cuStreamCreateWithPriority, look_up("cuStreamCreateWithPriority", 3))
    load(&cu.cuStreamWaitEvent, look_up("cuStreamWaitEvent", 3))
    load(&cu.cuEventCreate, look_up("cuEventCreate", 2))
    load(&cu.cuEventRecord, look_up("cuEventRecord", 2))
    load(&cu.cuEventElapsedTime, look_up("cuEventElapsedTime", 3))
    load(&cu.cuEventQuery, look_up("cuEventQuery", 1))
    load(&cu.cuEventSynchronize, look_up("cuEventSynchronize", 1))
    load(&cu.cuEventDestroy, look_up("cuEventDestroy", 1))
    load(&cu.cuLaunchKernel, look_up("cuLaunchKernel", 11))
    load(&cu.cuMemcpyHtoDAsync, look_up("cuMemcpyHtoDAsync", 4))
    load(&cu.cuMemcpyDtoHAsync, look_up("cuMemcpyDtoHAsync", 4))
    load(&cu.cuMemcpyDtoDAsync, look_up("cuMemcpyDtoDAsync", 4))
    load(&cu.cuMemcpy3DAsync, look_up("cuMemcpy3DAsync", 2))
    load(&cu.cuMemsetD8Async, look_up("cuMemsetD8Async", 4))
    load(&cu.cuMemsetD16Async, look_up("cuMemsetD16Async", 4))
    load(&cu.cuMemsetD32Async, look_up("cuMemsetD32Async", 4))
    load(&cu.cuGraphCreate, look_up("cuGraphCreate", 2))
    load(&cu.cuGraphAddKernelNode, look_up("cuGraphAddKernelNode", 5))
    load(&cu.cuGraphAddMemcpyNode, look_up("cuGraphAddMemcpyNode", 6))
    load(&cu.cuGraphAddMemsetNode, look_up("cuGraphAddMemsetNode", 6))
    load(&cu.cuGraphInstantiateWithFlags, look_up("cuGraphInstantiateWithFlags", 3))
    load(&cu.cuGraphLaunch, look_up("cuGraphLaunch", 2))
    load(&cu.cuGraphDestroy, look_up("cuGraphDestroy", 1))
    load(&cu.cuGraphExecDestroy, look_up("cuGraphExecDestroy", 1))
