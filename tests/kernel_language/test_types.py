"""Which types variables, literals and annotated parameters take."""

import math

import numpy as np
import pytest

import aiogpu
from aiogpu import lang
from tests.kernel_language import programs

pytestmark = pytest.mark.anyio


async def outputs(gpu, kernel, dtype, count, *args):
    out = await gpu.zeros(count, dtype)
    await kernel(1, out, *args)
    return (await out.read()).tolist()


async def test_variables_take_their_widest_type(gpu):
    @aiogpu.kernel
    def fold(data, reals, out):
        prime, digest, total = 16777619, 2166136261, 0
        for i in range(len(data)):
            if i > 0:
                total += earlier  # noqa: F821
            earlier = reals[i]  # noqa: F841
            digest = (digest ^ data[i]) * prime
        out[0], out[1] = digest, total

    data, reals = (
        await gpu.array(np.uint32([97, 98, 99])),
        await gpu.array(np.float64([0.1, 0.2, 5])),
    )
    out = await gpu.zeros(2, "f8")
    await fold(1, data, reals, out)
    assert (await out.read()).tolist() == [0x1A47E90B, 0.1 + 0.2]


async def test_ranges_at_the_ends_of_their_types(gpu):
    @aiogpu.kernel
    def turns(out, start, stop, step):
        last = -1
        for last in range(start, stop, step):  # noqa: B007
            out[0] += 1
        out[1] = last

    most = 2**31 - 1
    for bounds in [(most - 9, most, 4), (most, -most - 1, -(2**30)), (5, 5, 1), (5, 9, -1)]:
        out = await gpu.zeros(2, "i4")
        await turns(1, out, *bounds)
        assert (await out.read()).tolist() == [len(range(*bounds)), [-1, *range(*bounds)][-1]]


SOBEL = ((-1, 0, 1), (-2, 0.1, 2), (-1, 0, 1.3))


async def test_constant_tuples_take_any_index(gpu):
    @aiogpu.kernel
    def table(out):
        row = lang.private(3, "f8")
        for x in range(3):
            row[x] = SOBEL[lang.index()][x] * out[0, 0].dtype.type(0.1)
        for x in range(3):
            out[lang.index(), x] = row[x]

    out = await gpu.zeros((3, 3), "f8")
    await table(3, out)
    np.testing.assert_array_equal(await out.read(), np.array(SOBEL) * 0.1)


async def test_what_is_made_of_a_variable_follows_its_widest_type(gpu):
    @aiogpu.kernel
    def wraps(out, narrow, wide):
        value = narrow
        for i in range(2):
            following = value + 1
            following += 1
            out[i] = following
            value = wide

    assert await outputs(gpu, wraps, "i8", 2, np.uint8(7), np.uint32(2**32 - 1)) == [9, 1]


async def test_a_choice_between_literals_is_made_when_python_makes_it(gpu):
    @aiogpu.kernel
    def swap(out, n):
        n, step = n - 5, 1 if n > 0 else 2
        for _ in range(3 if n < 0 else 1):
            n += 100
        out[0], out[1] = step, n

    assert await outputs(gpu, swap, "i4", 2, 3) == [1, 298]


async def test_a_choice_between_literals_widens_what_it_does_not_fit(gpu):
    @aiogpu.kernel
    def choose(out, narrow, unsigned):
        kept = narrow
        kept = 300 if narrow > 0 else 1
        out[0], out[1] = kept, narrow if narrow == 0 else 400 if narrow > 0 else 1
        out[2] = unsigned > (-1 if narrow > 0 else 9)

    assert await outputs(gpu, choose, "i4", 3, np.uint8(1), np.uint32(5)) == [300, 400, 1]


async def test_a_constant_may_be_read_in_the_turn_after_it_is_assigned(gpu):
    @aiogpu.kernel
    def later(out):
        for i in range(2):
            if i:
                out[0] = last  # noqa: F821
            last = 7  # noqa: F841

    assert await outputs(gpu, later, "i4", 1) == [7]


async def test_a_rounded_float_reaches_all_of_an_unsigned_type(gpu):
    @aiogpu.kernel
    def rounds(out, x):
        out[0] = math.floor(x)

    assert await outputs(gpu, rounds, "u4", 1, 3e9) == [3_000_000_000]


async def test_an_annotation_is_only_for_its_own_parameter(gpu):
    def first(p, p0: np.int32):
        return p[0] + p0

    @aiogpu.kernel
    def calls(out, x):
        out[0] = first((x, x), x)

    assert await outputs(gpu, calls, "f4", 1, 1.5) == [2.5]


async def test_annotations_that_python_keeps_as_text(gpu, tmp_path):
    text = """
import aiogpu
class Types:
    real = np.float64
@aiogpu.kernel
def known(out: "Buffer", a: "Types.real", b: "np.float64"):
    out[0] = a * b
def make(T):
    @aiogpu.kernel
    def lost(out, a: "T"):
        out[0] = a
    return lost
"""
    module = programs.load(tmp_path, "texts", text)
    assert await outputs(gpu, module.known, "f8", 1, 0.1, 0.3) == [0.1 * 0.3]
    with pytest.raises(aiogpu.BuildError, match="the annotation of 'a' in 'lost'"):
        await outputs(gpu, module.make(np.float64), "f8", 1, 0.1)


async def test_a_global_does_not_stand_in_for_an_enclosing_variable(gpu, tmp_path):
    text = """
import aiogpu
real, wide = np.float32, np.float64
from numpy import float64
class Holder:
    real = np.float64
    @aiogpu.kernel
    def shadowed(out, a: "real"):
        out[0] = a
def make(real):
    from numpy import float64
    _ = [wide for wide in range(2)]
    @aiogpu.kernel
    def shadowed(out, a: "real"):
        out[0] = a
    @aiogpu.kernel
    def kept(out, a: "real", b: "wide", c: "float64"):
        out[0] = real(a) * b * c
    return shadowed, kept
def unrelated(wide):
    pass
"""
    module = programs.load(tmp_path, "texts", text)
    shadowed, kept = module.make(np.float64)
    assert await outputs(gpu, kept, "f8", 1, 0.1, 0.3, 0.7) == [0.1 * 0.3 * 0.7]
    for kernel in (shadowed, module.Holder.shadowed):
        with pytest.raises(aiogpu.BuildError, match="the annotation of 'a' in 'shadowed'"):
            await outputs(gpu, kernel, "f8", 1, 0.1)


@pytest.mark.parametrize("debug", [False, True])
async def test_literals_keep_their_digits_through_nested_choices(gpu, debug):
    @aiogpu.kernel(debug=debug)
    def choose(out, n):
        out[0] = (out[0] + 1) * (0.2 if n == 0 else 0.1 if out[1] == 0 else 0.3)

    assert await outputs(gpu, choose, "f8", 2, 1) == [0.1, 0]


async def test_what_an_optimiser_would_simplify(gpu):
    @aiogpu.kernel
    def tempt(out, small, large, fine, endless, zero):
        out[0], out[1] = np.int64(small) >= 1, np.int64(np.float64(large)) - large
        out[2], out[3] = endless * 0, endless - endless
        out[4], out[5] = np.float32(small) // 0, endless * (small > 0)
        out[6], out[7] = np.float32(fine), 0 if zero else small / zero

    out = await gpu.zeros(8, "f8")
    tempt(1, out, np.int8(-96), np.int64(2**60 + 1), np.float64(0.1), np.inf, 0)
    wanted = [0, -1, np.nan, np.nan, -np.inf, np.nan, np.float32(0.1), -np.inf]
    np.testing.assert_array_equal(await out.read(), wanted)


async def test_constants_and_abs_tempt_no_optimiser(gpu):
    @aiogpu.kernel
    def tempt(out, a, zero, nan, least):
        out[0], out[1], out[2], out[3] = a / 100, a // 0.1, 0 / zero, 0 / np.float64(zero)
        out[4], out[5], out[6] = abs(nan) >= -0.9, abs(nan) >= 0, abs(least) < 0

    out, a = await gpu.zeros(7, "f4"), np.float32(172)
    tempt(1, out, a, 0.0, np.float64("nan"), np.int64(-(2**63)))
    wanted = np.float32([a / 100, a // np.float32(0.1), np.nan, np.nan, 0, 0, 1])
    np.testing.assert_array_equal(await out.read(), wanted)
