"""`in_order` restores the order of items that overtake each other, and its lack is reported."""

import anyio
import pytest

import aiogpu
from tests import kernels
from tests.conformance.core import one_loop
from tests.kernels import until
from tests.serving.stages import COUNT, Digest, at_once, collect, frame, warnings

pytestmark = pytest.mark.anyio


class Reversed:
    """Lets the items of each group of three go on last first."""

    def __init__(self):
        self._arrived = [anyio.Event() for _ in range(COUNT)]

    async def __call__(self, item):
        if item % 3 != 2:
            await self._arrived[item + 1].wait()
        self._arrived[item].set()


async def test_in_order_admits_one_item_at_a_time_in_the_sources_order():
    overtake, passes = Reversed(), []

    async def stage(item):
        await overtake(item)
        if item in (1, 6):
            return
        for block in range(1 if item == 3 else 2):
            async with aiogpu.in_order():
                passes.append((block, item))
                for _ in range(20):
                    await anyio.lowlevel.checkpoint()
                passes.append((block, item))

    await collect(range(COUNT), stage)
    for block, absent in enumerate([{1, 6}, {1, 3, 6}]):
        expected = [item for item in range(COUNT) if item not in absent for _ in range(2)]
        assert [item for which, item in passes if which == block] == expected


async def test_a_second_block_does_not_hold_up_the_first():
    entered = anyio.Event()

    async def stage(item):
        async with aiogpu.in_order():
            if item:
                entered.set()
        async with aiogpu.in_order():
            await entered.wait()
        return item

    assert await collect(range(2), stage) == [0, 1]


async def test_an_item_that_gives_up_waiting_lets_nobody_overtake():
    passes, go, stay = [], anyio.Event(), anyio.Event()

    async def stage(item):
        if item == 0:
            await go.wait()
        with anyio.CancelScope() as scope:
            if item == 1:
                scope.cancel()
            async with aiogpu.in_order():
                passes.append(item)
        if item == 1:
            await stay.wait()

    async with aiogpu.pipeline(at_once(range(3)), stage):
        await anyio.wait_all_tasks_blocked()
        assert passes == []
        go.set()
        await until(lambda: passes == [0, 2])


async def test_no_item_follows_a_failed_one_through_a_block():
    overtake, passes = Reversed(), []

    async def stage(item):
        await overtake(item)
        async with aiogpu.in_order():
            passes.append(item)
            if item == 1:
                raise KeyError(item)

    with pytest.raises(KeyError):
        await collect(range(3), stage)
    assert passes == [0, 1]


async def test_in_order_belongs_to_the_nearest_pipeline_and_does_nothing_outside_one():
    overtake, passes = Reversed(), []

    async def inner(item):
        async with aiogpu.in_order():
            passes.append(item)

    async def outer(item):
        await overtake(item)
        await collect([item], inner)

    await inner("outside")
    await collect(range(3), outer)
    assert sorted(passes[1:]) == [0, 1, 2]
    with pytest.raises(aiogpu.ArgumentError, match=r"`async with aiogpu\.in_order\(\):`"):
        await aiogpu.in_order()


@one_loop
async def test_shared_bytes_that_are_used_out_of_order_are_reported_once(gpu, logs):
    add, state = await kernels.kernel(gpu, "add"), await gpu.zeros(4, "i4")
    with gpu.record() as graph:
        add(4, state, 1, 4)

    async def write_or_read(item):
        await (state.read() if item % 3 == 0 else state[3:].write([item]))

    uses = [
        lambda item: add(4, state, 1, 4),
        lambda item: kernels.unbuilt(gpu, "add")(4, state, 1, 4),
        lambda item: graph.replay(),
        lambda item: state[item % 3 : item % 3 + 2].fill(0),
        write_or_read,
    ]
    for use in uses:

        async def stage(item, use=use, overtake=Reversed()):  # noqa: B008
            await overtake(item)
            await use(item)

        logs.clear()
        await collect(range(6), stage)
        (warning,) = warnings(logs)
        assert "in_order" in warning["cure"] and warning["item"] < warning["overtaken_by"]


@one_loop
async def test_items_that_overtake_harmlessly_are_not_reported(gpu, logs):
    digest, overtake = await Digest.make(gpu), Reversed()
    table, rows = await gpu.array(frame(0, 1)), await gpu.zeros(COUNT, "u4")

    async def stage(item):
        await overtake(item)
        own = await gpu.zeros(1, "u4")  # memory that other items have had
        digest.blend(1, table, own, item, 1)
        kernels.unbuilt(gpu, "blend")(1, table, await gpu.zeros(1, "u4"), item, 1)
        rows[item : item + 1].copy_from(own)
        await gpu.fence()
        async with aiogpu.in_order():
            digest.add(own)
            return await digest.read()

    assert await collect(range(COUNT), stage) == Digest.expected()
    assert not warnings(logs)
