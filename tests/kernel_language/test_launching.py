"""What a kernel in Python takes, how much of it runs, and when it is built."""

import gc
import pickle
import weakref
from typing import NamedTuple

import anyio
import numpy as np
import pytest

import aiogpu
from aiogpu import lang

pytestmark = pytest.mark.anyio


@aiogpu.kernel
def axpy(y, x, a=1.0):
    i = lang.index()
    y[i] += a * x[i]


@aiogpu.kernel
def count(hits, sizes):
    x, y, z = lang.index(3)
    lang.atomic_add(hits, (z, y, x), 1)
    sizes[0], sizes[1], sizes[2] = lang.size(3)
    sizes[3], sizes[4], sizes[5] = lang.group_count(3)


@aiogpu.kernel
def copy(source, target):
    x, y = lang.index(2)
    target[y, x] = source[y, x]


@aiogpu.kernel
def reverse_groups(values):
    tile = lang.shared(64, values.dtype)
    own = lang.local_index()
    tile[own] = values[lang.index()]
    lang.barrier()
    values[lang.group_index() * lang.local_size() + own] = tile[lang.local_size() - 1 - own]


@pytest.mark.parametrize(
    ("size", "local"),
    [((5, 3, 2), None), ((33, 9, 3), (4, 4, 2)), ((7,), None), ((3, 70_001, 2), (2, 1, 1))],
)
async def test_exactly_the_size_runs(gpu, size, local):
    whole = (*size, 1, 1)[:3]
    hits, sizes = await gpu.zeros([n + 1 for n in whole[::-1]], "i4"), await gpu.zeros(6, "i4")
    await count(size, hits, sizes, local=local)
    np.testing.assert_array_equal(await hits.read(), np.pad(np.ones(whole[::-1]), (0, 1)))
    groups = [-(-n // each) for n, each in zip(whole, local or (32, 4, 2), strict=True)]
    assert (await sizes.read()).tolist() == [*whole, *groups]


async def test_groups_ranges_and_indirect_sizes(gpu):
    counts = await gpu.array(np.uint32([2, 1, 3]))
    for size in (
        aiogpu.Groups(2, 1, 3),
        aiogpu.Indirect(counts),
        aiogpu.Range((8, 4, 6), (1, 1, 1)),
    ):
        hits, sizes = await gpu.zeros((7, 5, 9), "i4"), await gpu.zeros(6, "i4")
        await count(size, hits, sizes, local=(4, 4, 2))
        margins = (1, 0) if isinstance(size, aiogpu.Range) else (0, 1)
        np.testing.assert_array_equal(await hits.read(), np.pad(np.ones((6, 4, 8)), margins))
        assert (await sizes.read()).tolist() == [8, 4, 6, 2, 1, 3]


async def test_a_barrier_kernel_past_the_count_of_groups(gpu):
    host = np.arange(4 * 70_001, dtype="i4")
    values = await gpu.array(host)
    await reverse_groups(host.size, values, local=4)
    np.testing.assert_array_equal(await values.read(), host.reshape(-1, 4)[:, ::-1].ravel())


async def test_one_build_serves_all_shapes_strides_and_values(gpu):
    host = np.arange(600, dtype="f4")
    x, y = await gpu.array(host), await gpu.zeros(600, "f4")
    program = await axpy.build(y, x, 0.5)
    assert axpy.build(y[:3], x[1::2], a=np.float32(9)) is program
    axpy(3, y[1:4], x[5::7], 2.0)
    axpy(100, y[500:], x=x)
    program.axpy(1, y[7:], x[3:], a=3)
    wanted = np.zeros(600)
    wanted[1:4], wanted[500:], wanted[7] = 2 * host[5::7][:3], host[:100], 9
    np.testing.assert_array_equal(await y.read(), wanted)
    assert gpu.statistics().builds == 1
    assert [(p.kind, p.readonly) for p in program.axpy.parameters.values()] == [
        ("buffer", False), ("buffer", True), ("value", True),
    ]  # fmt: skip


async def test_a_built_kernel_is_launched_without_pythons_help(gpu, monkeypatch):
    x, y = await gpu.array(np.float32([1, 2])), await gpu.zeros(2, "f4")
    await axpy(2, y, x, 1.0)
    await axpy(2, y, x, 1.0)
    monkeypatch.setattr(axpy, "_launch", None)
    axpy(1, y[1:], x, a=np.float32(10))
    assert (await y.read()).tolist() == [2, 14]


@pytest.mark.parametrize("dtype", ["f4", "f2", "i8", "i2"])
async def test_misaligned_views(gpu, dtype):
    size = np.dtype(dtype).itemsize
    host = np.arange(-3, 3).astype(dtype).reshape(2, 3)
    first, second = [await gpu.zeros((2, 3 * size + 3), "u1") for _ in range(2)]
    source, target = first[:, 1:-2].view(dtype), second[:, 3:].view(dtype)
    await source.write(host)
    copy((3, 2), source, target)
    np.testing.assert_array_equal(await target.read(), host)
    assert not (await second.read())[:, :3].any()


async def test_values_keep_their_types(gpu):
    @aiogpu.kernel
    def keep(out, whole, real, exact, annotated: np.float64, long, byte, half, flag):
        out[0], out[1], out[2], out[3] = whole + 1, real, exact, annotated
        out[4], out[5], out[6], out[7] = long, byte + byte, half, not flag

    out = await gpu.zeros(8, "f8")
    given = 2**31 - 1, 0.1, np.float64(0.1), 0.1, np.int64(2**40), np.uint8(200), np.float16(0.1)
    for _ in range(3):  # deferred, packed by Python, and packed by the core
        await keep(1, out, *given, False)
        wanted = [-(2**31), np.float32(0.1), 0.1, 0.1, 2**40, 400, np.float16(0.1), 1]
        assert (await out.read()).tolist() == list(map(float, wanted))


async def test_more_values_than_push_constants_hold(gpu):
    @aiogpu.kernel
    def add(a, b, c, out, k):
        at = (1, 0, 1, 0, 1, lang.index())
        out[at] = a[at] + b[at] + c[at] + k + a.size + b.size

    a, out = await gpu.array(np.ones((2,) * 6, "i4")), await gpu.zeros((2,) * 6, "i4")
    await add(2, a, a, a, out, 1000)
    assert (await out.read())[1, 0, 1, 0, 1].tolist() == [1131, 1131]


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "f4", "f8"])
async def test_atomics(gpu, dtype):
    is_float = dtype[0] == "f"

    @aiogpu.kernel
    def race(totals, tickets):
        i, own = lang.index(), lang.shared(1, totals.dtype)
        own[0] = 0
        lang.barrier()
        lang.atomic_add(own, 0, 2)
        tickets[int(lang.atomic_add(totals, 0, 1))] = 1
        lang.barrier()
        if lang.local_index() == 0:
            lang.atomic_add(totals, 1, own[0])
        if not is_float:
            lang.atomic_max(totals, 2, i)
            lang.atomic_min(totals, 3, i + 5)
            lang.atomic_add(totals, 4, lang.atomic_exchange(totals, 5, 1))
            lang.atomic_add(totals, 6, lang.atomic_compare_exchange(totals, 7, 0, 3) == 0)

    totals, tickets = await gpu.array([0, 0, 0, 99, 0, 0, 0, 0], dtype), await gpu.zeros(512, "i4")
    await race(512, totals, tickets, local=64)
    others = [0, 99, 0, 0, 0, 0] if is_float else [511, 5, 511, 1, 1, 3]
    assert (await totals.read()).tolist() == [512, 1024, *others]
    assert (await tickets.read()).all()


class Settings(NamedTuple):
    weights: tuple


SETTINGS, SCALE = Settings((2, 3)), 10


@aiogpu.kernel
def uses_what_is_below(out):
    out[0] = defined_below(SCALE, by=SETTINGS.weights[1])


def defined_below(number, by=1, plus=4):
    return number * by + plus


async def test_constants_are_fixed_at_the_decoration(gpu, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 0)
    out = await gpu.zeros(1, "i4")
    await uses_what_is_below(1, out)
    assert (await out.read()).tolist() == [34]


async def test_names_are_no_keywords(gpu):
    @aiogpu.kernel
    def main(kernel, float, __attribute__, gl_Position, größe, größé):
        half, int, shared, threadIdx, x__y, x_y, _, _1, exact32 = 1, 2, 3, float, 5, 6, 7, 8, 9.0
        while half < 2:
            half, int, shared, x__y, x_y, _, _1 = half + 1, int, shared, x__y, x_y, _, _1
        total = half + int + shared + threadIdx + x__y + x_y + _ + _1 + exact32
        kernel[0] = total + __attribute__ + gl_Position + größe - größé

    out = await gpu.zeros(1, "f4")
    await main(1, out, 4, 100, 1000, 30, 20)
    assert (await out.read()).tolist() == [1156]


async def test_it_is_recorded_while_it_builds(gpu):
    x, y, other = [await gpu.array(np.float32([1, 2, 3, 4])) for _ in range(3)]
    with gpu.record() as graph:
        axpy(aiogpu.Slot("n", 2), aiogpu.Slot("y", y[:2]), x, aiogpu.Slot("a", 1.0))
    graph.replay()
    graph.replay(n=1, y=other[1::2], a=10)
    assert [(await each.read()).tolist() for each in (y, other)] == [[2, 4, 3, 4], [1, 12, 3, 4]]


async def test_launches_that_share_an_input_are_not_ordered(gpu):
    x, first, second = [await gpu.zeros(4, "f4") for _ in range(3)]
    await axpy.build(first, x)
    gate = aiogpu.Gate()

    async def held():
        async with gpu.stream() as stream:
            stream.after(gate)
            await axpy(4, first, x)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(held)
        await anyio.wait_all_tasks_blocked()
        await axpy(4, second, x)
        assert gpu.statistics().launches == 1
        gate.open()


async def test_a_kernel_keeps_no_device_and_a_device_no_dropped_kernels_build(selector):
    async with aiogpu.open(selector) as gpu:
        x = await gpu.zeros(4, "f4")
        twin = aiogpu.kernel(axpy.__wrapped__)
        program = weakref.ref(await twin.build(x, x))
        await axpy(4, x, x)
        del twin
        gc.collect()
        assert program() is None
        program = weakref.ref(axpy.build(x, x))
    gc.collect()
    assert program() is None


async def test_bad_launches(gpu):
    x, tall = await gpu.zeros(100, "f4"), await gpu.zeros((0, 2**31), "f4")
    await axpy.build(x, x)
    await reverse_groups.build(x)
    await reverse_groups.build(x, local=64)
    for call, message in [
        (lambda: axpy(x, x, 1.0), "the launch size, which comes first"),
        (lambda: axpy(1, x), r"missing a required argument: 'x'; it takes \(size, y, x, a\)"),
        (lambda: axpy(1, x, x, b=2), "unexpected keyword argument 'b'"),
        (lambda: axpy(1, x, np.ones(3)), "'x' must be a buffer or a real number.*gpu.array"),
        (lambda: axpy(1, 1, 2), "needs a buffer"),
        (lambda: axpy(1, x, x, 2**31), "'a' expects int32.*np.int64"),
        (lambda: axpy(1, x.readonly(), x), "'y' is written by the kernel"),
        (lambda: axpy(1, x.view("c8"), x), "not complex64"),
        (lambda: axpy(2**31, x, x), "over 2,147,483,647 along an axis"),
        (lambda: axpy(aiogpu.Groups(1), x, x), "pass `local=`"),
        (lambda: axpy(1, x, x, local=1 << 14), "max_local_size"),
        (
            lambda: axpy.build(x, x).axpy(1, x.view("i4"), x),
            "built for an aligned buffer of float32",
        ),
        (lambda: reverse_groups(64, x), "has a barrier, and so needs the size of a group"),
        (lambda: reverse_groups(100, x, local=64), "64 doesn't divide the size 100"),
        (lambda: axpy.source("metal", x, x), "`backend` is one of"),
        (lambda: axpy[1, 64](x, x), "launch it as"),
        (lambda: axpy.build(1, x, x, 1.0), r"it takes \(y, x, a\)"),
        (lambda: aiogpu.kernel(len), "plain Python function"),
        (lambda: lang.index(), "works only on a device"),
    ]:
        with pytest.raises(aiogpu.Error, match=message):
            call()

    @aiogpu.kernel
    def measure(array, out):
        out[0] = array.shape[1]

    with pytest.raises(aiogpu.ArgumentError, match="2,147,483,647 elements"):
        await measure(1, tall, await gpu.zeros(1, "i4"))


async def test_an_array_past_two_to_the_31_is_refused(gpu):
    size = min(2**31 + 16, gpu.info.limits.max_binding_size + 16)
    huge, small = await gpu.empty((1, size), "u1"), await gpu.zeros((1, 4), "u1")
    await copy.build(huge, small)
    with pytest.raises(
        aiogpu.ArgumentError, match=r"'source' spans more than .* a slice at a time"
    ):
        copy((4, 1), huge, small)
    await huge[:, -4:].write([[1, 2, 3, 4]])
    copy((4, 1), huge[:, -4:], small)
    assert (await small.read()).tolist() == [[1, 2, 3, 4]]


async def test_a_kernel_that_is_building_or_has_failed_leaves_its_inputs_alone(gpu):
    @aiogpu.kernel
    def faulty(x, out):
        """Of x, into out."""
        out[0] = x[0] + [1]

    x, out = await gpu.array(np.float32([7])), await gpu.zeros(1, "f4")
    task = faulty(1, x, out)
    with pytest.raises(aiogpu.BuildError, match=r"test_launching.py:\d+:25"):
        await task
    assert (await x.read()).tolist() == [7]
    with pytest.raises(aiogpu.BuildError):
        await out.read()


def test_a_kernel_in_a_module_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(axpy)) is axpy


async def test_a_size_of_other_dimensions_is_warned_of_once(gpu, logs):
    x = await gpu.zeros((4, 4), "f4")
    for size in (4, (4, 1)):
        await axpy(size, x[0], x[1])
    assert not [each for each in logs if each["log_level"] == "warning"]
    for _ in range(2):
        await axpy((2, 4), x[0], x[1])
        await copy(4, x, x)
    assert [each["kernel"] for each in logs if each["log_level"] == "warning"] == ["axpy", "copy"]


async def test_a_return_ahead_of_a_barrier_is_warned_of(gpu, logs):
    @aiogpu.kernel
    def early(x):
        if lang.index() >= x.size:
            return
        lang.barrier()

    await early.build(await gpu.zeros(4, "f4"))
    (warning,) = [each for each in logs if each["log_level"] == "warning"]
    assert warning["program"] == "early" and "guard the loads and stores" in warning["event"]


def test_the_source_needs_no_device():
    text = axpy.source("cuda", np.ones(3, "f8"), np.ones(3, "i2"))
    assert "double *y_" in text and "const short *x_" in text


async def test_arguments_of_different_dtypes_may_overlap(gpu):
    @aiogpu.kernel
    def bits(reals, words, out):
        before = words[0]
        reals[0] = 1.0
        out[0] = words[0] - before

    x, out = await gpu.zeros(1, "f4"), await gpu.zeros(1, "i4")
    await bits(1, x, x.view("i4"), out)
    assert (await out.read()).tolist() == [0x3F800000]


async def test_a_barrier_orders_the_stores_to_a_buffer(gpu):
    @aiogpu.kernel
    def twice(out):
        out[lang.index()] = -1
        lang.barrier()
        out[lang.index() ^ 255] = lang.index()

    out = await gpu.empty(1 << 16, "i4")
    twice(out.size, out, local=256)
    np.testing.assert_array_equal(await out.read(), np.arange(out.size) ^ 255)


def test_a_parameter_that_a_launch_would_take_for_its_own_is_refused():
    def scaled(x, local=1):
        x[0] = local

    with pytest.raises(aiogpu.ArgumentError, match="rename that parameter"):
        aiogpu.kernel(scaled)
