"""Operations against NumPy, on shapes, strides and values that hypothesis draws."""

import math
import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from aiogpu import blocking, ops

# The same examples on each run, as each new dtype or number of axes costs a build.
drawn = settings(max_examples=40, deadline=None, derandomize=True, database=None)
drawn = settings(drawn, suppress_health_check=list(HealthCheck))
SIDES = st.one_of(st.integers(0, 5), st.sampled_from([1, 17, 33, 70]))
SPECIAL = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0]


def shapes(least=0, most=3):
    return st.lists(SIDES, min_size=least, max_size=most).map(tuple)


class Pair:
    """The same elements on the host, and in a view of a larger buffer."""

    def __init__(self, device, data, dtype, shape, special=False):
        steps = [data.draw(st.sampled_from([1, 1, 1, 2, 3])) for _ in shape]
        starts = [data.draw(st.sampled_from([0, 0, 1])) for _ in shape]
        axes = list(zip(starts, shape, steps, strict=True))
        whole = numbers(data, dtype, [a + n * step for a, n, step in axes], special)
        index = (*(slice(a, None, step) for a, _, step in axes), ...)
        self.host, self.buffer = whole[index], blocking(device.array(whole))[index]


def numbers(data, dtype, shape, special):
    random, dtype = np.random.default_rng(data.draw(st.integers(0, 999))), np.dtype(dtype)
    if dtype.kind == "f":
        made = np.asarray(random.normal(0, 3, shape).round(data.draw(st.sampled_from([0, 6]))))
        if special and data.draw(st.booleans()):
            made = np.where(random.random(shape) < 0.1, random.choice(SPECIAL, shape), made)
        return made.astype(dtype)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if data.draw(st.booleans()) else (0, 3)
    return np.asarray(random.integers(least, most, shape, dtype, endpoint=True))


def an_axis(data, ndim, several=False):
    choices = [st.none(), *[st.integers(-ndim, ndim - 1)] * (2 * bool(ndim))]
    return data.draw(st.one_of(choices + [hnp.valid_tuple_axes(ndim)] * several))


def check(operation, expected, scale=None):
    """`scale` is the size of what was added up, if the result may be rounded otherwise."""
    got, expected = blocking(blocking(operation).read()), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if scale is None or expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected)
    else:
        room = 16 * np.finfo(got.dtype).eps * np.nan_to_num(np.asarray(scale, "f8"), posinf=0)
        with np.errstate(invalid="ignore"):
            close = (abs(got.astype("f8") - expected) <= room) | (got == expected)
        assert np.all(close | (np.isnan(got) & np.isnan(expected))), (got, expected)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


@drawn
@given(data=st.data())
def test_elementwise_broadcasts(device, data):
    found = data.draw(hnp.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0))
    a, b = (Pair(device, data, "f4", shape, True) for shape in found.input_shapes)
    got = ops.elementwise(lambda a, k, b: a * k - b, a.buffer, 3, b.buffer)
    check(got, a.host * np.float32(3) - b.host)


@pytest.mark.parametrize(
    ("source", "target"), [("f4", "f2"), ("f8", "i2"), ("i8", "f4"), ("u1", "?"), ("f2", "f8")]
)
@settings(drawn, max_examples=8)
@given(data=st.data())
def test_astype(device, source, target, data):
    x = Pair(device, data, source, data.draw(shapes(most=2)), target[0] == "f")
    check(ops.astype(x.buffer, target), x.host.astype(target))


@pytest.mark.parametrize("dtype", ["f4", "u1", "i8"])
@drawn
@given(data=st.data())
def test_transpose(device, dtype, data):
    x = Pair(device, data, dtype, data.draw(shapes(most=4 if dtype == "f4" else 2)), True)
    axes = data.draw(st.none() | st.permutations(range(x.host.ndim)))
    check(ops.transpose(x.buffer, axes), x.host.transpose(axes))


@pytest.mark.parametrize(("mode", "kind"), [("raise", "i8"), ("wrap", "i4"), ("clip", "i1")])
@drawn
@given(data=st.data())
def test_take(device, mode, kind, data):
    x = Pair(device, data, "f4", tuple(n + 1 for n in data.draw(shapes())))
    axis = an_axis(data, x.host.ndim)
    most = (x.host.size if axis is None else x.host.shape[axis]) if mode == "raise" else 100
    chosen = data.draw(hnp.arrays(kind, shapes(most=1), elements=st.integers(-most, most - 1)))
    got = ops.take(x.buffer, blocking(device.array(chosen)), axis, mode=mode)
    check(got, np.take(x.host, chosen, axis, mode=mode))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("sum", each) for each in ("f4", "f2", "?", "i1", "u8")]
    + [("mean", "f4"), ("mean", "i4"), ("min", "f4"), ("min", "u1"), ("max", "f8"), ("max", "?")]
    + [("argmin", "f4"), ("argmax", "f4"), ("argmax", "i2")],
)
@drawn
@given(data=st.data())
def test_reductions(device, name, dtype, data):
    x = Pair(device, data, dtype, data.draw(shapes(most=3)), True)
    axis = an_axis(data, x.host.ndim, several=not name.startswith("arg"))
    keepdims = data.draw(st.booleans())
    operation = getattr(ops, name)(x.buffer, axis, keepdims=keepdims)
    try:
        expected = getattr(np, name)(x.host, axis, keepdims=keepdims)
    except ValueError:
        with pytest.raises(ValueError, match="no elements"):
            blocking(operation)
        return
    scale = None
    if name in ("sum", "mean"):
        scale = getattr(np, name)(abs(x.host.astype("f8")), axis, keepdims=keepdims)
    check(operation, expected, scale)


@pytest.mark.parametrize("dtype", ["f4", "i4", "?"])
@drawn
@given(data=st.data())
def test_cumsum(device, dtype, data):
    x = Pair(device, data, dtype, data.draw(shapes()), True)
    axis = an_axis(data, x.host.ndim)
    exact = np.cumsum(x.host, axis, "f8").astype(dtype) if dtype == "f4" else x.host.cumsum(axis)
    check(ops.cumsum(x.buffer, axis), exact, np.cumsum(abs(x.host.astype("f8")), axis))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("sort", "f4"), ("sort", "i8"), ("sort", "f2"), ("argsort", "f4"), ("argsort", "i1")],
)
@drawn
@given(data=st.data())
def test_sorting(device, name, dtype, data):
    x = Pair(device, data, dtype, data.draw(shapes(least=1)), True)
    axis = an_axis(data, x.host.ndim)
    check(getattr(ops, name)(x.buffer, axis), getattr(np, name)(x.host, axis, kind="stable"))


@pytest.mark.parametrize("dtype", ["f4", "u1"])
@drawn
@given(data=st.data())
def test_histogram(device, dtype, data):
    x = Pair(device, data, dtype, data.draw(shapes()), True)
    bins = data.draw(st.sampled_from([1, 3, 10, 256, 3000]))
    low = data.draw(st.sampled_from([-5, -0.3, 0, 1]))
    bounds = low, low + data.draw(st.sampled_from([0, 1, 3.3, 10, 256]))
    check(ops.histogram(x.buffer, bins, bounds), np.histogram(x.host, bins, bounds)[0])


@pytest.mark.parametrize("dtypes", [("f4", "f4"), ("i1", "u1"), ("f8", "i4")])
@drawn
@given(data=st.data())
def test_matmul(device, dtypes, data):
    batches = data.draw(hnp.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=3))
    m, k, n = (data.draw(SIDES) for _ in range(3))
    first, second = (*batches.input_shapes[0], m, k), (*batches.input_shapes[1], k, n)
    a = Pair(device, data, dtypes[0], data.draw(st.sampled_from([first, first, (k,)])))
    b = Pair(device, data, dtypes[1], data.draw(st.sampled_from([second, second, (k,)])))
    scale = abs(a.host.astype("f8")) @ abs(b.host.astype("f8"))
    check(ops.matmul(a.buffer, b.buffer), a.host @ b.host, scale)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@drawn
@given(data=st.data())
def test_softmax(device, dtype, data):
    x = Pair(device, data, dtype, data.draw(shapes(least=1)))
    axis = an_axis(data, x.host.ndim, several=dtype == "f4")
    wide = x.host.astype("f8")
    powers = np.exp(wide - wide.max(axis, keepdims=True, initial=-np.inf))
    expected = powers / powers.sum(axis, keepdims=True)
    check(ops.softmax(x.buffer, axis), expected.astype(dtype), 2 * expected)
