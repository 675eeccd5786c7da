"""Our kernel, another library's call and our kernel, against the same three in a thread."""

import asyncio
import importlib
import json
import tempfile
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import aiogpu
from benchmarks.cuda_peers import CuPy, PyTorch
from benchmarks.measure import Row, against, carrying_on, interleave
from benchmarks.peers import Peers, PyOpenCL
from benchmarks.workloads import N, build, check

LOCAL = 256
TARGET = 1.2
TITLES = {"torch": "PyTorch", "cupy": "CuPy", "pyopencl": "pyopencl"}


def double(array: Any) -> None:
    array *= 2


def doubled(array: Any) -> Any:
    return array * 2


@dataclass
class ByHand:
    """What a user of the library alone would call, all on one queue or stream."""

    upload: Callable[[np.ndarray], Any]
    shift: Callable[[int, Any, Any], object]  # launches the same kernel as ours
    wait: Callable[[], object]
    download: Callable[[Any], np.ndarray]


def with_pyopencl(peer: PyOpenCL) -> ByHand:
    arrays, kernel = importlib.import_module("pyopencl.array"), peer.new_kernel("shift")
    return ByHand(
        partial(arrays.to_device, peer.queue, allocator=peer.pool),
        lambda size, x, y: kernel(peer.queue, (size,), (LOCAL,), x.data, y.data, 1.0),
        peer.queue.finish,
        lambda array: array.get(),
    )


def with_cupy(peer: CuPy) -> ByHand:
    kernel, one = peer.new_kernel("shift"), np.float32(1)
    return ByHand(
        peer.cupy.asarray,
        lambda size, x, y: kernel((size // LOCAL,), (LOCAL,), (x, y, one)),
        peer.cupy.cuda.Stream.null.synchronize,
        lambda array: array.get(),
    )


def with_torch(peer: PyTorch, launcher: CuPy) -> ByHand:
    """CuPy launches the kernel on the tensors' addresses. Both use the default stream."""
    cupy = with_cupy(launcher)
    return ByHand(
        lambda host: peer.torch.from_numpy(host).to("cuda"),
        lambda size, x, y: cupy.shift(size, x.data_ptr(), y.data_ptr()),
        cupy.wait,
        lambda tensor: tensor.cpu().numpy(),
    )


async def foreign(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    makers: dict[str, Callable[[], ByHand]] = {}
    if gpu.backend == "opencl" and peers.pyopencl:
        makers["pyopencl"] = partial(with_pyopencl, peers.pyopencl)
    if gpu.backend == "cuda" and peers.cupy:
        if peers.torch:
            makers["torch"] = partial(with_torch, peers.torch, peers.cupy)
        makers["cupy"] = partial(with_cupy, peers.cupy)
    large = {"64 MiB": 16 << 20} if gpu.info.kind == "gpu" else {"1 MiB": 1 << 18}
    for library, make in makers.items():
        title = TITLES[library]
        peer = f"{title}, in a thread"
        # A new array has to be awaited before a launch can take it, which is a second wait.
        for fn, how, at_most in ((double, "in place", {peer: TARGET}), (doubled, "anew", {})):
            for amount, size in {"1 KiB": N, **large}.items():
                work = f"our kernel, {title} {how} and our kernel, on {amount}"
                with carrying_on(work):
                    ours, theirs = await _compare(gpu, library, make(), fn, size)
                    times = {"ours": ours, peer: theirs}
                    for row in against(gpu.backend, work, "µs", times, 1e6, at_most):
                        yield row


async def _compare(
    gpu: aiogpu.Device, library: str, hand: ByHand, fn: Callable[[Any], Any], size: int
) -> tuple[float, float]:
    """The seconds that we take, and those by hand."""
    host = (np.arange(size) % 1000).astype("f4")
    shift, call = await build(gpu, "shift"), gpu.foreign(fn, library)
    x, middle, y = [await gpu.array(host) for _ in range(3)]
    their_x, their_middle, their_y = (hand.upload(host) for _ in range(3))

    async def ours() -> None:
        shift(size, x, middle, 1.0, local=LOCAL)
        task = call(middle)
        await shift(size, await task if fn is doubled else middle, y, 1.0, local=LOCAL)

    def by_hand() -> None:
        hand.shift(size, their_x, their_middle)
        result = fn(their_middle)
        hand.shift(size, result if fn is doubled else their_middle, their_y)
        hand.wait()

    rounds = (10, 30) if gpu.info.kind == "gpu" else (3, 10)
    times = await interleave(*rounds, ours=ours, theirs=partial(asyncio.to_thread, by_hand))
    with carrying_on(f"tracing a call of {library}"):
        async with gpu.trace() as trace:
            await ours()
        if _kinds(trace) & {"upload", "download"}:
            raise AssertionError("bytes went through the host")
    for result in (await y.read(), hand.download(their_y)):
        check(result, 2 * host + 3)
    return times["ours"], times["theirs"]


def _kinds(trace: aiogpu.Trace) -> set[str]:
    with tempfile.TemporaryDirectory() as folder:
        trace.save(path := Path(folder, "trace.json"))
        return {event.get("cat") for event in json.loads(path.read_text())["traceEvents"]}
