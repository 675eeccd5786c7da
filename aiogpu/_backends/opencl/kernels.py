"""Loads program binaries, and keeps track of the arguments that each kernel has now."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_size_t
from types import SimpleNamespace
from typing import Any

from aiogpu._backends.artifacts import Part
from aiogpu._backends.opencl import api
from aiogpu._backends.opencl.api import check, classify, create
from aiogpu._backends.opencl.context import Context, Owned
from aiogpu._languages.signature import Signature

_POINTER_SIZE = c_size_t(ctypes.sizeof(ctypes.c_void_p))
NULL = SimpleNamespace(reference=None)  # as an argument, for a pointer that is never used


class Kernel:
    def __init__(self, context: Context, program: Owned, signature: Signature) -> None:
        self.signature = signature
        self.program = program
        self.doing = f"launching {signature.name}"
        self._context = context
        name = signature.name.encode()
        cl = context.blocking
        self.handle = create(cl.clCreateKernel, "loading a kernel", program.handle, name)
        self._owned = context.own(cl.clReleaseKernel, self.handle)
        self.max_local_items = self._query(api.KERNEL_WORK_GROUP_SIZE, c_size_t())
        self.local_memory = self._query(api.KERNEL_LOCAL_MEM_SIZE, ctypes.c_uint64())
        if not signature.parameters:
            # It may have been given one that nobody sees. If not, this fails and does nothing.
            cl.clSetKernelArg(self.handle, 0, c_size_t(4), bytes(4))
        self._pointers: list[int] = []
        self._values: list[tuple[int, int, int, c_size_t]] = []
        start = 0
        for index, parameter in enumerate(signature.parameters):
            if parameter.kind == "value":
                size = parameter.type.size
                self._values.append((index, start, start + size, c_size_t(size)))
                start += size
            else:
                self._pointers.append(index)
        # What the driver holds now. Memory objects compare by identity, as handles get reused.
        self.arguments: Sequence[Any] = [None] * len(self._pointers)
        self.data = b""

    def twin(self) -> "Kernel":
        """The same kernel, with arguments of its own."""
        return Kernel(self._context, self.program, self.signature)

    def set_arguments(self, arguments: Sequence[Any]) -> None:
        before, self.arguments = self.arguments, [None] * len(arguments)
        set_argument = self._context.quick.clSetKernelArg
        for index, new, old in zip(self._pointers, arguments, before, strict=True):
            if new is old:
                continue
            if type(new) is int:
                status = set_argument(self.handle, index, c_size_t(new), None)
            else:
                status = set_argument(self.handle, index, _POINTER_SIZE, new.reference)
            if status:
                raise classify(status, self.doing)
        self.arguments = arguments

    def set_data(self, data: bytes) -> None:
        before, self.data = self.data, b""
        set_argument = self._context.quick.clSetKernelArg
        for index, start, end, size in self._values:
            value = data[start:end]
            if value != before[start:end]:
                status = set_argument(self.handle, index, size, value)
                if status:
                    raise classify(status, self.doing)
        self.data = data

    def _query(self, what: int, out: Any) -> int:
        context = self._context
        status = context.blocking.clGetKernelWorkGroupInfo(
            self.handle, context.device, what, ctypes.sizeof(out), byref(out), None
        )
        check(status, "loading a kernel")
        return int(out.value)


def load(context: Context, part: Part) -> dict[str, Kernel]:
    cl, doing = context.blocking, "loading a program"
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
