"""Moving arrays to the device and back, by each of the ways that they are staged."""

import array
import asyncio
import gc

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import _testing
from tests import kernels
from tests.conformance.core import (
    LARGE,
    GatedStreams,
    both_sizes,
    holds,
    one_loop,
    overriding,
    settle,
)

pytestmark = pytest.mark.anyio


class Tensor:
    """Offers nothing but DLPack."""

    def __init__(self, host):
        self.__dlpack__ = host.__dlpack__
        self.__dlpack_device__ = host.__dlpack_device__


class RemoteTensor:
    def __dlpack__(self, **options):
        raise BufferError("not on the CPU")


def noise(size):
    return np.frombuffer(np.random.default_rng(size).bytes(size), "u1")


def layouts(n):
    """Writable arrays of about `n` elements, each laid out in another way."""
    rows = n // 21

    def block(dtype="i4"):
        return np.arange(rows * 21).astype(dtype).reshape(rows, 7, 3)

    return [
        block().T,
        block().transpose(1, 0, 2),
        block()[::-1, :, ::-1],
        block()[:, 1:6:2],
        block().reshape(-1)[::2],
        block(">i4"),
        block(">f8").T,
        block("u1,>f4")[:, ::2],
        block(np.dtype("u1,f4", align=True)).T,
        np.zeros(rows * 4 + 1, "u1")[1:].view("i4"),  # unaligned
    ]


async def test_a_transposed_array_arrives_in_c_order(gpu):
    buffer = await gpu.array(np.array([[0, 1], [2, 3]]).T)
    assert (await buffer.reshape(-1).read()).tolist() == [0, 2, 1, 3]


@one_loop
@both_sizes
async def test_any_strides_and_byte_order_in_both_directions(gpu, n):
    for host in layouts(n):
        native = np.ascontiguousarray(host, host.dtype.newbyteorder("="))
        buffer = await gpu.array(host)
        assert_array_equal(await buffer.read(), native, strict=True)
        buffer.view("u1").fill(0)
        await buffer.write(host)
        host[...] = np.ones((), host.dtype)
        assert await buffer.read(out=host) is host
        assert_array_equal(host, native)
    repeated = np.broadcast_to(np.arange(3), (n, 3))
    assert_array_equal(await (await gpu.array(repeated)).read(), repeated)


@one_loop
@both_sizes
async def test_byte_order_inside_the_arrays_of_a_record(gpu, n):
    host = np.zeros(n, [("pair", ">i4", 2)])
    host["pair"] = 1
    assert await holds((await gpu.array(host)).view("i4"), 1)


@one_loop
async def test_array_likes(gpu):
    grid = np.arange(6, dtype="f4").reshape(2, 3)
    for host, expected in [
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
        ((0.5, 1), np.array([0.5, 1])),
        (range(3), np.arange(3)),
        (7, np.array(7)),
        (np.float16(2), np.array(2, "f2")),
        ([], np.array([])),
        (b"ab", np.array([97, 98], "u1")),
        (bytearray(b"ab"), np.array([97, 98], "u1")),
        (array.array("h", [1, -2]), np.array([1, -2], "i2")),
        (memoryview(grid), grid),
        (Tensor(grid), grid),
        (Tensor(grid.T), grid.T),
    ]:
        buffer = await gpu.array(host)
        assert_array_equal(await buffer.read(), expected, strict=True)
        buffer.fill(0)
        await buffer.write(host)
        assert_array_equal(await buffer.read(), expected, strict=True)


@one_loop
async def test_what_is_no_array_of_numbers(gpu):
    buffer = await gpu.zeros(2, "i8")
    masked = np.ma.array([1, 2], mask=[0, 1])
    for host in ("text", None, [[1], [2, 3]], {1: 2}, [2**70, 1], masked, RemoteTensor(), buffer):
        for upload in (gpu.array, buffer.write):
            with pytest.raises(aiogpu.ArgumentError):
                await upload(host)
    assert await holds(buffer, 0)


@one_loop
async def test_write_and_out_must_match_the_buffer(gpu):
    buffer = await gpu.zeros((2, 2), "f4")
    for host, reason in [
        (np.ones((2, 2)), "float64"),
        (np.ones((2, 2), "i4"), "int32"),
        (np.ones(4, "f4"), "shape"),
        (np.ones((1, 2), "f4"), "shape"),
    ]:
        for transfer in (buffer.write, buffer.read):
            with pytest.raises(aiogpu.ArgumentError, match=reason):
                await transfer(host)
    for out in ([[0, 0], [0, 0]], np.broadcast_to(np.float32(0), (2, 2))):
        with pytest.raises(aiogpu.ArgumentError, match="writable"):
            await buffer.read(out)
    with pytest.raises(aiogpu.ArgumentError, match="fit"):
        await buffer.view("i4").write([[1, 2], [3, 4.5]])
    await buffer.write([[1, 2], [3, 4.5]])
    assert (await buffer.read()).tolist() == [[1, 2], [3, 4.5]]


@pytest.mark.parametrize("kind", ["one byte", "largest small", "smallest large", "many pieces"])
@one_loop
async def test_a_slice_at_an_odd_offset_moves_alone(gpu, kind):
    sizes = _testing.sizes(gpu)
    size = {
        "one byte": 1,
        "largest small": sizes.small_transfer,
        "smallest large": sizes.small_transfer + 1,
        "many pieces": 8 * sizes.piece + 4099,
    }[kind]
    host, whole = noise(size), await gpu.zeros(size + 8, "u1")
    await whole[3:-5].write(host)
    assert np.array_equal(await whole[3:-5].read(), host)
    assert await holds(whole[:3], 0)
    assert await holds(whole[-5:], 0)


@both_sizes
async def test_the_caller_owns_what_read_returns(gpu, n):
    buffer = await gpu.zeros(n, "i4")
    first = await buffer.read()
    assert first.flags.writeable and first.flags.c_contiguous
    buffer.fill(1)
    second = await buffer.read()
    second += 1
    assert not first.any()
    assert await holds(buffer, 1)


@both_sizes
async def test_the_host_array_may_change_once_an_upload_returns(gpu, n):
    spin, busy = await kernels.kernel(gpu, "spin"), await gpu.zeros(n, "u4")
    for _ in range(50):
        spin(1, busy, 50)
    host = np.ones(n, "u4")
    fresh = await gpu.array(host)
    host[:] = 2
    await busy.write(host)
    host[:] = 9
    assert await holds(fresh, 1)
    assert await holds(busy, 2)


@both_sizes
async def test_a_write_behind_a_gate_returns_and_keeps_its_place(gpu, n):
    buffer, before = await gpu.zeros(n, "i4"), await gpu.empty(n, "i4")
    host = np.ones(n, "i4")
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: before.copy_from(buffer))
        await buffer.write(host)
        host[:] = 9
        buffer[:1].fill(2)
    assert await holds(before, 0)
    assert await holds(buffer[:1], 2)
    assert await holds(buffer[1:], 1)


@one_loop
@pytest.mark.parametrize("turns", range(1, 6))
@overriding(held_write_seconds=0)
async def test_a_held_write_loses_no_cancellation_as_its_patience_ends(gpu, turns):
    buffer = await gpu.zeros(LARGE, "i4")
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: buffer.fill(1))
        task = asyncio.create_task(buffer.write(np.ones(LARGE, "i4")))
        for _ in range(turns):
            await asyncio.sleep(0)
        in_time = task.cancel()
        await asyncio.wait([task])
    assert task.cancelled() == in_time


@both_sizes
async def test_a_read_takes_its_place_when_first_awaited(gpu, n):
    buffer, results = await gpu.zeros(n, "i4"), []

    async def read(reading, task_status):
        task_status.started()
        results.append(await reading)

    async with anyio.create_task_group() as group, GatedStreams(gpu) as beside:
        reading = buffer.read()
        await beside.queue(lambda: buffer.fill(1))
        await group.start(read, reading)
        buffer.fill(2)
    assert np.all(results[0] == 1)
    assert await holds(buffer, 2)


@both_sizes
async def test_concurrent_writes_land_whole_and_in_order(gpu, n):
    buffer, results = await gpu.empty(n, "i4"), []

    async def transfer(value, task_status):
        task_status.started()
        if value % 2:
            results.append((value, set(np.unique(await buffer.read()))))
        else:
            await buffer.write(np.full(n, value, "i4"))

    async with anyio.create_task_group() as group:
        for value in range(8):
            await group.start(transfer, value)
    assert sorted(results) == [(value, {value - 1}) for value in (1, 3, 5, 7)]


@both_sizes
async def test_a_cancelled_read_leaves_its_array_and_the_next_read_alone(gpu, n):
    buffer, out = await gpu.zeros(n, "i4"), np.full(n, 7, "i4")
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: buffer.fill(1))
        async with anyio.create_task_group() as group:
            group.start_soon(buffer.read, out)
            await settle(gpu)
            buffer.fill(2)  # depends on the read, which so has to stay
            group.cancel_scope.cancel()
        other = await gpu.array(np.full(n, 3, "i4"))
    assert await holds(buffer, 2)
    assert await holds(other, 3)
    assert np.all(out == 7)


async def test_more_small_writes_than_the_staging_memory_holds(gpu):
    sizes = _testing.sizes(gpu)
    count, size = sizes.staging // sizes.small_transfer + 8, sizes.small_transfer
    rows = await gpu.empty((count, size), "u1")
    async with gpu.stream() as stream:
        gate = kernels.hold(stream)
        for index in range(count):
            await rows[index : index + 1].write(np.full((1, size), index, "u1"))
        gate.open()
    assert await holds(rows, np.arange(count, dtype="u1")[:, None])


async def test_a_small_request_is_one_submission(gpu):
    add = await kernels.kernel(gpu, "add")
    await gpu.empty(1024, "i4")  # so that the pool has the memory at hand
    before = gpu.statistics().submissions
    y = await gpu.array(np.ones(1024, "i4"))
    for _ in range(3):
        add(1024, y, 1, 1024)
    assert await holds(y, 4)
    assert gpu.statistics().submissions == before + 1


@both_sizes
@overriding(staging=False)
async def test_pinned_arrays_move_without_staging(gpu, n):
    source, target = await gpu.pinned((n, 2), "i4"), await gpu.pinned((n, 2), "i4")
    assert (type(source), source.shape, source.dtype) == (np.ndarray, (n, 2), "i4")
    source[:] = np.arange(2 * n).reshape(n, 2)
    target[:] = -1
    buffer = await gpu.array(source)
    await buffer[:3].write(source[5:8])
    source[:] = 0
    await buffer[1:].read(out=target[:-1])
    assert_array_equal(target.reshape(-1), [12, 13, 14, 15, *range(6, 2 * n), -1, -1])


@one_loop
@both_sizes
async def test_views_of_pinned_memory_that_need_staging(gpu, n):
    pinned = await gpu.pinned((n, 2), "i4")
    pinned[:] = np.arange(2 * n).reshape(n, 2)
    for host in (pinned.T, pinned[::-1], pinned[:, 1], pinned.view(">i4"), pinned[:0]):
        assert_array_equal(await (await gpu.array(host)).read(), host)
    assert (await gpu.pinned((0, 2), "f4")).shape == (0, 2)
    assert (await gpu.pinned((), "f4")).shape == ()


async def test_a_pinned_array_is_valid_while_it_is_referenced(selector):
    async with aiogpu.open(selector) as gpu:
        part = (await gpu.pinned(1000, "i4"))[10:]
        part[:] = 1
        gc.collect(0)
        (await gpu.pinned(1000, "i4"))[:] = 2
        async with aiogpu.open(selector) as other:
            assert await holds(await other.array(part), 1)
    part += 1
    assert np.all(part == 2)
