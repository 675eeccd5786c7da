"""pyopencl's arrays, on sub-buffers of our memory and with a queue of their own."""

import contextlib
import math
import time
import weakref
from collections.abc import Callable, Iterable
from ctypes import byref, c_int32, c_size_t, c_void_p
from functools import cache, cached_property, partial
from typing import Any, cast

from aiogpu._arguments.hosts import check_dtype
from aiogpu._backends.opencl import api
from aiogpu._backends.opencl.backend import OpenCLBackend
from aiogpu._backends.opencl.context import MemoryObject
from aiogpu._core import Allocation, View, lock
from aiogpu._errors import ArgumentError
from aiogpu._interop.library import check_aligned, loaded
from aiogpu._interop.regions import Found, Regions

_EXECUTION_STATUS = 0x11D3
_MOST_POOLED = 512 << 20


class OnPyOpenCL:
    name = "pyopencl"
    # Its kernels keep their arguments between two calls, and all its arrays share those kernels.
    at_once = 1

    def __init__(self, regions: Regions) -> None:
        self.regions = regions
        self.backend = cast(OpenCLBackend, regions.engine.backend)

    @cached_property
    def queue(self) -> Any:
        context_class, queue_class = _apart()
        context = loaded("pyopencl").Context.from_int_ptr(self.backend.context.handle.value)
        context.__class__ = context_class
        queue = queue_class(context)
        queue.context = context
        self.regions.engine.driver.own(Allocation(0, 0), lambda _: self._close())
        return queue

    @cached_property
    def allocator(self) -> Any:
        """Freeing memory may wait for a running kernel, and pyopencl keeps the GIL meanwhile."""
        from pyopencl import tools

        return tools.MemoryPool(tools.ImmediateAllocator(self.queue))

    def _close(self) -> None:
        """Lets go of the context before the backend does, whose release frees the GIL."""
        if (pool := vars(self).pop("allocator", None)) is not None:
            pool.stop_holding()
        context = vars(self).pop("queue").context
        # These would keep it for good. The public way to empty them takes others' kernels too.
        for kernels in getattr(loaded("pyopencl.tools"), "_first_arg_dependent_caches", ()):
            for key in list(kernels):
                if (key[0] if isinstance(key, tuple) else key) is context:
                    kernels.pop(key, None)

    def check(self, view: View) -> None:
        check_aligned(view)

    def prepare(self) -> Callable[[list[View], int, list[Any]], "_Session"]:
        return partial(_Session, self)

    def find(self, array: Any) -> tuple[Found, Callable[[], None]] | None:
        """If it is one of this library's: where it lies, and a wait for the work on it."""
        if not _is_array(array):
            return None
        if not array.flags.c_contiguous:
            raise ArgumentError(
                f"a buffer is contiguous and in C order, and this array has strides {array.strides}"
                "; make a copy in C order, or use the array that it is a view of"
            )
        cl, context = loaded("pyopencl"), self.backend.context
        if array.context.int_ptr != context.handle.value:
            raise ArgumentError(
                "this array belongs to another context; open the device with "
                "`aiogpu.open(array.context)`"
            )
        data, start = array.base_data, array.offset
        if not array.size:  # it may have no memory, and a kernel must be given some
            data, start = cl.Buffer(array.context, cl.mem_flags.READ_WRITE, 1), 0
        if not isinstance(data, cl.MemoryObjectHolder):
            raise ArgumentError("an array in shared virtual memory can't be a buffer; copy it")
        parent = data.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
        root = data if parent is None else parent
        start += 0 if parent is None else data.get_info(cl.mem_info.OFFSET)
        dtype, size = check_dtype(array.dtype), root.get_info(cl.mem_info.SIZE)
        found = Found(
            (root.int_ptr, start),
            tuple(map(int, array.shape)),
            dtype,
            math.prod(map(int, array.shape)) * dtype.itemsize,
            (0, size),
            partial(_borrow, self.backend, root.int_ptr, size, [data, root]),
            bool(data.get_info(cl.mem_info.FLAGS) & cl.mem_flags.READ_ONLY),
        )
        if found.place[1] + found.size > size:
            raise ArgumentError("this array reaches past the end of its memory")
        return found, partial(_wait, self.backend, array.queue, list(array.events))


class _Session:
    """pyopencl's scans and reikna ignore an array's offset, and a sub-buffer must be aligned. So
    an argument that is off the alignment is lent as a copy, which goes back at the end."""

    def __init__(
        self, library: OnPyOpenCL, views: list[View], priority: int, loans: list[Any]
    ) -> None:
        self._library = library
        self._loans = loans
        self._wait = partial(_wait, library.backend, library.queue, ())
        self._waits: list[Callable[[], None]] = []  # for results on other queues
        self._pool = library.allocator  # made here, where only one call is at a time
        self._alignment = library.regions.engine.info.limits.alignment
        self._written = {_span(view) for view in views if not view._readonly}
        self._copies: dict[tuple[int, int, int], Any] = {}  # by span
        self._origins: dict[int, tuple[View, Any, Any, int]] = {}  # by the copy's handle
        self._aliased = _aliased(views)

    def current(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def lend(self, view: View) -> Any:
        library, data, offset = self._library, None, 0
        if view._start < view._end:
            allocation, start, alone = view._address()
            handle = cast(MemoryObject, allocation).handle.value or 0
            offset = start % self._alignment
            size = offset + view._end - view._start
            data = loaded("pyopencl").Buffer.from_int_ptr(handle)
            if not alone:
                data = library.backend.sub_buffer(allocation, data, start - offset, size)
            with lock:
                data._aiogpu_loan = library.regions.expose(view, handle, 0)
            self._loans.append(weakref.ref(data._aiogpu_loan))
        if offset and _span(view) not in self._aliased:
            data, offset = self._copies.get(_span(view)) or self._copy(view, data, offset), 0
        return _array(library.queue, view, self._pool, data, offset)

    def take(self, value: Any) -> Any:
        if (answer := self._library.find(value)) is None:
            return value
        if value.queue != self._library.queue:
            self._waits.append(answer[1])
        found, regions = answer[0], self._library.regions
        with lock:
            if (origin := self._origins.get(found.place[0])) is None:
                return regions.buffer_on(found)
            start = origin[0]._start + found.place[1]
            whole = regions.whole(origin[0])
            return whole._part(start, start + found.size, found.dtype, found.shape, False)

    def finish(self, succeeded: bool) -> None:
        for wait in self._waits:
            wait()
        # They are let go here, or their loans would pass for those of arrays that were kept.
        self._copies.clear()
        while self._origins:
            view, copy, data, offset = self._origins.popitem()[1]
            if succeeded and _span(view) in self._written:
                self._enqueue_copy(data, copy, view, dst_offset=offset)
        self._wait()
        if self._pool.managed_bytes - self._pool.active_bytes > _MOST_POOLED:
            self._pool.free_held()

    def wait_later(self) -> Callable[[], object]:
        return self._wait

    def _copy(self, view: View, data: Any, offset: int) -> Any:
        copy = self._copies[_span(view)] = self._pool(view._end - view._start)
        self._origins[copy.int_ptr] = view, copy, data, offset
        self._enqueue_copy(copy, data, view, src_offset=offset)
        return copy

    def _enqueue_copy(self, target: Any, source: Any, view: View, **offset: int) -> None:
        size, queue = view._end - view._start, self._library.queue
        loaded("pyopencl").enqueue_copy(queue, target, source, byte_count=size, **offset)


@cache
def _apart() -> tuple[type, type]:
    """pyopencl caches its kernels by context. Our queue's is equal to the program's own but hashes
    apart, or that program's threads would set the arguments of the same kernels."""
    cl = loaded("pyopencl")
    return (
        type("Context", (cl.Context,), {"__hash__": object.__hash__}),
        type("CommandQueue", (cl.CommandQueue,), {"context": None}),
    )


def _array(queue: Any, view: View, pool: Any, data: Any, offset: int) -> Any:
    """As pyopencl makes its own results. Its checks of a shape take as long as a launch."""
    from pyopencl.array import Array

    shape, dtype, strides = view._shape, view._dtype, list[int]()
    step = dtype.itemsize
    for length in reversed(shape):
        strides.insert(0, step)
        step *= max(length, 1)
    known: Any = {"_size": math.prod(shape), "_context": queue.context, "_queue": queue}
    return Array(None, shape, dtype, "C", pool, data, offset, tuple(strides), _fast=True, **known)


def _aliased(views: list[View]) -> set[tuple[int, int, int]]:
    """The spans that overlap another one, in a memory that the call may write."""
    written = {id(view._memory) for view in views if not view._readonly}
    found, furthest = set(), (0, 0, 0)
    for span in sorted({_span(view) for view in views if view._start < view._end}):
        if span[0] == furthest[0] and span[0] in written and span[1] < furthest[2]:
            found |= {span, furthest}
        if span[0] != furthest[0] or span[2] > furthest[2]:
            furthest = span
    return found


def _span(view: View) -> tuple[int, int, int]:
    return id(view._memory), view._start, view._end


def _is_array(value: object) -> bool:
    return isinstance(value, getattr(loaded("pyopencl.array"), "Array", ()))


def _borrow(
    backend: OpenCLBackend, handle: int, size: int, owners: list[Any]
) -> tuple[MemoryObject, Callable[[Any], None]]:
    def free(memory: MemoryObject) -> None:
        # So that the last release is ours, which frees the GIL.
        backend.context.api.clRetainMemObject(memory.handle)
        backend.release_sub_buffers(memory)
        owners.clear()
        backend.context.api.clReleaseMemObject(memory.handle)

    # A wrapper of our own, or `release()` on the user's would free the memory under us.
    owners.append(loaded("pyopencl").Buffer.from_int_ptr(handle))
    return MemoryObject(size, c_void_p(handle), 0), free


def _wait(backend: OpenCLBackend, queue: Any, events: Iterable[Any]) -> None:
    """By polling: NVIDIA's own wait keeps a core busy."""
    cl, marker = backend.context.api, c_void_p()
    try:
        if queue is not None:
            handle = c_void_p(queue.int_ptr)
            _check(cl.clEnqueueMarkerWithWaitList(handle, 0, None, byref(marker)))
            _check(cl.clFlush(handle))
            began, state = time.monotonic(), c_int32(1)
            while True:
                _check(
                    cl.clGetEventInfo(marker, _EXECUTION_STATUS, c_size_t(4), byref(state), None)
                )
                if state.value <= 0:
                    break
                if (waited := time.monotonic() - began) > 100e-6:
                    time.sleep(min(waited / 32, 0.004))
            _check(cl.clWaitForEvents(1, byref(marker)))
        for event in events:
            _check(cl.clWaitForEvents(1, byref(c_void_p(event.int_ptr))))
    finally:
        if marker:
            cl.clReleaseEvent(marker)


def _check(status: int) -> None:
    if status:  # there is no telling any more whether that work is using our memory
        raise api.lost(status, "running another library's work")
