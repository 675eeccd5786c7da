"""What a graph needs to hold a model: temporaries that share memory, zeros, and sizes as slots."""

import contextlib
import random

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import Slot
from tests import kernels
from tests.conformance.core import failing, has_command_buffers, holds, one_loop

pytestmark = [pytest.mark.anyio, one_loop]

N = 1 << 16


@pytest.fixture
async def add(gpu):
    return await kernels.kernel(gpu, "add")


async def chain(gpu, add, x, length):
    for _ in range(length):
        y = await gpu.empty(x.shape, x.dtype)
        y.copy_from(x)
        add(y.size, y, 1, y.size)
        x = y
    return x


@pytest.mark.parametrize("built", [True, False], ids=["built", "building"])
async def test_a_chain_of_fifty_temporaries_holds_three(selector, built):
    async with aiogpu.open(selector, memory_limit=5 * 4 * N) as gpu:
        add, x = kernels.unbuilt(gpu, "add"), await gpu.zeros(N, "i4")
        if built:
            await add
        with gpu.record() as graph:
            result = await chain(gpu, add, Slot("x", x), 50)
        assert gpu.statistics().bytes_in_use == (1 + 3) * x.nbytes
        for value in (0, 7):
            x.fill(value)
            graph.replay()
            assert await holds(result, value + 50)
        del graph, result
        assert gpu.statistics().bytes_in_use == x.nbytes


@pytest.mark.parametrize("seed", range(4))
async def test_temporaries_of_any_sizes_and_lifetimes(gpu, seed):
    rng, blend = random.Random(seed), await kernels.kernel(gpu, "blend")
    out, expected = await gpu.zeros(128, "u4"), np.zeros(128, "u4")
    before, made, alive = gpu.statistics().bytes_in_use, 0, []
    with gpu.record(native=has_command_buffers(gpu) and seed % 2 == 0) as graph:
        out.fill(0)
        for salt in range(150):
            size = 128 * rng.randrange(1, 9)
            alive.append((await gpu.zeros(size, "u4"), np.zeros(size, "u4")))
            made += 4 * size
            for (x, host_x), (y, host_y) in [rng.sample([*alive, (out, expected)], 2)] * 2 + [
                (alive[0], (out, expected))
            ]:
                blend(128, x[-128:], y[-128:], salt, 128)
                host_y[-128:] = host_y[-128:] * 31 + host_x[:-129:-1] + salt
            while len(alive) > rng.randrange(1, 7):
                del alive[rng.randrange(len(alive))]
    assert gpu.statistics().bytes_in_use - before < made / 5
    for _ in range(2):
        graph.replay()
        assert_array_equal(await out.read(), expected)


async def test_what_outlives_the_recording_keeps_its_own_memory(gpu, add):
    x, out = await gpu.zeros(64, "i4"), await gpu.zeros(64, "i4")
    with gpu.record() as graph:
        await chain(gpu, add, x, 4)
        late = await gpu.empty(64, "i4")
        add(64, late, 1, 64)
        out.copy_from(late)
    late.fill(100)
    graph.replay()
    assert await holds(out, 101)


async def test_a_dropped_buffer_that_holds_something_between_replays_is_not_shared(gpu, add):
    x, previous, constant = [await gpu.zeros(64, "i4") for _ in range(3)]
    with gpu.record() as graph:
        await chain(gpu, add, x, 4)
        delay, table = await gpu.empty(64, "i4"), await gpu.empty(64, "i4")

        async def prepare():
            await table.fill(42)

        async with anyio.create_task_group() as group:
            group.start_soon(prepare)
        previous.copy_from(delay)
        delay.copy_from(x)
        add(64, table, 0, 64)
        constant.copy_from(table)
        delay.release(), table.release()
        await chain(gpu, add, x, 4)
    for value in (10, 20):
        x.fill(value)
        graph.replay()
    assert await holds(previous, 10) and await holds(constant, 42)


async def test_a_failed_replay_does_not_spoil_its_temporaries_for_good(gpu, add):
    x, out = await gpu.zeros(64, "u4"), await gpu.zeros(64, "u4")
    blend = await kernels.kernel(gpu, "blend")
    with gpu.record() as graph:
        between = await gpu.empty(64, "u4")
        blend(64, x, between, 0, 64)
        out.fill(1)
        del between
    failing(gpu, x)
    with pytest.raises(aiogpu.DependencyError):
        await graph.replay()
    x.fill(0)
    await graph.replay()


async def test_zeros_are_zeroed_by_each_replay_and_before_the_first(gpu, add):
    await (await gpu.empty(64, "i4")).fill(9)
    with gpu.record() as graph:
        total = await gpu.zeros(64, "i4")
        add(64, total, 5, 64)
    assert await holds(total, 0)
    for _ in range(2):
        graph.replay()
        assert await holds(total, 5)


@pytest.mark.parametrize("how", ["raised", "read by another task", "address taken"])
async def test_zeros_of_a_recording_never_show_old_data(gpu, how):
    await (await gpu.empty(64, "i4")).fill(9)
    seen = []

    async def look():
        seen.extend(await made.read())

    with contextlib.suppress(KeyError, aiogpu.UnsupportedError), gpu.record():
        made = await gpu.zeros(64, "i4")
        if how == "raised":
            raise KeyError
        if how == "address taken":
            assert made.address
        else:
            async with anyio.create_task_group() as group:
                group.start_soon(look)
    assert await holds(made, 0) and not any(seen)


@pytest.mark.parametrize("native", [None, False])
@pytest.mark.parametrize("recorded", [128, 0])
async def test_a_size_can_be_a_slot(gpu, add, native, recorded):
    y, host = await gpu.zeros(256, "i4"), np.zeros(256, "i4")
    with gpu.record(native=native) as graph:
        add(Slot("n", recorded), y, 1, 256, local=64)
        add((Slot("m", 64), 1), y, 100, 256)
    counts = await gpu.array([3, 1, 1], "u4")
    for slots, n, m in [
        ({}, recorded, 64),
        ({"n": 256}, 256, 64),
        ({"n": 0, "m": 128}, 0, 128),
        ({"n": aiogpu.Groups(1)}, 64, 64),
        ({"n": aiogpu.Indirect(counts), "m": 0}, 192, 0),
        ({}, recorded, 64),
    ]:
        graph.replay(**slots)
        host[:n] += 1
        host[:m] += 100
        assert_array_equal(await y.read(), host, str(slots))
    for size in (-1, 0.5, y):
        with pytest.raises(aiogpu.ArgumentError):
            graph.replay(n=size)
    with pytest.raises(aiogpu.ArgumentError, match="Slot"):
        add(Slot("n", 64), y, 1, 64)


async def test_a_slot_describes_its_buffer(gpu):
    slot = Slot("x", await gpu.zeros((2, 3), "f8"))
    assert (slot.shape, slot.dtype, slot.size, slot.nbytes) == ((2, 3), "f8", 6, 48)
    assert not hasattr(Slot("x", 1.0), "shape")


@pytest.mark.parametrize("native", [None, False])
@pytest.mark.parametrize("distinct", [3, 300])
async def test_values_change_from_replay_to_replay(gpu, native, distinct):
    blend = await kernels.kernel(gpu, "blend")
    x, y, other = [await gpu.zeros(1, "u4") for _ in range(3)]
    with gpu.record(native=native) as graph:
        for index in range(300):
            blend(1, x, Slot("y", y), Slot("salt", 0), 1)
            x.fill(index % distinct)
            blend(1, x, Slot("y", y), index, Slot("n", 1))
    totals, last = {y: 0, other: 0}, 0
    for salt in range(12):
        target = other if salt % 3 else y
        graph.replay(salt=salt, y=target, n=salt % 2)
        for index in range(300):
            total, last = totals[target] * 31 + last + salt, index % distinct
            totals[target] = (total * 31 + last + index if salt % 2 else total) % 2**32
    assert [(await each.read()).item() for each in totals] == list(totals.values())
    assert gpu.statistics().launches == 12 * 600
