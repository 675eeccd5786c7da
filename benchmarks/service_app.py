"""The server that benchmarks.service measures: one FastAPI route, with several ways to do its work.

A request is 4 KiB in, three dependent launches, and 4 KiB out.
"""

import asyncio
import contextlib
import gc
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response

import aiogpu
from benchmarks import mixing
from benchmarks.mixing import FACTOR, LOCAL, TILE
from benchmarks.service_load import CONNECTIONS, PASSES
from benchmarks.service_process import serve_from_arguments
from benchmarks.twins import opencl_context, twin

Way = Callable[[np.ndarray, int], Awaitable[np.ndarray]]


async def aiogpu_ways(gpu: aiogpu.Device) -> dict[str, Way]:
    kernel = await mixing.build(gpu)

    spare: list[list[aiogpu.Buffer]] = []

    def mix(x: aiogpu.Buffer, y: aiogpu.Buffer, size: int, rounds: int) -> aiogpu.Buffer:
        for _ in range(PASSES):
            kernel(size, x, y, FACTOR, rounds, local=LOCAL)
            x, y = y, x
        return x

    async def like_the_peer(words: np.ndarray, rounds: int) -> np.ndarray:
        """Buffers are reused, and a request's work can't be withdrawn."""
        x, y = pair = spare.pop() if spare else [await gpu.empty(TILE, "u4") for _ in range(2)]
        await x.write(words)
        answer = await mix(x, y, TILE, rounds).read()
        spare.append(pair)
        return answer

    async def alone(words: np.ndarray, rounds: int) -> np.ndarray:
        """As the manual has it: a stream and new buffers for each request."""
        async with gpu.stream():
            x, y = await gpu.array(words), await gpu.empty(words.shape, "u4")
            return await mix(x, y, words.size, rounds).read()

    async def together(items: list[tuple[np.ndarray, int]]) -> list[np.ndarray]:
        return list(await alone(np.stack([words for words, _ in items]), items[0][1]))

    batcher = aiogpu.Batcher(together, max_size=64, key=lambda item: item[1])
    return {
        "aiogpu": like_the_peer,
        "streams": alone,
        "batcher": lambda words, rounds: batcher((words, rounds)),
    }


def pyopencl_ways(info: aiogpu.DeviceInfo) -> dict[str, Way]:
    """Queues, kernel objects and buffers are made once and reused. The quickest way is the peer."""
    cl, context = opencl_context(info)
    program = cl.Program(context, mixing.OPENCL).build()
    spare: list[tuple[Any, Any]] = []

    def new_queue() -> tuple[Any, Any]:
        kernel = cl.Kernel(program, "mix_words")
        kernel.set_scalar_arg_dtypes([None, None, np.uint32, np.uint32])
        return cl.CommandQueue(context), kernel

    def new_buffers() -> tuple[Any, Any]:
        x, y = (cl.Buffer(context, cl.mem_flags.READ_WRITE, 4 * TILE) for _ in range(2))
        return x, y

    def enqueue(own: Any, buffers: Any, words: np.ndarray, rounds: int, out: np.ndarray) -> Any:
        (queue, kernel), (x, y) = own, buffers
        upload = cl.enqueue_copy(queue, x, words, is_blocking=False)
        for _ in range(PASSES):
            kernel(queue, (TILE,), (LOCAL,), x, y, FACTOR, rounds)
            x, y = y, x
        return upload, cl.enqueue_copy(queue, out, x, is_blocking=False)

    def in_threads(count: int) -> Way:
        local, lock = threading.local(), threading.Lock()
        threads = ThreadPoolExecutor(count)

        def work(words: np.ndarray, rounds: int) -> np.ndarray:
            if not hasattr(local, "own"):
                with lock:
                    local.own = new_queue(), new_buffers()
            out = np.empty(TILE, "u4")
            events = enqueue(*local.own, words, rounds, out)
            events[-1].wait()
            return out

        # `to_thread` with a pool of a chosen size, less its copying of the context.
        return lambda *args: asyncio.get_running_loop().run_in_executor(threads, work, *args)

    shared = new_queue()

    async def waiting_in_thread(words: np.ndarray, rounds: int) -> np.ndarray:
        buffers, out = spare.pop() if spare else new_buffers(), np.empty(TILE, "u4")
        events = enqueue(shared, buffers, words, rounds, out)
        await asyncio.to_thread(events[-1].wait)
        spare.append(buffers)
        return out

    ways = {f"pyopencl-{count}-threads": in_threads(count) for count in (1, 4, 16)}
    return {**ways, "pyopencl-only-waits-in-thread": waiting_in_thread}


async def echo(words: np.ndarray, rounds: int) -> np.ndarray:
    return words


def cold_sources(backend: str) -> list[str]:
    """Kernels that no cache has seen, the driver's included."""

    def body() -> str:
        salts = (secrets.randbits(31) for _ in range(200))
        return "".join(f"v = (v ^ (v >> 7)) * {salt | 1}u + y[v & 255u];" for salt in salts)

    if backend == "opencl":
        kernel = "kernel void k{}(global uint *y) {{ uint v = y[0]; {} y[0] = v; }}\n"
        return ["".join(kernel.format(index, body()) for index in range(16))]
    if backend == "cuda":
        kernel = "__global__ void k{}(unsigned *y) {{ unsigned v = y[0]; {} y[0] = v; }}\n"
        return ["".join(kernel.format(index, body()) for index in range(16))]
    head = "#version 450\nlayout(local_size_x = 1) in; layout(binding = 0) buffer Y { uint y[]; };"
    return [f"{head} void main() {{ uint v = y[0]; {body()} y[0] = v; }}" for _ in range(16)]


def create_app(gpu: aiogpu.Device, ways: dict[str, Way]) -> FastAPI:
    app, under_way = FastAPI(openapi_url=None), 0

    @app.post("/run/{way}/{rounds}")
    async def run(request: Request) -> Response:
        nonlocal under_way
        if under_way >= CONNECTIONS:
            return Response(status_code=503, headers={"Retry-After": "1"})
        under_way += 1
        try:
            words, path = np.frombuffer(await request.body(), "u4"), request.path_params
            return Response((await ways[path["way"]](words, int(path["rounds"]))).tobytes())
        finally:
            under_way -= 1

    @app.get("/health")
    async def health() -> dict[str, Any]:
        info, queued = gpu.info, gpu.statistics().queued
        device = f"{info.backend}: {info.name}, {info.driver}"
        return {"device": device, "kind": info.kind, "ways": list(ways), "queued": queued}

    @app.post("/build")
    async def build() -> bool:
        programs = await asyncio.gather(*map(gpu.build, cold_sources(gpu.backend)))
        return any(program.cached for program in programs)

    return app


async def serve(selector: str | None, listener: socket.socket, cache: str) -> None:
    async with aiogpu.open(selector, cache_dir=cache) as gpu:
        ways = {"ceiling": echo, **await aiogpu_ways(gpu)}
        with contextlib.suppress(LookupError):
            ways |= pyopencl_ways(twin(gpu.info, await aiogpu.devices(), "opencl"))
        for way in ways.values():
            await way(np.zeros(TILE, "u4"), 1)
        config = uvicorn.Config(
            create_app(gpu, ways), log_level="warning", http="httptools", timeout_keep_alive=60
        )
        gc.freeze()  # for every way alike: a full collection would walk all that was imported
        await uvicorn.Server(config).serve([listener])


if __name__ == "__main__":
    serve_from_arguments(serve, "cache")
