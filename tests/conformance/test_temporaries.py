"""A buffer that is dropped while its work is queued lends its memory to a later one."""

import contextlib
import gc
import random
import sys

import anyio
import numpy as np
import pytest

import aiogpu
from tests import kernels
from tests.conformance.core import failing, frozen, holds, one_loop

pytestmark = [pytest.mark.anyio, one_loop]

N = 1024
BIG = 1 << 17  # elements, which are worth waiting for even while the pool has free blocks

_OPENCL = """kernel void stir(global const uint *x, global uint *y, uint salt, uint n) {
    size_t i = get_global_id(0); if (i < n) y[i] = x[n - 1 - i] * 31u + salt; }"""
_GLSL = """#version 450
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { uint x[]; };
layout(binding = 1) buffer Y { uint y[]; };
layout(push_constant) uniform P { uint salt; uint n; };
void main() { uint i = gl_GlobalInvocationID.x; if (i < n) y[i] = x[n - 1 - i] * 31u + salt; }"""

_CUDA = """__global__ void stir(const unsigned *x, unsigned *y, unsigned salt, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[n - 1 - i] * 31u + salt; }"""


class AbandonError(Exception):
    pass


@pytest.fixture
async def step(gpu):
    """Overwrites its second buffer with `stepped` of the first."""
    source = {"opencl": _OPENCL, "vulkan": _GLSL, "cuda": _CUDA}[gpu.backend]
    kernel = await gpu.build(source)[kernels.entry(gpu.backend, "stir")]
    return lambda x, y, salt=1: kernel(x.size, x, y, salt, x.size)


def stepped(x, salt=1, times=1):
    for _ in range(times):
        x = x[::-1] * np.uint32(31) + np.uint32(salt)
    return x


def in_use(gpu):
    return gpu.statistics().bytes_in_use


async def new(gpu, how, n=N):
    if how == "array":
        return await gpu.array(np.zeros(n, "u4"))
    return await getattr(gpu, how)(n, "u4")


async def chain(gpu, step, x, how="empty", length=50):
    for _ in range(length):
        y = await new(gpu, how, x.size)
        step(x, y)
        x = y
    return x


@contextlib.asynccontextmanager
async def beside(gpu, work, priority=0):
    """Gives the result of `work(stream)`, whose stream stays open until the block is left."""
    leave = anyio.Event()

    async def run(task_status):
        async with gpu.stream(priority) as stream:
            task_status.started(await work(stream))
            await leave.wait()

    async with anyio.create_task_group() as group:
        yield await group.start(run)
        leave.set()


@pytest.mark.parametrize("how", ["empty", "zeros", "array"])
@pytest.mark.parametrize("priority", [0, 1])
async def test_a_chain_of_fifty_holds_a_few(gpu, step, how, priority):
    host = np.arange(N, dtype="u4")
    with frozen(gpu):
        first = await gpu.array(host)
        stream = await gpu.stream(priority).__aenter__()
        last = await chain(gpu, step, first, how)
        assert in_use(gpu) <= 5 * host.nbytes
    await stream.__aexit__(None, None, None)
    assert np.array_equal(await last.read(), stepped(host, times=50))
    del first, last
    assert in_use(gpu) == 0


async def test_a_chain_fits_a_limit_that_its_temporaries_together_would_pass(selector):
    async with aiogpu.open(selector, memory_limit=8 * 4 * N) as gpu:
        blend = await kernels.kernel(gpu, "blend")
        with frozen(gpu), anyio.fail_after(60):
            x = await gpu.zeros(N, "u4")
            x = await chain(gpu, lambda x, y: blend(N, x, y, 1, N), x, "zeros")
        assert await holds(x, 50)


async def test_large_temporaries_of_one_stream_take_turns_though_unrelated(gpu, step):
    x, results = await gpu.zeros(BIG, "u4"), [await gpu.empty(N, "u4") for _ in range(20)]
    await gpu.fence()
    before = in_use(gpu)
    with frozen(gpu):
        for salt, result in enumerate(results):
            scratch = await gpu.empty(BIG, "u4")
            step(x, scratch, salt)
            result.copy_from(scratch[:N])
        held = in_use(gpu) - before
    assert held <= 4 * x.nbytes
    assert [await holds(result, salt) for salt, result in enumerate(results)] == [True] * 20


async def test_gated_temporaries_do_not_keep_those_of_another_stream_from_reuse(gpu, step):
    x = await gpu.zeros(BIG, "u4")

    async def gated(stream):
        return kernels.hold(stream), await chain(gpu, step, x, length=6)

    async with beside(gpu, gated) as (gate, _):
        before = in_use(gpu)
        with frozen(gpu):
            for _ in range(30):
                step(x, await gpu.empty(BIG, "u4"))
            held = in_use(gpu) - before
        gate.open()
    assert held <= 8 * x.nbytes


async def test_a_block_in_constant_use_keeps_nothing_of_its_earlier_buffers(gpu, step):
    x, counts = await gpu.zeros(N, "u4"), []
    for length in (200, 2000):
        with frozen(gpu):
            x = await chain(gpu, step, x, length=length)
        await gpu.fence()
        gc.collect()
        counts.append(sys.getallocatedblocks())
    assert counts[1] - counts[0] < 500


async def test_sizes_of_one_class_are_counted_as_they_were_asked_for(gpu):
    with frozen(gpu):
        for n in [BIG - index % 7 for index in range(30)]:
            y = await gpu.empty(n, "u4")
            y.fill(n)
        assert in_use(gpu) <= 4 * y.nbytes
    await gpu.fence()
    assert in_use(gpu) == y.nbytes
    del y
    assert in_use(gpu) == 0


@pytest.mark.parametrize("how", ["empty", "zeros"])
async def test_no_stream_waits_for_the_gated_temporaries_of_another(gpu, step, how):
    x = await gpu.zeros(BIG, "u4")

    async def gated(stream):
        return kernels.hold(stream), await chain(gpu, step, x, how, 6)

    async with beside(gpu, gated) as (gate, late):
        with anyio.fail_after(60):
            assert await holds(await chain(gpu, step, x, how, 2), 32)
        gate.open()
    assert await holds(late, stepped(np.zeros(1, "u4"), times=6))


@pytest.mark.parametrize("how", ["empty", "zeros"])
async def test_a_buffer_whose_first_launch_is_withdrawn_waits_for_no_gate(gpu, step, how):
    x = await gpu.zeros(N, "u4")

    async def gated(stream):
        return kernels.hold(stream), await chain(gpu, step, x, how, 3)

    async with beside(gpu, gated) as (gate, late):
        y = await new(gpu, how)
        assert step(late, y).withdraw()
        y.fill(7)
        with anyio.fail_after(60):
            assert await holds(y, 7)
        gate.open()


async def test_a_buffer_keeps_its_own_memory_if_its_first_write_is_partial(gpu, step):
    x = await gpu.zeros(N, "u4")
    with frozen(gpu):
        last = await chain(gpu, step, x, length=3)
        y = await gpu.empty(N, "u4")
        before = in_use(gpu)
        step(last[: N // 2], y[: N // 2])
        assert in_use(gpu) == before  # or the other half would wait for the chain
        y[N // 2 :].fill(7)
    assert await holds(y[N // 2 :], 7)


async def test_urgent_work_does_not_follow_the_temporaries_of_a_lesser_stream(gpu, step):
    x = await gpu.zeros(BIG, "u4")
    await gpu.fence()

    async def lesser(stream):
        buffers = [await gpu.empty(BIG, "u4") for _ in range(4)]
        return [buffer.fill(1) for buffer in buffers]

    async def urgent(stream):
        y, before = await gpu.empty(BIG, "u4"), in_use(gpu)
        step(x, y)
        return before - in_use(gpu)

    async with contextlib.AsyncExitStack() as streams:
        with frozen(gpu):
            await streams.enter_async_context(beside(gpu, lesser, -1))
            saved = await streams.enter_async_context(beside(gpu, urgent, 1))
    assert saved == 0


@pytest.mark.parametrize("how", ["empty", "zeros", "array"])
async def test_a_withdrawn_chain_gives_all_back(gpu, step, how):
    host = np.arange(N, dtype="u4")
    x = await gpu.array(host)
    await chain(gpu, step, x, how, 3)
    with contextlib.suppress(AbandonError):
        async with gpu.stream():
            last = await chain(gpu, step, x, how, 10)
            raise AbandonError
    result = await chain(gpu, step, x, how, 10)
    assert np.array_equal(await result.read(), stepped(host, times=10))
    await gpu.fence()
    del x, last, result
    assert in_use(gpu) == 0


async def test_a_failure_does_not_pass_to_the_next_buffer_in_the_same_memory(gpu):
    async with gpu.stream() as stream:
        for _ in range(4):
            failing(gpu, await gpu.empty(BIG, "i4"))
        kept = [await gpu.zeros(BIG, "i4") for _ in range(4)]
        for buffer in kept:
            buffer.fill(3)
        assert [await holds(buffer, 3) for buffer in kept] == [True] * 4
        for _ in range(4):
            with pytest.raises(aiogpu.ArgumentError):
                await stream.fence()


async def test_a_buffer_that_a_graph_has_used_stays_where_it_is(gpu, step):
    x, y, z = await gpu.zeros(N, "u4"), await gpu.empty(N, "u4"), await gpu.empty(N, "u4")
    with gpu.record() as graph:
        step(x, y, 5)
        step(y, z, 6)
    graph.replay().withdraw()
    step(await chain(gpu, step, x, length=3), y)
    await graph.replay()
    assert await holds(y, 5)
    assert await holds(z, 5 * 31 + 6)


class Shuffle:
    """Random work on a few live buffers, each beside the array that it should hold."""

    def __init__(self, gpu, step, seed):
        self.gpu, self.step, self.rng = gpu, step, random.Random(seed)
        self.n = self.rng.choice([N, N, BIG])
        self.live = []

    def keep(self, buffer, host):
        self.live.append((buffer, host))
        if len(self.live) > 3:
            del self.live[self.rng.choice([0, 0, 1, 2])]

    def source(self):
        return self.rng.choice(self.live[-2:])

    async def upload(self):
        host = np.arange(self.n, dtype="u4") + np.uint32(self.rng.randrange(1000))
        self.keep(await self.gpu.array(host), host)

    async def launch(self):
        (x, host), salt = self.source(), self.rng.randrange(1000)
        y = await new(self.gpu, self.rng.choice(["empty", "zeros", "array"]), self.n)
        self.step(x, y, salt)
        self.keep(y, stepped(host, salt))

    async def launch_on_half(self):
        (x, host), half = self.source(), self.n // 2
        y = await self.gpu.zeros(self.n, "u4")
        self.step(x[half:], y[:half])
        self.keep(y, np.concatenate([stepped(host[half:]), np.zeros(half, "u4")]))

    async def copy(self):
        (x, host), y = self.source(), await self.gpu.empty(self.n, "u4")
        y.copy_from(x)
        self.keep(y, host)

    async def fill(self):
        y, value = await self.gpu.empty(self.n, "u4"), self.rng.randrange(1000)
        y.fill(value)
        self.keep(y, np.full(self.n, value, "u4"))

    async def withdraw(self):
        (x, host), y = self.source(), await self.gpu.zeros(self.n, "u4")
        went = self.step(x, y).withdraw()
        self.keep(y, np.zeros_like(host) if went else stepped(host))

    async def abandon(self):
        x, host = self.source()
        with contextlib.suppress(AbandonError):
            async with self.gpu.stream(self.rng.randrange(3)):
                x = await chain(self.gpu, self.step, x, self.rng.choice(["empty", "zeros"]), 4)
                y = await self.gpu.zeros(self.n, "u4")
                task = self.step(x, y)
                raise AbandonError
        went = task.status == "withdrawn"
        self.keep(y, np.zeros_like(host) if went else stepped(host, times=5))

    async def replay(self):
        (x, host), y = self.source(), await self.gpu.empty(self.n, "u4")
        with self.gpu.record() as graph:
            self.step(x, y)
        graph.replay()
        self.keep(y, stepped(host))

    async def check(self):
        buffer, host = self.rng.choice(self.live)
        assert np.array_equal(await buffer.read(), host)

    async def go(self, steps):
        weights = {
            self.launch: 12,
            self.upload: 1,
            self.launch_on_half: 1,
            self.copy: 2,
            self.fill: 2,
            self.withdraw: 2,
            self.abandon: 2,
            self.replay: 0.5,
            self.check: 1,
        }
        async with self.gpu.stream(self.rng.randrange(2)):
            await self.upload()
            for action in self.rng.choices(list(weights), list(weights.values()), k=steps):
                await action()
            while self.live:
                buffer, host = self.live.pop()
                assert np.array_equal(await buffer.read(), host)


@pytest.mark.parametrize("seed", range(4))
async def test_random_work_gives_what_numpy_does_and_all_memory_returns(gpu, step, seed):
    async with anyio.create_task_group() as group:
        for index in range(3):
            group.start_soon(Shuffle(gpu, step, 3 * seed + index).go, 80)
    await gpu.fence()
    assert in_use(gpu) == 0
