"""A parameter that the entry point never uses may be given or left out."""

import shutil
import subprocess

import numpy as np
import pytest

import aiogpu
from tests.conformance.core import holds, one_loop
from tests.kernels import entry

pytestmark = [pytest.mark.anyio, one_loop]

SOURCES = {
    "opencl": """kernel void k(global const int *x, global const int *bias, global int *y,
                               int spare, int n, float4 tint) {
        y[0] += x[0] + n; /* bias[0] + spare */ }""",
    "vulkan": """#version 450
        layout(local_size_x = 1) in;
        layout(binding = 0) readonly buffer X { int x[]; };
        layout(binding = 1) readonly buffer B { int bias[]; };
        layout(binding = 2) buffer Y { int y[]; };
        layout(push_constant) uniform P { int spare; int n; vec4 tint; };
        void main() { y[0] += x[0] + n; }""",
    "cuda": """__global__ void k(const int *x, const int *bias, int *y,
                                 int spare, int n, float4 tint) {
        y[0] += x[0] + n; /* bias[0] + spare */ }""",
}
SLANG = """
RWStructuredBuffer<int> total;
struct Both { StructuredBuffer<int> left; StructuredBuffer<int> right; };
[shader("compute")] [numthreads(1, 1, 1)]
void first(StructuredBuffer<int> x, RWStructuredBuffer<int> y, StructuredBuffer<int> bias,
           uniform int spare, uniform int n, uint3 i : SV_DispatchThreadID) { y[i.x] += x[0] + n; }
"""
OTHERS = """
[shader("compute")] [numthreads(1, 1, 1)]
void second(StructuredBuffer<int> n, uniform Both both, RWStructuredBuffer<int> y) {
    total[0] = both.right[0]; }
[shader("compute")] [numthreads(1, 1, 1)]
void third(RWStructuredBuffer<int> y, uniform int idle) { y[0] = 3; }
"""
# As DXC writes it: a counter that the user never declared stands between their buffers.
WITH_A_COUNTER = """
OpCapability Shader
OpMemoryModel Logical GLSL450
OpEntryPoint GLCompute %main "main"
OpExecutionMode %main LocalSize 1 1 1
OpName %x "x"
OpName %hidden "counter.var.x"
OpName %spare "spare"
OpName %y "y"
OpDecorate %x Binding 0
OpDecorate %hidden Binding 1
OpDecorate %spare Binding 2
OpDecorate %y Binding 3
OpDecorate %x DescriptorSet 0
OpDecorate %hidden DescriptorSet 0
OpDecorate %spare DescriptorSet 0
OpDecorate %y DescriptorSet 0
OpMemberDecorate %block 0 Offset 0
OpDecorate %block BufferBlock
%void = OpTypeVoid
%signature = OpTypeFunction %void
%int = OpTypeInt 32 1
%zero = OpConstant %int 0
%block = OpTypeStruct %int
%to_block = OpTypePointer Uniform %block
%to_int = OpTypePointer Uniform %int
%x = OpVariable %to_block Uniform
%hidden = OpVariable %to_block Uniform
%spare = OpVariable %to_block Uniform
%y = OpVariable %to_block Uniform
%main = OpFunction %void None %signature
%entry = OpLabel
%from = OpAccessChain %to_int %x %zero
%to = OpAccessChain %to_int %y %zero
%value = OpLoad %int %from
OpStore %to %value
OpReturn
OpFunctionEnd
"""


@pytest.fixture
async def kernel(gpu):
    (kernel,) = (await gpu.build(SOURCES[gpu.backend])).kernels.values()
    return kernel


async def ints(gpu, *numbers):
    return [await gpu.array(np.array([number], "i4")) for number in numbers]


async def test_it_may_be_given_or_left_out(gpu, kernel):
    assert list(kernel.parameters) == ["x", "bias", "y", "spare", "n", "tint"]
    x, bias, y = await ints(gpu, 1, 1000, 0)
    tint = (0, 0, 0, 0)
    calls = [
        ((x, bias, y, 50, 2, tint), {}),
        ((x, bias, y, 50, 2), {}),
        ((x, y, 50, 2, tint), {}),
        ((x, y, 2), {}),
        ((x, y), {"n": 2}),
        ((x, bias, y), {"n": 2}),
        ((), {"n": 2, "y": y, "x": x, "tint": tint}),
    ]
    for args, named in calls * 2:
        kernel(1, *args, **named)
    with gpu.record() as graph:
        for args, named in calls:
            kernel(1, *args, **named)
    graph.replay()
    assert await holds(y, 3 * 3 * len(calls))


async def test_a_kernel_still_building_takes_either(gpu):
    x, bias, y = await ints(gpu, 1, 1000, 0)
    kernel = gpu.build(SOURCES[gpu.backend])[entry(gpu.backend, "k")]
    kernel(1, x, y, 2)
    kernel(1, x, bias, y, 50, 2)
    assert await holds(y, 6)


async def test_what_is_given_is_checked_and_what_is_used_is_demanded(gpu, kernel):
    x, y = await ints(gpu, 1, 0)
    for args, named, why in [
        ((), {"x": x, "y": y}, "is missing 'n'; .*never uses bias, spare, tint"),
        ((x, y, 2), {"bias": x.view("f4")}, "'bias' expects a buffer of int"),
        ((x, y, 2), {"spare": 0.5}, "'spare' expects int"),
        ((x, y, y), {}, "a buffer in a value's place.*go by name"),
        ((x, y, 2), {"other": 1}, "no argument 'other'"),
        ((x, y, 2, 2, (0, 0, 0, 0), 2, 2), {}, "got 7"),
    ]:
        with pytest.raises(aiogpu.ArgumentError, match=why):
            kernel(1, *args, **named)
    assert await holds(y, 0)


async def test_unused_uniform_blocks_beside_used_ones(vulkan_gpu):
    source = """#version 450
        layout(binding = 0) uniform A { ivec4 a; } idle;
        layout(binding = 1) uniform B { int b; } busy;
        layout(set = 2, binding = 0) buffer Far { int far[]; };
        layout(binding = 2) buffer Y { int y[]; };
        void main() { y[0] += busy.b; }"""
    kernel, (y,) = await vulkan_gpu.build(source).main, await ints(vulkan_gpu, 0)
    kernel(1, {"a": (9, 9, 9, 9)}, {"b": 1}, y, y)
    kernel(1, await vulkan_gpu.zeros(4, "i4"), {"b": 10}, y)
    kernel(1, {"b": 100}, y)
    assert await holds(y, 111)


async def test_unused_local_memory(opencl_gpu):
    source = "kernel void k(local int *scratch, global int *y) { y[0] += 1; }"
    kernel, (y,) = await opencl_gpu.build(source).k, await ints(opencl_gpu, 0)
    kernel(1, y)
    kernel(1, aiogpu.Local(8), y)
    assert await holds(y, 2)
    source = "kernel void k(global int *y, local int *scratch, int n, int spare) { y[0] = n; }"
    opencl_gpu.build(source).k(1, y, 5, 6)
    assert await holds(y, 5)


async def test_values_do_not_slip_into_an_unused_uniform_block(vulkan_gpu):
    source = """#version 450
        layout(binding = 0) buffer Y { int y[]; };
        layout(binding = 1) uniform U { int a; int b; } idle;
        layout(push_constant) uniform P { ivec2 scale; ivec2 shift; };
        void main() { y[0] = scale.x; }"""
    (y,) = await ints(vulkan_gpu, 0)
    vulkan_gpu.build(source).main(1, y, (2, 2), (9, 9))
    assert await holds(y, 2)


async def test_a_name_that_is_pasted_with_digraphs_counts_as_used(opencl_gpu):
    source = """#define JOIN(a, b) a %:%: b
        kernel void k(global int *y, int xs) { y[0] = JOIN(x, s); }"""
    with pytest.raises(aiogpu.ArgumentError, match="missing 'xs'"):
        await opencl_gpu.build(source).k(1, *await ints(opencl_gpu, 0))


async def test_a_parameter_that_only_a_macro_or_a_header_names_is_demanded(opencl_gpu):
    source = """
        #define READ first(SOURCE)
        #define first(p) p[0]
        #define JOIN(a, b) a##b
        #define STAMP(name) kernel void name(global int *y, global int *xs) { y[0] = xs[0]; }
        kernel void nested(global int *y, global int *xs) { y[0] = READ; }
        kernel void pasted(global int *y, global int *xs) { y[0] = JOIN(x, s)[0]; }
        kernel void included(global int *y, global int *xs) {
        #include "body.h"
        }
        #ifdef NEVER
        kernel void stamped(global int *y, global int *xs) { y[0] = 0; }
        kernel void branched(global int *y, global int *xs) { y[0] = 0; }
        #else
        STAMP(stamped)
        kernel void branched(global int *y, global int *xs) { y[0] = xs[0]; }
        #endif
        kernel void plain(global int *y, global int *xs) { y[0] = 4; }"""
    program = await opencl_gpu.build(
        source, defines={"SOURCE": "xs"}, headers={"body.h": "y[0] = xs[0];"}, split=False
    )
    (y,) = await ints(opencl_gpu, 0)
    for name in ("nested", "pasted", "included", "stamped", "branched"):
        with pytest.raises(aiogpu.ArgumentError, match="missing 'xs'"):
            program[name](1, y)
    program.plain(1, y)
    assert await holds(y, 4)


@pytest.mark.needs("slangpy")
@pytest.mark.parametrize("others", ["", OTHERS], ids=["alone", "among others"])
async def test_other_slang_kernels_change_no_signature(vulkan_gpu, others):
    program = await vulkan_gpu.build(SLANG + others)
    assert list(program.first.parameters) == ["total", "x", "y", "bias", "spare", "n"]
    x, bias, y = await ints(vulkan_gpu, 1, 1000, 0)
    program.first(1, x=x, y=y, bias=bias, n=2)
    program.first(1, bias, x, y, bias, 50, 2)
    program.first(1, x, y, 50, 2)
    program.first(1, x, y, 2)
    assert await holds(y, 12)
    if others:
        assert list(program.second.parameters) == ["total", "n", "both.left", "both.right", "y"]
        assert list(program.third.parameters) == ["total", "y", "idle"]
        program.second(1, y, bias)
        assert await holds(y, 1000)
        program.third(1, y=y, idle=0)
        assert await holds(y, 3)


@pytest.mark.needs("spirv-as")
async def test_a_hidden_counter_takes_no_position(vulkan_gpu):
    command = [shutil.which("spirv-as"), "--target-env", "vulkan1.0", "-", "-o", "-"]
    code = subprocess.check_output(command, input=WITH_A_COUNTER.encode())
    kernel = await vulkan_gpu.build(code).main
    for extra in range(3):
        x, other, y = await ints(vulkan_gpu, 7, 0, 0)
        kernel(1, x, *[other] * extra, y)
        assert await holds(y, 7)
        assert await holds(other, 0)
