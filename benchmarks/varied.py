"""Launches that don't repeat: other values, other buffers, new buffers."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import numpy as np

import aiogpu
from benchmarks.cuda_peers import CuPy
from benchmarks.measure import Row, Work, against, cpu_tick, interleave
from benchmarks.peers import Peers, PyOpenCL
from benchmarks.workloads import N, build, check

COUNT = 1000
BUFFERS = 512  # inputs, and as many outputs, so that few pairs come twice
ROUNDS = 15
CPU_SECONDS = 5  # the most that is spent on outlasting a coarse clock
ON_OTHERS_TARGET = {"opencl": {"pyopencl": 0.8}, "vulkan": {"CuPy": 0.6}, "cuda": {"CuPy": 0.75}}
Launches = list[tuple[int, int, float]]  # the input, the output and the value of each


class Ours:
    @classmethod
    async def make(cls, gpu: aiogpu.Device, inputs: np.ndarray) -> "Ours":
        self = cls()
        self._gpu = gpu
        self._axpy, self._shift = await build(gpu, "axpy"), await build(gpu, "shift")
        self._xs = [await gpu.array(row) for row in inputs]
        self._ys = [await gpu.zeros(N, "f4") for _ in inputs]
        return self

    async def on_buffers(self, launches: Launches) -> None:
        self.launch(launches)
        await self.finish()

    def launch(self, launches: Launches) -> None:
        axpy, xs, ys = self._axpy, self._xs, self._ys
        for x, y, a in launches:
            axpy(N, xs[x], ys[y], a)

    async def finish(self) -> None:
        await self._gpu.fence()

    async def into_new_buffers(self, launches: Launches) -> np.ndarray:
        gpu, shift, x = self._gpu, self._shift, self._xs[0]
        for _, _, a in launches:
            y = await gpu.empty(N, "f4")
            shift(N, x, y, a)
            x = y
        return await x.read()

    async def outputs(self) -> np.ndarray:
        return np.array([await y.read() for y in self._ys])


class WithPyOpenCL:
    def __init__(self, peer: PyOpenCL, inputs: np.ndarray) -> None:
        self._peer, self._shift = peer, peer.new_kernel("shift")
        self._xs = [peer.buffer(row) for row in inputs]
        self._ys = [peer.buffer(np.zeros(N, "f4")) for _ in inputs]

    async def on_buffers(self, launches: Launches) -> None:
        self.launch(launches)
        await self.finish()

    def launch(self, launches: Launches) -> None:
        axpy, queue, xs, ys = self._peer.kernel, self._peer.queue, self._xs, self._ys
        for x, y, a in launches:
            axpy(queue, (N,), None, xs[x], ys[y], a)

    async def finish(self) -> None:
        self._peer.queue.finish()

    async def into_new_buffers(self, launches: Launches) -> np.ndarray:
        shift, queue, allocate, x = self._shift, self._peer.queue, self._peer.pool, self._xs[0]
        for _, _, a in launches:
            y = allocate(4 * N)
            shift(queue, (N,), None, x, y, a)
            x = y
        return self._read(x)

    async def outputs(self) -> np.ndarray:
        return np.array([self._read(y) for y in self._ys])

    def _read(self, buffer: Any) -> np.ndarray:
        out = np.empty(N, "f4")
        self._peer.cl.enqueue_copy(self._peer.queue, out, buffer)
        return out


class WithCuPy:
    def __init__(self, peer: CuPy, inputs: np.ndarray) -> None:
        self._peer, self._shift = peer, peer.new_kernel("shift")
        with peer.stream:
            self._xs = [peer.cupy.asarray(row) for row in inputs]
            self._ys = [peer.cupy.zeros(N, "f4") for _ in inputs]

    async def on_buffers(self, launches: Launches) -> None:
        self.launch(launches)
        await self.finish()

    def launch(self, launches: Launches) -> None:
        axpy, xs, ys, single = self._peer.kernel, self._xs, self._ys, np.float32
        with self._peer.stream:
            for x, y, a in launches:
                axpy((N // 64,), (64,), (xs[x], ys[y], single(a)))

    async def finish(self) -> None:
        self._peer.stream.synchronize()

    async def into_new_buffers(self, launches: Launches) -> np.ndarray:
        shift, empty, x, single = self._shift, self._peer.cupy.empty, self._xs[0], np.float32
        with self._peer.stream:
            for _, _, a in launches:
                y = empty(N, "f4")
                shift((N // 64,), (64,), (x, y, single(a)))
                x = y
            return x.get()

    async def outputs(self) -> np.ndarray:
        with self._peer.stream:
            return np.array([y.get() for y in self._ys])


async def varied(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    random = np.random.default_rng(0)
    # Small whole numbers, whose sums are exact in any order.
    inputs = random.integers(-4, 5, (BUFFERS, N)).astype("f4")
    contenders: dict[str, Any] = {"ours": await Ours.make(gpu, inputs)}
    if peers.pyopencl:
        contenders["pyopencl"] = WithPyOpenCL(peers.pyopencl, inputs)
    if peers.cupy:
        contenders["CuPy"] = WithCuPy(peers.cupy, inputs)
    expected = np.zeros_like(inputs)

    async def verify(rounds: list[Launches]) -> None:
        weights = np.zeros((BUFFERS, BUFFERS), "i4")  # whole numbers wake no BLAS threads
        for launches in rounds:
            xs, ys, values = np.array(launches).astype("i4").T
            np.add.at(weights, (ys, xs), values)
        expected[:] += np.einsum("yx,xi->yi", weights, inputs.astype("i4"))
        for contender in contenders.values():
            check(await contender.outputs(), expected)

    async def compare(method: str, buffers: int) -> dict[str, float]:
        """Every round has launches of its own, the same for each contender."""
        rounds = [_draw(random, buffers) for _ in range(ROUNDS + 2)]
        results: dict[str, list[Any]] = {name: [] for name in contenders}
        turns = {n: _turns(getattr(c, method), rounds, results[n]) for n, c in contenders.items()}
        times = await interleave(ROUNDS, **turns)
        if method == "on_buffers":
            await verify(rounds)
        else:
            sums = np.array([sum(a for _, _, a in launches) for launches in rounds])
            for got in results.values():
                check(np.array(got), inputs[0] + sums[:, None])
        return times

    vulkan = gpu.backend == "vulkan"
    on_others = ON_OTHERS_TARGET[gpu.backend]
    for work, method, buffers, targets in (
        ("a launch with another value", "on_buffers", 1, {}),
        ("a launch on other buffers and values", "on_buffers", BUFFERS, on_others),
        ("a launch into a new buffer", "into_new_buffers", 1, {"CuPy": 0.6} if vulkan else {}),
    ):
        times = await compare(method, buffers)
        for row in against(gpu.backend, work, "µs", times, 1e6 / COUNT, targets):
            yield row

    if peers.cupy:
        contenders.pop("pyopencl", None)  # its time goes to more rounds of the other two
    rounds, tick = [_draw(random, BUFFERS) for _ in range(ROUNDS)], cpu_tick()
    count, calls, whole, wall = await _loop_time(contenders, rounds, tick)
    await verify([rounds[index % ROUNDS] for index in range(count)])
    factor, work = 1e6 / (count * COUNT), "the loop's CPU for a launch on other buffers"
    with_fence = {**calls, "ours": whole["ours"]}  # a peer is not charged for its wait
    for row in (
        *against(gpu.backend, work, "µs", with_fence, factor, {"CuPy": 0.35}),
        *against(gpu.backend, f"{work}, the calls alone", "µs", calls, factor),
        *against(gpu.backend, "a launch's call alone, by the wall clock", "µs", wall, factor),
    ):
        yield row
    if (ticks := calls["ours"] / tick) < 1000:
        yield Row(gpu.backend, "the CPU clock is coarse: our calls took", ticks, "ticks")


async def _loop_time(
    contenders: dict[str, Any], rounds: list[Launches], tick: float
) -> tuple[int, dict[str, float], dict[str, float], dict[str, float]]:
    """The count of rounds, then sums: the CPU of the calls, with the wait, and their wall time."""
    calls, whole, wall = (defaultdict[str, float](float) for _ in range(3))
    count, end = 0, time.perf_counter() + CPU_SECONDS
    while count < 2 * ROUNDS or (calls["ours"] < 100 * tick and time.perf_counter() < end):
        for name, contender in contenders.items():
            cpu, start = time.thread_time(), time.perf_counter()
            contender.launch(rounds[count % ROUNDS])
            wall[name] += time.perf_counter() - start
            calls[name] += time.thread_time() - cpu
            await contender.finish()
            whole[name] += time.thread_time() - cpu
        count += 1
    return count, calls, whole, wall


def _draw(random: np.random.Generator, buffers: int) -> Launches:
    xs, ys = random.integers(buffers, size=(2, COUNT)).tolist()
    return list(zip(xs, ys, map(float, random.integers(-99, 100, COUNT)), strict=True))


def _turns(
    run: Callable[[Launches], Awaitable[Any]], rounds: list[Launches], results: list[Any]
) -> Work:
    async def turn() -> None:
        results.append(await run(rounds[len(results)]))

    return turn
