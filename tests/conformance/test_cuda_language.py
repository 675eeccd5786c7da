"""CUDA C++ and Slang on a card: that a kernel gets just what its signature says."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from tests.conformance.core import one_loop

# Builds know no event loop, so one loop will do.
pytestmark = [pytest.mark.anyio, one_loop]


async def test_every_kind_of_kernel_can_be_launched(cuda_gpu):
    program = await cuda_gpu.build(
        """extern "C" __global__ void plain(int *y) { y[0] = 1; }
        namespace ns { __global__ void k(int *y) { y[1] = 2; } }
        static __global__ void own(int *y) { y[2] = 3; }
        namespace { __global__ void hidden(int *y) { y[3] = 4; } }
        __global__ void twin(int *y) { y[4] = 5; }
        __global__ void twin(unsigned *y) { y[5] = 6; }
        template <class T, int N> __global__ void put(T *y) { y[N] = N + 1; }""",
        instances=["put<int, 6>"],
    )
    y = await cuda_gpu.zeros(7, "i4")
    names = ["plain", "ns::k", "own", "hidden", "twin(int*)", "twin(unsigned int*)", "put<int, 6>"]
    assert set(program.kernels) == set(names)
    for name in names:
        program[name](1, y)
    assert_array_equal(await y.read(), np.arange(1, 8))


async def test_values_of_every_alignment_arrive(cuda_gpu):
    program = cuda_gpu.build(
        """#include <stdint.h>
        #include <cuda_fp16.h>
        #include <cuComplex.h>
        enum class Mode : uint8_t { off, on = 200 };
        struct Mix { char tag; double x; short pair[2]; };
        __global__ void k(bool flag, double *y, int8_t small, float4 v, half h, Mix mix, Mode mode,
                          float3 w, size_t n, cuDoubleComplex z) {
            double all[] = {double(flag), double(small), v.x, v.w, __half2float(h), double(mix.tag),
                mix.x, double(mix.pair[1]), double(mode), w.z, double(n), z.x, z.y};
            for (int i = 0; i < 13; i++) y[i] = all[i];
        }"""
    )
    y = await cuda_gpu.zeros(13, "f8")
    mix = {"tag": 7, "x": 0.1, "pair": (8, -9)}
    program.k(1, True, y, -2, (3, 0, 0, 4), 0.5, mix, 200, (0, 0, 10), 1 << 40, 11 + 12j)
    assert (await y.read()).tolist() == [1, -2, 3, 4, 0.5, 7, 0.1, -9, 200, 10, 1 << 40, 11, 12]


async def test_records_are_made_and_checked_by_the_parameter(cuda_gpu):
    move = await cuda_gpu.build(
        """struct Body { float3 at; float4 speed; int id; };
        __global__ void move(Body *bodies) {
            Body &body = bodies[blockIdx.x * blockDim.x + threadIdx.x];
            body.at.z += body.speed.w * body.id;
        }"""
    ).move
    host = np.zeros(5, move.parameters["bodies"].dtype)
    host["speed"][:, 3], host["id"] = 2, np.arange(5)
    bodies = await cuda_gpu.array(host)
    move(5, bodies)
    assert_array_equal((await bodies.read())["at"][:, 2], 2 * np.arange(5))
    packed = await cuda_gpu.zeros(5, [("at", "f4", 3), ("speed", "f4", 4), ("id", "i4")])
    with pytest.raises(aiogpu.ArgumentError, match="32 bytes, not 48"):
        move(5, packed)


async def test_dynamic_shared_memory_must_be_given(cuda_gpu):
    flip = await cuda_gpu.build(
        """__global__ void flip(int *y) {
            extern __shared__ int row[];
            row[threadIdx.x] = y[threadIdx.x];
            __syncthreads();
            y[threadIdx.x] = row[blockDim.x - 1 - threadIdx.x];
        }"""
    ).flip
    y = await cuda_gpu.array(np.arange(64, dtype="i4"))
    with pytest.raises(aiogpu.ArgumentError, match="Local"):
        flip(64, y, local=64)
    flip(64, y, aiogpu.Local(256), local=64)
    assert_array_equal(await y.read(), np.arange(64)[::-1])


async def test_equal_programs_have_variables_of_their_own(cuda_gpu):
    source = "__device__ int count = 10; __global__ void next(int *y) { y[0] = ++count; }"
    first, second = cuda_gpu.build(source), cuda_gpu.build(source)
    outputs = [await cuda_gpu.zeros(1, "i4") for _ in range(4)]
    for program, y in zip((first, first, second, first), outputs, strict=True):
        program.next(1, y)
    assert [(await y.read())[0] for y in outputs] == [11, 12, 11, 13]


async def test_a_kernel_that_takes_a_function_is_refused(cuda_gpu):
    program = await cuda_gpu.build("__global__ void k(void (*call)()) { call(); }")
    with pytest.raises(aiogpu.UnsupportedError, match="pointer to a function"):
        await program.k(1, await cuda_gpu.zeros((2, 2), "f4"))


async def test_linked_modules_share_functions_and_variables(cuda_gpu):
    main = """extern __device__ int bias; __device__ int twice(int n);
        __global__ void run(int *y) { y[0] = twice(20) + bias; }"""
    library = """__device__ int bias = 2; __device__ int twice(int n) { return 2 * n; }
        static __global__ void more(int *y) { y[1] = bias; }"""
    program = cuda_gpu.link(cuda_gpu.compile(main), cuda_gpu.compile(library))
    y = await cuda_gpu.zeros(2, "i4")
    program.run(1, y)
    program.more(1, y)
    assert (await y.read()).tolist() == [42, 2]


@pytest.mark.needs("slangpy")
async def test_slang_launches_each_have_their_own_globals(cuda_gpu):
    program = cuda_gpu.build(
        """struct Settings { float bias[2]; float2x3 m; };
        uniform float gain; StructuredBuffer<float> idle; RWStructuredBuffer<float> y;
        ConstantBuffer<Settings> s;
        [vk::constant_id(0)] const int TIMES = 1; [vk::constant_id(1)] const float HALF = 0.5;
        float value(uint i) { return TIMES * gain * mul(s.m, float3(1, 10, 100))[i] + s.bias[i]; }
        [numthreads(2, 1, 1)] void apply(uint3 i : SV_DispatchThreadID, uniform int add) {
            y[i.x] = value(i.x) + add + HALF;
        }""",
        constants={"TIMES": 2},
    )
    settings = {"bias": (1000, 2000), "m": ((1, 2, 3), (4, 5, 6))}
    outputs = [await cuda_gpu.zeros(2, "f4") for _ in range(8)]
    for n, y in enumerate(outputs):
        program.apply(2, globalParams={"gain": n}, y=y, s=settings, add=-n)
    for n, y in enumerate(outputs):
        assert (await y.read()).tolist() == [641 * n + 1000.5, 1307 * n + 2000.5]


@pytest.mark.needs("slangpy")
async def test_slang_buffers_know_their_size(cuda_gpu):
    program = cuda_gpu.build(
        """struct Push { int a; int b; }; [[vk::push_constant]] ConstantBuffer<Push> push;
        struct Inputs { StructuredBuffer<int2> pairs; int extra; };
        RWByteAddressBuffer raw; ParameterBlock<Inputs> inputs;
        groupshared uint lanes[4];
        [numthreads(4, 1, 1)] void main(uint3 i : SV_GroupThreadID) {
            uint count, stride, bytes;
            inputs.pairs.GetDimensions(count, stride);
            raw.GetDimensions(bytes);
            uint all[4] = {count, bytes, inputs.pairs[2].y + inputs.extra, push.b};
            lanes[3 - i.x] = all[i.x];
            GroupMemoryBarrierWithGroupSync();
            raw.Store(4 * i.x, lanes[i.x]);
        }"""
    )
    raw = await cuda_gpu.zeros(5, "i4")
    pairs = await cuda_gpu.array(np.arange(6, dtype="i4").reshape(3, 2))
    program.main(4, raw, {"extra": 100}, pairs, 8, 9)
    assert (await raw.read()).tolist() == [9, 105, 20, 3, 0]
