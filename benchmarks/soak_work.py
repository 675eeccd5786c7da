"""What each of the soak's tasks does, round after round. Every result is checked against NumPy."""

import functools
import itertools
import random
import time
from collections import Counter

import anyio
import numpy as np

import aiogpu
from benchmarks.workloads import entry

SIZE = 256  # every size is whole work-groups
FRESH_SIZES = (64, 1024, 16384)
LARGE = 1 << 19  # elements: several pieces for the copier threads
VARIANTS = 4
COLD_BUILD_SECONDS = 5
# The methods of `Worker`, and how often each is picked.
ROUNDS = {
    "chain": 60,
    "shuffle": 10,
    "fresh": 8,
    "replay": 6,
    "urgent": 4,
    "withdraw": 5,
    "timeout": 6,
    "foreign": 2,
    "large": 0.5,
    "rebuild": 0.3,
}
# Beside NumPy, which any backend takes.
LIBRARIES = {"pyopencl": "opencl", "torch": "cuda", "cupy": "cuda"}
_NAMES, _CUMULATIVE = list(ROUNDS), list(itertools.accumulate(ROUNDS.values()))
_COUNTING = np.arange(LARGE, dtype="u4")

# The order of launches shows in the result, so a swap is caught as surely as a loss.
SOURCES = {
    "opencl": """
kernel void mix_in(global const uint *x, global uint *y, uint salt) {
    size_t i = get_global_id(0); y[i] = y[i] * FACTOR + x[i] + salt; }""",
    "vulkan": """#version 450
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { uint x[]; };
layout(binding = 1) buffer Y { uint y[]; };
layout(push_constant) uniform P { uint salt; };
void main() { uint i = gl_GlobalInvocationID.x; y[i] = y[i] * FACTOR + x[i] + salt; }""",
    "cuda": """
__global__ void mix_in(const unsigned *x, unsigned *y, unsigned salt) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x; y[i] = y[i] * FACTOR + x[i] + salt; }""",
}


class WrongValueError(Exception):
    pass


def build(gpu, factor):
    program = gpu.build(SOURCES[gpu.backend], defines={"FACTOR": f"{factor}u"})
    return program[entry(gpu, "mix_in")]


@functools.lru_cache(1024)
def fold(salts, factor):
    """Launches with these salts in turn come to `y * scale + x * times + offset`."""
    scale, times, offset = 1, 0, 0
    for salt in salts:
        scale, times, offset = scale * factor, times * factor + 1, offset * factor + salt
    return np.uint32(scale % 2**32), times % 2**32, offset % 2**32


def mix_in(x, y, salts, first=0, factor=31):
    """The model of launches with `first` plus each salt, in one step so that it is cheap."""
    scale, times, offset = fold(salts, factor)
    y *= scale
    y += x * times
    y += (first * times + offset) % 2**32


def mix_in_arrays(x, y, salt):
    """The kernel, for any library's arrays."""
    y *= 31
    y += x
    y += salt


class Shared:
    """What the tasks of one device have in common."""

    def __init__(self, gpu, libraries=()):
        self.gpu = gpu
        self.kernel = build(gpu, 31)
        own = [name for name in libraries if LIBRARIES[name] == gpu.backend]
        self.foreign = {name: gpu.foreign(mix_in_arrays, name) for name in ("numpy", *own)}
        self.operations = Counter()  # a replay is one, and withdrawn work is none
        self.events = Counter()
        # So that the peak of memory is reached during the warm-up.
        self.large = anyio.Semaphore(4)
        self.next_cold_build = 0.0

    async def warm_up(self):
        """Starts each library and the threads that call it, which is not growth."""
        await self.kernel
        for name, call in self.foreign.items():
            await call(await self.gpu.zeros(SIZE, "i4"), await self.gpu.zeros(SIZE, "i4"), 0)
            for task in [self.gpu.foreign(time.sleep, name)(0.02) for _ in range(8)]:
                await task


class Worker:
    """Has two buffers, and the arrays that they should equal."""

    def __init__(self, shared, seed):
        self.shared = shared
        self.gpu = shared.gpu
        self.kernel = shared.kernel
        self.count = shared.operations
        self.random = random.Random(seed)
        self.graph = None
        self.doing = "start"
        self.last_round = time.monotonic()

    async def start(self):
        self.host_x, self.host_y = self.data(SIZE), self.data(SIZE)
        self.x, self.y = await self.gpu.array(self.host_x), await self.gpu.array(self.host_y)
        self.count["transfers"] += 2

    async def round(self):
        (self.doing,) = self.random.choices(_NAMES, cum_weights=_CUMULATIVE)
        await getattr(self, self.doing)()
        await self.check(self.y, self.host_y)
        self.last_round = time.monotonic()

    async def chain(self):
        self.launch(self.random.randrange(16, 96))

    async def urgent(self):
        # None is below the default: priorities are strict, so on a busy device it would starve.
        async with self.gpu.stream(priority=self.random.randrange(3)):
            self.launch(8)

    async def shuffle(self):
        """Fills, copies and writes of parts, between launches that use the whole."""
        start, value = self.random.randrange(SIZE // 2), self.random.getrandbits(32)
        part, other = slice(start, start + 32), slice(SIZE - 32, SIZE)
        self.launch(4)
        self.y[part].fill(value)
        self.host_y[part] = value
        self.x[other].copy_from(self.y[:32])
        self.host_x[other] = self.host_y[:32]
        self.launch(4)
        self.host_x[part] = self.data(32)
        await self.x[part].write(self.host_x[part])
        self.launch(4)
        self.count.update(fills=1, copies=1, transfers=1)

    async def fresh(self):
        """New buffers, one of which is dropped while work still needs it."""
        size = self.random.choice(FRESH_SIZES)
        data, expected = self.data(size), np.zeros(size, "u4")
        x, y = await self.gpu.array(data), await self.gpu.zeros(size, "u4")
        for salt in range(4):
            self.kernel(size, x, y, salt)
        mix_in(data, expected, range(4))
        del x
        self.count.update(launches=4, fills=1, transfers=1)
        await self.check(y, expected)

    async def replay(self):
        if self.graph is None or self.random.random() < 0.05:
            with self.gpu.record() as self.graph:
                for _ in range(4):
                    self.kernel(SIZE, self.x, self.y, aiogpu.Slot("salt", 0))
        salt = self.random.randrange(2)
        for _ in range(2):
            self.graph.replay(salt=salt)
        mix_in(self.host_x, self.host_y, (salt,) * 8)
        self.count["replays"] += 2

    async def withdraw(self):
        async with self.gpu.stream() as stream:
            stream.after(gate := aiogpu.Gate())
            self.launch(4)
            unwanted = [self.kernel(SIZE, self.x, self.y, 1) for _ in range(3)]
            await anyio.lowlevel.checkpoint()
            if unwanted[0].withdraw() or not all(task.withdraw() for task in reversed(unwanted)):
                raise WrongValueError("held work is withdrawn from the last backwards, and only so")
            gate.open()
        self.shared.events["withdrawals"] += len(unwanted)

    async def timeout(self):
        """Leaves a stream by a timeout. Its tasks tell which launches still happen."""
        launched, out = [], np.zeros(SIZE, "u4")
        with anyio.move_on_after(self.random.choice((0, 1e-4, 1e-3, 1e-2, 0.1))) as scope:
            async with self.gpu.stream():
                for salt in range(16):
                    launched.append(self.kernel(SIZE, self.x, self.y, salt))
                await self.y.read(out=out)
                self.count["transfers"] += 1
        left = out.copy()
        kept = tuple(salt for salt, task in enumerate(launched) if task.status != "withdrawn")
        mix_in(self.host_x, self.host_y, kept)
        self.count["launches"] += len(kept)
        self.shared.events["withdrawals"] += len(launched) - len(kept)
        self.shared.events["timeouts"] += scope.cancelled_caught
        await self.check(self.y, self.host_y)
        self.compare(out, left if scope.cancelled_caught else self.host_y)

    async def foreign(self):
        """Another library's call between launches, with no wait on either side."""
        call = self.random.choice(list(self.shared.foreign.values()))
        salt = self.random.randrange(1000)
        self.launch(4)
        # Signed, as PyTorch has little arithmetic for uint32. The bits come out the same.
        call(self.x.view("i4").readonly(), self.y.view("i4"), salt)
        mix_in(self.host_x, self.host_y, (salt,))
        self.launch(4)
        self.count["foreign_calls"] += 1

    async def large(self):
        async with self.shared.large:
            data = self.data(LARGE)
            pinned = self.random.random() < 0.5
            host = await self.gpu.pinned(LARGE, "u4") if pinned else np.empty(LARGE, "u4")
            host[:] = data
            buffer = await self.gpu.array(host)
            host[:] = 0
            buffer[:SIZE].copy_from(self.y)
            data[:SIZE] = self.host_y
            self.compare(await buffer.read(out=host), data)
        self.count.update(transfers=2, copies=1)

    async def rebuild(self):
        """Mostly from the cache; now and then, something that no compiler has seen."""
        factor = 3 + 2 * self.random.randrange(VARIANTS)
        if time.monotonic() > self.shared.next_cold_build:
            self.shared.next_cold_build = time.monotonic() + COLD_BUILD_SECONDS
            factor = self.random.getrandbits(30) | 1
        build(self.gpu, factor)(SIZE, self.x, self.y, 5)
        mix_in(self.host_x, self.host_y, (5,), factor=factor)
        self.count.update(builds=1, launches=1)

    def launch(self, count):
        first, kernel, x, y = self.random.getrandbits(31), self.kernel, self.x, self.y
        for salt in range(first, first + count):
            kernel(SIZE, x, y, salt)
        mix_in(self.host_x, self.host_y, range(count), first)
        self.count["launches"] += count

    def data(self, size):
        return _COUNTING[:size] * np.uint32(self.random.getrandbits(32) | 1)

    async def check(self, buffer, expected):
        self.compare(await buffer.read(), expected)
        self.count["transfers"] += 1

    def compare(self, got, expected):
        self.shared.events["checks"] += 1
        # NumPy takes ten times as long to compare small arrays.
        if got.shape == expected.shape == (SIZE,) and got.tobytes() == expected.tobytes():
            return
        if not np.array_equal(got, expected):
            wrong = np.flatnonzero(got != expected)
            raise WrongValueError(
                f"{self.gpu!r}, {self.doing}: {wrong.size} of {got.size} values are wrong; "
                f"[{wrong[0]}] is {got[wrong[0]]}, not {expected[wrong[0]]}"
            )
