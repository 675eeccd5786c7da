"""Kernels in Python against the same ones in each backend's own language, and their builds."""

import asyncio
import random
import statistics
import sys
import time
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import numpy as np

import aiogpu
from aiogpu import lang
from benchmarks.measure import Heartbeat, Row, Work, against, interleave
from benchmarks.peers import Peers
from benchmarks.workloads import N, build, check

TILE = 16
BUILDS = 50
_BYSTANDER = """
import select, time
print(flush=True)
worst, last = 0, time.perf_counter()
while not select.select([0], [], [], 0.001)[0]:
    worst, last = max(worst, time.perf_counter() - last), time.perf_counter()
print(worst)
"""


@aiogpu.kernel
def axpy(x: Any, y: Any, a: Any) -> None:
    i = lang.index()
    y[i] += a * x[i]


@aiogpu.kernel
def stencil(old: Any, new: Any, n: int) -> None:
    x, y = lang.index(2)
    sides = old[y, max(x - 1, 0)] + old[y, min(x + 1, n - 1)]
    new[y, x] = 0.2 * (old[y, x] + sides + old[max(y - 1, 0), x] + old[min(y + 1, n - 1), x])


@aiogpu.kernel
def product(a: Any, b: Any, c: Any, n: int) -> None:
    left, right = lang.shared((TILE, TILE), np.float32), lang.shared((TILE, TILE), np.float32)
    x, y = lang.index(2)
    u, v = lang.local_index(2)
    total = 0.0
    for start in range(0, n, TILE):
        left[v, u] = a[y, start + u]
        right[v, u] = b[start + v, x]
        lang.barrier()
        for k in range(TILE):
            total += left[v, k] * right[k, u]
        lang.barrier()
    c[y, x] = total


# Each kernel's buffers, its value, its local size and its body.
NATIVE = {
    "axpy": ("xs ys", "float a", (256, 1), "ys[X] += a * xs[X];"),
    "stencil": (
        "old next",
        "int n",
        (32, 8),
        """int x = X, y = Y;
        float sides = old[y * n + max(x - 1, 0)] + old[y * n + min(x + 1, n - 1)];
        next[y * n + x] = 0.2f * (old[y * n + x] + sides
            + old[max(y - 1, 0) * n + x] + old[min(y + 1, n - 1) * n + x]);""",
    ),
    "product": (
        "a b c",
        "int n",
        (TILE, TILE),
        """int x = X, y = Y, u = U, v = V;
        float total = 0.0f;
        for (int start = 0; start < n; start += 16) {
            left[v][u] = a[y * n + start + u];
            right[v][u] = b[(start + v) * n + x];
            BARRIER;
            for (int k = 0; k < 16; k++) total += left[v][k] * right[k][u];
            BARRIER;
        }
        c[y * n + x] = total;""",
    ),
}
WORDS = {
    "opencl": "get_global_id(0) get_global_id(1) get_local_id(0) get_local_id(1) "
    "barrier(CLK_LOCAL_MEM_FENCE)",
    "cuda": "blockIdx.x*blockDim.x+threadIdx.x blockIdx.y*blockDim.y+threadIdx.y threadIdx.x "
    "threadIdx.y __syncthreads()",
    "vulkan": "int(gl_GlobalInvocationID.x) int(gl_GlobalInvocationID.y) "
    "int(gl_LocalInvocationID.x) int(gl_LocalInvocationID.y) barrier()",
}


async def native(gpu: aiogpu.Device, name: str) -> aiogpu.Kernel:
    buffers, value, local, body = NATIVE[name]
    *inputs, output = buffers.split()
    tiles = "float left[16][16], right[16][16];" if name == "product" else ""
    if gpu.backend == "vulkan":
        blocks = [
            f"layout(binding = {at}) {'readonly' * (each != output)} buffer B{at} "
            f"{{ float {each}[]; }};"
            for at, each in enumerate(buffers.split())
        ]
        source = f"""#version 450
            layout(local_size_x = {local[0]}, local_size_y = {local[1]}) in;
            {" ".join(blocks)} layout(push_constant) uniform P {{ {value}; }};
            {tiles and f"shared {tiles}"} void main() {{ {body} }}"""
    else:
        is_cuda = gpu.backend == "cuda"
        head, space, shared = (
            ("__global__", "", "__shared__") if is_cuda else ("kernel", "global", "local")
        )
        taken = "".join(f"{space} const float *{each}, " for each in inputs)
        source = f"""{head} void run({taken}{space} float *{output}, {value}) {{
            {tiles and f"{shared} {tiles}"} {body} }}"""
    defines = dict(zip(("X", "Y", "U", "V", "BARRIER"), WORDS[gpu.backend].split(), strict=True))
    (kernel,) = (await gpu.build(source, defines=defines)).kernels.values()
    return kernel


def repeated(count: int, launch: Callable[[], aiogpu.Task]) -> Work:
    async def work() -> None:
        for _ in range(count):
            task = launch()
        await task

    return work


async def python_kernels(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    yield await launch_cost(gpu)
    generator, is_small = np.random.default_rng(0), gpu.info.kind == "cpu"
    for ours, side in ((axpy, 8192), (stencil, 8192), (product, 4096)):
        side //= 16 if is_small else 1
        buffers, _, local, _ = NATIVE[ours.name]
        shape, value = ((side * side,), 0.5) if ours is axpy else ((side, side), side)
        inputs = [await gpu.array(generator.random(shape, "f4")) for _ in buffers.split()[1:]]
        outs = [await gpu.zeros(shape, "f4") for _ in range(2)]
        count, given = (2 if ours is product else 20), local[: len(shape)]
        contenders = {
            name: repeated(
                count,
                lambda k=kernel, o=out: k(shape, *inputs, o, value, local=given),  # noqa: B023
            )
            for name, kernel, out in zip(
                ("ours", "native"), (ours, await native(gpu, ours.name)), outs, strict=True
            )
        }
        seconds = await interleave(7, **contenders)
        np.testing.assert_allclose(await outs[0][:64].read(), await outs[1][:64].read(), rtol=1e-4)
        work = f"{ours.name} in Python, {side}²"
        for row in against(gpu.backend, work, "µs", seconds, 1e6 / count, {"native": 1.05}):
            yield row


async def launch_cost(gpu: aiogpu.Device) -> Row:
    """The time in the calls, which never wait."""
    x, y = await gpu.array(np.ones(N, "f4")), await gpu.zeros(N, "f4")
    await axpy.build(x, y, 1.0)
    samples: dict[Any, list[float]] = {axpy: [], await build(gpu, "axpy"): []}
    for _ in range(40):
        for kernel, times in samples.items():
            start = time.perf_counter()
            for _ in range(1000):
                task = kernel(N, x, y, 1.0)
            times.append((time.perf_counter() - start) * 1e3)
            await task
    check(await y.read(), 80_000)
    ours, theirs = map(statistics.median, samples.values())
    return Row(
        gpu.backend, "the loop's CPU in a Python kernel's launch", ours, "µs", "native", theirs, 1.3
    )


def fresh_kernel(offset: int) -> Any:
    @aiogpu.kernel
    def window(x: Any, out: Any) -> None:
        i, total = lang.index(), 0.0
        for k in range(i - 2, i + 3):
            total += x[k % x.size]
        out[i] = total + offset

    return window


@asynccontextmanager
async def bystander() -> AsyncIterator[list[float]]:
    """Gives the worst gap of a heartbeat in an idle process, which is the machine's own share."""
    worst = list[float]()
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", _BYSTANDER, stdin=PIPE, stdout=PIPE
    )
    assert process.stdout is not None
    await process.stdout.readline()
    try:
        yield worst
    finally:
        worst.append(float((await process.communicate(b"\n"))[0]))


async def jit_stalls(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    """One is launched in each turn of the loop, and no cache has seen them."""
    x, served, waits = await gpu.array(np.ones(N, "f4")), await gpu.zeros(N, "f4"), []
    await axpy(N, x, served, 0.0)
    offsets = random.sample(range(1 << 23), BUILDS)
    kernels, outs = map(fresh_kernel, offsets), [await gpu.empty(N, "f4") for _ in offsets]
    pairs = list(zip(kernels, outs, strict=True))

    async def serve() -> None:
        while True:
            start = time.perf_counter()
            await axpy(N, x, served, 1.0)
            waits.append(time.perf_counter() - start)
            await asyncio.sleep(0.001)

    serving = asyncio.create_task(serve())
    async with bystander() as beside, Heartbeat() as heartbeat:
        start, tasks, calls = time.perf_counter(), [], 0.0
        for kernel, out in pairs:
            before = time.perf_counter()
            tasks.append(kernel(N, x.readonly(), out))
            calls += time.perf_counter() - before
            await asyncio.sleep(0)
        for task in tasks:
            await task
        seconds = time.perf_counter() - start
    serving.cancel()
    for offset, out in zip(offsets, outs, strict=True):
        check(await out.read(), offset + 5)
    during = f"while {BUILDS} Python kernels build"
    yield Row(gpu.backend, f"worst stall {during}", heartbeat.worst * 1e3, "ms", at_most=5)
    yield Row(gpu.backend, "the same in an idle process beside it", beside[0] * 1e3, "ms")
    yield Row(gpu.backend, f"requests served {during}", len(waits) / seconds, "a second")
    yield Row(gpu.backend, f"slowest request {during}", max(waits) * 1e3, "ms")
    yield Row(gpu.backend, "the call that starts such a build", calls / BUILDS * 1e6, "µs")
    yield Row(gpu.backend, f"building those {BUILDS}", seconds, "s")
