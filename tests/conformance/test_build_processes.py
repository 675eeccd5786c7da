"""Builds from whole processes: how they start workers, and that they leave none behind."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import aiogpu
from tests.building.faults import (
    FAULTY_BOOT,
    REAL_BOOT,
    Gate,
    alive,
    eventually,
    faulty_pool,
    fresh,
    store,
)

pytestmark = pytest.mark.processes

# No `if __name__ == "__main__"`: a worker that imported this would print twice.
SCRIPT = """
import asyncio, json, os, aiogpu
from aiogpu import _testing
print("imported", flush=True)
if "BOOT" in os.environ:
    _testing.start_workers_with(os.environ["BOOT"])

async def main():
    async with aiogpu.open(os.environ["SELECTOR"]) as gpu:
        program = await gpu.build(os.environ["SOURCE"])
        out = await gpu.zeros(1, "i4")
        next(iter(program.kernels.values()))(1, out)
        value = int((await out.read())[0])
    print(json.dumps([value, program.cached, _testing.build_workers()]), flush=True)

asyncio.run(main())
"""


@pytest.fixture
def backend(selector):
    return selector.partition(":")[0]


@pytest.fixture
def start(selector, tmp_path):
    started = []

    def start(source, *, script=SCRIPT, arguments=None, **environment):
        path = tmp_path / f"script{len(started)}.py"  # an earlier process may be reading its own
        path.write_text(script)
        (tmp_path / "tmp é").mkdir(exist_ok=True)
        environment |= {
            "SELECTOR": selector,
            "SOURCE": source,
            "AIOGPU_CACHE_DIR": str(tmp_path / "cache"),
            "TMPDIR": str(tmp_path / "tmp é"),
            "PYTHONPATH": os.pathsep.join([str(Path(aiogpu.__file__).parents[1]), *sys.path]),
        }
        started.append(
            subprocess.Popen(
                [sys.executable, "-W", "error::ResourceWarning", *(arguments or [path.name])],
                cwd=tmp_path,
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def gate():
    with faulty_pool() as path:
        gate = Gate(path)
        yield gate
        gate.close()


def result(process, typed=None):
    output, errors = process.communicate(typed)
    assert process.returncode == 0, errors
    assert typed or "Warning" not in errors, errors
    imported, report = output.splitlines()
    assert imported == "imported"
    return json.loads(report)


def test_a_script_with_no_guard_and_then_a_hit_with_no_worker(backend, start, tmp_path):
    value = fresh()
    found, cached, workers = result(start(store(backend, value)))
    assert (found, cached, len(workers)) == (value, False, 1)
    eventually(lambda: not alive(workers[0]))
    assert list((tmp_path / "tmp é").glob("aiogpu-*")) == []
    assert result(start(store(backend, value))) == [value, True, []]


def test_a_repl(backend, start):
    value = fresh()
    assert result(start(store(backend, value), arguments=["-i", "-q"]), SCRIPT)[0] == value


def test_many_processes_share_a_cache(backend, start):
    value = fresh()
    racers = [start(store(backend, value)) for _ in range(3)]
    assert [result(racer)[0] for racer in racers] == [value] * 3
    assert result(start(store(backend, value))) == [value, True, []]


def test_a_hung_compiler_dies_with_its_parent(backend, start, gate):
    parent = start(store(backend, fresh(), argument="fault_hang"), BOOT=FAULTY_BOOT)
    held = gate.wait()
    parent.kill()
    eventually(lambda: not (alive(held.worker) or alive(held.child)))
    assert not os.path.exists(held.scratch)


# It ends at once, as an idle worker could wait for ever beside other tests.
POLICY_BOOT = """
import os, runpy
runpy.run_path(os.environ["REAL_BOOT"])["prepare"]()
print("policies", os.sched_getscheduler(os.getppid()), os.sched_getscheduler(0), flush=True)
os._exit(1)
"""


@pytest.mark.parametrize("setting", ["1", "0"])
def test_workers_can_be_kept_to_idle_cores(backend, start, tmp_path, setting):
    (boot := tmp_path / "boot.py").write_text(POLICY_BOOT)
    parent = start(
        store(backend, fresh()), BOOT=str(boot), REAL_BOOT=REAL_BOOT, AIOGPU_BUILD_IDLE=setting
    )
    own = os.sched_getscheduler(0)
    assert f"policies {own} {os.SCHED_IDLE if setting == '1' else own}" in parent.communicate()[1]


def test_ctrl_c_does_not_reach_a_worker(backend, start, gate):
    script = "import signal; signal.signal(signal.SIGINT, lambda *_: None)\n" + SCRIPT
    value = fresh()
    parent = start(store(backend, value, argument="fault_gate"), script=script, BOOT=FAULTY_BOOT)
    held = gate.wait()
    os.killpg(parent.pid, signal.SIGINT)
    held.release()
    found, _, workers = result(parent)
    assert (found, workers) == (value, [held.worker])


UNFINISHED = """
import asyncio, os, sys, aiogpu
from aiogpu import _testing
_testing.start_workers_with(os.environ["BOOT"])
async def main():
    global gpu, program
    gpu = await aiogpu.open(os.environ["SELECTOR"])
    program = gpu.build(os.environ["SOURCE"])
    await asyncio.to_thread(input)
    if not os.fork():
        os._exit(len(_testing.build_workers()))
    print(os.wait()[1], len(_testing.build_workers(busy=True)))
asyncio.run(main())
"""


def test_a_fork_and_an_exit_in_the_middle_of_a_build(backend, start, gate):
    source = store(backend, fresh(), argument="fault_hang")
    parent = start(source, script=UNFINISHED, BOOT=FAULTY_BOOT)
    held = gate.wait()
    output, errors = parent.communicate("\n", timeout=60)
    assert (parent.returncode, output) == (0, "0 1\n"), errors
    assert "subprocess" not in errors
    eventually(lambda: not (alive(held.worker) or alive(held.child)))
