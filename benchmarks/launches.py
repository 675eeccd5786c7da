"""What a launch costs: in a chain, alone, and replayed."""

import threading
from collections import Counter
from collections.abc import AsyncIterator
from functools import partial

import numpy as np

import aiogpu
from benchmarks.measure import Row, Work, interleave
from benchmarks.peers import Peers
from benchmarks.workloads import N, build, check

COUNT = 1000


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

    # For each peer: its chain, its single launch, and the targets for the two.
    rivals: dict[str, tuple[Work, Work | None, float | None, float | None]] = {}
    if gpu.backend == "opencl" and (cl := peers.pyopencl):
        rivals["pyopencl"] = (partial(cl.chain, COUNT), cl.one, 1.1, 0.45)
        set_once = partial(cl.chain_with_arguments_set_once, COUNT)
        rivals["pyopencl, arguments set once"] = (set_once, None, None, None)
    if gpu.backend == "vulkan" and (wgpu := peers.wgpu):
        rivals["wgpu-py"] = (partial(wgpu.chain, COUNT), partial(wgpu.chain, 1), 0.6, 0.25)
        rivals["wgpu-py, binding each time"] = (partial(wgpu.chain, COUNT, True), None, None, None)
    if peers.cupy:
        target = 1.0 if gpu.backend == "vulkan" else None
        rivals["CuPy"] = (partial(peers.cupy.chain, COUNT), None, target, None)

    times = await interleave(
        25, ours=partial(chain, COUNT), **{name: rival[0] for name, rival in rivals.items()}
    )
    each = {name: seconds * 1e6 / COUNT for name, seconds in times.items()}
    for name in rivals or [""]:
        work, target = "the very same launch again", rivals[name][2] if name else None
        yield Row(gpu.backend, work, each["ours"], "µs", name, each.get(name), at_most=target)

    singles = {name: rival[1] for name, rival in rivals.items() if rival[1]}
    times = await interleave(20, 50, ours=partial(chain, 1), **singles)
    for name in singles or [""]:
        theirs, target = (times[name] * 1e6, rivals[name][3]) if name else (None, None)
        work = "one launch, awaited"
        yield Row(gpu.backend, work, times["ours"] * 1e6, "µs", name, theirs, at_most=target)
    check(await y.read(), total)
    for peer in (peers.pyopencl, peers.wgpu, peers.cupy):
        if peer:
            peer.verify()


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
    raw_y = await gpu.zeros(N, "f4")
    if gpu.backend == "vulkan":
        await gpu.fence()
        contenders["the raw command buffer"] = _raw_replay(gpu, axpy, x, raw_y)
    if peers.cupy:
        contenders["CuPy graph"], read_theirs = peers.cupy.independent_graph(COUNT)
    times = await interleave(15, 3, **contenders)
    each = {name: seconds * 1e6 / COUNT for name, seconds in times.items()}
    for kind, peer, target in (
        ("dependent", "the raw command buffer", 1.15),
        ("independent", "CuPy graph", 0.5),
    ):
        bound = target if gpu.backend == "vulkan" and peer in each else None
        work = f"replay of 1,000 {kind} launches, each"
        yield Row(gpu.backend, work, each[kind], "µs", peer, each.get(peer), at_most=bound)
    check(await y.read(), COUNT * runs[dependent])
    check(np.array([await own.read() for own in ys]), runs[independent])
    if gpu.backend == "vulkan":
        check(await raw_y.read(), COUNT * runs[dependent])
    if peers.cupy:
        check(read_theirs(), runs[independent])


def _raw_replay(
    gpu: aiogpu.Device, kernel: aiogpu.Kernel, x: aiogpu.Buffer, y: aiogpu.Buffer
) -> Work:
    """The floor: a dispatch and a barrier 1,000 times, submitted and waited for with no runtime."""
    from aiogpu._backends.vulkan.backend import Ticket
    from aiogpu._backends.vulkan.recording import SHARED, Recording

    backend = gpu._engine.backend
    op, data = kernel._build.plans[kernel.name].prepare(N, None, (x, y, 1.0), {})
    recording = Recording(backend._recorder, SHARED)
    for _ in range(COUNT):
        op.step.encode(recording, data)
        recording.barrier()
    recording.end()
    never = threading.Event()

    async def replay() -> None:
        ticket = Ticket(backend._recorder, [recording])
        backend.wait(ticket, never)
        backend.recycle(ticket)

    return replay
