"""A driver that runs out of memory: the pool is trimmed, the request retried, the device kept."""

import anyio
import numpy as np
import pytest

import aiogpu
from aiogpu import _testing
from aiogpu._testing import Calls
from tests.kernels import hold, kernel, until
from tests.robustness import errands

pytestmark = pytest.mark.anyio
MIB = 1 << 20
BIG = 20 * MIB  # has an allocation of its own on every backend


@pytest.fixture
async def gpu(tap, selector, anyio_backend):
    async with aiogpu.open(selector) as device:
        yield device


@pytest.mark.parametrize("allocate", ["empty", "pinned"])
async def test_one_refusal_is_never_seen(tap, gpu, allocate):
    tap.fail_next(Calls.ALLOCATE, "refused")
    assert (await getattr(gpu, allocate)(BIG, "u1")).nbytes == BIG
    assert tap.fired


async def test_the_pool_is_trimmed_to_make_room(tap, gpu):
    tap.room = tap.allocated + 2 * BIG + MIB
    await gpu.empty(BIG, "u1")
    assert gpu.statistics().bytes_pooled >= BIG
    larger = await gpu.zeros(2 * BIG, "u1")
    assert gpu.statistics().bytes_pooled < BIG
    assert not (await larger[-64:].read()).any()


async def test_unused_pinned_memory_is_given_up_too(tap, gpu):
    """On an integrated GPU or a CPU, both come from the same memory."""
    tap.room = tap.allocated + BIG + MIB
    await gpu.pinned(BIG, "u1")
    assert (await gpu.empty(BIG, "u1")).nbytes == BIG


async def test_a_small_buffer_fits_where_its_slab_does_not(tap, gpu):
    tap.room = tap.allocated + (64 << 10)
    assert (await (await gpu.array(np.arange(1024))).read() == np.arange(1024)).all()


async def test_memory_on_its_way_back_is_waited_for(tap, gpu):
    tap.room = tap.allocated + BIG + MIB
    first, made = await gpu.empty(BIG, "u1"), []

    async def allocate():
        made.append(await gpu.zeros(BIG - 4 * MIB + 1, "u1"))

    async with anyio.create_task_group() as group, gpu.stream() as stream:
        gate = hold(stream)
        first.fill(1)
        del first
        group.start_soon(allocate)
        await until(lambda: _testing.activity(gpu).waiting_for_memory)
        assert not made
        gate.open()
    assert not (await made[0][:64].read()).any()


async def test_a_full_device_refuses_every_caller_and_recovers(tap, gpu):
    kept = await gpu.array(np.arange(64))
    tap.room, refused = tap.allocated, []

    async def allocate(size):
        with pytest.raises(aiogpu.OutOfMemoryError, match="release buffers"):
            await gpu.empty(size, "u1")
        refused.append(size)

    async with anyio.create_task_group() as group:
        for size in (BIG, BIG, MIB, 4096) * 4:
            group.start_soon(allocate, size)
    assert len(refused) == 16
    assert gpu.statistics().bytes_in_use == kept.nbytes
    assert (await kept.read() == np.arange(64)).all()
    tap.room = None
    for errand in errands.ALL:
        await errand(gpu)


async def test_a_large_read_gets_room_for_its_staging_from_the_pool(tap, gpu):
    buffer = await gpu.zeros(errands.LARGE, "i4")
    await gpu.empty(2 * BIG, "u1")
    assert gpu.statistics().bytes_pooled >= 2 * BIG
    tap.room = tap.allocated
    assert not (await buffer.read()).any()


async def test_a_refused_launch_spoils_only_what_it_was_to_write(tap, gpu):
    add = await kernel(gpu, "add")
    y, other = await gpu.zeros(64, "i4"), await gpu.zeros(64, "i4")
    await gpu.fence()
    tap.fail_next(Calls.LAUNCH, "refused")
    with pytest.raises(aiogpu.OutOfMemoryError):
        await add(64, y, 1, 64)
    with pytest.raises(aiogpu.DependencyError) as caught:
        await y.read()
    assert isinstance(caught.value.__cause__, aiogpu.OutOfMemoryError)
    assert not (await other.read()).any()
    y.fill(2)
    add(64, y, 1, 64)
    assert (await y.read() == 3).all()
