"""PyTorch and CuPy: their streams, their allocators, their modes and their dtypes."""

import contextlib
import importlib
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import aiogpu
from aiogpu import _testing
from tests import kernels
from tests.conformance.core import holds, one_loop, python
from tests.sharing.calls import add_one, on, to_numpy

pytestmark = [pytest.mark.anyio, one_loop]
both = on("torch", "cupy")
N = 1 << 24
ROUNDS = 500  # of adding to N numbers, which keeps a card busy for long after they are queued


@pytest.fixture
def xp(library):
    return importlib.import_module(library)


def zeros(xp, shape):
    return xp.zeros(shape, dtype=xp.int32, **({"device": "cuda"} if hasattr(xp, "Tensor") else {}))


def new_stream(xp):
    if hasattr(xp, "Tensor"):
        return xp.cuda.stream(xp.cuda.Stream())
    return xp.cuda.Stream(non_blocking=True)


def current_stream(xp):
    if hasattr(xp, "Tensor"):
        return xp.cuda.current_stream().cuda_stream
    return xp.cuda.get_current_stream().ptr


def slowly_add(y):
    for _ in range(ROUNDS):
        y += 1
    return y


@both
async def test_the_task_ends_when_the_work_that_it_queued_has(gpu, library):
    y = await gpu.zeros(N, "i4")
    gpu.foreign(slowly_add, library)(y)
    assert await holds(y[-64:], ROUNDS)


@both
@pytest.mark.parametrize("stream", ["default", "own"])
async def test_adopted_arrays_and_calls_follow_the_callers_stream(gpu, library, xp, stream):
    copy = gpu.foreign(lambda: weights[-64:] + 0, library)
    weights = zeros(xp, N)
    await copy()
    with new_stream(xp) if stream == "own" else contextlib.nullcontext():
        y = gpu.adopt(slowly_add(zeros(xp, N)))
    assert await holds(y[-64:], ROUNDS)
    with new_stream(xp) if stream == "own" else contextlib.nullcontext():
        slowly_add(weights)
        task = copy()
    assert await holds(await task, ROUNDS)


@both
async def test_each_priority_has_a_stream_of_ours(gpu, library, xp):
    which = gpu.foreign(lambda: current_stream(xp), library)
    usual = {await which() for _ in range(3)}
    async with gpu.stream(priority=1):
        urgent = await which()
    assert len({*usual, urgent, current_stream(xp)}) == 3


@both
async def test_the_caching_allocator_gets_an_array_back_only_after_our_work(gpu, xp):
    def used():
        if hasattr(xp, "Tensor"):
            return xp.cuda.memory_allocated()
        return xp.get_default_memory_pool().used_bytes()

    out = await gpu.empty(N, "i4")
    async with gpu.stream() as stream:
        gate = kernels.hold(stream)
        out.copy_from(gpu.adopt(zeros(xp, N) + 3))
        others = [zeros(xp, N) for _ in range(3)]
        before = used()
        gate.open()
    assert await holds(out, 3) and not to_numpy(others[0]).any()
    await kernels.until(lambda: used() <= before - 4 * N)


@both
async def test_overlapping_arrays_are_one_buffer(gpu, xp):
    array = zeros(xp, 256)
    part, other, whole = gpu.adopt(array[64:128]), gpu.adopt(array[100:]), gpu.adopt(array)
    assert len({_testing.memory_of(each) for each in (part, other, whole)}) == 1
    (await kernels.kernel(gpu, "add"))(64, part, 1, 64)
    assert (await other.read()).sum() == 28 and to_numpy(array).sum() == 64


@both
@pytest.mark.parametrize("stream", ["default", "own"])
async def test_from_dlpack_shares_the_memory_until_the_consumers_work_ends(selector, xp, stream):
    async with aiogpu.open(selector, memory_limit=4 * N) as gpu:
        y = await gpu.zeros((4, N // 4), "i4")
        with pytest.raises(BufferError, match="fence"):
            xp.from_dlpack(y)
        await y.fence()
        with new_stream(xp) if stream == "own" else contextlib.nullcontext():
            array = xp.from_dlpack(y)
            add_one(array)
            assert tuple(array.shape) == y.shape and await holds(gpu.adopt(array), 1)
            slowly_add(array)
            del y, array
            z = await gpu.zeros(N, "i4")
        assert await holds(z, 0) and await holds(z, 0)


@both
async def test_a_producer_is_taken_through_the_protocol_alone(gpu, xp):
    class Producer:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    with new_stream(xp):
        array = slowly_add(zeros(xp, (2, N // 2)))
        y = gpu.adopt(Producer(array))
        with pytest.raises(aiogpu.ArgumentError, match="contiguous"):
            gpu.adopt(Producer(array.T))
    assert await holds(y[1:], ROUNDS)


@both
async def test_a_strided_result_is_copied_and_a_strided_array_is_not_adopted(gpu, library, xp):
    host = np.arange(6, dtype="i4").reshape(2, 3)
    y = await gpu.foreign(lambda x: x.T, library)(await gpu.array(host))
    assert_array_equal(await y.read(), host.T)
    with pytest.raises(aiogpu.ArgumentError, match="contiguous"):
        gpu.adopt(zeros(xp, (2, 3)).T)
    assert (await gpu.adopt(zeros(xp, (0, 3))).read()).shape == (0, 3)


@both
async def test_an_fft(gpu, library, xp):
    host = np.random.default_rng(0).random((8, 256), "f4")
    spectrum = await gpu.foreign(xp.fft.rfft, library)((await gpu.array(host)).readonly())
    assert_allclose(await spectrum.read(), np.fft.rfft(host), atol=1e-3)


@on("torch")
async def test_the_callers_modes_hold_for_one_call(gpu, xp):
    def modes():
        seen = xp.is_grad_enabled(), xp.is_inference_mode_enabled(), xp.is_autocast_enabled("cuda")
        xp.set_grad_enabled(False)
        return seen

    call = gpu.foreign(modes, "torch")
    for context, expected in (
        (xp.no_grad, (False, False, False)),
        (xp.inference_mode, (False, True, False)),
        (lambda: xp.autocast("cuda"), (True, False, True)),
        (contextlib.nullcontext, (True, False, False)),
    ):
        with context():
            task = call()
        assert await task == expected


@on("torch")
async def test_a_model_runs_and_trains(gpu, xp):
    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        return loss, loss.item(), loss.detach().cpu(), model(x).max(1)

    model = xp.nn.Sequential(xp.nn.Linear(16, 32), xp.nn.ReLU(), xp.nn.Linear(32, 4)).cuda()
    host = np.random.default_rng(0).random((8, 16), "f4")
    expected = model(xp.from_numpy(host).cuda()).detach().cpu().numpy()
    x = await gpu.array(host)
    assert_allclose(await (await gpu.foreign(model, "torch")(x)).read(), expected, atol=1e-5)
    loss, number, on_cpu, best = await gpu.foreign(step, "torch")(x)
    assert await loss.read() == number == on_cpu.item() and model[0].weight.grad is not None
    assert_array_equal(await best.indices.read(), expected.argmax(1))
    assert (await gpu.adopt(model[0].weight).read()).shape == (32, 16)
    del x, loss, best
    await kernels.until(lambda: not gpu.statistics().bytes_in_use)


@on("torch")
@pytest.mark.needs("ml_dtypes")
async def test_dtypes_that_numpy_lacks(gpu, xp, monkeypatch):
    x = await gpu.array(np.arange(8, dtype="f4"))
    for name in ("bfloat16", "float8_e4m3fn"):
        y = await gpu.foreign(xp.Tensor.to, "torch")(x, getattr(xp, name))
        assert y.dtype.name == name and (await y.read()).astype("f4").tolist() == list(range(8))
        back = await gpu.foreign(xp.Tensor.float, "torch")(y)
        assert (await back.read()).tolist() == list(range(8))
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(aiogpu.UnsupportedError, match="install the package ml_dtypes"):
        await gpu.foreign(xp.Tensor.bfloat16, "torch")(x.readonly())
    with pytest.raises(aiogpu.ArgumentError, match="PyTorch has no dtype"):
        gpu.foreign(add_one, "torch")(x.view([("a", "f4")]))


@on("torch")
async def test_a_tensor_that_only_seems_conjugated_is_never_misread(gpu, xp):
    x = await gpu.array(np.array([1 + 2j], "c8"))
    assert (await (await gpu.foreign(xp.conj, "torch")(x)).read()).tolist() == [1 - 2j]
    with pytest.raises(aiogpu.ArgumentError, match="resolve_conj"):
        gpu.adopt(xp.ones(2, dtype=xp.complex64, device="cuda").conj())
    with pytest.raises(aiogpu.ArgumentError, match=r"gpu\.array"):
        gpu.adopt(xp.ones(2))


@both
async def test_the_first_call_imports_the_library_and_a_kept_array_may_last_until_exit(library):
    script = f"""
        import sys, aiogpu
        kept = []
        async def main():
            async with aiogpu.open("cuda") as gpu:
                call = gpu.foreign(lambda x: (kept.append(x), x + 1)[1], "{library}")
                print("{library}" in sys.modules)
                print(await (await call(await gpu.zeros(2, "i4"))).read())
        aiogpu.blocking(main())
        print(kept[0].tolist())
    """
    assert python(script).splitlines() == ["False", "[1 1]", "[0, 0]"]
