"""What a launch costs: in a chain, alone, and replayed."""

from collections import Counter
from collections.abc import AsyncIterator
from functools import partial

import numpy as np

import aiogpu
from benchmarks.measure import Row, Work, against, interleave
from benchmarks.peers import Peers
from benchmarks.workloads import N, build, check

COUNT = 1000
IN_A_THREAD = "pyopencl, waiting in a thread"


async def launches(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    axpy = await build(gpu, "axpy")
    x, y = await gpu.array(np.ones(N, "f4")), await gpu.zeros(N, "f4")
    total = 0

    async def chain(count: int) -> None:
        nonlocal total
        for _ in range(count):
            task = axpy(N, x, y, 1.0)
        await task
        total += count

    cl, cupy = peers.pyopencl, peers.cupy
    wgpu = peers.wgpu if gpu.backend == "vulkan" else None
    chains: dict[str, Work] = {}
    singles: dict[str, Work] = {}
    if cl:
        singles[IN_A_THREAD] = cl.one
    if cl and gpu.backend == "opencl":
        chains["pyopencl"] = partial(cl.chain, COUNT)
        chains["pyopencl, arguments set once"] = partial(cl.chain_with_arguments_set_once, COUNT)
    if wgpu:
        singles["wgpu-py"] = partial(wgpu.chain, 1)
        chains["wgpu-py"] = partial(wgpu.chain, COUNT)
        chains["wgpu-py, binding each time"] = partial(wgpu.chain, COUNT, True)
    if cupy:
        chains["CuPy"] = partial(cupy.chain, COUNT)

    chained = await interleave(15, ours=partial(chain, COUNT), **chains)
    alone = await interleave(20, 50, ours=partial(chain, 1), **singles)
    check(await y.read(), total)
    for peer in (cl, wgpu, cupy):
        if peer:
            peer.verify()
    for row in (
        *against(gpu.backend, "the very same launch again", "µs", chained, 1e6 / COUNT),
        *against(gpu.backend, "one launch, awaited", "µs", alone, 1e6, {IN_A_THREAD: 0.25}),
    ):
        yield row


async def replays(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    axpy = await build(gpu, "axpy")
    x, y = await gpu.array(np.ones(N, "f4")), await gpu.zeros(N, "f4")
    ys = [await gpu.zeros(N, "f4") for _ in range(COUNT)]
    with gpu.record() as dependent:
        for _ in range(COUNT):
            axpy(N, x, y, 1.0)
    with gpu.record() as independent:
        for own in ys:
            axpy(N, x, own, 1.0)
    await gpu.fence()
    runs: Counter[aiogpu.Graph] = Counter()

    async def replay(graph: aiogpu.Graph) -> None:
        await graph.replay()
        runs[graph] += 1

    contenders: dict[str, Work] = {
        "dependent": partial(replay, dependent),
        "independent": partial(replay, independent),
    }
    if peers.cupy:
        contenders["CuPy graph"], read_theirs = peers.cupy.independent_graph(COUNT)
    times = await interleave(15, 3, **contenders)
    each = {name: seconds * 1e6 / COUNT for name, seconds in times.items()}
    check(await y.read(), COUNT * runs[dependent])
    check(np.array([await own.read() for own in ys]), runs[independent])
    yield Row(gpu.backend, "replay of 1,000 dependent launches, each", each["dependent"], "µs")
    row = Row(gpu.backend, "replay of 1,000 independent launches, each", each["independent"], "µs")
    if peers.cupy:
        check(read_theirs(), runs[independent])
        row.peer, row.theirs = "CuPy graph", each["CuPy graph"]
        row.at_most = 0.5 if gpu.backend == "vulkan" else None
    yield row
