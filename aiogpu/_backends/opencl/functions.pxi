# The OpenCL functions that the player calls. They are declared here, so no SDK is needed to build.

cdef enum:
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

cdef struct Functions:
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
    int (*clEnqueueMarkerWithWaitList)(Handle, uint32_t, Handle*, Handle*) noexcept nogil
    int (*clFlush)(Handle) noexcept nogil
    int (*clGetEventInfo)(Handle, uint32_t, size_t, void*, size_t*) noexcept nogil
    int (*clGetEventProfilingInfo)(Handle, uint32_t, size_t, void*, size_t*) noexcept nogil
    int (*clWaitForEvents)(uint32_t, Handle*) noexcept nogil
    Release clReleaseEvent
    Release clReleaseKernel
    Release clReleaseMemObject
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
    load(&cl.clFlush, look_up("clFlush", 1))
    load(&cl.clGetEventInfo, look_up("clGetEventInfo", 5))
    load(&cl.clGetEventProfilingInfo, look_up("clGetEventProfilingInfo", 5))
    load(&cl.clWaitForEvents, look_up("clWaitForEvents", 2))
    load(&cl.clReleaseEvent, look_up("clReleaseEvent", 1))
    load(&cl.clReleaseKernel, look_up("clReleaseKernel", 1))
    load(&cl.clReleaseMemObject, look_up("clReleaseMemObject", 1))
    if not command_buffers:
        return
    load(&cl.clCreateCommandBufferKHR, look_up("clCreateCommandBufferKHR", 4))
    load(&cl.clCommandNDRangeKernelKHR, look_up("clCommandNDRangeKernelKHR", 12))
    load(&cl.clCommandCopyBufferKHR, look_up("clCommandCopyBufferKHR", 12))
    load(&cl.clCommandFillBufferKHR, look_up("clCommandFillBufferKHR", 12))
    load(&cl.clFinalizeCommandBufferKHR, look_up("clFinalizeCommandBufferKHR", 1))
    load(&cl.clEnqueueCommandBufferKHR, look_up("clEnqueueCommandBufferKHR", 6))
    load(&cl.clReleaseCommandBufferKHR, look_up("clReleaseCommandBufferKHR", 1))
