"""What a graph keeps between replays, and what it puts off."""

import pytest

import aiogpu
from aiogpu import Slot
from aiogpu._engine import variants
from aiogpu._engine.calls import Call
from tests import kernels
from tests.conformance.core import has_command_buffers, holds, one_loop
from tests.conftest import BACKENDS, SELECTORS

pytestmark = [pytest.mark.anyio, one_loop]


@pytest.mark.parametrize("native", [True, False], ids=["native", "plain"])
async def test_alternating_between_buffers_records_each_once(gpu, native, monkeypatch):
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(64, "i4")
    real, recorded, other = variants.Planner, [], await gpu.zeros(64, "i4")
    monkeypatch.setattr(variants, "Planner", lambda: recorded.append(1) or real())
    with gpu.record(native=native and (has_command_buffers(gpu) or None)) as graph:
        add(64, Slot("y", y), 1, 64)
    for _ in range(10):
        graph.replay()
        await graph.replay(y=other[:])
    assert len(recorded) == 2
    assert await holds(other, 10)


async def test_ending_and_rebinding_a_long_graph_leave_most_calls_for_later(gpu, monkeypatch):
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(64, "i4")
    other, checked, prepare = await gpu.zeros(64, "i4"), [], Call.resolve
    with gpu.record() as graph:
        for value in range(500):
            add(64, Slot("y", y), value, 64)
        monkeypatch.setattr(Call, "resolve", lambda *a: checked.append(a) or prepare(*a))
    assert not checked
    graph.replay(y=other)
    assert len(checked) == 1
    graph.replay()
    assert await holds(other, sum(range(500)))
    assert await holds(y, sum(range(500)))


async def test_a_new_value_or_size_redoes_only_the_calls_that_take_it(gpu, monkeypatch):
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(64, "i4")
    with gpu.record() as graph:
        for value in range(500):
            add(64, y, value % 2, 64)
            add(Slot("n", 64), y, Slot("step", 0), 64)
    await graph.replay()
    checked, prepare = [], Call.resolve
    monkeypatch.setattr(Call, "resolve", lambda *a: checked.append(a) or prepare(*a))
    monkeypatch.setattr(variants, "Planner", None)
    for step in range(20):
        await graph.replay(step=step, n=64 * (step % 2))
    assert len(checked) == 20
    assert await holds(y, 21 * 250 + 500 * sum(range(1, 20, 2)))


@pytest.mark.parametrize("backend", [each for each in BACKENDS if each.values != ("opencl",)])
async def test_the_driver_keeps_what_it_has_recorded_around_a_changing_value(tap, backend):
    async with aiogpu.open(SELECTORS[backend]) as gpu:
        blend = await kernels.kernel(gpu, "blend")
        x, y, total = await gpu.zeros(1, "u4"), await gpu.zeros(1, "u4"), 0
        with gpu.record() as graph:
            for index in range(201):
                blend(1, x, y, Slot("salt", 0) if index == 100 else index, 1)
        for salt in range(5):
            tap.reset()
            await graph.replay(salt=salt)
            for index in range(201):
                total = (total * 31 + (salt if index == 100 else index)) % 2**32
        assert tap.count(("vkCmdDispatch", "cuLaunchKernel", "cuGraphAddKernelNode")) == 1
        assert await holds(y, total)


async def test_a_new_size_is_checked_once_for_calls_on_different_buffers(gpu, monkeypatch):
    add, ys = await kernels.kernel(gpu, "add"), [await gpu.zeros(128, "i4") for _ in range(200)]
    with gpu.record() as graph:
        for y in ys:
            add(Slot("n", 128), y, 1, 128)
    await graph.replay()
    checked, prepare = [], Call.resolve
    monkeypatch.setattr(Call, "resolve", lambda *a: checked.append(a) or prepare(*a))
    graph.replay(n=64)
    assert len(checked) == 1
    assert await holds(ys[-1][:64], 2) and await holds(ys[-1][64:], 1)


async def test_few_ways_to_cut_a_graph_are_kept(gpu):
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(64, "i4")
    with gpu.record() as graph:
        for index in range(20):
            add(64, y, Slot(f"by{index}", 0), 64)
    for index in range(20):
        await graph.replay(**{f"by{index}": index})
    assert len(graph._variants[()]._cuts) == 8
    assert await holds(y, sum(range(20)))
