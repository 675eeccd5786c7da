"""Builds against compilers that are slow, hang or crash."""

import os
import signal

import anyio
import pytest
import structlog

import aiogpu
from aiogpu import _testing
from tests.building.faults import (
    PATIENCE,
    Gate,
    alive,
    eventually,
    faulty_pool,
    fresh,
    several,
    store,
    stored,
)
from tests.conftest import SELECTORS
from tests.kernels import entry

# Builds are slow and know no event loop, so one loop will do.
pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

# For Vulkan, a source with several kernels is in Slang. A CUDA program is always one part.
several_kernels = pytest.mark.parametrize(
    "selector",
    [
        pytest.param(selector, id=name, marks=[pytest.mark.needs("slangpy")] * (name == "vulkan"))
        for name, selector in SELECTORS.items()
        if name != "cuda"
    ],
)

BOMB = (
    "typedef struct {} E0;\n"
    + "".join(f"typedef struct {{ E{i} a, b; }} E{i + 1};\n" for i in range(48))
    + "void take(E48 e) {}\nkernel void bomb(global int *x) { E48 e; take(e); }\n"
)


@pytest.fixture(scope="module", autouse=True)
def gate_path():
    with faulty_pool() as path:
        yield path


@pytest.fixture
def gate(gate_path):
    gate = Gate(gate_path)
    yield gate
    gate.close()


async def reached(gate):
    return await anyio.to_thread.run_sync(gate.wait)


async def ended(*pids):
    await anyio.to_thread.run_sync(eventually, lambda: not any(map(alive, pids)))


def gated(gpu, value):
    return store(gpu.backend, value, argument="fault_gate")


async def test_nothing_waits_for_a_compiler(gpu, gate):
    """No compiler can finish here, so any call that waited for one would never return."""
    out = await gpu.zeros(1, "i4")
    values = [fresh() for _ in range(20)]
    programs = [gpu.build(gated(gpu, value)) for value in values]
    held = await reached(gate)
    for program in programs:
        assert not program.done()
        assert program.status in ("pending", "running")
        assert repr(program)
        assert repr(program["store"])
    linked = gpu.link(gpu.compile(gated(gpu, fresh())))
    assert not linked.done()
    await out.fill(7)
    assert (await out.read())[0] == 7
    assert all(each.withdraw() for each in (linked, *programs))
    await ended(held.worker)


async def test_launches_go_on_during_a_build_and_wait_for_their_own(gpu, gate):
    ready, slow = fresh(), fresh()
    program = await gpu.build(store(gpu.backend, ready))
    building = gpu.build(gated(gpu, slow))
    out = await gpu.zeros(1, "i4")
    launch = building[entry(gpu.backend, "store")](1, out)
    held = await reached(gate)
    assert await stored(gpu, program) == ready
    assert not launch.done()
    held.release()
    assert (await out.read())[0] == slow


async def test_equal_builds_share_a_job_that_outlives_a_withdrawal(gpu, gate):
    value = fresh()
    first, second, third = (gpu.build(gated(gpu, value)) for _ in range(3))
    held = await reached(gate)
    # Builds are read in order, so once this one has failed the others have joined.
    with pytest.raises(aiogpu.BuildError):
        await gpu.build(store(gpu.backend, "undeclared"))
    assert _testing.build_workers(busy=True) == [held.worker]
    assert first.withdraw()
    with anyio.move_on_after(0) as scope:
        await second
    assert scope.cancelled_caught
    held.release()
    with anyio.fail_after(PATIENCE):  # a second compiler would stop at the gate
        assert [await stored(gpu, each) for each in (second, third)] == [value, value]
    with pytest.raises(aiogpu.WithdrawnError):
        await first


async def test_withdrawing_the_last_wish_stops_the_compiler(gpu, gate):
    program = gpu.build(store(gpu.backend, fresh(), argument="fault_hang"))
    held = await reached(gate)
    assert program.withdraw()
    assert program.status == "withdrawn"
    await ended(held.worker, held.child)


async def test_closing_stops_the_compiler(gpu, gate):
    other = await aiogpu.open(gpu.info)
    program = other.build(store(gpu.backend, fresh(), argument="fault_hang"))
    held = await reached(gate)
    await other.aclose()
    with pytest.raises((aiogpu.ClosedError, aiogpu.WithdrawnError)):
        await program
    await ended(held.worker, held.child)


async def test_a_link_keeps_the_compile_that_it_needs(gpu, gate):
    value = fresh()
    module = gpu.compile(gated(gpu, value))
    program = gpu.link(module)
    held = await reached(gate)
    assert not module.withdraw()
    held.release()
    if gpu.backend == "vulkan" or "Intel" in gpu.info.driver:
        # The pipeline; or the unit again, as Intel's objects lose their argument names.
        (await reached(gate)).release()
    assert await stored(gpu, program) == value


@several_kernels
async def test_a_kernel_is_ready_before_the_rest_of_its_program(gpu, gate):
    value = fresh()
    program = gpu.build(several(gpu.backend, {"fault_gate": 1, "quick": value}), split=True)
    held = await reached(gate)
    await program.quick
    assert await stored(gpu, program, "quick") == value
    assert not program.done()
    held.release()
    assert set((await program).kernels) == {"fault_gate", "quick"}


async def test_a_hung_compiler_is_stopped_at_the_timeout(gpu, gate):
    value = fresh()
    program = gpu.build(store(gpu.backend, fresh(), argument="fault_hang"), timeout=3)
    held = await reached(gate)
    assert await stored(gpu, gpu.build(store(gpu.backend, value))) == value
    with pytest.raises(aiogpu.BuildTimeoutError, match="after 3 s"):
        await program
    await ended(held.worker, held.child)


async def test_a_real_hang_is_narrowed_down_to_its_kernel(opencl_gpu):
    if "Portable Computing Language" not in opencl_gpu.info.driver:
        pytest.skip("no source is known to hang this driver's compiler")
    value = fresh()
    program = opencl_gpu.build(several("opencl", {"fine": value}) + BOMB, timeout=4)
    with pytest.raises(aiogpu.BuildTimeoutError, match="kernel 'bomb' of") as caught:
        await program
    assert "fine" not in str(caught.value)
    assert await stored(opencl_gpu, program, "fine") == value
    with pytest.raises(aiogpu.BuildTimeoutError):
        await program.bomb


@several_kernels
@pytest.mark.parametrize("split", [None, True])
async def test_a_crash_costs_its_kernel_alone(gpu, split):
    values = {"before": fresh(), "fault_crash": 0, "after": fresh()}
    program = gpu.build(several(gpu.backend, values), split=split)
    with pytest.raises(aiogpu.BuildError, match=r"crashed \(SIGSEGV\) on kernel 'fault_crash' of"):
        await program
    for name in ("before", "after"):
        assert await stored(gpu, program, name) == values[name]


@several_kernels
async def test_a_crash_fails_a_program_that_must_stay_whole(gpu):
    program = gpu.build(several(gpu.backend, {"fine": fresh(), "fault_crash": 0}), split=False)
    with pytest.raises(aiogpu.BuildError, match="crashed") as caught:
        await program.fine
    assert "last words" in caught.value.log
    with pytest.raises(aiogpu.BuildError, match="crashed"):
        await program


@pytest.mark.parametrize("split", [None, True])
async def test_a_crash_fails_the_whole_of_a_cuda_program(cuda_gpu, split):
    program = cuda_gpu.build(several("cuda", {"fine": fresh(), "fault_crash": 0}), split=split)
    with pytest.raises(aiogpu.BuildError, match=r"crashed \(SIGSEGV\)") as caught:
        await program.fine
    assert "last words" in caught.value.log
    with pytest.raises(aiogpu.BuildError, match="crashed"):
        await program


async def test_a_killed_worker_fails_its_build_and_is_logged(gpu, gate, logs):
    with structlog.contextvars.bound_contextvars(request="r-17"):
        program = gpu.build(gated(gpu, fresh()))
    held = await reached(gate)
    os.kill(held.worker, signal.SIGKILL)
    with pytest.raises(aiogpu.BuildError, match="was killed"):
        await program
    (death,) = (event for event in logs if event["event"] == "build worker died")
    assert (death["request"], death["pid"]) == ("r-17", held.worker)
    value = fresh()
    assert await stored(gpu, gpu.build(store(gpu.backend, value))) == value
