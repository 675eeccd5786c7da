# The OpenCL functions that the player calls. They are declared here, so no SDK is needed to build.

cdef enum:
    OUT_OF_HOST_MEMORY = -6
    INVALID_OPERATION = -59
    MEM_READ_WRITE = 1
    IMAGE1D_ARRAY = 0x10F5
    IMAGE1D_BUFFER = 0x10F6
    FILTER_NEAREST = 0x1140  # and linear is next
    QUEUE_PROFILING_ENABLE = 2
    BUFFER_CREATE_TYPE_REGION = 0x1220
    EVENT_COMMAND_EXECUTION_STATUS = 0x11D3
    PROFILING_COMMAND_START = 0x1282  # and the end is next

ctypedef void* Handle
ctypedef int (*Release)(Handle) noexcept nogil
# From version 0.9.5 of cl_khr_command_buffer, copies and fills take a list of properties.
ctypedef int (*OldCopyCommand)(
    Handle, Handle, Handle, Handle, size_t, size_t, size_t, uint32_t, uint32_t*, uint32_t*, void*
) noexcept nogil
ctypedef int (*NewCopyCommand)(
    Handle, Handle, void*, Handle, Handle, size_t, size_t, size_t, uint32_t, uint32_t*, uint32_t*,
    void*
) noexcept nogil
ctypedef int (*OldFillCommand)(
    Handle, Handle, Handle, void*, size_t, size_t, size_t, uint32_t, uint32_t*, uint32_t*, void*
) noexcept nogil
ctypedef int (*NewFillCommand)(
    Handle, Handle, void*, Handle, void*, size_t, size_t, size_t, uint32_t, uint32_t*, uint32_t*,
    void*
) noexcept nogil

cdef struct ImageDescription:
    uint32_t type
    size_t sizes[6]  # the width comes first
    uint32_t unused[2]
    Handle buffer

ctypedef int (*HostBox)(
    Handle, Handle, uint32_t, size_t*, size_t*, size_t*, size_t, size_t, size_t, size_t, void*,
    uint32_t, Handle*, Handle*
) noexcept nogil
ctypedef int (*HostRegion)(
    Handle, Handle, uint32_t, size_t*, size_t*, size_t, size_t, void*, uint32_t, Handle*, Handle*
) noexcept nogil

cdef struct Functions:
    Handle (*clCreateBuffer)(Handle, uint64_t, size_t, void*, int*) noexcept nogil
    Handle (*clCreateImage)(
        Handle, uint64_t, uint32_t*, ImageDescription*, void*, int*
    ) noexcept nogil
    Handle (*clCreateSampler)(Handle, uint32_t, uint32_t, uint32_t, int*) noexcept nogil
    Handle (*clCreateCommandQueue)(Handle, Handle, uint64_t, int*) noexcept nogil
    Handle (*clCreateSubBuffer)(Handle, uint64_t, uint32_t, size_t*, int*) noexcept nogil
    Handle (*clCreateKernel)(Handle, char*, int*) noexcept nogil
    int (*clSetKernelArg)(Handle, uint32_t, size_t, void*) noexcept nogil
    int (*clEnqueueNDRangeKernel)(
        Handle, Handle, uint32_t, size_t*, size_t*, size_t*, uint32_t, Handle*, Handle*
    ) noexcept nogil
    int (*clEnqueueReadBuffer)(
        Handle, Handle, uint32_t, size_t, size_t, void*, uint32_t, Handle*, Handle*
    ) noexcept nogil
    int (*clEnqueueWriteBuffer)(
        Handle, Handle, uint32_t, size_t, size_t, void*, uint32_t, Handle*, Handle*
    ) noexcept nogil
    int (*clEnqueueCopyBuffer)(
        Handle, Handle, Handle, size_t, size_t, size_t, uint32_t, Handle*, Handle*
    ) noexcept nogil
    int (*clEnqueueFillBuffer)(
        Handle, Handle, void*, size_t, size_t, size_t, uint32_t, Handle*, Handle*
    ) noexcept nogil
    HostBox clEnqueueReadBufferRect
    HostBox clEnqueueWriteBufferRect
    int (*clEnqueueCopyBufferRect)(
        Handle, Handle, Handle, size_t*, size_t*, size_t*, size_t, size_t, size_t, size_t, uint32_t,
        Handle*, Handle*
    ) noexcept nogil
    HostRegion clEnqueueReadImage
    HostRegion clEnqueueWriteImage
    int (*clEnqueueCopyImage)(
        Handle, Handle, Handle, size_t*, size_t*, size_t*, uint32_t, Handle*, Handle*
    ) noexcept nogil
    int (*clEnqueueCopyImageToBuffer)(
        Handle, Handle, Handle, size_t*, size_t*, size_t, uint32_t, Handle*, Handle*
    ) noexcept nogil
    int (*clEnqueueCopyBufferToImage)(
        Handle, Handle, Handle, size_t, size_t*, size_t*, uint32_t, Handle*, Handle*
    ) noexcept nogil
    int (*clEnqueueFillImage)(
        Handle, Handle, void*, size_t*, size_t*, uint32_t, Handle*, Handle*
    ) noexcept nogil
    int (*clEnqueueMarkerWithWaitList)(Handle, uint32_t, Handle*, Handle*) noexcept nogil
    int (*clEnqueueMigrateMemObjects)(
        Handle, uint32_t, Handle*, uint64_t, uint32_t, Handle*, Handle*
    ) noexcept nogil
    int (*clFlush)(Handle) noexcept nogil
    int (*clFinish)(Handle) noexcept nogil
    int (*clGetEventInfo)(Handle, uint32_t, size_t, void*, size_t*) noexcept nogil
    int (*clGetEventProfilingInfo)(Handle, uint32_t, size_t, void*, size_t*) noexcept nogil
    int (*clWaitForEvents)(uint32_t, Handle*) noexcept nogil
    Release clReleaseEvent
    Release clReleaseKernel
    Release clReleaseMemObject
    Release clReleaseSampler
    Handle (*clCreateCommandBufferKHR)(uint32_t, Handle*, void*, int*) noexcept nogil
    int (*clCommandNDRangeKernelKHR)(
        Handle, Handle, void*, Handle, uint32_t, size_t*, size_t*, size_t*, uint32_t, uint32_t*,
        uint32_t*, void*
    ) noexcept nogil
    void* clCommandCopyBufferKHR
    void* clCommandFillBufferKHR
    int (*clFinalizeCommandBufferKHR)(Handle) noexcept nogil
    int (*clEnqueueCommandBufferKHR)(
        uint32_t, Handle*, Handle, uint32_t, Handle*, Handle*
    ) noexcept nogil
    Release clReleaseCommandBufferKHR


cdef load_functions(Functions* cl, look_up, bint command_buffers):
    """`look_up` takes a name and the number of arguments, and gives an address."""
    load(&cl.clCreateCommandQueue, look_up("clCreateCommandQueue", 4))
    load(&cl.clCreateSubBuffer, look_up("clCreateSubBuffer", 5))
    load(&cl.clCreateKernel, look_up("clCreateKernel", 3))
    load(&cl.clSetKernelArg, look_up("clSetKernelArg", 4))
    load(&cl.clEnqueueNDRangeKernel, look_up("clEnqueueNDRangeKernel", 9))
    load(&cl.clEnqueueReadBuffer, look_up("clEnqueueReadBuffer", 9))
    load(&cl.clEnqueueWriteBuffer, look_up("clEnqueueWriteBuffer", 9))
    load(&cl.clEnqueueCopyBuffer, look_up("clEnqueueCopyBuffer", 9))
    load(&cl.clEnqueueFillBuffer, look_up("clEnqueueFillBuffer", 9))
    load(&cl.clEnqueueMarkerWithWaitList, look_up("clEnqueueMarkerWithWaitList", 4))
    load(&cl.clEnqueueMigrateMemObjects, look_up("clEnqueueMigrateMemObjects", 7))
    load(&cl.clFlush, look_up("clFlush", 1))
    load(&cl.clFinish, look_up("clFinish", 1))
    load(&cl.clGetEventInfo, look_up("clGetEventInfo", 5))
    load(&cl.clGetEventProfilingInfo, look_up("clGetEventProfilingInfo", 5))
    load(&cl.clWaitForEvents, look_up("clWaitForEvents", 2))
    load(&cl.clReleaseEvent, look_up("clReleaseEvent", 1))
    load(&cl.clReleaseKernel, look_up("clReleaseKernel", 1))
    load(&cl.clReleaseMemObject, look_up("clReleaseMemObject", 1))
    load(&cl.clCreateBuffer, look_up("clCreateBuffer", 5))
    load(&cl.clCreateImage, look_up("clCreateImage", 6))
    load(&cl.clCreateSampler, look_up("clCreateSampler", 5))
    load(&cl.clReleaseSampler, look_up("clReleaseSampler", 1))
    load(&cl.clEnqueueReadBufferRect, look_up("clEnqueueReadBufferRect", 14))
    load(&cl.clEnqueueWriteBufferRect, look_up("clEnqueueWriteBufferRect", 14))
    load(&cl.clEnqueueCopyBufferRect, look_up("clEnqueueCopyBufferRect", 13))
    load(&cl.clEnqueueReadImage, look_up("clEnqueueReadImage", 11))
    load(&cl.clEnqueueWriteImage, look_up("clEnqueueWriteImage", 11))
    load(&cl.clEnqueueCopyImage, look_up("clEnqueueCopyImage", 9))
    load(&cl.clEnqueueCopyImageToBuffer, look_up("clEnqueueCopyImageToBuffer", 9))
    load(&cl.clEnqueueCopyBufferToImage, look_up("clEnqueueCopyBufferToImage", 9))
    load(&cl.clEnqueueFillImage, look_up("clEnqueueFillImage", 8))
    if not command_buffers:
        return
    load(&cl.clCreateCommandBufferKHR, look_up("clCreateCommandBufferKHR", 4))
    load(&cl.clCommandNDRangeKernelKHR, look_up("clCommandNDRangeKernelKHR", 12))
    load(&cl.clCommandCopyBufferKHR, look_up("clCommandCopyBufferKHR", 12))
    load(&cl.clCommandFillBufferKHR, look_up("clCommandFillBufferKHR", 12))
    load(&cl.clFinalizeCommandBufferKHR, look_up("clFinalizeCommandBufferKHR", 1))
    load(&cl.clEnqueueCommandBufferKHR, look_up("clEnqueueCommandBufferKHR", 6))
    load(&cl.clReleaseCommandBufferKHR, look_up("clReleaseCommandBufferKHR", 1))
