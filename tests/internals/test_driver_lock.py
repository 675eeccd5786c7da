"""A driver like NVIDIA's OpenCL, in which a slow call on one thread blocks the calls of all."""

import contextlib
import threading

import anyio
import pytest

import aiogpu
from aiogpu._backends.opencl import context as opencl
from aiogpu._backends.opencl.quirks import Quirks
from tests import kernels
from tests.conformance.core import holds
from tests.conftest import SELECTORS

pytestmark = [pytest.mark.anyio, pytest.mark.backends("opencl")]


class Watched:
    """Stands in for the functions that the loop calls, and notes their names."""

    def __init__(self, functions):
        self._functions = functions
        self.calls = []

    def __getattr__(self, name):
        self.calls.append(name)
        return getattr(self._functions, name)


@pytest.fixture
async def gpu(monkeypatch, anyio_backend):
    monkeypatch.setattr(opencl, "quirks_of", lambda _: Quirks(waits_spin=True, one_lock=True))
    async with aiogpu.open(SELECTORS["opencl"]) as device:
        yield device


@contextlib.asynccontextmanager
async def stuck_in(gpu, method):
    """Holds a thread inside the backend's `load` or `allocate`. The loop must keep out."""
    backend = gpu._engine.backend
    real, watched = getattr(backend, method), Watched(backend.context.quick)
    entered, leave = threading.Event(), threading.Event()

    def slow(*arguments):
        entered.set()
        leave.wait(60)
        return real(*arguments)

    async def cause():
        with contextlib.suppress(aiogpu.ClosedError):
            await (kernels.kernel(gpu, "add") if method == "load" else gpu.empty(1 << 20, "u1"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, method, slow)
        async with anyio.create_task_group() as group:
            group.start_soon(cause)
            try:
                await kernels.until(entered.is_set)
                patch.setattr(backend.context, "quick", watched)
                yield
                assert watched.calls == []
            finally:
                leave.set()


@pytest.mark.parametrize("method", ["load", "allocate"])
async def test_work_pauses_during_a_slow_call_and_resumes_by_itself(gpu, method):
    # The whole build must end, or the next would join it and load nothing.
    add = (await gpu.build(kernels.source("opencl", "add"))).add
    y = await gpu.zeros(64, "i4")
    await gpu.fence()
    async with stuck_in(gpu, method):
        with gpu.record() as graph:
            add(64, y, 1000, 64)
        tasks = [add(64, y, 1, 64) for _ in range(300)]
        with anyio.move_on_after(0.02):
            await tasks[-1]
        assert {task.status for task in tasks} == {"pending"}
        assert tasks[-1].withdraw()
        replay = graph.replay()
        await anyio.sleep(0.01)
    await kernels.until(replay.done)
    assert await holds(y, 1299)


async def test_a_lone_request_waits_for_the_slow_call_too(gpu):
    y = await gpu.zeros(64, "i4")
    await gpu.fence()
    async with stuck_in(gpu, "allocate"):
        await anyio.sleep(0.01)
        task = y.fill(7)
        with anyio.move_on_after(0.02) as scope:
            await y.read()
        assert scope.cancelled_caught
    await task
    assert await holds(y, 7)


async def test_work_that_ends_during_a_slow_call_is_noticed_after_it(gpu):
    backend = gpu._engine.backend
    y = await gpu.zeros(64, "i4")
    await gpu.fence()
    real, ended = backend.wait, threading.Event()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "poll", lambda ticket: False)
        patch.setattr(backend, "wait", lambda *arguments: ended.wait(60) and real(*arguments))
        task = y.fill(7)
        await kernels.until(lambda: task.status == "running")
        async with stuck_in(gpu, "allocate"):
            patch.undo()
            ended.set()
            await anyio.sleep(0.02)
    await kernels.until(task.done)
    assert await holds(y, 7)


async def test_leaving_by_an_exception_does_not_wait_for_a_slow_call(gpu):
    y = await gpu.zeros(64, "i4")
    await gpu.fence()
    async with stuck_in(gpu, "allocate"):
        task = y.fill(7)
        with anyio.fail_after(30):
            await gpu.__aexit__(ZeroDivisionError, ZeroDivisionError(), None)
        assert task.status == "withdrawn"
    await kernels.until(gpu._engine.driver.stopped.is_set)
