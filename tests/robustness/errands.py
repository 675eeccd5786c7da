"""Small jobs that between them make every kind of driver call. Each checks its result."""

import numpy as np

import aiogpu
from tests.conformance.core import has_command_buffers
from tests.conformance.imaging import SAMPLING, either
from tests.kernels import kernel, unbuilt

SMALL = 64
LARGE = 300_000  # int32s: two pieces for the copier threads


async def launches(gpu):
    add = unbuilt(gpu, "add")
    y = await gpu.array(np.arange(SMALL, dtype="i4"))
    for value in (1, 2):
        add(SMALL, y, value, SMALL)
    assert np.array_equal(await y.read(), np.arange(SMALL) + 3)


async def fills_and_copies(gpu):
    a, b = await gpu.zeros(SMALL, "u1"), await gpu.empty(SMALL, "u1")
    a[1:62].fill(7)  # off the word boundary at both ends
    b.copy_from(a)
    assert (await b.read()).tolist() == [0] + [7] * 61 + [0] * 2


async def large_transfers(gpu):
    data = np.arange(LARGE, dtype="i4")
    assert np.array_equal(await (await gpu.array(data)).read(), data)


async def pinned_transfers(gpu):
    host = await gpu.pinned(LARGE, "i4")
    host[:] = -np.arange(LARGE)
    buffer = await gpu.array(host)
    host[:] = 1
    await buffer[:SMALL].write(host[:SMALL])
    await buffer.read(out=host)
    assert (host[:SMALL] == 1).all()
    assert np.array_equal(host[SMALL:], -np.arange(SMALL, LARGE))


async def graphs(gpu):
    add = await kernel(gpu, "add")
    y, z = await gpu.zeros(SMALL, "i4"), await gpu.empty(SMALL, "i4")
    for native in (False, True) if has_command_buffers(gpu) else (False,):
        with gpu.record(native=native) as graph:
            y.fill(4)
            add(SMALL, y, 5 + native, SMALL)
            z.copy_from(y)
        graph.replay()
        assert (await z.read() == 9 + native).all()


async def views_and_indirect_launches(gpu):
    add, counts = await kernel(gpu, "add"), await gpu.array([1, 1, 1], "u4")
    y = await gpu.zeros((SMALL // 2, 2), "i4")
    add(aiogpu.Indirect(counts), y, 3, SMALL, local=SMALL)
    y[1::2, 0].fill(1)
    assert (await y[:, 0].read()).tolist() == [3, 1] * (SMALL // 4)


async def images(gpu):
    if gpu.backend == "cuda":
        return
    kernel, out = await either(gpu, *SAMPLING), await gpu.empty((2, 2), "f4")
    first, second = [await gpu.image((2, 2), "r32float") for _ in range(2)]
    await first.write([[1, 2], [3, 4]])
    second.copy_from(first)
    out.copy_from(second)
    kernel(1, second, aiogpu.Sampler(), await gpu.array([0.75, 0.75], "f4"), out)
    assert (await out.read()).tolist() == [[4, 2], [3, 4]]


async def traced(gpu):
    """Not in ALL, as it changes how all the work beside it is submitted."""
    y = await gpu.zeros(SMALL, "i4")
    async with gpu.trace():
        await y.fill(6)
    assert (await y.read() == 6).all()


ALL = (
    launches,
    fills_and_copies,
    large_transfers,
    pinned_transfers,
    graphs,
    views_and_indirect_launches,
    images,
)
