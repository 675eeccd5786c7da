"""Large transfers, and allocation."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import numpy as np

import aiogpu
from benchmarks.measure import Row, Work, against, interleave
from benchmarks.peers import Peers
from benchmarks.workloads import check

SIZE = 256 << 20
TORCH_TO, TORCH_CPU, TORCH_TARGET = "PyTorch, .to", "PyTorch, .cpu", 3


async def transfers(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    data = np.random.default_rng(0).integers(0, 2**64, SIZE // 8, dtype="u8").view("u1")
    buffer, cl, torch = await gpu.empty(SIZE, "u1"), peers.pyopencl, peers.torch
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
        if torch:
            copies = torch.copies(SIZE, pinned)
            hosts.append(copies.host)
            ups[TORCH_TO], downs["PyTorch, .copy_"] = copies.up, copies.down
        await buffer.fill(0)
        for work, contenders, target, before in (
            (f"256 MiB from {kind} array", ups, up_target, data),
            (f"256 MiB to {kind} array", downs, down_target, 0),
        ):
            for array in hosts:
                array[:] = before
            rates = await _rates(contenders)
            # The target for pinned memory holds only against the same driver.
            targets = {} if pinned and gpu.backend == "vulkan" else {"pyopencl": target}
            if not pinned:
                targets[TORCH_TO] = TORCH_TARGET
            for row in against(gpu.backend, work, "GB/s", rates, at_least=targets):
                yield row
        for array in hosts:
            check(array.view("u8"), data.view("u8"))

    # `.cpu()` makes its result, and so pays for the first touch of each page. Here we do too.
    ways: dict[str, Work] = {"ours": buffer.read}
    if torch:
        ways[TORCH_CPU] = copies.down_to_new
    for way in ways.values():
        check((await way()).view("u8"), data.view("u8"))
    rates, work = await _rates(ways), "256 MiB to a new array"
    for row in against(gpu.backend, work, "GB/s", rates, at_least={TORCH_CPU: TORCH_TARGET}):
        yield row


async def _rates(contenders: dict[str, Work]) -> dict[str, float]:
    times = await interleave(7, **contenders)
    return {name: SIZE / seconds / 1e9 for name, seconds in times.items()}


async def allocation(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    size, peer = 4 << 20, peers.pyopencl

    async def ours() -> None:
        for _ in range(64):
            (await gpu.empty(size, "u1")).release()

    async def unpooled() -> None:
        assert peer is not None
        cl = peer.cl
        for _ in range(64):
            buffer = cl.Buffer(peer.context, cl.mem_flags.READ_WRITE, size)
            # A driver may put off the allocation until the buffer is used.
            undefined = cl.mem_migration_flags.CONTENT_UNDEFINED
            cl.enqueue_migrate_mem_objects(peer.queue, [buffer], undefined).wait()
            buffer.release()

    contenders: dict[str, Work] = {"the OpenCL driver": unpooled} if peer else {}
    times = await interleave(7, ours=ours, **contenders)
    work, targets = "allocate and release 4 MiB", dict.fromkeys(contenders, 0.1)
    for row in against(gpu.backend, work, "µs", times, 1e6 / 64, targets):
        yield row
