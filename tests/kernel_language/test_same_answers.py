"""Seeded random programs give the model's answer, to the bit, on every backend."""

import os

import numpy as np
import pytest

import aiogpu
from tests.kernel_language import programs
from tests.kernel_language.programs import COUNT

pytestmark = pytest.mark.anyio

SEEDS = range(int(os.environ.get("AIOGPU_TEST_SEEDS", "4")))
PROBE = "np.int32(-20001)"  # which tells most types apart
# Optimisers guess at the range of the first of such a pair, and then get the second wrong.
OVERFLOWING = [
    "abs(x)", "-x", "-x if x < 0 else x", "x if x > 0 else 0 - x", "x * -1 if x <= 0 else x",
    "max(x, -x)", "min(x, -x)", "-abs(x)", "abs(x - 1)", "x // -1", "x + 1", "x - 1", "x * 2",
    "x * x", "x << 1",
]  # fmt: skip
RELYING = [
    "y < 0", "y >= -5", "y > x", "y == x", "y >> 5", "y // 4", "y % 3", "y // 7", "max(y, 0)",
    "abs(y)", "np.int64(y)", "np.float32(y) / 4",
]  # fmt: skip


def usable_dtypes(gpu):
    """All of them, but on SwiftShader."""
    has_all = {"int64", "float64"} <= gpu.info.features
    return programs.DTYPES if has_all else [np.dtype("i4"), np.dtype("f4")]


def stored_as(term, dtypes):
    return term.values.dtype if term.values.dtype in dtypes else dtypes[0]


def program_of_expressions(seed, dtypes):
    made = programs.Expressions(seed, dtypes)
    terms = [made.term(1 + at % 3) for at in range(120)]
    # Each goes to an array of its own type, and `sizes` shows that it has that type.
    lines = [
        f"def entry({', '.join(made.inputs)}, {', '.join(f'{d.name}_out' for d in dtypes)}, sizes):"
    ]
    lines.append("    i = lang.index()")
    for at, term in enumerate(terms):
        lines.append(f"    value{at} = {term.text}")
        lines.append(f"    {stored_as(term, dtypes).name}_out[{at}, i] = value{at}")
        lines.append(f"    sizes[{at}] = value{at}.dtype.type({PROBE})")
    return made.inputs, terms, "\n".join(lines)


@pytest.mark.parametrize("seed", sorted({*SEEDS, 21}))  # that one misleads Vulkan's optimisers
async def test_expressions(gpu, seed, tmp_path):
    dtypes = usable_dtypes(gpu)
    inputs, terms, text = program_of_expressions(seed, dtypes)
    given = [await gpu.array(each) for each in inputs.values()]
    outs = {dtype: await gpu.zeros((len(terms), COUNT), dtype) for dtype in dtypes}
    sizes = await gpu.zeros(len(terms), "f4")
    await aiogpu.kernel(programs.load(tmp_path, "drawn", text).entry)(
        COUNT, *given, *outs.values(), sizes
    )
    results, probes = {dtype: await out.read() for dtype, out in outs.items()}, await sizes.read()
    for at, term in enumerate(terms):
        np.testing.assert_array_equal(results[stored_as(term, dtypes)][at], term.values, term.text)
        assert probes[at] == np.int32(-20001).astype(term.values.dtype).astype("f4"), term.text


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
async def test_what_follows_an_overflow_sees_the_wrapped_value(gpu, dtype, tmp_path):
    widest = np.int64 if "int64" in gpu.info.features else np.int32
    dtype = dtype if widest is np.int64 else np.int32
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = np.array([least, least + 1, least // 2, -3, 0, 46341, most // 2 + 1, most], dtype)
    pairs = [(a, b.replace("int64", widest.__name__)) for a in OVERFLOWING for b in RELYING]
    # Each has a row of its own, so that the compiler meets it alone.
    body = "".join(
        f"    x = given[{at}, i]\n    y = {first}\n    out[{at}, i] = {second}\n"
        for at, (first, second) in enumerate(pairs)
    )
    text = f"def one(given, out, i):\n{body}def entry(a, b):\n    one(a, b, lang.index())\n"
    module, given = programs.load(tmp_path, "pairs", text), np.tile(edges, (len(pairs), 1))
    wanted, out = np.zeros(given.shape, widest), await gpu.zeros(given.shape, widest)
    with np.errstate(over="ignore"):
        for i in range(len(edges)):
            module.one(given, wanted, i)
    await aiogpu.kernel(module.entry)(len(edges), await gpu.array(given), out)
    wrong = np.argwhere(await out.read() != wanted)
    assert [(*pairs[at], int(edges[i])) for at, i in wrong] == []


@pytest.mark.parametrize("seed", SEEDS)
async def test_statements(gpu, seed, tmp_path):
    module = programs.load(tmp_path, "drawn", programs.Statements(seed).program(4))
    given = np.random.default_rng(seed).integers(-6, 7, (3, COUNT))
    log, out = np.zeros(COUNT, object), np.zeros((4, COUNT, 2), object)
    for i in range(COUNT):
        module.one(given.astype(object), log, out, i)
    buffers = [await gpu.array(given, "i4"), await gpu.zeros(log.shape, "i4")]
    buffers.append(await gpu.zeros(out.shape, "i4"))
    await aiogpu.kernel(module.entry)(COUNT, *buffers)
    assert (await buffers[2].read()).tolist() == out.tolist()
    assert (await buffers[1].read()).tolist() == log.tolist()
