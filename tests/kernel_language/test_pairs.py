"""Optimisers guess at the range of one operation's result, and then get the next one wrong."""

import itertools

import numpy as np
import pytest

import aiogpu
from tests.kernel_language import programs

pytestmark = pytest.mark.anyio

OVERFLOWING = [
    "abs(x)", "-x", "-x if x < 0 else x", "x if x > 0 else 0 - x", "x * -1 if x <= 0 else x",
    "(x ^ x >> 63) - (x >> 63)", "max(x, -x)", "min(x, -x)", "min(x, -z)", "-x + 0 if x < 0 else x",
    "x // -1", "x + 1", "x * 2", "x * x", "x << 1", "x << 3 >> 3", "min(x, ~z + 1)",
]  # fmt: skip
ON_INTEGERS = [
    "y < 0", "y > 0", "y >= -5", "y > x", "y >> 5", "y // 4", "y % 3", "y // 7", "max(y, 0)",
    "min(y, z)", "abs(y)", "np.float32(y) > 3",
]  # fmt: skip
KEEPING_NAN = ["abs(x)", "-abs(x)", "x * x", "x // 2"]
ON_FLOATS = ["y >= 0", "y > -1", "y <= 1", "y == y", "y != y", "y <= y"]


async def wrong_pairs(gpu, folder, firsts, seconds, edges):
    """The model is the same function, of NumPy's scalars."""
    pairs = list(itertools.product(firsts, seconds))
    # Each has a row of its own, so that the compiler meets it alone.
    body = "".join(
        f"    x, z = xs[{at}, i], zs[{at}, i]\n    y = {first}\n    out[{at}, i] = {second}\n"
        for at, (first, second) in enumerate(pairs)
    )
    entry = "def entry(xs, zs, out):\n    one(xs, zs, out, lang.index())\n"
    module = programs.load(folder, "pairs", f"def one(xs, zs, out, i):\n{body}{entry}")
    xs, zs = (np.tile(each.ravel(), (len(pairs), 1)) for each in np.meshgrid(edges, edges))
    wanted, out = np.zeros_like(xs), await gpu.zeros(xs.shape, xs.dtype)
    with np.errstate(all="ignore"):
        for i in range(xs.shape[1]):
            module.one(xs, zs, wanted, i)
    await aiogpu.kernel(module.entry)(xs.shape[1], await gpu.array(xs), await gpu.array(zs), out)
    return {pairs[at]: (xs[at, i], zs[at, i]) for at, i in np.argwhere(await out.read() != wanted)}


@pytest.mark.parametrize("dtype", ["i4", "i8"])
async def test_what_follows_an_overflow_sees_the_wrapped_value(gpu, dtype, tmp_path):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = np.array([least, least + 1, least // 2, -3, 0, 46341, most // 2 + 1, most], dtype)
    assert await wrong_pairs(gpu, tmp_path, OVERFLOWING, ON_INTEGERS, edges) == {}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
async def test_a_comparison_sees_nan(gpu, dtype, tmp_path):
    edges = np.array([np.nan, np.inf, -np.inf, 0, -2.5, 1], dtype)
    assert await wrong_pairs(gpu, tmp_path, KEEPING_NAN, ON_FLOATS, edges) == {}
