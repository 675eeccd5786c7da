"""What the tests of images share."""

import numpy as np
import pytest

from tests.conftest import BACKENDS, SELECTORS

# Overrides the `selector` fixture, for a module's `pytestmark`.
with_images = pytest.mark.parametrize(
    "selector",
    [
        pytest.param(SELECTORS.get(each.values[0]), marks=each.marks, id=each.values[0])
        for each in BACKENDS
        if each.values[0] != "cuda"
    ],
)
SAMPLING = (
    """kernel void k(read_only image2d_t image, sampler_t how, global const float2 *at,
                     global float *out) {
        out[get_global_id(0)] = read_imagef(image, how, at[get_global_id(0)]).x; }""",
    """layout(binding = 0) uniform texture2D image;
    layout(binding = 1) uniform sampler how;
    layout(binding = 2) readonly buffer A { vec2 at[]; };
    layout(binding = 3) buffer O { float o[]; };
    void main() {
        uint i = gl_GlobalInvocationID.x;
        o[i] = textureLod(sampler2D(image, how), at[i], 0).x; }""",
)


async def shader(gpu, text, local="local_size_x = 1"):
    """Extensions come first in `text`, each on a line."""
    lines = text.strip().splitlines()
    head = [line for line in lines if line.strip().startswith("#extension")]
    rest = [line for line in lines if line not in head]
    return await gpu.build("\n".join(["#version 450", *head, f"layout({local}) in;", *rest])).main


async def either(gpu, opencl, glsl):
    return await (gpu.build(opencl).k if gpu.backend == "opencl" else shader(gpu, glsl))


async def filled(gpu, shape, format, layers=None):
    """An image of random texels, and those."""
    image = await gpu.image(shape, format, layers=layers)
    host = await image.read()
    assert not host.any()
    rng = np.random.default_rng(len(shape))
    host[...] = rng.integers(0, 100, host.shape)
    await image.write(host)
    return image, host
