"""Traces, read back from the files that they save."""

import contextlib
import gc
import json
from itertools import pairwise
from time import perf_counter

import anyio
import numpy as np
import pytest

import aiogpu
from aiogpu import _testing
from tests import kernels
from tests.conformance.core import overriding

pytestmark = pytest.mark.anyio
one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])


class Saved:
    """A trace's file, checked for what every viewer needs."""

    def __init__(self, trace, path):
        trace.save(path)
        self.document = json.loads(path.read_text(encoding="utf-8"))
        self.all = self.document["traceEvents"]
        names = {e["tid"]: e["args"]["name"] for e in self.all if e["name"] == "thread_name"}
        self.rows = {name: [] for name in names.values()}
        assert len(self.rows) == len(names)
        self.events = [event for event in self.all if event["ph"] in "Xi"]
        for event in self.events:
            assert event["ts"] >= 0 and event.get("dur", 0) >= 0
            assert 0 <= event["args"].get("queued_us", 0) <= event["ts"]
            self.rows[names[event["tid"]]].append(event)
        for row in self.rows.values():
            assert all(end(first) <= second["ts"] for first, second in pairwise(row))

    def of(self, kind):
        return sorted((e for e in self.events if e["cat"] == kind), key=lambda e: e["ts"])


def end(event):
    return event["ts"] + event.get("dur", 0)


@pytest.fixture
def saved(tmp_path):
    return lambda trace: Saved(trace, tmp_path / "trace.json")


async def built(gpu, name):
    """A kernel whose whole build has ended, and so stays out of the trace."""
    program = await gpu.build(kernels.source(gpu.backend, name))
    return program[kernels.entry(gpu.backend, name)]


async def adder(gpu):
    add, y = await built(gpu, "add"), await gpu.zeros(4, "i4")
    await add(4, y, 0, 4)
    return add, y


async def test_every_kind_of_work_is_on_its_row_in_order(gpu, saved):
    host = np.arange(1 << 18, dtype="i4")
    began = perf_counter()
    async with gpu.trace() as trace:
        program = gpu.build(kernels.source(gpu.backend, "add"))
        add = program[kernels.entry(gpu.backend, "add")]
        y, small = await gpu.array(host), await gpu.array(host[:4])
        add(y.size, y, 1, y.size)
        y[:8].fill(0)
        small.copy_from(y[6:10])
        assert (await small.read()).tolist() == [0, 0, 9, 10]
        await y.read()
        await program
    elapsed = (perf_counter() - began) * 1e6
    file = saved(trace)
    rows = [name for name in file.rows if "#" not in name]
    assert rows == ["builds", "uploads", "default stream", "downloads"]
    (build,), (launch, fill, copy) = file.rows["builds"], file.rows["default stream"]
    assert [event["name"] for event in (launch, fill, copy)] == [add.name, "fill", "copy"]
    assert next(iter(program.kernels)) in build["name"] and launch["ts"] > build["ts"]
    assert (fill["args"]["bytes"], copy["args"]["bytes"]) == (32, 16)
    assert {event["args"]["clock"] for event in (launch, fill, copy)} == {"device"}
    up = {event["args"]["bytes"]: event for event in file.of("upload")}
    down = {event["args"]["bytes"]: event for event in file.of("download")}
    assert set(up) == set(down) == {16, host.nbytes}
    # Large transfers are timed by the host, so these hold only if the clocks are aligned.
    assert end(up[host.nbytes]) <= launch["ts"]
    assert end(copy) <= down[16]["ts"] <= end(down[16]) <= down[host.nbytes]["ts"]
    assert max(map(end, file.events)) <= elapsed
    assert {event["args"]["status"] for event in file.events} == {"done"}


@one_loop
async def test_a_kernel_is_a_launch_whatever_it_is_called(opencl_gpu, saved):
    names = ["graph", "fill", "copy", "upload", "download", "read", "write", "fence"]
    source = "".join(f"kernel void {name}(global int *y) {{ y[0] += 1; }}" for name in names)
    program, y = await opencl_gpu.build(source, split=False), await opencl_gpu.zeros(1, "i4")
    await opencl_gpu.fence()
    async with opencl_gpu.trace() as trace:
        for name in names:
            program[name](1, y)
    assert [(e["name"], e["cat"]) for e in saved(trace).events] == [(n, "launch") for n in names]


@one_loop
async def test_durations_are_the_devices_own(gpu, saved):
    spin, y = await built(gpu, "spin"), await gpu.zeros(1, "u4")
    await spin(1, y, 1)
    async with gpu.trace() as trace:
        for _ in range(5):
            spin(1, y, 0)
            spin(1, y, 60)
    times = [event["dur"] for event in saved(trace).of("launch")]
    assert len(times) == 10 and min(times[1::2]) > 2 * min(times[::2])


@one_loop
@pytest.mark.parametrize("count", [40, 300])
@pytest.mark.parametrize("native", [False, None])
async def test_a_replay_is_one_event_that_covers_all_its_launches(gpu, saved, count, native):
    spin, y = await built(gpu, "spin"), await gpu.zeros(1, "u4")
    with gpu.record(native=native) as graph:
        for _ in range(count):
            spin(1, y, 20)
    await graph.replay()
    async with gpu.trace() as trace:
        graph.replay()
        for _ in range(5):
            spin(1, y, 20)
    file = saved(trace)
    (replay,) = file.of("graph")
    assert replay["args"]["launches"] == count
    assert replay["dur"] > count / 8 * min(event["dur"] for event in file.of("launch"))


async def test_time_behind_a_gate_is_time_queued(gpu, saved):
    (add, y), (_, other) = await adder(gpu), await adder(gpu)
    async with gpu.trace() as trace:
        await add(4, other, 1, 4)
        async with gpu.stream(priority=2) as stream:
            gate = kernels.hold(stream)
            add(4, y, 1, 4)
            async with gpu.stream():
                await add(4, other, 1, 4)
            gate.open()
    file = saved(trace)
    assert list(file.rows) == ["default stream", "stream 1 (priority 2)", "stream 2"]
    (held,), (passing,) = file.rows["stream 1 (priority 2)"], file.rows["stream 2"]
    queued = held["ts"] - held["args"]["queued_us"]
    assert queued < passing["ts"] <= end(passing) < queued + held["args"]["before_submit_us"]
    backlog = [event["args"]["commands"] for event in file.all if event["ph"] == "C"]
    assert backlog == [1, 0, 1, 2, 1, 0]


async def test_leaving_waits_for_its_own_work_alone(gpu, saved):
    (add, y), (_, other) = await adder(gpu), await adder(gpu)
    async with gpu.stream() as stream:
        gate = kernels.hold(stream)
        earlier = add(4, other, 1, 4)
        async with gpu.stream():
            async with gpu.trace() as trace:
                task = add(4, y, 1, 4)
            assert (task.status, earlier.status) == ("done", "pending")
        gate.open()
    assert len(saved(trace).events) == 1


@pytest.mark.parametrize("how", ["error", "cancellation"])
async def test_leaving_early_returns_at_once_and_withdraws_nothing(gpu, saved, how):
    add, y = await adder(gpu)
    async with gpu.stream() as stream:
        with anyio.CancelScope() as scope, contextlib.suppress(KeyError):
            async with gpu.trace() as trace:
                await add(4, y, 1, 4)
                gate = kernels.hold(stream)
                held = add(4, y, 1, 4)
                if how == "error":
                    raise KeyError
                scope.cancel()
        assert held.status == "pending" and not _testing.activity(gpu).tracing
        gate.open()
    assert (await y.read())[0] == 2
    assert len(saved(trace).events) == 1


@one_loop
async def test_work_that_never_ran_is_marked_and_its_failure_left_to_others(gpu, saved):
    add, y = await adder(gpu)
    async with gpu.stream():
        async with gpu.trace() as trace:
            assert add(4, y, 1, 4).withdraw()
            failing = kernels.broken(gpu)(4, y, 1, 4)
        with pytest.raises(aiogpu.BuildError):
            await failing
    file = saved(trace)
    marks = [(event["ph"], event["args"]["status"]) for event in file.of("launch")]
    assert marks == [("i", "withdrawn"), ("i", "failed")]
    assert file.of("build")[0]["args"]["status"] == "failed"


@one_loop
async def test_overlapping_builds_get_a_track_each(gpu, saved):
    async with gpu.trace() as trace:
        for program in [gpu.build(kernels.source(gpu.backend, "add")) for _ in range(3)]:
            await program
    assert list(saved(trace).rows) == ["builds", "builds #2", "builds #3"]


@one_loop
async def test_many_streams_share_rows(gpu, saved):
    add, y = await adder(gpu)
    async with gpu.trace() as trace:
        for _ in range(40):
            async with gpu.stream():
                add(4, y, 1, 4)
    (row,) = saved(trace).rows.values()
    assert [event["args"]["stream"] for event in row] == list(range(1, 41))


@one_loop
async def test_full_batches_and_nested_traces_change_no_result(gpu, saved):
    add, y = await adder(gpu)

    def launch(count):
        for _ in range(count):
            add(4, y, 1, 4)

    launch(200)  # in part submitted already, without timestamps
    async with gpu.trace() as outer:
        launch(700)
        async with gpu.trace() as inner:
            launch(300)
    launch(200)
    assert (await y.read())[0] == 1400
    assert [len(saved(trace).of("launch")) for trace in (outer, inner)] == [1000, 300]
    assert {event["args"]["clock"] for event in saved(outer).events} == {"device"}


@one_loop
@overriding(trace_events=10)
async def test_a_full_trace_says_so_and_still_waits(gpu, saved, logs):
    add, y = await adder(gpu)
    async with gpu.trace() as trace:
        tasks = [add(4, y, 1, 4) for _ in range(25)]
    file = saved(trace)
    assert tasks[-1].done() and len(file.events) == 10
    assert file.document["otherData"]["dropped"] == 15 and "15 dropped" in repr(trace)
    assert [event["event"] for event in logs].count("trace is full") == 1


@one_loop
@overriding(timestamps=False)
async def test_without_timestamps_the_hosts_times_stand_in(gpu, saved):
    add, y = await adder(gpu)
    async with gpu.trace() as trace:
        add(4, y, 1, 4)
        add(4, y, 1, 4)
    assert [event["args"]["clock"] for event in saved(trace).events] == ["host", "host"]


async def test_a_lost_device_ends_the_wait(gpu, saved, logs):
    add, y = await adder(gpu)

    async def lose_during_the_wait():
        await anyio.wait_all_tasks_blocked()
        _testing.lose(gpu)

    async with anyio.create_task_group() as group:
        with pytest.raises(aiogpu.DeviceLostError):
            async with gpu.stream() as stream, gpu.trace() as trace:
                kernels.hold(stream)
                add(4, y, 1, 4)
                group.start_soon(lose_during_the_wait)
    assert [event["args"]["status"] for event in saved(trace).events] == ["failed"]


@one_loop
async def test_a_trace_outlives_its_device_and_is_saved_from_a_thread(selector, saved):
    async with aiogpu.open(selector) as gpu, gpu.trace() as trace:
        await gpu.zeros(4, "i4")
    freed = _testing.watch(gpu)
    del gpu

    def collected():
        gc.collect()
        return freed()

    await kernels.until(collected)
    assert len((await anyio.to_thread.run_sync(saved, trace)).of("fill")) == 1


@one_loop
async def test_misuse_is_explained(gpu, saved):
    trace = gpu.trace()
    with pytest.raises(aiogpu.Error, match="async with"):
        saved(trace)
    async with trace:
        pass
    assert saved(trace).events == []
    with pytest.raises(aiogpu.ArgumentError, match="path"):
        trace.save(1)
    with pytest.raises(aiogpu.Error, match="entered once"):
        await trace.__aenter__()
