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
