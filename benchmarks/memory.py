"""Large transfers, and allocation."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import numpy as np

import aiogpu
from aiogpu._backends.seam import Region
from benchmarks.measure import Row, Work, interleave
from benchmarks.peers import Peers
from benchmarks.workloads import check

SIZE = 256 << 20


async def transfers(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    data = np.random.default_rng(0).integers(0, 2**64, SIZE // 8, dtype="u8").view("u1")
    buffer, cl = await gpu.empty(SIZE, "u1"), peers.pyopencl
    theirs = cl.buffer(data) if cl else None

    async def copy(target: Any, source: Any) -> None:
        assert cl is not None
        cl.cl.enqueue_copy(cl.queue, target, source)

    for kind, up_target, down_target in (("an ordinary", 2.5, 1.5), ("a pinned", 0.9, 0.9)):
        pinned = kind == "a pinned"
        host = await gpu.pinned(SIZE, "u1") if pinned else np.empty(SIZE, "u1")
        ups: dict[str, Work] = {"ours": partial(buffer.write, host)}
        downs: dict[str, Work] = {"ours": partial(buffer.read, out=host)}
        hosts = [host]
        if cl:
            hosts.append(cl.pinned(SIZE) if pinned else np.empty(SIZE, "u1"))
            ups["pyopencl"] = partial(copy, theirs, hosts[1])
            downs["pyopencl"] = partial(copy, hosts[1], theirs)
        raw = await _raw_copies(gpu) if pinned and gpu.backend == "vulkan" else None
        if raw:
            ups["the raw copy"], downs["the raw copy"] = raw
        await buffer.fill(0)
        for work, contenders, target, before in (
            (f"256 MiB from {kind} array", ups, up_target, data),
            (f"256 MiB to {kind} array", downs, down_target, 0),
        ):
            for array in hosts:
                array[:] = before
            rates = {n: SIZE / s / 1e9 for n, s in (await interleave(7, **contenders)).items()}
            ours = rates.pop("ours")
            for peer in rates or [""]:
                # The target for pinned memory is against the same driver, called directly.
                bound = target if peer == ("the raw copy" if raw else "pyopencl") else None
                yield Row(gpu.backend, work, ours, "GB/s", peer, rates.get(peer), at_least=bound)
        for array in hosts:
            check(array.view("u8"), data.view("u8"))


async def _raw_copies(gpu: aiogpu.Device) -> tuple[Work, Work]:
    """One copy command, submitted and waited for with no runtime, in each direction."""
    driver = gpu._engine.driver
    host, device = (Region(driver.allocate(SIZE, on_host), 0, SIZE, True) for on_host in (1, 0))

    async def copy(source: Region, target: Region) -> None:
        driver.backend.transfer(source, target)

    return partial(copy, host, device), partial(copy, device, host)


async def allocation(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    backend, size = gpu._engine.backend, 4 << 20

    async def ours() -> None:
        for _ in range(64):
            (await gpu.empty(size, "u1")).release()

    async def driver() -> None:
        for _ in range(64):
            backend.free(backend.allocate(size, host=False))

    each = {n: s * 1e6 / 64 for n, s in (await interleave(7, ours=ours, driver=driver)).items()}
    work = "allocate and release 4 MiB"
    yield Row(gpu.backend, work, each["ours"], "µs", "the driver", each["driver"], at_most=0.1)
