"""Device addresses, null pointers and arrays of descriptors."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import Slot, _testing
from tests import kernels
from tests.conformance.core import GatedStreams, holds, one_loop, settle
from tests.conformance.imaging import shader

pytestmark = [pytest.mark.anyio, one_loop]

REFERENCES = """#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
layout(buffer_reference) buffer Ints { int at[]; };
layout(buffer_reference) readonly buffer Source { int at[]; };
"""
ADD = """layout(push_constant) uniform P { int value; Source x; Ints y; };
void main() { y.at[0] += value + (uvec2(x) == uvec2(0) ? 0 : x.at[0]); }"""
GATHER = {
    "vulkan": f"""#version 450\n{REFERENCES}
    layout(binding = 0) readonly buffer T {{ Ints table[]; }};
    void main() {{ table[0].at[0] += table[1].at[0]; }}""",
    "cuda": "__global__ void gather(int *const *table) { table[0][0] += table[1][0]; }",
}


async def ints(gpu, *values):
    return [await gpu.array([value], "i4") for value in values]


async def check_order(gpu, launch, read, written):
    """The launch follows a writer of what it reads, and holds up a reader of what it writes."""
    copy, other = await ints(gpu, 0, 0)
    async with GatedStreams(gpu) as beside:
        await beside.queue(lambda: read.fill(5))
        held = [launch(), copy.copy_from(written)]
        await settle(gpu)
        assert {task.status for task in held} == {"pending"}
    async with GatedStreams(gpu) as beside:
        await beside.queue(launch)
        await other.copy_from(read)  # two readers
        later = read.fill(0)
        await settle(gpu)
        assert later.status == "pending"
    return (await copy.read()).item()


async def test_a_buffer_is_passed_by_address_and_ordered(vulkan_gpu):
    gpu = vulkan_gpu
    add, (x, y) = await shader(gpu, REFERENCES + ADD), await ints(gpu, 0, 100)
    assert await check_order(gpu, lambda: add(1, 1, x, y), x, y) == 106
    add(1, 1000, y=y, x=None)
    assert await holds(y, 1112)
    described = [(each.kind, each.readonly, each.dtype) for each in add.parameters.values()]
    assert described[1:] == [("buffer", True, "i4"), ("buffer", False, "i4")]
    with pytest.raises(aiogpu.ArgumentError, match="'x' expects a buffer of int"):
        add(1, 1, x.view("f4"), y)
    with pytest.raises(aiogpu.ArgumentError, match="alignment"):
        add(1, 1, (await gpu.zeros(4, "i4"))[1:], y)


async def test_temporaries_that_are_passed_by_address_may_still_move(vulkan_gpu):
    gpu = vulkan_gpu
    add, x = await shader(gpu, REFERENCES + ADD), await gpu.zeros(100_000, "i4")
    spare = [await gpu.empty(100_000, "i4") for _ in range(8)]
    del spare
    memories = set()
    for _ in range(20):
        y = await gpu.zeros(100_000, "i4")
        add(1, 1, x, y)
        memories.add(_testing.memory_of(x := y))
    assert await holds(x[0], 20) and len(memories) <= 4


@pytest.mark.parametrize(
    ("declaration", "x", "y", "arguments"),
    [
        ("layout(push_constant) uniform P { Both b; };", "b.x", "b.y", lambda x, y: [(x, y)]),
        ("layout(binding = 0) uniform U { Both b; };", "b.x", "b.y", lambda x, y: [{"b": (x, y)}]),
        (
            "layout(push_constant) uniform P { uvec2 a, b; };",
            "Source(a)",
            "Ints(b)",
            lambda x, y: [x.readonly(), y],
        ),
    ],
    ids=["struct", "uniform", "numbers"],
)
async def test_addresses_inside_values(vulkan_gpu, declaration, x, y, arguments):
    gpu = vulkan_gpu
    text = f"struct Both {{ Source x; Ints y; }}; {declaration}"
    kernel = await shader(gpu, f"{REFERENCES}{text} void main() {{ {y}.at[0] += {x}.at[0]; }}")
    read, written = await ints(gpu, 0, 100)
    assert (
        await check_order(gpu, lambda: kernel(1, *arguments(read, written)), read, written) == 105
    )


async def test_none_for_an_address_that_is_declared_as_numbers(vulkan_gpu):
    text = "layout(push_constant) uniform P { uvec2 a, b; };"
    body = "void main() { Ints(b).at[0] = a == uvec2(0) ? -1 : Source(a).at[0]; }"
    kernel, (y,) = await shader(vulkan_gpu, REFERENCES + text + body), await ints(vulkan_gpu, 0)
    kernel(1, None, y)
    assert await holds(y, -1)


async def test_temporaries_that_are_passed_as_numbers_share_memory(vulkan_gpu):
    gpu, text = vulkan_gpu, "layout(push_constant) uniform P { uvec2 a, b; };"
    body = "void main() { Ints(b).at[0] += Source(a).at[0] + 1; }"
    kernel, x = await shader(gpu, REFERENCES + text + body), await gpu.zeros(1024, "i4")
    await gpu.fence()
    before = gpu.statistics().bytes_in_use
    with gpu.record() as graph:
        for _ in range(20):
            kernel(1, x, x := await gpu.zeros(1024, "i4"))
    assert gpu.statistics().bytes_in_use - before <= 3 * x.nbytes
    assert await holds(x, 0)
    graph.replay()
    assert await holds(x[0], 20)


async def test_a_table_can_be_a_texel_buffer(vulkan_gpu):
    gpu, text = vulkan_gpu, "layout(binding = 0) uniform usamplerBuffer table;"
    body = """void main() {
        Ints(texelFetch(table, 0).xy).at[0] += Ints(texelFetch(table, 1).xy).at[0]; }"""
    kernel, (x, y) = await shader(gpu, REFERENCES + text + body), await ints(gpu, 0, 100)
    table = (await gpu.array([[y.address], [x.address]], "u8")).view("u4").reaching(y, x.readonly())
    assert await check_order(gpu, lambda: kernel(1, table), x, y) == 105


@pytest.mark.needs("slangpy")
@pytest.mark.parametrize(
    ("declared", "parameters", "head"),
    [
        ("", "uniform Node *head, uniform int *y", "head"),
        ("", "uniform Ptr<Node> head, uniform int *y", "head"),
        ("struct A { Node *head; }; [[vk::push_constant]] ConstantBuffer<A> a; uniform int *y;",
         "", "a.head"),
    ],
    ids=["star", "Ptr", "pushed"],
)  # fmt: skip
async def test_slang_pointers_to_structs(vulkan_gpu, declared, parameters, head):
    gpu = vulkan_gpu
    walk = gpu.build(
        f"""struct Node {{ Node *next; int value; int spare; }}; {declared}
        [numthreads(1, 1, 1)] void walk({parameters}) {{
            *y = {head}->value + {head}->next->value; }}""",
        language="slang",
    ).walk
    record, (y,) = np.dtype([("next", "u8"), ("value", "i4"), ("spare", "i4")]), await ints(gpu, 0)
    last = await gpu.array([(0, 2, 0)], record)
    first = await gpu.array([(last.address, 40, 0)], record)
    walk(1, head=first.reaching(last), **({"globalParams": {"y": y}} if declared else {"y": y}))
    assert await holds(y, 42)


@pytest.mark.needs("slangpy")
async def test_slang_pointers(vulkan_gpu):
    gpu = vulkan_gpu
    program = gpu.build(
        """uniform float *scale;
        [numthreads(4, 1, 1)] void apply(uint i : SV_DispatchThreadID, uniform float *y) {
            y[i] *= *scale; }""",
        language="slang",
    )
    y, scale = await gpu.array(np.arange(4), "f4"), await gpu.array([3], "f4")
    program.apply(4, {"scale": scale}, y)  # while it is still building
    scale.fill(0)
    assert_array_equal(await y.read(), [0, 3, 6, 9])


@pytest.mark.parametrize("how", ["built", "building", "recorded"])
async def test_addresses_that_are_stored_in_a_table(gpu, how):
    x, y = await ints(gpu, 0, 100)
    if gpu.backend == "opencl":
        with pytest.raises(aiogpu.UnsupportedError, match="offsets"):
            _ = x.address
        return
    table = (await gpu.array([y.address, x.address], "u8")).reaching(y).reaching(x.readonly())

    def launch():
        kernel = gpu.build(GATHER[gpu.backend])["main" if gpu.backend == "vulkan" else "gather"]
        return kernel(1, table) if how == "building" else kernel

    if how == "building":
        x.fill(5)
        launch()
        x.fill(0)
        assert await holds(y, 105)
        return
    kernel = await launch()
    with gpu.record() as graph:
        kernel(1, table)
    launch = graph.replay if how == "recorded" else lambda: kernel(1, table[:2])
    assert await check_order(gpu, launch, x, y) == 105


async def test_a_view_keeps_what_it_reaches_and_an_address_stays_true(vulkan_gpu):
    gpu = vulkan_gpu
    add, kernel = await kernels.kernel(gpu, "add"), await gpu.build(GATHER["vulkan"]).main
    y = await gpu.zeros(100_000, "i4")
    for _ in range(3):  # a new buffer would move to the memory of these
        add(64, await gpu.zeros(100_000, "i4"), 1, 64)
    x = await gpu.zeros(100_000, "i4")
    address = x.address
    assert x[64:].address == address + 256
    add(64, x, 7, 64)
    table = (await gpu.array([y.address, address], "u8")).reaching(x, y)
    x.release()
    await (await gpu.empty(100_000, "i4")).fill(1)
    kernel(1, table)
    assert await holds(y[0], 7)
    with pytest.raises(aiogpu.ArgumentError, match="one by one"):
        table.reaching([y])
    with pytest.raises(aiogpu.ClosedError):
        table.reaching(x)


async def test_none_is_a_null_pointer(gpu):
    (x, y), body = await ints(gpu, 5, 0), "{ *y += x ? *x : 100; }"
    if gpu.backend == "vulkan":
        with pytest.raises(aiogpu.ArgumentError, match="can't be null"):
            (await kernels.kernel(gpu, "add"))(1, None, 1, 1)
        return
    head = "kernel void k(global const int *x, global int *y)"
    if gpu.backend == "cuda":
        head = "__global__ void k(const int *x, int *y)"
    kernel = gpu.build(head + body).k
    for given in (None, x, None):
        await kernel(1, given, y)
    assert await holds(y, 205)


@pytest.mark.parametrize("length", ["3", ""], ids=["sized", "unsized"])
async def test_an_array_of_buffers_is_a_list(vulkan_gpu, length):
    gpu = vulkan_gpu
    kernel = await shader(
        gpu,
        f"""#extension GL_EXT_nonuniform_qualifier : require
        layout(binding = 0) readonly buffer X {{ int at[]; }} xs[{length}];
        layout(binding = 1) uniform U {{ int by; }} scales[2];
        layout(binding = 2) buffer Y {{ int y; }};
        layout(push_constant) uniform P {{ int n; }};
        void main() {{ for (int i = 0; i < n; i++) y += xs[i].at[0] * scales[1].by; }}""",
    )
    a, b, c, y, zero, two = await ints(gpu, 1, 0, 10, 100, 0, 2)
    assert await check_order(gpu, lambda: kernel(1, [a, b, c], [zero, two], y, 3), b, y) == 132
    with gpu.record() as graph:
        kernel(1, [Slot("first", a), b, c], [zero, two], y, 1)
    y.fill(0)
    graph.replay(first=c)
    assert await holds(y, 20)
    wrong = [
        ([], "a list of"),
        (a, "a list of"),
        ([a] * 2000, "2,000"),
        ([a, b, 1], "expects a buffer"),
    ]
    for given, words in wrong + [([a, b], "list of 3")] * bool(length):
        with pytest.raises(aiogpu.ArgumentError, match=f"'xs'.*{words}"):
            kernel(1, given, [zero, two], y, 1)
