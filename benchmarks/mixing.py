"""The kernel of the service and pipeline benchmarks: exact, and as slow as one likes.

Each word is mixed with its neighbour in its tile, then put through `rounds` multiply-adds.
"""

import numpy as np

import aiogpu
from benchmarks.workloads import entry

TILE = 1024  # words
LOCAL = 256
FACTOR = 1664525
CPU_ROUNDS = 60_000  # lavapipe ends any loop after 65,535
OPENCL = """
kernel void mix_words(global const uint *x, global uint *y, uint factor, uint rounds) {
    uint i = get_global_id(0), v = x[i] ^ (x[(i & ~1023u) | ((i + 1u) & 1023u)] >> 3);
    for (uint r = 0; r < rounds; r++) v = v * factor + 1u;
    y[i] = v; }
"""
GLSL = """#version 450
layout(local_size_x = 256) in;
layout(binding = 0) readonly buffer X { uint x[]; };
layout(binding = 1) writeonly buffer Y { uint y[]; };
layout(push_constant) uniform P { uint factor; uint rounds; };
void main() {
    uint i = gl_GlobalInvocationID.x, v = x[i] ^ (x[(i & ~1023u) | ((i + 1u) & 1023u)] >> 3);
    for (uint r = 0; r < rounds; r++) v = v * factor + 1u;
    y[i] = v; }
"""
CUDA = """
__global__ void mix_words(const unsigned *x, unsigned *y, unsigned factor, unsigned rounds) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    unsigned v = x[i] ^ (x[(i & ~1023u) | ((i + 1u) & 1023u)] >> 3);
    for (unsigned r = 0; r < rounds; r++) v = v * factor + 1u;
    y[i] = v; }
"""
SOURCES = {"opencl": OPENCL, "vulkan": GLSL, "cuda": CUDA}


async def build(gpu: aiogpu.Device) -> aiogpu.Kernel:
    return await gpu.build(SOURCES[gpu.backend])[entry(gpu, "mix_words")]


def expected(words: np.ndarray, rounds: int) -> np.ndarray:
    tiles = words.reshape(-1, TILE)
    power = pow(FACTOR, rounds, (FACTOR - 1) << 32)  # the rounds sum to a geometric series
    scale, offset = np.uint32(power % 2**32), np.uint32((power - 1) // (FACTOR - 1))
    return ((tiles ^ (np.roll(tiles, -1, axis=1) >> 3)) * scale + offset).reshape(words.shape)
