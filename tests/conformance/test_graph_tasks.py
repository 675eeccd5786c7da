"""Work from tasks other than the one that records a graph."""

import anyio
import pytest

import aiogpu
from tests import kernels
from tests.conformance.core import holds

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("work", ["launch", "fill", "stream"])
async def test_a_recording_left_empty_by_a_child_task_raises(gpu, logs, work):
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(1, "i4")

    async def child():
        if work == "stream":
            async with gpu.stream():
                add(1, y, 1, 1)
        else:
            await (add(1, y, 1, 1) if work == "launch" else y.fill(1))

    async def record():
        with graph:
            async with anyio.create_task_group() as group:
                group.start_soon(child)

    graph = gpu.record()
    with pytest.raises(aiogpu.Error, match=r"graph is empty.*other tasks"):
        await record()
    with pytest.raises(aiogpu.Error, match="not recorded"):
        graph.replay()
    assert ["began inside a recording" in event["event"] for event in warnings(logs)] == [True]
    assert await holds(y, 1)


async def test_only_tasks_that_began_inside_a_recording_are_warned_of(gpu, logs):
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(1, "i4")
    go, done = anyio.Event(), anyio.Event()

    async def other(amount):
        await go.wait()
        add(1, y, amount, 1)
        add(1, y, amount, 1)
        done.set()

    async with anyio.create_task_group() as group:
        group.start_soon(other, 1)
        with gpu.record() as empty:
            go.set()
            await done.wait()
        empty.replay()
        assert not warnings(logs)
        with gpu.record() as graph:
            add(1, y, 100, 1)
            group.start_soon(other, 10)  # which runs only after the block
    graph.replay()
    assert len(warnings(logs)) == 1
    assert await holds(y, 122)


def warnings(logs):
    return [event for event in logs if event["log_level"] == "warning"]
