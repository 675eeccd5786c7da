"""Values and host data that are easy to get subtly wrong: large, complex, padded or empty."""

import types
from pathlib import Path

import numpy as np
import pyopencl
import pytest

import aiogpu
from tests.conformance.core import holds, one_loop

pytestmark = [pytest.mark.anyio, one_loop]

TABLE = """#version 450
layout(binding = 0) buffer Y { float y[]; };
layout(binding = 1) uniform U { vec4 table[1024]; };
void main() { y[0] = table[1].x; }"""
COMPLEX = """#include <pyopencl-complex.h>
typedef cfloat_t number;
typedef struct { float re, im; } Own;
typedef struct { int count; cfloat_t z; } Held;
kernel void k(global number *x, cfloat_t v, Own own, Held held) {
    x[0] = cfloat_mul(x[0], v); x[1] = cfloat_new(own.re, own.im); x[2] = held.z; }"""


@pytest.mark.parametrize("when", ["building", "recorded", "slot"])
async def test_a_large_value_is_copied_at_the_call(vulkan_gpu, when):
    gpu = vulkan_gpu
    y, kernel = await gpu.zeros(1, "f4"), gpu.build(TABLE).main
    value = np.ones((), {"names": ["table"], "formats": [("f8", (1024, 4))], "itemsize": 1 << 17})
    if when == "building":
        kernel(1, y, value)
    else:
        with gpu.record() as graph:
            kernel(1, y, aiogpu.Slot("u", np.zeros_like(value)) if when == "slot" else value)
        graph.replay(**({"u": value} if when == "slot" else {}))
    value["table"] = 2
    assert await holds(y, 1)


async def test_a_value_too_large_to_copy_is_refused(vulkan_gpu):
    y, kernel = await vulkan_gpu.zeros(1, "f4"), vulkan_gpu.build(TABLE).main
    value = np.ones((), {"names": ["table"], "formats": [("f4", (1024, 4))], "itemsize": 1 << 25})
    with pytest.raises(aiogpu.ArgumentError, match="at most 16,777,216 bytes"):
        await kernel(1, y, value)


async def test_complex_numbers_for_pyopencls_type_and_for_a_struct(opencl_gpu):
    gpu, folder = opencl_gpu, Path(pyopencl.__file__).parent / "cl"
    kernel = await gpu.build(COMPLEX, include_dirs=[folder]).k
    assert kernel.parameters["x"].dtype == kernel.parameters["v"].dtype == np.complex64
    for v, product in [
        (1j, -1 + 1j),
        (np.complex64(1j), -1 + 1j),
        (np.array(1j), -1 + 1j),
        (np.complex64(1j).tobytes(), -1 + 1j),
        ((0, 1), -1 + 1j),
        (2, 2 + 2j),
    ]:
        x = await gpu.array(np.full(3, 1 + 1j, "c8"))
        kernel(1, x, v, 3 + 4j, (0, 5 + 6j))
        assert (await x.read()).tolist() == [product, 3 + 4j, 5 + 6j]
    for v in ("1j", 1e300j, b"short"):
        with pytest.raises(aiogpu.ArgumentError, match="'v' expects cfloat_t"):
            kernel(1, x, v, 0j, (0, 0j))
    with pytest.raises(aiogpu.ArgumentError, match=r"'x'.*complex128.*complex64"):
        kernel(1, await gpu.zeros(3, "c16"), 0j, 0j, (0, 0j))


async def test_a_constant_buffer_over_the_limit_works_or_names_the_limit(opencl_gpu):
    gpu, limit = opencl_gpu, opencl_gpu.info.limits.max_uniform_size
    source = "kernel void k(global int *y, constant int *table, int i) { y[0] = table[i]; }"
    kernel, y = await gpu.build(source).k, await gpu.zeros(1, "i4")
    for count in (limit // 4 - 300, limit // 4, limit // 4 + 1, limit // 2):
        table = await gpu.array(np.arange(count, dtype="i4"))
        try:
            await kernel(1, y, table, count - 1)
        except aiogpu.ArgumentError as error:
            refusal = str(error)
            y.fill(count - 1)
        else:
            refusal = None
        assert refusal is None or (
            4 * count > limit and f"max_uniform_size of {limit:,}" in refusal
        )
        assert await holds(y, count - 1)


async def test_fill_leaves_zeros_in_the_padding_of_records(gpu):
    inner = np.dtype([("tag", "u1"), ("weight", "f4")], align=True)
    dtype = np.dtype([("flag", "u1"), ("items", inner, 2), ("count", "i8")], align=True)
    clean = np.zeros((), dtype)
    dirty = np.full(dtype.itemsize, 0xAB, "u1").view(dtype).reshape(())
    for record in (clean, dirty):
        record["flag"], record["count"] = 1, 4
        record["items"]["tag"], record["items"]["weight"] = 2, 3
    buffer = await gpu.empty(3, dtype)
    for value in (dirty, dirty[()], (1, [(2, 3), (2, 3)], 4)):
        buffer.view("u1").fill(0xCD)
        buffer.fill(value)
        assert (await buffer.view("u1").read()).tobytes() == clean.tobytes() * 3


async def test_dlpack_may_be_an_attribute_of_the_instance(gpu):
    array = np.arange(4, dtype="i4")
    tensor = types.SimpleNamespace(__dlpack__=array.__dlpack__)
    assert (await (await gpu.array(tensor)).read()).tolist() == [0, 1, 2, 3]


async def test_an_empty_shape_that_numpy_cannot_hold_is_refused_at_the_call(gpu):
    for make in (gpu.zeros, gpu.empty, gpu.pinned):
        for shape, dtype in [
            ((0, 1 << 70), "u1"),
            ((1 << 40, 0, 1 << 40), "u1"),
            ((0, 1 << 62), "f4"),
        ]:
            with pytest.raises(aiogpu.ArgumentError, match="too large for a NumPy array"):
                await make(shape, dtype)
    empty = await gpu.zeros((0, 1 << 62), "u1")
    assert (await empty.read()).shape == (0, 1 << 62)
    with pytest.raises(aiogpu.ArgumentError):
        empty.reshape(0, 1 << 70)
    with pytest.raises(aiogpu.ArgumentError, match="too large for a NumPy array"):
        empty.reshape(1 << 62, 0).view("f8")
