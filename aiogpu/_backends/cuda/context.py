"""A card's primary context, and our memory in it."""

import contextlib
from collections.abc import Callable
from typing import Any

from aiogpu._backends.cuda import api
from aiogpu._backends.cuda.api import Functions, checked
from aiogpu._backends.cuda.devices import attribute
from aiogpu._backends.seam import Garbage
from aiogpu._core import Allocation
from aiogpu._errors import UnsupportedError

STREAM_NON_BLOCKING = 1


class Context:
    def __init__(self, index: int) -> None:
        if not attribute(index, "MEMORY_POOLS_SUPPORTED"):
            raise UnsupportedError(
                'this card\'s CUDA has no stream-ordered allocation; use aiogpu.open("opencl")'
            )
        self.index = index
        self.api = cu = Functions()
        self.garbage = Garbage()
        self.modules: dict[object, Any] = {}  # that are loaded
        self._undo: list[Callable[[], object]] = []
        doing, types = "opening it", api.bindings()
        self._relaxed = types.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self.handle = checked(cu.cuDevicePrimaryCtxRetain(index), doing)
        self._undo.append(lambda: cu.cuDevicePrimaryCtxRelease(index))
        try:
            self.enter(doing)
            self.priorities: tuple[int, int] = checked(cu.cuCtxGetStreamPriorityRange(), doing)
            # It has no other work, so allocating and freeing on it never wait for a kernel.
            stream = checked(cu.cuStreamCreateWithPriority(STREAM_NON_BLOCKING, 0), doing)
            self._undo.append(lambda: cu.cuStreamDestroy(stream))
            # A pool of our own: another library may have told the default one to keep its memory.
            properties = types.CUmemPoolProps()
            properties.allocType = types.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            properties.location.type = types.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            properties.location.id = index
            pool = checked(cu.cuMemPoolCreate(properties), doing)
            self._undo.append(lambda: cu.cuMemPoolDestroy(pool))
        except BaseException:
            self.close()
            raise
        self._stream, self._pool = stream, pool

    def enter(self, doing: str) -> None:
        """Makes it this thread's. In the usual mode, our calls would spoil another's capture."""
        checked(self.api.cuCtxSetCurrent(self.handle), doing)
        checked(self.api.cuThreadExchangeStreamCaptureMode(self._relaxed), doing)

    def enter_to_free(self) -> None:
        """Freeing goes on whatever the driver answers."""
        self.api.cuCtxSetCurrent(self.handle)
        self.api.cuThreadExchangeStreamCaptureMode(self._relaxed)

    def allocate(self, size: int, host: bool) -> "Memory":
        doing, cu = f"allocating {size:,} bytes", self.api
        self.enter(doing)
        if host:
            address = int(checked(cu.cuMemHostAlloc(size, 0), doing))
            return Memory(size, address, address)
        pointer = checked(cu.cuMemAllocFromPoolAsync(size, self._pool, self._stream), doing)
        with contextlib.ExitStack() as undo:
            undo.callback(cu.cuMemFreeAsync, pointer, self._stream)
            checked(cu.cuStreamSynchronize(self._stream), doing)  # now any stream may use it
            undo.pop_all()
        return Memory(size, int(pointer), 0)

    def free(self, memory: "Memory") -> None:
        self.enter_to_free()
        if memory.address:
            self.api.cuMemFreeHost(memory.address)
        else:
            self.api.cuMemFreeAsync(memory.pointer, self._stream)
            self.api.cuStreamSynchronize(self._stream)  # at which the pool gives it back

    def unload(self, key: object) -> None:
        if (module := self.modules.pop(key, None)) is not None:
            self.enter_to_free()
            self.api.cuModuleUnload(module)

    def close(self) -> None:
        self.enter_to_free()
        for key in list(self.modules):
            self.unload(key)
        while self._undo:
            self._undo.pop()()


class Memory(Allocation):
    def __init__(self, size: int, pointer: int, address: int = 0) -> None:
        super().__init__(size, pointer, address, pointer)
        self.pointer = pointer
