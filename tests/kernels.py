"""The same few kernels for every backend, with the same arguments."""

import anyio

import aiogpu

_OPENCL = """
kernel void axpy(global const float *x, global float *y, float a, uint n) {
    size_t i = get_global_id(0); if (i < n) y[i] += a * x[i]; }
kernel void add(global int *y, int value, uint n) {
    size_t i = get_global_id(0); if (i < n) y[i] += value; }
kernel void blend(global const uint *x, global uint *y, uint salt, uint n) {
    size_t i = get_global_id(0); if (i < n) y[i] = y[i] * 31u + x[n - 1 - i] + salt; }
kernel void spin(global uint *y, uint rounds) {
    uint v = y[0];
    for (uint r = 0; r < rounds; r++)
        for (uint k = 0; k < 1000u; k++) v = (v ^ (v >> 7)) * 1664525u + 1013904223u;
    y[0] = v; }
"""
_CUDA = """
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)
__global__ void axpy(const float *x, float *y, float a, unsigned n) {
    unsigned i = INDEX; if (i < n) y[i] += a * x[i]; }
__global__ void add(int *y, int value, unsigned n) {
    unsigned i = INDEX; if (i < n) y[i] += value; }
__global__ void blend(const unsigned *x, unsigned *y, unsigned salt, unsigned n) {
    unsigned i = INDEX; if (i < n) y[i] = y[i] * 31u + x[n - 1 - i] + salt; }
__global__ void spin(unsigned *y, unsigned rounds) {
    unsigned v = y[0];
    for (unsigned r = 0; r < rounds; r++)
        for (unsigned k = 0; k < 1000u; k++) v = (v ^ (v >> 7)) * 1664525u + 1013904223u;
    y[0] = v; }
"""
_HEAD = "#version 450\nlayout(local_size_x = 64) in;\n"
_GLSL = {
    "axpy": _HEAD
    + """layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) buffer Y { float y[]; };
layout(push_constant) uniform P { float a; uint n; };
void main() { uint i = gl_GlobalInvocationID.x; if (i < n) y[i] += a * x[i]; }""",
    "add": _HEAD
    + """layout(binding = 0) buffer Y { int y[]; };
layout(push_constant) uniform P { int value; uint n; };
void main() { uint i = gl_GlobalInvocationID.x; if (i < n) y[i] += value; }""",
    "blend": _HEAD
    + """layout(binding = 0) readonly buffer X { uint x[]; };
layout(binding = 1) buffer Y { uint y[]; };
layout(push_constant) uniform P { uint salt; uint n; };
void main() {
    uint i = gl_GlobalInvocationID.x; if (i < n) y[i] = y[i] * 31u + x[n - 1 - i] + salt; }""",
    "spin": """#version 450
layout(local_size_x = 1) in;
layout(binding = 0) buffer Y { uint y[]; };
layout(push_constant) uniform P { uint rounds; };
void main() {
    uint v = y[0];
    for (uint r = 0; r < rounds; r++)
        for (uint k = 0; k < 1000u; k++) v = (v ^ (v >> 7)) * 1664525u + 1013904223u;
    y[0] = v; }""",
}


def source(backend, name):
    return {"opencl": _OPENCL, "vulkan": _GLSL[name], "cuda": _CUDA}[backend]


def entry(backend, name):
    """What the kernel is called in the program of its `source`."""
    return "main" if backend == "vulkan" else name


def device_function(backend, text):
    """`text` declares or defines a function for kernels to call."""
    return f"__device__ {text}" if backend == "cuda" else text


def unbuilt(gpu, name, **options):
    """The kernel, whose build has only just been started."""
    program = gpu.build(source(gpu.backend, name), **options)
    return program[entry(gpu.backend, name)]


async def kernel(gpu, name):
    return await unbuilt(gpu, name)


def broken(gpu):
    """A kernel like `add` whose build is going to fail."""
    program = gpu.build(source(gpu.backend, "add").replace("+= value", "+= no_such_name"))
    return program[entry(gpu.backend, "add")]


def hold(stream):
    """Holds the stream's later work back until the returned gate is opened."""
    gate = aiogpu.Gate()
    stream.after(gate)
    return gate


async def until(condition):
    """Lets the loop turn until something has happened."""
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.001)
