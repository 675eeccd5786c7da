"""The kernels that the benchmarks run, in every contender's language."""

import copy
import time

import numpy as np

import aiogpu

N = 256  # floats in a small launch
REQUEST = 1024  # floats in a request: 4 KiB
OPENCL = """
kernel void axpy(global const float *x, global float *y, float a) {
    size_t i = get_global_id(0); y[i] += a * x[i]; }
kernel void shift(global const float *x, global float *y, float a) {
    size_t i = get_global_id(0); y[i] = x[i] + a; }
kernel void spin(global uint *y, uint factor, uint rounds) {
    uint v = y[get_global_id(0)];
    for (uint r = 0; r < rounds; r++) v = v * factor + 1u;
    y[get_global_id(0)] = v; }
"""
GLSL = {
    "axpy": """#version 450
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) buffer Y { float y[]; };
layout(push_constant) uniform P { float a; };
void main() { uint i = gl_GlobalInvocationID.x; y[i] += a * x[i]; }""",
    "spin": """#version 450
layout(local_size_x = 64) in;
layout(binding = 0) buffer Y { uint y[]; };
layout(push_constant) uniform P { uint factor; uint rounds; };
void main() {
    uint v = y[gl_GlobalInvocationID.x];
    for (uint r = 0; r < rounds; r++) v = v * factor + 1u;
    y[gl_GlobalInvocationID.x] = v; }""",
}
GLSL["shift"] = GLSL["axpy"].replace("y[i] += a * x[i]", "y[i] = x[i] + a")
# wgpu-py is spared the value argument, which would cost it a call for each launch.
WGSL = """
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) { y[id.x] += 1.0 * x[id.x]; }
"""
CUDA = """extern "C" __global__ void axpy(const float *x, float *y, float a) {
    int i = blockIdx.x * blockDim.x + threadIdx.x; y[i] += a * x[i]; }
extern "C" __global__ void shift(const float *x, float *y, float a) {
    int i = blockIdx.x * blockDim.x + threadIdx.x; y[i] = x[i] + a; }
extern "C" __global__ void spin(unsigned *y, unsigned factor, unsigned rounds) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x, v = y[i];
    for (unsigned r = 0; r < rounds; r++) v = v * factor + 1u;
    y[i] = v; }"""


def source_of(gpu: aiogpu.Device, name: str) -> str:
    return {"opencl": OPENCL, "vulkan": GLSL[name], "cuda": CUDA}[gpu.backend]


def entry(gpu: aiogpu.Device, name: str) -> str:
    """What a kernel is called on this device. A shader has no name of its own."""
    return "main" if gpu.backend == "vulkan" else name


async def build(gpu: aiogpu.Device, name: str) -> aiogpu.Kernel:
    return await gpu.build(source_of(gpu, name))[entry(gpu, name)]


def check(actual: np.ndarray, expected: np.ndarray | float) -> None:
    if not np.all(np.asarray(actual) == expected):
        raise AssertionError(f"wrong result: {actual} instead of {expected}")


class Spinner:
    """A kernel that takes a chosen time."""

    FACTOR = 1664525
    CPU_ROUNDS = 60_000  # lavapipe ends a loop after 65,535

    @classmethod
    async def make(cls, gpu: aiogpu.Device, seconds: float, one_group: bool = False) -> "Spinner":
        self = cls()
        self._kernel = await build(gpu, "spin")
        self._items, self._rounds = 64, 1000
        for _ in range(12):
            self.buffer = await gpu.zeros(self._items, "u4")
            self._total = 0
            if seconds < 0.1 or self._rounds == 1000:
                await self.launch()  # a CPU driver compiles at the first launch
            start, count = time.perf_counter(), 1 if seconds > 0.1 else 20
            for _ in range(count):
                self.launch()
            await gpu.fence()
            self.seconds = (time.perf_counter() - start) / count
            if 0.95 < self.seconds / seconds < 1.1:
                break
            factor = min(seconds / self.seconds, 50)
            rounds = max(round(self._rounds * factor), 1)
            if one_group and gpu.info.kind == "cpu" and gpu.backend == "vulkan":
                self._rounds = min(rounds, cls.CPU_ROUNDS)
            elif one_group or gpu.info.kind != "cpu":
                self._rounds = rounds
            elif rounds > cls.CPU_ROUNDS or self._items > 64:
                self._items = max(round(self._items * factor / 64), 1) * 64
            else:
                self._rounds = rounds
        return self

    async def another(self, gpu: aiogpu.Device) -> "Spinner":
        """As slow, on a buffer of its own."""
        other = copy.copy(self)
        other.buffer, other._total = await gpu.zeros(self._items, "u4"), 0
        return other

    def launch(self) -> aiogpu.Task:
        self._total += self._rounds
        return self._kernel(self._items, self.buffer, self.FACTOR, self._rounds, local=64)

    async def verify(self) -> None:
        check(await self.buffer.read(), self.expected(self._total))

    @classmethod
    def expected(cls, rounds: int) -> int:
        modulus = (cls.FACTOR - 1) << 32  # the sum of a geometric series, modulo 2**32
        return (pow(cls.FACTOR, rounds, modulus) - 1) // (cls.FACTOR - 1)
