"""The pool with real workers, driven without a builder."""

import os
import signal
import sys
import threading
from dataclasses import replace

import pytest

from aiogpu._backends.discovery import select
from aiogpu._building import pool as pool_module
from aiogpu._building.bundle import Bundle, File, pack_bundles
from aiogpu._building.flows import Promise
from aiogpu._building.grouping import group
from aiogpu._building.pool import WorkerLostError, machine_size, shared_pool
from aiogpu._errors import BuildError
from tests.building.faults import PATIENCE, Gate, alive, eventually, faulty_pool
from tests.building.test_flows import wait


@pytest.fixture(scope="module")
def target():
    return select("vulkan")._target


@pytest.fixture
def gate():
    with faulty_pool(1) as path:
        gate = Gate(path)
        yield gate
        gate.close()


@pytest.fixture
def ask(target, gate):
    def ask(word="", timeout=PATIENCE, target=target, **options):
        text = f"#version 450\nvoid main() {{}} // {word}\n"
        request = pack_bundles([Bundle("glsl", (File("<source>", text.encode()),))], do="compile")
        return shared_pool().submit(target, request, timeout, **options)

    return ask


def test_workers_come_on_demand_and_go_when_idle(ask, gate, monkeypatch):
    monkeypatch.setattr(pool_module, "IDLE_SECONDS", 0.05)
    before = set(threading.enumerate())
    assert shared_pool().pids() == []
    reply = ask("fault_gate")
    held = gate.wait()
    assert shared_pool().pids() == [held.worker]
    assert os.getsid(held.worker) != os.getsid(0)  # so the terminal's Ctrl-C misses it
    held.release()
    wait(reply)
    eventually(lambda: set(threading.enumerate()) <= before)
    assert not alive(held.worker)
    assert not os.path.exists(held.scratch)


def test_urgent_work_gets_a_spare_worker_that_other_work_does_not(ask, gate, monkeypatch):
    monkeypatch.setattr(pool_module, "SLOW_SECONDS", 1000)
    first = ask("fault_gate")
    held = gate.wait()
    second = ask("fault_gate")
    for _ in range(2):
        reply = ask(urgent=(urgent := Promise()))
        urgent.resolve(None)
        wait(reply)
    assert shared_pool().pids(busy=True) == [held.worker]
    held.release()
    gate.wait().release()
    wait(first)
    wait(second)


def test_waiting_for_a_worker_is_not_timed(ask, gate, monkeypatch):
    monkeypatch.setattr(pool_module, "SLOW_SECONDS", 1000)
    wait(ask())
    first, second = ask("fault_hang", 3), ask("", 2.5)
    with pytest.raises(WorkerLostError) as lost:
        wait(first)
    assert lost.value.timed_out
    assert len(wait(second).blobs) == 2
    held = gate.wait()
    assert not alive(held.worker)
    eventually(lambda: not alive(held.child))


def test_a_hung_compiler_does_not_keep_others_waiting(ask, gate, monkeypatch):
    monkeypatch.setattr(pool_module, "SLOW_SECONDS", 0.05)
    hung = ask("fault_hang")
    held = gate.wait()
    wait(ask())
    assert not hung.done
    hung.cancel()
    eventually(lambda: not alive(held.worker) and not alive(held.child))


def test_a_crash_tells_the_signal_and_the_last_output(ask):
    wait(ask("fault_noise"))
    with pytest.raises(WorkerLostError) as lost:
        wait(ask("fault_crash"))
    assert (lost.value.ending, lost.value.output) == ("SIGSEGV", "last words")


def test_a_worker_that_died_while_idle_is_no_fault_of_the_next_request(ask):
    wait(ask())
    (pid,) = shared_pool().pids()
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not alive(pid))
    wait(ask())
    assert shared_pool().started == 2


def test_a_small_build_overtakes_a_big_one_and_withdrawn_work_never_starts(ask, gate, monkeypatch):
    monkeypatch.setattr(pool_module, "SLOW_SECONDS", 1000)
    ask("fault_gate")
    held, order = gate.wait(), []
    big = [ask(started=lambda i=i: order.append(i), rank=i) for i in range(3)]
    ask(started=lambda: order.append("withdrawn")).cancel()
    ask(started=lambda: order.append("small"))
    held.release()
    wait(big[-1])
    assert order == [0, "small", 1, 2]


def test_a_trickle_of_requests_keeps_to_one_worker(ask, gate):
    pool = shared_pool()
    pool.size = 2
    replies = [ask("fault_gate") for _ in range(2)]
    for held in [gate.wait() for _ in replies]:
        held.release()
    used = set()
    for _ in range(3):
        eventually(lambda: [len(each.idle) for each in pool._queues.values()] == [2])
        ask("fault_gate")
        used.add((held := gate.wait()).worker)
        held.release()
    assert len(used) == 1


def test_a_worker_that_cannot_start_fails_the_requests(ask, target, monkeypatch):
    with pytest.raises(BuildError, match="can't find absent"):
        wait(ask(target=replace(target, backend="opencl", address=(0, 0), name="absent")))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/nonexistent/python")
        with pytest.raises(BuildError, match=r"can't start.*No such file"):
            wait(ask())
    wait(ask())


def test_a_pool_that_cannot_grow_makes_do(ask, gate, monkeypatch):
    monkeypatch.setattr(pool_module, "SLOW_SECONDS", 1000)
    pool = shared_pool()
    pool.size = 2
    ask("fault_gate")
    held = gate.wait()
    monkeypatch.setattr(sys, "executable", "/nonexistent/python")
    reply = ask()
    eventually(lambda: pool.started == 2 and len(pool._workers()) == 1)
    held.release()
    wait(reply)
    assert pool.started == 2


def test_noise_reaches_neither_the_protocol_nor_the_terminal(ask, tmp_path, monkeypatch, capfd):
    (tmp_path / "sitecustomize.py").write_text("print('hello from site', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert len(wait(ask("fault_noise")).blobs) == 2
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("backend", ["opencl", "vulkan"])
def test_a_worker_imports_nothing_of_the_runtime(backend, ask, gate, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    monkeypatch.setattr(pool_module.Process, "send", spy := Spy())
    request = pack_bundles([Bundle(backend, (File("<source>", b"?"),))], do="compile")
    with pytest.raises(Exception, match=r"did not build|Vulkan builds"):
        wait(shared_pool().submit(select(backend)._target, request, PATIENCE))
    assert "aiogpu._building.worker" in spy.output
    assert not any(name in spy.output for name in ("anyio", "structlog", "aiogpu._engine"))


class Spy:
    """Reads a worker's output before each request, as the worker then erases it."""

    output = ""
    send = staticmethod(pool_module.Process.send)

    def __get__(self, process, _):
        def send(message):
            with open(f"{process._scratch}/output") as file:
                self.output += file.read()
            self.send(process, message)

        return send


def test_the_size_follows_the_cores_that_we_may_use(monkeypatch):
    monkeypatch.delenv("AIOGPU_BUILD_WORKERS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert machine_size() == 1
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(200)))
    assert machine_size() <= 16
    monkeypatch.setenv("AIOGPU_BUILD_WORKERS", "3")
    assert machine_size() == 3


def test_groups():
    assert group(3, True, "cpu", 2) == [[0], [1], [2]]
    assert group(3, False, "gpu", 12) == group(3, None, "cpu", 2) == [[0, 1, 2]]
    assert [len(each) for each in group(9, None, "cpu", 2)] == [4, 5]
    assert len(group(32, None, "gpu", 12)) == 32
    many = group(1000, None, "gpu", 12)
    assert len(many) == 36
    assert [unit for each in many for unit in each] == list(range(1000))
