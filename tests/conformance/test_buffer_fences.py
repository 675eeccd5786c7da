"""`buffer.fence()` waits for the work on its bytes, and for no other."""

import pytest

import aiogpu
from tests import kernels
from tests.conformance.core import GatedStreams, failing, frozen, holds, one_loop, settle

pytestmark = pytest.mark.anyio


async def test_it_waits_for_readers_and_writers_of_its_own_bytes(gpu):
    x, y, z = [await gpu.zeros(64, "i4") for _ in range(3)]
    async with GatedStreams(gpu) as gated:
        await gated.queue(lambda: (y[:8].copy_from(x[:8]), y[32:].copy_from(z[32:].readonly())))
        fences = [each.fence() for each in (x, x[4:12], x.readonly(), y, y[7:9], z, x, x[4:12])]
        for idle in (x[8:], y[8:32], y[4:4]):
            await idle.fence()
        await settle(gpu)
        assert {fence.status for fence in fences} == {"pending"}
    for fence in fences:
        await fence


@one_loop
async def test_it_waits_for_no_later_work_and_for_no_busy_queue(gpu):
    x, y = await gpu.zeros(64, "i4"), await gpu.zeros(64, "i4")
    fence = x.fence()
    async with GatedStreams(gpu) as gated:
        await gated.queue(lambda: x.fill(1))
        await fence
    idle = await gpu.empty(4, "i4")
    with frozen(gpu):
        task = y.fill(2)
        await kernels.until(lambda: task.status == "running")
        fence = y.fence()
        await idle.fence()
        assert not fence.done()
    await fence


@one_loop
async def test_it_makes_no_reader_wait_for_another(gpu):
    x, y = await gpu.zeros(64, "i4"), await gpu.zeros(64, "i4")
    async with GatedStreams(gpu) as gated:
        await gated.queue(lambda: y.copy_from(x))
        fence = x.fence()
        assert await holds(x, 0) and not fence.done()


@one_loop
async def test_it_raises_if_the_bytes_were_spoiled_when_it_was_queued(gpu):
    y = await gpu.zeros(128, "i4")
    failing(gpu, y[:64])
    spoiled, sound = y.fence(), y[64:].fence()
    y.fill(0)
    with pytest.raises(aiogpu.DependencyError):
        await spoiled
    await sound
    await y.fence()


@one_loop
async def test_many_fences_behind_one_gate_all_end(gpu):
    x, y = await gpu.zeros(64, "i4"), await gpu.zeros(64, "i4")
    async with GatedStreams(gpu) as gated:
        await gated.queue(lambda: y.copy_from(x))
        fences = [x.fence() for _ in range(5000)]
    await fences[-1]
    assert {fence.status for fence in fences} == {"done"}


@one_loop
@pytest.mark.parametrize("waits_for", ["before", "before a withdrawn one", "after"])
async def test_it_waits_for_readers_on_either_side_of_another_fence(gpu, waits_for):
    x, y = await gpu.zeros(64, "i4"), await gpu.zeros(64, "i4")
    async with GatedStreams(gpu) as last:
        async with GatedStreams(gpu) as first:
            before, after = (first, last) if waits_for == "after" else (last, first)
            await before.queue(lambda: y[:8].copy_from(x[:8]))
            other = x.fence()
            await after.queue(lambda: y[8:16].copy_from(x[8:16]))
            assert "withdrawn" not in waits_for or other.withdraw()
            fence = x.fence()
        await settle(gpu)
        assert not fence.done()
    await fence


@one_loop
async def test_it_keeps_no_earlier_work_of_its_stream_from_being_withdrawn(gpu):
    x, idle = await gpu.zeros(64, "i4"), await gpu.empty(64, "i4")
    with pytest.raises(KeyError):
        async with gpu.stream() as stream:
            kernels.hold(stream)
            task = x.fill(7)
            await idle.fence()
            raise KeyError
    assert task.status == "withdrawn" and await holds(x, 0)


@one_loop
async def test_what_it_refuses(gpu):
    y = await gpu.zeros(4, "i4")
    with gpu.record(), pytest.raises(aiogpu.Error, match="can't be recorded"):
        y.fence()
    y.release()
    with pytest.raises(aiogpu.ClosedError):
        y.fence()
