"""A driver call that blocks, as NVIDIA's do while another thread loads a program, holds up only the
player's thread."""

import contextlib
import threading

import anyio
import pytest

from aiogpu._testing import Calls
from tests import kernels
from tests.conformance.core import holds

pytestmark = pytest.mark.anyio


@contextlib.asynccontextmanager
async def stuck(hooks, y):
    """Holds the player inside the driver, with a fill of `y` by 7."""
    entered, leave = threading.Event(), threading.Event()

    def slow(real, *arguments):
        entered.set()
        leave.wait(60)
        return real(*arguments)

    hooks.update(dict.fromkeys(Calls.FLUSH, slow))
    try:
        task = y.fill(7)
        await kernels.until(entered.is_set)
        yield task
    finally:
        leave.set()


async def test_the_loop_goes_on_and_work_resumes_by_itself(hooks, gpu):
    add, y = await kernels.kernel(gpu, "add"), await gpu.empty(64, "i4")
    async with stuck(hooks, y):
        with gpu.record() as graph:
            add(64, y, 1000, 64)
        tasks = [add(64, y, 1, 64) for _ in range(300)]
        assert tasks[-1].withdraw()
        replay = graph.replay()
        with anyio.move_on_after(0.02) as scope:
            await y.read()
        assert scope.cancelled_caught and not any(task.done() for task in tasks[:-1])
    await kernels.until(replay.done)
    assert await holds(y, 1306)


async def test_leaving_by_an_exception_does_not_wait_for_a_slow_call(hooks, gpu):
    y = await gpu.empty(64, "i4")
    async with stuck(hooks, y) as running:
        pending = y.fill(8)
        await gpu.__aexit__(ZeroDivisionError, ZeroDivisionError(), None)
        assert (running.status, pending.status) == ("running", "withdrawn")
    await kernels.until(gpu._engine.driver.stopped.is_set)
    assert running.status == "done"
