"""A foreign call is a command like any other, whichever library it calls."""

import asyncio
import collections
import contextvars
import json
import threading
import weakref

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import _testing
from tests import kernels
from tests.conformance.core import (
    LARGE,
    GatedStreams,
    holds,
    one_loop,
    overriding,
    python,
    settle,
)
from tests.sharing.calls import Blocker, add_one, on, to_numpy

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("n", [256, LARGE])
async def test_it_runs_between_our_kernels(gpu, library, n):
    def triple(y):
        y *= 3

    add, y = await kernels.kernel(gpu, "add"), await gpu.array(np.arange(n, dtype="i4"))
    call = gpu.foreign(triple, library)
    for _ in range(3):
        add(n, y, 1, n)
        call(y)
    add(n, y, 5, n)
    assert_array_equal(await y.read(), np.arange(n) * 27 + 44)


@one_loop
@overriding(instant=True)
async def test_a_lone_request_with_a_brief_call_need_not_wait_for_the_loop_to_turn(gpu, library):
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(64, "i4")
    call, suspended = gpu.foreign(add_one, library), []
    for _ in range(50):
        await asyncio.sleep(0)
        asyncio.get_running_loop().call_soon((turned := threading.Event()).set)
        add(64, y, 1, 64)
        call(y)
        await add(64, y, 1, 64)
        suspended.append(turned.is_set())
    assert suspended[0] and not all(suspended) and await holds(y, 150)


@one_loop
async def test_a_call_that_was_brief_and_now_blocks_lets_the_loop_go_on(gpu, library):
    call = gpu.foreign(lambda fn: fn(), library)
    for _ in range(20):
        await call(bool)
    with Blocker() as blocker:
        asyncio.get_running_loop().call_soon(blocker.go)
        await call(blocker)
    assert blocker.entered


@one_loop
async def test_arrays_among_the_result_become_buffers(gpu, library):
    Pair = collections.namedtuple("Pair", "first second")

    def work(inputs, *, scale, notes):
        notes.append(inputs["x"][0].shape)
        x, y = inputs["x"]
        return {"sum": x + y, "more": [Pair(x * scale, "text"), (7, y * y)]}

    x, notes = await gpu.array(np.arange(6, dtype="f4").reshape(2, 3)), []
    task = gpu.foreign(work, library)({"x": [x, x.readonly()]}, scale=3, notes=notes)
    result = await task
    assert await task is result and isinstance(task, aiogpu.Task) and notes == [(2, 3)]
    [pair, (seven, squares)] = result["more"]
    assert (type(pair), pair.second, seven) == (Pair, "text", 7)
    host = await x.read()
    for buffer, expected in ((result["sum"], 2 * host), (pair.first, 3 * host), (squares, host**2)):
        assert (type(buffer), buffer.shape, buffer.dtype) == (aiogpu.Buffer, (2, 3), "f4")
        assert_array_equal(await buffer.read(), expected)


@one_loop
async def test_a_result_is_a_buffer_like_any_other(gpu, library):
    add, x = await kernels.kernel(gpu, "add"), await gpu.array(np.arange(512, dtype="i4"))
    double = gpu.foreign(lambda x: x + x, library)
    y = await double(x.readonly())
    add(256, y[256:], 1, 256)
    y[:2].fill(-1)
    x.copy_from(await double(y))
    expected = 4 * np.arange(512) + 2 * (np.arange(512) >= 256)
    expected[:2] = -2
    assert_array_equal(await x.read(), expected)


@one_loop
async def test_a_returned_argument_is_that_buffer_even_if_it_was_dropped(gpu, library):
    tail = gpu.foreign(lambda y: y[64:], library)
    y = await gpu.zeros(128, "i4")
    part = await tail(y)
    async with gpu.stream() as stream:
        gate = kernels.hold(stream)
        y.fill(3)
        fence = part.fence()
        await settle_elsewhere(gpu)
        assert not fence.done()
        gate.open()
    assert await holds(part, 3) and "readonly" in repr(await tail(y.readonly()))
    both = gpu.foreign(lambda *both: both, library)
    are_readonly = ["readonly" in repr(half) for half in await both(y[:64].readonly(), y[64:])]
    assert are_readonly == [True, False]

    del y, part
    part = await tail(await gpu.array(np.full(128, 5, "i4")))
    others = [await gpu.zeros(128, "i4") for _ in range(8)]
    assert await holds(part, 5) and await holds(others[-1], 0)
    del part, others
    await kernels.until(lambda: not gpu.statistics().bytes_in_use)


async def settle_elsewhere(gpu):
    async with anyio.create_task_group() as group:
        contextvars.Context().run(group.start_soon, settle, gpu)


@one_loop
@pytest.mark.parametrize("dtype", ["u1", "i2", "i8", "f4", "c8"])
async def test_views_arrive_with_their_own_shape_and_bytes(gpu, library, dtype):
    def work(middle, overlapping, empty, scalar):
        middle += 1
        return to_numpy(overlapping).tolist(), tuple(empty.shape), to_numpy(scalar).item()

    host = np.arange(60).astype(dtype).reshape(20, 3)
    y = await gpu.array(host)
    seen = await gpu.foreign(work, library)(
        y[3:7], y[6:8], y[9:9], y.reshape(-1)[50:51].reshape(())
    )
    host[3:7] += 1
    assert seen == (host[6:8].tolist(), (0, 3), 50)
    assert_array_equal(await y.read(), host)


@one_loop
async def test_an_empty_result(gpu, library):
    y = await gpu.foreign(lambda x: x[:0], library)(await gpu.zeros(4, "i4"))
    await (await kernels.kernel(gpu, "add"))(1, y, 1, 0)
    assert (await y.read()).shape == (0,)


async def test_it_runs_on_a_thread_in_the_callers_context(gpu, library):
    request = contextvars.ContextVar("request")
    request.set("mine")
    task = gpu.foreign(lambda: (request.get(), threading.get_ident()), library)()
    request.set("another")
    seen, thread = await task
    assert seen == "mine" and thread != threading.get_ident()


async def test_while_it_blocks_only_what_needs_it_waits(gpu, library):
    x, y, z = [await gpu.zeros(64, "i4") for _ in range(3)]
    with Blocker() as blocker:
        task = gpu.foreign(lambda x, y: blocker(y), library)(x.readonly(), y)
        await blocker.reached()
        assert task.status == "running" and not task.withdraw()
        await z.copy_from(x)
        reader, writer = z.copy_from(y), x.fill(9)
        with anyio.move_on_after(0):
            await task
        await settle(gpu)
        assert (reader.status, writer.status) == ("pending", "pending")
    assert await holds(z, 1) and await holds(x, 9) and task.status == "done"


async def test_it_is_withdrawn_until_it_starts(gpu, library):
    y, call = await gpu.zeros(64, "i4"), gpu.foreign(add_one, library)
    await call(y)
    task = call(y)
    assert _testing.activity(gpu).asleep is False and task.withdraw()
    with pytest.raises(aiogpu.WithdrawnError):
        await task
    with pytest.raises(KeyError):
        async with gpu.stream() as stream:
            kernels.hold(stream)
            tasks = [call(y) for _ in range(3)]
            await settle_elsewhere(gpu)
            raise KeyError
    assert {task.status for task in tasks} == {"withdrawn"} and await holds(y, 1)


@one_loop
async def test_it_waits_for_a_gate_and_a_stream_waits_for_it(gpu, library):
    y, z, call = await gpu.zeros(64, "i4"), await gpu.zeros(1, "i4"), gpu.foreign(add_one, library)
    async with GatedStreams(gpu) as gated:
        task = await gated.queue(lambda: call(y))
        await settle(gpu)
        assert task.status == "pending"
        async with gpu.stream() as stream:
            stream.after(task)
            z.fill(1)
            gated.gate.open()
        assert task.status == "done"


@one_loop
@on("numpy", "pyopencl")
async def test_few_threads_take_the_most_urgent_call_first(gpu, library):
    order, y = [], await gpu.zeros(1, "i4")
    note = gpu.foreign(lambda name, *_: order.append(name), library)
    most = 1 if library == "pyopencl" else 4  # its kernels are not safe in threads
    with Blocker() as first, Blocker() as rest:
        gpu.foreign(first, library)()
        for _ in range(most - 1):
            gpu.foreign(rest, library)()
        tasks = [note("low"), note("needed", y)]
        await first.reached()
        await rest.reached(most - 1)
        async with GatedStreams(gpu) as gated:
            tasks.append(await gated.queue(lambda: note("high"), priority=1))
            await gated.queue(lambda: y.fill(1), priority=2)
            gated.gate.open()
            await settle(gpu)
            assert order == []
            first.go()
            for task in tasks:
                await task
    assert order == ["needed", "high", "low"]
    who = gpu.foreign(threading.get_ident, library)
    assert len({await task for task in [who() for _ in range(200)]}) <= 4


@one_loop
async def test_calls_in_turn_keep_to_one_thread(gpu, library):
    y, who = await gpu.zeros(1, "i4"), gpu.foreign(lambda y: threading.get_ident(), library)
    assert len({await task for task in [who(y) for _ in range(10)]}) == 1


@one_loop
async def test_an_allocation_waits_for_the_memory_of_queued_calls(selector, library):
    async with aiogpu.open(selector, memory_limit=3 << 20) as gpu:
        total = gpu.foreign(lambda x: x[:1] + x[1:2], library)
        tasks = [total(await gpu.array(np.full(1 << 18, i, "i4"))) for i in range(12)]
        assert [(await (await task).read())[0] for task in tasks] == list(range(0, 24, 2))


@one_loop
async def test_the_function_and_its_arguments_are_let_go(gpu, library):
    class Thing:
        def __call__(self, other):
            pass

    things = [Thing(), Thing()]
    alive = list(map(weakref.ref, things))
    task = gpu.foreign(things.pop(), library)(things.pop())
    await task
    await kernels.until(lambda: not any(each() for each in alive))


@one_loop
async def test_closing_waits_for_it(selector, library):
    with Blocker() as blocker:
        gpu = await aiogpu.open(selector)
        task = gpu.foreign(blocker, library)(await gpu.zeros(8, "i4"))
        async with anyio.create_task_group() as group:
            group.start_soon(gpu.aclose)
            await blocker.reached()
            blocker.go()
    assert task.status == "done"


@one_loop
@pytest.mark.parametrize("ending", ["exception", "loss"])
async def test_its_memory_outlasts_a_device_that_stops_meanwhile(selector, library, ending):
    seen, before = [], _testing.device_threads()
    with Blocker() as blocker:
        with pytest.raises(KeyError):
            async with aiogpu.open(selector) as gpu:
                # It waits for its own work: after a loss the task doesn't, nor does our read below.
                call = gpu.foreign(lambda y: (blocker(y), to_numpy(y), seen.append(y)), library)
                y = await gpu.array(np.full(LARGE, 6, "i4"))
                running, pending = call(y), call(y)
                await blocker.reached()
                if ending == "loss":
                    _testing.lose(gpu)
                raise KeyError
        assert pending.done()
    with pytest.raises(aiogpu.DeviceLostError if ending == "loss" else aiogpu.ClosedError):
        await running
    await kernels.until(lambda: seen)
    assert (to_numpy(seen.pop()) == 7).all()
    await kernels.until(lambda: _testing.device_threads() <= before)


@one_loop
async def test_a_trace_shows_it(gpu, library, tmp_path):
    y = await gpu.zeros(8, "i4")
    async with gpu.trace() as trace:
        gpu.foreign(add_one, library)(y)
        y.fence()
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    [event] = [each for each in events if each["ph"] == "X"]
    assert (event["name"], event["cat"]) == ("add_one", "foreign") and event["dur"] > 0
    assert "add_one" in trace._repr_html_()


@one_loop
async def test_plain_threads_and_pipelines_can_call(gpu, library):
    double = gpu.foreign(lambda x: x + x, library)

    async def stage(value):
        return (await (await double(await gpu.array(np.full(4, value, "i4")))).read())[0]

    assert await anyio.to_thread.run_sync(aiogpu.blocking, stage(4)) == 8
    async with aiogpu.pipeline(range(10), stage) as results:
        assert [each async for each in results] == list(range(0, 20, 2))


@one_loop
@on("numpy")
async def test_another_thread_can_wait_for_it_before_the_loop_turns(gpu, library):
    task, results = gpu.foreign(int, library)("5"), []
    thread = threading.Thread(target=lambda: results.append(aiogpu.blocking(task, timeout=60)))
    thread.start()
    thread.join()
    assert results == [5]


@one_loop
@on("numpy")
async def test_a_tuple_that_cannot_be_made_again_becomes_a_plain_one(gpu, library):
    class Pair(tuple):
        def __new__(cls, first, second):
            return super().__new__(cls, (first, second))

    ones, two = await gpu.foreign(lambda: Pair(np.ones(4), 2), library)()
    assert two == 2 and await holds(ones, 1)


@on("numpy")
def test_the_interpreters_exit_waits_for_a_running_call(selector, library):
    script = f"""
        import threading, time, aiogpu
        entered = threading.Event()
        def work():
            entered.set()
            time.sleep(3)  # longer than the exit waits for a device
            print("returned")
        gpu = aiogpu.blocking(aiogpu.open("{selector}"))
        gpu.foreign(work, "{library}")()
        entered.wait()
    """
    assert python(script) == "returned\n"


@one_loop
async def test_what_it_refuses(gpu, library):
    async def later():
        pass

    y, call = await gpu.zeros(8, "i4"), gpu.foreign(add_one, library)
    with gpu.record(), pytest.raises(aiogpu.Error, match="a foreign call can't be recorded"):
        call(y)
    with pytest.raises(aiogpu.ArgumentError, match="Slot"):
        call(aiogpu.Slot("y", y))
    add, task = await kernels.kernel(gpu, "add"), call(y)
    for forgetful in (call, y.copy_from, lambda task: add(8, task, 1, 8), lambda task: task.read):
        with pytest.raises((aiogpu.ArgumentError, AttributeError), match="`await` it"):
            forgetful(task)
    async with aiogpu.open(gpu.info) as other:
        with pytest.raises(aiogpu.ArgumentError, match="another open device"):
            call(await other.zeros(8, "i4"))
    for fn, name in ((3, library), (later, library), (add_one, np)):
        with pytest.raises(aiogpu.ArgumentError):
            gpu.foreign(fn, name)
    wrong, home = ("pyopencl", "opencl") if gpu.backend != "opencl" else ("torch", "cuda")
    with pytest.raises(aiogpu.UnsupportedError, match=rf'open\("{home}"\)'):
        gpu.foreign(add_one, wrong)
    with pytest.raises(aiogpu.UnsupportedError, match=r'"numpy", not .jax.'):
        gpu.foreign(add_one, "jax")
    y.release()
    with pytest.raises(aiogpu.ClosedError):
        call(y)
