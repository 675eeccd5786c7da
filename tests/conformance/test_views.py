"""Views by NumPy's basic indexing, against NumPy."""

import random

import anyio
import numpy as np
import pytest
from numpy import s_
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu._testing import Calls
from tests import kernels
from tests.conformance.core import GatedStreams, failing, holds, one_loop, settle
from tests.conftest import SELECTORS

pytestmark = [pytest.mark.anyio, one_loop]

RECORD = np.dtype([("a", "u1"), ("b", "<u2")])
RECTANGULAR = {"opencl": "clEnqueueCopyBufferRect", "cuda": "cuMemcpy3DAsync"}


def noise(shape, dtype, seed=0):
    size = np.prod(shape, dtype=int) * np.dtype(dtype).itemsize
    return np.random.default_rng(seed).integers(0, 64, size, "u1").view(dtype).reshape(shape)


def random_index(rng, shape):
    def along(length):
        if rng.random() < 0.2:
            return rng.randrange(-length, length)
        ends = sorted(rng.choices(range(length + 2), k=2))
        return slice(
            *(end if rng.random() < 0.4 else None for end in ends), rng.choice([1, 1, 2, 3])
        )

    items = [along(length) for length in shape]
    first, last = sorted(rng.choices(range(len(items) + 1), k=2))
    items[first:last] = [...]
    if rng.random() < 0.2:
        items.insert(rng.randrange(len(items) + 1), None)
    return tuple(items)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "c16", RECORD], ids=str)
async def test_any_view_is_read_written_filled_and_copied(gpu, dtype):
    rng = random.Random(str(dtype))
    for turn in range(40):
        shape = tuple(rng.choices([2, 3, 5, 8, 13], k=rng.randrange(1, 6)))
        host = noise(shape, dtype, turn)
        buffer = await gpu.array(host)
        index = random_index(rng, shape)
        view, part = buffer[index], host[index]
        if 0 not in part.shape and rng.random() < 0.3:
            index = random_index(rng, part.shape)
            view, part = view[index], part[index]
        assert (view.shape, view.ndim, view.nbytes) == (part.shape, part.ndim, part.nbytes)
        assert_array_equal(await view.read(), part, (shape, index))
        other = await gpu.empty(part.shape, dtype)
        other.copy_from(view)
        kept = part.copy()
        part[...] = noise(part.shape, dtype, 100)
        await view.write(part)
        assert_array_equal(await buffer.read(), host, (shape, index))
        part[...] = value = noise((), dtype, turn)[()]
        view.fill(value)
        assert_array_equal(await buffer.read(), host, (shape, index))
        part[...] = kept
        view.copy_from(other)
        assert_array_equal(await buffer.read(), host, (shape, index))


@pytest.mark.parametrize(
    ("shape", "dtype", "index"),
    [
        ((1500, 2000), "f4", s_[100:1400, 333:1900]),
        ((700, 901, 3), "u1", s_[..., 1]),
        ((40, 101, 103), "i4", s_[1::2, 2:, ::2]),
        ((3, 2_500_000), "i4", s_[::2, 7:]),
        ((400_001,), "u2", s_[::2]),
        ((8, 256, 1024), "f4", s_[:, 100:, 900:]),
    ],
    ids=["crop", "channel", "uneven", "long rows", "step", "far corner"],
)
async def test_large_views(gpu, shape, dtype, index):
    host = noise(shape, dtype)
    buffer, part = await gpu.array(host), host[index]
    pinned = await gpu.pinned(part.shape, dtype)
    assert_array_equal(await buffer[index].read(), part)
    assert_array_equal(await buffer[index].read(out=pinned), part)
    for source in (noise(part.shape, dtype, 1), pinned):
        await buffer[index].write(source)
        part[...] = source
        assert_array_equal(await buffer.read(), host)
    twin = await gpu.zeros(shape, dtype)
    twin[index].copy_from(buffer[index])
    buffer[index].fill(77)
    assert_array_equal((await twin.read())[index], part)
    part[...] = 77
    assert_array_equal(await buffer.read(), host)


async def test_a_view_that_spans_more_than_a_kernel_can_be_given(gpu):
    buffer = await gpu.zeros((40, 1 << 20), "u4")
    await buffer[:, 5].write(np.arange(40, dtype="u4"))
    assert_array_equal(await buffer[:, 4:6].read(), np.arange(40)[:, None] * [0, 1])


async def test_copies_within_one_buffer(gpu):
    host = noise((600, 1024), "i4")
    buffer = await gpu.array(host)
    for target, source in [
        (s_[:, :512], s_[:, 512:]),
        (s_[:, ::2], s_[:, 1::2]),
        (s_[:20, :30], s_[100:140:2, ::35]),
        (s_[0, :600], s_[:, 1000]),
    ]:
        buffer[target].copy_from(buffer[source])
        host[target] = host[source]
    assert_array_equal(await buffer.read(), host)
    for target, source in [(s_[:, :512], s_[:, 511:-1]), (s_[0, :600], s_[:, 7])]:
        with pytest.raises(aiogpu.ArgumentError, match="overlap"):
            buffer[target].copy_from(buffer[source])


async def test_a_crop_is_one_command_and_one_call_to_the_driver(tap, selector):
    async with aiogpu.open(selector) as gpu:
        host = noise((500, 600), "f4")
        whole, crop = await gpu.array(host), await gpu.empty((200, 100), "f4")
        await gpu.fence()
        tap.reset()
        task = crop.copy_from(whole[50:250, 300:400])
        assert gpu.statistics().queued == 1
        await task
        assert tap.count((*RECTANGULAR.values(), "vkCmdCopyBuffer", "vkCmdDispatch")) == 1
        assert not tap.count(("clEnqueueCopyBuffer", "cuMemcpyDtoDAsync"))
        assert_array_equal(await crop.read(), host[50:250, 300:400])


@pytest.mark.backends("vulkan")
async def test_vulkan_copies_many_short_rows_by_a_kernel(tap):
    async with aiogpu.open(SELECTORS["vulkan"]) as gpu:
        whole, every_other = await gpu.array(np.arange(2000)), await gpu.empty(1000, int)
        await gpu.fence()
        tap.reset()
        await every_other.copy_from(whole[::2])
        assert (tap.calls["vkCmdDispatch"], tap.calls["vkCmdCopyBuffer"]) == (1, 0)


@pytest.mark.parametrize(
    ("held", "other", "is_free"),
    [
        (s_[:8, :32], s_[:8, 32:], True),  # few enough rows to be told apart
        (s_[:50, :32], s_[50:, 16:48], True),
        (s_[:8, :32], s_[7:, 31], False),
        (s_[:, :32], s_[:, 32:], False),
    ],
)
async def test_disjoint_views_are_independent_where_that_is_cheap_to_know(
    gpu, held, other, is_free
):
    buffer, host = await gpu.zeros((100, 64), "i4"), np.zeros((100, 64), "i4")
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: buffer[held].fill(1))
        task = buffer[other].fill(2)
        await (task if is_free else settle(gpu))
        assert task.done() == is_free
    host[held], host[other] = 1, 2
    assert_array_equal(await buffer.read(), host)


@pytest.mark.parametrize("rows", [4, 100])
async def test_writing_a_view_does_not_cure_its_gaps(gpu, rows):
    buffer = await gpu.zeros((rows, 3), "i4")
    with pytest.raises(aiogpu.ArgumentError):
        await failing(gpu, buffer)
    await buffer[:, ::2].fill(1)
    with pytest.raises(aiogpu.DependencyError):
        await buffer[1, 1].read()
    buffer.fill(2)
    assert await holds(buffer[:, ::2], 2)


@pytest.mark.parametrize("native", [None, False])
async def test_views_in_a_graph(gpu, native):
    host = noise((40, 50), "u2")
    whole, out = await gpu.array(host), await gpu.zeros((20, 25), "u2")
    with gpu.record(native=native) as graph:
        out.copy_from(aiogpu.Slot("part", whole[::2, ::2]))
        out[:, 3].fill(9)
    for index in (s_[::2, ::2], s_[:20, :25], s_[::2, ::2], s_[::2, ::2]):
        graph.replay(part=whole[index])
        assert_array_equal(await out.read(), np.where(np.arange(25) == 3, 9, host[index]))


async def test_a_kernel_takes_only_a_contiguous_view(gpu):
    add, buffer = await kernels.kernel(gpu, "add"), await gpu.zeros((3, 2, 128), "i4")
    add(64, buffer[1, 1, :64], 1, 64)
    add(64, buffer[2:, None, 0], 2, 64)
    for use in (
        lambda view: add(64, view, 1, 64),
        lambda view: view.reshape(-1),
        lambda view: gpu.foreign(print, "numpy")(view),
    ):
        with pytest.raises(aiogpu.ArgumentError, match=r"contiguous.*copy_from"):
            use(buffer[:, 0])
    assert (await buffer[..., 0].read()).tolist() == [[0, 0], [0, 1], [2, 0]]


async def test_rows_can_be_iterated_and_viewed_as_another_dtype(gpu):
    host = noise((3, 8), "u4")
    buffer = await gpu.array(host)
    assert_array_equal([await row.read() for row in buffer], host)
    assert_array_equal(await buffer[:, 2:6].view("u1").read(), host[:, 2:6].view("u1"))
    assert_array_equal(await buffer[:, ::2].view("f4").read(), host[:, ::2].view("f4"))
    with pytest.raises(aiogpu.ArgumentError, match="contiguous"):
        buffer[:, ::2].view("u1")
    with pytest.raises(aiogpu.ArgumentError, match="readonly"):
        buffer.readonly()[:, 1].fill(0)
    for index in (3, -4, s_[0, 8], s_[0, 0, 0], s_[..., 0, ...], 1 << 80):
        with pytest.raises(IndexError, match=r"shape \(3, 8\)") as caught:
            buffer[index]
        assert isinstance(caught.value, aiogpu.ArgumentError)


@pytest.mark.parametrize("n", [5, 500_000])
async def test_an_array_is_cast_to_the_dtype_that_is_asked_for(gpu, n):
    host = np.linspace(0, 200, n)
    for dtype in ("f4", "u1", "c8"):
        assert_array_equal(await (await gpu.array(host, dtype=dtype)).read(), host.astype(dtype))
    assert (await (await gpu.array([[1, 2]], dtype="f2")).read()).dtype == "f2"
    for given, dtype in [([300], "u1"), (host + 1j, "f4"), (np.array(["1"]), "i4"), (host, RECORD)]:
        with pytest.raises(aiogpu.ArgumentError, match="convert it"):
            await gpu.array(given, dtype=dtype)


async def test_a_spoiled_view_of_many_runs_is_mended_by_writing_it(gpu):
    buffer = await gpu.zeros((100, 3), "i4")
    with pytest.raises(aiogpu.ArgumentError):
        await failing(gpu, buffer)
    buffer[:, 1].fill(1)
    assert await holds(buffer[:, 1], 1)


async def test_a_cancelled_write_of_a_crop_can_be_repeated_at_once(tap, selector):
    async with aiogpu.open(selector) as gpu:
        crop, host = (await gpu.zeros((1024, 2048), "i4"))[:, 5:1029], noise((1024, 1024), "i4")
        await crop.fence()
        tap.stall()
        polls = tap.count(Calls.POLL)
        async with anyio.create_task_group() as group:
            group.start_soon(crop.write, host)
            await kernels.until(lambda: tap.count(Calls.POLL) > polls)
            group.cancel_scope.cancel()
        async with anyio.create_task_group() as group:
            group.start_soon(crop.write, host)
            await kernels.until(lambda: gpu.statistics().queued)
            tap.resume()
        assert_array_equal(await crop.read(), host)


async def test_an_element_is_not_taken_for_a_number(gpu):
    counts = await gpu.zeros(2, "i4")
    with pytest.raises(aiogpu.ArgumentError, match="read"):
        bool(counts[0])
    with pytest.raises(aiogpu.ArgumentError, match="fill"):
        counts[0] = 1
    assert counts and counts[0].reshape(1) and await counts[1].read() == 0
