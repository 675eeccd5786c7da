"""The other ways to drive the same device, each set up once, as its best user would."""

import asyncio
import importlib
import sys
import threading
import time
from functools import cached_property
from typing import Any

import numpy as np

import aiogpu
from benchmarks.cuda_peers import CuPy, PyTorch
from benchmarks.twins import opencl_context, twin
from benchmarks.workloads import OPENCL, REQUEST, WGSL, N, Spinner, check


class PyOpenCL:
    def __init__(self, info: aiogpu.DeviceInfo) -> None:
        cl, self.context = opencl_context(info)
        self.cl = cl
        self.queue = cl.CommandQueue(self.context)
        self._program = cl.Program(self.context, OPENCL).build()
        self.kernel = self.new_kernel("axpy")
        self._x, self._y = self.buffer(np.ones(N, "f4")), self.buffer(np.zeros(N, "f4"))
        self._bound = self.new_kernel("axpy")
        self._bound.set_args(self._x, self._y, 1.0)
        self._count = 0
        self._local = threading.local()
        tools = importlib.import_module("pyopencl.tools")
        self.pool = tools.MemoryPool(tools.ImmediateAllocator(self.queue))

    def buffer(self, host: np.ndarray) -> Any:
        flags = self.cl.mem_flags
        return self.cl.Buffer(self.context, flags.READ_WRITE | flags.COPY_HOST_PTR, hostbuf=host)

    def pinned(self, size: int) -> np.ndarray:
        cl = self.cl
        buffer = cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, size)
        flags = cl.map_flags.READ | cl.map_flags.WRITE
        return cl.enqueue_map_buffer(self.queue, buffer, flags, 0, size, "u1")[0]

    async def chain(self, count: int) -> None:
        kernel, queue, x, y = self.kernel, self.queue, self._x, self._y
        for _ in range(count):
            kernel(queue, (N,), None, x, y, 1.0)
        queue.finish()
        self._count += count

    async def chain_with_arguments_set_once(self, count: int) -> None:
        enqueue, queue, kernel = self.cl.enqueue_nd_range_kernel, self.queue, self._bound
        for _ in range(count):
            enqueue(queue, kernel, (N,), None)
        queue.finish()
        self._count += count

    async def one(self) -> None:
        event = self.kernel(self.queue, (N,), None, self._x, self._y, 1.0)
        await asyncio.to_thread(event.wait)
        self._count += 1

    def verify(self) -> None:
        y = np.empty(N, "f4")
        self.cl.enqueue_copy(self.queue, y, self._y)
        check(y, self._count)

    def client(self, whole_request_in_thread: bool) -> Any:
        x, y = self.buffer(np.zeros(REQUEST, "f4")), self.buffer(np.zeros(REQUEST, "f4"))
        copy = self.cl.enqueue_copy

        def enqueue(queue: Any, kernel: Any, host: np.ndarray, out: np.ndarray) -> list[Any]:
            upload = copy(queue, x, host, is_blocking=False)
            for _ in range(3):
                kernel(queue, (REQUEST,), None, x, y, 1.0)
            return [upload, copy(queue, out, y, is_blocking=False)]

        def in_thread(host: np.ndarray, out: np.ndarray) -> None:
            if not hasattr(self._local, "own"):
                self._local.own = (self.cl.CommandQueue(self.context), self.new_kernel("axpy"))
            enqueue(*self._local.own, host, out)[-1].wait()

        async def request(host: np.ndarray) -> np.ndarray:
            out = np.empty(REQUEST, "f4")
            if whole_request_in_thread:
                await asyncio.to_thread(in_thread, host, out)
            else:
                events = enqueue(self.queue, self.kernel, host, out)
                await asyncio.to_thread(events[-1].wait)
            return out

        return request

    async def request_with_new_buffers(self, host: np.ndarray) -> np.ndarray:
        cl, queue, out = self.cl, self.queue, np.empty(REQUEST, "f4")
        x, y = self.pool(host.nbytes), self.pool(host.nbytes)
        upload = cl.enqueue_copy(queue, x, host, is_blocking=False)
        cl.enqueue_fill_buffer(queue, y, np.float32(0), 0, host.nbytes)
        for _ in range(3):
            self.kernel(queue, (REQUEST,), None, x, y, 1.0)
        await asyncio.to_thread(cl.enqueue_copy(queue, out, y, is_blocking=False).wait)
        del upload  # sooner, this would have waited for the device
        return out

    def new_kernel(self, name: str) -> Any:
        kernel = self.cl.Kernel(self._program, name)
        types = [None, np.uint32, np.uint32] if name == "spin" else [None, None, np.float32]
        kernel.set_scalar_arg_dtypes(types)
        return kernel


class PyOpenCLSpinners:
    """Kernels of one work-group that take a chosen time, each with its own queue and buffer."""

    def __init__(self, peer: PyOpenCL, count: int, seconds: float) -> None:
        self._cl, self._kernel = peer.cl, peer.new_kernel("spin")
        self._queues = [peer.cl.CommandQueue(peer.context) for _ in range(count)]
        self._buffers = [peer.buffer(np.zeros(64, "u4")) for _ in range(count)]
        self._totals, self._rounds = [0] * count, 1000
        for _ in range(12):
            start = time.perf_counter()
            self.start(1)
            self._queues[0].finish()
            factor = seconds / (time.perf_counter() - start)
            if 0.9 < factor < 1.05:
                break
            self._rounds = min(max(round(self._rounds * min(factor, 50)), 1000), 2**32 - 1)

    def start(self, count: int) -> None:
        for index, queue in enumerate(self._queues[:count]):
            self._kernel(queue, (64,), (64,), self._buffers[index], Spinner.FACTOR, self._rounds)
            self._totals[index] += self._rounds
            queue.flush()

    async def run(self, count: int) -> None:
        self.start(count)
        for queue in self._queues[:count]:
            queue.finish()

    def verify(self) -> None:
        out = np.empty(64, "u4")
        for queue, buffer, total in zip(self._queues, self._buffers, self._totals, strict=True):
            self._cl.enqueue_copy(queue, out, buffer)
            check(out, Spinner.expected(total))


class Wgpu:
    def __init__(self, info: aiogpu.DeviceInfo) -> None:
        import wgpu

        adapter = next(
            adapter
            for adapter in wgpu.gpu.enumerate_adapters_sync()
            if adapter.info["backend_type"] == "Vulkan" and adapter.info["device"] == info.name
        )
        self._device = device = adapter.request_device_sync()
        module = device.create_shader_module(code=WGSL)
        self._pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
        self._x, self._y, self._group = self._arguments(N)
        device.queue.write_buffer(self._x, 0, np.ones(N, "f4"))
        self._count = 0

    async def chain(self, count: int, rebind: bool = False) -> None:
        encoder = self._encode(self._group, N, count, rebind)
        self._device.queue.submit([encoder.finish()])
        await self._device.queue.on_submitted_work_done_async()
        self._count += count

    def verify(self) -> None:
        check(np.frombuffer(self._device.queue.read_buffer(self._y), "f4"), self._count)

    def client(self) -> Any:
        device, size = self._device, 4 * REQUEST
        x, y, group = self._arguments(REQUEST)
        readback = device.create_buffer(size=size, usage="MAP_READ|COPY_DST")

        async def request(host: np.ndarray) -> np.ndarray:
            device.queue.write_buffer(x, 0, host)
            encoder = self._encode(group, REQUEST, 3, False)
            encoder.copy_buffer_to_buffer(y, 0, readback, 0, size)
            device.queue.submit([encoder.finish()])
            await readback.map_async("READ_NOSYNC")
            out = np.frombuffer(readback.read_mapped(), "f4")
            readback.unmap()
            return out

        return request

    def _arguments(self, size: int) -> tuple[Any, Any, Any]:
        usage = "STORAGE|COPY_DST|COPY_SRC"
        x, y = (self._device.create_buffer(size=4 * size, usage=usage) for _ in range(2))
        entries = [{"binding": i, "resource": {"buffer": b}} for i, b in enumerate((x, y))]
        layout = self._pipeline.get_bind_group_layout(0)
        return x, y, self._device.create_bind_group(layout=layout, entries=entries)

    def _encode(self, group: Any, size: int, count: int, rebind: bool) -> Any:
        encoder = self._device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for index in range(count):
            if rebind or not index:
                compute.set_pipeline(self._pipeline)
                compute.set_bind_group(0, group)
            compute.dispatch_workgroups(size // 64)
        compute.end()
        return encoder


class Peers:
    """Those that are installed and can use the device, each made when first asked for, or None.

    Beside CUDA they are CuPy and PyTorch, which share its context. Elsewhere PyTorch is left out.
    """

    def __init__(self, info: aiogpu.DeviceInfo, devices: list[aiogpu.DeviceInfo]) -> None:
        self._info, self._devices = info, devices

    @cached_property
    def pyopencl(self) -> PyOpenCL | None:
        return None if self._info.backend == "cuda" else self._attempt(PyOpenCL, "opencl")

    @cached_property
    def wgpu(self) -> Wgpu | None:
        return self._attempt(Wgpu, "vulkan")

    @cached_property
    def cupy(self) -> CuPy | None:
        return self._attempt(CuPy, self._info.backend)

    @cached_property
    def torch(self) -> PyTorch | None:
        return self._attempt(PyTorch, "cuda") if self._info.backend == "cuda" else None

    def _attempt(self, kind: Any, backend: str) -> Any:
        try:
            return kind(twin(self._info, self._devices, backend))
        except Exception as error:  # each library has errors of its own
            print(f"{kind.__name__} is left out: {error!r}", file=sys.stderr)
            return None
