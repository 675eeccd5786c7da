"""A small kernel for each optional feature: it runs where the device has that, or names it."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu._building.shaders import glsl
from aiogpu._building.shaders.locate import find_compiler
from aiogpu._languages.spirv import read

pytestmark = pytest.mark.anyio

TYPES = {"f2": "float16_t", "f4": "float", "f8": "double", "u4": "uint"}
NUMBERS = np.arange(64)
COMMON = "EXT_shader_explicit_arithmetic_types KHR_shader_subgroup_basic"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def gpu(vulkan_gpu):
    return vulkan_gpu


class Case(NamedTuple):
    """One group of 64 makes `y` of `x`. `lane` is a work-item's place in its subgroup."""

    feature: str
    extensions: str
    body: str
    expected: object  # the start of `y`, or a function of the subgroup's size that gives it
    dtype: str = "u4"
    declarations: str = ""
    x: object = NUMBERS
    attribute: str = ""
    is_new: bool = False  # than some glslang commands in use, so slangpy's library compiles it


def to_spirv(text, extensions, is_new=False, version=(1, 5)):
    head = "".join(f"#extension GL_{name} : require\n" for name in extensions.split())
    with pytest.MonkeyPatch.context() as patch:
        if is_new:
            patch.setenv("PATH", "")
        code, log = glsl.run(find_compiler("glsl"), f"#version 450\n{head}{text}", (), version)
    assert code, log
    return code


async def build(gpu, code, feature):
    """The kernel; or None, where the device rightly refuses it."""
    needs = read(code).needs
    assert feature in needs
    if not (lacking := needs - gpu.info.features):
        return (await gpu.build(code)).main
    with pytest.raises(aiogpu.UnsupportedError, match=", ".join(sorted(lacking))):
        await gpu.build(code)
    return None


def atomics():
    extensions = "EXT_shader_atomic_float EXT_shader_atomic_float2"
    for dtype in ("f2", "f4", "f8"):
        start, type = f"float{int(dtype[1]) * 8}", TYPES[dtype]
        # The sum, 2016, and all on the way to it are exact in 16 bits.
        for name, statement, result in (
            ("atomic_add", "atomicAdd(%s, x[i]);", 2016),
            ("atomic_min_max", "atomicMax(%s, x[i]);", 63),
            ("atomics", "if (i == 7) atomicExchange(%s, x[i]);", 7),
        ):
            yield Case(f"{start}_{name}", extensions, statement % "y[0]", [result], dtype)
            body = f"""if (i == 0) s = {type}(0);
                barrier(); {statement % "s"} barrier();
                if (i == 0) y[0] = s;"""
            shared = f"shared {type} s;"
            yield Case(f"{start}_shared_{name}", extensions, body, [result], dtype, shared)


def float_mode(feature, number, body, x, expected, dtype="f4"):
    mode = f"""spirv_execution_mode(extensions = ["SPV_KHR_float_controls"],
        capabilities = [{number + 5}], {number}, {feature[-2:]});"""
    return Case(feature, "EXT_spirv_intrinsics", f"if (i == 0) {body};", [expected], dtype, mode, x)


def workgroup_layout(feature, type, count):
    """The first of the narrow numbers that lie over each word."""
    blocks = f"""shared Words {{ uint words[64]; }};
        shared Parts {{ {type} parts[64 * {count}]; }};"""
    body = f"words[i] = x[i]; barrier(); y[i] = uint(parts[(63 - i) * {count}]);"
    return Case(feature, "EXT_shared_memory_block", body, NUMBERS[::-1], "u4", blocks)


def rotated(size):
    return np.roll(NUMBERS.reshape(-1, size), -1, axis=1).ravel()


def subgroup_sums(size, values=NUMBERS):
    return np.repeat(values.reshape(-1, size).sum(axis=1), size)


def sums_of_like_parity(size):
    odd = NUMBERS % 2
    return np.where(
        odd, subgroup_sums(size, NUMBERS * odd), subgroup_sums(size, NUMBERS * (1 - odd))
    )


NEAR_ONE = [1, 1.5 * 2**-24]  # their sum is three quarters of the way to the next float
CASES = [
    *atomics(),
    Case(
        "float16_vector_atomics",
        "NV_shader_atomic_fp16_vector",
        "atomicAdd(pairs[0], f16vec2(x[i], 1));",
        [2016, 64],
        "f2",
        "layout(binding = 1) buffer Pairs { f16vec2 pairs[]; };",
        is_new=True,
    ),
    Case(
        "scalar_layout",
        "EXT_scalar_block_layout",
        "if (i < 21) y[i] = points[i].x + points[i].y + points[i].z;",
        NUMBERS[:63].reshape(-1, 3).sum(axis=1),
        "f4",
        "layout(binding = 0, scalar) readonly buffer Points { vec3 points[]; };",
    ),
    float_mode("denorm_preserve16", 4459, "y[0] = x[0] * x[1]", [2**-20, 2], 2**-19, "f2"),
    float_mode("denorm_preserve32", 4459, "y[0] = x[0] * x[1]", [2**-140, 2], 2**-139),
    float_mode("denorm_flush_to_zero32", 4460, "y[0] = x[0] * x[1]", [2**-120, 2**-10], 0),
    float_mode("signed_zero_inf_nan_preserve32", 4461, "y[0] = x[0] * x[1]", [np.inf, 0], np.nan),
    float_mode("rounding_mode_rte32", 4462, "y[0] = x[0] + x[1]", NEAR_ONE, 1 + 2**-23),
    float_mode("rounding_mode_rtz32", 4463, "y[0] = x[0] + x[1]", NEAR_ONE, 1),
    Case(
        "float_controls2",
        "EXT_spirv_intrinsics",
        "y[i] = add(x[i], x[1]);",
        NUMBERS + 1,
        "f4",
        """spirv_instruction(extensions = ["SPV_KHR_float_controls2"], capabilities = [6029],
            id = 129) float add(float a, float b);""",
        is_new=True,
    ),
    Case(
        "shader_clock",
        "ARB_shader_clock ARB_gpu_shader_int64",
        "uint64_t before = clockARB(); y[i] = x[i] + uint(clockARB() < before);",
        NUMBERS,
    ),
    Case(
        "device_clock",
        "EXT_shader_realtime_clock ARB_gpu_shader_int64",
        "uint64_t before = clockRealtimeEXT(); y[i] = x[i] + uint(clockRealtimeEXT() < before);",
        NUMBERS,
    ),
    workgroup_layout("workgroup_explicit_layout", "int", 1),
    workgroup_layout("workgroup_explicit_layout16", "uint16_t", 2),
    workgroup_layout("workgroup_explicit_layout8", "uint8_t", 4),
    Case(
        "subgroup_rotate",
        "KHR_shader_subgroup_rotate",
        "y[i] = subgroupRotate(x[i], 1);",
        rotated,
        is_new=True,
    ),
    Case(
        "subgroup_rotate_clustered",
        "KHR_shader_subgroup_rotate",
        "y[i] = subgroupClusteredRotate(x[i], 1, 4);",
        rotated(4),
        is_new=True,
    ),
    Case(
        "subgroup_partitioned",
        "NV_shader_subgroup_partitioned",
        "y[i] = subgroupPartitionedAddNV(x[i], subgroupPartitionNV(x[i] % 2));",
        sums_of_like_parity,
    ),
    Case(
        "subgroup_uniform_control_flow",
        "EXT_subgroup_uniform_control_flow KHR_shader_subgroup_arithmetic",
        "if (lane == 0) y[i] = 1; y[i] = subgroupAdd(x[i]);",
        subgroup_sums,
        attribute="[[subgroup_uniform_control_flow]]",
    ),
    Case(
        "maximal_reconvergence",
        "EXT_maximal_reconvergence KHR_shader_subgroup_arithmetic",
        "for (uint odd = 0; odd < 2; odd++) if (x[i] % 2 == odd) y[i] = subgroupAdd(x[i]);",
        sums_of_like_parity,
        attribute="[[maximally_reconverges]]",
        is_new=True,
    ),
    Case(
        "quad_control",
        "EXT_shader_quad_control KHR_shader_subgroup_vote",
        "y[i] = uint(subgroupQuadAny(x[i] == 5));",
        NUMBERS // 4 == 1,
        is_new=True,
    ),
    Case(
        "arb_shader_ballot",
        "ARB_shader_ballot ARB_gpu_shader_int64",
        "y[i] = readInvocationARB(x[i], 1) + uint(ballotARB(lane == 2));",
        lambda size: NUMBERS // size * size + 1 + 4,
    ),
    Case(
        "arb_shader_group_vote",
        "ARB_shader_group_vote",
        "y[i] = uint(anyInvocationARB(x[i] == 0));",
        lambda size: size > NUMBERS,
    ),
    Case(
        "compute_derivative_linear",
        "NV_compute_shader_derivatives",
        "uint j = gl_LocalInvocationIndex; y[j] = dFdxFine(x[j]) + 10 * dFdyFine(x[j]);",
        [1 + 10 * 2] * 64,
        "f4",
        "layout(derivative_group_linearNV) in;",
    ),
    Case(
        "compute_derivative_quads",
        "NV_compute_shader_derivatives",
        "uint j = gl_LocalInvocationIndex; y[j] = dFdxFine(x[j]) + 10 * dFdyFine(x[j]);",
        [1 + 10 * 8] * 64,
        "f4",
        "layout(derivative_group_quadsNV) in;",
    ),
    Case(
        "sm_builtins",
        "NV_shader_sm_builtins",
        "y[i] = x[i] + uint(gl_SMIDNV >= gl_SMCountNV);",
        NUMBERS,
    ),
    Case(
        "expect_assume",
        "EXT_expect_assume",
        "assumeEXT(x[i] < 64); if (expectEXT(x[i] > 0, true)) y[i] = x[i];",
        NUMBERS,
        is_new=True,
    ),
    Case(
        "replicated_composites",
        "",
        "uvec4 four = uvec4(x[i]) + uvec4(1); y[i] = four.x + four.w;",
        2 * NUMBERS + 2,
        declarations="#pragma use_replicated_composites",
        is_new=True,
    ),
]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.feature, marks=[pytest.mark.needs("slangpy")] * case.is_new)
        for case in CASES
    ],
)
async def test_a_feature(gpu, case):
    type = TYPES[case.dtype]
    shape = (8, 8) if case.feature == "compute_derivative_quads" else (64, 1)
    text = f"""layout(local_size_x = {shape[0]}, local_size_y = {shape[1]}) in;
        layout(binding = 0) readonly buffer X {{ {type} x[]; }};
        layout(binding = 1) buffer Y {{ {type} y[]; }};
        layout(binding = 2) buffer Size {{ uint size; }};
        {case.declarations}
        void main() {case.attribute} {{
            uint lane = gl_SubgroupInvocationID, i = gl_SubgroupID * gl_SubgroupSize + lane;
            {case.body}
            if (i == 0) size = gl_SubgroupSize;
        }}"""
    code = to_spirv(text, f"{COMMON} {case.extensions}", case.is_new)
    if kernel := await build(gpu, code, case.feature):
        x = await gpu.array(np.resize(np.array(case.x, case.dtype), 64))
        y, size = await gpu.zeros(64, case.dtype), await gpu.zeros(1, "u4")
        await kernel(shape, x, y, size)
        expected = case.expected
        if callable(expected):
            expected = expected(int((await size.read())[0]))
        assert_array_equal((await y.read())[: len(expected)], np.array(expected, case.dtype))


MATRICES = """layout(local_size_x = %d) in;
    layout(binding = 0) readonly buffer A { float16_t a[]; };
    layout(binding = 1) readonly buffer B { float16_t b[]; };
    layout(binding = 2) buffer C { float c[]; };
    const int N = %d;
    %s
    void main() { %s }"""
KHRONOS = """
    #define MATRIX(type, use) coopmat<type, SCOPE, N, N, gl_MatrixUse##use>
    #define ROWS gl_CooperativeMatrixLayoutRowMajor
    float twice(const in uint row, const in uint column, const in float v) { return 2 * v; }
    float add(const in float left, const in float right) { return left + right; }
    layout(buffer_reference, buffer_reference_align = 2) buffer Block { float16_t v; };
    float16_t negated(const in Block block, const in uint at[2], const in uint within[2]) {
        return -block.v;
    }
"""
LOADS = "coopMatLoad(left, a, 0, N, ROWS); coopMatLoad(right, b, 0, N, ROWS);"
TENSOR = """tensorLayoutNV<2> whole = createTensorLayoutNV(2);
    whole = setTensorLayoutDimensionNV(whole, N, N);"""
# How the operands are loaded, what is done to their product, and the same in NumPy.
PRODUCTS = {
    "cooperative_matrix": (
        LOADS,
        "sum = sum * 2.0 + sum; for (int k = 0; k < sum.length(); k++) sum[k] += 1;",
        lambda a, b: 3 * a @ b + 1,
    ),
    "cooperative_matrix_per_element": (
        LOADS,
        "coopMatPerElementNV(sum, sum, twice);",
        lambda a, b: 2 * a @ b,
    ),
    "cooperative_matrix_reductions": (
        LOADS,
        "coopMatReduceNV(sum, sum, gl_CooperativeMatrixReduceRowNV, add);",
        lambda a, b: np.broadcast_to((a @ b).sum(axis=1, keepdims=True), a.shape),
    ),
    "cooperative_matrix_conversions": (
        f"""{LOADS} MATRIX(float16_t, Accumulator) loaded;
        coopMatLoad(loaded, b, 0, N, ROWS); coopMatTransposeNV(right, loaded);""",
        "",
        lambda a, b: a @ b.T,
    ),
    "cooperative_matrix_tensors": (
        f"""{TENSOR} coopMatLoadTensorNV(left, a, 0, whole);
        coopMatLoadTensorNV(right, b, 0, whole, createTensorViewNV(2, false, 1, 0));""",
        "",
        lambda a, b: a @ b.T,
    ),
    "cooperative_matrix_block_loads": (
        f"""{TENSOR} coopMatLoadTensorNV(left, a, 0, whole, negated);
        coopMatLoadTensorNV(right, b, 0, whole);""",
        "",
        lambda a, b: -a @ b,
    ),
    "cooperative_matrix_workgroup_scope": (LOADS, "", np.matmul),
}


async def multiply(gpu, code, feature, size, expected):
    if kernel := await build(gpu, code, feature):
        a, b = np.random.default_rng(0).integers(-3, 4, (2, size, size))
        c = await gpu.zeros((size, size), "f4")
        left, right = await gpu.array(a.astype("f2")), await gpu.array(b.astype("f2"))
        await kernel(read(code).signatures[0].local_size, left, right, c)
        assert_array_equal(await c.read(), expected(a, b))


@pytest.mark.needs("slangpy")
@pytest.mark.parametrize("feature", PRODUCTS)
async def test_cooperative_matrices(gpu, feature):
    loads, afterwards, expected = PRODUCTS[feature]
    size = 8 if "cooperative_matrix_8x8x8_f16_f32" in gpu.info.features else 16
    scope, guard, items = "gl_ScopeSubgroup", "gl_SubgroupID == 0", 64
    if feature.endswith("workgroup_scope"):
        size, scope, guard, items = 64, "gl_ScopeWorkgroup", "true", 128
    body = f"""if ({guard}) {{
        MATRIX(float16_t, A) left; MATRIX(float16_t, B) right;
        {loads}
        MATRIX(float, Accumulator) sum = coopMatMulAdd(left, right, MATRIX(float, Accumulator)(0));
        {afterwards}
        coopMatStore(sum, c, 0, N, ROWS);
    }}"""
    text = MATRICES % (items, size, KHRONOS.replace("SCOPE", scope), body)
    extensions = f"{COMMON} KHR_memory_scope_semantics KHR_cooperative_matrix EXT_buffer_reference"
    if feature != "cooperative_matrix":
        extensions += " NV_cooperative_matrix2"
    code = to_spirv(text, extensions, is_new=True, version=(1, 6))
    await multiply(gpu, code, feature, size, expected)


async def test_nvidias_cooperative_matrices(gpu):
    body = """if (gl_SubgroupID == 0) {
        fcoopmatNV<16, gl_ScopeSubgroup, N, N> left, right;
        coopMatLoadNV(left, a, 0, N, false); coopMatLoadNV(right, b, 0, N, false);
        fcoopmatNV<32, gl_ScopeSubgroup, N, N> sum = fcoopmatNV<32, gl_ScopeSubgroup, N, N>(0.0);
        sum = coopMatMulAddNV(left, right, sum) * 2.0;
        for (int k = 0; k < sum.length(); k++) sum[k] += 1;
        coopMatStoreNV(sum, c, 0, N, false);
    }"""
    extensions = f"{COMMON} KHR_memory_scope_semantics NV_cooperative_matrix"
    code = to_spirv(MATRICES % (64, 16, "", body), extensions)
    await multiply(gpu, code, "cooperative_matrix_nv", 16, lambda a, b: 2 * a @ b + 1)


async def test_what_devices_are_known_to_have(gpu):
    expected = {"float_controls", "device_addresses", "scalar_layout"}
    if gpu.info._vendor == "NVIDIA":
        expected |= {"float32_atomic_add", "float64_atomic_add", "shader_clock", "sm_builtins"}
        expected |= {"cooperative_matrix", "cooperative_matrix_16x16x16_f16_f32"}
    assert expected <= gpu.info.features
