"""Iterative work, which the runtime may replay from a recording. Nothing must be able to tell."""

import contextlib

import pytest

import aiogpu
from tests import kernels
from tests.conformance.core import GatedStreams, failing, holds, one_loop, settle

pytestmark = pytest.mark.anyio

COUNT = 40


@pytest.fixture
async def iterate(gpu):
    add = await kernels.kernel(gpu, "add")
    return lambda y, count=COUNT, value=1: [add(64, y, value, 64) for _ in range(count)]


@pytest.fixture
async def y(gpu, iterate):
    """A buffer of zeros, on which the same launches have run many times."""
    buffer = await gpu.zeros(64, "i4")
    for _ in range(12):
        await iterate(buffer)[-1]
    await buffer.fill(0)
    return buffer


@one_loop
@pytest.mark.parametrize("count", [19, 20, 21, 68, 69, 100, 128, 129, 700])
async def test_every_launch_of_every_round_runs_once(gpu, iterate, count):
    y = await gpu.zeros(64, "i4")
    for _ in range(12):
        tasks = iterate(y, count)
        await tasks[-1]
        assert {task.status for task in tasks} == {"done"}
    assert await holds(y, 12 * count)
    assert gpu.statistics().launches == 12 * count


async def test_a_round_sees_new_contents_values_and_buffers(gpu, iterate, y):
    for start, value in enumerate([1, 1, 2, 1]):
        await y.fill(start)
        await iterate(y, value=value)[-1]
        assert await holds(y, start + COUNT * value)
    y.release()
    for _ in range(2):
        other = await gpu.zeros(64, "i4")
        await iterate(other)[-1]
        assert await holds(other, COUNT)


async def test_launches_are_withdrawn_one_by_one(gpu, iterate, y):
    tasks = iterate(y)
    assert {(task.status, task.done()) for task in tasks} == {("pending", False)}
    assert gpu.statistics().queued == COUNT
    assert [tasks[index].withdraw() for index in (-2, -1, -2, 0)] == [False, True, True, False]
    assert await holds(y, COUNT - 2)


async def test_a_round_is_the_tail_of_a_stream_that_is_left_early(gpu, iterate, y):
    with contextlib.suppress(ZeroDivisionError):
        async with gpu.stream():
            tasks = iterate(y)
            raise ZeroDivisionError
    assert {task.status for task in tasks} == {"withdrawn"}
    assert await holds(y, 0)


async def test_a_round_waits_for_held_work_and_comes_before_fences(gpu, iterate, y):
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: y.fill(100))
        tasks, fence = iterate(y), gpu.fence()
        await settle(gpu)
        assert {task.status for task in (*tasks, fence)} == {"pending"}
    await fence
    assert tasks[-1].done()
    assert await holds(y, 100 + COUNT)


async def test_a_round_on_a_failed_buffer_fails(gpu, iterate, y):
    with pytest.raises(aiogpu.ArgumentError):
        await failing(gpu, y)
    for task in reversed(iterate(y)):
        with pytest.raises(aiogpu.DependencyError):
            await task


async def test_a_round_keeps_a_buffer_that_is_dropped_meanwhile(gpu, iterate, y):
    tasks = iterate(y)
    y.release()
    other = await gpu.zeros(64, "i4")
    await tasks[-1]
    assert await holds(other, 0)
    assert gpu.statistics().bytes_in_use == other.nbytes
