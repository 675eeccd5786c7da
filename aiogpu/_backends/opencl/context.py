"""An OpenCL context and its memory."""

import ctypes
from ctypes import byref, c_void_p
from functools import partial
from typing import Any

from aiogpu._backends.artifacts import Target
from aiogpu._backends.images import ImageForm
from aiogpu._backends.opencl import api, images
from aiogpu._backends.opencl.api import Functions, check, create
from aiogpu._backends.opencl.devices import find
from aiogpu._backends.opencl.quirks import quirks_of
from aiogpu._backends.seam import Garbage
from aiogpu._core import Allocation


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

    __slots__ = ("_garbage", "_release", "handle")

    def __init__(self, garbage: Garbage, owner: Handles, release: Any, handle: c_void_p) -> None:
        self.handle = handle
        self._garbage = garbage
        self._release = partial(owner.release, owner.add(release, handle))

    def __del__(self) -> None:
        self._garbage.add(self._release)


class MemoryObject(Allocation):
    def __init__(self, size: int, handle: c_void_p, address: int) -> None:
        super().__init__(size, handle.value or 0, address)
        self.handle = handle


class Context:
    def __init__(self, target: Target, joined: Any = None) -> None:
        """`joined` is a context of pyopencl's to use, in place of a new one."""
        device = find(target)
        self.device = c_void_p(device.int_ptr)
        self.api = cl = Functions(c_void_p(device.platform.int_ptr))
        self.quirks = quirks_of(device.platform.name)
        # A fill's pattern is at most the device's widest vector, which has 16 elements.
        self.max_pattern = 128 if target.features & {"int64", "float64"} else 64
        self.max_constant_size: int = device.max_constant_buffer_size
        self.largest_images = images.largest_of(device)
        self.unsound_formats = images.unsound_formats(device)
        self.garbage = Garbage()
        self.objects = Handles()
        if joined is None:
            properties = (ctypes.c_ssize_t * 3)(api.CONTEXT_PLATFORM, device.platform.int_ptr, 0)
            self.handle = create(
                cl.clCreateContext, "opening it", properties, 1, byref(self.device), None, None
            )
        else:
            self.handle = c_void_p(joined.int_ptr)
            check(cl.clRetainContext(self.handle), "opening it")
        self.objects.add(cl.clReleaseContext, self.handle)
        try:
            self._queue = self._new_queue()
            # Not `_queue`, where a launch's new sub-buffer would wait behind an allocation.
            self.first_uses = self._new_queue() if self.quirks.first_use_races else c_void_p()
        except BaseException:
            self.close()
            raise

    def own(self, release: Any, handle: c_void_p) -> Owned:
        return Owned(self.garbage, self.objects, release, handle)

    def allocate(self, size: int, host: bool) -> MemoryObject:
        doing, cl = f"allocating {size:,} bytes", self.api
        flags = api.MEM_READ_WRITE | (api.MEM_ALLOC_HOST_PTR if host else 0)
        handle = create(cl.clCreateBuffer, doing, self.handle, flags, size, None)
        return self._settle(handle, size, host, doing)

    def allocate_image(self, form: ImageForm) -> MemoryObject:
        doing, described = f"allocating an image of {form.nbytes:,} bytes", images.describe(form)
        handle = create(
            self.api.clCreateImage, doing, self.handle, api.MEM_READ_WRITE, *described, None
        )
        image = self._settle(handle, form.nbytes, False, doing)
        image.hold_image(form, True, (*images.codes_of(form.kind.format), 0))
        return image

    def _settle(self, handle: c_void_p, size: int, host: bool, doing: str) -> MemoryObject:
        cl, queue, address = self.api, self._queue, 0
        try:
            if host:
                mapping = (queue, handle, True, api.MAP_READ_WRITE, 0, size, 0, None, None)
                address = create(cl.clEnqueueMapBuffer, doing, *mapping).value or 0
            else:
                # Drivers allocate at first use. That must be here, where a failure can be mended
                # and a wait holds up no other work.
                check(self._touch(queue, handle), doing)
                check(cl.clFinish(queue), doing)
        except BaseException:
            cl.clReleaseMemObject(handle)
            raise
        return MemoryObject(size, handle, address)

    def free(self, memory: MemoryObject) -> None:
        cl = self.api
        if memory.address:
            cl.clEnqueueUnmapMemObject(self._queue, memory.handle, memory.address, 0, None, None)
            cl.clFinish(self._queue)
        cl.clReleaseMemObject(memory.handle)

    def close(self) -> None:
        self.objects.release_all()

    def _new_queue(self) -> c_void_p:
        queue = create(self.api.clCreateCommandQueue, "opening it", self.handle, self.device, 0)
        self.objects.add(self.api.clReleaseCommandQueue, queue)
        return queue

    def _touch(self, queue: c_void_p, handle: c_void_p) -> int:
        undefined = ctypes.c_uint64(2)  # CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED
        migrate = self.api.clEnqueueMigrateMemObjects
        return int(migrate(queue, 1, byref(handle), undefined, 0, None, None))
