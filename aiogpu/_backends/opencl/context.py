"""An OpenCL context, its queues and its memory."""

import ctypes
from ctypes import byref, c_size_t, c_void_p
from functools import partial
from typing import Any

from aiogpu._backends.artifacts import Target
from aiogpu._backends.opencl import api
from aiogpu._backends.opencl.api import Functions, check, create
from aiogpu._backends.opencl.devices import find
from aiogpu._backends.opencl.quirks import quirks_of
from aiogpu._backends.seam import Garbage, Region


class Handles:
    """Driver objects that must go before their owner does, and may go earlier.

    Releases all happen on one thread.
    """

    def __init__(self) -> None:
        self._live: dict[object, Any] = {}

    def add(self, release: Any, handle: c_void_p) -> object:
        key = object()
        self._live[key] = partial(release, handle)
        return key

    def release(self, key: object) -> None:
        release = self._live.pop(key, None)
        if release is not None:
            release()

    def release_all(self) -> None:
        for key in reversed(list(self._live)):
            self.release(key)


class Owned:
    """One driver object, released off the loop when this is dropped."""

    __slots__ = ("_garbage", "_release", "handle", "reference")

    def __init__(self, garbage: Garbage, owner: Handles, release: Any, handle: c_void_p) -> None:
        self.handle = handle
        self.reference = byref(handle)
        self._garbage = garbage
        self._release = partial(owner.release, owner.add(release, handle))

    def __del__(self) -> None:
        self._garbage.add(self._release)


class Allocation:
    def __init__(self, size: int, handle: c_void_p) -> None:
        self.size = size
        self.handle = handle
        self.reference = byref(handle)
        self.address = 0
        self.sub_buffers = Handles()
        self.kept: dict[tuple[int, int], Owned] = {}  # sub-buffers by offset and size


class Context:
    def __init__(self, target: Target) -> None:
        device = find(target)
        self.device = c_void_p(device.int_ptr)
        self.platform = c_void_p(device.platform.int_ptr)
        self.blocking = blocking = Functions(keep_gil=False)
        self.quick = Functions(keep_gil=True)
        self.quirks = quirks_of(device.platform.name)
        # A fill's pattern is at most the device's widest vector, which has 16 elements.
        self.max_pattern = 128 if target.features & {"int64", "float64"} else 64
        self.max_constant_size: int = device.max_constant_buffer_size
        self.garbage = Garbage()
        self.objects = Handles()
        self.queues: list[c_void_p] = []
        properties = (ctypes.c_ssize_t * 3)(api.CONTEXT_PLATFORM, device.platform.int_ptr, 0)
        self.handle = create(
            blocking.clCreateContext, "opening it", properties, 1, byref(self.device), None, None
        )
        self.objects.add(blocking.clReleaseContext, self.handle)
        try:
            self.queue = self._add_queue(0)
            # Profiling slows a queue down, so it has one of its own.
            self.timed_queue = self._add_queue(api.QUEUE_PROFILING_ENABLE)
            self.upload_queue = self._add_queue(0)
            self.download_queue = self._add_queue(0)
            self._memory_queue = self._add_queue(0)
        except BaseException:
            self.close()
            raise

    def own(self, release: Any, handle: c_void_p) -> Owned:
        return Owned(self.garbage, self.objects, release, handle)

    def allocate(self, size: int, host: bool) -> Allocation:
        doing, cl = f"allocating {size:,} bytes", self.blocking
        flags = api.MEM_READ_WRITE | (api.MEM_ALLOC_HOST_PTR if host else 0)
        handle = create(cl.clCreateBuffer, doing, self.handle, flags, size, None)
        allocation = Allocation(size, handle)
        queue = self._memory_queue
        try:
            if host:
                mapping = (queue, handle, True, api.MAP_READ_WRITE, 0, size, 0, None, None)
                allocation.address = create(cl.clEnqueueMapBuffer, doing, *mapping).value or 0
            else:
                # Drivers allocate at first use. That must be here, where it may block or fail,
                # and not in an enqueue on the loop.
                check(self._touch(queue, handle), doing)
                check(cl.clFinish(queue), doing)
        except BaseException:
            self.free(allocation)
            raise
        return allocation

    def free(self, allocation: Allocation) -> None:
        cl, queue = self.blocking, self._memory_queue
        allocation.sub_buffers.release_all()
        if allocation.address:
            cl.clEnqueueUnmapMemObject(queue, allocation.handle, allocation.address, 0, None, None)
            cl.clFinish(queue)
        cl.clReleaseMemObject(allocation.handle)

    def argument(self, region: Region) -> Allocation | Owned:
        """The memory object that gives a kernel this region."""
        allocation: Allocation = region.allocation
        if region.entire:
            return allocation
        if region.binding is None and self.quirks.keeps_sub_buffers:
            size = min(1 << max(region.size - 1, 255).bit_length(), region.room)
            if (region.offset, size) not in allocation.kept:
                allocation.kept[region.offset, size] = self._sub_buffer(region, size)
            region.binding = allocation.kept[region.offset, size]
        elif region.binding is None:
            region.binding = self._sub_buffer(region, max(region.size, 1))
        binding: Owned = region.binding
        return binding

    def _sub_buffer(self, region: Region, size: int) -> Owned:
        parent, where = region.allocation, (c_size_t * 2)(region.offset, size)
        arguments = (parent.handle, 0, api.BUFFER_CREATE_TYPE_REGION, where)
        handle = create(self.quick.clCreateSubBuffer, "binding a buffer", *arguments)
        return Owned(self.garbage, parent.sub_buffers, self.blocking.clReleaseMemObject, handle)

    def close(self) -> None:
        self.objects.release_all()

    def _touch(self, queue: c_void_p, handle: c_void_p) -> int:
        undefined = ctypes.c_uint64(2)  # CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED
        migrate = self.blocking.clEnqueueMigrateMemObjects
        return int(migrate(queue, 1, byref(handle), undefined, 0, None, None))

    def _add_queue(self, properties: int) -> c_void_p:
        cl = self.blocking
        queue = create(cl.clCreateCommandQueue, "opening it", self.handle, self.device, properties)
        self.objects.add(cl.clReleaseCommandQueue, queue)
        self.queues.append(queue)
        return queue
