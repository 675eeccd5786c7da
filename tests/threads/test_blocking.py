"""`aiogpu.blocking`, and devices that no loop looks after."""

import asyncio
import contextlib
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import aiogpu
from aiogpu import _testing, blocking
from tests import kernels
from tests.conformance.core import both_sizes, holds


@pytest.fixture
def plain(selector):
    """A device with no loop: the recipe for a pytest fixture."""
    gpu = blocking(aiogpu.open(selector))
    yield gpu
    blocking(gpu.aclose())


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


async def handle(gpu, add, values):
    async with gpu.stream():
        y = await gpu.array(values)
        add(64, y, 5, 64)
        return await y.read()


async def held_read(gpu, y, tasks):
    async with gpu.stream() as stream:
        kernels.hold(stream)
        tasks.append(y.fill(1))
        await y.read()


@both_sizes
def test_it_gives_the_result_of_a_coroutine(plain, n):
    add, values = blocking(kernels.unbuilt(plain, "add")), np.arange(n, dtype="i4")
    result = blocking(handle(plain, add, values))
    assert (result - values).tolist() == [5] * 64 + [0] * (n - 64)


def test_it_takes_each_of_our_awaitables(plain):
    program = plain.build(kernels.source(plain.backend, "add"))
    assert blocking(program) is program
    add, y = program.kernels.get("add") or program.main, blocking(plain.zeros(64, "i4"))
    with plain.record() as graph:
        add(64, y, 1, 64)
        other = blocking(plain.empty(64, "i4"))
        other.copy_from(y)
    assert blocking(graph.replay()) is blocking(plain.fence()) is blocking(plain.drain()) is None
    pinned = blocking(plain.pinned(64, "i4"))
    assert (blocking(other.read(out=pinned)) == 1).all()
    assert plain.info in blocking(aiogpu.devices())


def test_a_whole_program_runs_in_it(selector):
    async def program():
        async with aiogpu.open(selector) as gpu, gpu.trace() as trace:
            result = await handle(gpu, kernels.unbuilt(gpu, "add"), np.zeros(64, "i4"))
        return result, repr(trace)

    result, trace = blocking(program())
    assert (result == 5).all() and "4 events" in trace


def test_work_builds_and_gates_go_on_with_nobody_waiting(plain):
    y = blocking(plain.zeros(64, "i4"))
    task = kernels.unbuilt(plain, "add")(64, y, 3, 64)
    until(task.done)
    stream = blocking(plain.stream().__aenter__())
    gate = kernels.hold(stream)
    last = [y.fill(value) for value in range(3000)][-1]
    assert last.status == "pending"
    gate.open()
    until(last.done)
    blocking(stream.__aexit__(None, None, None))
    assert blocking(holds(y, 2999))


def test_a_failure_is_raised_as_an_await_would(plain):
    y = blocking(plain.zeros(64, "i4"))
    with pytest.raises(aiogpu.BuildError):
        blocking(kernels.broken(plain)(64, y, 1, 64))


def test_a_timeout_cancels_and_leaves_the_device_working(plain):
    y, tasks = blocking(plain.zeros(64, "i4")), []
    with pytest.raises(TimeoutError, match=r"0\.01 s"):
        blocking(held_read(plain, y, tasks), timeout=0.01)
    assert tasks[0].status == "withdrawn"
    assert blocking(holds(y, 0), timeout=60)


def test_a_timeout_ends_a_coroutine_that_never_has_to_wait(plain):
    async def allocate_for_ever():
        while True:
            await plain.empty(1, "u1")

    with pytest.raises(TimeoutError):
        blocking(allocate_for_ever(), timeout=0.01)


def test_ctrl_c_ends_the_wait(plain):
    def interrupt():
        until(lambda: tasks)  # which needs the GIL
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    y, tasks = blocking(plain.zeros(64, "i4")), []
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        blocking(held_read(plain, y, tasks))
    assert tasks[0].status == "withdrawn"
    assert blocking(holds(y, 0))


def test_ctrl_c_is_not_put_off_inside_the_users_own_code(plain):
    class Slow:
        def __array__(self, *args, **named):
            signal.raise_signal(signal.SIGINT)
            pytest.fail("it was put off")

    async def own():
        await plain.fence()
        Slow().__array__()

    for awaitable in (lambda: plain.array(Slow()), own):
        with pytest.raises(KeyboardInterrupt):
            blocking(awaitable())


@pytest.mark.parametrize(
    "foreign",
    [lambda: asyncio.sleep(0), lambda: asyncio.sleep(60), lambda: anyio.sleep(60)],
    ids=["yield", "asyncio", "anyio"],
)
@pytest.mark.parametrize("on_a_loop", [False, True])
def test_anything_else_is_a_clear_error(foreign, on_a_loop):
    async def outer():
        blocking(foreign())

    with pytest.raises(aiogpu.Error, match="only aiogpu's awaitables"):
        asyncio.run(outer()) if on_a_loop else blocking(foreign())


def test_what_runs_tasks_of_its_own_asks_for_a_loop():
    async def double(items):
        return items * 2

    async def piped():
        async with aiogpu.pipeline([1], double):
            pass

    for awaitable in (aiogpu.Batcher(double, max_size=2)(1), piped()):
        with pytest.raises(aiogpu.Error, match="needs an event loop"):
            blocking(awaitable)


def test_bad_arguments_are_named():
    with pytest.raises(aiogpu.ArgumentError, match="call it first"):
        blocking(aiogpu.devices)
    for timeout in (-1, "1", float("nan"), True):
        with pytest.raises(aiogpu.ArgumentError, match="`timeout`"):
            blocking(aiogpu.devices(), timeout)


@pytest.mark.anyio
async def test_it_works_on_a_loops_own_thread_and_sees_that_turns_work(gpu):
    y = await gpu.zeros(64, "i4")
    kernels.unbuilt(gpu, "add")(64, y, 2, 64)
    other = y.fill(7), blocking(holds(y, 7))
    assert other[0].done() and other[1]
    assert y.fill(8).withdraw()  # the loop has its turns back


@pytest.mark.anyio
async def test_a_turn_keeps_its_work_and_builds_while_other_threads_go_on(gpu):
    y, other = await gpu.zeros(64, "i4"), await gpu.zeros(64, "i4")
    await kernels.kernel(gpu, "add")
    task, program = y.fill(1), gpu.build(kernels.source(gpu.backend, "add"))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: blocking(kernels.unbuilt(gpu, "add")(64, other, 1, 64))).result()
        assert (task.status, program.done()) == ("pending", False)
        # Unless the other thread needs them.
        assert pool.submit(lambda: blocking(program) and blocking(holds(y, 1))).result()


def test_work_goes_on_when_its_loop_stops_in_the_middle_of_a_turn(plain):
    y, tasks = blocking(plain.zeros(64, "i4")), []
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.call_soon(lambda: (tasks.append(y.fill(4)), loop.stop()))
        loop.run_forever()
    until(tasks[0].done)
    until(lambda: _testing.activity(plain).asleep)


def test_closing_from_one_thread_ends_the_waits_of_others(selector):
    gpu, tasks = blocking(aiogpu.open(selector)), []
    y = blocking(gpu.zeros(64, "i4"))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(blocking, held_read(gpu, y, tasks))
        until(lambda: gpu.statistics().queued == 2)
        blocking(gpu.__aexit__(ZeroDivisionError, None, None))
        assert isinstance(waiting.exception(60), aiogpu.WithdrawnError)
