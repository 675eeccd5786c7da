"""Slang, run on a Vulkan device."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from tests.conformance.core import one_loop

# Builds are slow and know no event loop, so one loop will do.
pytestmark = [pytest.mark.anyio, one_loop, pytest.mark.needs("slangpy")]

KERNELS = """
[shader("compute")] [numthreads(64, 1, 1)]
void axpy(uint3 i : SV_DispatchThreadID, StructuredBuffer<float> x, RWStructuredBuffer<float> y,
          uniform float a, uniform uint n) {
    if (i.x < n) y[i.x] += a * x[i.x];
}
[shader("compute")] [numthreads(1, 1, 1)]
void fill(uint3 i : SV_DispatchThreadID, RWStructuredBuffer<float> y, uniform float2 line) {
    y[i.x] = line.x * i.x + line.y;
}
[shader("compute")] [numthreads(1, 1, 1)]
void paint(uint3 i : SV_DispatchThreadID, RWTexture2D<float4> image) { image[i.xy] = 1; }

[shader("compute")] [numthreads(1, 1, 1)]
void poke(uniform float *p) { *p = 1; }
"""


async def test_kernels_with_their_own_parameters(vulkan_gpu):
    program = vulkan_gpu.build(KERNELS)
    x, y = await vulkan_gpu.zeros(100, "f4"), await vulkan_gpu.array(np.ones(100, "f4"))
    program.fill(100, x, line=(2, 1))
    program.axpy(100, x, y, a=3.0, n=100)
    assert_array_equal(await y.read(), 6 * np.arange(100) + 4)
    image = await vulkan_gpu.image((1, 2), "rgba8unorm")
    program.paint(1, image)
    program.poke(1, y)
    assert (await image.read()).tolist() == [[[255] * 4, [0] * 4]]
    assert_array_equal(await y[:2].read(), [1, 10])


async def test_a_file_with_imports_blocks_and_constants(vulkan_gpu, tmp_path):
    (tmp_path / "settings.slang").write_text("struct Settings { float bias[2]; float2x3 m; };")
    (tmp_path / "my kérnel.slang").write_text(
        """import settings;  // Größe
        RWStructuredBuffer<float> unused;
        RWStructuredBuffer<float> y;
        ConstantBuffer<Settings> s;
        [vk::constant_id(0)] const int GAIN = 1;
        [numthreads(2, 1, 1)] void apply(uint3 i : SV_DispatchThreadID) {
            y[i.x] = GAIN * mul(s.m, float3(1, 10, SCALE))[i.x] + s.bias[i.x];
        }""",
        encoding="utf-16",
    )
    program = vulkan_gpu.build(
        tmp_path / "my kérnel.slang", constants={"GAIN": 2}, defines={"SCALE": 100}
    )
    unused, y = await vulkan_gpu.zeros(1, "f4"), await vulkan_gpu.zeros(2, "f4")
    program.apply(2, unused, y, {"bias": (0.5, 0.25), "m": ((1, 2, 3), (4, 5, 6))})
    assert_array_equal(await y.read(), [642.5, 1308.25])


async def test_an_error_shows_the_users_line(vulkan_gpu):
    with pytest.raises(aiogpu.BuildError, match=r"(?s):5:\d+: error.*\+= b \*"):
        await vulkan_gpu.build(KERNELS.replace("+= a *", "+= b *"))
