"""Memory is not reused, moved or freed while another library's array refers to it."""

import gc

import numpy as np
import pytest

import aiogpu
from aiogpu import _testing
from tests import kernels
from tests.conformance.core import LARGE, holds, one_loop
from tests.sharing.calls import add_one, native, to_numpy

pytestmark = [pytest.mark.anyio, one_loop, native]


@pytest.mark.parametrize("n", [64, LARGE])
async def test_an_array_that_the_function_kept(gpu, library, n):
    add, kept = await kernels.kernel(gpu, "add"), []
    keep = gpu.foreign(lambda y: kept.append(y[1:]), library)
    await keep(await gpu.array(np.full(n, 7, "i4")))
    for _ in range(20):
        add(n, await gpu.zeros(n, "i4"), 1, n)
    await gpu.fence()
    _testing.trim(gpu)
    await _testing.releases_done(gpu)
    assert (to_numpy(kept[0]) == 7).all() and gpu.statistics().bytes_in_use == 4 * n
    kept.clear()
    await kernels.until(lambda: not gpu.statistics().bytes_in_use)


async def test_the_array_is_the_buffers_own_memory(gpu, library):
    kept, y = [], await gpu.empty(LARGE, "i4")
    await gpu.foreign(kept.append, library)(y[:64])
    add = await kernels.kernel(gpu, "add")
    for _ in range(4):  # these leave blocks to which a new buffer might move
        add(LARGE, await gpu.zeros(LARGE, "i4"), 1, LARGE)
    y.fill(2)
    await add(LARGE, y, 3, LARGE)
    assert (to_numpy(kept[0]) == 5).all()


async def test_no_bytes_go_through_the_host(selector, library):
    with _testing.overridden(staging=False):
        async with aiogpu.open(selector) as gpu:
            y, out = await gpu.zeros(LARGE, "i4"), await gpu.pinned(LARGE, "i4")
            gpu.foreign(add_one, library)(y)
            z = await gpu.foreign(lambda y: y + y, library)(y)
            assert (await z.read(out) == 2).all()


async def test_an_allocation_waits_for_an_array_that_was_just_dropped(selector, library):
    async with aiogpu.open(selector, memory_limit=4 * LARGE) as gpu:
        kept = []
        await gpu.foreign(kept.append, library)(await gpu.zeros(LARGE, "i4"))
        with pytest.raises(aiogpu.OutOfMemoryError):
            await gpu.zeros(LARGE, "i4")
        kept.clear()
        assert await holds(await gpu.zeros(LARGE, "i4"), 0)


async def test_work_on_a_dropped_array_ends_before_its_memory_is_reused(selector, library):
    n = 1 << 24
    async with aiogpu.open(selector, memory_limit=4 * n) as gpu:
        kept = []
        await gpu.foreign(lambda y: (add_one(y), kept.append(y)), library)(await gpu.zeros(n, "i4"))
        for _ in range(5 if gpu.info.kind == "cpu" else 500):
            add_one(kept[0])
        kept.clear()
        y = await gpu.zeros(n, "i4")
        assert await holds(y, 0) and await holds(y, 0)


async def test_an_array_outlives_its_device(selector, library):
    kept, before = [], _testing.device_threads()
    async with aiogpu.open(selector) as gpu:
        await gpu.foreign(kept.append, library)(await gpu.array(np.full(LARGE, 7, "i4")))
    is_freed = _testing.watch(gpu)
    del gpu
    await kernels.until(lambda: gc.collect() >= 0 and is_freed())
    async with aiogpu.open(selector) as other:
        await (await other.zeros(LARGE, "i4")).fence()
    assert (to_numpy(kept[0] + 1) == 8).all()
    kept.clear()
    await kernels.until(lambda: _testing.device_threads() <= before)


async def test_adopting_a_kept_array_gives_the_buffer_that_it_came_from(gpu, library):
    start = gpu.info.limits.alignment
    kept, y = [], await gpu.zeros(start + 192, "i4")
    await gpu.foreign(kept.append, library)(y[start:])
    again = gpu.adopt(kept[0][64:])
    assert _testing.memory_of(again) is _testing.memory_of(y)
    y[: start + 128].fill(4)
    del y
    kept.clear()
    others = [await gpu.zeros(start + 192, "i4") for _ in range(8)]
    assert (await again.read()).tolist() == [4] * 64 + [0] * 64 and await holds(others[0], 0)


async def test_a_misaligned_view_is_refused(gpu, library):
    y = (await gpu.zeros(17, "u1"))[1:].view("f4")
    with pytest.raises(aiogpu.ArgumentError, match="no multiple of 4"):
        gpu.foreign(add_one, library)(y)
