"""A pyopencl program can move over a piece at a time, with the libraries that it uses."""

import gc
import weakref
from importlib import metadata

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pyopencl import algorithm, clrandom, elementwise, scan, tools
from pyopencl import array as cla

import aiogpu
from aiogpu import _testing
from tests import kernels
from tests.conformance.core import holds, one_loop, settle
from tests.conftest import SELECTORS

pytestmark = [pytest.mark.anyio, one_loop, pytest.mark.backends("opencl")]


@pytest.fixture(scope="module")
def queue():
    """Of a context that the program made before it knew of us."""
    gpu = aiogpu.blocking(aiogpu.open(SELECTORS["opencl"]))
    aiogpu.blocking(gpu.aclose())
    devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    return cl.CommandQueue(
        cl.Context([next(d for d in devices if d.name.strip() == gpu.info.name)])
    )


@pytest.fixture
async def gpu(queue):
    async with aiogpu.open(queue.context) as device:
        yield device


async def test_reductions_scans_and_random_numbers(gpu, queue):
    def work(x, noise):
        assert x.queue.context == queue.context and x.queue != queue
        clrandom.PhiloxGenerator(x.context, seed=1).fill_uniform(noise)
        scan.InclusiveScanKernel(x.context, "i4", "a + b", neutral="0")(x)
        return cla.max(x), cla.sum(noise)

    add = await kernels.kernel(gpu, "add")
    x, noise = await gpu.zeros(5000, "i4"), await gpu.empty(5000, "f4")
    add(5000, x, 2, 5000)
    task = gpu.foreign(work, "pyopencl")(x, noise)
    add(5000, x, -2, 5000)
    assert_array_equal(await x.read(), 2 * np.arange(5000))
    largest, total = await task
    values = await noise.read()
    assert (largest.shape, await largest.read()) == ((), 10_000) and 0.2 < values.std() < 0.4
    assert_allclose(await total.read(), values.sum(), rtol=1e-4)


@pytest.mark.needs("reikna")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
async def test_an_fft_from_reikna(gpu):
    from reikna.cluda import ocl_api
    from reikna.fft import FFT

    def transform(out, x):
        FFT(x, axes=(1,)).compile(ocl_api().Thread(x.queue))(out, x)

    host = np.random.default_rng(0).random((4, 512), "f4")
    axpy, x = await kernels.kernel(gpu, "axpy"), await gpu.array(host)
    signal, spectrum = await gpu.zeros((4, 256), "c8"), await gpu.empty((4, 256), "c8")
    axpy(x.size, x, signal.view("f4"), 2.0, x.size)
    gpu.foreign(transform, "pyopencl")(spectrum, signal.readonly())
    assert_allclose(await spectrum.read(), np.fft.fft(2 * host.view("c8")), atol=1e-2)


async def test_a_slice_off_the_alignment_is_right_where_offsets_are_ignored(gpu):
    def work(part, same, other):
        scan.InclusiveScanKernel(part.context, "i4", "a + b", neutral="0")(part)
        return same[1:], cla.cumsum(other)

    x = await gpu.array(np.arange(10, dtype="i4"))
    call = gpu.foreign(work, "pyopencl")
    tail, sums = await call(x[3:6], x[3:6].readonly(), x[7:].readonly())
    assert (await x.read()).tolist() == [0, 1, 2, 3, 7, 12, 6, 7, 8, 9]
    assert (await sums.read()).tolist() == [7, 15, 24]
    x.fill(1)
    assert (await tail.read()).tolist() == [1, 1]
    offsets = gpu.foreign(lambda *arrays: [array.offset for array in arrays], "pyopencl")
    assert await offsets(x[1:].readonly(), x[2:5].readonly()) == [0, 0]
    assert await offsets(x[1:8].readonly(), x[2:5], x[6:7], x[8:]) == [4, 8, 24, 0]


async def test_a_function_shares_no_kernel_with_the_programs_own_threads(gpu, queue):
    def kernel_for(array):
        return elementwise.get_fill_kernel(array.context, array.dtype)

    call, x = gpu.foreign(lambda x: kernel_for(x + x), "pyopencl"), await gpu.zeros(4, "i4")
    assert await call(x) is await call(x) is not kernel_for(cla.zeros(queue, 4, "i4"))


async def test_a_closed_device_is_in_none_of_pyopencls_kernel_caches(gpu, queue):
    def work(x):
        algorithm.copy_if(x + x, "ary[i] > 0")
        return weakref.ref(x.context)

    own = elementwise.get_fill_kernel(queue.context, np.dtype("i4"))
    context = await gpu.foreign(work, "pyopencl")(await gpu.zeros(4, "i4"))
    await gpu.aclose()
    gc.collect()
    assert context() is None
    assert elementwise.get_fill_kernel(queue.context, np.dtype("i4")) is own


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4), (2, 0, 3)])
async def test_an_argument_is_like_an_array_that_pyopencl_makes(gpu, shape):
    def described(array):
        sizes = array.shape, array.strides, array.size, array.nbytes
        return sizes, array.dtype, array.flags.c_contiguous, array.queue, array.context

    def work(x):
        return described(x) == described(cla.empty(x.queue, shape, "i2"))

    assert await gpu.foreign(work, "pyopencl")(await gpu.zeros(shape, "i2"))


async def test_a_call_neither_searches_for_drivers_nor_checks_shapes_again(gpu, monkeypatch):
    call, x = gpu.foreign(lambda x: x, "pyopencl"), await gpu.zeros(4, "i4")
    await call(x)
    with monkeypatch.context() as patch:
        patch.setattr(metadata, "files", None)
        patch.setattr(np, "prod", None)
        result = await call(x)
    assert result.shape == (4,)


async def test_an_array_in_a_buffers_place_is_refused_without_waiting_for_it(gpu, queue):
    array, event = cla.zeros(queue, 4, "i4"), cl.UserEvent(queue.context)
    add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(4, "i4")
    cl.enqueue_barrier(queue, wait_for=[event])
    try:
        for mistake in (lambda array: add(4, array, 1, 4), y.copy_from, y.write, gpu.array):
            with pytest.raises(aiogpu.ArgumentError, match=r"gpu\.adopt"):
                await mistake(array)
    finally:
        event.set_status(cl.command_execution_status.COMPLETE)


async def test_the_task_ends_when_the_work_that_it_queued_has(gpu, queue):
    event, y, returned = cl.UserEvent(queue.context), await gpu.zeros(64, "i4"), []

    def work(y):
        cl.enqueue_fill_buffer(y.queue, y.data, np.int32(5), 0, y.nbytes, wait_for=[event])

    await y.fence()
    task = gpu.foreign(work, "pyopencl")(y)
    try:
        gpu.foreign(returned.append, "pyopencl")(True)
        await kernels.until(lambda: returned)  # so the next function doesn't wait for the device
        assert task.status == "running"
    finally:
        event.set_status(cl.command_execution_status.COMPLETE)
    assert await holds(y, 5)


async def test_work_on_an_adopted_array_follows_its_producers(gpu, queue):
    array, event = cla.zeros(queue, 64, "i4"), cl.UserEvent(queue.context)
    add = await kernels.kernel(gpu, "add")
    cl.enqueue_fill_buffer(queue, array.data, np.int32(5), 0, array.nbytes, wait_for=[event])
    try:
        task = add(64, gpu.adopt(array), 1, 64)
        await settle(gpu)
        assert task.status == "pending"
    finally:
        event.set_status(cl.command_execution_status.COMPLETE)
    await task
    assert (array.get() == 6).all()


async def test_the_same_memory_is_ordered_as_one_buffer(gpu, queue):
    array = cla.zeros(queue, 1024, "i4")
    inner = cla.Array(queue, 256, "i4", data=array.data.get_sub_region(2048, 1024))
    part, sub, whole = gpu.adopt(array[500:600]), gpu.adopt(inner), gpu.adopt(array)
    async with gpu.stream() as stream:
        gate = kernels.hold(stream)
        part.fill(1)
        fences = [sub.fence(), whole.fence()]
        await whole[:500].fence()
        assert not any(fence.done() for fence in fences)
        gate.open()
    assert (await sub.read()).sum() == 88 and (await whole.read()).sum() == 100


async def test_an_adopted_array_is_kept_until_its_buffer_and_work_are_gone(gpu, queue):
    pool = tools.MemoryPool(tools.ImmediateAllocator(queue))
    array = cla.to_device(queue, np.arange(64, dtype="i4"), allocator=pool)
    alive, out = weakref.ref(array), await gpu.empty(64, "i4")
    async with gpu.stream() as stream:
        gate = kernels.hold(stream)
        out.copy_from(gpu.adopt(array))
        del array
        await _testing.releases_done(gpu)
        assert pool.active_blocks == 1 and gpu.statistics().bytes_in_use == 256
        gate.open()
    assert_array_equal(await out.read(), np.arange(64))
    await kernels.until(lambda: pool.active_blocks == 0 and alive() is None)


async def test_an_adopted_array_in_a_graph_and_after_its_release(gpu, queue):
    add, array = await kernels.kernel(gpu, "add"), cla.zeros(queue, 64, "i4")
    y = gpu.adopt(array)
    array.finish()
    array.data.release()
    with gpu.record() as graph:
        add(64, y, 2, 64)
    for _ in range(3):
        graph.replay()
    assert await holds(y, 6)


@pytest.mark.parametrize("flag", ["COPY_HOST_PTR", "USE_HOST_PTR"])
@pytest.mark.parametrize("order", [1, -1], ids=["whole first", "slices first"])
async def test_slices_and_the_whole_agree_on_memory_that_was_on_the_host(gpu, queue, flag, order):
    add, host = await kernels.kernel(gpu, "add"), np.full(1 << 16, 4, "i4")
    data = cl.Buffer(queue.context, getattr(cl.mem_flags, flag), hostbuf=host)
    y = gpu.adopt(cla.Array(queue, host.shape, host.dtype, data=data))
    for part in [y, *(y[start : start + 4096] for start in range(0, y.size, 4096))][::order]:
        add(part.size, part, 1, part.size)
    assert await holds(y, 6)


async def test_temporaries_come_from_a_pool(gpu):
    where = gpu.foreign(lambda x: (x + x).base_data, "pyopencl")
    assert isinstance(await where(await gpu.zeros(64, "i4")), tools.PooledBuffer)
    pool = await gpu.foreign(lambda x: (x + x).allocator, "pyopencl")(await gpu.zeros(64, "i4"))
    assert pool.held_blocks
    await gpu.aclose()
    assert not pool.held_blocks


async def test_the_context_outlives_the_device(queue):
    array = cla.zeros(queue, 64, "i4")
    async with aiogpu.open(queue.context) as gpu:
        assert gpu.backend == "opencl" and gpu.info in await aiogpu.devices()
        y = gpu.adopt(array)
        y.fill(3)
    gc.collect()
    assert ((array + 1).get() == 4).all()


async def test_a_device_that_made_its_own_context_adopts_from_that(opencl_gpu):
    own = await opencl_gpu.foreign(lambda y: y.queue, "pyopencl")(await opencl_gpu.empty(1, "i4"))
    assert await holds(opencl_gpu.adopt(cla.to_device(own, np.full(8, 2, "i4"))), 2)


async def test_what_adopt_refuses(gpu, opencl_gpu, queue):
    array = cla.zeros(queue, (4, 4), "i4")
    for device, given, words in (
        (gpu, array.T, "contiguous"),
        (gpu, np.zeros(4), "gpu.array"),
        (gpu, array.data, "data="),
        (gpu, await gpu.empty(4, "i4"), "a buffer already"),
        (opencl_gpu, array, r"aiogpu.open\(array.context\)"),
    ):
        with pytest.raises(aiogpu.ArgumentError, match=words):
            device.adopt(given)
    with gpu.record(), pytest.raises(aiogpu.Error, match="can't be recorded"):
        gpu.adopt(array)


async def test_vulkan_adopts_nothing(vulkan_gpu, queue):
    with pytest.raises(aiogpu.UnsupportedError, match="opencl"):
        vulkan_gpu.adopt(cla.empty(queue, 4, "i4"))


async def test_a_context_of_two_devices_is_refused(queue, monkeypatch):
    monkeypatch.setattr(cl.Context, "devices", [queue.device] * 2)
    with pytest.raises(aiogpu.ArgumentError, match="2 devices"):
        await aiogpu.open(queue.context)
