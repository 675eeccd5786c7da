"""The peers that run on CUDA, each set up once, as its best user would."""

import asyncio
import gc
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import aiogpu
from benchmarks.workloads import CUDA, REQUEST, N, check

Request = Callable[[np.ndarray], Awaitable[np.ndarray]]


class CuPy:
    def __init__(self, info: aiogpu.DeviceInfo) -> None:
        import cupy

        if cupy.cuda.runtime.getDeviceProperties(0)["name"].decode() != info.name:
            raise LookupError("it is on another device")
        self.cupy = cupy
        self.kernel = self.new_kernel("axpy")
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._x, self._y = cupy.ones(N, "f4"), cupy.zeros(N, "f4")
        self._count = 0
        self._local = threading.local()
        cupy.cuda.Device().synchronize()

    async def chain(self, count: int) -> None:
        kernel, x, y, one = self.kernel, self._x, self._y, np.float32(1)
        with self.stream:
            for _ in range(count):
                kernel((N // 64,), (64,), (x, y, one))
        self.stream.synchronize()
        self._count += count

    def verify(self) -> None:
        check(self._y.get(), self._count)

    def new_kernel(self, name: str) -> Any:
        kernel = self.cupy.RawKernel(CUDA, name)
        kernel.compile()
        return kernel

    async def request_with_new_buffers(self, host: np.ndarray) -> np.ndarray:
        """It blocks the loop, as CuPy does."""
        with self.stream:
            return self._start_request(host).get()

    def requests_with_threads(self) -> dict[str, Request]:
        """The same request, in each way that leaves the loop free."""
        lone = ThreadPoolExecutor(1)  # many threads fight for the GIL, so one may be quicker

        def on_own_stream(host: np.ndarray) -> np.ndarray:
            if not hasattr(self._local, "stream"):
                self._local.stream = self.cupy.cuda.Stream(non_blocking=True)
            with self._local.stream:
                return self._start_request(host).get()

        async def in_any_thread(host: np.ndarray) -> np.ndarray:
            return await asyncio.to_thread(on_own_stream, host)

        async def in_one_thread(host: np.ndarray) -> np.ndarray:
            return await asyncio.get_running_loop().run_in_executor(lone, on_own_stream, host)

        async def waiting_in_a_thread(host: np.ndarray) -> np.ndarray:
            cuda = self.cupy.cuda
            # Only a copy to pinned memory returns before the device has got to it.
            out = np.frombuffer(cuda.alloc_pinned_memory(host.nbytes), "f4", REQUEST)
            with self.stream:
                self._start_request(host).get(out=out, blocking=False)
                event = self.stream.record(cuda.Event(disable_timing=True))
            await asyncio.to_thread(event.synchronize)
            return out.copy()  # so that the pinned memory goes back to its pool

        return {
            "all in a thread": in_any_thread,
            "all in one thread": in_one_thread,
            "waiting in a thread": waiting_in_a_thread,
        }

    def graph(self, count: int, outputs: int) -> tuple[Any, Any]:
        """Functions that replay a graph captured from one stream, and read what it wrote."""
        ys = self.cupy.zeros((outputs, N), "f4")
        self.cupy.cuda.Device().synchronize()
        with self.stream:
            self.stream.begin_capture()
            for number in range(count):
                self.kernel((N // 64,), (64,), (self._x, ys[number % outputs], np.float32(1)))
            graph = self.stream.end_capture()

        async def replay() -> None:
            graph.launch(self.stream)
            self.stream.synchronize()

        return replay, ys.get

    def _start_request(self, host: np.ndarray) -> Any:
        x, y, one = self.cupy.asarray(host), self.cupy.zeros(REQUEST, "f4"), np.float32(1)
        for _ in range(3):
            self.kernel((REQUEST // 64,), (64,), (x, y, one))
        return y


class PyTorch:
    def __init__(self, info: aiogpu.DeviceInfo) -> None:
        import torch

        if torch.cuda.get_device_name(0) != info.name:
            raise LookupError("it is on another device")
        self.torch = torch
        self._x, self._y = torch.ones(N, device="cuda"), torch.zeros(N, device="cuda")
        self._stream, self._event = torch.cuda.current_stream(), torch.cuda.Event()
        self._count = 0
        torch.cuda.synchronize()
        gc.collect()
        gc.freeze()  # for every contender alike: a full collection would walk all of PyTorch

    async def one(self) -> None:
        self._y.add_(self._x, alpha=1.0)
        self._event.record(self._stream)
        await asyncio.to_thread(self._event.synchronize)
        self._count += 1

    def verify(self) -> None:
        check(self._y.cpu().numpy(), self._count)

    def copies(self, size: int, pinned: bool) -> "PyTorchCopies":
        if pinned:
            return PyTorchCopies(self.torch.empty(size, dtype=self.torch.uint8, pin_memory=True))
        return PyTorchCopies(self.torch.from_numpy(np.empty(size, "u1")))


class PyTorchCopies:
    """Transfers between `host` and the card. Each blocks until it has ended, and loses no time."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self.host = tensor, tensor.numpy()

    async def up(self) -> None:
        self._on_card = self._tensor.to("cuda")

    async def down(self) -> None:
        self._tensor.copy_(self._on_card)

    async def down_to_new(self) -> np.ndarray:
        return self._on_card.cpu().numpy()
