"""The random programs of `test_model`, with every other way in which work can reach memory."""

import numpy as np
import pytest

import aiogpu
from tests.conformance.core import one_loop
from tests.conformance.imaging import either, shader
from tests.conformance.test_model import SEEDS, Run, check_run

pytestmark = [pytest.mark.anyio, one_loop]

COUNTS, IMAGES = 5, (6, 7)  # in the model, after the buffers
REFERENCE = """#extension GL_EXT_buffer_reference : require
layout(buffer_reference) buffer Words { uint at[]; };"""
BODY = "{{ uint i = gl_GlobalInvocationID.x; {y}.at[i] = {y}.at[i] * 31 + {x}.at[i] + salt; }}"
SHADERS = {  # each does the same to 32 words
    "address": f"{REFERENCE} layout(push_constant) uniform P {{ Words x, y; uint salt; }};"
    " void main() " + BODY.format(x="x", y="y"),
    "table": f"{REFERENCE} layout(binding = 0) readonly buffer T {{ Words table[]; }};"
    " layout(push_constant) uniform P { uint salt; };"
    " void main() " + BODY.format(x="table[0]", y="table[1]"),
    "list": "layout(binding = 0) buffer B { uint at[]; } both[2];"
    " layout(push_constant) uniform P { uint salt; };"
    " void main() " + BODY.format(x="both[0]", y="both[1]"),
}
CUDA_TABLE = """__global__ void k(unsigned *const *table, unsigned salt) {
    unsigned i = threadIdx.x; table[1][i] = table[1][i] * 31 + table[0][i] + salt; }"""
ON_IMAGES = (
    """kernel void k(read_only image2d_t x, write_only image2d_t y, uint salt) {
        int2 p = (int2)(get_global_id(0), get_global_id(1));
        write_imageui(y, p, read_imageui(x, p) * 31 + salt); }""",
    """layout(binding = 0, r32ui) readonly uniform uimage2D x;
    layout(binding = 1, r32ui) writeonly uniform uimage2D y;
    layout(push_constant) uniform P { uint salt; };
    void main() {
        ivec2 p = ivec2(gl_GlobalInvocationID); imageStore(y, p, imageLoad(x, p) * 31 + salt); }""",
)


class WiderRun(Run):
    """Each kind of command takes two buffers' numbers, and gives a call and a step of a value."""

    async def prepare(self):
        gpu, self.unit, self.native, self.kinds = self.gpu, max(self.unit, 32), None, []
        await super().prepare()
        self.counts = await gpu.array([0, 1, 1], "u4")
        self.kinds = [self.strided_copy, self.strided_fill, self.count, self.indirect]
        self.kernels, self.tables = {}, {}
        if gpu.backend != "cuda":
            self.images = {n: await gpu.image((4, 8), "r32uint") for n in IMAGES}
            self.on_images = await either(gpu, *ON_IMAGES)
            self.kinds += [self.from_offset, self.to_image, self.from_image, self.image_kernel]
        if gpu.backend == "vulkan":
            for name, text in SHADERS.items():
                self.kernels[name] = await shader(gpu, text, "local_size_x = 32")
        elif gpu.backend == "cuda":
            self.kernels["table"] = await gpu.build(CUDA_TABLE).k
        self.kinds += [self.by_other_means] * len(self.kernels)
        for a, x in enumerate(self.buffers[:4] if self.kernels else ()):
            for b, y in enumerate(self.buffers[:4]):
                table = await gpu.array([x.address, y.address], "u8")
                self.tables[a, b] = table.reaching(x[:32].readonly(), y[:32])

    def model(self):
        return [*super().model(), np.zeros(1, "u4"), *(np.zeros((4, 8), "u4") for _ in IMAGES)]

    def command(self, slot=None, **named):
        if not self.kinds or not self.random.randrange(4):
            return super().command(slot, **named)
        value = self.random.randrange(2**32)
        call, step = self.random.choice(self.kinds)(*self.random.sample(range(4), 2))
        given = value if slot is None else aiogpu.Slot(slot, value)
        return lambda: call(given), lambda arrays, value=value: step(arrays, np.uint32(value))

    def crop(self):
        """Takes 4 x 8 elements of a buffer or an array."""
        row, column, step = [self.random.randrange(1, 3) for _ in range(3)]
        return lambda each: each.reshape(-1, 16)[row : row + 4, column % 2 :: step][:, :8]

    def strided_copy(self, a, b):
        source, target = self.crop(), self.crop()
        return (
            lambda _: target(self.buffers[b]).copy_from(source(self.buffers[a])),
            lambda arrays, _: np.copyto(target(arrays[b]), source(arrays[a])),
        )

    def strided_fill(self, a, b):
        index = slice(a, None, self.random.choice([2, 3, 17]))
        return self.buffers[b][index].fill, lambda arrays, value: arrays[b][index].fill(value)

    def count(self, a, b):
        return lambda _: self.counts[0].fill(a % 3), lambda arrays, _: arrays[COUNTS].fill(a % 3)

    def blending(self, size, a, b, taken):
        def step(arrays, value):
            x, y, part = arrays[a][127::-1], arrays[b][:128], taken(arrays)
            y[part] = y[part] * 31 + x[part] + value

        x, y = self.buffers[a], self.buffers[b]
        return lambda value: self.blend(size, x, y, value, 128, local=64), step

    def indirect(self, a, b):
        size = aiogpu.Indirect(self.counts)
        return self.blending(size, a, b, lambda arrays: slice(64 * arrays[COUNTS][0]))

    def from_offset(self, a, b):
        return self.blending(aiogpu.Range(64, 64), a, b, lambda _: slice(64, 128))

    def to_image(self, a, b):
        source, image = self.crop(), IMAGES[b % 2]
        return (
            lambda _: self.images[image].copy_from(source(self.buffers[a])),
            lambda arrays, _: np.copyto(arrays[image], source(arrays[a])),
        )

    def from_image(self, a, b):
        image = IMAGES[a % 2]
        return (
            lambda _: self.buffers[b][a : a + 32].reshape(4, 8).copy_from(self.images[image]),
            lambda arrays, _: np.copyto(arrays[b][a : a + 32], arrays[image].ravel()),
        )

    def image_kernel(self, a, b):
        x, y = IMAGES[a % 2], IMAGES[1 - a % 2]
        return (
            lambda value: self.on_images((8, 4), self.images[x], self.images[y], value),
            lambda arrays, value: np.copyto(arrays[y], arrays[x] * 31 + value),
        )

    def by_other_means(self, a, b):
        name, x, y = self.random.choice([*self.kernels]), self.buffers[a], self.buffers[b]
        given = {"address": (x, y), "list": [[x, y]], "table": [self.tables[a, b]]}[name]
        return (
            lambda value: self.kernels[name](32, *given, value),
            lambda arrays, value: np.copyto(
                arrays[b][:32], arrays[b][:32] * 31 + arrays[a][:32] + value
            ),
        )


@pytest.mark.parametrize("seed", range(3 * SEEDS))
async def test_results_are_as_if_work_ran_in_the_order_it_was_queued(gpu, seed):
    await check_run(WiderRun, gpu, seed)
