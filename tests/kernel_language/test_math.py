"""`math`'s functions, against Python's own."""

import math

import numpy as np
import pytest

import aiogpu
from tests.kernel_language import programs

pytestmark = pytest.mark.anyio

# The units in the last place by which each may be off.
OF_ONE = {
    **dict.fromkeys(["sqrt", "fabs", "floor", "ceil", "trunc", "isnan", "isinf", "isfinite"], 0),
    **dict.fromkeys(["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "erf"], 8),
    **dict.fromkeys(["sin", "cos", "tan", "asin", "acos", "atan", "degrees", "radians"], 8),
    **dict.fromkeys(["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"], 8),
    "erfc": 600,
}
OF_TWO = {"fmod": 0, "copysign": 0, "atan2": 8, "hypot": 8, "pow": 600}
INVERSES = ["sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"]
NUMPY_NAMES = {"pow": "power", **{f"a{each}": f"arc{each}" for each in INVERSES}}


def arguments(dtype):
    random = np.random.default_rng(0)
    edges = [0.0, -0.0, 1, -1, 2, -3, 0.5, 10, 1000, math.inf, -math.inf, math.nan]
    sizes = np.concatenate([10 ** random.uniform(-8, 4.9, 700), random.uniform(0, 4, 700)])
    others = sizes * random.choice([-1, 1], sizes.size)
    a = np.concatenate([np.repeat(edges, len(edges)), others])
    b = np.concatenate([np.tile(edges, len(edges)), random.permutation(others)])
    return a.astype(dtype), b.astype(dtype)


def expected(name, *given):
    wide = [each.astype("f8") for each in given]
    if name in ("erf", "erfc"):
        return np.vectorize(getattr(math, name))(*wide)
    return getattr(np, NUMPY_NAMES.get(name, name))(*wide)


async def evaluate(gpu, folder, calls, *given):
    lines = [f"    out[{at}, i] = math.{call}" for at, call in enumerate(calls)]
    head = "def entry(xs, ys, out):\n    i = lang.index()\n    a, b = xs[i], ys[i]\n"
    kernel = aiogpu.kernel(programs.load(folder, "calls", head + "\n".join(lines)).entry)
    out = await gpu.empty((len(calls), given[0].size), given[0].dtype)
    await kernel(given[0].size, *[await gpu.array(each) for each in given], out)
    return await out.read()


def errors(got, wanted):
    """In units of the last place. Subnormal results may be flushed."""
    rounded, tiny = wanted.astype(got.dtype), np.finfo(got.dtype).tiny
    off = np.maximum(abs(got - rounded).astype("f8") - tiny, 0) / np.spacing(abs(rounded))
    is_same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    return np.where(is_same, 0, np.where(np.isnan(off), np.inf, off))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
async def test_accuracy_and_special_values(gpu, dtype, tmp_path):
    a, b = arguments(dtype)
    calls = [*(f"{name}(a)" for name in OF_ONE), *(f"{name}(a, b)" for name in OF_TWO)]
    results, worst = await evaluate(gpu, tmp_path, calls, a, b), {}
    with np.errstate(all="ignore"):
        for (name, most), got in zip((OF_ONE | OF_TWO).items(), results, strict=True):
            off = errors(got, expected(name, *(a, b)[: 1 + (name in OF_TWO)]))
            if off.max() > most:
                worst[name] = off.max(), a[off.argmax()], b[off.argmax()], got[off.argmax()]
    assert not worst


async def test_sines_of_large_angles(gpu, tmp_path):
    a = np.geomspace(1e4, 9e8, 500).astype("f4")
    got = await evaluate(gpu, tmp_path, ["sin(a)", "cos(-a)"], a, a)
    np.testing.assert_allclose(got, [np.sin(a.astype("f8")), np.cos(a.astype("f8"))], atol=3e-7)


async def test_functions_of_integers(gpu, tmp_path):
    a = np.int32([0, 1, 12, -18, 15, 16, 2**31 - 1, 1 << 30])
    b = np.int32([0, 7, 18, 12, 0, -4, 3, 1 << 20])
    calls = ["gcd(a, b)", "isqrt(abs(a))", "ldexp(3, b % 5)", "floor(a)", "floor(a ** (b % 3))"]
    got = await evaluate(gpu, tmp_path, calls, a, b)
    roots = [math.isqrt(abs(each)) for each in a.tolist()]
    np.testing.assert_array_equal(got, [np.gcd(a, b), roots, 3 << b % 5, a, a ** (b % 3)])


async def test_what_vulkan_lacks_is_named(gpu, tmp_path):
    a, b = np.float32([0.5, 4, 7.5]), np.float32([2, 3, 2])
    work = evaluate(gpu, tmp_path, ["gamma(a)", "lgamma(a)", "remainder(a, b)"], a, b)
    if gpu.backend == "vulkan":
        with pytest.raises(aiogpu.Error, match=r"calls.py:7:17: error: Vulkan has no `math.gamma`"):
            await work
        return
    wanted = [list(map(math.gamma, a)), list(map(math.lgamma, a)), list(map(math.remainder, a, b))]
    np.testing.assert_allclose(await work, wanted, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
async def test_division_and_roots_are_rounded_correctly(gpu, dtype, tmp_path):
    a, b = (2 ** np.random.default_rng(0).uniform(-50, 50, (2, 200_000))).astype(dtype)
    got = await evaluate(gpu, tmp_path, ["fabs(a / b)", "sqrt(a)", "fabs(a / 3 + a * b)"], a, b)
    assert (got != [a / b, np.sqrt(a), a / 3 + a * b]).sum(1).tolist() == [0, 0, 0]
