"""Build times for 32 kernels that no cache has seen, against pyopencl on the same card.

    python -m benchmarks.builds [--device SELECTOR] [--json PATH]

Every case gets new source. The drivers' own caches stay on. The peer runs in a process of its
own, so that it neither stalls the measured loop nor warms anything for us.

On OpenCL it also times the first result from the last kernel of 150, from the call that builds
them, with empty caches and no worker started.
"""

import argparse
import asyncio
import contextlib
import gc
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest.mock import patch

import numpy as np

import aiogpu
from aiogpu._backends.discovery import select
from aiogpu._testing import build_workers
from benchmarks.twins import all_devices, opencl_context, twin

ITEMS = 64
STEPS = 20
MANY_STEPS = 3  # the kernels of a large source are short
SECONDS_PER_KERNEL = 0.25  # on a GPU, kernels are sized to cost its compiler what real ones do
Steps = list[tuple[int, int, int]]
Peer = Callable[[list[Steps]], dict[str, float]]


def fresh_kernels(count: int, steps: int) -> list[Steps]:
    """The constants of long hash chains. They are in the code, so no cache can know it."""
    draw = random.SystemRandom()
    return [
        [
            (draw.getrandbits(32) | 1, draw.getrandbits(32), draw.randrange(1, 31))
            for _ in range(steps)
        ]
        for _ in range(count)
    ]


def body(steps: Steps) -> str:
    """Loads, branches and arithmetic that a compiler can't fold. It suits every language."""
    lines = ["uint a = x[i], b = i;"]
    for factor, term, shift in steps:
        lines.append(f"a = (a ^ (b >> {shift})) * {factor}u + x[(a + {term}u) % {ITEMS}u];")
        lines.append(f"if ((a & 4u) == 0u) b += a / (b | {term | 1}u); else b ^= x[b % {ITEMS}u];")
    return "\n    ".join([*lines, "y[i] = a ^ b;"])


def inputs() -> np.ndarray:
    return np.random.default_rng(0).integers(0, 2**32, ITEMS, dtype="u4")


def expected(steps: Steps, x: np.ndarray) -> np.ndarray:
    a, b = x.copy(), np.arange(ITEMS, dtype="u4")
    for factor, term, shift in np.array(steps, "u4"):
        a = (a ^ (b >> shift)) * factor + x[(a + term) % ITEMS]
        b = np.where(a & 4 == 0, b + a // (b | term | 1), b ^ x[b % ITEMS])
    return a ^ b


def opencl_source(kernels: list[Steps]) -> str:
    return "".join(
        f"kernel void k{n}(global const uint *x, global uint *y) {{\n"
        f"    uint i = get_global_id(0);\n    {body(steps)}\n}}\n"
        for n, steps in enumerate(kernels)
    )


def cuda_source(kernels: list[Steps]) -> str:
    return "typedef unsigned int uint;\n" + "".join(
        f"__global__ void k{n}(const uint *x, uint *y) {{\n"
        f"    uint i = blockIdx.x * blockDim.x + threadIdx.x;\n    {body(steps)}\n}}\n"
        for n, steps in enumerate(kernels)
    )


def glsl_source(steps: Steps) -> str:
    return (
        f"#version 450\nlayout(local_size_x = {ITEMS}) in;\n"
        "layout(binding = 0) readonly buffer X { uint x[]; };\n"
        "layout(binding = 1) buffer Y { uint y[]; };\n"
        f"void main() {{\n    uint i = gl_GlobalInvocationID.x;\n    {body(steps)}\n}}\n"
    )


def opened(selector: str) -> tuple[Any, Any]:
    """pyopencl and a context, in a process that has only been told a device's selector."""
    return opencl_context(select(selector))


def pyopencl_peer(selector: str) -> Peer:
    cl, context = opened(selector)

    def run(kernels: list[Steps]) -> dict[str, float]:
        source = opencl_source(kernels)
        start = time.perf_counter()
        program = cl.Program(context, source).build(cache_dir=False)
        built = time.perf_counter() - start
        assert program.binaries[0]  # PoCL generates its code only now
        return {"pyopencl_with_binary": time.perf_counter() - start, "pyopencl_build_alone": built}

    return run


def run_peer(selector: str, count: int, steps: int | None) -> tuple[int, dict[str, float]]:
    """How long each kernel was made, and the peer's seconds."""
    peer = pyopencl_peer(selector)
    peer(fresh_kernels(1, 1))  # its start is not counted
    if steps is None:
        steps = STEPS
        for _ in range(3 if select(selector).kind == "gpu" else 0):
            each = min(peer(fresh_kernels(2, steps)).values()) / 2
            steps = max(5, min(round(steps * SECONDS_PER_KERNEL / each), steps * 4, 600))
    return steps, peer(fresh_kernels(count, steps))


def pyopencl_first_result(selector: str, kernels: list[Steps]) -> float:
    cl, context = opened(selector)
    queue, host, got = cl.CommandQueue(context), inputs(), np.empty(ITEMS, "u4")
    x, y = (cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=host) for _ in "xy")
    source = opencl_source(kernels)
    start = time.perf_counter()
    program = cl.Program(context, source).build(cache_dir=False)
    cl.Kernel(program, f"k{len(kernels) - 1}")(queue, (ITEMS,), None, x, y)
    cl.enqueue_copy(queue, got, y)
    seconds = time.perf_counter() - start
    np.testing.assert_array_equal(got, expected(kernels[-1], host))
    return seconds


def our_first_result(selector: str, kernels: list[Steps]) -> tuple[float, float]:
    """Seconds until the result, and until the whole program is built."""

    async def run() -> tuple[float, float]:
        async with aiogpu.open(selector) as gpu:
            x, y = await gpu.array(inputs()), await gpu.zeros(ITEMS, "u4")
            source = opencl_source(kernels)
            start = time.perf_counter()
            program = gpu.build(source)
            program[f"k{len(kernels) - 1}"](ITEMS, x, y)
            got = await y.read()
            first = time.perf_counter() - start
            await program
            whole = time.perf_counter() - start
        np.testing.assert_array_equal(got, expected(kernels[-1], inputs()))
        return first, whole

    return asyncio.run(run())


async def cold(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it in a new process whose caches are empty."""
    with tempfile.TemporaryDirectory() as folder:
        names = ("AIOGPU_CACHE_DIR", "POCL_CACHE_DIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH")
        with (
            patch.dict(os.environ, {name: os.path.join(folder, name) for name in names}),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor,
        ):
            return await asyncio.wrap_future(executor.submit(function, *arguments))


async def first_result(selector: str, count: int) -> dict[str, float]:
    kernels = fresh_kernels(count, MANY_STEPS)
    peer = await cold(pyopencl_first_result, selector, kernels)
    first, whole = await cold(our_first_result, selector, kernels)
    return {"kernels": count, "seconds": first, "whole_seconds": whole, "peer_seconds": peer}


async def timed(work: Callable[[], Awaitable[Any]]) -> tuple[Any, dict[str, float]]:
    """The result, how long it took, and the most that a 1 ms heartbeat was late meanwhile."""
    worst = 0.0

    async def beat() -> None:
        nonlocal worst
        while True:
            before = time.perf_counter()
            await asyncio.sleep(0.001)
            worst = max(worst, time.perf_counter() - before - 0.001)

    gc.collect()  # else the garbage of making the sources is collected on our time
    heartbeat = asyncio.create_task(beat())
    await asyncio.sleep(0)
    start = time.perf_counter()
    result = await work()
    seconds = time.perf_counter() - start
    await asyncio.sleep(0.003)  # lets the heartbeat see a stall at the very end
    heartbeat.cancel()
    return result, {"seconds": seconds, "worst_stall_ms": worst * 1e3}


async def build(gpu: aiogpu.Device, kernels: list[Steps], **options: Any) -> dict[str, float]:
    in_one = {"opencl": opencl_source, "cuda": cuda_source}.get(gpu.backend)
    sources = [in_one(kernels)] if in_one else [glsl_source(each) for each in kernels]

    async def work() -> list[aiogpu.Program]:
        return [await each for each in [gpu.build(source, **options) for source in sources]]

    programs, figures = await timed(work)
    host = inputs()
    x, y = await gpu.array(host), await gpu.zeros(ITEMS, "u4")
    # A CPU driver compiles again at each first launch, which would take longer than the builds.
    for n in range(0, len(kernels), 1 if gpu.info.kind == "gpu" else 16):
        (programs[0][f"k{n}"] if in_one else programs[n]["main"])(ITEMS, x, y)
        np.testing.assert_array_equal(await y.read(), expected(kernels[n], host))
    return {**figures, "cached": all(program.cached for program in programs)}


async def measure(info: aiogpu.DeviceInfo, count: int, steps: int | None) -> dict[str, Any]:
    peers: dict[str, float] = {}
    with contextlib.suppress(LookupError):
        selector = f"opencl:{twin(info, await aiogpu.devices(), 'opencl').uuid}"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            running = executor.submit(run_peer, selector, count, steps)
            steps, peers = await asyncio.wrap_future(running)
    steps, cases, others = steps or STEPS, {}, set(build_workers())
    with tempfile.TemporaryDirectory() as folder:
        async with aiogpu.open(info, cache_dir=folder) as gpu:
            cases["cold"] = await build(gpu, fresh_kernels(count, steps))
            await build(gpu, fresh_kernels(count, 1))  # time for the last workers to start
            cases["workers_up"] = await build(gpu, kernels := fresh_kernels(count, steps))
            workers = len(set(build_workers()) - others)
            cases["cached"] = await build(gpu, kernels)
            if info.backend == "opencl" and info.kind == "cpu":
                cases["whole"] = await build(gpu, fresh_kernels(count, steps), split=False)
    assert [name for name, case in cases.items() if case.pop("cached")] == ["cached"]

    device = {"backend": info.backend, "device": info.name, "driver": info.driver}
    sizes = {"kernels": count, "steps": steps, "workers": workers}
    return {**device, **sizes, "cases": cases, "peer_seconds": peers}


def report(result: dict[str, Any]) -> None:
    print("{backend} on {device}: {kernels} kernels, {workers} workers".format(**result))
    for name, seconds in result["peer_seconds"].items():
        print(f"  {name:28}{seconds:8.3f} s")
    peer = next(iter(result["peer_seconds"].values()), None)
    for name, case in result["cases"].items():
        line = f"  aiogpu, {name:20}{case['seconds']:8.3f} s"
        if peer:
            case["times_peer"] = peer / case["seconds"]
            line += f" {case['times_peer']:7.1f}x the peer"
        print(f"{line}, worst stall {case['worst_stall_ms']:.1f} ms")
    if first := result.get("first_result"):
        print(
            "  first result from {kernels} kernels: {seconds:.2f} s, pyopencl {peer_seconds:.2f} s;"
            " all built after {whole_seconds:.1f} s".format(**first)
        )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", help="a selector; by default the best device of each backend")
    parser.add_argument("--json", help="write the figures to this file")
    parser.add_argument("--kernels", type=int, default=32)
    parser.add_argument("--steps", type=int, help="how long each kernel is")
    parser.add_argument("--many", type=int, default=150, help="kernels for the first result, or 0")
    arguments = parser.parse_args()
    backends = dict.fromkeys(info.backend for info in await all_devices())
    results = []
    for selector in [arguments.device] if arguments.device else backends:
        async with aiogpu.open(selector) as gpu:
            info = gpu.info
        results.append(await measure(info, arguments.kernels, arguments.steps))
        if info.backend == "opencl" and arguments.many:
            results[-1]["first_result"] = await first_result(selector, arguments.many)
        report(results[-1])
    if arguments.json:
        with open(arguments.json, "w") as file:
            json.dump(results, file, indent=2)


if __name__ == "__main__":
    asyncio.run(main())
