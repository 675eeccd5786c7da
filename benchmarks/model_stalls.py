"""The longest wait of a 1 ms heartbeat in each phase of using PyTorch, from its import on.

Ours and PyTorch by hand each get a new process. By hand, every step is in a thread, so a stall that
both have is PyTorch keeping the GIL.
"""

import asyncio
import contextlib
import gc
import importlib
import importlib.util
import multiprocessing
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import numpy as np

import aiogpu
from benchmarks.foreign import double
from benchmarks.measure import Heartbeat, Row, against, carrying_on, failures
from benchmarks.peers import Peers
from benchmarks.workloads import check

PEER = "PyTorch, in a thread"
BATCH = (8, 3, 224, 224)
START_UP = ("importing PyTorch", "making the model", "moving the model to the card")
SERVING = (
    "the model's first call",
    "the model's second call",
    "256 MiB up",
    "PyTorch's first call on those",
    "256 MiB down",
)
Stalls = dict[str, float]  # seconds, by phase


class Ours:
    def __init__(self, gpu: aiogpu.Device) -> None:
        self._gpu = gpu

    async def call(self, fn: Callable[..., Any], *arguments: Any) -> Any:
        return await self._gpu.foreign(fn, "torch")(*arguments)

    async def start(self) -> None:
        await self.call(lambda: None)

    async def upload(self, host: np.ndarray) -> Any:
        buffer = await self._gpu.array(host)
        await buffer.fence()
        return buffer

    async def download(self, buffer: Any) -> np.ndarray:
        return await buffer.read()


class ByHand:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)  # PyTorch keeps its cuDNN plans for each thread

    async def call(self, fn: Callable[..., Any], *arguments: Any) -> Any:
        def to_its_end() -> Any:
            torch = importlib.import_module("torch")
            result = fn(*arguments)
            torch.cuda.synchronize()
            return result

        return await asyncio.wrap_future(self._thread.submit(to_its_end))

    async def start(self) -> None:
        await self.call(lambda: None)

    async def upload(self, host: np.ndarray) -> Any:
        return await self.call(lambda: sys.modules["torch"].from_numpy(host).to("cuda"))

    async def download(self, tensor: Any) -> np.ndarray:
        return await self.call(lambda: tensor.cpu().numpy())


def _make_model() -> Any:
    return importlib.import_module("torchvision.models").resnet50().eval().requires_grad_(False)


async def _go_through(way: Ours | ByHand, stalls: Stalls) -> None:
    images, host = np.ones(BATCH, "f4"), np.arange(64 << 20, dtype="i4")
    phases = iter(START_UP + SERVING)

    async def phase(work: Awaitable[Any]) -> Any:
        name, start = next(phases), time.perf_counter()
        async with Heartbeat() as heartbeat:
            result = await work
        stalls[name], took = heartbeat.worst, time.perf_counter() - start
        line = f"{type(way).__name__}: {name} took {took:.3f} s, stall {stalls[name] * 1e3:.1f} ms"
        print(f"({line})", file=sys.stderr, flush=True)
        return result

    async def classify() -> np.ndarray:
        return await way.download(await way.call(model, await way.upload(images)))

    await phase(way.start())
    model = await phase(asyncio.to_thread(_make_model))
    await phase(way.call(model.cuda))
    gc.freeze()  # as a service would, once it has started
    first, second = await phase(classify()), await phase(classify())
    large = await phase(way.upload(host))
    await phase(way.call(double, large))
    check(await phase(way.download(large)), 2 * host)
    np.testing.assert_allclose(first, second, rtol=1e-3, atol=1e-3, equal_nan=False)


def _measure(selector: str | None) -> tuple[Stalls, list[str]]:
    """Ours on that device, or else by hand. After a failure, the phases that came before it."""
    stalls: Stalls = {}

    async def run() -> None:
        async with aiogpu.open(selector) if selector else contextlib.nullcontext() as gpu:
            await _go_through(Ours(gpu) if gpu else ByHand(), stalls)

    with carrying_on(f"the model's stalls, {selector or 'by hand'}"):
        asyncio.run(run())
    return stalls, failures


async def _in_a_new_process(selector: str | None) -> Stalls:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        stalls, failed = await asyncio.wrap_future(process.submit(_measure, selector))
    failures.extend(failed)
    return stalls


async def model_stalls(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    if gpu.backend != "cuda":
        return
    if not all(map(importlib.util.find_spec, ("torch", "torchvision"))):
        print("model_stalls is left out: it needs PyTorch and torchvision", file=sys.stderr)
        return
    ours, theirs = await _in_a_new_process(f"cuda:{gpu.info.uuid}"), await _in_a_new_process(None)
    for name, seconds in ours.items():
        figures = {"ours": seconds, PEER: theirs[name]} if name in theirs else {"ours": seconds}
        for row in against(gpu.backend, f"worst stall: {name}", "ms", figures, 1e3):
            yield row
    if SERVING[-1] in ours:
        work = "worst stall: from a model's first call through 256 MiB up and down"
        yield Row(gpu.backend, work, 1e3 * max(ours[name] for name in SERVING), "ms", at_most=10)
