"""Operations at sizes that take several launches, and with `out`, graphs and bad input."""

import json
import math
import weakref

import numpy as np
import pytest

import aiogpu
from aiogpu import ops
from tests.kernels import until

pytestmark = pytest.mark.anyio

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f4")


def launched(trace, folder):
    trace.save(folder / "trace.json")
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return {each["name"] for each in events} & {"elementwise", "copy", "transpose"}


async def result(operation):
    return await (await operation).read()


@pytest.mark.parametrize(
    ("shape", "axis"), [((3_000_001,), None), ((70_001, 9), 0), ((3, 40_000), 1)]
)
async def test_long_rows(gpu, shape, axis):
    host = normal(*shape)
    x, wide = await gpu.array(host), host.astype("f8")
    np.testing.assert_allclose(await result(ops.sum(x, axis)), wide.sum(axis), atol=1e-3)
    np.testing.assert_allclose(await result(ops.mean(x, axis)), wide.mean(axis), atol=1e-7)
    np.testing.assert_array_equal(await result(ops.min(x, axis)), host.min(axis))
    np.testing.assert_allclose(await result(ops.cumsum(x, axis)), wide.cumsum(axis), atol=2e-3)
    powers = np.exp(wide - wide.max())
    wanted = powers / powers.sum(axis, keepdims=True)
    np.testing.assert_allclose(await result(ops.softmax(x, axis)), wanted, rtol=1e-5)
    rounded = host.round()  # so that the greatest comes several times
    found = await result(ops.argmax(await gpu.array(rounded), axis))
    np.testing.assert_array_equal(found, rounded.argmax(axis))


async def test_sums_are_as_accurate_as_pairwise_ones(gpu):
    host = np.full(20_000_000, 0.1, "f4")
    exact, x = host.sum(dtype="f8"), await gpu.array(host)
    assert abs(await result(ops.sum(x)) - exact) <= max(abs(host.sum() - exact), exact * 2e-7)
    columns = await result(ops.sum(x.reshape(-1, 4), 0))  # which NumPy adds one by one
    np.testing.assert_allclose(columns, exact / 4, rtol=3e-7)


@pytest.mark.parametrize(
    ("shape", "axis"), [((129,), 0), ((2304,), 0), ((2305,), 0), ((2, 7000), 1), ((100_003, 2), 0)]
)
async def test_sorting_in_tiles_and_merges(gpu, shape, axis):
    host = (normal(*shape) * 30).round()
    host.flat[::97] = RANDOM.choice(
        [np.nan, -np.nan, -0.0, np.inf, -np.inf, 1e-42], host.flat[::97].size
    )
    x = await gpu.array(host)
    np.testing.assert_array_equal(await result(ops.sort(x, axis)), np.sort(host, axis))
    np.testing.assert_array_equal(
        await result(ops.argsort(x, axis)), np.argsort(host, axis, "stable")
    )


async def test_argsort_of_the_largest_wide_keys(gpu):
    host = RANDOM.choice(np.uint64([0, 5, 2**63, 2**64 - 1]), 5000)
    got = await result(ops.argsort(await gpu.array(host)))
    np.testing.assert_array_equal(got, np.argsort(host, kind="stable"))


@pytest.mark.parametrize(
    "shapes", [((1500, 19), (19, 1450)), ((12, 5000), (5000, 9)), ((70_000,),) * 2]
)
async def test_large_products(gpu, shapes):
    a, b = normal(*shapes[0]), normal(*shapes[1]) + 1
    got = await result(ops.matmul(await gpu.array(a), await gpu.array(b)))
    np.testing.assert_allclose(got, a.astype("f8") @ b, rtol=1e-5, atol=1e-4)


async def test_a_histogram_agrees_on_the_edges(gpu):
    host = np.concatenate([np.linspace(-1, 2.3, 34, dtype="f4"), normal(300_000)])
    got = await result(ops.histogram(await gpu.array(host), 33, (-1, 2.3)))
    np.testing.assert_array_equal(got, np.histogram(host, 33, (-1, 2.3))[0])


@pytest.mark.parametrize(
    ("fn", "given", "wanted"),
    [
        (lambda a: a + a, np.uint8([200]), np.int32([400])),
        (lambda a: np.uint8(a + a), np.uint8([200]), np.uint8([144])),
        (lambda a: a / 2, np.int64([3]), np.float32([1.5])),
        (lambda a: a > 0, np.float32([1, -1]), np.bool_([True, False])),
        (lambda a: np.uint8(a) if a > 0 else np.uint8(0), np.int32([-1, 2]), np.uint8([0, 2])),
        (lambda a: a * 0.1, np.float64([3]), np.float64([3 * 0.1])),
        (math.sqrt, np.float16([2]), np.sqrt(np.float16([2]))),
    ],
)
async def test_elementwise_types_its_function(gpu, fn, given, wanted):
    got = await result(ops.elementwise(fn, await gpu.array(given)))
    np.testing.assert_array_equal(got, wanted, strict=True)


async def test_elementwise_tells_apart_lambdas_on_a_line_and_their_constants(gpu):
    x = await gpu.array(np.float32([1, 2]))
    both = [lambda a: a + 1, lambda a: a - 1]
    assert [(await result(ops.elementwise(fn, x))).tolist() for fn in both] == [[2, 3], [0, 1]]

    async def scaled(k):
        return (await result(ops.elementwise(lambda a: a * k, x))).tolist()

    assert [await scaled(2), await scaled(3)] == [[2, 4], [3, 6]]
    await until(lambda: gpu.statistics().builds >= 4)  # a kernel can run before its build ends
    assert await scaled(2) == [2, 4]
    assert gpu.statistics().builds == 4


async def test_an_annotation_gives_an_operand_its_type(gpu):
    def scaled(a, k: np.float64):
        return a * k

    got = await result(ops.elementwise(scaled, await gpu.array(np.float64([3])), 0.1))
    assert got.tolist() == [3 * 0.1]


async def test_out_may_be_strided_or_overlap_or_have_a_wider_dtype(gpu):
    host = np.arange(4096, dtype="f4").reshape(64, 64)
    x, wide = await gpu.array(host), await gpu.zeros((2, 128), "f8")
    out = wide[1, ::2]
    assert await ops.sum(x, 0, out=out) is out
    assert (await wide.read()).tolist() == [[0] * 128, [v for s in host.sum(0) for v in (s, 0)]]
    assert await ops.transpose(x, out=x) is x
    np.testing.assert_array_equal(await x.read(), host.T)
    flat = x.reshape(-1)
    await ops.elementwise(lambda a: a + 1, flat[:-1], out=flat[1:])
    np.testing.assert_array_equal((await flat.read())[1:], host.T.ravel()[:-1] + 1)


async def test_elementwise_in_place_is_one_launch(gpu, tmp_path):
    x = await gpu.array(np.arange(1 << 16, dtype="f4"))
    async with gpu.trace() as trace:
        await ops.elementwise(lambda a: a + 1, x, out=x)
        assert (await x.read())[-1] == 1 << 16
    assert launched(trace, tmp_path) == {"elementwise"}


async def test_a_transpose_goes_by_tiles(gpu, tmp_path):
    x = await gpu.array(host := normal(3, 70, 33))
    async with gpu.trace() as trace:
        np.testing.assert_array_equal(
            await result(ops.transpose(x, (0, 2, 1))), host.swapaxes(1, 2)
        )
    assert launched(trace, tmp_path) == {"transpose"}


async def test_operations_are_recorded_with_slots(gpu):
    first, second, weights = normal(12, 20), normal(12, 40), normal(20, 10)
    x, w, best = await gpu.array(first), await gpu.array(weights), await gpu.empty(12, "i8")
    with gpu.record() as graph:
        scaled = await ops.elementwise(
            lambda a, k: a * k, aiogpu.Slot("x", x), aiogpu.Slot("k", 1.0)
        )
        shares = await ops.softmax(await ops.matmul(scaled, w))
        await ops.argmax(shares, 1, out=aiogpu.Slot("best", best))
        total = await ops.sum(shares)
    other, strided = await gpu.empty(12, "i8"), (await gpu.array(second))[:, ::2]
    graph.replay()
    graph.replay(x=strided, k=-2.0, best=other)
    np.testing.assert_array_equal(await best.read(), (first @ weights).argmax(1))
    np.testing.assert_array_equal(await other.read(), (second[:, ::2] @ weights).argmin(1))
    assert await total.read() == pytest.approx(12)


async def test_take_fails_for_an_index_out_of_range(gpu):
    x = await gpu.array(np.float32([5, 6, 7]))
    assert (await result(ops.take(x, [2, -3]))).tolist() == [7, 5]
    for index in (3, -4):
        with pytest.raises(
            aiogpu.DependencyError, match=f"index {index} is out of range"
        ) as caught:
            await result(ops.take(x, [0, index]))
        assert isinstance(caught.value.__cause__, IndexError)
        assert "for 3 items; correct it, or pass a `mode`" in str(caught.value)
    assert (await x.read()).tolist() == [5, 6, 7]


async def test_a_replay_after_one_with_a_bad_index_is_good(gpu):
    x, indices = await gpu.array(np.float32([5, 6, 7])), await gpu.array(np.int32([0, 3]))
    with gpu.record() as graph:
        taken = await ops.take(x, indices)
        total = await ops.sum(await ops.elementwise(lambda a: a + 1, taken))
    with pytest.raises(IndexError):
        await graph.replay()
    indices.fill(2)
    await graph.replay()
    assert (await taken.read()).tolist() == [7, 7] and await total.read() == 16


async def test_an_operation_makes_its_out_good_again(gpu):
    x, out = await gpu.array(np.float32([7, 6, 5])), await gpu.empty(3, "f4")
    for operation in (ops.sort, ops.cumsum, ops.softmax, ops.transpose):
        await ops.take(x, [0, 1, 3], out=out)
        with pytest.raises(aiogpu.DependencyError):
            await result(ops.elementwise(abs, out, out=out))
        assert (await result(operation(x, out=out))).all()


async def test_elementwise_keeps_nothing_of_its_function(gpu):
    class Settings:
        scale = 3

    def scaled(settings):
        return lambda a: a * settings.scale

    x, kept = await gpu.array(np.float32([2])), weakref.ref(settings := Settings())
    assert (await result(ops.elementwise(scaled(settings), x))).tolist() == [6]
    del settings
    assert kept() is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.sum(np.ones(3)), "sum takes a buffer, not a NumPy array"),
        (lambda x: ops.sum(x, 2), "2 dimensions has no axis 2"),
        (lambda x: ops.sum(x, (0, -2)), "names an axis twice"),
        (lambda x: ops.argmax(x, (0, 1)), "an axis is an int"),
        (lambda x: ops.sum(x, out=x), r"`out` must have the shape \(\), not \(2, 3\)"),
        (lambda x: ops.sort(x, out=x.readonly()), r"readonly\(\) view"),
        (lambda x: ops.sort(x, out=x.view("i4")), "an `out` of int32 can't hold"),
        (lambda x: ops.sum(x.reshape(6).view("c8")), "not complex64"),
        (lambda x: ops.sum(aiogpu.Slot("x", x)), "only for calls inside"),
        (lambda x: ops.matmul(x, x), r"shapes \(2, 3\) and \(2, 3\)"),
        (lambda x: ops.transpose(x, (0,)), "must name all 2 axes"),
        (lambda x: ops.take(x, x), "must be integers"),
        (lambda x: ops.take(x[:0], [0]), "empty axis"),
        (lambda x: ops.histogram(x, 4, (1, 0)), "the lower first"),
        (lambda x: ops.elementwise(np.sqrt, x), "plain function of numbers"),
        (lambda x: ops.elementwise(abs, 3), "at least one buffer"),
        (lambda x: ops.elementwise(max, x, x[:, 0]), "don't broadcast"),
        (lambda x: ops.elementwise(lambda a, b: a, x), r"call it as `<lambda>\(a, b\)`"),
        (lambda x: ops.elementwise(lambda a: (a, a), x), "must return one number"),
        (lambda x: ops.elementwise(lambda a: np.exp(a), x), r"test_ops.py:\d+:\d+.*use `math.exp`"),
    ],
)
async def test_bad_input_is_refused_and_spoils_nothing(gpu, call, message):
    x = await gpu.zeros((2, 3), "f4")
    with pytest.raises(aiogpu.Error, match=message):
        await call(x)
    assert not (await x.read()).any()


async def test_a_result_is_not_taken_for_a_number(gpu):
    x, totals = await gpu.array(np.float32([1, 2])), await gpu.zeros(2, "f4")
    total = await ops.sum(x)
    for mistake in (bool, float, lambda each: each == 3):
        with pytest.raises(aiogpu.ArgumentError, match="on the device"):
            mistake(total)
    await ops.sum(await ops.elementwise(lambda a, b: a * b, x, total), out=totals[1])
    assert (await totals.read()).tolist() == [0, 9]


async def test_no_operation_is_warned_of(gpu, logs):
    x = await gpu.array(normal(70, 3000))
    for operation in (ops.sum, ops.argmax, ops.cumsum, ops.sort, ops.softmax, ops.transpose):
        await result(operation(x))
    await result(ops.histogram(x, 4, (0, 1)))
    assert not [each for each in logs if each["log_level"] == "warning"]
