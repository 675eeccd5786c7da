"""Making buffers, their views, fills and copies."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from tests.conformance.core import GatedStreams, holds, one_loop, settle

pytestmark = pytest.mark.anyio

FILLS = [
    ("?", True),
    ("i1", -3),
    ("u1", 255),
    ("i2", -2),
    ("u2", 0x0102),
    ("f2", 1.5),
    ("i4", -(2**31)),
    ("u4", 0x01020304),
    ("f4", -0.0),
    ("f4", np.nan),
    ("i8", -5),
    ("u8", 2**64 - 2),
    ("f8", 0.1),
    ("c8", 1 + 2j),
    ("c16", 3 - 4j),
    ("u1,u1,u1", (1, 2, 3)),
    ("f4,f4,f4", (1, 2, 3)),
    ("u1,f8,i2", (1, 2.5, -3)),
    ([("row", "u1", 128)], (range(128),)),
    ([("row", "u2", 129)], (range(129),)),
    ([("row", "u4", 1024)], (range(1024),)),
]


async def test_a_buffer_describes_itself(gpu):
    for shape, expected in [(5, (5,)), ((2, 3), (2, 3)), ([np.int8(2), 0], (2, 0)), ((), ())]:
        for make in (gpu.empty, gpu.zeros):
            buffer, like = await make(shape, np.float64), np.zeros(expected)
            assert (buffer.shape, buffer.dtype) == (expected, like.dtype)
            assert (buffer.size, buffer.nbytes) == (like.size, like.nbytes)
            assert str(expected) in repr(buffer)
        assert_array_equal(await buffer.read(), like, strict=True)


async def test_zeros_clears_memory_that_was_used_before(gpu):
    for size in (1, 3, 257, 1 << 20):
        await (await gpu.empty(size, "u1")).fill(255)
        assert await holds(await gpu.zeros(size, "u1"), 0)


@one_loop
async def test_bad_shapes_and_dtypes(gpu):
    for make in (gpu.empty, gpu.zeros, gpu.pinned):
        for shape in (-1, (2, -1), 1.5, "4", None, ((1, 2),), (1,) * 65):
            with pytest.raises(aiogpu.ArgumentError, match="shape"):
                await make(shape, "f4")
        for dtype in (None, "float3", object, "U4", "M8[s]", "V0", "f4,O", ("f4", 3)):
            with pytest.raises(aiogpu.ArgumentError, match="dtype"):
                await make(4, dtype)
    assert gpu.statistics().bytes_in_use == 0


@one_loop
async def test_views_agree_with_numpy(gpu):
    host = np.arange(48, dtype="i4").reshape(6, 8)
    buffer = await gpu.array(host)
    for take in (
        lambda a: a[1:4],
        lambda a: a[-2:],
        lambda a: a[:100],
        lambda a: a[4:2],
        lambda a: a[::1],
        lambda a: a[1:][1:][:2],
        lambda a: a.reshape(-1)[5:11],
        lambda a: a.reshape(2, -1, 4)[1:],
        lambda a: a.reshape((8, 6)),
        lambda a: a.view("u1")[3:],
        lambda a: a.view("f8"),
        lambda a: a.view("f4"),
        lambda a: a.reshape(-1).view("u1")[3:11].view("u2"),
        lambda a: a.reshape(-1)[7:8].reshape(()),
    ):
        assert_array_equal(await take(buffer).read(), take(host), strict=True)
        assert_array_equal(await take(buffer.readonly()).read(), take(host), strict=True)
    assert len(buffer) == 6


@one_loop
async def test_views_that_cannot_be_made(gpu):
    buffer = await gpu.zeros((4, 3), "u1")
    for index in (np.s_[::-1], np.s_[::0], np.s_[:, ::-1], np.s_[0.5:], [1], True, np.ones(4, "?")):
        with pytest.raises(aiogpu.ArgumentError, match="can't be indexed"):
            buffer[index]
    for take in (
        lambda: buffer.reshape(5),
        lambda: buffer.reshape(-1, -1),
        lambda: buffer.reshape("12"),
        lambda: buffer.view("u2"),
        lambda: buffer.view(object),
        lambda: buffer.reshape(-1)[:1].reshape(())[:],
        lambda: np.asarray(buffer),
        lambda: pickle.dumps(buffer),
        lambda: copy.copy(buffer),
    ):
        with pytest.raises(aiogpu.ArgumentError):
            take()


@one_loop
async def test_a_readonly_view_and_its_views_refuse_writes(gpu):
    buffer = await gpu.zeros(4, "i4")
    other, view = await gpu.array(np.ones(4, "i4")), buffer.readonly()
    for each in (view, view[:], view.reshape(4), view.view("i4")):
        for method, argument in ((each.fill, 1), (each.copy_from, other), (each.write, [1] * 4)):
            with pytest.raises(aiogpu.ArgumentError, match="readonly"):
                await method(argument)
    buffer.fill(2)
    assert await holds(view, 2)


@one_loop
async def test_use_after_release(gpu):
    buffer, other = await gpu.array([1, 2]), await gpu.array([3, 4])
    view = buffer[1:]
    buffer.release()
    buffer.release()
    for use in (
        buffer.read,
        buffer.readonly,
        lambda: buffer.write([0, 0]),
        lambda: buffer.fill(0),
        lambda: buffer.copy_from(other),
        lambda: other.copy_from(buffer),
        lambda: buffer[:1],
        lambda: buffer.reshape(2),
        lambda: buffer.view("u1"),
    ):
        with pytest.raises(aiogpu.ClosedError, match="released"):
            await use()
    assert "released" in repr(buffer)
    assert await holds(view, 2)


@one_loop
@pytest.mark.parametrize(("dtype", "value"), FILLS, ids=[str(dtype) for dtype, _ in FILLS])
async def test_a_fill_sets_its_bytes_and_no_others(gpu, dtype, value):
    pattern = np.array(value, dtype).tobytes()
    many = 20_000 // len(pattern) + 1
    whole = await gpu.empty(many * len(pattern) + 200, "u1")
    for offset in (0, 1, 2, 3, 4, 8, 129):
        for count in (0, 1, 2, 3, many):
            end = offset + count * len(pattern)
            whole.fill(0xEE)
            whole[offset:end].view(dtype).fill(value)
            expected = b"\xee" * offset + pattern * count + b"\xee" * (whole.size - end)
            assert (await whole.read()).tobytes() == expected, (offset, count)


@one_loop
async def test_a_fill_zeroes_the_padding_of_records(gpu):
    buffer = await gpu.empty(3, np.dtype("u1,<u4", align=True))
    buffer.view("u1").fill(0xEE)
    buffer.fill((1, 2))
    assert (await buffer.read()).tobytes() == bytes([1, 0, 0, 0, 2, 0, 0, 0]) * 3


@one_loop
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("i4", [2.5, 2**31, "1", None, [1, 2], 1j, np.nan]),
        ("u1", [-1, 256]),
        ("u8", [-1, 2**64]),
        ("?", [2]),
        ("f4", [1e39, 1j, "1", None]),
        ("u1,f4", [(1,), (256, 0), (1, 2, 3), (1.5, 0), (1, "2"), (1, None), (np.int64(-1), 0)]),
    ],
)
async def test_a_fill_value_must_fit(gpu, dtype, values):
    buffer = await gpu.zeros(2, dtype)
    for value in values:
        with pytest.raises(aiogpu.ArgumentError):
            buffer.fill(value)
            pytest.fail(f"{value!r} was taken")
    assert await holds(buffer.view("u1"), 0)


async def test_copies_take_any_offset(gpu):
    host, expected = np.arange(256, dtype="u1"), np.zeros(256, "u1")
    source, target = await gpu.array(host), await gpu.zeros(256, "u1")
    for start, to, size in [(0, 0, 256), (1, 2, 7), (255, 0, 1), (3, 100, 0), (64, 131, 125)]:
        target[to : to + size].copy_from(source.readonly()[start : start + size])
        expected[to : to + size] = host[start : start + size]
    # Ranges of one buffer that touch without overlapping, both ways round.
    target[10:20].copy_from(target[:10])
    target[30:35].copy_from(target[35:40])
    expected[10:20], expected[30:35] = expected[:10], expected[35:40]
    assert_array_equal(await target.read(), expected)


@one_loop
async def test_copies_that_are_refused(gpu):
    buffer = await gpu.array(np.arange(8, dtype="i4"))
    for target, source, reason in [
        (buffer, buffer, "overlap"),
        (buffer[:4], buffer[3:7], "overlap"),
        (buffer[:4], buffer[4:7], "shape"),
        (buffer[:4], buffer[4:].reshape(2, 2), "shape"),
        (buffer[:4], buffer[4:].view("f4"), "float32"),
        (buffer, np.zeros(8, "i4"), "write"),
    ]:
        with pytest.raises(aiogpu.ArgumentError, match=reason):
            target.copy_from(source)
    assert_array_equal(await buffer.read(), np.arange(8))


async def test_ranges_that_do_not_overlap_do_not_wait_for_each_other(gpu):
    buffer = await gpu.zeros(8, "u1")
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: buffer[2:4].fill(1))
        await buffer[:2].fill(2)
        await buffer[4:].fill(3)
        overlapping = buffer[3:5].fill(4)
        await settle(gpu)
        assert overlapping.status == "pending"
    assert (await buffer.read()).tolist() == [2, 2, 1, 4, 4, 3, 3, 3]
