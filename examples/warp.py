"""Resizes a photo, and turns it in perspective, through a linear sampler on OpenCL or Vulkan.

    python -m examples.warp photo.jpg --width 800 --device vulkan --output warp.png

It needs Pillow, and Matplotlib for the sample photo: pip install ".[demo]".
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import anyio
import numpy as np
from PIL import Image

import aiogpu
from aiogpu import Sampler
from examples.edges import images

# `stretch` resizes each row and writes it as a column, so two launches resize both ways. It takes
# the mean under a tent that widens as the picture shrinks, or else fine detail would alias. A
# sample between two texels weighs both, which halves the reads.
# `project` looks each pixel up through a 3 x 3 matrix, and lays the result on white.
OPENCL = """
kernel void stretch(read_only image2d_t source, sampler_t how, write_only image2d_t target,
                    int width) {
    int row = get_global_id(0), x = get_global_id(1);
    float scale = (float)width / get_image_height(target);
    float centre = (x + 0.5f) * scale, reach = fmax(scale, 1.0f), total = 0.0f;
    float4 sum = (float4)(0.0f);
    int end = min((int)(centre + reach + 0.5f), width);
    for (int i = max((int)(centre - reach + 0.5f), 0); i < end; i += 2) {
        float left = fmax(reach - fabs(i + 0.5f - centre), 1e-6f);
        float right = i + 1 < end ? reach - fabs(i + 1.5f - centre) : 0.0f;
        float2 at = (float2)(i + 0.5f + right / (left + right), row + 0.5f);
        sum += (left + right) * read_imagef(source, how, at);
        total += left + right;
    }
    write_imagef(target, (int2)(row, x), sum / total);
}

kernel void project(read_only image2d_t source, sampler_t how, write_only image2d_t target,
                    global const float *m) {
    int2 p = (int2)(get_global_id(0), get_global_id(1));
    float3 here = (float3)(p.x + 0.5f, p.y + 0.5f, 1.0f);
    float2 at = (float2)(dot(vload3(0, m), here), dot(vload3(1, m), here));
    float4 colour = read_imagef(source, how, at / dot(vload3(2, m), here));
    write_imagef(target, p, colour + (1.0f - colour.w));
}
"""
GLSL = """#version 450
layout(local_size_x = 8, local_size_y = 8) in;
layout(binding = 0) uniform texture2D source;
layout(binding = 1) uniform sampler how;
layout(binding = 2, rgba8) writeonly uniform image2D target;
"""
STRETCH = """
layout(push_constant) uniform Values { int width; };

void main() {
    ivec2 p = ivec2(gl_GlobalInvocationID), size = imageSize(target);
    if (p.x >= size.x || p.y >= size.y) return;
    float scale = float(width) / size.y;
    float centre = (p.y + 0.5) * scale, reach = max(scale, 1.0), total = 0.0;
    vec4 sum = vec4(0.0);
    int end = min(int(centre + reach + 0.5), width);
    for (int i = max(int(centre - reach + 0.5), 0); i < end; i += 2) {
        float left = max(reach - abs(i + 0.5 - centre), 1e-6);
        float right = i + 1 < end ? reach - abs(i + 1.5 - centre) : 0.0;
        vec2 at = vec2(i + 0.5 + right / (left + right), p.x + 0.5);
        sum += (left + right) * textureLod(sampler2D(source, how), at, 0.0);
        total += left + right;
    }
    imageStore(target, p, sum / total);
}
"""
PROJECT = """
layout(binding = 3) readonly buffer Matrix { float m[9]; };

void main() {
    ivec2 p = ivec2(gl_GlobalInvocationID), size = imageSize(target);
    if (p.x >= size.x || p.y >= size.y) return;
    vec3 at = vec3(p + 0.5, 1.0) * mat3(m[0], m[1], m[2], m[3], m[4], m[5], m[6], m[7], m[8]);
    vec4 colour = textureLod(sampler2D(source, how), at.xy / at.z, 0.0);
    imageStore(target, p, colour + (1.0 - colour.a));
}
"""


def build(gpu: aiogpu.Device, name: str, shader: str) -> aiogpu.Kernel:
    return gpu.build(OPENCL)[name] if gpu.backend == "opencl" else gpu.build(GLSL + shader).main


async def resize(gpu: aiogpu.Device, source: aiogpu.Image, width: int, height: int) -> aiogpu.Image:
    stretch, how = build(gpu, "stretch", STRETCH), Sampler("linear", normalized=False)
    for length in (width, height):
        rows, columns = source.shape
        target = await gpu.image((length, rows), "rgba8unorm")
        stretch((rows, length), source, how, target, columns)
        source = target
    return source


async def warp(gpu: aiogpu.Device, source: aiogpu.Image, matrix: np.ndarray) -> aiogpu.Image:
    """`matrix` takes a place (x, y, 1) in the result to the place in `source` that it shows."""
    # Beyond the border all is transparent, so the sampler smooths the outline too.
    project, how = build(gpu, "project", PROJECT), Sampler("linear", "border", normalized=False)
    target = await gpu.image(source.shape, "rgba8unorm")
    project(source.shape[::-1], source, how, target, await gpu.array(matrix, "f4"))
    return target


def turned(width: int, height: int) -> np.ndarray:
    """The matrix for a picture that swings away like a door, too little to alias."""
    to_pixels = np.array([[width / 2, 0, width / 2], [0, height / 2, height / 2], [0, 0, 1]])
    swing = np.array([[1.15, 0, 0.12], [0.04, 1.2, 0], [-0.12, 0, 1]])
    return np.asarray(to_pixels @ swing @ np.linalg.inv(to_pixels))


async def side_by_side(gpu: aiogpu.Device, photo: np.ndarray, width: int) -> np.ndarray:
    height = max(round(width * photo.shape[0] / photo.shape[1]), 1)
    source = await gpu.image(photo.shape[:2], "rgba8unorm")
    await source.write(photo)
    resized = await resize(gpu, source, width, height)
    warped = await warp(gpu, resized, turned(width, height))
    return np.hstack([await resized.read(), await warped.read()])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m examples.warp", description="Resizes a photo, and turns it in perspective."
    )
    parser.add_argument("photo", nargs="?", type=Path, help="default: a sample photo")
    parser.add_argument("--device", help='a selector, such as "opencl" or "vulkan"')
    parser.add_argument("--width", type=int, default=400, help="of the resized photo")
    parser.add_argument("--output", type=Path, default=Path("warp.png"))
    options = parser.parse_args(argv)
    path = options.photo or images.sample_photo()
    if options.width < 1:
        parser.error("--width must be positive")
    if options.output.resolve() == path.resolve():
        parser.error(f"{options.output} is the input; choose another --output")

    async def on_device(photo: np.ndarray) -> tuple[str, np.ndarray]:
        async with aiogpu.open(options.device) as gpu:
            return f"{gpu.info.name} ({gpu.backend})", await side_by_side(gpu, photo, options.width)

    try:
        device, pixels = anyio.run(on_device, images.load(path))
    except (aiogpu.Error, images.ImageError) as error:
        parser.error(str(error))
    try:
        Image.fromarray(pixels[..., :3]).save(options.output)
    except (OSError, ValueError) as refusal:
        parser.error(f"can't write {options.output}: {refusal}")
    print(f"resized and warped {path.name} on {device}; wrote {options.output}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
