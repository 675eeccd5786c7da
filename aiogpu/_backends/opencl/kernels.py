"""Loads program binaries and their kernels."""

import ctypes
from ctypes import byref, c_size_t
from importlib import resources
from typing import Any

from aiogpu._backends.artifacts import Part
from aiogpu._backends.opencl import api, player
from aiogpu._backends.opencl.api import check, create
from aiogpu._backends.opencl.context import Context, Owned
from aiogpu._backends.seam import value_places
from aiogpu._core import Code
from aiogpu._languages.signature import Signature


class Kernel:
    def __init__(self, context: Context, program: Owned, signature: Signature) -> None:
        self.signature = signature
        self.program = program
        self._context = context
        name = signature.name.encode()
        cl = context.api
        self.handle = create(cl.clCreateKernel, "loading a kernel", program.handle, name)
        self._owned = context.own(cl.clReleaseKernel, self.handle)
        self.max_local_items = self._query(api.KERNEL_WORK_GROUP_SIZE, c_size_t())
        self.local_memory = self._query(api.KERNEL_LOCAL_MEM_SIZE, ctypes.c_uint64())
        if not signature.parameters:
            # It may have been given one that nobody sees. If not, this fails and does nothing.
            cl.clSetKernelArg(self.handle, 0, c_size_t(4), bytes(4))
        places = value_places(signature, tight=True)[0]
        self.code: Code | None = None
        if not signature.unsupported:
            parameters = [places.get(index) for index in range(len(signature.parameters))]
            self.code = player.OpenCLCode(
                self.handle.value or 0, program.handle.value or 0, name, parameters
            )

    def _query(self, what: int, out: Any) -> int:
        context = self._context
        status = context.api.clGetKernelWorkGroupInfo(
            self.handle, context.device, what, ctypes.sizeof(out), byref(out), None
        )
        check(status, "loading a kernel")
        return int(out.value)


def load(context: Context, part: Part) -> dict[str, Kernel]:
    cl, doing = context.api, "loading a program"
    device = byref(context.device)
    size, binary = c_size_t(len(part.binary)), ctypes.c_char_p(part.binary)
    handle = create(
        cl.clCreateProgramWithBinary,
        doing,
        context.handle,
        1,
        device,
        byref(size),
        byref(binary),
        None,
    )
    program = context.own(cl.clReleaseProgram, handle)
    check(cl.clBuildProgram(handle, 1, device, part.options.encode(), None, None), doing)
    return {signature.name: Kernel(context, program, signature) for signature in part.signatures}


def load_gather(context: Context) -> int:
    """It stays until the context closes. Being ours, it needs no worker to compile it."""
    cl, doing = context.api, "loading a program"
    text = ctypes.c_char_p(resources.files(__package__).joinpath("gather.cl").read_bytes())
    program = create(cl.clCreateProgramWithSource, doing, context.handle, 1, byref(text), None)
    context.objects.add(cl.clReleaseProgram, program)
    check(cl.clBuildProgram(program, 1, byref(context.device), b"", None, None), doing)
    kernel = create(cl.clCreateKernel, doing, program, b"gather")
    context.objects.add(cl.clReleaseKernel, kernel)
    return kernel.value or 0
