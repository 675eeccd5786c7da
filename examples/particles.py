"""A fountain of particles. Only the device knows how many are alive, and NumPy checks it.

    python examples/particles.py --device vulkan

Each step is launched with `aiogpu.Indirect`, in a recorded graph. The program queues the whole
run before it reads anything.
"""

import argparse
import sys
from collections.abc import Sequence

import anyio
import numpy as np

import aiogpu
from aiogpu import Indirect, Slot

GROUP = 64
GRAVITY = 8
STEPS = 20  # in one replay; even, so that the particles end in the buffer where they began
MAX_RATE = 1024  # new particles in a step
CAPACITY = 128 * MAX_RATE  # none stays in the air for 128 steps
RATES = (256, 512, 1024, 1024, 1024, 0, 0, 100, 100, 100)  # in each replay

# A particle is x, y and its speed along each, in whole numbers, so every device agrees on when it
# lands. `counts` holds how many are in `now`, how many are in `next` so far, and the step's number.
# `move` packs those still in the air into `next`, in any order, and `emit` adds new ones. `tally`
# then works out how many groups the next `move` needs.
OPENCL = """
kernel void move(global const int4 *now, global int4 *next, global uint *counts) {
    if (get_global_id(0) >= counts[0]) return;
    int4 p = now[get_global_id(0)];
    p = (int4)(p.x + p.z, p.y + p.w, p.z, p.w - GRAVITY);
    if (p.y >= 0) next[atomic_inc(&counts[1])] = p;
}
kernel void emit(global int4 *next, global uint *counts, uint rate) {
    uint i = get_global_id(0), h = (counts[2] * MAX_RATE + i) * 2654435761u;
    if (i >= rate) return;
    h = (h ^ h >> 15) * 2246822519u;
    next[atomic_inc(&counts[1])] = (int4)(0, 0, (int)(h >> 24) - 128, (int)(h >> 16 & 255) + 200);
}
kernel void tally(global uint *counts, global uint *groups) {
    groups[0] = (counts[1] + GROUP - 1) / GROUP;
    counts[0] = counts[1]; counts[1] = 0; counts[2]++;
}
"""
GLSL = {
    "move": """#version 450
layout(local_size_x = GROUP) in;
layout(binding = 0) readonly buffer Now { ivec4 now[]; };
layout(binding = 1) buffer Next { ivec4 next[]; };
layout(binding = 2) buffer Counts { uint counts[]; };
void main() {
    if (gl_GlobalInvocationID.x >= counts[0]) return;
    ivec4 p = now[gl_GlobalInvocationID.x];
    p = ivec4(p.x + p.z, p.y + p.w, p.z, p.w - GRAVITY);
    if (p.y >= 0) next[atomicAdd(counts[1], 1u)] = p;
}""",
    "emit": """#version 450
layout(local_size_x = GROUP) in;
layout(binding = 0) buffer Next { ivec4 next[]; };
layout(binding = 1) buffer Counts { uint counts[]; };
layout(push_constant) uniform Values { uint rate; };
void main() {
    uint i = gl_GlobalInvocationID.x, h = (counts[2] * MAX_RATE + i) * 2654435761u;
    if (i >= rate) return;
    h = (h ^ h >> 15) * 2246822519u;
    next[atomicAdd(counts[1], 1u)] = ivec4(0, 0, int(h >> 24) - 128, int(h >> 16 & 255u) + 200);
}""",
    "tally": """#version 450
layout(local_size_x = 1) in;
layout(binding = 0) buffer Counts { uint counts[]; };
layout(binding = 1) buffer Groups { uint groups[]; };
void main() {
    groups[0] = (counts[1] + GROUP - 1) / GROUP;
    counts[0] = counts[1]; counts[1] = 0; counts[2]++;
}""",
}
CUDA = """
__global__ void move(const int4 *now, int4 *next, unsigned *counts) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= counts[0]) return;
    int4 p = now[i];
    p = make_int4(p.x + p.z, p.y + p.w, p.z, p.w - GRAVITY);
    if (p.y >= 0) next[atomicAdd(&counts[1], 1u)] = p;
}
__global__ void emit(int4 *next, unsigned *counts, unsigned rate) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    unsigned h = (counts[2] * MAX_RATE + i) * 2654435761u;
    if (i >= rate) return;
    h = (h ^ h >> 15) * 2246822519u;
    int4 p = make_int4(0, 0, int(h >> 24) - 128, int(h >> 16 & 255) + 200);
    next[atomicAdd(&counts[1], 1u)] = p;
}
__global__ void tally(unsigned *counts, unsigned *groups) {
    groups[0] = (counts[1] + GROUP - 1) / GROUP;
    counts[0] = counts[1]; counts[1] = 0; counts[2]++;
}
"""
DEFINES = {"GROUP": GROUP, "GRAVITY": GRAVITY, "MAX_RATE": MAX_RATE}

Result = tuple[list[int], np.ndarray]  # how many live after each replay, and the last of them


async def build(gpu: aiogpu.Device) -> list[aiogpu.Kernel]:
    if gpu.backend == "vulkan":
        return [await gpu.build(shader, defines=DEFINES).main for shader in GLSL.values()]
    program = await gpu.build(OPENCL if gpu.backend == "opencl" else CUDA, defines=DEFINES)
    return [program.move, program.emit, program.tally]


async def simulate(gpu: aiogpu.Device, rates: Sequence[int]) -> Result:
    move, emit, tally = await build(gpu)
    now, spare = await gpu.empty((CAPACITY, 4), "i4"), await gpu.empty((CAPACITY, 4), "i4")
    counts, groups = await gpu.zeros(3, "u4"), await gpu.array([0, 1, 1], "u4")
    rate = Slot("rate", 0)
    with gpu.record() as graph:
        for _ in range(STEPS):
            move(Indirect(groups), now, spare, counts, local=GROUP)
            emit(MAX_RATE, spare, counts, rate, local=GROUP)
            tally(1, counts, groups, local=1)
            now, spare = spare, now

    history = await gpu.empty(len(rates), "u4")
    for index, each in enumerate(rates):
        graph.replay(rate=each)
        history[index : index + 1].copy_from(counts[:1])
    alive = (await history.read()).tolist()
    return alive, await now[: alive[-1]].read()


def simulate_with_numpy(rates: Sequence[int]) -> Result:
    alive, particles = [], np.empty((0, 4), np.int32)
    for step, rate in enumerate(np.repeat(rates, STEPS).tolist()):
        particles[:, :2] += particles[:, 2:]
        particles[:, 3] -= GRAVITY
        h = (step * MAX_RATE + np.arange(rate, dtype=np.uint32)) * np.uint32(2654435761)
        h = (h ^ h >> 15) * np.uint32(2246822519)
        new = np.zeros((rate, 4), np.int32)
        new[:, 2], new[:, 3] = h >> 24, h >> 16 & 255
        new[:, 2:] += (-128, 200)
        particles = np.concatenate([particles[particles[:, 1] >= 0], new])
        alive.append(len(particles))
    return alive[STEPS - 1 :: STEPS], particles


def in_order(particles: np.ndarray) -> np.ndarray:
    return particles[np.lexsort(particles.T)]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="A fountain of particles.")
    parser.add_argument("--device", help='a selector, such as "opencl", "vulkan" or "cuda"')
    options = parser.parse_args(argv)

    async def on_device() -> tuple[str, Result]:
        async with aiogpu.open(options.device) as gpu:
            return f"{gpu.info.name} ({gpu.backend})", await simulate(gpu, RATES)

    try:
        device, (alive, particles) = anyio.run(on_device)
    except aiogpu.DeviceNotFoundError as missing:
        parser.error(str(missing))
    print(f"{device}\nstep  new in each    alive")
    for index, (rate, count) in enumerate(zip(RATES, alive, strict=True), 1):
        print(f"{index * STEPS:4}  {rate:11,}  {count:7,}  {'#' * (count * 80 // CAPACITY)}")
    counted, expected = simulate_with_numpy(RATES)
    agrees = alive == counted and np.array_equal(in_order(particles), in_order(expected))
    print(f"{'agrees with' if agrees else 'DIFFERS FROM'} NumPy")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
