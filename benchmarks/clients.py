"""Many small requests at once, and an urgent one beside heavy work."""

import asyncio
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import numpy as np

import aiogpu
from benchmarks.measure import Row, against, carrying_on, interleave
from benchmarks.peers import Peers
from benchmarks.workloads import REQUEST, Spinner, build, check

CLIENTS = 256
EACH = 6  # requests of one client in a round
BLOCKING = "CuPy, blocking"
# Times the rate of the quickest way to use threads: with pyopencl, which reuses its buffers, or on
# CUDA with CuPy, which makes new ones.
REUSING_TARGET = {"opencl": 4, "vulkan": 6}
NEW_TARGET = {"opencl": 3, "vulkan": 4, "cuda": 4}


async def _client(gpu: aiogpu.Device, axpy: aiogpu.Kernel) -> Any:
    x, y = await gpu.empty(REQUEST, "f4"), await gpu.zeros(REQUEST, "f4")

    async def request(host: np.ndarray) -> np.ndarray:
        await x.write(host)
        for _ in range(3):
            axpy(REQUEST, x, y, 1.0)
        return await y.read()

    return request


async def _with_new_buffers(
    gpu: aiogpu.Device, axpy: aiogpu.Kernel, host: np.ndarray
) -> np.ndarray:
    async with gpu.stream():
        x, y = await gpu.array(host), await gpu.zeros(REQUEST, "f4")
        for _ in range(3):
            axpy(REQUEST, x, y, 1.0)
        return await y.read()


async def requests(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    """Each makes its own buffers, as a web service's handler would."""
    ways = {"ours": partial(_with_new_buffers, gpu, await build(gpu, "axpy"))}
    if peers.pyopencl:
        ways["pyopencl, waiting in a thread"] = peers.pyopencl.request_with_new_buffers
    if peers.cupy:
        ways[BLOCKING] = peers.cupy.request_with_new_buffers
    inputs = np.arange(REQUEST, dtype="f4") + np.arange(7, dtype="f4")[:, None]
    answers: list[np.ndarray] = []

    async def ask(way: Any) -> None:
        answers.append(await way(inputs[len(answers) % len(inputs)]))

    times = await interleave(20, 50, **{name: partial(ask, way) for name, way in ways.items()})
    check(np.array(answers), 3 * inputs[np.arange(len(answers)) % len(inputs)])
    work = "a lone request with new buffers"
    for row in against(gpu.backend, work, "µs", times, 1e6, {BLOCKING: 1.0}):
        yield row


async def clients(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    axpy = await build(gpu, "axpy")
    reusing = {"ours": [await _client(gpu, axpy) for _ in range(CLIENTS)]}
    new = {"ours, new": [partial(_with_new_buffers, gpu, axpy)] * CLIENTS}
    if peers.pyopencl:
        for name, whole in (("all in a thread", True), ("waiting in a thread", False)):
            reusing[f"pyopencl, {name}"] = [peers.pyopencl.client(whole) for _ in range(CLIENTS)]
    if gpu.backend == "vulkan" and peers.wgpu:
        reusing["wgpu-py"] = [peers.wgpu.client() for _ in range(CLIENTS)]
    if peers.cupy:
        new[BLOCKING] = [peers.cupy.request_with_new_buffers] * CLIENTS
    if peers.cupy and gpu.backend == "cuda":
        for name, request in peers.cupy.requests_with_threads().items():
            with carrying_on(f"CuPy, {name}"):
                check(await request(np.ones(REQUEST, "f4")), 3)
                new[f"CuPy, {name}"] = [request] * CLIENTS
    crowds = reusing | new
    inputs = [np.arange(REQUEST, dtype="f4") + number for number in range(CLIENTS)]
    answers: dict[str, list[list[np.ndarray]]] = {name: [[] for _ in inputs] for name in crowds}

    def round_of(name: str) -> Any:
        async def loop(number: int) -> None:
            for _ in range(EACH):
                answers[name][number].append(await crowds[name][number](inputs[number]))

        return lambda: asyncio.gather(*map(loop, range(CLIENTS)))

    times = await interleave(5, 1, 1, **{name: round_of(name) for name in crowds})
    for name, by_client in answers.items():
        for host, got in zip(inputs, by_client, strict=True):
            sums = np.arange(1, len(got) + 1) if name in reusing else 1
            check(np.array(got), 3 * np.outer(sums, host))
    rates = {name: CLIENTS * EACH / seconds for name, seconds in times.items()}
    threaded = [name for name in rates if name.endswith("thread")]
    best = sorted(threaded, key=rates.__getitem__)[-1:]
    with_reuse = {name: rates[name] for name in reusing}
    with_new = {"ours": rates.pop("ours, new")}
    with_new |= {name: rate for name, rate in rates.items() if name in (*best, *new)}
    for work, figures, targets in (
        ("256 clients that reuse buffers", with_reuse, REUSING_TARGET),
        ("256 clients with new buffers", with_new, NEW_TARGET),
    ):
        at_least = dict.fromkeys(best, targets[gpu.backend]) if gpu.backend in targets else {}
        for row in against(gpu.backend, work, "requests/s", figures, at_least=at_least):
            yield row


async def priority(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    request = await _client(gpu, await build(gpu, "axpy"))
    heavy = await Spinner.make(gpu, 0.001)
    start = time.perf_counter()
    for _ in range(100):
        heavy.launch()
    await gpu.fence()
    kernel_seconds = (time.perf_counter() - start) / 100

    async def saturate() -> None:
        while True:
            for _ in range(500 - gpu.statistics().queued):
                heavy.launch()
            await asyncio.sleep(0.02)

    background = asyncio.create_task(saturate())
    host, waits = np.ones(REQUEST, "f4"), []
    pauses = np.random.default_rng(0).uniform(0.001, 0.004, 400)
    for count, pause in enumerate(pauses, 1):
        await asyncio.sleep(pause)
        start = time.perf_counter()
        async with gpu.stream(priority=1):
            answer = await request(host)
        waits.append(time.perf_counter() - start)
        check(answer, 3 * count)
    background.cancel()
    await heavy.verify()
    work, p99 = "p99 of an urgent request beside 1 ms kernels", float(np.percentile(waits, 99))
    yield Row(gpu.backend, work, p99 * 1e3, "ms", "one kernel", kernel_seconds * 1e3, at_most=5)
