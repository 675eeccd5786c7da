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
import structlog

import aiogpu
from aiogpu import _testing, blocking
from tests import kernels
from tests.conformance.core import both_sizes, holds, python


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
    assert plain.info in blocking(aiogpu.devices(plain.backend))


def test_a_whole_program_runs_in_it(selector):
    async def program():
        async with aiogpu.open(selector) as gpu, gpu.trace() as trace:
            result = await handle(gpu, kernels.unbuilt(gpu, "add"), np.zeros(64, "i4"))
        return result, repr(trace)

    result, trace = blocking(program())
    assert (result == 5).all() and "events (ended)" in trace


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


@pytest.mark.anyio
async def test_a_loop_that_waits_for_a_thread_does_not_keep_what_that_needs(
    selector, anyio_backend
):
    async with aiogpu.open(selector, memory_limit=1000) as gpu:
        y, dropped = await gpu.zeros(64, "i4"), await gpu.empty(600, "u1")
        with ThreadPoolExecutor(1) as pool:
            dropped.fill(1)
            dropped.release()
            assert pool.submit(blocking, gpu.empty(600, "u1"), 60).result().nbytes == 600
            kernels.unbuilt(gpu, "add")(64, y, 3, 64)
            assert pool.submit(blocking, holds(y, 3), 60).result()


def test_it_works_on_a_loop_that_was_stopped_in_the_middle_of_a_turn(plain):
    def second():
        results.append(blocking(holds(y, 2), 60))
        loop.stop()

    y, results = blocking(plain.zeros(64, "i4")), []
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.call_soon(lambda: (loop.call_soon(second), y.fill(1), loop.stop()))
        loop.run_forever()
        y.fill(2)
        loop.run_forever()
    assert results == [True]


def test_what_has_ended_meets_any_timeout_and_a_loop_may_run_inside(plain):
    async def nested():
        return asyncio.run(holds(y, 1)) and await holds(y, 1)

    y = blocking(plain.zeros(64, "i4"))
    blocking(task := y.fill(1))
    blocking(task, timeout=0)
    assert blocking(nested())


@pytest.mark.anyio
async def test_a_stages_helper_thread_may_use_it(gpu):
    async def stage(item):
        y = await anyio.to_thread.run_sync(blocking, gpu.array([item]))
        return (await anyio.to_thread.run_sync(blocking, y.read()))[0]

    async with aiogpu.pipeline(range(12), stage) as results:
        assert [result async for result in results] == list(range(12))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_log_handler_may_use_the_device_or_raise(plain):
    def processor(logger, level, event):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(plain.statistics).result(60).builds)
        raise BrokenPipeError

    seen = []
    structlog.configure(processors=[processor])
    try:
        add = blocking(plain.build(kernels.source(plain.backend, "add")))
        until(lambda: 1 in seen)
    finally:
        structlog.reset_defaults()
    add = add.kernels.get("add") or add.main
    assert (blocking(handle(plain, add, np.zeros(64, "i4")), 60) == 5).all() and 1 in seen


def test_work_on_a_device_that_is_lost_while_it_closes_has_failed(tap, selector):
    gpu = blocking(aiogpu.open(selector))
    y = blocking(gpu.empty(64, "i4"))
    tap.stall()
    task = y.fill(1)
    until(lambda: tap.count(_testing.Calls.POLL))
    tap.fail_next(_testing.Calls.IDLE, "lost")
    blocking(gpu.__aexit__(ZeroDivisionError, None, None))
    with pytest.raises(aiogpu.DeviceLostError):
        blocking(task, 60)


def test_a_stream_whose_work_another_thread_closes_away_says_so(selector):
    async def held():
        async with gpu.stream() as stream:
            kernels.hold(stream)
            y.fill(1)

    gpu = blocking(aiogpu.open(selector))
    y = blocking(gpu.empty(64, "i4"))
    with ThreadPoolExecutor(1) as pool:
        leaving = pool.submit(blocking, held())
        until(lambda: gpu.statistics().queued)
        with pytest.raises(TimeoutError):
            blocking(gpu.aclose(), timeout=0.01)
        assert isinstance(leaving.exception(60), aiogpu.WithdrawnError)


def test_a_plain_with_is_told_what_to_write(plain):
    for thing in (plain, plain.stream(), plain.trace()):
        with pytest.raises(aiogpu.ArgumentError, match=r"aiogpu\.blocking"), thing:
            pass


def test_ctrl_c_ends_it_where_the_loop_has_a_handler_of_its_own(plain):
    async def interrupted():
        signal.raise_signal(signal.SIGINT)

    async def main():
        own = signal.getsignal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            blocking(interrupted())
        assert signal.getsignal(signal.SIGINT) is own

    signal.signal(signal.SIGINT, signal.default_int_handler)
    asyncio.run(main())


def test_a_failure_is_logged_even_if_the_program_ends_at_once(selector):
    script = f"""
        import sys, aiogpu
        from tests import kernels
        sys.stderr = sys.stdout
        gpu = aiogpu.blocking(aiogpu.open({selector!r}))
        y = aiogpu.blocking(gpu.zeros(64, "i4"))
        async def fail():
            kernels.unbuilt(gpu, "add")(64, y, "no number", 64)
            await gpu.fence()
        aiogpu.blocking(fail())
    """
    assert "nothing awaited it" in python(script)


def test_a_build_is_in_the_log_by_the_time_that_it_is_awaited(plain):
    def slow(logger, level, event):
        if event["event"] == "build done":
            time.sleep(0.05)  # on another thread, which the waiter would overtake
            seen.append(event["event"])
        raise structlog.DropEvent

    seen = []
    structlog.configure(processors=[slow])
    try:
        blocking(plain.build(kernels.source(plain.backend, "add")))
        assert seen == ["build done"]
    finally:
        structlog.reset_defaults()
