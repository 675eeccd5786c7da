"""OpenCL's C functions, from the loader that pyopencl uses.

pyopencl's own methods keep the GIL in many calls that can block, and its destructors wait for the
device. So an open device is set up through ctypes, and its player is given the addresses.
"""

import ctypes
from ctypes import c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from aiogpu._backends.opencl.loader import import_pyopencl, loader_library
from aiogpu._errors import ArgumentError, DeviceLostError, Error, OutOfMemoryError

_P, _U, _Z, _B = c_void_p, c_uint32, c_size_t, c_uint64
_EVENTS = (_U, _P, _P)
_INFO = (_U, _Z, _P, _P)
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "clCreateContext": (_P, _P, _U, _P, _P, _P, _P),
    "clCreateCommandQueue": (_P, _P, _P, _B, _P),
    "clCreateBuffer": (_P, _P, _B, _Z, _P, _P),
    "clCreateImage": (_P, _P, _B, _P, _P, _P, _P),
    "clGetSupportedImageFormats": (c_int32, _P, _B, _U, _U, _P, _P),
    "clCreateProgramWithSource": (_P, _P, _U, _P, _P, _P),
    "clCreateProgramWithBinary": (_P, _P, _U, _P, _P, _P, _P, _P),
    "clLinkProgram": (_P, _P, _U, _P, c_char_p, _U, _P, _P, _P, _P),
    "clCreateKernel": (_P, _P, c_char_p, _P),
    "clEnqueueMapBuffer": (_P, _P, _P, _U, _B, _Z, _Z, *_EVENTS, _P),
    "clGetExtensionFunctionAddressForPlatform": (_P, _P, c_char_p),
    "clBuildProgram": (c_int32, _P, _U, _P, c_char_p, _P, _P),
    "clGetKernelWorkGroupInfo": (c_int32, _P, _P, *_INFO),
    "clEnqueueUnmapMemObject": (c_int32, _P, _P, _P, *_EVENTS),
}
# Functions that aren't listed return a status and are given ctypes objects.

MEM_READ_WRITE = 1
MEM_ALLOC_HOST_PTR = 16
MAP_READ_WRITE = 3
CONTEXT_PLATFORM = 0x1084
KERNEL_WORK_GROUP_SIZE = 0x11B0
KERNEL_LOCAL_MEM_SIZE = 0x11B2
OUT_OF_HOST_MEMORY = -6


class DriverError(Exception):
    """A status from the driver. Users meet it only as a `__cause__`."""


class Functions:
    """Looks functions up as they are first used."""

    def __init__(self, platform: c_void_p | None = None) -> None:
        self._library = ctypes.CDLL(loader_library())
        self._platform = platform

    def address_of(self, name: str, argument_count: int) -> int:
        """For the player. The count serves those who put a wrapper in between."""
        if name.endswith("KHR"):
            return int(self.clGetExtensionFunctionAddressForPlatform(self._platform, name.encode()))
        return ctypes.cast(self._library[name], c_void_p).value or 0

    def __getattr__(self, name: str) -> Any:
        function = self._resolve(name)
        setattr(self, name, function)
        return function

    def _resolve(self, name: str) -> Any:
        function = self._library[name]
        if name in _PROTOTYPES:
            function.restype, *arguments = _PROTOTYPES[name]
            function.argtypes = arguments
        return function


def create(function: Any, doing: str, *arguments: object) -> c_void_p:
    """Calls a function that returns an object and takes its status last."""
    status = c_int32()
    handle = function(*arguments, ctypes.byref(status))
    check(status.value, doing)
    return c_void_p(handle)


def check(status: int, doing: str) -> None:
    if status:
        raise classify(status, doing)


def classify(status: int, doing: str) -> Error:
    """The one place where a status becomes one of our errors."""
    name = status_name(status)
    error: Error
    if status in (-4, -5, -6, -61):
        error = OutOfMemoryError(
            f"the driver ran out of memory or resources while {doing} ({name}); "
            "release buffers, or use smaller ones or smaller work-groups"
        )
    elif status in (-2, -14, -34, -36) or status <= -9999:
        # NVIDIA answers so for good once a kernel has touched memory that isn't its own.
        error = lost(status, doing)
    elif -55 <= status <= -49 or status in (-13, -63):
        error = ArgumentError(f"the driver refused the arguments or sizes while {doing} ({name})")
    else:
        error = Error(f"the OpenCL driver failed while {doing} ({name})")
    error.__cause__ = DriverError(name)
    return error


def lost(status: int, doing: str) -> DeviceLostError:
    cure = ", often because a kernel went out of bounds. Close it and open it anew"
    if doing == "opening it":
        cure = "; `aiogpu doctor` may say why"
    error = DeviceLostError(f"the device failed while {doing} ({status_name(status)}){cure}")
    error.__cause__ = DriverError(status_name(status))
    return error


def status_name(status: int) -> str:
    return "CL_" + str(import_pyopencl().status_code.to_string(status, "ERROR %d"))
