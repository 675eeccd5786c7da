"""Streams: which is current, leaving one, fences, `after` and priorities."""

import contextlib
import threading

import anyio
import numpy as np
import pytest

import aiogpu
from aiogpu import _testing
from tests import kernels
from tests.conformance.core import (
    LARGE,
    GatedStreams,
    both_sizes,
    failing,
    frozen,
    holds,
    one_loop,
    other_backend,
    settle,
)

pytestmark = pytest.mark.anyio


class Abort(Exception):
    pass


async def buffers(gpu, count):
    made = [await gpu.zeros(4, "i4") for _ in range(count)]
    await gpu.fence()
    return made


def statuses(*tasks):
    return [task.status for task in tasks]


async def test_leaving_waits_for_its_own_work_alone(gpu):
    x, y = await buffers(gpu, 2)
    async with GatedStreams(gpu) as beside:
        other = await beside.queue(lambda: x.fill(1))
        async with gpu.stream():
            own = y.fill(1)
        assert statuses(own, other) == ["done", "pending"]


async def test_a_stream_is_current_for_the_tasks_that_it_starts_and_no_others(gpu):
    x, y, z = await buffers(gpu, 3)
    entered, tasks = anyio.Event(), {}

    async def queue(name, buffer):
        await entered.wait()
        tasks[name] = buffer.fill(1)

    async with anyio.create_task_group() as group:
        group.start_soon(queue, "outsider", x)
        async with gpu.stream() as stream:
            gate = kernels.hold(stream)
            group.start_soon(queue, "child", y)
            entered.set()
            await kernels.until(lambda: len(tasks) == 2)
            await tasks["outsider"]
            async with gpu.stream():
                await z.fill(1)
            again = z.fill(2)
            await settle(gpu)
            assert statuses(tasks["child"], again) == ["pending"] * 2
            gate.open()


async def test_a_stream_of_one_device_is_not_current_on_another(gpu, selector):
    async with aiogpu.open(selector) as other, gpu.stream() as stream:
        kernels.hold(stream)
        y = await other.zeros(4, "i4")
        y.fill(1)
        assert await holds(y, 1)


async def test_tasks_that_outlive_a_stream_use_the_nearest_open_one(gpu):
    x, y = await buffers(gpu, 2)
    left, tasks = [anyio.Event(), anyio.Event()], []

    async def queue():
        for event, buffer in zip(left, (x, y), strict=True):
            await event.wait()
            tasks.append(buffer.fill(1))

    async with anyio.create_task_group() as group:
        with contextlib.suppress(Abort):
            async with gpu.stream() as outer:
                kernels.hold(outer)
                async with gpu.stream(), gpu.stream():
                    group.start_soon(queue)
                left[0].set()
                await kernels.until(lambda: tasks)
                raise Abort
        left[1].set()
    await tasks[1]
    assert statuses(*tasks) == ["withdrawn", "done"]


async def test_leaving_raises_the_first_unseen_failure_and_logs_the_rest(gpu, logs):
    seen, first, second, fine = await buffers(gpu, 4)
    with pytest.raises(aiogpu.ArgumentError, match="not a number"):
        async with gpu.stream():
            with pytest.raises(aiogpu.ArgumentError, match="missing"):
                await kernels.unbuilt(gpu, "add")(4, seen)
            failing(gpu, first)
            kernels.unbuilt(gpu, "add")(4, second, 2**40, 4)
            last = fine.fill(1)
    assert last.status == "done"
    (event,) = [event for event in logs if event["log_level"] == "error"]
    assert "out of its range" in event["error"]


async def test_a_fence_covers_earlier_work_and_raises_a_failure_once(gpu):
    x, y = await buffers(gpu, 2)
    async with gpu.stream() as stream:
        empty = stream.fence()
        x.fill(1)
        clean = stream.fence()
        failing(gpu, y)
        dirty = stream.fence()
        gate = kernels.hold(stream)
        later = x.fill(2)
        await kernels.until(dirty.done)
        await empty
        await clean
        for _ in range(2):
            with pytest.raises(aiogpu.ArgumentError):
                await dirty
        assert statuses(clean, dirty, later) == ["done", "failed", "pending"]
        gate.open()
        await stream.fence()


async def test_a_failure_in_one_stream_reaches_another_only_through_buffers(gpu):
    x, y, z = await buffers(gpu, 3)
    with pytest.raises(aiogpu.DependencyError) as caught:
        async with gpu.stream():
            origin = failing(gpu, x)
            async with gpu.stream():
                z.fill(1)
            async with gpu.stream():
                y.copy_from(x)
    assert isinstance(caught.value.__cause__, aiogpu.ArgumentError)
    assert origin.status == "failed"


@pytest.mark.parametrize("how", ["exception", "cancellation", "cancelled while leaving"])
async def test_leaving_early_returns_at_once_and_withdraws_the_tail(gpu, how):
    add, (y,) = await kernels.kernel(gpu, "add"), await buffers(gpu, 1)
    with contextlib.suppress(Abort), anyio.CancelScope() as scope:
        async with gpu.stream() as stream:
            await add(4, y, 1, 4)
            kernels.hold(stream)
            tail = [add(4, y, 10, 4) for _ in range(300)]
            if how == "exception":
                raise Abort
            scope.cancel()
            if how == "cancellation":
                await anyio.sleep_forever()
    assert set(statuses(*tail)) == {"withdrawn"}
    assert await holds(y, 1)


async def test_the_tail_begins_after_what_another_stream_needs(gpu):
    unrelated, needed, spare, copy = await buffers(gpu, 4)
    async with GatedStreams(gpu) as beside:
        with contextlib.suppress(Abort):
            async with gpu.stream() as stream:
                gate = kernels.hold(stream)
                tasks = [unrelated.fill(1), needed.fill(1), spare.fill(1)]
                await beside.queue(lambda: copy.copy_from(needed))
                raise Abort
        left = statuses(*tasks)
        gate.open()
    assert left == ["pending", "pending", "withdrawn"]
    assert await holds(copy, 1)


async def test_a_stream_that_waits_for_its_own_task_still_withdraws_it(gpu):
    x, y = await buffers(gpu, 2)
    with contextlib.suppress(Abort):
        async with gpu.stream() as stream:
            first = x.fill(1)
            stream.after(first)
            second = y.fill(1)
            raise Abort
    assert statuses(first, second) == ["withdrawn"] * 2


@both_sizes
async def test_uploads_that_have_returned_are_never_withdrawn(gpu, n):
    written, spare = await gpu.zeros(n, "i4"), await gpu.zeros(n, "i4")
    await (await gpu.empty(n, "i4")).fill(7)  # for `zeros` to reuse
    with contextlib.suppress(Abort):
        async with gpu.stream() as stream:
            gate = kernels.hold(stream)
            zeros, ones = await gpu.zeros(n, "i4"), await gpu.array(np.ones(n, "i4"))
            task = spare.fill(1)
            await written.write(np.full(n, 2, "i4"))
            raise Abort
    gate.open()
    assert task.status == "withdrawn"
    for buffer, value in ((spare, 0), (zeros, 0), (ones, 1), (written, 2)):
        assert await holds(buffer, value)


@one_loop
@both_sizes
async def test_an_upload_that_has_run_does_not_end_the_tail(gpu, n):
    x = await gpu.zeros(1, "i4")
    with contextlib.suppress(Abort):
        async with gpu.stream() as stream:
            kernels.hold(stream)
            task = x.fill(1)
            ones = await gpu.array(np.ones(n, "i4"))
            await settle(gpu)
            raise Abort
    assert task.status == "withdrawn"
    assert await holds(ones, 1)


@both_sizes
async def test_a_tail_is_withdrawn_from_between_its_writes(gpu, n):
    source, total = await gpu.zeros(n, "i4"), await gpu.zeros(n, "i4")
    tasks = []
    with contextlib.suppress(Abort):
        async with gpu.stream() as stream:
            kernels.hold(stream)  # for good: the writes must not go on waiting for it
            for value in (1, 2, 3):
                await source.write(np.full(n, value, "i4"))
                tasks.append(total.copy_from(source))
            raise Abort
    assert {task.status for task in tasks} == {"withdrawn"}
    assert await holds(source, 3)
    assert await holds(total, 0)


@one_loop
@both_sizes
async def test_a_write_behind_withdrawn_work_follows_what_that_followed(gpu, n):
    x, before = await gpu.array(np.ones(n, "i4")), await gpu.zeros(n, "i4")
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: before.copy_from(x))
        with contextlib.suppress(Abort):
            async with gpu.stream():
                task = x.fill(2)
                await x.write(np.full(n, 3, "i4"))
                raise Abort
        assert task.status == "withdrawn"
        await settle(gpu)
        assert gpu.statistics().queued == 2
    assert await holds(before, 1)
    assert await holds(x, 3)


@one_loop
async def test_a_withdrawn_transfer_does_not_start_when_its_gate_is_given_up(gpu):
    x, other = await gpu.zeros(LARGE, "i4"), await gpu.zeros(1, "i4")
    host = await gpu.pinned(LARGE, "i4")
    host[:] = 7
    await gpu.fence()

    async def write():
        with pytest.raises(aiogpu.WithdrawnError):
            await x.write(host)

    async with anyio.create_task_group() as group:
        with contextlib.suppress(Abort), frozen(gpu):
            async with gpu.stream() as stream:
                other.fill(1)
                kernels.hold(stream)
                group.start_soon(write)
                await kernels.until(
                    lambda: ((now := gpu.statistics()).queued, now.in_flight) == (1, 1)
                )
                raise Abort
    await settle(gpu)
    assert await holds(x, 0)


@both_sizes
async def test_a_write_goes_on_when_a_gate_that_held_nothing_else_opens(gpu, n):
    (x, copy), y = await buffers(gpu, 2), await gpu.zeros(n, "i4")
    async with GatedStreams(gpu) as beside:
        with contextlib.suppress(Abort):
            async with gpu.stream() as stream:
                gate = kernels.hold(stream)
                needed = x.fill(1)
                needy = await beside.queue(lambda: copy.copy_from(x))
                await y.write(np.ones(n, "i4"))
                await y[:1].write([2])
                raise Abort
        assert needy.withdraw() and needed.withdraw()
    await kernels.until(lambda: _testing.activity(gpu).asleep)
    gate.open()
    await kernels.until(lambda: not gpu.statistics().queued)
    assert (await y[:2].read()).tolist() == [2, 1]


async def test_after_holds_later_work_and_what_needs_its_buffers(gpu):
    x, y, z = await buffers(gpu, 3)
    first, second, opened = aiogpu.Gate(), aiogpu.Gate(), aiogpu.Gate()
    opened.open()
    async with gpu.stream() as stream:
        earlier = x.fill(1)
        stream.after()
        stream.after(opened, earlier)
        await x.fill(2)
        stream.after(first)
        stream.after(second, opened)
        held = y.fill(3)
        async with gpu.stream(priority=9):
            needy = z.copy_from(y)  # order outranks its priority
            await x.fill(4)
            second.open()
            await settle(gpu)
            assert statuses(held, needy) == ["pending"] * 2
            await anyio.to_thread.run_sync(first.open)
    assert await holds(z, 3)


@pytest.mark.backends("opencl", "vulkan")
async def test_after_a_task_of_this_or_another_device(gpu):
    async with aiogpu.open(other_backend(gpu)) as other:
        for device in (gpu, other):
            (x,), (y,) = await buffers(device, 1), await buffers(gpu, 1)
            async with GatedStreams(device) as beside, gpu.stream() as stream:
                awaited = await beside.queue(lambda x=x: x.fill(1))
                stream.after(awaited, device.fence())
                task = y.fill(1)
                await settle(gpu)
                assert task.status == "pending"
                assert not awaited.withdraw()
                beside.gate.open()
                await task
                assert awaited.status == "done"


async def test_after_a_program(gpu):
    (y,) = await buffers(gpu, 1)
    async with gpu.stream() as stream:
        program = gpu.build(kernels.source(gpu.backend, "add"))
        stream.after(program)
        assert not program.withdraw()
        await y.fill(1)
        assert program.status == "done"


@both_sizes
async def test_after_something_that_fails_or_was_withdrawn(gpu, n):
    def withdrawn(buffer):
        task = buffer.fill(1)
        task.withdraw()
        return task

    for make, cause in [
        (lambda buffer: failing(gpu, buffer), aiogpu.ArgumentError),
        (withdrawn, aiogpu.WithdrawnError),
    ]:
        x, y = await gpu.zeros(4, "i4"), await gpu.zeros(n, "i4")
        async with gpu.stream() as stream:
            stream.after(make(x))
            for use in (y.read, lambda y=y: y.fill(1)):
                with pytest.raises(aiogpu.DependencyError) as caught:
                    await use()
                assert isinstance(caught.value.__cause__, cause)


async def test_a_long_chain_of_afters(gpu):
    add, (y,) = await kernels.kernel(gpu, "add"), await buffers(gpu, 1)
    async with gpu.stream() as stream:
        gate = kernels.hold(stream)
        for _ in range(1500):  # more than Python's recursion limit
            stream.after()
        add(4, y, 1, 4)
        gate.open()
    assert await holds(y, 1)


@one_loop
async def test_misuse(gpu):
    for priority in (1.5, "high", None, True):
        with pytest.raises(aiogpu.ArgumentError, match="priority"):
            gpu.stream(priority)
    (y,) = await buffers(gpu, 1)
    async with gpu.stream(np.int8(-2)) as stream:
        assert stream.priority == -2
        for thing in (None, anyio.Event(), y, [aiogpu.Gate()], stream):
            with pytest.raises(aiogpu.ArgumentError, match="after"):
                stream.after(aiogpu.Gate(), thing)
        await y.fill(1)  # the gates of the refused calls hold nothing
    with pytest.raises(aiogpu.ClosedError, match="left"):
        stream.after(aiogpu.Gate())
    with pytest.raises(aiogpu.Error, match="once"):
        await stream.__aenter__()
    await stream.fence()


@pytest.mark.parametrize("needs", ["nothing", "a buffer", "a task"])
async def test_urgent_work_and_what_it_needs_overtake_a_backlog(gpu, needs):
    add, (busy, x, y, z) = await kernels.kernel(gpu, "add"), await buffers(gpu, 4)
    async with gpu.stream() as lesser, contextlib.AsyncExitStack() as stack:
        with frozen(gpu):
            # More than the driver is ever given at once.
            backlog = [add(4, busy, 1, 4) for _ in range(2 * _testing.sizes(gpu).window)]
            idle, needed = z.fill(1), x.fill(1)
            await kernels.until(lambda: backlog[0].status == "running")
            stream = await stack.enter_async_context(gpu.stream(priority=lesser.priority + 1))
            if needs == "a task":
                stream.after(needed)
            urgent = y.copy_from(x) if needs == "a buffer" else y.fill(1)
            first = needed if needs == "a task" else urgent
            await kernels.until(lambda: first.status == "running")
            assert statuses(backlog[-1], idle) == ["pending"] * 2
            assert needed.status == ("pending" if needs == "nothing" else "running")
    assert await holds(y, 1)
    assert await holds(busy, len(backlog))


async def test_200_streams_take_a_handful_of_submissions_and_no_thread(gpu):
    add = await kernels.kernel(gpu, "add")
    threads, seen, submissions = set(threading.enumerate()), set(), []

    async def request(value):
        async with gpu.stream():
            y = await gpu.array(np.full(64, value, "i4"))
            add(64, y, 1, 64)
            assert await holds(y, value + 1)
            seen.update(threading.enumerate())

    # Batches are small until the kernel has been timed, and whenever the machine makes it slow.
    while len(submissions) < 30 and min(submissions, default=200) > 8:
        before = gpu.statistics().submissions
        async with anyio.create_task_group() as group:
            for value in range(200):
                group.start_soon(request, value)
        submissions.append(gpu.statistics().submissions - before)
    assert min(submissions) <= 8, submissions
    assert seen <= threads
