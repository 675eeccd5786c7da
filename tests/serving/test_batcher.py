import asyncio
import contextvars
import weakref

import anyio
import numpy as np
import pytest

import aiogpu
from tests import kernels
from tests.kernels import until
from tests.serving.callers import Callers, Doubler

pytestmark = pytest.mark.anyio


async def together(batcher, items):
    async with anyio.create_task_group() as group:
        callers = Callers(group, batcher)
        for item in items:
            group.start_soon(callers.call, item)
    return [callers.outcomes[item] for item in items]


@pytest.mark.parametrize("max_wait", [0, 3600])
async def test_an_idle_batcher_adds_no_wait(max_wait):
    batcher = aiogpu.Batcher(Doubler(), max_size=8, max_wait=max_wait)
    with anyio.fail_after(60):
        assert [await batcher(1), await batcher(2)] == [2, 4]


async def test_batches_are_full_under_load_and_concurrency_is_kept():
    fn = Doubler(held=True)
    async with anyio.create_task_group() as group:
        callers = Callers(group, aiogpu.Batcher(fn, max_size=4))
        await callers.add(*range(11))
        assert fn.batches == [[0], [1]]
        fn.release.set()
    assert fn.batches[2:] == [[2, 3, 4, 5], [6, 7, 8, 9], [10]]
    assert callers.outcomes == {item: 2 * item for item in range(11)}


async def test_calls_of_one_turn_share_a_batch():
    fn = Doubler()
    assert await together(aiogpu.Batcher(fn, max_size=4), range(8)) == list(range(0, 16, 2))
    assert [len(batch) for batch in fn.batches] == [4, 4]


async def test_max_wait_holds_a_partial_batch_until_it_is_full_or_the_batcher_closes():
    fn = Doubler(held=True)
    batcher = aiogpu.Batcher(fn, max_size=3, max_wait=3600, concurrency=8)
    async with anyio.create_task_group() as group:
        await Callers(group, batcher).add(*range(5))
        assert fn.batches == [[0], [1, 2, 3]]
        fn.release.set()
        await batcher.aclose()
    assert fn.batches[2:] == [[4]]


async def test_a_partial_batch_goes_when_max_wait_is_over():
    fn = Doubler(held=True)
    async with anyio.create_task_group() as group:
        await Callers(group, aiogpu.Batcher(fn, max_size=3, max_wait=0.01)).add(0, 1)
        await until(lambda: fn.batches == [[0], [1]])
        fn.release.set()


async def test_keys_batch_apart_and_take_turns():
    fn = Doubler(held=True)
    batcher = aiogpu.Batcher(fn, max_size=2, concurrency=1, key=lambda item: item // 10)
    async with anyio.create_task_group() as group:
        await Callers(group, batcher).add(0, 1, 2, 3, 4, 10, 11)
        fn.release.set()
    assert fn.batches == [[0], [1, 2], [10, 11], [3, 4]]


async def test_overload_is_refused_at_once_and_a_cancelled_item_frees_its_place():
    fn = Doubler(held=True)
    batcher = aiogpu.Batcher(fn, max_size=4, max_pending=2, concurrency=1)
    async with anyio.create_task_group() as group:
        callers = Callers(group, batcher)
        await callers.add(0, 1, 2)
        with pytest.raises(aiogpu.OverloadedError, match="max_pending"):
            await batcher(3)
        callers.scopes[1].cancel()
        await anyio.wait_all_tasks_blocked()
        await callers.add(4)
        fn.release.set()
    assert fn.batches == [[0], [2, 4]]
    assert callers.outcomes == {0: 0, 2: 4, 4: 8}


async def test_a_batch_outlives_one_caller():
    fn = Doubler(held=True)
    async with anyio.create_task_group() as group:
        callers = Callers(group, aiogpu.Batcher(fn, max_size=2))
        group.start_soon(callers.call, 1)
        await callers.add(2)
        callers.scopes[1].cancel()
        await anyio.wait_all_tasks_blocked()
        fn.release.set()
    assert len(fn.batches) == 1
    assert callers.outcomes == {2: 4}


async def test_a_batch_is_cancelled_when_all_its_callers_have_left():
    fn = Doubler(held=True)
    async with anyio.create_task_group() as group:
        callers = Callers(group, aiogpu.Batcher(fn, max_size=2, concurrency=1))
        await callers.add(1, 2)
        callers.scopes[1].cancel()
        await until(lambda: fn.batches == [[1], [2]])
        fn.release.set()
    assert callers.outcomes == {2: 4}


async def test_a_bad_item_fails_alone():
    async def fn(items):
        return [ValueError(item) if item == 1 else item for item in items]

    first, second, third = await together(aiogpu.Batcher(fn, max_size=3), range(3))
    assert (first, type(second), third) == (0, ValueError, 2)


@pytest.mark.parametrize(
    ("outcome", "error", "message"),
    [
        (KeyError("boom"), KeyError, "boom"),
        (asyncio.CancelledError(), aiogpu.Error, "cancelled by something other"),
        ([1], aiogpu.ArgumentError, "1 results for 2 items"),
        ([1, 2, 3], aiogpu.ArgumentError, "3 results for 2 items"),
        (None, aiogpu.ArgumentError, "not NoneType"),
        ("ab", aiogpu.ArgumentError, "not str"),
        ({0: 0, 1: 1}, aiogpu.ArgumentError, "not dict"),
        ([asyncio.CancelledError()] * 2, aiogpu.Error, "cancelled by something other"),
    ],
)
async def test_a_faulty_fn_fails_its_batch_and_the_next_is_served(outcome, error, message):
    async def fn(items):
        if items == [7]:
            return np.array([14])
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    batcher = aiogpu.Batcher(fn, max_size=2, concurrency=1)
    for raised in await together(batcher, [0, 1]):
        assert isinstance(raised, error)
        assert message in str(raised)
    assert await batcher(7) == 14


async def test_a_faulty_key_fails_its_own_call():
    batcher = aiogpu.Batcher(Doubler(), max_size=2, key=lambda item: [[], 1][item])
    with pytest.raises(TypeError, match="unhashable"):
        await batcher(0)
    with pytest.raises(IndexError):
        await batcher(2)
    assert await batcher(1) == 2


async def test_a_plain_function_is_named_as_the_mistake():
    with pytest.raises(aiogpu.ArgumentError, match="async function"):
        await aiogpu.Batcher(lambda items: items, max_size=2)(1)


async def test_a_failure_that_no_caller_is_left_to_see_is_logged(logs):
    async def fn(items):
        try:
            await anyio.sleep_forever()
        finally:
            raise ValueError("in cleanup")

    async with anyio.create_task_group() as group:
        await Callers(group, aiogpu.Batcher(fn, max_size=2)).add(1)
        group.cancel_scope.cancel()
    await until(lambda: logs)
    assert logs[0]["error"] == "ValueError: in cleanup"


async def test_a_batch_has_a_context_of_its_own():
    variable = contextvars.ContextVar("variable", default="unset")

    async def fn(items):
        seen = variable.get()
        variable.set("an earlier batch's")
        return [seen]

    variable.set("the caller's")
    batcher = aiogpu.Batcher(fn, max_size=1)
    assert await together(batcher, range(4)) == ["unset"] * 4


async def test_closing_finishes_accepted_items_and_refuses_more():
    fn = Doubler(held=True)
    batcher = aiogpu.Batcher(fn, max_size=1, concurrency=1)
    async with anyio.create_task_group() as group:
        callers = Callers(group, batcher)
        await callers.add(1, 2)
        group.start_soon(batcher.aclose)
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(aiogpu.ClosedError):
            await batcher(3)
        fn.release.set()
    assert callers.outcomes == {1: 2, 2: 4}
    await batcher.aclose()


@pytest.mark.parametrize("how", ["exception", "cancellation"])
async def test_leaving_abruptly_fails_the_callers(how):
    fn = Doubler(held=True)
    batcher = aiogpu.Batcher(fn, max_size=1, concurrency=1)
    async with anyio.create_task_group() as group:
        callers = Callers(group, batcher)
        await callers.add(1, 2)
        if how == "exception":
            with pytest.raises(KeyError):
                async with batcher:
                    raise KeyError
        else:
            with anyio.move_on_after(0):
                await batcher.aclose()
    assert [type(error) for error in callers.outcomes.values()] == [aiogpu.ClosedError] * 2
    await until(lambda: "0 running" in repr(batcher))
    assert fn.batches == [[1]]


async def test_nothing_is_kept_once_answered():
    async def fn(items):
        return [2 * item for item in items]

    batcher = aiogpu.Batcher(fn, max_size=2)
    item = np.ones(4)
    gone = [weakref.ref(item), weakref.ref(await batcher(item))]
    del item
    await until(lambda: [reference() is None for reference in gone] == [True, True])


async def test_a_busy_batcher_refuses_another_loop():
    fn = Doubler(held=True)
    batcher = aiogpu.Batcher(fn, max_size=2)
    async with anyio.create_task_group() as group:
        await Callers(group, batcher).add(1)
        with pytest.raises(aiogpu.Error, match="another event loop"):
            await anyio.to_thread.run_sync(contextvars.Context().run, anyio.run, batcher, 2)
        fn.release.set()


def test_one_made_outside_any_loop_serves_one_loop_after_another():
    async def fn(items):
        return items

    batcher = aiogpu.Batcher(fn, max_size=2)
    assert [anyio.run(batcher, 1), anyio.run(batcher, 2, backend="trio")] == [1, 2]


def test_asyncio_cancellation_before_the_batch_starts_drops_the_item():
    async def main():
        fn = Doubler()
        batcher = aiogpu.Batcher(fn, max_size=4)
        calls = [asyncio.ensure_future(batcher(item)) for item in range(3)]
        asyncio.get_running_loop().call_soon(calls[0].cancel)
        await asyncio.wait(calls)
        return fn.batches

    assert asyncio.run(main()) == [[1, 2]]


@pytest.mark.parametrize(
    "options",
    [
        {"max_size": 0},
        {"max_size": 2.0},
        {"max_wait": -1},
        {"max_wait": float("nan")},
        {"max_pending": 0},
        {"concurrency": True},
        {"key": 3},
        {"key": anyio.sleep},
    ],
)
def test_bad_options(options):
    with pytest.raises(aiogpu.ArgumentError, match=next(iter(options))):
        aiogpu.Batcher(print, **{"max_size": 1, **options})


async def test_one_launch_serves_a_batch_whatever_its_callers_streams_wait_for(gpu):
    add = await kernels.kernel(gpu, "add")

    async def fn(items):
        values = await gpu.array(np.array(items, "i4"))
        add(len(items), values, 100, len(items))
        return await values.read()

    async with aiogpu.Batcher(fn, max_size=32) as batcher, gpu.stream() as stream:
        kernels.hold(stream)
        assert await together(batcher, range(64)) == list(range(100, 164))
    assert gpu.statistics().launches == 2


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_batch_that_is_cancelled_as_the_loop_ends_is_no_failure(backend, logs):
    async def main():
        async def fn(items):
            async with anyio.create_task_group() as group:
                group.start_soon(anyio.sleep_forever)
                scope.cancel()

        with anyio.CancelScope() as scope:
            await aiogpu.Batcher(fn, max_size=2)(1)

    anyio.run(main, backend=backend)
    assert logs == []


async def test_a_buffer_that_was_not_read_is_named_as_the_mistake(opencl_gpu):
    with pytest.raises(aiogpu.ArgumentError, match=r"buffer\.read"):
        await aiogpu.Batcher(opencl_gpu.array, max_size=2)(1)
