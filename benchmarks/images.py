"""Images, strided copies, sizes read from the device, and replays with a new value."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import numpy as np

import aiogpu
from benchmarks.cuda_peers import CuPy
from benchmarks.image_peers import raw_images
from benchmarks.measure import Row, Work, against, carrying_on, cpu_tick, interleave
from benchmarks.peers import Peers
from benchmarks.workloads import N, build, check, entry

COUNT = 1000
CPU_SECONDS = 2  # the most that a comparison spends on outlasting a coarse clock
FRAMES = {
    "a 64 MiB image": ((2048, 2048), "rgba32float"),
    "a 256 MiB image": ((4096, 4096), "rgba32float"),
    "a 3840x2160 frame": ((2160, 3840), "rgba8unorm"),
}
VIEWS: dict[str, tuple[tuple[int, ...], str, Any]] = {
    "a 2048x2048 crop of float32": ((4096, 4096), "f4", np.s_[1024:3072, 1024:3072]),
    "one channel of a 3840x2160 frame": ((2160, 3840, 4), "u1", np.s_[..., 0]),
}
SIZES = ((16, 16), (32, 8))  # width and height, in the small launches
EACH_SIZE = 8  # inputs, and as many outputs
ON_IMAGES = {
    "opencl": """kernel void twice(read_only image2d_t x, sampler_t how, write_only image2d_t y) {
    int2 p = (int2)(get_global_id(0), get_global_id(1));
    float2 at = (convert_float2(p) + 0.5f) / convert_float2(get_image_dim(y));
    write_imagef(y, p, 2 * read_imagef(x, how, at)); }""",
    "vulkan": """#version 450
layout(local_size_x = 8, local_size_y = 8) in;
layout(binding = 0) uniform texture2D x;
layout(binding = 1) uniform sampler how;
layout(binding = 2, rgba32f) writeonly uniform image2D y;
void main() {
    ivec2 p = ivec2(gl_GlobalInvocationID);
    imageStore(y, p, 2 * textureLod(sampler2D(x, how), (p + 0.5) / imageSize(y), 0)); }""",
}
ON_BUFFERS = {
    "opencl": """kernel void twice(global const float4 *x, global float4 *y) {
    size_t i = get_global_id(1) * get_global_size(0) + get_global_id(0); y[i] = 2 * x[i]; }""",
    "vulkan": """#version 450
layout(local_size_x = 8, local_size_y = 8) in;
layout(binding = 0) readonly buffer X { vec4 x[]; };
layout(binding = 1) writeonly buffer Y { vec4 y[]; };
void main() {
    uint i = gl_GlobalInvocationID.y * gl_NumWorkGroups.x * 8 + gl_GlobalInvocationID.x;
    y[i] = 2 * x[i]; }""",
}


async def images(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    parts = {name: partial(_strided, gpu, peers, name) for name in VIEWS}
    parts |= {"Indirect": partial(_indirect, gpu), "replays": partial(_new_values, gpu)}
    if gpu.backend != "cuda":
        parts["launches"] = partial(_launches, gpu)
        parts |= {name: partial(_transfers, gpu, peers, name) for name in FRAMES}
    for name, part in parts.items():
        with carrying_on(f"{gpu.backend} images, {name}"):
            for row in await part():
                yield row


def _noise(shape: tuple[int, ...], dtype: Any, seed: int = 0) -> np.ndarray:
    random = np.random.default_rng(seed)
    if np.dtype(dtype) == "f4":
        return random.random(shape, "f4")  # not any bits: a NaN would not equal itself
    return random.integers(0, 256, shape, dtype)


async def _transfers(gpu: aiogpu.Device, peers: Peers, name: str) -> list[Row]:
    shape, format = FRAMES[name]
    image, rows = await gpu.image(shape, format), []
    data = _noise((*shape, 4), image.dtype)
    with raw_images(gpu, peers, data) as theirs:
        contenders: dict[str, Any] = {"ours": image, **theirs}
        ordinary = {who: np.empty_like(data) for who in contenders}
        pinned = {"ours": await gpu.pinned(data.shape, data.dtype)}
        pinned |= {who: raw.pinned for who, raw in theirs.items()}
        for kind, hosts in (("an ordinary", ordinary), ("a pinned", pinned)):
            data = data[::-1]  # so that what the images already hold would be wrong
            ups = {who: partial(own.write, hosts[who]) for who, own in contenders.items()}
            downs = {who: partial(own.read, out=hosts[who]) for who, own in contenders.items()}
            for way, turns, before in (("from", ups, data), ("to", downs, 0)):
                for host in hosts.values():
                    host[:] = before
                times = await interleave(7, **turns)
                rates = {who: data.nbytes / seconds / 1e9 for who, seconds in times.items()}
                rows += against(gpu.backend, f"{name} {way} {kind} array", "GB/s", rates)
            for host in hosts.values():
                check(host, data)
    image.release()
    return rows


async def _launches(gpu: aiogpu.Device) -> list[Row]:
    name, sampler = entry(gpu, "twice"), aiogpu.Sampler()
    on_images = await gpu.build(ON_IMAGES[gpu.backend])[name]
    on_buffers = await gpu.build(ON_BUFFERS[gpu.backend])[name]
    sizes = [size for size in SIZES for _ in range(2 * EACH_SIZE)]
    hosts = [_noise((h, w, 4), "f4", seed) for seed, (w, h) in enumerate(sizes)]
    buffers = [await gpu.array(host) for host in hosts]
    pictures = [await gpu.image(host.shape[:2], "rgba32float") for host in hosts]
    for picture, host in zip(pictures, hosts, strict=True):
        await picture.write(host)
    random = np.random.default_rng(0)
    firsts = random.integers(len(SIZES), size=COUNT) * 2 * EACH_SIZE
    xs, ys = firsts + random.integers(EACH_SIZE, size=(2, COUNT)) + [[0], [EACH_SIZE]]
    launches = [(sizes[x], x, y) for x, y in zip(xs.tolist(), ys.tolist(), strict=True)]

    def with_images() -> None:
        for size, x, y in launches:
            on_images(size, pictures[x], sampler, pictures[y])

    def with_buffers() -> None:
        for size, x, y in launches:
            on_buffers(size, buffers[x], buffers[y])

    turns = {"ours": with_images, "with buffers": with_buffers}
    rows = await _loop_cpu(gpu, "a launch with two images and a sampler", COUNT, turns)
    for y, x in {y: x for _, x, y in launches}.items():
        check(await pictures[y].read(), 2 * hosts[x])
        check(await buffers[y].read(), 2 * hosts[x])
    return rows


async def _strided(gpu: aiogpu.Device, peers: Peers, name: str) -> list[Row]:
    shape, dtype, index = VIEWS[name]
    data = _noise(shape, dtype)
    expected, source = data[index], await gpu.array(data)
    start = source.reshape(-1)[: expected.size]
    out, flat = await gpu.zeros(expected.shape, dtype), await gpu.zeros(expected.size, dtype)
    count = 2 if gpu.info.kind == "cpu" else 50  # enough that the one wait counts for little

    async def copies(target: aiogpu.Buffer, view: aiogpu.Buffer) -> None:
        for _ in range(count):
            task = target.copy_from(view)
        await task

    contenders: dict[str, Work] = {"ours": partial(copies, out, source[index])}
    contenders["a contiguous copy"] = partial(copies, flat, start)
    if gpu.backend == "cuda" and peers.cupy:
        with carrying_on(f"CuPy's copy of {name}"):
            contenders["CuPy"], read_theirs = _cupy_copies(peers.cupy, data, index, count)
    times = await interleave(7, **contenders)
    check(await out.read(), expected)
    check(await flat.read(), data.ravel()[: expected.size])
    if "CuPy" in contenders:
        check(read_theirs(), expected)
    return against(gpu.backend, f"a copy of {name}", "µs", times, 1e6 / count)


def _cupy_copies(peer: CuPy, data: np.ndarray, index: Any, count: int) -> tuple[Work, Any]:
    """Functions that make the copies, and read what they wrote."""
    cupy = peer.cupy
    view = cupy.asarray(data)[index]
    out = cupy.zeros(view.shape, view.dtype)
    cupy.cuda.Device().synchronize()

    async def copies() -> None:
        with peer.stream:
            for _ in range(count):
                cupy.copyto(out, view)
        peer.stream.synchronize()

    return copies, out.get


async def _indirect(gpu: aiogpu.Device) -> list[Row]:
    axpy, total = await build(gpu, "axpy"), 0
    x, y = await gpu.array(np.ones(N, "f4")), await gpu.zeros(N, "f4")
    groups = aiogpu.Indirect(await gpu.array([N // 64, 1, 1], "u4"))

    async def launch(size: int | aiogpu.Indirect) -> None:
        nonlocal total
        await axpy(size, x, y, 1.0, local=64)
        total += 1

    turns = {"ours": partial(launch, groups), "a plain launch": partial(launch, N)}
    times = await interleave(20, 50, **turns)
    check(await y.read(), total)
    return against(gpu.backend, "one Indirect launch, awaited", "µs", times, 1e6)


async def _new_values(gpu: aiogpu.Device) -> list[Row]:
    axpy, x = await build(gpu, "axpy"), await gpu.array(np.ones(N, "f4"))
    ys = [await gpu.zeros(N, "f4") for _ in range(COUNT)]
    weights, changing = np.arange(COUNT) % 9 + 1.0, COUNT // 2
    with gpu.record() as graph:
        for index, (y, a) in enumerate(zip(ys, weights.tolist(), strict=True)):
            axpy(N, x, y, aiogpu.Slot("value", a) if index == changing else a)
    values: list[float] = []

    def changed() -> None:
        # None comes twice, and their signs take turns, which keeps the sum exact in float32.
        values.append((10.0 + len(values)) * (-1) ** len(values))
        graph.replay(value=values[-1])

    turns: dict[str, Callable[[], Any]] = {"ours": changed, "with no change": graph.replay}
    rows = await _loop_cpu(gpu, "a replay of 1,000 launches with a new value", 1, turns)
    expected = 2 * len(values) * weights
    expected[changing] = len(values) * weights[changing] + sum(values)
    check(np.array([await y.read() for y in ys]), expected[:, None])
    return rows


async def _loop_cpu(
    gpu: aiogpu.Device, work: str, count: int, turns: dict[str, Callable[[], Any]]
) -> list[Row]:
    """Each turn queues `count` of the work, and is waited for. All have as many turns."""
    for queue in 3 * list(turns.values()):
        queue()
        await gpu.fence()
    calls, whole, wall = (defaultdict[str, float](float) for _ in range(3))
    tick, rounds = cpu_tick(), 0
    end = time.perf_counter() + CPU_SECONDS
    while rounds < 30 or (min(calls.values()) < 100 * tick and time.perf_counter() < end):
        for name, queue in turns.items():
            cpu, start = time.thread_time(), time.perf_counter()
            queue()
            wall[name] += time.perf_counter() - start
            calls[name] += time.thread_time() - cpu
            await gpu.fence()
            whole[name] += time.thread_time() - cpu
        rounds += 1
    rows = []
    for label, sums in (
        (f"the loop's CPU for {work}", whole),
        (f"the loop's CPU for {work}, the calls alone", calls),
        (f"{work}, the calls alone by the wall clock", wall),
    ):
        if all(sums.values()):  # a coarse clock may never have moved
            rows += against(gpu.backend, label, "µs", sums, 1e6 / (rounds * count))
    if tick > 1e-4:
        ticks = min(calls.values()) / tick
        rows.append(Row(gpu.backend, f"the CPU clock is coarse for {work}", ticks, "ticks"))
    return rows
