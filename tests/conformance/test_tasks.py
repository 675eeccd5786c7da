"""Awaiting and withdrawing tasks, and how a failure spreads."""

import asyncio

import anyio
import numpy as np
import pytest

import aiogpu
from tests import kernels
from tests.conformance.core import GatedStreams, both_sizes, failing, frozen, holds, settle
from tests.conftest import LOOPS

pytestmark = pytest.mark.anyio

UNSEEN = "work failed and nothing awaited it"


async def test_a_task_goes_from_pending_to_done_and_stays_there(gpu):
    task = (await gpu.empty(4, "i4")).fill(1)
    assert isinstance(task, aiogpu.Task)
    assert (task.status, task.done()) == ("pending", False)
    with frozen(gpu):
        await kernels.until(lambda: task.status != "pending")
        assert (task.status, task.done(), task.withdraw()) == ("running", False, False)
    assert [await task, await task] == [None, None]
    assert not task.withdraw()
    assert task.status == "done"
    assert "done" in repr(task)


async def test_cancelling_an_await_only_stops_that_waiting(gpu):
    y, woken = await gpu.zeros(4, "i4"), []

    async def wait(task):
        await task
        woken.append(task.status)

    async with anyio.create_task_group() as group, GatedStreams(gpu) as beside:
        task = await beside.queue(lambda: y.fill(1))
        for _ in range(5):
            group.start_soon(wait, task)
        with anyio.move_on_after(0.01) as scope:
            await task
        assert scope.cancelled_caught
        assert (task.status, woken) == ("pending", [])
    assert woken == ["done"] * 5
    assert await holds(y, 1)


async def test_awaiting_an_ended_task_is_a_checkpoint(gpu):
    task = (await gpu.empty(4, "i4")).fill(1)
    await task
    with anyio.CancelScope() as scope:
        scope.cancel()
        await task
    assert scope.cancelled_caught


@pytest.mark.parametrize("anyio_backend", [loop for loop in LOOPS if loop.id != "trio"])
async def test_tasks_programs_and_kernels_work_with_asyncio_itself(gpu):
    y, add = await gpu.zeros(4, "i4"), kernels.unbuilt(gpu, "add")
    program, task = gpu.build(kernels.source(gpu.backend, "add")), add(4, y, 1, 4)
    assert await asyncio.gather(task, program, add, task) == [None, program, add, None]
    assert await asyncio.wait_for(program, 60) is program
    async with gpu.stream() as stream:
        gate = kernels.hold(stream)
        task = add(4, y, 1, 4)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(task, 0.01)
        gate.open()
        await asyncio.wait_for(task, 60)
    assert await holds(y, 2)


async def test_withdrawn_work_did_not_happen(gpu):
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(4, "i4")
    other = await gpu.array(np.ones(4, "i4"))
    with gpu.record() as graph:
        y.fill(1)
    for queue in (
        lambda: add(4, y, 1, 4),
        lambda: kernels.unbuilt(gpu, "add")(4, y, 1, 4),
        lambda: failing(gpu, y),
        lambda: y.fill(1),
        lambda: y.copy_from(other),
        graph.replay,
    ):
        task = queue()
        assert task.withdraw()
        assert (task.status, task.done(), task.withdraw()) == ("withdrawn", True, False)
        with pytest.raises(aiogpu.WithdrawnError):
            await task
        assert await holds(y, 0)
    assert gpu.statistics().launches == 0


async def test_withdrawal_wakes_whoever_waits(gpu):
    y, errors = await gpu.zeros(4, "i4"), []

    async def wait(task):
        with pytest.raises(aiogpu.WithdrawnError) as caught:
            await task
        errors.append(caught.value)

    async with gpu.stream() as stream, anyio.create_task_group() as group:
        kernels.hold(stream)
        task, fence = y.fill(1), stream.fence()
        group.start_soon(wait, task)
        await settle(gpu)
        assert task.withdraw()
        await fence
    assert len(errors) == 1


async def test_work_that_is_needed_or_submitted_stays(gpu):
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(4, "i4")
    first, second, third = [add(4, y, value, 4) for value in (1, 10, 100)]
    assert [task.withdraw() for task in (first, second, third, first, second)] == [
        False,
        False,
        True,
        False,
        True,
    ]
    assert not gpu.fence().withdraw()
    while first.status == "pending":
        await anyio.lowlevel.checkpoint()
    assert not first.withdraw()
    assert await holds(y, 1)


async def test_a_withdrawal_leaves_earlier_work_ahead_of_later_work(gpu):
    y, copy = await gpu.zeros(4, "i4"), await gpu.empty(4, "i4")
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: copy.copy_from(y))
        assert y.fill(1).withdraw()
        y.fill(2)
        await settle(gpu)
    assert await holds(copy, 0)
    assert await holds(y, 2)


@both_sizes
async def test_a_buffer_that_only_withdrawn_work_was_to_fill(gpu, n):
    y, copy = await gpu.empty(n, "i4"), await gpu.empty(n, "i4")
    assert y.fill(1).withdraw()
    for use in (y.read, y[5:6].read, lambda: copy.copy_from(y)):
        with pytest.raises(aiogpu.WithdrawnError):
            await use()
    y[:8].fill(2)
    assert await holds(y[:8], 2)
    with pytest.raises(aiogpu.WithdrawnError):
        await y.read()
    await y[8:].write(np.full(n - 8, 2, "i4"))
    assert await holds(y, 2)


@both_sizes
async def test_dependants_of_a_failure_raise_with_the_first_error(gpu, n):
    blend = await kernels.kernel(gpu, "blend")
    x, y, z, free = [await gpu.zeros(n, "u4") for _ in range(4)]
    origin = failing(gpu, x)
    dependants = [blend(4, x, y, 0, 4), z.copy_from(y), blend(4, free, z, 0, 4)]
    await free.fill(1)
    with pytest.raises(aiogpu.ArgumentError) as first:
        await origin
    for wait in (*dependants, x.read(), y.read(), z[1:2].read()):
        with pytest.raises(aiogpu.DependencyError, match="not a number") as caught:
            await wait
        assert caught.value.__cause__ is first.value
    assert {task.status for task in (origin, *dependants)} == {"failed"}
    assert await holds(free, 1)
    assert gpu.statistics().launches == 0


@both_sizes
@pytest.mark.parametrize("cure", ["write", "fill", "copy_from"])
async def test_a_failed_buffer_works_again_where_it_is_covered(gpu, n, cure):
    y, ones = await gpu.zeros(n, "i4"), await gpu.array(np.ones(n, "i4"))
    values = {"write": np.ones(n - 1, "i4"), "fill": 1, "copy_from": ones[1:]}
    failing(gpu, y)
    await getattr(y[1:], cure)(values[cure])  # queued before the failure is known
    assert await holds(y[1:], 1)
    with pytest.raises(aiogpu.DependencyError):
        await y.read()
    y[:1].fill(1)
    assert await holds(y, 1)


async def test_a_failure_spoils_only_what_it_was_to_write(gpu):
    step = gpu.info.limits.alignment
    x, y = await gpu.zeros(step, "f4"), await gpu.zeros(2 * step, "f4")
    task = kernels.unbuilt(gpu, "axpy")(step, x.readonly(), y[:step], "not a number", step)
    with pytest.raises(aiogpu.ArgumentError):
        await task
    assert await holds(x, 0)
    assert await holds(y[step:], 0)


async def test_reused_memory_does_not_inherit_a_failure_or_a_withdrawal(gpu):
    with pytest.raises(aiogpu.ArgumentError):
        await failing(gpu, await gpu.empty(4, "i4"))
    assert (await gpu.empty(4, "i4")).fill(1).withdraw()
    for buffer in [await gpu.empty(4, "i4") for _ in range(3)]:
        assert (await buffer.read()).shape == (4,)


async def test_a_failed_build_fails_its_launches_and_their_dependants(gpu):
    y, copy = await gpu.zeros(4, "i4"), await gpu.zeros(4, "i4")
    kernel = kernels.broken(gpu)
    tasks = [kernel(4, y, 1, 4), copy.copy_from(y)]
    with pytest.raises(aiogpu.BuildError, match="no_such_name") as first:
        await kernel
    for task in (*tasks, kernel(4, await gpu.zeros(4, "i4"), 1, 4)):
        with pytest.raises(aiogpu.DependencyError) as caught:
            await task
        assert caught.value.__cause__ is first.value


async def test_a_device_fence_waits_for_earlier_work_of_all_streams(gpu):
    x, y = await gpu.empty(4, "i4"), await gpu.empty(4, "i4")
    await gpu.fence()
    async with GatedStreams(gpu) as earlier, GatedStreams(gpu) as later:
        before = await earlier.queue(lambda: x.fill(1))
        fence = gpu.fence()
        after = await later.queue(lambda: y.fill(1))
        await settle(gpu)
        assert not fence.done()
        earlier.gate.open()
        await fence
        assert (before.status, fence.status, after.status) == ("done", "done", "pending")


async def test_a_failure_that_nobody_sees_is_logged_once_and_raised_at_closing(selector, logs):
    gpu = await aiogpu.open(selector)
    y = await gpu.zeros(4, "i4")
    failing(gpu, y)
    (await gpu.empty(4, "i4")).copy_from(y)
    await gpu.fence()  # raises nothing, and so doesn't count as seeing it
    await kernels.until(lambda: any(event["event"] == UNSEEN for event in logs))
    with pytest.raises(aiogpu.ArgumentError, match="not a number"):
        await gpu.aclose()
    (event,) = [event for event in logs if event["event"] == UNSEEN]
    assert "not a number" in event["error"]


async def test_a_failure_seen_through_a_dependant_is_not_reported_again(selector, logs):
    async with aiogpu.open(selector) as gpu:
        y = await gpu.zeros(4, "i4")
        failing(gpu, y)
        with pytest.raises(aiogpu.DependencyError):
            await y.read()
    assert not [event for event in logs if event["log_level"] == "error"]
