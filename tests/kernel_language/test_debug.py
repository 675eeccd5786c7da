"""`debug=True`."""

import numpy as np
import pytest

import aiogpu
from aiogpu import lang

pytestmark = pytest.mark.anyio


@aiogpu.kernel(debug=True)
def move(source, target, offset):
    i = lang.index()
    target[i + offset] = read(source, i)


def read(array, i):
    return array[0, i]


async def buffers(gpu):
    return await gpu.array(np.float32([[1, 2, 3, 4]])), await gpu.zeros(12, "f4")


async def test_a_store_out_of_range_touches_nothing(gpu):
    source, whole = await buffers(gpu)
    for offset, index in [(1, 4), (-1, -1)]:  # while it builds, and once it is built
        task = move(4, source, whole[4:8], offset)
        with pytest.raises(IndexError) as caught:
            await task
        assert isinstance(caught.value, aiogpu.Error) and task.status == "failed"
        assert f"index {index} is out of range for axis 0 of 'target', whose length is 4" in str(
            caught.value
        )
        assert "test_debug.py:15\n    target[i + offset] = read(source, i)" in str(caught.value)
        assert not (await whole[:4].read()).any() and not (await whole[8:].read()).any()
        assert (await source.read()).tolist() == [[1, 2, 3, 4]]
        with pytest.raises(aiogpu.DependencyError):
            await whole.read()
        whole.fill(0)
    await move(4, source, whole, offset=1)
    assert (await whole.read())[:6].tolist() == [0, 1, 2, 3, 4, 0]


async def test_the_line_is_the_helpers_own(gpu):
    source, target = await buffers(gpu)
    with pytest.raises(IndexError, match=r"axis 1 of 'source'.*py:19\n    return array\[0, i\]"):
        await move(5, source, target, 0)


async def test_only_the_bad_one_of_many_launches_fails(gpu):
    source, targets = (await buffers(gpu))[0], await gpu.zeros((1500, 64), "f4")
    tasks = [move(4, source, targets[at], 61 * (at == 200)) for at in range(1500)]
    with pytest.raises(IndexError):
        await tasks[200]
    await gpu.fence()
    assert [at for at, task in enumerate(tasks) if task.status != "done"] == [200]


async def test_a_replay_fails_and_the_next_does_not(gpu):
    source, target = await buffers(gpu)
    with gpu.record() as graph:
        move(4, source, target, aiogpu.Slot("offset", 0))
    await graph.replay()
    with pytest.raises(IndexError, match="index 12"):
        await graph.replay(offset=9)
    target.fill(0)
    await graph.replay(offset=8)
    assert (await target.read())[8:].tolist() == [1, 2, 3, 4]


async def test_a_graph_with_more_launches_than_slots_names_the_right_one(gpu):
    @aiogpu.kernel(debug=True)
    def clear(target):
        target[0] = 0

    source, target = await buffers(gpu)
    with gpu.record() as graph:
        for _ in range(1024):
            clear(1, target)
        move(5, source, target, 0)
    with pytest.raises(IndexError, match="move: index 4 is out of range for axis 1 of 'source'"):
        await graph.replay()


async def test_an_index_into_a_tuple_is_checked(gpu):
    weights = (1, 2, 3)

    @aiogpu.kernel(debug=True)
    def pick(out, at):
        out[0] = weights[at]

    out = await gpu.zeros(1, "i4")
    pick(1, out, 2)
    assert (await out.read()).tolist() == [3]
    with pytest.raises(IndexError, match="index 3 is out of range for axis 0 of 'weights'"):
        await pick(1, out, 3)


async def test_shared_arrays_atomics_wide_indices_and_endless_searches(gpu):
    @aiogpu.kernel(debug=True)
    def stray(counts, which, far):
        tile = lang.shared(4, np.int32)
        if which == 0:
            tile[4] = 1
        elif which == 1:
            lang.atomic_add(counts, far, 1)
        else:
            i = 0
            while counts[i] == 0:
                i += 1

    for which, message in enumerate(["4 .* 'tile'", "4294967296 .* 'counts'", "2 .* 'counts'"]):
        with pytest.raises(IndexError, match=f"index {message}"):
            await stray(1, await gpu.zeros(2, "i4"), which, np.int64(2**32))


async def test_it_is_withdrawn_whole_and_waited_for_at_the_close(selector):
    with pytest.raises(IndexError):
        async with aiogpu.open(selector) as gpu:
            source, target = await buffers(gpu)
            assert move(4, source, target, 0).withdraw()
            assert not (await target.read()).any()
            move(4, source, target, 100)
