"""Whether independent kernels that are too small to fill the device run side by side."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

import aiogpu
from benchmarks.measure import Row, Work, interleave
from benchmarks.peers import Peers, PyOpenCLSpinners
from benchmarks.workloads import Spinner

STREAMS = 8
SECONDS = 0.001


async def overlap(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    first = await Spinner.make(gpu, SECONDS, one_group=True)
    spinners = [await first.another(gpu) for _ in range(STREAMS)]

    async def in_a_stream(spinner: Spinner) -> None:
        async with gpu.stream():
            spinner.launch()

    async def ours(count: int) -> None:
        await asyncio.gather(*map(in_a_stream, spinners[:count]))

    contenders: dict[str, Work] = {"one": partial(ours, 1), "all": partial(ours, STREAMS)}
    theirs = PyOpenCLSpinners(peers.pyopencl, STREAMS, SECONDS) if peers.pyopencl else None
    if theirs:
        contenders["their one"] = partial(theirs.run, 1)
        contenders["their all"] = partial(theirs.run, STREAMS)
    ms = {name: seconds * 1e3 for name, seconds in (await interleave(6, 8, **contenders)).items()}
    for spinner in spinners:
        await spinner.verify()
    work = f"{STREAMS} kernels of one work-group from {STREAMS} streams"
    yield Row(gpu.backend, work, ms["all"], "ms", "one of them", ms["one"], at_most=1.5)
    if theirs:
        theirs.verify()
        ratio, by_hand = ms["all"] / ms["one"], ms["their all"] / ms["their one"]
        yield Row(gpu.backend, work, ratio, "times one", f"pyopencl, on {STREAMS} queues", by_hand)
