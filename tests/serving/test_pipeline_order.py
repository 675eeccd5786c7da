"""Stages that share state give the results of a sequential loop."""

import asyncio
import contextlib

import anyio
import numpy as np
import pytest

import aiogpu
from tests import kernels
from tests.conformance.core import LARGE, SMALL, frozen, one_loop, settle
from tests.kernels import until
from tests.serving.stages import COUNT, Digest, at_once, collect, frame, warnings

pytestmark = pytest.mark.anyio


async def test_stages_that_begin_with_allocations_and_uploads_run_in_order(gpu, logs):
    shared = await gpu.empty(LARGE, "u4")
    ready = [await gpu.array(frame(item, 1)) for item in range(COUNT)]

    async def upload(item):
        return await gpu.array(frame(item))

    async def several(item):
        for more in range(3 - item % 4):
            await gpu.zeros((1 + item + more) * 70_000, "u4")  # of a size that no pool has yet
            await upload(item + more)
        return await upload(item)

    async def hundreds(item):
        for _ in range(0 if item % 4 else 700):
            await gpu.array(frame(item, 1))
        return ready[item]

    async def one_buffer(item):
        await shared.write(frame(item, LARGE))
        return shared

    async def pinned(item):
        host = await gpu.pinned(frame(item).shape, "u4")
        host[:] = item + 1
        return await gpu.array(host)

    async def in_a_task_group(item):
        if item % 3 != 1:
            async with anyio.create_task_group() as group:
                for more in range(2):
                    group.start_soon(upload, item + more)
        return ready[item]

    async def in_a_stream(item):
        async with gpu.stream():
            await gpu.zeros(frame(item).size * 8, "u4")
            return await upload(item)

    for begin in (upload, several, hundreds, one_buffer, pinned, in_a_task_group, in_a_stream):
        digest = await Digest.make(gpu)

        async def stage(item, begin=begin, digest=digest):
            digest.add(await begin(item))
            return await digest.read()

        assert await collect(at_once(range(COUNT)), stage, depth=4) == Digest.expected(), begin
    assert not warnings(logs)


@one_loop
async def test_uploads_under_gather_and_wait_for_keep_the_turn(gpu):
    digest = await Digest.make(gpu)

    async def stage(item):
        both = asyncio.gather(gpu.array(frame(item)), gpu.array(frame(item, 1)))
        digest.add((await asyncio.wait_for(both, 60))[0])
        return await digest.read()

    assert await collect(at_once(range(COUNT)), stage) == Digest.expected()


@pytest.mark.parametrize("wait", ["launch", "stream"])
async def test_a_stage_may_await_its_launch_before_it_reads_the_state(gpu, wait):
    digest, spin = await Digest.make(gpu), await kernels.kernel(gpu, "spin")

    async def stage(item):
        x = await gpu.array(frame(item, 1))
        async with gpu.stream():
            spin(1, digest.scratch, 1000)
            task = digest.add(x)
            if wait == "launch":
                await task
        return await digest.read()

    digest.scratch = await gpu.zeros(1, "u4")
    assert await collect(at_once(range(COUNT)), stage) == Digest.expected()


@pytest.mark.parametrize("wait", ["read", "launch"])
async def test_later_items_upload_while_earlier_ones_wait_for_their_work(gpu, wait):
    digest, uploaded = await Digest.make(gpu), []

    async def stage(item):
        x = await gpu.array(frame(item, LARGE))
        uploaded.append(item)
        task = digest.add(x)
        await (task if wait == "launch" else digest.read())

    async with gpu.stream() as stream:
        gate = kernels.hold(stream)
        digest.state.fill(0)
        async with aiogpu.pipeline(range(3), stage) as results:
            await until(lambda: uploaded == [0, 1, 2])
            gate.open()
            assert len([_ async for _ in results]) == 3
    assert await digest.read() == Digest.expected(3)[-1]


@one_loop
async def test_items_that_share_nothing_begin_while_an_earlier_one_awaits_its_launch(gpu):
    add, begun = await kernels.kernel(gpu, "add"), []

    async def stage(item):
        y = await gpu.zeros(1, "i4")
        begun.append(item)
        if item == 1:
            await add(1, y, 1, 1)

    with frozen(gpu):
        async with aiogpu.pipeline(range(3), stage):
            await until(lambda: begun == [0, 1, 2])


@pytest.mark.parametrize("size", [SMALL, LARGE])
async def test_a_stage_may_come_back_to_the_state_after_a_read(gpu, logs, size):
    digest = await Digest.make(gpu)

    async def stage(item):
        x = await gpu.array(frame(item, 1))
        digest.add(x)
        await big.read()
        if item % 4 == 3:
            await x.read()
            return await digest.read()

    big = await gpu.zeros(size, "u4")
    assert (await collect(at_once(range(COUNT)), stage))[3::4] == Digest.expected()[3::4]
    assert not warnings(logs)


@pytest.mark.parametrize("opening", ["nothing", "a shared input", "a fill between"])
async def test_what_comes_before_the_launch_waits_for_the_last_read_too(gpu, logs, opening):
    big, shared = await gpu.zeros(LARGE, "u4"), await gpu.zeros(1, "u4")

    async def stage(item):
        if opening == "a shared input":
            await shared.write([item])
        else:
            if opening == "a fill between":
                await gpu.zeros(1, "u4")
            shared.fill(item)
        if opening != "nothing":
            await gpu.empty(1, "u4")
        await big.read()
        return int((await shared.read())[0])

    assert await collect(at_once(range(COUNT)), stage) == list(range(COUNT))
    assert not warnings(logs)


@one_loop
async def test_a_ring_of_buffers_is_not_shared_state(gpu):
    add, ring = await kernels.kernel(gpu, "add"), [await gpu.zeros(1, "i4") for _ in range(3)]
    launched = []

    async def stage(item):
        if item == 6:
            holding.enter_context(frozen(gpu))
        add(1, ring[item % 3], 1, 1)
        launched.append(item)
        await ring[item % 3].read()

    with contextlib.ExitStack() as holding:
        async with aiogpu.pipeline(range(9), stage) as results:
            for _ in range(6):
                await anext(results)
            await until(lambda: len(launched) == 9)


@one_loop
async def test_the_second_item_uploads_during_the_first_ones_read(gpu):
    digest, written = await Digest.make(gpu), []

    async def stage(item):
        x = await gpu.empty(SMALL, "u4")
        await x.write(frame(item, SMALL))
        written.append(item)
        digest.add(await gpu.array(frame(item, SMALL)))
        return await digest.read()

    with frozen(gpu):
        async with aiogpu.pipeline(range(2), stage):
            await until(lambda: written == [0, 1])


@pytest.mark.parametrize("pinned", [False, True])
async def test_items_may_read_into_one_host_array(gpu, pinned):
    host = await gpu.pinned(LARGE, "u4") if pinned else np.empty(LARGE, "u4")

    async def stage(item):
        x = await gpu.array(frame(item, LARGE))
        return await x.read(out=host[::-1] if item % 2 else np.frombuffer(host.data, "u4"))

    async def use(result):
        await settle(gpu)
        return np.unique(result).tolist()

    async with aiogpu.pipeline(at_once(range(COUNT)), stage) as results:
        seen = [await use(result) async for result in results]
    assert seen == [[item + 1] for item in range(COUNT)]


@one_loop
async def test_a_late_read_into_a_later_items_result_is_reported(gpu, logs):
    x, host, read = await gpu.zeros(4, "u4"), np.empty(4, "u4"), anyio.Event()

    async def stage(item):
        if not item:
            await read.wait()
        await x.read(out=host)
        read.set()

    await collect(range(2), stage)
    assert [(event["item"], event["overtaken_by"]) for event in warnings(logs)] == [(0, 1)]


@one_loop
async def test_items_that_read_into_their_own_rows_wait_for_nobody(gpu):
    x, rows, ended = await gpu.zeros(4, "u4"), np.ones((3, 4), "u4"), []

    async def stage(item):
        await x.read(out=rows[item])
        ended.append(item)

    async with aiogpu.pipeline(range(3), stage):
        await until(lambda: len(ended) == 3)
    assert not rows.any()


@pytest.mark.parametrize("size", [SMALL, LARGE])
async def test_a_later_item_may_open_the_gate_that_an_upload_waits_for(gpu, size):
    gate, host = aiogpu.Gate(), await gpu.pinned(size, "u4")

    async def stage(item):
        if item == 2:
            gate.open()
        async with gpu.stream() as stream:
            stream.after(gate)
            await (await gpu.empty(size, "u4")).write(host)
        return item

    assert await collect(range(3), stage) == [0, 1, 2]


@one_loop
async def test_an_inner_pipeline_waits_for_the_memory_of_outer_items(selector):
    asked = [anyio.Event() for _ in range(2)]

    async def inner(item):
        if item:
            await asked[0].wait()
            asked[1].set()
        x = await gpu.array(frame(item, LARGE))
        asked[0].set()
        await asked[1].wait()
        return int((await x.read())[0])

    async with aiogpu.open(selector, memory_limit=6 * LARGE) as gpu:
        assert await collect(range(2), lambda item: collect([item], inner)) == [[1], [2]]


@pytest.mark.parametrize("frames", [2, 3], ids=["room for one item", "room for one and a half"])
async def test_items_wait_for_the_memory_of_earlier_ones(selector, frames):
    async with aiogpu.open(selector, memory_limit=frames * 4 * LARGE + 4) as gpu:
        digest = await Digest.make(gpu)

        async def stage(item):
            x, y = await gpu.array(frame(item, LARGE)), await gpu.empty(LARGE, "u4")
            y.copy_from(x)
            digest.add(y)
            return await digest.read()

        assert await collect(at_once(range(COUNT)), stage, depth=4) == Digest.expected()

        kept = []

        async def hoard(item):
            kept.append(await gpu.empty(LARGE, "u4"))

        with pytest.raises(aiogpu.OutOfMemoryError, match="memory_limit"):
            await collect(range(COUNT), hoard)
        assert len(kept) == frames


async def test_a_slow_sources_item_that_finds_no_room_fails(selector):
    async def source():
        for item in range(2):
            await anyio.wait_all_tasks_blocked()
            yield item

    async with aiogpu.open(selector, memory_limit=1000) as gpu:
        with pytest.raises(aiogpu.OutOfMemoryError):
            await collect(source(), lambda item: gpu.empty(600, "u1"))
