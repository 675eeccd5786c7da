"""What only the CUDA backend does. The last few tests need no card."""

import ctypes
import json
import math
import time
from functools import partial

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import _testing
from tests import kernels
from tests.conformance.core import holds, one_loop, python
from tests.conftest import SELECTORS

pytestmark = pytest.mark.anyio

BLOCKS = """
__device__ void count(unsigned *out) {
    if (atomicAdd(out, 1)) return;
    out[1] = blockDim.x; out[2] = blockDim.y; out[3] = blockDim.z; }
__global__ void loose(unsigned *out) { count(out); }
__global__ void __launch_bounds__(64) bounded(unsigned *out) { count(out); }
"""
SHARED = """
extern __shared__ int cells[];
__device__ void reverse(int *y, int n) {
    for (int i = threadIdx.x; i < n; i += blockDim.x) cells[i] = y[i];
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = cells[n - 1 - i]; }
__global__ void plain(int *y, int n) { reverse(y, n); }
__global__ void mixed(int *y, int n) {
    __shared__ volatile int fixed[256];
    fixed[threadIdx.x] = n;
    __syncthreads();
    reverse(y, fixed[blockDim.x - 1 - threadIdx.x]); }
"""
in_and_out_of_graphs = pytest.mark.parametrize("recorded", [False, True], ids=["plain", "graph"])


def run(gpu, recorded, work):
    if not recorded:
        return work()
    with gpu.record(native=True) as graph:
        work()
    return graph.replay()


@one_loop
async def test_only_a_selector_that_names_cuda_gives_it(cuda_gpu, monkeypatch):
    info, usual = cuda_gpu.info, await aiogpu.devices()
    assert {each.backend for each in await aiogpu.devices("cuda")} == {"cuda"}
    assert "cuda" not in {each.backend for each in usual}
    assert (info.kind, info.limits.alignment) == ("gpu", 16)
    for selector in (None, info.uuid, f"GPU-{info.uuid}"):
        if any(selector is None or each.uuid == info.uuid for each in usual):
            async with aiogpu.open(selector) as gpu:
                assert gpu.info in usual
        else:
            with pytest.raises(aiogpu.DeviceNotFoundError):
                await aiogpu.open(selector)
    monkeypatch.setenv("AIOGPU_DEVICE", f"cuda:GPU-{info.uuid}")
    async with aiogpu.open() as gpu:
        assert gpu.info == info


@one_loop
@pytest.mark.parametrize(("name", "most"), [("loose", 1024), ("bounded", 64)])
async def test_the_block_that_is_picked_divides_the_size(cuda_gpu, name, most):
    kernel, blocks = await cuda_gpu.build(BLOCKS)[name], {}
    for size in [
        *[(n, 1, 1) for n in (1, 31, 257, 1000, 1031, 2 * 509, 1 << 16)],
        *[(640, 480, 1), (7, 1031, 1), (1, 4096, 1), (1, 1, 4096), (33, 35, 37), (64, 64, 64)],
    ]:
        out = await cuda_gpu.zeros(4, "u4")
        kernel(size, out)
        threads, *block = (await out.read()).tolist()
        assert threads == math.prod(size)
        assert not np.remainder(size, block).any() and math.prod(block) <= most
        blocks[size] = math.prod(block)
    assert all(blocks[size] % 32 == 0 for size in [(1 << 16, 1, 1), (640, 480, 1), (64, 64, 64)])


@one_loop
async def test_a_block_that_is_too_large_is_refused_at_the_call(cuda_gpu):
    program, out = await cuda_gpu.build(BLOCKS), await cuda_gpu.zeros(4, "u4")
    for kernel, size, local, why in [
        (program.loose, 2048, 2048, "max_local_size"),
        (program.loose, (1, 1, 128), (1, 1, 128), "max_local_size"),
        (program.loose, (64, 64), (64, 64), "1024 work-items"),
        (program.bounded, 128, 128, "64 work-items"),
        (program.loose, aiogpu.Groups(2), None, "local="),
    ]:
        with pytest.raises(aiogpu.ArgumentError, match=why):
            kernel(size, out, local=local)
    program.loose(1025, out, local=1024)
    assert (await out.read()).tolist() == [2048, 1024, 1, 1]


@one_loop
@in_and_out_of_graphs
async def test_a_trailing_local_is_the_dynamic_shared_memory(cuda_gpu, recorded):
    gpu, most = cuda_gpu, cuda_gpu.info.limits.max_local_memory
    program = await gpu.build(SHARED)
    assert most > 48 << 10  # past which the driver has to be asked
    for kernel, nbytes in [
        *[(program.plain, nbytes) for nbytes in (4, 1000, 48 << 10, (48 << 10) + 4, most)],
        (program.mixed, most - 1024),
    ]:
        host = np.arange(nbytes // 4, dtype="i4")
        y = await gpu.array(host)
        run(gpu, recorded, partial(kernel, 64, y, y.size, aiogpu.Local(nbytes), local=64))
        assert_array_equal(await y.read(), host[::-1])


@one_loop
async def test_dynamic_shared_memory_is_checked_at_the_call(cuda_gpu):
    program, y = await cuda_gpu.build(SHARED), await cuda_gpu.array(np.arange(2, dtype="i4"))
    most, local = cuda_gpu.info.limits.max_local_memory, aiogpu.Local
    for kernel, args, why in [
        (program.plain, (y, 2), r"aiogpu\.Local\(nbytes\)"),
        (program.plain, (y, local(8), 2), "last"),
        (program.plain, (y, 2, local(8), local(8)), "got 3"),
        (program.plain, (y, 2, local(most + 1)), f"{most + 1:,} bytes"),
        (program.mixed, (y, 2, local(most)), f"{most + 1024:,} bytes"),
    ]:
        with pytest.raises(aiogpu.ArgumentError, match=why):
            kernel(1, *args)
    cuda_gpu.build(SHARED).plain(1, local(8), y=y, n=2)  # while it is still building
    assert (await y.read()).tolist() == [1, 0]


@one_loop
@in_and_out_of_graphs
async def test_fills_of_every_pattern_size_and_alignment(cuda_gpu, recorded):
    """The driver has only aligned patterns of 1, 2 and 4 bytes."""
    cases = [
        (length, start, count)
        for length in (*range(1, 10), 12, 16, 24, 100)
        for start in (0, 1, 2, 4)
        for count in (1, 2, 37)
    ]
    expected = np.full((len(cases), 4096), 0xEE, "u1")
    memory, fills = await cuda_gpu.array(expected.ravel()), []
    for row, (length, start, count) in enumerate(cases):
        pattern, at = np.arange(1, length + 1, dtype="u1"), 4096 * row + start
        expected[row, start : start + length * count] = np.tile(pattern, count)
        dtype = np.dtype([("bytes", "u1", (length,))])
        fills.append((memory[at : at + length * count].view(dtype), pattern.view(dtype)[0]))
    run(cuda_gpu, recorded, lambda: [view.fill(value) for view, value in fills])
    assert_array_equal((await memory.read()).reshape(expected.shape), expected)


@one_loop
@pytest.mark.parametrize("native", [None, True, False])
async def test_a_recording_is_replayed_as_one_cuda_graph(tap, cuda_gpu, native):
    gpu, add = cuda_gpu, await kernels.kernel(cuda_gpu, "add")
    *parts, total = [await gpu.zeros(64, "i4") for _ in range(21)]
    with gpu.record(native=native) as graph:
        for index, y in enumerate(parts):  # more side by side than a graph has branches
            y.fill(index)
            add(64, y, 1, 64)
            total[index : index + 1].copy_from(y[:1])
        add(64, total, 100, 20)
    for _ in range(2):  # one that is replayed only once may not be worth a graph
        await graph.replay()
    await total.fill(0)
    tap.reset()
    for _ in range(3):
        await graph.replay()
    assert graph.native is (native is not False)
    counts = [tap.calls[name] for name in ("cuGraphCreate", "cuGraphLaunch", "cuLaunchKernel")]
    assert counts == ([0, 3, 0] if graph.native else [0, 0, 3 * 21])
    assert (await total.read())[:20].tolist() == list(range(101, 121))


@one_loop
async def test_an_urgent_stream_gets_a_higher_hardware_priority(tap, cuda_gpu):
    add, y = await kernels.kernel(cuda_gpu, "add"), await cuda_gpu.zeros(64, "i4")
    await cuda_gpu.fence()
    for priority in (-1000, -1, 0, 1, 1000):
        async with cuda_gpu.stream(priority):
            add(64, y, 1, 64)
    lowest, low, usual, high, highest = tap.priorities
    assert lowest >= low > usual > high >= highest
    assert await holds(y, 5)


@one_loop
async def test_work_keeps_its_order_across_hardware_priorities(cuda_gpu):
    spin = await kernels.kernel(cuda_gpu, "spin")
    mixed, plain = await cuda_gpu.zeros(1, "u4"), await cuda_gpu.zeros(1, "u4")
    await spin(1, plain, 6 * 300)

    async def step(priority, task_status):
        async with cuda_gpu.stream(priority):
            task = spin(1, mixed, 300)
            while task.status == "pending":  # so that the next can't take it along
                await anyio.lowlevel.checkpoint()
            task_status.started()

    async with anyio.create_task_group() as group:
        for priority in (-1, 0, 2, 0, 1, 3):
            await group.start(step, priority)
    assert await mixed.read() == await plain.read()


@one_loop
async def test_memory_comes_and_goes_without_waiting_for_work(tap, cuda_gpu):
    gpu, size = cuda_gpu, 20 << 20
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(64, "i4")
    await gpu.fence()
    tap.stall()
    task = add(64, y, 1, 64)
    await kernels.until(lambda: task.status == "running")
    before = tap.allocated
    tap.reset()
    with anyio.fail_after(60):
        buffer = await gpu.empty(size, "u1")
        assert tap.allocated >= before + size
        buffer.release()
        _testing.trim(gpu)
        await _testing.releases_done(gpu)
    assert tap.allocated <= before and not task.done()
    assert tap.calls["cuMemAllocFromPoolAsync"] == 1 and tap.calls["cuMemFreeAsync"]
    assert not tap.count(("cuMemAlloc", "cuMemFree", "cuCtxSynchronize"))
    tap.resume()
    assert await holds(y, 1)


@one_loop
async def test_a_trace_is_timed_by_events_however_long_it_lasts(cuda_gpu, tmp_path):
    spin, y = await kernels.kernel(cuda_gpu, "spin"), await cuda_gpu.zeros(1, "u4")
    await spin(1, y, 1)
    began = time.perf_counter()
    async with cuda_gpu.trace() as trace:
        # Long enough that the event from which the others are measured is replaced.
        while time.perf_counter() < began + 0.4 or cuda_gpu.statistics().launches < 20:
            spin(1, y, 10)
            await spin(1, y, 100)
    elapsed = (time.perf_counter() - began) * 1e6
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text("utf-8"))["traceEvents"]
    launches = sorted((e for e in events if e.get("cat") == "launch"), key=lambda e: e["ts"])
    assert {event["args"]["clock"] for event in launches} == {"device"}
    starts, lengths = np.array([(event["ts"], event["dur"]) for event in launches]).T
    assert (starts + lengths <= [*starts[1:], elapsed]).all()
    # The least of each, as another process on the card only ever adds time.
    assert lengths[1::2].min() > 3 * lengths[::2].min()
    assert lengths[1::2].min() > 20  # microseconds, for 100,000 steps that each need the last


@one_loop
async def test_what_a_kernel_prints_has_arrived_when_its_task_ends(cuda_gpu, capfd):
    source = '__global__ void say(int n) { printf("thread %d of %d\\n", threadIdx.x, n); }'
    await cuda_gpu.build(source).say(2, 2)
    ctypes.CDLL(None).fflush(None)
    assert {"thread 0 of 2", "thread 1 of 2"} <= set(capfd.readouterr().out.splitlines())


@pytest.mark.backends("cuda")
def test_an_illegal_access_says_that_the_process_must_restart():
    script = f"""
        import anyio, aiogpu, pytest
        SELECTOR = {SELECTORS["cuda"]!r}
        SOURCE = "__global__ void poke(int *y, long long at) {{ y[at] = 1; }}"

        def must_restart():
            return pytest.raises(aiogpu.DeviceLostError, match="process must restart")

        async def main():
            async with aiogpu.open(SELECTOR) as gpu:
                poke, y = await gpu.build(SOURCE).poke, await gpu.zeros(4, "i4")
                with must_restart() as caught:
                    await poke(1, y, 1 << 42)
                print(caught.value)
                with must_restart():
                    await y.read()
                with must_restart():
                    await aiogpu.open(SELECTOR)
            try:  # with no user left, the context is gone, and a driver may grant a new one
                async with aiogpu.open(SELECTOR) as gpu:
                    assert (await (await gpu.array([7])).read()).tolist() == [7]
            except aiogpu.DeviceLostError as error:
                assert "process must restart" in str(error)
        anyio.run(main)
    """
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in python(script)


OPEN = """
import anyio, aiogpu
async def main():
    assert await aiogpu.devices("cuda") == []
    try:
        await aiogpu.open("cuda")
    except aiogpu.DeviceNotFoundError as error:
        print(error)
anyio.run(main)
"""


def test_without_the_extra_the_error_names_it():
    message = python('import sys; sys.modules["cuda.bindings"] = None' + OPEN)
    assert "cuda-bindings is not installed" in message and "[cuda]" in message


@pytest.mark.needs("cuda")
def test_without_a_driver_or_a_card_the_error_says_so():
    message = python(OPEN, CUDA_VISIBLE_DEVICES="")
    assert "driver is not installed" in message or "no driver lists a device" in message
    assert "NVIDIA card" in message and "CUDA_VISIBLE_DEVICES is ''" in message
