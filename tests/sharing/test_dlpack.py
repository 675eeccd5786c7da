"""DLPack in both directions, with no other library: two of our devices share one card."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import _testing
from tests import kernels
from tests.conformance.core import failing, holds, one_loop, python

pytestmark = [pytest.mark.anyio, one_loop]


class Producer:
    """Any library's array, as far as the protocol tells."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldProducer(Producer):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream: array.__dlpack__(stream=stream)


@pytest.mark.parametrize("producer", [Producer, OldProducer])
@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "f2", "u4", "f8", "c16"])
async def test_a_round_trip_copies_nothing(cuda_gpu, other_cuda_gpu, producer, dtype):
    host = np.arange(24).reshape(4, 3, 2).astype(dtype)
    x = await cuda_gpu.array(host)
    await x.fence()
    y = other_cuda_gpu.adopt(producer(x[1:]))
    assert (y.shape, y.dtype) == ((3, 3, 2), dtype)
    assert_array_equal(await y.read(), host[1:])
    await y.fill(0)
    host[1:] = 0
    assert_array_equal(await x.read(), host)


async def test_the_memory_stays_out_of_the_pool_while_the_consumer_has_it(cuda_gpu, other_cuda_gpu):
    x = await cuda_gpu.empty(64, "i4")
    unused, y = x.__dlpack__(), other_cuda_gpu.adopt(Producer(x))
    await y.fill(7)
    del x, unused
    for _ in range(8):
        await (await cuda_gpu.zeros(64, "i4")).fence()
    assert await holds(y, 7) and cuda_gpu.statistics().bytes_in_use == 256
    del y
    await kernels.until(lambda: not cuda_gpu.statistics().bytes_in_use)


async def test_exporting_never_waits(cuda_gpu):
    x, y = await cuda_gpu.zeros(64, "i4"), await cuda_gpu.zeros(64, "i4")
    await cuda_gpu.fence()
    async with cuda_gpu.stream() as stream:
        gate = kernels.hold(stream)
        y[:8].copy_from(x[:8])
        for busy in (x, y, y[4:]):
            with pytest.raises(BufferError, match=r"await buffer.fence\(\)"):
                busy.__dlpack__()
        assert y[8:].__dlpack__() is not None
        gate.open()
    with pytest.raises(aiogpu.ArgumentError):
        await failing(cuda_gpu, y)
    with pytest.raises(BufferError, match="failed"):
        y.__dlpack__()


async def test_readonly_crosses_or_is_refused(cuda_gpu, other_cuda_gpu):
    x = (await cuda_gpu.empty(4, "i4")).readonly()
    with pytest.raises(aiogpu.ArgumentError, match="readonly"):
        other_cuda_gpu.adopt(Producer(x)).fill(1)
    with pytest.raises(aiogpu.ArgumentError, match="read-only"):
        other_cuda_gpu.adopt(OldProducer(x))


async def test_parts_of_one_memory_are_one_buffer_or_refused(cuda_gpu, other_cuda_gpu):
    x, adopt = await cuda_gpu.empty(64, "i4"), other_cuda_gpu.adopt
    first = adopt(Producer(x[:40]))
    assert _testing.memory_of(adopt(Producer(x[8:16]))) is _testing.memory_of(first)
    assert _testing.memory_of(adopt(Producer(x[40:]))) is not _testing.memory_of(first)
    with pytest.raises(aiogpu.ArgumentError, match="adopt the whole first"):
        adopt(Producer(x[30:50]))
    assert _testing.memory_of(cuda_gpu.adopt(Producer(x))) is _testing.memory_of(x)


async def test_a_kernel_is_not_given_a_misaligned_array(cuda_gpu, other_cuda_gpu):
    x, add = await cuda_gpu.empty(64, "i4"), await kernels.kernel(other_cuda_gpu, "add")
    with pytest.raises(aiogpu.ArgumentError, match="alignment"):
        add(4, other_cuda_gpu.adopt(Producer(x[1:8])), 1, 4)
    await add(4, other_cuda_gpu.adopt(Producer(x[20:])), 1, 4)


async def test_what_is_refused_on_cuda(cuda_gpu):
    x = await cuda_gpu.empty(4, [("a", "f4")])
    for options in ({}, {"copy": True}, {"dl_device": (1, 0)}):
        with pytest.raises(BufferError):
            (x.view("f4") if options else x).__dlpack__(**options)
    for host in (np.zeros(4), [1]):
        with pytest.raises(aiogpu.ArgumentError, match=r"gpu\.array"):
            cuda_gpu.adopt(host)


async def test_other_backends_have_no_dlpack(opencl_gpu):
    x = await opencl_gpu.empty(4, "f4")
    for ask in (x.__dlpack__, x.__dlpack_device__):
        with pytest.raises(BufferError, match="only a buffer on CUDA"):
            ask()
    with pytest.raises(aiogpu.ArgumentError, match=r"await buffer.read\(\)"):
        await opencl_gpu.array(x)


@pytest.mark.backends("cuda")
async def test_no_library_is_imported_until_it_is_asked_for():
    script = """
        import sys, aiogpu
        async def main():
            async with aiogpu.open("cuda") as gpu:
                x = await gpu.zeros(4, "f4")
                await gpu.foreign(len, "numpy")(x)
                x.__dlpack__()
                sys.modules["cupy"] = None
                try:
                    gpu.foreign(len, "cupy")
                except aiogpu.UnsupportedError as error:
                    print(error)
        aiogpu.blocking(main())
        print("torch" in sys.modules)
    """
    assert python(script).splitlines() == [
        "cupy is not installed; install a build of it for CUDA",
        "False",
    ]
