"""Kernels that take images, samplers and texel buffers."""

import contextlib
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import aiogpu
from aiogpu import Sampler, Slot
from tests.conformance.core import GatedStreams, holds, one_loop, settle
from tests.conformance.imaging import SAMPLING, either, filled, shader, with_images

pytestmark = [pytest.mark.anyio, one_loop]

# The shape and layers, each language's type, and its coordinates.
KINDS = {
    "1d": ((9,), None, "image1d_t", "x", "image1D", "p.x"),
    "1d[]": ((9,), 3, "image1d_array_t", "(int2)(x, y)", "image1DArray", "p.xy"),
    "2d": ((5, 9), None, "image2d_t", "(int2)(x, y)", "image2D", "p.xy"),
    "2d[]": ((5, 9), 3, "image2d_array_t", "(int4)(x, y, z, 0)", "image2DArray", "p"),
    "3d": ((3, 5, 9), None, "image3d_t", "(int4)(x, y, z, 0)", "image3D", "p"),
}


def doubling(gpu, kind="2d"):
    _, _, opencl, at, glsl, place = KINDS[kind]
    return either(
        gpu,
        f"""#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable
        kernel void k(read_only {opencl} source, write_only {opencl} target) {{
            int x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
            write_imagef(target, {at}, 2 * read_imagef(source, {at})); }}""",
        f"""layout(binding = 0, rgba8) readonly uniform {glsl} source;
        layout(binding = 1, rgba32f) writeonly uniform {glsl} target;
        void main() {{
            ivec3 p = ivec3(gl_GlobalInvocationID);
            imageStore(target, {place}, 2 * imageLoad(source, {place})); }}""",
    )


@with_images
@pytest.mark.parametrize("kind", KINDS)
async def test_every_dimension_is_read_and_written(gpu, kind):
    shape, layers = KINDS[kind][:2]
    source, host = await filled(gpu, shape, "rgba8unorm", layers)
    target = await gpu.image(shape, "rgba32float", layers=layers)
    kernel = await doubling(gpu, kind)
    kernel(host.shape[-2::-1], source, target=target)
    assert_allclose(await target.read(), host * (2 / 255), 1e-5)
    described = [(each.kind, each.readonly) for each in kernel.parameters.values()]
    assert described == [("image", True), ("image", False)]


def sampled(host, at, sampler):
    """As both APIs define it."""

    def texel(index):
        size = np.array(host.shape[::-1])
        inside = ((index >= 0) & (index < size)).all(-1) | (sampler.address != "border")
        if sampler.address == "repeat":
            index = index % size
        elif sampler.address == "mirrored_repeat":
            index = np.minimum(index % (2 * size), (-1 - index) % (2 * size))
        x, y = np.clip(index, 0, size - 1).T
        return host[y, x] * inside

    if sampler.filter == "nearest":
        return texel(np.floor(at).astype(int))
    corner, part = np.floor(at - 0.5).astype(int), (at - 0.5) % 1
    steps = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    return sum(texel(corner + step) * np.where(step, part, 1 - part).prod(-1) for step in steps)


@with_images
async def test_every_sampler(gpu):
    image, host = await filled(gpu, (4, 8), "r32float")
    at = np.random.default_rng(0).integers(-40, 60, (64, 2)) / 4 + 0.125
    kernel, out = await either(gpu, *SAMPLING), await gpu.empty(64, "f4")
    assert kernel.parameters["how"].kind == "sampler"
    for filter in ("nearest", "linear"):
        for address in ("clamp_to_edge", "border", "repeat", "mirrored_repeat"):
            for normalized in (True, False)[: 1 + ("repeat" not in address)]:
                sampler = Sampler(filter, address, normalized)
                places = await gpu.array(at / (8, 4) if normalized else at, "f4")
                kernel(64, image, sampler, places, out)
                assert_allclose(
                    await out.read(), sampled(host, at, sampler), 0, 0.5, err_msg=str(sampler)
                )


def test_bad_samplers(anyio_backend):
    for named in ({"filter": "cubic"}, {"address": ["repeat"]}, {"normalized": 0}):
        with pytest.raises(aiogpu.ArgumentError, match=next(iter(named))):
            Sampler(**named)
    with pytest.raises(aiogpu.ArgumentError, match="normalized=True"):
        Sampler(address="repeat", normalized=False)
    assert len({Sampler(), Sampler("nearest", "clamp_to_edge", True)}) == 1


@with_images
async def test_launches_are_ordered_by_their_images_even_while_building(gpu):
    source, target = await gpu.image((5, 9), "rgba8unorm"), await gpu.image((5, 9), "rgba32float")
    other, kernel = await gpu.image((5, 9), "rgba32float"), await doubling(gpu)
    source.fill(255)
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: kernel((9, 5), source, target))
        await kernel((9, 5), source, other)  # two readers
        later = source.fill(0)
        await settle(gpu)
        assert later.status == "pending"
    assert await holds(target, 2)
    image, out = await gpu.image((1, 1), "r32float"), await gpu.zeros(1, "f4")
    text = SAMPLING[0] if gpu.backend == "opencl" else "#version 450\n" + SAMPLING[1]
    at = await gpu.zeros(2, "f4")
    image.fill(3)
    gpu.build(text)["k" if gpu.backend == "opencl" else "main"](1, image, Sampler(), at, out)
    image.fill(4)
    assert await holds(out, 3)


@with_images
async def test_what_does_not_match_the_declaration(gpu):
    kernel, sampling = await doubling(gpu), await either(gpu, *SAMPLING)
    source, target = await gpu.image((2, 2), "rgba8unorm"), await gpu.image((2, 2), "rgba32float")
    buffer, counts = await gpu.zeros(8, "f4"), await gpu.image((2, 2), "r32uint")
    line, stack = await gpu.image(2, "rgba8unorm"), await gpu.image((2, 2), "rgba8unorm", layers=1)
    cases = [
        (lambda: kernel(1, line, target), "'source' expects a 2-D image.*got a 1-D"),
        (lambda: kernel(1, stack, target), "no layers.*with 1 layers"),
        (lambda: kernel(1, buffer, target), "expects a 2-D image.*got a buffer"),
        (lambda: kernel(1, None, target), "expects a 2-D image"),
        (lambda: kernel(1, np.zeros((2, 2)), target), r"gpu\.image"),
        (lambda: kernel(1, source, target.readonly()), "'target' is written"),
        (lambda: sampling(1, source, "linear", buffer, buffer), r"aiogpu\.Sampler"),
        (lambda: sampling(1, source, Sampler(), source, buffer), "expects a buffer.*2-D image"),
    ]
    if gpu.backend == "vulkan":
        cases += [
            (lambda: kernel(1, target, target), "declared as rgba8unorm, got rgba32float"),
            (lambda: sampling(1, counts, Sampler(), buffer, buffer), "floats.*unsigned.*r32float"),
        ]
    else:
        cases += [(lambda: sampling(1, counts, Sampler("linear"), buffer, buffer), "linear")]
    for launch, words in cases:
        with pytest.raises(aiogpu.ArgumentError, match=words):
            launch()
    source.release()
    with pytest.raises(aiogpu.ClosedError, match="'source'"):
        kernel(1, source, target)


@with_images
@pytest.mark.parametrize("native", [None, False])
async def test_images_in_a_graph(gpu, native):
    kernel, out = await doubling(gpu), await gpu.zeros((5, 9, 4), "f4")
    source, host = await filled(gpu, (5, 9), "rgba8unorm")
    blank = await gpu.image((5, 9), "rgba8unorm")
    before = gpu.statistics().bytes_in_use
    with gpu.record(native=native) as graph:
        for _ in range(5):
            between = await gpu.image((5, 9), "rgba32float")
            kernel((9, 5), Slot("source", blank), between)
            out.copy_from(between)
        del between
    assert gpu.statistics().bytes_in_use - before == out.nbytes
    graph.replay(source=source)
    assert_allclose(await out.read(), host * (2 / 255), 1e-5)
    graph.replay()
    assert await holds(out, 0)


@with_images
@pytest.mark.parametrize("rows", [128, 65_000], ids=["in a slab", "alone"])
async def test_texel_buffers(gpu, rows):
    kernel = await either(
        gpu,
        """kernel void k(read_only image1d_buffer_t source, write_only image1d_buffer_t target) {
            int i = get_global_id(0); float4 c = read_imagef(source, i);
            write_imagef(target, i, (float4)(c.x + c.w)); }""",
        """layout(binding = 0) uniform samplerBuffer source;
        layout(binding = 1, r32f) writeonly uniform imageBuffer target;
        void main() {
            int i = int(gl_GlobalInvocationID.x); vec4 c = texelFetch(source, i);
            imageStore(target, i, vec4(c.x + c.w)); }""",
    )
    host = np.random.default_rng(0).random((rows + 128, 4), "f4")
    source, target = await gpu.array(host), await gpu.zeros(rows + 128, "f4")
    kernel(128, source[128:], target[128:])
    kernel(128, source, target)
    assert_allclose(await target[:256].read(), host[:256, 0] + host[:256, 3], 1e-6)
    for given, words in [
        (source[:, ::2], "contiguous"),
        (source[:0], "1 to"),
        (source.view("f8"), "no format"),
        (source.reshape(-1)[1:100], "alignment"),
        (await gpu.image(4, "r32float"), "not an image"),
    ]:
        with pytest.raises(aiogpu.ArgumentError, match=words):
            kernel(1, given, target)


async def test_a_texel_buffers_format_follows_its_dtype_and_the_declaration(vulkan_gpu):
    gpu = vulkan_gpu
    kernel = await shader(
        gpu,
        """layout(binding = 0) uniform samplerBuffer source;
        layout(binding = 1, r32ui) uniform uimageBuffer total;
        void main() { imageAtomicAdd(total, 0, uint(100 * texelFetch(source, 1).y + 0.5)); }""",
    )
    source, total = await gpu.array([[0, 0], [0, 51]], "u1"), await gpu.zeros(1, "u4")
    kernel(3, source, total)
    assert await holds(total, 60)
    for arguments, words in [((source, total.view("f4")), "r32uint"), ((total, total), "floats")]:
        with pytest.raises(aiogpu.ArgumentError, match=words):
            kernel(1, *arguments)


async def test_a_combined_image_and_sampler_is_a_pair(vulkan_gpu):
    gpu = vulkan_gpu
    kernel = await shader(
        gpu,
        """layout(binding = 0) uniform sampler3D volume;
        layout(set = 1, binding = 0) uniform usampler2D counts;
        layout(set = 1, binding = 1) buffer O { float o; };
        void main() { o = texture(volume, vec3(0.5)).x + texelFetch(counts, ivec2(1), 0).x; }""",
    )
    volume, host = await filled(gpu, (2, 2, 2), "r16float")
    (counts, numbers), out = await filled(gpu, (2, 2), "r8uint"), await gpu.zeros(1, "f4")
    smooth, exact = (volume, Sampler("linear")), (counts, Sampler())
    with gpu.record() as graph:
        kernel(1, (Slot("volume", await gpu.image((2, 2, 2), "r16float")), smooth[1]), exact, out)
    for launch in (lambda: kernel(1, smooth, exact, out), lambda: graph.replay(volume=volume)):
        out.fill(0)
        launch()
        assert_allclose(await out.read(), host.mean() + numbers[1, 1], atol=0.2)
    for arguments, words in [
        ((volume, exact), "as the pair"),
        ((smooth, (counts, Sampler("linear"))), "'counts'.*linear"),
        (((volume, Sampler(normalized=False)), exact), "normalized=False"),
    ]:
        with pytest.raises(aiogpu.ArgumentError, match=words):
            kernel(1, *arguments, out)


async def test_six_square_layers_are_a_cube(vulkan_gpu):
    gpu = vulkan_gpu
    kernel = await shader(
        gpu,
        """layout(binding = 0) uniform samplerCube sky;
        layout(binding = 1, r32f) writeonly uniform imageCube faces;
        void main() {
            vec4 below = texture(sky, vec3(0, -1, 0));
            imageStore(faces, ivec3(0, 0, gl_GlobalInvocationID.x), below); }""",
    )
    (sky, host), faces = (
        await filled(gpu, (1, 1), "r32float", 6),
        await gpu.image((1, 1), "r32float", layers=6),
    )
    kernel(6, (sky, Sampler()), faces)
    assert await holds(faces, host[3])
    with pytest.raises(aiogpu.ArgumentError, match="square 2-D image with 6 layers"):
        kernel(6, (sky, Sampler()), await gpu.image((1, 2), "r32float", layers=6))


async def test_an_image_that_is_never_used_may_be_given_or_left_out(vulkan_gpu):
    gpu = vulkan_gpu
    kernel = await shader(
        gpu,
        """layout(binding = 0) uniform sampler2D idle;
        layout(binding = 1) buffer S { int spare[]; };
        layout(binding = 2) buffer Y { int y; };
        void main() { y++; }""",
    )
    pair, y = (await gpu.image((1, 1), "r32float"), Sampler()), await gpu.zeros(1, "i4")
    spare = await gpu.zeros(1, "i4")
    for arguments in [(pair, spare, y), (spare, y), (y,), (None, None, y)]:
        kernel(1, *arguments)
    assert await holds(y, 4)


@pytest.mark.parametrize("language", ["hlsl", None])
async def test_hlsl_textures_beside_each_other(vulkan_gpu, language):
    gpu = vulkan_gpu
    program = gpu.build(
        """Texture2D<float4> source : register(t0);
        SamplerState smooth : register(s0);
        RWTexture2D<float4> target : register(u0);
        Buffer<float4> tints : register(t1);
        cbuffer Options : register(b0) { float2 scale; };
        [numthreads(2, 2, 1)] void halve(uint3 id : SV_DispatchThreadID) {
            target[id.xy] = source.SampleLevel(smooth, (id.xy + 0.5) * scale, 0) * tints[1]; }""",
        language=language,
    )
    source, host = await filled(gpu, (4, 8), "rgba8unorm")
    target, tints = (
        await gpu.image((2, 4), "rgba8unorm"),
        await gpu.array([[0] * 4, [1, 2, 1, 0]], "f4"),
    )
    program.halve((4, 2), source, Sampler("linear"), target, tints, {"scale": (1 / 4, 1 / 2)})
    assert_allclose(
        await target.read(), host.reshape(2, 2, 4, 2, 4).mean((1, 3)) * [1, 2, 1, 0], atol=2
    )


async def test_there_are_no_images_on_cuda(cuda_gpu):
    with pytest.raises(aiogpu.UnsupportedError, match="vulkan"):
        await cuda_gpu.image((4, 4), "r32float")


async def test_arrays_of_images(vulkan_gpu):
    gpu = vulkan_gpu
    kernel = await shader(
        gpu,
        """layout(binding = 0) uniform sampler2D pairs[2];
        layout(binding = 1) uniform texture2D plain[];
        layout(binding = 2) uniform sampler ways[2];
        layout(binding = 3, r32f) writeonly uniform image2D targets[2];
        void main() {
            imageStore(targets[0], ivec2(0), texture(pairs[1], vec2(0.5)));
            imageStore(targets[1], ivec2(0), texture(sampler2D(plain[1], ways[1]), vec2(5))); }""",
    )
    a, b, *targets = [await gpu.image((1, 1), "r32float") for _ in range(4)]
    a.fill(1), b.fill(2)
    ways = [Sampler(address="border"), Sampler(address="repeat")]
    kernel(1, [(a, ways[0]), (b, ways[0])], [b, a], ways, targets)
    a.fill(0), b.fill(0)
    assert_array_equal([(await each.read()).item() for each in targets], [2, 1])


async def test_opencl_warns_of_other_numbers_than_a_kernel_plainly_uses(opencl_gpu, logs):
    gpu = opencl_gpu
    program = await gpu.build(
        """#define AT (int2)(0, 0)
        #define AS_INTEGER read_imageui(x, AT).x
        uint helper(read_only image2d_t x) { return read_imageui(x, AT).x; }
        kernel void plain(read_only image2d_t x, write_only image2d_t y) {
            if (get_image_width(x)) write_imageui(y, AT, convert_uint4(read_imagef(x, AT))); }
        kernel void both(read_only image2d_t x, global float *y, int raw) {
            *y += raw ? read_imageui(x, AT).x : read_imagef(x, AT).x; }
        kernel void macro(read_only image2d_t x, global float *y, int raw) {
            *y += raw ? AS_INTEGER : read_imagef(x, AT).x; }
        kernel void helped(read_only image2d_t x, global float *y, int raw) {
            *y += raw ? helper(x) : read_imagef(x, AT).x; }
        kernel void texel(read_only image1d_buffer_t x, global float *y) {
            *y += read_imagef(x, 0).x; }"""
    )
    integers, floats = await gpu.image((1, 1), "rgba8uint"), await gpu.image((1, 1), "rgba8unorm")
    for images in [(integers, floats), (floats, integers)] * 2:
        program.plain(0, *images)
    integers.fill(7)
    y = await gpu.zeros(1, "f4")
    for name in ("both", "macro", "helped"):
        program[name](1, integers, y, 1)
    program.texel(1, await gpu.array([[255] * 4], "u1"), y)
    assert_allclose(await y.read(), 22, 1e-6)
    warned = [(each["argument"], each["format"]) for each in logs if "kind of" in each["event"]]
    assert warned == [("x", "rgba8uint"), ("y", "rgba8unorm")]


@with_images
async def test_kernels_read_each_offered_format_of_floats_rightly(gpu):
    kernel, out, tried = await either(gpu, *SAMPLING), await gpu.empty(1, "f4"), 0
    at = await gpu.array([0.5, 0.5], "f4")
    for order, kind in itertools.product(("r", "rg", "rgba"), ("8unorm", "16float", "32float")):
        with contextlib.suppress(aiogpu.UnsupportedError):
            image = await gpu.image((1, 1), order + kind)
            image.fill(51 if kind == "8unorm" else 0.2)
            kernel(1, image, Sampler(), at, out)
            assert_allclose(await out.read(), 0.2, 1e-3, err_msg=image.format)
            tried += 1
    assert tried >= 5
