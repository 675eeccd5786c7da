"""Launches, copies and fills, each ready to be enqueued with few calls.

`enqueue` takes the queue, the command's data, and where to put its event (or None).
"""

import struct
from collections.abc import Sequence
from ctypes import c_size_t, c_void_p
from typing import Any

from aiogpu._backends.opencl.api import classify
from aiogpu._backends.opencl.context import Context
from aiogpu._backends.opencl.kernels import NULL, Kernel
from aiogpu._backends.seam import Grid, Region
from aiogpu._errors import ArgumentError, DeviceLostError, Error

_SIZES = struct.Struct("3N")  # ctypes passes bytes quicker than it does an array
_SEED_BYTES = 4096


class Launch:
    __slots__ = ("_arguments", "_context", "_regions", "dimensions", "items", "kernel", "local")

    def __init__(self, context: Context, kernel: Kernel, grid: Grid, regions: Sequence[Any]):
        self._context = context
        self.kernel = kernel
        self._regions = regions
        self._arguments: list[Any] | None = None
        self.dimensions = grid.dimensions
        self.items = _SIZES.pack(*grid.items)
        self.local = _SIZES.pack(*grid.local) if grid.local else None

    def arguments(self) -> list[Any]:
        if self._arguments is None:
            argument = self._context.argument
            self._arguments = [
                r if type(r) is int else NULL if r is None else argument(r) for r in self._regions
            ]
        return self._arguments

    def enqueue(self, queue: c_void_p, data: bytes, event: Any) -> None:
        kernel = self.kernel
        if kernel.arguments is not self._arguments:
            kernel.set_arguments(self.arguments())
        if kernel.data != data:
            kernel.set_data(data)
        status = self._context.quick.clEnqueueNDRangeKernel(
            queue, kernel.handle, self.dimensions, None, self.items, self.local, 0, None, event
        )
        if status:
            raise self.refusal(classify(status, kernel.doing))

    def refusal(self, error: Error) -> Error:
        """Some drivers take a `constant` buffer over their limit; others only give a status."""
        signature, limit = self.kernel.signature, self._context.max_constant_size
        pointers = (parameter for parameter in signature.parameters if parameter.kind != "value")
        sizes = {
            parameter.name: region.size
            for parameter, region in zip(pointers, self._regions, strict=True)
            if parameter.constant and region is not None
        }
        if sum(sizes.values()) <= limit or isinstance(error, DeviceLostError):
            return error
        refusal = ArgumentError(
            f"{signature.name}: the driver refused {sum(sizes.values()):,} bytes of `constant` "
            f"memory in {', '.join(map(repr, sizes))}, over this device's max_uniform_size of "
            f"{limit:,}; declare it `global const`, or pass a slice"
        )
        refusal.__cause__ = error.__cause__
        return refusal


class Transfer:
    """A copy or a fill that is a single call."""

    __slots__ = ("_context", "arguments", "function")

    def __init__(self, context: Context, function: str, *arguments: Any) -> None:
        self._context = context
        self.function = function
        self.arguments = arguments

    def enqueue(self, queue: c_void_p, data: bytes, event: Any) -> None:
        function = getattr(self._context.quick, self.function)
        status = function(queue, *self.arguments, 0, None, event)
        if status:
            raise classify(status, "copying or filling a buffer")


class Stage:
    __slots__ = ("_address", "_arguments", "_context", "_down")

    def __init__(self, context: Context, region: Region, address: int, down: bool) -> None:
        self._context = context
        self._arguments = _device_side(region)
        self._address = address
        self._down = down

    def enqueue(self, queue: c_void_p, offset: int, event: Any) -> None:
        cl = self._context.quick
        function = cl.clEnqueueReadBuffer if self._down else cl.clEnqueueWriteBuffer
        status = function(queue, *self._arguments, c_void_p(self._address + offset), 0, None, event)
        if status:
            raise classify(status, "copying a buffer")


class Series:
    """Steps, each with its data, to be enqueued in turn."""

    __slots__ = ("steps",)

    def __init__(self, steps: list[tuple[Any, bytes]]) -> None:
        self.steps = steps

    def enqueue(self, queue: c_void_p, data: bytes, event: Any, first: Any = None) -> None:
        """With more than one step, the first gets the event `first`, for timing."""
        for step, own in self.steps[:-1]:
            step.enqueue(queue, own, first)
            first = None
        step, own = self.steps[-1]
        step.enqueue(queue, own, event)


def copy(context: Context, source: Region, target: Region) -> Transfer:
    # Host memory is always page-locked: given any other, a "non-blocking" copy blocks.
    if source.allocation.address:
        host, device, function = source, target, "clEnqueueWriteBuffer"
    elif target.allocation.address:
        host, device, function = target, source, "clEnqueueReadBuffer"
    else:
        buffers = (source.allocation.handle, target.allocation.handle)
        where = (source.offset, target.offset, source.size)
        return Transfer(context, "clEnqueueCopyBuffer", *buffers, *where)
    address = c_void_p(host.allocation.address + host.offset)
    return Transfer(context, function, *_device_side(device), address)


def _device_side(region: Region) -> tuple[Any, ...]:
    """The arguments of a read or write that doesn't block, up to the host's address."""
    return region.allocation.handle, 0, c_size_t(region.offset), c_size_t(region.size)


def fill(context: Context, target: Region, pattern: bytes) -> list[Transfer]:
    """OpenCL fills with an aligned pattern of 2**n bytes. Any other is laid once and doubled."""
    allocation, start, length = target.allocation, target.offset, len(pattern)
    if context.quirks.fills_fail:
        # The step keeps the seed alive for as long as the driver may read it.
        seed = (pattern * max(_SEED_BYTES // length, 1))[: target.size]
        where = _device_side(Region(allocation, start, len(seed)))
        write = Transfer(context, "clEnqueueWriteBuffer", *where, seed)
        return [write, *_double(context, target, len(seed))]

    def fill_with(piece: bytes, offset: int, size: int) -> Transfer:
        return Transfer(
            context, "clEnqueueFillBuffer", allocation.handle, piece, len(piece), offset, size
        )

    if context.max_pattern % length == 0 and start % length == 0:
        if length < 4 and start % 4 == 0 and target.size % 4 == 0:
            pattern *= 4 // length  # CPU drivers store one pattern at a time
        return [fill_with(pattern, start, target.size)]
    steps, done = [], 0
    while done < length:
        size = context.max_pattern
        while (start + done) % size or done + size > length:
            size //= 2
        steps.append(fill_with(pattern[done : done + size], start + done, size))
        done += size
    return steps + _double(context, target, done)


def _double(context: Context, target: Region, done: int) -> list[Transfer]:
    """Copies that repeat the first `done` bytes through the rest."""
    allocation, start, steps = target.allocation, target.offset, []
    while done < target.size:
        size = min(done, target.size - done)
        steps.append(
            copy(context, Region(allocation, start, size), Region(allocation, start + done, size))
        )
        done += size
    return steps
