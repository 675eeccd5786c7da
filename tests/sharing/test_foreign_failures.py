"""A foreign call whose function fails."""

import gc
import traceback

import anyio
import pytest

import aiogpu
from tests import kernels
from tests.conformance.core import failing, holds, one_loop
from tests.sharing.calls import on

pytestmark = pytest.mark.anyio


async def test_an_exception_fails_the_task_and_spoils_what_it_was_to_write(gpu, library):
    error = ValueError("no good")

    def fail(x, y):
        y += 1
        raise error

    x, y = await gpu.zeros(64, "i4"), await gpu.zeros(64, "i4")
    task, ran = gpu.foreign(fail, library)(x.readonly(), y), []
    later = gpu.foreign(ran.append, library)(y)
    for _ in range(2):
        with pytest.raises(ValueError) as raised:
            await task
        assert raised.value is error and "raise error" in "".join(traceback.format_exception(error))
    for needs_it in (later, y.read(), y.fence()):
        with pytest.raises(aiogpu.DependencyError, match="ValueError: no good") as raised:
            await needs_it
        assert raised.value.__cause__ is error
    y.fill(2)
    assert task.status == "failed" and not ran and await holds(x, 0) and await holds(y, 2)


@one_loop
async def test_it_does_not_run_on_what_a_kernel_has_spoiled(gpu, library):
    y, ran = await gpu.zeros(64, "i4"), []
    failing(gpu, y)
    with pytest.raises(aiogpu.DependencyError):
        await gpu.foreign(ran.append, library)(y.readonly())
    assert not ran


@one_loop
async def test_a_failure_keeps_no_memory_even_without_the_collector(gpu, library):
    def fail(y):
        raise ValueError("no good")

    async def request(awaits):
        y = await gpu.zeros(64, "i4")
        async with gpu.stream():
            await call(y) if awaits else call(y)

    call = gpu.foreign(fail, library)
    for awaits in (True, False):
        try:
            await request(awaits)
        except ValueError as error:
            assert str(error) == "no good"
        else:
            pytest.fail("nothing was raised")
    gc.disable()
    try:
        await kernels.until(lambda: not gpu.statistics().bytes_in_use)
    finally:
        gc.enable()


@one_loop
@on("numpy")
async def test_a_failure_that_nobody_awaits_is_logged_and_raised_at_closing(selector, logs):
    gpu = await aiogpu.open(selector)
    gpu.foreign(lambda: 1 / 0, "numpy")()
    await kernels.until(lambda: any("ZeroDivisionError" in e.get("error", "") for e in logs))
    with pytest.raises(ZeroDivisionError):
        await gpu.aclose()


@one_loop
@on("numpy")
@pytest.mark.parametrize(
    "kind", [SystemExit, KeyboardInterrupt, StopIteration, aiogpu.DeviceLostError]
)
async def test_no_exception_of_the_function_stops_the_program_or_the_device(gpu, library, kind):
    def fail():
        raise kind("mine")

    with pytest.raises(aiogpu.Error, match="mine"):
        await gpu.foreign(fail, library)()
    assert await gpu.foreign(int, library)("3") == 3


@one_loop
async def test_an_exception_that_holds_an_argument_keeps_no_memory(gpu, library):
    def fail(y):
        raise ValueError("no good", y)

    with pytest.raises(ValueError, match="no good"):
        await gpu.foreign(fail, library)(await gpu.zeros(64, "i4"))
    await kernels.until(lambda: gc.collect() >= 0 and not gpu.statistics().bytes_in_use)


@one_loop
@on("numpy")
async def test_an_exception_that_is_raised_again_leaves_its_first_catcher_running(gpu, library):
    error, caught = OSError("no weights"), []

    def fail():
        raise error

    async def client():
        for _ in range(3):
            try:
                await gpu.foreign(fail, library)()
            except OSError:
                caught.append(True)

    with anyio.fail_after(60):
        await client()
    assert len(caught) == 3


@one_loop
@on("numpy")
async def test_a_function_that_only_returns_a_coroutine_is_no_success(gpu, library):
    with pytest.raises(aiogpu.ArgumentError, match="did nothing"):
        await gpu.foreign(lambda: anyio.sleep(0), library)()
