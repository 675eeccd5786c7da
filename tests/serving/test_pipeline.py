import asyncio
import contextvars
import itertools
import json
import threading
import weakref

import anyio
import numpy as np
import pytest

import aiogpu
from tests import kernels
from tests.kernels import until

pytestmark = pytest.mark.anyio


async def same(item):
    return item


class Counter:
    """An endless source, of either kind, that notes how far it got and whether it was closed."""

    def __init__(self, kind):
        self.taken, self.closed = 0, False
        self.source = self._plain() if kind == "sync" else self._awaited()

    def _plain(self):
        try:
            for self.taken in itertools.count(1):
                yield self.taken - 1
        finally:
            self.closed = True

    async def _awaited(self):
        try:
            for self.taken in itertools.count(1):
                yield self.taken - 1
        finally:
            await anyio.sleep(0)
            self.closed = True


class Stages:
    """A stage that ends when its item is released."""

    def __init__(self, failing=()):
        self.gates, self.running, self.failing = {}, set(), failing

    async def __call__(self, item):
        self.gates[item] = anyio.Event()
        self.running.add(item)
        try:
            await self.gates[item].wait()
        finally:
            self.running.remove(item)
        if item in self.failing:
            raise KeyError(item)
        return item

    async def release(self, *items):
        for item in items:
            await until(lambda item=item: item in self.gates)
            self.gates[item].set()
            await until(lambda item=item: item not in self.running)


@pytest.fixture(params=["sync", "async"])
def counter(request):
    return Counter(request.param)


@pytest.mark.parametrize("count", [0, 1, 20])
async def test_every_item_comes_out(count):
    async with aiogpu.pipeline(range(count), same) as results:
        assert [item async for item in results] == list(range(count))
        assert [item async for item in results] == []


async def test_results_keep_their_order_and_the_source_is_not_read_ahead(counter):
    stages = Stages()
    async with aiogpu.pipeline(counter.source, stages, depth=3) as results:
        await until(lambda: stages.running == {0, 1, 2})
        await stages.release(2, 1, 0)
        await anyio.wait_all_tasks_blocked()
        assert counter.taken == 3
        assert [await anext(results) for _ in range(3)] == [0, 1, 2]
        await until(lambda: stages.running == {3, 4, 5})
        assert counter.taken == 6


async def test_an_endless_source_holds_a_bounded_number_of_items():
    alive = weakref.WeakValueDictionary()

    def source():
        for index in itertools.count():
            yield alive.setdefault(index, np.array(index))

    async with aiogpu.pipeline(source(), same, depth=3) as results:
        for index in range(200):
            assert await anext(results) == index
            assert len(alive) <= 5


@pytest.mark.parametrize("how", ["break", "error", "cancellation"])
async def test_leaving_stops_the_source_and_the_stages(counter, how):
    stages, raised = Stages(), None
    try:
        with anyio.CancelScope() as scope:
            async with aiogpu.pipeline(counter.source, stages) as results:
                await stages.release(0)
                async for _ in results:
                    await until(lambda: len(stages.running) == 3)
                    if how == "break":
                        break
                    if how == "error":
                        raise KeyError("the body's own")
                    scope.cancel()
    except KeyError as error:  # itself, not in a group
        raised = error
    assert (raised is not None, scope.cancelled_caught) == (how == "error", how == "cancellation")
    assert not stages.running
    assert counter.closed or how == "cancellation"
    await until(lambda: counter.closed)
    assert counter.taken == 4
    with pytest.raises(aiogpu.ClosedError):
        await anext(results)


def test_an_interrupted_cell_leaves_no_task_behind():
    counter, stages = Counter("sync"), Stages()

    async def cell():
        async with aiogpu.pipeline(counter.source, stages) as results:
            await anext(results)

    async def main():
        task = asyncio.ensure_future(cell())
        await until(lambda: len(stages.running) == 3)
        task.cancel()  # what a notebook's kernel does on an interrupt
        await asyncio.wait([task])
        assert task.cancelled()
        assert asyncio.all_tasks() == {asyncio.current_task()}
        await until(lambda: counter.closed)

    asyncio.run(main())


async def test_an_interrupt_inside_a_stage_does_not_wait_for_its_turn():
    async def stage(item):
        if item == 1:
            raise KeyboardInterrupt
        await anyio.sleep_forever()

    with pytest.raises(KeyboardInterrupt):
        async with aiogpu.pipeline(range(5), stage) as results:
            await anext(results)


async def test_a_failed_stage_stops_later_ones_and_is_raised_in_its_place(counter, logs):
    stages = Stages(failing={1})
    async with aiogpu.pipeline(counter.source, stages) as results:
        await until(lambda: len(stages.running) == 3)
        await stages.release(1)
        await until(lambda: stages.running == {0} and counter.closed)
        await stages.release(0)
        assert await anext(results) == 0
        with pytest.raises(KeyError):
            await anext(results)
        assert [item async for item in results] == []
    assert logs == []


async def test_a_failure_that_was_never_taken_is_logged(logs):
    stages = Stages(failing={1})
    async with aiogpu.pipeline(range(2), stages):
        await stages.release(1)
    assert [event["error"] for event in logs] == ["KeyError: 1"]


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_a_failed_source_is_raised_after_its_items(kind):
    def plain():
        yield from (0, 1)
        raise OSError("unplugged")

    async def awaited():
        for item in plain():
            yield item

    seen = []
    with pytest.raises(OSError, match="unplugged"):
        async with aiogpu.pipeline(plain() if kind == "sync" else awaited(), same) as results:
            async for item in results:
                seen.append(item)
    assert seen == [0, 1]


async def test_a_stage_cannot_end_the_results_silently():
    async def stage(item):
        raise StopAsyncIteration

    with pytest.raises(RuntimeError, match="StopAsyncIteration"):
        async with aiogpu.pipeline([1], stage) as results:
            await anext(results, None)


async def test_a_blocked_source_holds_up_neither_results_nor_a_cancellation():
    unblock, threads = threading.Event(), []

    def source():
        try:
            threads.append(threading.current_thread())
            yield 1
            threads.append(threading.current_thread())
            unblock.wait()
            yield 2
        finally:
            threads.append(threading.current_thread())

    with anyio.CancelScope() as scope:
        async with aiogpu.pipeline(source(), same) as results:
            assert await anext(results) == 1
            await until(lambda: len(threads) == 2)
            scope.cancel()
    unblock.set()
    await until(lambda: not threads[0].is_alive())
    assert threads == [threads[0]] * 3


async def test_drop_oldest_keeps_only_the_newest_unstarted_item():
    ended = anyio.Event()

    async def camera():
        for frame in range(10):
            yield frame
        ended.set()

    async with aiogpu.pipeline(camera(), same, depth=2, overflow="drop_oldest") as results:
        await ended.wait()
        assert [frame async for frame in results] == [0, 1, 9]


async def test_drop_oldest_shares_the_loop_with_a_source_that_never_waits(counter):
    async with aiogpu.pipeline(counter.source, same, overflow="drop_oldest") as results:
        await until(lambda: counter.taken > 20)
        frames = [await anext(results) for _ in range(4)]
    assert frames[:3] == [0, 1, 2]
    assert frames[3] >= 19


async def test_stages_see_the_callers_context_but_not_each_others():
    variable = contextvars.ContextVar("variable")
    variable.set("the caller's")

    async def stage(item):
        seen = variable.get()
        variable.set(item)
        return seen

    async with aiogpu.pipeline(range(5), stage) as results:
        assert {seen async for seen in results} == {"the caller's"}


async def test_bad_arguments():
    for name, value in {"source": 3, "stage": None, "depth": 0, "overflow": "drop"}.items():
        with pytest.raises(aiogpu.ArgumentError, match=name):
            aiogpu.pipeline(**{"source": [], "stage": same, name: value})
    with pytest.raises(aiogpu.ArgumentError, match="async function"):
        async with aiogpu.pipeline([1], str) as results:
            await anext(results)


async def test_frames_go_through_a_device(gpu):
    add, size = await kernels.kernel(gpu, "add"), 100_000

    async def stage(frame):
        buffer = await gpu.array(frame)
        add(size, buffer, 7, size)
        return await buffer.read()

    async with aiogpu.pipeline((np.full(size, i, "i4") for i in range(8)), stage) as results:
        assert [set(np.unique(frame)) async for frame in results] == [{i + 7} for i in range(8)]


async def test_each_stage_has_its_own_stream_on_every_device(opencl_gpu, vulkan_gpu):
    devices, gate, tasks = [opencl_gpu, vulkan_gpu], aiogpu.Gate(), {}
    inputs = [await gpu.zeros(4, "i4") for gpu in devices]

    async def stage(item):
        if item < 2:  # its work is stuck behind the gate, and nothing in the stage awaits it
            tasks[item] = (await devices[item].empty(4, "i4")).copy_from(inputs[item])
        else:
            tasks[item] = (await opencl_gpu.empty(4, "i4")).fill(1)

    async with opencl_gpu.stream() as first, vulkan_gpu.stream() as second:
        for stream, buffer in zip((first, second), inputs, strict=True):
            stream.after(gate)
            buffer.fill(1)
        async with aiogpu.pipeline(range(3), stage):
            await until(lambda: len(tasks) == 3 and tasks[2].done())
        statuses = [tasks[item].status for item in range(3)]
        gate.open()
    assert statuses == ["withdrawn", "withdrawn", "done"]


async def test_device_work_that_a_stage_never_awaited_fails_its_item(gpu):
    async def stage(item):
        kernels.broken(gpu)(4, await gpu.zeros(4, "i4"), 1, 4)

    with pytest.raises((aiogpu.BuildError, aiogpu.DependencyError)):
        async with aiogpu.pipeline([0], stage) as results:
            await anext(results)


async def test_stages_have_the_priority_of_the_stream_around_them(opencl_gpu, vulkan_gpu, tmp_path):
    buffers = [await gpu.empty(4, "i4") for gpu in (opencl_gpu, vulkan_gpu)]

    async def stage(buffer):
        buffer.fill(1)

    def rows(trace):
        trace.save(path := tmp_path / "trace.json")
        events = json.loads(path.read_text())["traceEvents"]
        return [event["args"]["name"] for event in events if event["name"] == "thread_name"]

    async with (
        opencl_gpu.trace() as urgent,
        vulkan_gpu.trace() as plain,
        opencl_gpu.stream(priority=5),
        aiogpu.pipeline(buffers, stage) as results,
    ):
        assert len([result async for result in results]) == 2
    assert (rows(urgent), rows(plain)) == (["stream 1 (priority 5)"], ["stream 1"])


async def test_a_source_error_that_is_falsy_does_not_pass_for_the_end():
    class NoFramesError(Exception):
        def __len__(self):
            return 0

    def source():
        yield 1
        raise NoFramesError

    async with aiogpu.pipeline(source(), same) as results:
        assert await anext(results) == 1
        with pytest.raises(NoFramesError):
            await anext(results)


async def test_use_without_async_with_is_explained():
    block = aiogpu.pipeline([1], same)
    advice = r"async with aiogpu\.pipeline"
    with pytest.raises(aiogpu.ArgumentError, match=advice):
        aiter(block)
    with pytest.raises(aiogpu.ArgumentError, match=advice), block:
        pass
    async with block:
        with pytest.raises(aiogpu.Error, match="entered once"):
            await block.__aenter__()
