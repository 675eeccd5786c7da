"""Kernels that are waited for are built first. The others can't be built here until let go."""

import anyio
import pytest

import aiogpu
from aiogpu import _testing
from tests.building.faults import PATIENCE, Gate, eventually, faulty_pool, fresh, several, stored
from tests.conftest import SELECTORS

# Builds are slow and know no event loop, so one loop will do.
pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

several_kernels = pytest.mark.parametrize(
    "selector",
    [
        pytest.param(selector, id=name, marks=[pytest.mark.needs("slangpy")] * (name == "vulkan"))
        for name, selector in SELECTORS.items()
        if name != "cuda"  # where a program is one part
    ],
)

NAMES = ["fault_late", *(f"k{n}" for n in range(9)), "last"]
STAMP = "#define K(name, n) kernel void name(global int *x) { x[0] = n; }\n"


@pytest.fixture(scope="module", autouse=True)
def gate_path():
    with faulty_pool(1) as path:
        yield path


@pytest.fixture
def gate(gate_path):
    gate = Gate(gate_path)
    yield gate
    gate.close()


@pytest.fixture
def values():
    return {name: fresh() for name in NAMES}


async def reached(gate):
    return await anyio.to_thread.run_sync(gate.wait)


async def comes_first(gpu, gate, program, values, *names):
    """The kernels give their results while the rest is held, and then the rest does."""
    with anyio.fail_after(PATIENCE):
        outs = {name: await gpu.zeros(1, "i4") for name in names}
        for name, out in outs.items():
            program[name](1, out)
        assert [(await out.read())[0] for out in outs.values()] == [values[n] for n in names]
        assert "fault_late" not in program
        (await reached(gate)).release()
        assert set((await program).kernels) == set(values)
    assert await stored(gpu, program, names[0]) == values[names[0]]


@several_kernels
async def test_launched_kernels_come_first_and_the_whole_is_cached(gpu, gate, values):
    source = several(gpu.backend, values)
    await comes_first(gpu, gate, gpu.build(source), values, "last", "k3")
    with _testing.build_requests() as requests:
        assert await stored(gpu, gpu.build(source), "last") == values["last"]
    assert requests == []


@several_kernels
async def test_a_kernel_that_is_wanted_in_the_middle_of_a_build(gpu, gate, values):
    program = gpu.build(several(gpu.backend, values))
    held = await reached(gate)
    with anyio.fail_after(PATIENCE):
        await program.last
    assert "last" in program and "fault_late" not in program
    held.release()
    await program


@several_kernels
async def test_the_part_that_is_wanted_passes_the_others(gpu, gate):
    values = {f"fault_late{n}": fresh() for n in range(4)} | {"last": fresh()}
    program = gpu.build(several(gpu.backend, values), split=True)
    with anyio.fail_after(PATIENCE):
        assert await stored(gpu, program, "last") == values["last"]
    assert list(program.kernels) == ["last"]
    for _ in range(4):
        (await reached(gate)).release()
    await program


@pytest.mark.parametrize("split", [None, True])
async def test_a_cuda_program_is_one_part_whichever_kernel_is_wanted(cuda_gpu, values, split):
    with _testing.build_requests() as requests:
        program = cuda_gpu.build(several("cuda", values), split=split)
        assert await stored(cuda_gpu, program, "last") == values["last"]
        assert set(program.kernels) == set(values)
        await program
    assert requests == ["build"]


@pytest.mark.parametrize("form", ["one macro", "header", "unreadable", "linked"])
async def test_a_source_that_cannot_be_split(opencl_gpu, gate, values, form):
    gpu = opencl_gpu
    if "Portable Computing Language" not in gpu.info.driver:
        pytest.skip("only PoCL is made to skip kernels")
    kernels = " ".join(f"K({name}, {value})" for name, value in values.items())
    if form == "one macro":
        program = gpu.build(f"{STAMP}#define ALL {kernels}\nALL\n")
    elif form == "header":
        program = gpu.build('#include "all.h"', headers={"all.h": STAMP + kernels})
    elif form == "unreadable":
        program = gpu.build(f"#define BEGIN {{\nvoid f(void) BEGIN }}\n{STAMP}{kernels}")
    else:
        main = several(
            "opencl", {n: f"same({v})" for n, v in values.items()}, head="int same(int);"
        )
        program = gpu.link(gpu.compile(main), gpu.compile("int same(int n) { return n; }"))
    await comes_first(gpu, gate, program, values, "last")


async def test_an_early_kernel_is_cached_though_its_build_never_ends(opencl_gpu, gate, values):
    if opencl_gpu.info.kind != "cpu":  # where parts are smaller, and a small one needs no excerpt
        values = {"fault_late": 0} | {f"more{n}": fresh() for n in range(20)} | values
    source = several("opencl", values)
    for excerpts in (1, 0):
        with _testing.build_requests() as requests, anyio.fail_after(PATIENCE):
            program = opencl_gpu.build(source)
            assert await stored(opencl_gpu, program, "last") == values["last"]
            await reached(gate)
        assert requests.count("excerpt") == excerpts
        assert program.withdraw()
        await anyio.to_thread.run_sync(eventually, lambda: not _testing.build_workers(busy=True))


async def test_a_wanted_kernel_that_fails_or_is_missing_says_so(opencl_gpu, values):
    del values["fault_late"]
    program = opencl_gpu.build(several("opencl", values | {"last": "undeclared"}))
    with pytest.raises(aiogpu.BuildError, match="undeclared"):
        await program.last
    with pytest.raises(aiogpu.Error, match="no kernel 'misspelt'"):
        await opencl_gpu.build(several("opencl", values)).misspelt
