"""Building Slang for CUDA, where a kernel is to take what it takes on Vulkan."""

import numpy as np
import pytest

from aiogpu._arguments.parameters import describe
from aiogpu._arguments.values import pack
from aiogpu._building.shaders import ShaderUnit, compile_shader
from aiogpu._errors import ArgumentError, BuildError, UnsupportedError
from aiogpu._languages.spirv import read
from tests.building.cuda_bench import CudaBench
from tests.internals import test_hlsl

pytestmark = pytest.mark.needs("cuda", "slangpy")
ONE = "[numthreads(1, 1, 1)] void k"
SOURCES = {
    "own parameters": """[shader("compute")] [numthreads(8, 4, 2)]
        void main(uint3 i : SV_DispatchThreadID, uniform float a, RWStructuredBuffer<float> y,
            StructuredBuffer<float> x, uniform uint idle) { y[i.x] += a * x[i.x]; }
        [numthreads(1, 1, 1)] void bare() {}""",
    "globals and blocks": """struct Pair { float a; int n; };
        struct Mixed { RWStructuredBuffer<int> inner; float s; };
        [[vk::binding(3)]] StructuredBuffer<Pair> pairs; RWByteAddressBuffer raw;
        uniform float gain; ConstantBuffer<Pair> block; cbuffer Old { float old; };
        ParameterBlock<Mixed> group; Texture2D<float> idle;
        float helper() { return pairs[0].a * gain + block.a + old + group.s; }
        [numthreads(2, 1, 1)] void k(uniform Mixed mixed, ConstantBuffer<Pair> own) {
            mixed.inner[0] = int(helper() + mixed.s) + own.n; raw.Store(0, 1); }
        [numthreads(1, 1, 1)] void other(RWStructuredBuffer<Atomic<int>> z) { z[0].add(1); }""",
    "push constants": """struct Push { float a; int n; }; [[vk::push_constant]] Push push;
        RWStructuredBuffer<float> y : register(u2); StructuredBuffer<float> x : register(t1);
        [numthreads(1, 1, 1)] void k() { y[0] = push.a + x[push.n]; }""",
    "names": """namespace ns { RWStructuredBuffer<half> x; uniform float g; }
        RWStructuredBuffer<int> y;
        [numthreads(1, 1, 1)] void k(RWStructuredBuffer<uint> y, uniform int local) {
            ns::x[0] = half(ns::g); y[0] = local; }""",
}


@pytest.fixture
def bench(tmp_path):
    with CudaBench(tmp_path) as bench:
        yield bench


@pytest.mark.parametrize("name", SOURCES)
def test_kernels_take_what_they_take_on_vulkan(bench, name):
    def summary(signature):
        buffers = [p for p in signature.parameters if p.kind == "buffer"]
        return (
            (signature.name, signature.local_size, signature.unsupported),
            [(p.name, p.unused) for p in signature.parameters if p.kind != "image"],
            [(p.name, p.readonly, p.type.size) for p in buffers],
        )

    built = bench.build(SOURCES[name])
    vulkan = read(compile_shader([ShaderUnit("k", SOURCES[name])], "slang", (1, 5))[0])
    assert list(map(summary, built.signatures.values())) == list(map(summary, vulkan.signatures))
    for signature in built.signatures.values():
        assert f".text.{signature.symbol}\0".encode() in built.binary
        assert {(p.kind, p.sized) for p in signature.parameters} <= {
            ("buffer", True),
            ("value", False),
        }
    assert b"SLANG_globalParams" not in built.binary  # which launches would have to share


def test_types_have_cudas_layout(bench):
    built = bench.build(
        f"""struct S {{ float3 p; bool b; float2x3 m; half3 h; int a[2]; double d; float4 v; }};
        {ONE}(RWStructuredBuffer<S> y, uniform S s) {{ y[0] = s; }}"""
    )
    wanted = np.dtype(
        {
            "names": ["p", "b", "m", "h", "a", "d", "v"],
            "formats": [("f4", 3), "u1", ("f4", (2, 3)), ("f2", 3), ("i4", 2), "f8", ("f4", 4)],
            "offsets": [0, 12, 16, 40, 48, 56, 64],
            "itemsize": 80,
        }
    )
    assert [each.dtype for each in describe(built["k"].parameters).values()] == [wanted] * 2


def test_constants_defines_and_imports(bench):
    def build(**arguments):
        source = """import sizes; [vk::constant_id(0)] const int N = 1;
            [numthreads(N, WIDE, HIGH)] void k(RWStructuredBuffer<int> y) { y[0] = N; }"""
        headers = {"sizes.slang": "static const int HIGH = 3;"}
        return bench.build(source, headers=headers, defines={"WIDE": 2}, **arguments)

    assert build()["k"].local_size == (1, 2, 3)
    assert build(constants={"N": 4}, options=["-arch=sm_90a"])["k"].local_size == (4, 2, 3)
    assert build().outcome.cached
    with pytest.raises(ArgumentError, match="no specialisation constant 'M'"):
        build(constants={"M": 4})
    with pytest.raises(BuildError, match="max_local_items"):
        build(constants={"N": 512})


def test_what_cannot_be_passed_fails_only_its_kernel(bench):
    built = bench.build(
        f"""{ONE}(RWStructuredBuffer<int> y) {{ y[0] = 1; }}
        {ONE}_image(RWTexture2D<float> image) {{ image[uint2(0, 0)] = 1; }}
        AppendStructuredBuffer<int> list;
        {ONE}_append() {{ list.Append(1); }}"""
    )
    assert {name: each.unsupported for name, each in built.signatures.items()} == {
        "k": "",
        "k_image": "it uses images",
        "k_append": "CUDA has no argument for 'list.elements'",
    }


def test_errors(bench):
    with pytest.raises(BuildError, match=r"<source>:2:\d+: error.*nope"):
        bench.build(f"{ONE}() {{\n nope(); }}")
    with pytest.raises(BuildError, match="has no kernel"):
        bench.build("int f() { return 1; }", language="slang")
    with pytest.raises(UnsupportedError, match="column_major"):
        bench.build(
            f"""struct S {{ column_major float2x3 m; }};
            {ONE}(RWStructuredBuffer<S> y) {{ y[0].m[1][2] = 1; }}"""
        )


def test_one_module_can_be_linked(bench):
    module = bench.compile(f"{ONE}(RWStructuredBuffer<int> y) {{ y[0] = 1; }}")
    assert str(bench.link(module)["k"]) == "k(int *y)"
    with pytest.raises(UnsupportedError, match="can't be linked together"):
        bench.link(module, bench.compile("__device__ int f() { return 1; }"))
    with pytest.raises(UnsupportedError, match="import them"):
        bench.link(*(bench.compile(f"{ONE}{n}() {{}}", language="slang") for n in range(2)))


def test_hlsl_has_its_order_its_counters_and_column_major_matrices(bench):
    built = bench.build(
        f"""struct S {{ float2x3 m; row_major float2x3 r; float2x3 a[2]; }};
        RWStructuredBuffer<S> y : register(u0); StructuredBuffer<float3x2> x : register(t0);
        cbuffer C : register(b0) {{ float2x3 c; }}; AppendStructuredBuffer<S> list : register(u1);
        {ONE}() {{ y[0].a[1][1][2] = x[0][2][1] + c[0][1]; list.Append(y[1]); }}"""
    )["k"]
    assert (built.unsupported, [p.name for p in built.parameters]) == (
        "",
        ["y", "x", "C", "list", "list_counter"],
    )
    found = describe(built.parameters)
    assert [found["y"].dtype[name].shape for name in "mra"] == [(3, 2), (2, 3), (2, 3, 2)]
    assert (found["x"].dtype.shape, found["list"].dtype) == ((2, 3), found["y"].dtype)
    packed = pack({"c": ((1, 2, 3), (4, 5, 6))}, built.parameters[2].type)
    assert np.frombuffer(packed, "f4").tolist() == [1, 4, 2, 5, 3, 6]


@pytest.mark.parametrize("name", ["REGISTERS", "PACKING", "MATRICES", "COUNTERS"])
def test_the_hlsl_that_runs_on_vulkan_builds(bench, name):
    built = bench.build(getattr(test_hlsl, name))
    assert not any(each.unsupported for each in built.signatures.values())


def test_hlsl_modules_can_be_linked(bench):
    main = f"int f(); RWStructuredBuffer<int> y : register(u0); {ONE}() {{ y[0] = f(); }}"
    library = bench.compile("int f() { return 1; }", language="hlsl")
    assert str(bench.link(bench.compile(main), library)["k"]) == "k(int *y)"
