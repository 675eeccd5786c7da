"""`kernel.parameters`, and buffers of records held against the structs that they stand for."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from tests import kernels
from tests.conformance.core import holds, one_loop

pytestmark = [pytest.mark.anyio, one_loop]

GLSL = "#version 450\nlayout(local_size_x = 1) in;\n"
MOVE = {
    "opencl": """typedef struct { float3 pos; float3 vel; } Body;
        kernel void move(global Body *bodies) {
            size_t i = get_global_id(0); bodies[i].pos += bodies[i].vel; }""",
    "glsl": GLSL
    + """struct Body { vec3 pos; vec3 vel; };
        layout(binding = 0) buffer B { Body bodies[]; };
        void main() { uint i = gl_GlobalInvocationID.x; bodies[i].pos += bodies[i].vel; }""",
    "slang": """struct Body { float3 pos; float3 vel; };
        [shader("compute")] [numthreads(1, 1, 1)]
        void move(RWStructuredBuffer<Body> bodies, uint3 i : SV_DispatchThreadID) {
            bodies[i.x].pos += bodies[i.x].vel; }""",
    "cuda": """struct Body { alignas(16) float3 pos; alignas(16) float3 vel; };
        __global__ void move(Body *bodies) {
            Body &b = bodies[blockIdx.x * blockDim.x + threadIdx.x];
            b.pos.x += b.vel.x; b.pos.y += b.vel.y; b.pos.z += b.vel.z; }""",
}
NESTED = {
    "opencl": """typedef struct { float mass; float4 at; } Part;
        typedef struct { int id; Part parts[2]; float3 corners[2]; } Whole;
        kernel void k(global Whole *wholes, global float *y) {
            y[0] = wholes[1].parts[1].at.y + wholes[1].corners[1].z; }""",
    "vulkan": GLSL
    + """struct Part { float mass; vec4 at; };
        struct Whole { int id; Part parts[2]; vec3 corners[2]; };
        layout(binding = 0) buffer W { Whole wholes[]; };
        layout(binding = 1) buffer Y { float y[]; };
        void main() { y[0] = wholes[1].parts[1].at.y + wholes[1].corners[1].z; }""",
    # A `float3` has no padding here.
    "cuda": """struct Part { float mass; float4 at; };
        struct Whole { int id; Part parts[2]; float4 corners[2]; };
        __global__ void k(Whole *wholes, float *y) {
            y[0] = wholes[1].parts[1].at.y + wholes[1].corners[1].z; }""",
}
VEC3 = ("f4", 3)
BODY = np.dtype(
    {"names": ["pos", "vel"], "formats": [VEC3] * 2, "offsets": [0, 16], "itemsize": 32}
)


async def only_kernel(gpu, source):
    (kernel,) = (await gpu.build(source)).kernels.values()
    return kernel


def changed(dtype, name, format=None, offset=None):
    fields = {key: list(dtype.fields[key]) for key in dtype.names}
    fields[name] = [format or fields[name][0], fields[name][1] if offset is None else offset]
    formats, offsets = zip(*fields.values(), strict=True)
    return np.dtype(
        {"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}
    )


@pytest.fixture(
    params=[
        pytest.param("opencl", marks=pytest.mark.backends("opencl")),
        pytest.param("glsl", marks=pytest.mark.backends("vulkan")),
        pytest.param("slang", marks=[pytest.mark.backends("vulkan"), pytest.mark.needs("slangpy")]),
        pytest.param("cuda", marks=pytest.mark.backends("cuda")),
    ]
)
def language(request):
    return request.param


@pytest.fixture
def device(request, language, anyio_backend):
    return request.getfixturevalue(f"{'vulkan' if language in ('glsl', 'slang') else language}_gpu")


async def test_an_array_made_from_the_parameter_is_right(device, language):
    move = await only_kernel(device, MOVE[language])
    assert move.parameters["bodies"].dtype == BODY
    host = np.zeros(5, move.parameters["bodies"].dtype)
    host["vel"] = np.arange(15).reshape(5, 3)
    bodies = await device.array(host)
    for view in (bodies, bodies.view("u1"), bodies.view("f4"), bodies.view("f4,f4," * 4)):
        move(5, view)
    assert_array_equal((await bodies.read())["pos"], 4 * host["vel"])


async def test_records_of_another_layout_are_refused(device, language):
    move = await only_kernel(device, MOVE[language])
    for dtype, why in [
        ([("pos", *VEC3), ("vel", *VEC3)], "24 bytes, not 32"),
        ([("a", "f4", 4), ("b", "f4", 8)], "48 bytes, not 32"),
        (changed(BODY, "vel", offset=12), "'vel' is at byte 12, not 16"),
        ([("vel", "f4", 4), ("pos", "f4", 4)], "'pos' is at byte 16, not 0"),
        ([("pos", "f8", 2), ("vel", "f8", 2)], "'pos' is of float64, not float32"),
    ]:
        bodies = await device.zeros(4, dtype)
        with pytest.raises(aiogpu.ArgumentError, match=why) as caught:
            move(1, bodies)
        assert repr(BODY) in str(caught.value)
        with pytest.raises(aiogpu.ArgumentError, match=why), device.record():
            move(1, bodies)


async def test_a_kernel_still_building_refuses_them_too(gpu):
    bodies = await gpu.zeros(4, [("pos", *VEC3), ("vel", *VEC3)])
    program = gpu.build(MOVE["glsl" if gpu.backend == "vulkan" else gpu.backend])
    with pytest.raises(aiogpu.ArgumentError, match="24 bytes, not 32"):
        await program[kernels.entry(gpu.backend, "move")](1, bodies)


async def test_nested_members_are_compared(gpu):
    kernel, y = await only_kernel(gpu, NESTED[gpu.backend]), await gpu.zeros(1, "f4")
    whole = kernel.parameters["wholes"].dtype
    host = np.zeros(2, whole)
    host["parts"]["at"][1, 1, 1], host["corners"][1, 1, 2] = 3, 4
    kernel(1, await gpu.array(host), y)
    assert await holds(y, 7)
    part, packed = whole["parts"].base, np.dtype([("mass", "f4"), ("at", "f4", 4)])
    wrong = [
        (changed(whole, "parts", (changed(part, "at", offset=4), 2)), "'parts.at' is at byte 20"),
        (changed(whole, "parts", (packed, 2)), "'parts' has items 20 bytes apart, not 32"),
        (changed(whole, "corners", ("f4", (2, 3))), "'corners' has items 12 bytes apart, not 16"),
    ]
    if gpu.backend != "cuda":
        wrong.append((changed(whole, "corners", ("f4", 6)), "'corners' lacks the padding"))
    for dtype, why in wrong:
        with pytest.raises(aiogpu.ArgumentError, match=why):
            kernel(1, await gpu.zeros(2, dtype), y)


@pytest.mark.parametrize(
    "block", ["buffer B { P p; }", "uniform B { P p; }", "uniform B { P p[2]; }"]
)
async def test_records_for_the_lone_member_of_a_block(vulkan_gpu, block):
    first = "p[0]" if "[" in block else "p"
    source = f"""struct P {{ float gain; float bias; vec2 rest; }};
        layout(binding = 0) {block}; layout(binding = 1) buffer Y {{ float y[]; }};
        void main() {{ y[0] = {first}.gain; }}"""
    kernel, y = await only_kernel(vulkan_gpu, GLSL + source), await vulkan_gpu.zeros(1, "f4")
    gain, bias, rest = ("gain", "f4"), ("bias", "f4"), ("rest", "f4", 2)
    kernel(1, await vulkan_gpu.array(np.array([(7, 1, (0, 0))] * 2, [gain, bias, rest])), y)
    assert await holds(y, 7)
    with pytest.raises(aiogpu.ArgumentError, match="'gain' is at byte 4, not 0"):
        kernel(1, await vulkan_gpu.zeros(2, [bias, gain, rest]), y)


async def test_the_vectors_of_an_unsized_member_need_their_padding(vulkan_gpu):
    source = """layout(binding = 0) buffer B { uint count; vec3 pos[]; };
        void main() { count = uint(pos[1].x); }"""
    kernel, head = await only_kernel(vulkan_gpu, GLSL + source), [("count", "u4"), ("gap", "V12")]
    await kernel(1, await vulkan_gpu.zeros(1, [*head, ("pos", "f4", (4, 4))]))
    with pytest.raises(aiogpu.ArgumentError, match="'pos' lacks the padding"):
        kernel(1, await vulkan_gpu.zeros(1, [*head, ("pos", "f4", (4, 3))]))


async def test_a_member_of_another_kind_or_width_is_warned_of_once(gpu, logs):
    kernel, y = await only_kernel(gpu, NESTED[gpu.backend]), await gpu.zeros(1, "f4")
    whole = kernel.parameters["wholes"].dtype
    for dtype in (
        whole,
        changed(whole, "id", "u4"),
        *[changed(whole, "id", "f4")] * 2,
        changed(whole, "id", "i2"),
    ):
        await kernel(1, await gpu.zeros(2, dtype), y)
    assert [event["member"] for event in logs if event["log_level"] == "warning"] == ["id", "id"]


async def test_doubles_for_a_struct_of_floats_are_warned_of(device, language, logs):
    move = await only_kernel(device, MOVE[language])
    for dtype, warnings in (("f4", 0), ("f8", 1), ("f8", 1)):
        await move(1, await device.zeros(8, dtype))
        assert [event["log_level"] for event in logs].count("warning") == warnings


async def test_parameters_are_listed_in_order_and_frozen(gpu):
    axpy = kernels.unbuilt(gpu, "axpy")
    with pytest.raises(aiogpu.Error, match="still building; `await` it"):
        _ = axpy.parameters
    found = (await axpy).parameters
    assert [(name, p.kind, p.readonly, p.dtype) for name, p in found.items()] == [
        ("x", "buffer", True, np.dtype("f4")),
        ("y", "buffer", False, np.dtype("f4")),
        ("a", "value", True, np.dtype("f4")),
        ("n", "value", True, np.dtype("u4")),
    ]
    with pytest.raises(TypeError):
        found["x"] = found["y"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        found["x"].readonly = False


async def test_a_kernel_that_failed_gives_its_error_for_parameters(gpu):
    kernel = kernels.broken(gpu)
    with pytest.raises(aiogpu.BuildError):
        await kernel
    with pytest.raises(aiogpu.BuildError, match="no_such_name"):
        _ = kernel.parameters


async def test_every_kind_of_opencl_parameter(opencl_gpu):
    program = await opencl_gpu.build("""
        typedef union { int i; float f; } Either;
        typedef struct { float a; int b; } Pair;
        kernel void k(global float3 *points, float3 by, local short *scratch, constant void *raw,
                      global Either *either, Either one, global Pair (*rows)[3]) {
            points[1] += by; either[0] = one; rows[1][2].b = 9; }
        kernel void pictures(read_only image2d_t image, sampler_t sampler) {}""")
    found = program.k.parameters
    assert [(p.kind, p.dtype) for p in found.values()] == [
        ("buffer", np.dtype(("f4", 4))),
        ("value", np.dtype(VEC3)),
        ("local", np.dtype("i2")),
        ("buffer", np.dtype("u1")),
        ("buffer", np.dtype("V4")),
        ("value", np.dtype("V4")),
        ("buffer", np.dtype(([("a", "f4"), ("b", "i4")], 3))),
    ]
    made = {name: np.zeros(2 if p.kind == "buffer" else (), p.dtype) for name, p in found.items()}
    made["by"][:], made["one"][...] = 5, b"abcd"
    given = {n: await opencl_gpu.array(made[n]) for n, p in found.items() if p.kind == "buffer"}
    program.k(1, by=made["by"], one=made["one"], **given)
    assert (await given["points"].read())[1, :3].tolist() == [5, 5, 5]
    assert (await given["either"].read())[0].tobytes() == b"abcd"
    assert (await given["rows"].read())["b"].tolist() == [[0, 0, 0], [0, 0, 9]]
    wrong = await opencl_gpu.zeros(1, "i4,f4")
    with pytest.raises(aiogpu.ArgumentError, match="8 bytes, not 4"):
        program.k(1, given["points"], made["by"], wrong, made["one"], given["rows"])
    assert [(p.kind, p.dtype) for p in program.pictures.parameters.values()] == [
        ("image", None),
        ("sampler", None),
    ]


async def test_vulkan_images_and_samplers_are_named(vulkan_gpu):
    source = """layout(binding = 0) uniform texture2D picture;
        layout(binding = 1) uniform sampler how;
        layout(binding = 2) buffer Y { vec4 y; };
        void main() { y = textureLod(sampler2D(picture, how), vec2(0), 0); }"""
    kernel = await only_kernel(vulkan_gpu, GLSL + source)
    assert [p.kind for p in kernel.parameters.values()] == ["image", "sampler", "buffer"]


async def test_a_uniform_made_from_the_parameter_goes_as_a_value_or_a_buffer(vulkan_gpu):
    gpu = vulkan_gpu
    source = """layout(binding = 0) buffer Y { float y[]; };
        layout(binding = 1) uniform U { float a[2]; mat3 m; layout(row_major) mat2x3 r; int n; } u;
        void main() { y[0] = u.a[1]; y[1] = u.m[2][1]; y[2] = u.r[1][2]; y[3] = u.n; }"""
    kernel = await only_kernel(gpu, GLSL + source)
    parameter = kernel.parameters["u"]
    assert (parameter.kind, parameter.readonly) == ("uniform", True)
    u = np.zeros((), parameter.dtype)
    u["a"][1, 0], u["m"][2, 1], u["r"][2, 1], u["n"] = 1, 2, 3, 4
    longer = np.zeros(1, {**descr(u.dtype), "itemsize": 256})
    longer[0] = u
    for given in (u, await gpu.array(u), await gpu.array(longer)):
        y = await gpu.zeros(4, "f4")
        kernel(1, y, given)
        assert (await y.read()).tolist() == [1, 2, 3, 4]
    packed = [("a", "f4", 2), ("m", "f4", (3, 3)), ("r", "f4", (2, 3)), ("n", "i4")]
    with pytest.raises(aiogpu.ArgumentError, match=r"'u'.*4 bytes apart, not 16"):
        kernel(1, y, await gpu.zeros(4, packed))


def descr(dtype):
    formats, offsets = zip(*dtype.fields.values(), strict=True)
    return {"names": dtype.names, "formats": formats, "offsets": offsets}


async def test_a_block_with_a_header_and_an_unsized_array(vulkan_gpu):
    gpu = vulkan_gpu
    source = """struct Body { vec3 pos; vec3 vel; };
        layout(binding = 0) buffer B { uint count; Body bodies[]; } world;
        void main() { world.count = uint(world.bodies[1].vel.z); }"""
    kernel = await only_kernel(gpu, GLSL + source)
    host = np.zeros((), [("count", "u4"), ("gap", "V12"), ("bodies", BODY, 2)])
    host["bodies"]["vel"][1, 2] = 6
    world = await gpu.array(host)
    kernel(1, world)
    assert (await world.read())["count"] == 6
    packed = np.dtype([("pos", *VEC3), ("vel", *VEC3)])
    for dtype in (
        [("count", "u4"), ("bodies", BODY, 2)],
        [("count", "u4"), ("gap", "V12"), ("bodies", packed, 4)],
        packed,
    ):
        with pytest.raises(aiogpu.ArgumentError, match="'world'"):
            kernel(1, await gpu.zeros(4, dtype))


async def test_a_vector_is_told_from_numpys_number_of_the_same_name(opencl_gpu):
    source = "kernel void k(global float16 *x, global int8 *y) { x[0] += 1.0f; y[0] += 1; }"
    kernel, x = await opencl_gpu.build(source).k, await opencl_gpu.zeros(16, "f4")
    with pytest.raises(aiogpu.ArgumentError, match=r"vector of 16 floats.*name for half"):
        kernel(1, x.view("f2"), x.view("i4"))
    with pytest.raises(aiogpu.ArgumentError, match=r"vector of 8 ints.*name for char"):
        kernel(1, x, x.view("i1"))
