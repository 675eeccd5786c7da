"""CuPy's arrays, on a stream of ours."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from aiogpu._core import View
from aiogpu._interop import tensors
from aiogpu._interop.library import check_aligned, loaded
from aiogpu._interop.on_stream import StreamSession
from aiogpu._interop.regions import Found, Regions
from aiogpu._interop.streams import LEGACY, Streams


class OnCupy:
    name = "cupy"
    at_once = 1 << 30

    def __init__(self, regions: Regions) -> None:
        self.regions = regions
        self.streams = Streams(regions.engine)
        self.wrappers: dict[int, Any] = {}  # of our streams

    def check(self, view: View) -> None:
        check_aligned(view)

    def prepare(self) -> Callable[[list[View], int, list[Any]], "_Session"]:
        cupy = loaded("cupy")
        return partial(_Session, self, cupy and cupy.cuda.get_current_stream(self.streams.device))

    def find(self, array: Any) -> tuple[Found, Callable[[], None]] | None:
        """If it is one of CuPy's: where it lies, and a wait for the work on it."""
        cupy = loaded("cupy")
        if cupy is None or not isinstance(array, cupy.ndarray):
            return None
        tensors.check_device(self.regions.engine, (tensors.CUDA, array.data.device_id))
        stream = cupy.cuda.get_current_stream(self.streams.device)
        # The object is kept, since CuPy destroys a stream with it.
        return _found(array), lambda: self.streams.wait_for(stream.ptr)


class _Session(StreamSession):
    def __init__(
        self, library: OnCupy, caller: Any, views: list[View], priority: int, loans: list[Any]
    ) -> None:
        import cupy

        handle = LEGACY if caller is None else caller.ptr
        super().__init__(library.regions, library.streams, "cupy", priority, handle, loans)
        self._cupy: Any = cupy
        self._wrappers = library.wrappers

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        cuda = self._cupy.cuda
        cuda.runtime.setDevice(self.device)
        if self.stream not in self._wrappers:
            if hasattr(cuda.Stream, "from_external"):  # which replaces the other in CuPy 14
                self._wrappers[self.stream] = cuda.Stream.from_external(_Stream(self.stream))
            else:
                self._wrappers[self.stream] = cuda.ExternalStream(self.stream, self.device)
        with self._wrappers[self.stream]:
            yield

    def lend(self, view: View) -> Any:
        cupy, (loan, address) = self._cupy, self.expose(view)
        memory = cupy.cuda.UnownedMemory(address, view._end - view._start, loan, self.device)
        return cupy.ndarray(view._shape, view._dtype, cupy.cuda.MemoryPointer(memory, 0))

    def take(self, value: Any) -> Any:
        if not isinstance(value, self._cupy.ndarray) or value.data.device_id != self.device:
            return value
        return self.buffer_on(_found(value if value.flags.c_contiguous else value.copy("C")))


class _Stream:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


def _found(array: Any) -> Found:
    tensors.check_contiguous(array.shape, array.strides, array.itemsize)
    memory = array.data.mem
    return tensors.found_at(
        array.data.ptr, array.shape, array.dtype, array.data, (memory.ptr, memory.size)
    )
