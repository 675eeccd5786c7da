"""Finds out whether a device has `cl_khr_command_buffer`, which pyopencl does not wrap."""

import ctypes
from ctypes import byref, c_size_t, c_uint32

from aiogpu._backends.opencl import api
from aiogpu._backends.opencl.api import check
from aiogpu._backends.opencl.context import Context

_EXTENSION = "cl_khr_command_buffer"
_EXTENSIONS_WITH_VERSION = 0x1060
_REQUIRED_QUEUE_PROPERTIES = 0x12AA


class _NameVersion(ctypes.Structure):
    _fields_ = (("version", c_uint32), ("name", ctypes.c_char * 64))


def version_of(context: Context) -> tuple[int, int, int] | None:
    """The extension's version, if the device has one that we know how to call."""
    query = context.api.clGetDeviceInfo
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
