"""Many small requests at once, and an urgent one beside heavy work."""

import asyncio
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import numpy as np

import aiogpu
from benchmarks.measure import Row, interleave
from benchmarks.peers import Peers
from benchmarks.workloads import REQUEST, Spinner, build, check

CLIENTS = 256
EACH = 6  # requests of one client in a round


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
        ways["CuPy, blocking"] = peers.cupy.request_with_new_buffers
    inputs = [np.arange(REQUEST, dtype="f4") + number for number in range(CLIENTS)]
    answers: list[tuple[np.ndarray, np.ndarray]] = []

    async def client(request: Any, host: np.ndarray, count: int) -> None:
        for _ in range(count):
            answers.append((host, await request(host)))

    def crowd(request: Any) -> Any:
        return asyncio.gather(*(client(request, host, EACH) for host in inputs))

    alone = {name: partial(client, way, inputs[1], 1) for name, way in ways.items()}
    times = {name: seconds * 1e6 for name, seconds in (await interleave(20, 50, **alone)).items()}
    crowds = await interleave(5, **{name: partial(crowd, way) for name, way in ways.items()})
    rates = {name: CLIENTS * EACH / seconds for name, seconds in crowds.items()}
    for host, answer in answers:
        check(answer, 3 * host)
    for work, unit, figures in (
        ("a lone request with new buffers", "µs", times),
        ("256 clients with new buffers", "requests/s", rates),
    ):
        ours = figures.pop("ours")
        for name in figures or [""]:
            yield Row(gpu.backend, work, ours, unit, name, figures.get(name))


async def clients(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    axpy = await build(gpu, "axpy")
    crowds = {"ours": [await _client(gpu, axpy) for _ in range(CLIENTS)]}
    if peers.pyopencl:
        for name, whole in (("all in a thread", True), ("waiting in a thread", False)):
            crowds[f"pyopencl, {name}"] = [peers.pyopencl.client(whole) for _ in range(CLIENTS)]
    if peers.wgpu:
        crowds["wgpu-py"] = [peers.wgpu.client() for _ in range(CLIENTS)]
    inputs = [np.arange(REQUEST, dtype="f4") + number for number in range(CLIENTS)]
    answers: dict[str, list[list[np.ndarray]]] = {name: [[] for _ in inputs] for name in crowds}

    def round_of(name: str) -> Any:
        async def loop(number: int) -> None:
            for _ in range(EACH):
                answers[name][number].append(await crowds[name][number](inputs[number]))

        return lambda: asyncio.gather(*map(loop, range(CLIENTS)))

    times = await interleave(5, **{name: round_of(name) for name in crowds})
    for by_client in answers.values():
        for host, got in zip(inputs, by_client, strict=True):
            check(np.array(got), 3 * np.outer(np.arange(1, len(got) + 1), host))
    rates = {name: CLIENTS * EACH / seconds for name, seconds in times.items()}
    ours, work = rates.pop("ours"), "256 clients that reuse buffers"
    best = max(rates, key=rates.__getitem__, default="")
    for name in rates or [""]:
        target = 3 if name and name == best else None
        yield Row(gpu.backend, work, ours, "requests/s", name, rates.get(name), at_least=target)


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
