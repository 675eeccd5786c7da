"""Recording work once and replaying it."""

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import Slot
from tests import kernels
from tests.conformance.core import (
    GatedStreams,
    failing,
    has_command_buffers,
    holds,
    one_loop,
    overriding,
    settle,
)

pytestmark = pytest.mark.anyio


@pytest.fixture(params=[True, False], ids=["native", "plain"])
def record(request, gpu):
    """Where the device has no command buffers, "native" is whatever it picks."""
    native = request.param and (has_command_buffers(gpu) or None)
    return lambda: gpu.record(native=native)


@pytest.fixture
async def add(gpu):
    return await kernels.kernel(gpu, "add")


@pytest.fixture
async def y(gpu):
    return await gpu.zeros(64, "i4")


@one_loop
async def test_native_is_insisted_on_forbidden_or_picked(gpu):
    assert gpu.record(native=False).native is False
    assert gpu.record().native in {False, has_command_buffers(gpu)}
    with pytest.raises(aiogpu.ArgumentError, match="native"):
        gpu.record(native="yes")
    if has_command_buffers(gpu):
        assert gpu.record(native=True).native is True


@one_loop
@overriding(native_graphs=False)
async def test_native_is_refused_without_command_buffers(gpu):
    with pytest.raises(aiogpu.UnsupportedError, match="cl_khr_command_buffer"):
        gpu.record(native=True)


async def test_launches_fills_and_copies_are_recorded_not_run(gpu, record, add, y):
    copy, odd = await gpu.zeros(64, "i4"), await gpu.zeros(2000, "u1,u2")
    with record() as graph:
        y[:32].fill(5)
        add(64, y, 1, 64)
        add(0, y, 100, 64)
        copy.copy_from(y)
        add(64, copy, 10, 64)
        odd[1:].fill((1, 2))
    assert await holds(y, 0)
    assert gpu.statistics().launches == 0
    for replays in (1, 2, 3):
        await graph.replay()
        assert_array_equal(await copy.read(), np.repeat([16, 10 + replays], 32))
    assert (await odd.read()).tolist() == [(0, 0)] + [(1, 2)] * 1999
    assert gpu.statistics().launches == 6


async def test_a_replay_uses_the_values_of_the_recording(record, add, y):
    value = np.array(1)
    with record() as graph:
        add(64, y, value, 64)
    value[...] = 1000
    for _ in range(2):
        await add(64, y, 20, 64)
        await graph.replay()
    assert await holds(y, 42)


async def test_replays_queue_behind_one_another_and_among_other_work(gpu, record):
    blend, host = await kernels.kernel(gpu, "blend"), np.arange(64, dtype="u4")
    x, y = await gpu.array(host), await gpu.zeros(64, "u4")
    with record() as graph:
        blend(64, x, y, 1, 64)
        blend(64, y, x, 2, 64)
    expected = [host, np.zeros(64, "u4")]
    for index in range(60):
        task = graph.replay()
        expected[1] = expected[1] * 31 + expected[0][::-1] + 1
        expected[0] = expected[0] * 31 + expected[1][::-1] + 2
        if index % 7 == 0:
            await task
        elif index % 3 == 0:
            x[:9].fill(index)
            expected[0][:9] = index
    assert_array_equal([await x.read(), await y.read()], expected)


async def test_a_replay_is_one_submission(gpu, record, add, y):
    with record() as graph:
        for _ in range(50):
            add(64, y, 1, 64)
    await graph.replay()
    before = gpu.statistics().submissions
    await graph.replay()
    assert gpu.statistics().submissions == before + 1
    assert await holds(y, 100)


async def test_a_replay_belongs_to_the_stream_that_queues_it(gpu, record, add, y):
    async with gpu.stream() as stream:
        kernels.hold(stream)
        with record() as graph:
            add(64, y, 1, 64)
    for _ in range(2):
        await graph.replay()
    async with GatedStreams(gpu) as beside:
        held = await beside.queue(graph.replay)
        later = y[:1].fill(9)
        await settle(gpu)
        assert (held.status, later.status) == ("pending", "pending")
    assert (await y.read()).tolist() == [9] + [3] * 63


async def test_slots_are_rebound_for_one_replay(gpu, record, add, y):
    other, out = await gpu.zeros(64, "i4"), await gpu.zeros(64, "i4")
    with record() as graph:
        add(64, Slot("state", y), value=Slot("step", 1), n=64)
        out.copy_from(Slot("state", y))
        out[:1].fill(Slot("step", 1))
    for slots, first, rest in [
        ({}, 1, 1),
        ({"state": other}, 1, 1),
        ({"step": 10}, 10, 11),
        ({"step": np.int8(20), "state": other}, 20, 21),
        ({}, 1, 12),
    ]:
        graph.replay(**slots)
        assert (await out.read()).tolist() == [first] + [rest] * 63


@one_loop
async def test_more_variants_than_are_kept_may_be_queued_at_once(gpu, record, add, y):
    buffers = [await gpu.zeros(64, "i4") for _ in range(12)]
    with record() as graph:
        add(64, Slot("y", y), Slot("value", 0), 64)
    for _ in range(3):
        for value, buffer in enumerate(buffers):
            graph.replay(y=buffer, value=value)
    assert all([await holds(buffer, 3 * value) for value, buffer in enumerate(buffers)])


@one_loop
async def test_slot_values_that_are_equal_but_not_alike(gpu, record):
    out, value = await gpu.empty(1, "f4"), np.array(1, "f4")
    with record() as graph:
        out.fill(Slot("value", 0.0))
    for zero in (0.0, -0.0):
        graph.replay(value=zero)
        assert np.signbit(await out.read()) == np.signbit(zero)
    for number in (1, 2):
        value[...] = number
        graph.replay(value=value)
        value[...] = 9
        assert await holds(out, number)


@one_loop
async def test_a_slot_takes_the_value_that_a_tensor_has_at_the_call(gpu):
    class Tensor:
        value = 0.0

        def __array__(self, dtype=None, copy=None):
            return np.array(self.value, "f4")

        def __repr__(self):
            return f"tensor({self.value:.1f})"

    out, tensor = await gpu.empty(1, "f4"), Tensor()
    with gpu.record() as graph:
        out.fill(Slot("value", 0.0))
    for number in (1 / 64, 1 / 128):
        tensor.value = number
        graph.replay(value=tensor)
        tensor.value = 9
        assert await holds(out, number)


async def test_dependencies_are_worked_out_anew_for_a_rebound_buffer(gpu, record, y):
    first, second, third = [await gpu.zeros(64, "i4") for _ in range(3)]
    with record() as graph:
        first.fill(1)
        second.copy_from(Slot("source", y))
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: (y.fill(2), third.fill(3)))
        await graph.replay(source=first)  # needs a barrier that the recording did not
        assert await holds(second, 1)
        held = graph.replay(source=third)
        await settle(gpu)
        assert held.status == "pending"
    assert await holds(second, 3)


@one_loop
async def test_bad_slots(gpu, add, y):
    other, released = await gpu.zeros(64, "i4"), await gpu.zeros(64, "i4")
    released.release()
    with gpu.record() as graph:
        add(64, Slot("y", y), Slot("value", 1), 64)
        other.copy_from(Slot("y", y))
    for slots, reason in [
        ({"z": y}, "no slot 'z'"),
        ({"y": y[1:]}, "shape"),
        ({"y": y.reshape(8, 8)}, "shape"),
        ({"y": y.view("u4")}, "dtype"),
        ({"y": 1}, "slot 'y'"),
        ({"y": other}, "overlap"),
        ({"value": y}, "slot 'value'"),
        ({"value": 0.5}, "'value' expects int"),
    ]:
        with pytest.raises(aiogpu.ArgumentError, match=reason):
            graph.replay(**slots)
    with pytest.raises(aiogpu.ClosedError):
        graph.replay(y=released)
    for use in (
        lambda: add(64, y, Slot("value", 1), 64),
        lambda: kernels.unbuilt(gpu, "add")(64, Slot("y", y), 1, 64),
        lambda: y.fill(Slot("value", 1)),
        lambda: Slot("not a name", 1),
        lambda: Slot("outer", Slot("inner", 1)),
    ):
        with pytest.raises(aiogpu.ArgumentError, match=r"[Ss]lot"):
            use()
    graph.replay()
    assert await holds(other, 1)


@one_loop
async def test_what_cannot_be_recorded_raises_and_the_recording_goes_on(gpu, add, y):
    with gpu.record() as empty:
        pass
    async with gpu.stream() as stream:
        with gpu.record() as graph:
            task = add(64, y, 1, 64)
            for use in (
                y.read,
                lambda: y.write(np.ones(64, "i4")),
                lambda: gpu.array([1]),
                gpu.fence,
                stream.fence,
                stream.after,
                empty.replay,
                gpu.record().__enter__,
                lambda: task,
            ):
                with pytest.raises(aiogpu.Error, match="recorded"):
                    await use()
            with pytest.raises(aiogpu.ArgumentError, match="'value'"):
                add(64, y, 0.5, 64)
        with pytest.raises(aiogpu.ArgumentError):
            stream.after(task)
    await empty.replay()
    graph.replay()
    assert await holds(y, 1)


@one_loop
async def test_a_recording_that_did_not_succeed_cannot_be_replayed(gpu, add, y):
    with pytest.raises(ZeroDivisionError), gpu.record() as graph:
        add(64, y, 1, 64)
        raise ZeroDivisionError
    for use in (graph.replay, gpu.record().replay, graph.__enter__):
        with pytest.raises(aiogpu.Error, match="recorded"):
            use()
    add(64, y, 2, 64)
    assert await holds(y, 2)


async def test_only_the_calling_task_is_recorded(gpu, add, y):
    async def other():
        add(64, y, 100, 64)
        assert await holds(y, 100)

    with gpu.record() as graph:
        async with anyio.create_task_group() as group:
            group.start_soon(other)
        add(64, y, 1, 64)
    graph.replay()
    assert await holds(y, 101)


async def test_a_graph_keeps_its_buffers_and_a_replay_outlives_its_graph(gpu, record, y):
    source = await gpu.array(np.ones(64, "i4"))
    with record() as graph:
        y.copy_from(source)
        (await kernels.kernel(gpu, "add"))(64, y, 1, 64)
    source.release()
    await (await gpu.empty(64, "i4")).fill(9)
    async with GatedStreams(gpu) as beside:
        await beside.queue(graph.replay)
        del graph
        await (await gpu.empty(64, "i4")).fill(9)
    assert await holds(y, 2)
    assert gpu.statistics().bytes_in_use == y.nbytes


@one_loop
async def test_a_rebound_buffer_is_kept_only_for_its_replay(gpu, record, y):
    source = await gpu.zeros(64, "i4")
    with record() as graph:
        y.copy_from(Slot("source", source))
    for value in range(4):  # the same memory each time, as another buffer
        graph.replay(source=await gpu.array(np.full(64, value, "i4")))
        assert await holds(y, value)
        assert gpu.statistics().bytes_in_use == 2 * y.nbytes


async def test_kernels_may_still_be_building(gpu, record, y):
    other = await gpu.zeros(64, "i4")
    with record() as graph:
        y[:1].fill(0)
        for _ in range(2):
            kernels.unbuilt(gpu, "add")(64, Slot("y", y), Slot("value", 1), 64)
    graph.replay()
    graph.replay(y=other, value=5)
    assert graph.replay(value=100).withdraw()
    await graph.replay()
    graph.replay()
    assert (await y.read()).tolist() == [2] + [6] * 63
    assert await holds(other, 10)


@one_loop
@pytest.mark.parametrize("fault", ["argument", "build"])
async def test_a_fault_found_after_the_recording_fails_each_replay(gpu, y, fault):
    with gpu.record() as graph:
        failing(gpu, y) if fault == "argument" else kernels.broken(gpu)(64, y, 1, 64)
    for _ in range(2):
        with pytest.raises(aiogpu.ArgumentError if fault == "argument" else aiogpu.BuildError):
            await graph.replay()
        with pytest.raises(aiogpu.DependencyError):
            await y.read()


@one_loop
async def test_a_replay_meets_and_cures_failures_as_its_commands_would(gpu, record, y):
    out = await gpu.zeros(32, "i4")
    with record() as reads:
        out.copy_from(y[:32])
    with record() as covers:
        y.fill(1)
        out.copy_from(y[:32])
    failing(gpu, y)
    for wait in (reads.replay(), out.read()):
        with pytest.raises(aiogpu.DependencyError):
            await wait
    await covers.replay()
    assert await holds(out, 1)


@one_loop
async def test_a_long_graph_keeps_its_order_and_its_place(gpu, record):
    blend, x = await kernels.kernel(gpu, "blend"), await gpu.zeros(1, "u4")
    buffers, total = [await gpu.zeros(1, "u4") for _ in range(3)], [0, 0, 0]
    with record() as graph:
        for index in range(1000):
            blend(1, x, buffers[index % 3], index, 1)
    for value in (1, 2):
        x.fill(value)
        task = graph.replay()
        for index in range(1000):
            total[index % 3] = (total[index % 3] * 31 + value + index) % 2**32
    await kernels.until(lambda: gpu.statistics().launches > 1000)
    assert not task.withdraw()
    x.fill(0)
    assert [int((await buffer.read())[0]) for buffer in buffers] == total
    assert gpu.statistics().launches == 2000


@one_loop
async def test_calls_that_look_alike_keep_their_own_dependencies(gpu):
    blend = await kernels.kernel(gpu, "blend")
    a, b, c, d = [await gpu.zeros(1, "u4") for _ in range(4)]
    with gpu.record() as graph:
        blend(0, a, b, 1, 1)  # touches nothing
        blend(1, a, b, 1, 1)
        blend(1, x=a, y=c, salt=1, n=1)
        blend(1, y=a, x=c, salt=1, n=1)
        blend(1, a, Slot("out", b), 1, 1)
        blend(1, a, Slot("out", d), 1, 1)
    copies = [await gpu.zeros(1, "u4") for _ in range(4)]
    async with GatedStreams(gpu) as beside:
        await beside.queue(graph.replay)
        tasks = [copy.copy_from(each) for copy, each in zip(copies, (a, b, c, d), strict=True)]
        await settle(gpu)
        assert {task.status for task in tasks} == {"pending"}
    assert [int((await copy.read())[0]) for copy in copies] == [2, 34, 1, 3]
