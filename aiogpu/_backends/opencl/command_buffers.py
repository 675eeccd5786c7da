"""`cl_khr_command_buffer`, which pyopencl does not wrap."""

import ctypes
from collections.abc import Generator
from ctypes import byref, c_int32, c_size_t, c_uint32, c_void_p
from typing import Any

from aiogpu._backends.opencl import api
from aiogpu._backends.opencl.api import check, create
from aiogpu._backends.opencl.context import Context
from aiogpu._backends.opencl.steps import Launch, Series, Transfer
from aiogpu._errors import UnsupportedError

_EXTENSION = "cl_khr_command_buffer"
_EXTENSIONS_WITH_VERSION = 0x1060
_REQUIRED_QUEUE_PROPERTIES = 0x12AA
_COMMANDS = {
    "clEnqueueCopyBuffer": "clCommandCopyBufferKHR",
    "clEnqueueFillBuffer": "clCommandFillBufferKHR",
}
_DOING = "recording a graph"


class _NameVersion(ctypes.Structure):
    _fields_ = (("version", c_uint32), ("name", ctypes.c_char * 64))


def version_of(context: Context) -> tuple[int, int, int] | None:
    """The extension's version, if the device has one that we know how to call."""
    query = context.blocking.clGetDeviceInfo
    listed, required = (_NameVersion * 512)(), ctypes.c_uint64()
    size = c_size_t(ctypes.sizeof(listed))
    if status := query(context.device, _EXTENSIONS_WITH_VERSION, size, listed, None):
        if status == api.OUT_OF_HOST_MEMORY:
            check(status, "opening it")
        return None  # a driver before OpenCL 3 knows no such question
    for entry in listed:
        if entry.name.decode(errors="replace") == _EXTENSION:
            version = (entry.version >> 22, entry.version >> 12 & 0x3FF, entry.version & 0xFFF)
            query(context.device, _REQUIRED_QUEUE_PROPERTIES, c_size_t(8), byref(required), None)
            return version if (0, 9, 0) <= version < (2, 0, 0) and not required.value else None
    return None


class Extension:
    def __init__(self, context: Context, version: tuple[int, int, int]) -> None:
        self.context = context
        # From 0.9.5, copies and fills take a list of properties, as launches always did.
        self.properties = (None,) if version >= (0, 9, 5) else ()

    def __getattr__(self, name: str) -> Any:
        function = self._resolve(name)
        setattr(self, name, function)
        return function

    def _resolve(self, name: str) -> Any:
        lookup = self.context.blocking.clGetExtensionFunctionAddressForPlatform
        prototype = ctypes.CFUNCTYPE if name.startswith("clRelease") else ctypes.PYFUNCTYPE
        result = c_void_p if name.startswith("clCreate") else c_int32
        return prototype(result)(lookup(self.context.platform, name.encode()))


class CommandBuffer:
    """A series of steps, recorded in the driver."""

    def __init__(self, extension: Extension, series: Series) -> None:
        self._extension = extension
        self._series = series
        self._kernels: list[Any] = []
        self._last: c_uint32 | None = None
        context = extension.context
        self._handle = create(
            extension.clCreateCommandBufferKHR, _DOING, 1, byref(context.queue), None
        )
        self._owned = context.own(extension.clReleaseCommandBufferKHR, self._handle)

    def record(self) -> Generator[None, None, None]:
        for step, data in self._series.steps:
            for single, _ in step.steps if isinstance(step, Series) else [(step, data)]:
                self._add(single, data)
            yield
        check(self._extension.clFinalizeCommandBufferKHR(self._handle), _DOING)

    def enqueue(self, queue: c_void_p, data: bytes, event: Any) -> None:
        # It is tied to the queue that it was recorded for, and PoCL refuses it while an earlier
        # replay is pending. The same steps then go one by one, and nothing has to wait.
        status = api.INVALID_OPERATION
        if queue is self._extension.context.queue:
            enqueue = self._extension.clEnqueueCommandBufferKHR
            status = enqueue(0, None, self._handle, 0, None, event)
        if status == api.INVALID_OPERATION:
            self._series.enqueue(queue, data, event)
        else:
            check(status, "replaying a graph")

    def _add(self, step: Launch | Transfer, data: bytes) -> None:
        extension, point = self._extension, c_uint32()
        # Early versions don't promise that recorded commands keep their order by themselves.
        after = (0, None) if self._last is None else (1, byref(self._last))
        order = (*after, byref(point), None)
        if isinstance(step, Launch):
            # PoCL 3.1 reads a kernel's arguments at replay, so each command has its own kernel.
            kernel = step.kernel.twin()
            kernel.set_arguments(step.arguments())
            kernel.set_data(data)
            self._kernels.append(kernel)
            add = extension.clCommandNDRangeKernelKHR
            sizes = (step.dimensions, None, step.items, step.local)
            status = add(self._handle, None, None, kernel.handle, *sizes, *order)
            if status == api.INVALID_OPERATION:
                raise UnsupportedError(
                    f"the driver's command buffers don't take {kernel.signature.name}, perhaps "
                    "because it calls printf; leave `native` out"
                ) from api.DriverError(api.status_name(status))
        else:
            arguments = [c_size_t(a) if isinstance(a, int) else a for a in step.arguments]
            add = getattr(extension, _COMMANDS[step.function])
            status = add(self._handle, None, *extension.properties, *arguments, *order)
        check(status, _DOING)
        self._last = point
