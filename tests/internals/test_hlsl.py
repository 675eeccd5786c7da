"""HLSL, through either compiler on Vulkan and through Slang on CUDA."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu._building.shaders import ShaderUnit, compile_shader, locate, translate
from aiogpu._languages.spirv import binary, read
from tests.conformance.core import one_loop

# Builds are slow and know no event loop, so one loop will do.
pytestmark = [pytest.mark.anyio, one_loop]
needs_slang = pytest.mark.needs("slangpy")
needs_glslang = pytest.mark.needs("glslangValidator")
COMPILERS = [pytest.param("slang", marks=needs_slang), pytest.param("glslang", marks=needs_glslang)]
ONE = "[numthreads(1, 1, 1)] void"


@pytest.fixture(params=COMPILERS)
def compiler(request, monkeypatch):
    """For this process. Workers find Slang if it is installed."""
    if request.param == "glslang":
        monkeypatch.setattr(locate, "_bundled", lambda name: None)
    return request.param


def spirv(*texts, version=(1, 3), **settings):
    units = [ShaderUnit("k.hlsl", text, **settings) for text in texts]
    return compile_shader(units, "hlsl", version)[0]


@pytest.fixture
def build(vulkan_gpu, compiler):
    def start(text, constants=None, **settings):
        if compiler == "slang":
            return vulkan_gpu.build(text, language="hlsl", constants=constants, **settings)
        return vulkan_gpu.build(spirv(text, **settings), constants=constants)

    return start


REGISTERS = """
RWStructuredBuffer<float> y : register(u0);
cbuffer Line : register(b0) { float slope; float3 idle; };
StructuredBuffer<float> spare : register(t5);
StructuredBuffer<float> x : register(t0);
StructuredBuffer<float> far : register(t0, space100);
[[vk::binding(0)]] ByteAddressBuffer raw;
namespace inner { RWByteAddressBuffer total; }
float offset;
static float TWICE = 2 * offset;
struct Push { uint n; }; [[vk::push_constant]] ConstantBuffer<Push> push;
#define THREADS(n) [numthreads(n, 1, 1)]

float4 vertex(float4 at : POSITION) : SV_Position { return at * slope; }
float4 pixel(float4 at : SV_Position) : SV_Target { clip(at.x); return ddx(at); }

THREADS(8) void Apply(uint3 i : SV_DispatchThreadID) {
    if (i.x < push.n) y[i.x] = slope * x[i.x] + far[0] + asfloat(raw.Load(4)) + TWICE;
}
groupshared uint sum;
[NumThreads(4, 1, 1)] void Count(uint i : SV_GroupIndex) {
    if (i == 0) sum = 0;
    GroupMemoryBarrierWithGroupSync();
    InterlockedAdd(sum, uint(y[i]));
    GroupMemoryBarrierWithGroupSync();
    if (i == 0) inner::total.Store(0, sum);
}
#if 0
THREADS(1) void Absent() {}
#endif
"""


async def run_registers(gpu, program):
    assert set((await program).kernels) == {"Apply", "Count"}
    for kernel in program.kernels.values():
        assert " ".join(kernel.parameters) == "globalParams y Line spare x far raw total n"
    x, far = await gpu.array(np.arange(4, dtype="f4")), await gpu.array(np.full(1, 10, "f4"))
    raw = await gpu.array(np.array([0, 100], "f4").view("u4"))
    y, total = await gpu.zeros(4, "f4"), await gpu.zeros(1, "u4")
    line = {"slope": 2, "idle": (0, 0, 0)}
    program.Apply(4, {"offset": 500}, y, line, x, x, far, raw, total, 4)
    program.Count(4, globalParams={"offset": 0}, y=y, total=total)
    assert_array_equal(await y.read(), [1110, 1112, 1114, 1116])
    assert_array_equal(await total.read(), [4452])


async def test_arguments_are_in_the_order_of_declaration_whatever_their_registers(
    vulkan_gpu, build
):
    await run_registers(vulkan_gpu, build(REGISTERS))


PACKING = """
struct Body { float3 at; float3 speed; float mass[2]; half2 spin; float2x3 m; };
StructuredBuffer<float3> points : register(t0);
RWStructuredBuffer<Body> bodies : register(u0);
[numthreads(1, 1, 1)] void k(uint3 i : SV_DispatchThreadID) {
    Body body = bodies[i.x];
    body.speed = points[i.x];
    body.mass[1] = body.m[0][1] + body.spin.y;
    bodies[i.x] = body;
}"""


async def test_structured_buffers_have_no_padding(vulkan_gpu, build):
    points = await vulkan_gpu.array(np.arange(6, dtype="f4").reshape(2, 3))
    wanted = np.arange(32, dtype="f4").reshape(2, 16)
    bodies = await vulkan_gpu.array(wanted)
    build(PACKING).k(2, points, bodies)
    wanted[:, 3:6] = await points.read()
    wanted[:, 7] = wanted[:, 12] + wanted[:, 9]  # the second column starts at 12
    assert_array_equal(await bodies.read(), wanted)


MATRICES = """
cbuffer C : register(b0) { float a; float3 v; float2x3 m; row_major float2x3 r; };
RWStructuredBuffer<float2> y : register(u0);
StructuredBuffer<float2x2> x : register(t0);
[numthreads(1, 1, 1)] void k() { y[0] = mul(m, v); y[1] = mul(r, v); y[2] = a * x[0][0]; }"""


async def run_matrices(gpu, program):
    rows = ((1, 2, 3), (4, 5, 6))
    x, y = await gpu.array(np.array([1, 2, 3, 4], "f4")), await gpu.zeros((3, 2), "f4")
    program.k(1, {"m": rows, "r": rows, "a": 10, "v": (1, 10, 100)}, y, x)
    assert_array_equal(await y.read(), [[321, 654], [321, 654], [10, 30]])


async def test_a_matrix_is_given_by_rows_and_stored_by_columns(vulkan_gpu, build):
    await run_matrices(vulkan_gpu, build(MATRICES))


@pytest.mark.parametrize("by_rows", [0, 1])
async def test_the_order_of_matrices_can_be_set(vulkan_gpu, build, by_rows):
    x, y = await vulkan_gpu.array(np.arange(4, dtype="f4")), await vulkan_gpu.zeros(1, "f4")
    text = f"""#if {by_rows}
        #pragma pack_matrix(row_major)
        #endif
        StructuredBuffer<float2x2> x; RWStructuredBuffer<float> y;
        {ONE} k() {{ y[0] = x[0][0][1]; }}"""
    build(text).k(1, x, y)
    assert_array_equal(await y.read(), [1 if by_rows else 2])


async def test_constant_buffers_are_packed_in_rows_of_16_bytes(build, compiler):
    program = await build(
        f"""cbuffer A {{ float a; float3 b; float2 c; float3 d; float e[2]; float f; }};
        cbuffer B {{ float late : packoffset(c1.y); float early : packoffset(c0); }};
        RWStructuredBuffer<float> y; {ONE} k() {{ y[0] = f + late; }}"""
    )
    first, second = (program.k.parameters[name].dtype for name in "AB")
    after_array = 68 if compiler == "slang" else 80
    assert [first.fields[name][1] for name in "abcdef"] == [0, 4, 16, 32, 48, after_array]
    assert [second.fields[name][1] for name in ("late", "early")] == [20, 0]


COUNTERS = """
ConsumeStructuredBuffer<uint> todo : register(u0);
AppendStructuredBuffer<uint> odd : register(u1);
RWStructuredBuffer<uint> last : register(u2);
[numthreads(4, 1, 1)] void k() { uint n = todo.Consume(); if (n % 2) odd.Append(n); last[0] = 1; }
"""


async def run_counters(gpu, program):
    todo, left = await gpu.array(np.arange(8, dtype="u4")), await gpu.array(np.array([8], "u4"))
    odd, count, last = [await gpu.zeros(n, "u4") for n in (2, 1, 1)]
    await program.k(4, todo, left, odd, count, last)
    assert list(program.k.parameters) == ["todo", "todo_counter", "odd", "odd_counter", "last"]
    assert (sorted(await odd.read()), *await count.read(), *await left.read()) == ([5, 7], 2, 4)


async def test_a_counter_follows_its_buffer(vulkan_gpu, build):
    await run_counters(vulkan_gpu, build(COUNTERS))


@needs_glslang
async def test_glslang_takes_what_slang_refuses(vulkan_gpu):
    y, count = await vulkan_gpu.zeros(4, "u4"), await vulkan_gpu.zeros(1, "u4")
    text = f"""struct Sum {{ int n; void add(int more) {{ n += more; }} }};
        RWStructuredBuffer<uint> y : register(u0);
        {ONE} k() {{ Sum sum; sum.n = 3; sum.add(4); y[y.IncrementCounter()] = sum.n; }}"""
    vulkan_gpu.build(text).k(3, y=y, y_counter=count)
    assert_array_equal(await y.read(), [7, 7, 7, 0])
    if locate.find_compiler("hlsl").kind == "slang":
        with pytest.raises(aiogpu.BuildError, match="mutating"):  # it may be meant as Slang
            await vulkan_gpu.build(text.replace(": register(u0)", ""))


async def test_constants_defines_headers_and_buffers_as_parameters(vulkan_gpu, build):
    program = build(
        f"""#include "store.hlsli"
        [[vk::constant_id(0)]] const int GAIN = 1;
        [[vk::constant_id(1)]] const int IDLE = 1;
        RWStructuredBuffer<int> y : register(u0);
        [RootSignature("UAV(u0)")] {ONE} main() {{ store(y, GAIN + MORE); }}""",
        constants={"GAIN": 40, "IDLE": 0},
        defines={"MORE": "2"},
        headers={"store.hlsli": "void store(RWStructuredBuffer<int> to, int n) { to[0] = n; }"},
    )
    y = await vulkan_gpu.zeros(1, "i4")
    program.main(1, y)
    assert_array_equal(await y.read(), [42])


async def test_half_has_16_bits_only_on_request(build):
    text = f"RWStructuredBuffer<half> y; {ONE} k() {{ y[0] = y[1]; }}"
    assert (await build(text)).k.parameters["y"].dtype == "f4"
    assert (await build(text, options=["-enable-16bit-types"])).k.parameters["y"].dtype == "f2"


@pytest.mark.parametrize("version", [(1, 0), (1, 5)])
async def test_units_are_linked(vulkan_gpu, compiler, version):
    main = f"int twice(int n); RWStructuredBuffer<int> y;\n{ONE} k() {{ y[0] = twice(21); }}"
    y = await vulkan_gpu.zeros(1, "i4")
    vulkan_gpu.build(spirv(main, "int twice(int n) { return 2 * n; }", version=version)).k(1, y)
    assert_array_equal(await y.read(), [42])


@pytest.mark.parametrize("kind", ["float4", "uint"])
async def test_an_image_has_a_format_only_for_atomics(compiler, kind):
    body = "InterlockedAdd(image[uint2(0, 0)], 1);" if kind == "uint" else "image[uint2(0, 0)] = 1;"
    code = spirv(f"RWTexture2D<{kind}> image : register(u0); {ONE} k() {{ {body} }}")
    formats = {item.words[7] for item in binary.split(binary.unpack(code)) if item.op == 25}
    assert formats == {33 if kind == "uint" else 0}  # R32ui, or none


async def test_errors(compiler):
    with pytest.raises(aiogpu.BuildError, match=r"(?s)inner.hlsli:2:\d+: error.*return nope;"):
        spirv('#include "inner.hlsli"', headers={"inner.hlsli": "int f() {\n return nope; }"})
    with pytest.raises(aiogpu.BuildError, match="has no compute shader"):
        spirv("float4 main() : SV_Target { return 1; }")


@needs_glslang
async def test_without_slang_a_guess_goes_to_glslang(monkeypatch):
    monkeypatch.setattr(locate, "_bundled", lambda name: None)
    assert translate([ShaderUnit("k", f"{ONE} k() {{}}")], "hlsl", True, (1, 3)).language == "hlsl"
    with pytest.raises(aiogpu.BuildError, match="If it is Slang, install"):
        translate([ShaderUnit("k", f"{ONE} k() {{ let n = 1; }}")], "hlsl", True, (1, 3))


async def test_no_compiler(monkeypatch):
    monkeypatch.setattr(locate, "_bundled", lambda name: None)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(aiogpu.UnsupportedError, match=r"\[slang\].*glslangValidator"):
        spirv(f"{ONE} k() {{}}")


@needs_slang
async def test_by_suffix_by_guess_and_through_link(vulkan_gpu, tmp_path):
    (tmp_path / "k.comp.hlsl").write_text(MATRICES)
    await run_matrices(vulkan_gpu, vulkan_gpu.build(tmp_path / "k.comp.hlsl"))
    await run_counters(vulkan_gpu, vulkan_gpu.build(COUNTERS))
    main = vulkan_gpu.compile("float one();\n" + MATRICES.replace("a * ", "a * one() * "))
    library = vulkan_gpu.compile("float one() { return 1; }", language="hlsl")
    await run_matrices(vulkan_gpu, vulkan_gpu.link(main, library))


@needs_slang
async def test_what_builds_as_slang_keeps_slangs_rules_unless_it_is_named(vulkan_gpu, logs):
    def summary(program):
        return [(name, each.dtype.itemsize) for name, each in program.k.parameters.items()]

    text = f"""RWStructuredBuffer<float3> y : register(u1);
        StructuredBuffer<float3> x : register(t0); {ONE} k() {{ y[0] = x[0]; }}"""
    assert summary(await vulkan_gpu.build(text, language="hlsl")) == [("y", 12), ("x", 12)]
    assert summary(await vulkan_gpu.build(text, language="slang")) == [("x", 16), ("y", 16)]
    await vulkan_gpu.build(f"RWStructuredBuffer<float3> y; {ONE} k() {{ y[0] = 1; }}")
    await vulkan_gpu.build(
        f"RWStructuredBuffer<float4> y : register(u0); {ONE} k() {{ y[0] = 1; }}"
    )
    assert "Slang's rules" not in str(logs)
    assert summary(await vulkan_gpu.build(text)) == [("x", 16), ("y", 16)]
    assert "the order of the arguments of k is not as in HLSL" in str(logs)
    await vulkan_gpu.build(text.replace("t0", "t2"))
    assert "the layout of y is not as in HLSL" in str(logs)


@needs_slang
async def test_on_cuda(cuda_gpu):
    await run_registers(cuda_gpu, cuda_gpu.build(REGISTERS))
    await run_matrices(cuda_gpu, cuda_gpu.build(MATRICES))
    await run_counters(cuda_gpu, cuda_gpu.build(COUNTERS))


async def test_opencl_names_the_backend_for_hlsl(opencl_gpu):
    with pytest.raises(aiogpu.UnsupportedError, match=r'HLSL.*open\("vulkan"\)'):
        await opencl_gpu.build(COUNTERS)


async def test_wgsl_is_refused_with_a_tool_that_takes_it(gpu, tmp_path):
    text = "@compute @workgroup_size(1) fn main(@builtin(global_invocation_id) i: vec3<u32>) {}"
    (tmp_path / "k.wgsl").write_text("fn f() {}")
    for source, language in ((text, None), (tmp_path / "k.wgsl", None), ("fn f() {}", "wgsl")):
        with pytest.raises(aiogpu.UnsupportedError, match=r"WGSL.*naga.*tint"):
            await gpu.build(source, language=language)


@needs_slang
@pytest.mark.parametrize("language", ["hlsl", "slang"])
async def test_a_byte_address_buffer_takes_any_dtype(vulkan_gpu, language):
    gpu = vulkan_gpu
    text = f"""ByteAddressBuffer x; RWByteAddressBuffer y; RWStructuredBuffer<uint> typed;
        {ONE} main() {{ y.Store<float>(0, asfloat(x.Load(4))); y.Store(4, typed[0]); }}"""
    kernel = await gpu.build(text, language=language).main
    x, y = await gpu.array([1, 2], "f4"), await gpu.zeros(1, "u8")
    kernel(1, x, y, await gpu.zeros(1, "u4"))
    assert_array_equal((await y.read()).view("f4"), [2, 0])
    with pytest.raises(aiogpu.ArgumentError, match="'typed' expects a buffer of uint"):
        kernel(1, x, y, x)


@needs_slang
@pytest.mark.parametrize("language", ["hlsl", "slang"])
@pytest.mark.parametrize(
    ("declared", "parameter", "name"),
    [
        ("struct S { RWByteAddressBuffer y; }; ParameterBlock<S> s;", "", "s.y"),
        ("struct S { RWByteAddressBuffer y; }; ConstantBuffer<S> s;", "", "s.y"),
        ("struct S { RWByteAddressBuffer y; }; uniform S s;", "", "s.y"),
        ("namespace inner { RWByteAddressBuffer y; }", "", "inner::y"),
        ("", "RWByteAddressBuffer y", "y"),
    ],
)
async def test_a_byte_address_buffer_is_known_anywhere(language, declared, parameter, name):
    text = f"{declared} {ONE} main({parameter}) {{ {name}.Store(0, 1u); {name}.Store(4, 1.0); }}"
    (signature,) = read(compile_shader([ShaderUnit("k", text)], language, (1, 3))[0]).signatures
    (buffer,) = (each for each in signature.parameters if each.kind == "buffer")
    assert buffer.aliases[-1].name == "void"


@needs_slang
@pytest.mark.parametrize("language", ["hlsl", "slang"])
async def test_an_array_of_byte_address_buffers(vulkan_gpu, language):
    gpu = vulkan_gpu
    text = f"""RWByteAddressBuffer raw[2];
        {ONE} main() {{ raw[0].Store<float>(0, 2 * raw[1].Load<float>(0)); }}"""
    y, x = await gpu.zeros(1, "f4"), await gpu.array([3], "f4")
    gpu.build(text, language=language).main(1, [y, x])
    assert_array_equal(await y.read(), [6])


async def test_a_type_is_laid_out_apart_in_a_cbuffer_and_a_structured_buffer(vulkan_gpu, build):
    kernel = await build(
        f"""struct Light {{ float3 place; float3 colour; }};
        cbuffer Scene {{ Light sun; }};
        StructuredBuffer<Light> lamps;
        RWStructuredBuffer<float> y;
        {ONE} k() {{ y[0] = sun.colour.x; y[1] = lamps[0].colour.x; }}"""
    ).k
    numbers, y = await vulkan_gpu.array(np.arange(12, dtype="f4")), await vulkan_gpu.zeros(2, "f4")
    kernel(1, numbers.view("u1"), numbers.view("u1"), y)
    assert (await y.read()).tolist() == [4, 3]
