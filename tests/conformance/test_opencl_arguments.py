"""What only OpenCL kernels take: its scalars, vectors, structs, local memory and variables."""

import functools
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from tests.conformance.core import GatedStreams, holds, one_loop, settle

pytestmark = [pytest.mark.anyio, one_loop]

SOURCE = """
typedef float real;
typedef float4 colour;
typedef struct { char tag; float weight; short pair[2]; long count; } Item;
struct Outer { uchar flag; Item item; float2 at; };

kernel void scalars(global long *y, char a, uchar b, short c, ushort d, int e, uint f, long g,
                    ulong h) {
    y[0] = a; y[1] = b; y[2] = c; y[3] = d; y[4] = e; y[5] = f; y[6] = g; y[7] = h >> 1; }
kernel void vectors(global float *y, char2 a, float3 b, int4 c) {
    y[0] = a.x; y[1] = a.y; y[2] = b.x; y[3] = b.y; y[4] = b.z; y[5] = c.x; y[6] = c.w; }
kernel void tint(global colour *y, colour by, real scale) { y[get_global_id(0)] += by * scale; }
kernel void outer(global float *y, struct Outer o) {
    y[0] = o.flag; y[1] = o.item.tag; y[2] = o.item.weight; y[3] = o.item.pair[1];
    y[4] = o.item.count; y[5] = o.at.y; }
kernel void weigh(global Item *items) { items[get_global_id(0)].weight *= 2; }
kernel void first_bytes(global uchar *y, global const char *a, global const void *b) {
    y[0] = a[0]; y[1] = ((global const uchar *)b)[0]; }
kernel void look_up(global int *y, constant int *table) { y[0] = table[2]; }
kernel void reverse(global int *y, local int *scratch) {
    size_t i = get_local_id(0);
    scratch[i] = y[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    y[get_global_id(0)] = scratch[get_local_size(0) - 1 - i]; }
kernel void idle() {}
"""
# One kernel, since PoCL gives each its own copy of the variables. A digit of 1 starts anew.
COUNTER = """
global int count = 0;
kernel void push(global int *y, int digit) { y[0] = count = (digit > 1) * count * 10 + digit; }
"""
ITEM = np.dtype([("tag", "i1"), ("weight", "f4"), ("pair", "i2", 2), ("count", "i8")], align=True)


@pytest.fixture
def gpu(opencl_gpu):
    return opencl_gpu


@pytest.fixture
async def program(gpu):
    return await gpu.build(SOURCE)


@pytest.fixture
async def counter(gpu):
    """Starts a build of the counter."""
    build = functools.partial(gpu.build, COUNTER, options=["-cl-std=CL2.0"])
    try:
        await build()
    except aiogpu.BuildError:  # an OpenCL 3 driver need not take 2.0
        build = functools.partial(gpu.build, COUNTER, options=["-cl-std=CL3.0"])
    return build


async def test_every_integer_type_at_both_ends_of_its_range(gpu, program):
    y = await gpu.empty(8, "i8")
    ranges = [np.iinfo(code) for code in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8")]
    for ends, beyond in (([r.min for r in ranges], -1), ([r.max for r in ranges], 1)):
        program.scalars(1, y, *ends)
        assert (await y.read()).tolist() == [*ends[:7], ends[7] >> 1]
        for index, name in enumerate("abcdefgh"):
            values = [*ends[:index], ends[index] + beyond, *ends[index + 1 :]]
            with pytest.raises(aiogpu.ArgumentError, match=f"'{name}'.*out of its range"):
                program.scalars(1, y, *values)


async def test_vectors_come_from_tuples_lists_and_arrays(gpu, program):
    y = await gpu.empty(7, "f4")
    program.vectors(1, y, (-1, 2), [3, 4.5, 5], np.array([6, 0, 0, 7], "u1"))
    assert (await y.read()).tolist() == [-1, 2, 3, 4.5, 5, 6, 7]
    for b in (1.0, (1, 2), (1, 2, 3, 4), "abc", np.ones((3, 2)), (1, 2, None)):
        with pytest.raises(aiogpu.ArgumentError, match="'b' expects float"):
            program.vectors(1, y, (0, 0), b, (0, 0, 0, 0))
    with pytest.raises(aiogpu.ArgumentError, match="'c' expects int"):
        program.vectors(1, y, (0, 0), (0, 0, 0), (0, 0.5, 0, 0))


async def test_typedefs_are_seen_through(gpu, program):
    y = await gpu.zeros((2, 4), "f4")
    program.tint(2, y, (1, 2, 3, 4), 2)
    assert_array_equal(await y.read(), [[2, 4, 6, 8]] * 2)
    with pytest.raises(aiogpu.ArgumentError, match=r"'y'.*int32"):
        program.tint(2, y.view("i4"), (1, 2, 3, 4), 2)
    with pytest.raises(aiogpu.ArgumentError, match="'scale'"):
        program.tint(2, y, (1, 2, 3, 4), "2")


async def test_structs_take_the_declared_layout_whatever_the_record_has(gpu, program):
    # Packed, in another order, with other widths and another byte order.
    item = [("count", ">i2"), ("tag", "i8"), ("pair", "u1", 2), ("weight", "f8")]
    record = np.array(
        ((5, -2, (0, 4), 3.5), 1, (0, 6)), [("item", item), ("flag", "i4"), ("at", "f2", 2)]
    )
    as_tuple = (1, (-2, 3.5, (0, 4), 5), (0, 6))
    for value in (record, record[()], as_tuple, {"at": (0, 6), "flag": 1, "item": as_tuple[1]}):
        y = await gpu.zeros(6, "f4")
        program.outer(1, y, value)
        assert (await y.read()).tolist() == [1, -2, 3.5, 4, 5, 6]
    for value, reason in [
        ((1, (300, 3.5, (0, 4), 5), (0, 6)), "'item' member 'tag'"),
        ({"flag": 1}, "members"),
        (as_tuple[:2], "Outer"),
        (np.zeros((), ITEM), "members"),
        (bytes(40), "Outer"),
    ]:
        with pytest.raises(aiogpu.ArgumentError, match=reason):
            program.outer(1, y, value)


async def test_byte_void_and_struct_pointers_take_any_buffer(gpu, program):
    items = await gpu.array(np.array([(1, 2.5, (3, 4), 5)] * 3, ITEM))
    program.weigh(3, items)
    program.weigh(3, items.view("f8"))
    assert_array_equal(await items.read(), np.array([(1, 10, (3, 4), 5)] * 3, ITEM))
    y = await gpu.zeros(1, "<u2")
    program.first_bytes(1, y, items, await gpu.array(np.array([7], "<i8")))
    assert await holds(y, 0x0701)


async def test_a_constant_pointer_only_reads(gpu, program):
    table = await gpu.array(np.arange(4, dtype="i4"))
    first, second = await gpu.empty(1, "i4"), await gpu.empty(1, "i4")
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: program.look_up(1, first, table))
        program.look_up(1, second, table)
        assert await holds(second, 2)


async def test_local_memory(gpu, program):
    y = await gpu.array(np.arange(8, dtype="i4"))
    program.reverse(8, y, aiogpu.Local(16), local=4)
    assert (await y.read()).tolist() == [3, 2, 1, 0, 7, 6, 5, 4]
    program.reverse(8, y, scratch=aiogpu.Local(np.int64(32)), local=8)
    for scratch in (16, y, None):
        with pytest.raises(aiogpu.ArgumentError, match=r"'scratch' expects aiogpu\.Local"):
            program.reverse(8, y, scratch, local=4)
    with pytest.raises(aiogpu.ArgumentError, match="max_local_memory"):
        program.reverse(8, y, aiogpu.Local(gpu.info.limits.max_local_memory + 1), local=4)
    for size in (0, -4, 1.5, (4,), None):
        with pytest.raises(aiogpu.ArgumentError, match="Local"):
            aiogpu.Local(size)
    assert (await y.read()).tolist() == [4, 5, 6, 7, 0, 1, 2, 3]


async def test_a_kernel_without_arguments(gpu, program):
    await program.idle(1)
    assert gpu.statistics().launches == 1


async def counts(buffers):
    return [int((await buffer.read())[0]) for buffer in buffers]


async def test_program_variables_order_launches_that_share_no_buffer(gpu, counter):
    program, ys = await counter(), [await gpu.empty(1, "i4") for _ in range(2)]
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: program.push(1, ys[0], 1))
        later = program.push(1, ys[1], 2)
        await settle(gpu)
        assert later.status == "pending"
    assert await counts(ys) == [1, 12]


async def test_program_variables_order_launches_made_while_building(gpu, counter):
    ys = [await gpu.empty(1, "i4") for _ in range(4)]
    program = counter()
    program.push(1, ys[0], 1)
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: program.push(1, ys[1], 2))
        program.push(1, ys[2], 3)
        await program
        program.push(1, ys[3], 4)
        await settle(gpu)
    assert await counts(ys) == [1, 12, 123, 1234]


@pytest.mark.parametrize("apart", [True, False], ids=["own buffers", "one buffer"])
async def test_program_variables_order_replays_made_while_building(gpu, counter, apart):
    ys = [await gpu.empty(1, "i4") for _ in range(3)]
    ys = ys if apart else ys[:1] * 3
    program = counter()
    with gpu.record() as graph:
        program.push(1, ys[1], 2)
    tasks = [program.push(1, ys[0], 1), graph.replay(), program.push(1, ys[2], 3)]
    for task in tasks:
        await task
    assert (await counts(ys))[2] == 123


async def test_a_kernels_own_local_array_over_the_limit_is_refused(gpu):
    # Far over, since NVIDIA reports 48 KiB for cards that have several times as much.
    source = f"""kernel void k(global int *y) {{
        local int t[{4 * gpu.info.limits.max_local_memory}];
        t[y[1]] = y[0]; barrier(CLK_LOCAL_MEM_FENCE); y[0] = t[y[2]]; }}"""
    with pytest.raises((aiogpu.ArgumentError, aiogpu.BuildError), match=r"local|shared"):
        await gpu.build(source).k(1, await gpu.zeros(3, "i4"))


async def test_a_local_array_a_little_over_the_limit_is_refused_or_holds_every_value(gpu):
    n = gpu.info.limits.max_local_memory
    source = f"""kernel void reverse(global int *y) {{
        local int t[{n}];
        for (int i = get_local_id(0); i < {n}; i += 64) t[i] = y[i];
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        for (int i = get_local_id(0); i < {n}; i += 64) y[i] = t[{n} - 1 - i]; }}"""
    y = await gpu.array(np.arange(n, dtype="i4"))
    try:
        await gpu.build(source).reverse(64, y, local=64)
    except (aiogpu.ArgumentError, aiogpu.BuildError) as error:
        assert re.search("local|shared", str(error))
    else:
        assert_array_equal(await y.read(), np.arange(n)[::-1])


async def test_a_wrong_buffer_for_a_typedef_names_the_dtype_to_use(gpu, program):
    with pytest.raises(aiogpu.ArgumentError, match=r"of colour, got one of int32.* to float32"):
        program.tint(1, await gpu.zeros(4, "i4"), (1, 1, 1, 1), 1)
