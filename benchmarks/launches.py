"""What a launch costs: in a chain, alone, and replayed."""

from collections import Counter
from collections.abc import AsyncIterator
from functools import partial

import numpy as np

import aiogpu
from benchmarks.measure import Row, Work, against, carrying_on, interleave
from benchmarks.peers import Peers
from benchmarks.workloads import N, build, check

COUNT = 1000
IN_A_THREAD = "pyopencl, waiting in a thread"
TORCH_IN_A_THREAD = "PyTorch, waiting in a thread"
ALONE_TARGET = {IN_A_THREAD: 0.25, TORCH_IN_A_THREAD: 0.2}
REPLAY_TARGET = {  # of the time of CuPy's graph
    ("vulkan", "independent"): 0.5,
    ("cuda", "dependent"): 1.1,
    ("cuda", "independent"): 0.6,
}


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

    cl, cupy, torch = peers.pyopencl, peers.cupy, peers.torch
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
    if torch:
        singles[TORCH_IN_A_THREAD] = torch.one

    chained = await interleave(15, ours=partial(chain, COUNT), **chains)
    alone = await interleave(20, 50, ours=partial(chain, 1), **singles)
    check(await y.read(), total)
    for peer in (cl, wgpu, cupy, torch):
        if peer:
            peer.verify()
    for row in (
        *against(gpu.backend, "the very same launch again", "µs", chained, 1e6 / COUNT),
        *against(gpu.backend, "one launch, awaited", "µs", alone, 1e6, ALONE_TARGET),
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

    for kind, graph, outputs in (("dependent", dependent, [y]), ("independent", independent, ys)):
        contenders: dict[str, Work] = {"ours": partial(replay, graph)}
        if peers.cupy:
            with carrying_on(f"CuPy's graph of {kind} launches"):
                contenders["CuPy graph"], read_theirs = peers.cupy.graph(COUNT, len(outputs))
        times = await interleave(15, 3, **contenders)
        expected = runs[graph] * COUNT // len(outputs)
        check(np.array([await own.read() for own in outputs]), expected)
        if "CuPy graph" in contenders:
            check(read_theirs(), expected)
        target = REPLAY_TARGET.get((gpu.backend, kind))
        work, at_most = f"replay of 1,000 {kind} launches, each", {"CuPy graph": target}
        for row in against(gpu.backend, work, "µs", times, 1e6 / COUNT, at_most if target else {}):
            yield row
