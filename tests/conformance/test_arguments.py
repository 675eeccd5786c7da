"""Checking and converting the arguments that every backend has."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from tests import kernels
from tests.conformance.core import GatedStreams, holds, one_loop, settle

pytestmark = [pytest.mark.anyio, one_loop]


def refusal(kernel, *args, error=aiogpu.ArgumentError, **named):
    with pytest.raises(error) as caught:
        kernel(4, *args, **named)
    assert kernel.name in str(caught.value)
    return str(caught.value)


async def test_numbers_are_converted_to_a_float(gpu):
    axpy, x = await kernels.kernel(gpu, "axpy"), await gpu.array(np.ones(4, "f4"))
    for a in (2, 2.0, np.int32(2), np.uint8(2), np.float64(2), np.float16(2), np.array(2), True):
        y = await gpu.zeros(4, "f4")
        axpy(4, x, y, a, 4)
        assert await holds(y, float(a))
    axpy(4, x, y, -np.inf, 4)
    assert await holds(y, -np.inf)
    for a in (1e39, 10**400, "2", None, 2j, (2.0,), np.ones(1), b"\0\0\0@", x):
        assert "'a' expects float" in refusal(axpy, x, y, a, 4)


async def test_integers_must_fit(gpu):
    add, y = await kernels.kernel(gpu, "add"), await gpu.empty(4, "i4")
    for value in (-(2**31), 2**31 - 1, np.uint64(7), np.int8(-7), np.array(5), np.True_):
        y.fill(0)
        add(4, y, value, 4)
        assert await holds(y, int(value))
    for value in (2.5, 2.0, np.float32(2), 2**31, 2**40, 10**5000, np.uint32(2**31), "1", None):
        assert "'value' expects int" in refusal(add, y, value, 4)
    assert "float 2.5" in refusal(add, y, 2.5, 4)
    uint = "unsigned int" if gpu.backend == "cuda" else "uint"
    for n in (-1, 2**32, np.int32(-1)):
        assert f"'n' expects {uint}" in refusal(add, y, 1, n)
    assert await holds(y, 1)


async def test_a_buffer_of_another_element_type_is_refused(gpu):
    axpy, y = await kernels.kernel(gpu, "axpy"), await gpu.zeros(4, "f4")
    for dtype in ("f8", "f2", "i4", "u1", "c8", "?", "f4,f4"):
        message = refusal(axpy, await gpu.zeros(4, dtype), y, 1.0, 4)
        assert "'x' expects a buffer of float" in message
        assert str(np.dtype(dtype)) in message
    assert "gpu.array" in refusal(axpy, np.ones(4, "f4"), y, 1.0, 4)
    for thing in (3, [1.0] * 4, aiogpu.Local(16)):
        assert "'x' expects a buffer" in refusal(axpy, thing, y, 1.0, 4)
    bits = await gpu.array(np.ones(4, "f4").view("i4"))
    axpy(4, bits.view("f4"), y, 1.0, 4)
    assert "int32" in refusal(axpy, bits, y, 1.0, 4)  # though the same bytes have just passed
    assert await holds(y, 1)


async def test_integers_of_one_width_may_differ_in_sign(gpu):
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(4, "u4")
    add(4, y, -1, 4)
    assert await holds(y, 2**32 - 1)
    for dtype in ("i8", "u2"):
        assert "'y'" in refusal(add, await gpu.zeros(4, dtype), 1, 4)


async def test_arguments_go_by_position_or_by_name(gpu):
    axpy, x = await kernels.kernel(gpu, "axpy"), await gpu.array(np.ones(4, "f4"))
    y = await gpu.zeros(4, "f4")
    axpy(4, n=4, a=1, y=y, x=x)
    axpy(4, x, y, n=4, a=2)
    assert "missing 'a', 'n'" in refusal(axpy, x, y)
    assert "got 5" in refusal(axpy, x, y, 1, 4, 4)
    assert "no argument 'b'" in refusal(axpy, x, y, b=1, n=4)
    assert "no argument 'size'" in refusal(axpy, x, y, 1, 4, size=4)
    assert "'a' twice" in refusal(axpy, x, y, 1, a=1)
    assert await holds(y, 3)


async def test_an_argument_may_be_called_size_or_self(gpu):
    source = {
        "opencl": "kernel void k(global int *y, int size, int self) { y[0] = size - self; }",
        "vulkan": """#version 450
            layout(binding = 0) buffer Y { int y[]; };
            layout(push_constant) uniform P { int size; int self; };
            void main() { y[0] = size - self; }""",
        "cuda": "__global__ void k(int *y, int size, int self) { y[0] = size - self; }",
    }
    (kernel,) = (await gpu.build(source[gpu.backend])).kernels.values()
    y = await gpu.zeros(1, "i4")
    kernel(1, y, self=2, size=7)
    assert await holds(y, 5)


@pytest.mark.parametrize("built", [True, False])
async def test_values_are_copied_at_the_call(gpu, built):
    y, value = await gpu.zeros(4, "i4"), np.array(1)
    add = await kernels.kernel(gpu, "add") if built else kernels.unbuilt(gpu, "add")
    add(4, y, value, 4)
    value[...] = 100
    assert await holds(y, 1)


async def test_bad_arguments_for_a_kernel_still_building_fail_its_task(gpu):
    wrong = await gpu.zeros(4, "f4")
    buffers = [await gpu.zeros(4, "i4") for _ in range(3)]
    add = kernels.unbuilt(gpu, "add")
    tasks = {
        "'y'": add(4, wrong, 1, 4),
        "'value'": add(4, buffers[0], 2.5, 4),
        "missing": add(4, buffers[1]),
    }
    add(4, buffers[2], 1, 4)
    for reason, task in tasks.items():
        with pytest.raises(aiogpu.ArgumentError, match=reason):
            await task
        assert task.status == "failed"
    assert await holds(buffers[2], 1)


async def test_a_slice_must_start_on_the_alignment(gpu):
    add, step = await kernels.kernel(gpu, "add"), max(gpu.info.limits.alignment // 4, 1)
    y = await gpu.zeros(4 * step, "i4")
    add(step, y[step : 2 * step], 1, step)
    add(step, y[step:][2 * step :], 2, step)
    message = refusal(add, y.view("u1")[1:5].view("i4"), 1, 1)
    assert f"alignment of {gpu.info.limits.alignment}" in message
    assert_array_equal(await y.read(), np.repeat([0, 1, 0, 2], step))


async def test_released_and_foreign_buffers_are_refused(gpu, selector):
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(4, "i4")
    view = y[:]
    add(4, y, 1, 4)
    y.release()
    assert "released" in refusal(add, y, 1, 4, error=aiogpu.ClosedError)
    with pytest.raises(aiogpu.ClosedError):
        kernels.unbuilt(gpu, "add")(4, y, 1, 4)
    async with aiogpu.open(selector) as other:
        foreign = await other.zeros(4, "i4")
        assert "another open device" in refusal(add, foreign, 1, 4)
        for queue in (view.copy_from, lambda b: kernels.unbuilt(gpu, "add")(4, b, 1, 4)):
            with pytest.raises(aiogpu.ArgumentError, match="another open device"):
                queue(foreign)
    assert await holds(view, 1)


async def test_one_buffer_may_be_given_twice(gpu):
    axpy, y = await kernels.kernel(gpu, "axpy"), await gpu.array(np.ones(4, "f4"))
    axpy(4, y, y, 1, 4)
    axpy(4, y.readonly(), y, 1, 4)
    assert await holds(y, 4)


async def test_const_arguments_only_read(gpu):
    axpy, x = await kernels.kernel(gpu, "axpy"), await gpu.array(np.ones(4, "f4"))
    first, second = await gpu.zeros(4, "f4"), await gpu.zeros(4, "f4")
    async with GatedStreams(gpu) as beside:
        held = await beside.queue(lambda: axpy(4, x, first, 1, 4))
        await axpy(4, x, second, 2, 4)
        writer = x.fill(9)
        await settle(gpu)
        assert (held.status, writer.status) == ("pending", "pending")
    assert await holds(first, 1)
    assert await holds(second, 2)


@pytest.mark.parametrize("readonly", [True, False])
async def test_other_arguments_are_written_unless_given_readonly(gpu, readonly):
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(4, "i4")
    copy = await gpu.empty(4, "i4")
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: add(4, y.readonly() if readonly else y, 0, 0))
        reader = copy.copy_from(y)
        await (reader if readonly else settle(gpu))
        assert reader.done() == readonly


@pytest.mark.parametrize("readonly", [True, False])
async def test_a_kernel_still_building_writes_all_but_readonly_views(gpu, readonly):
    x, y, copy = [await gpu.zeros(4, "f4") for _ in range(3)]
    x_given = x.readonly() if readonly else x
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: kernels.unbuilt(gpu, "axpy")(4, x_given, y, 1, 4))
        reader = copy.copy_from(x)
        await (reader if readonly else settle(gpu))
        assert reader.done() == readonly
