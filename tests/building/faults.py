"""Sources and faulty compilers for tests of builds.

In a faulty worker, a kernel or argument with one of these names sets off the fault:
`fault_gate` waits until the test lets it go, `fault_hang` never returns, `fault_crash` is a
segmentation fault, and `fault_noise` prints. `fault_late` is a gate too, but only where a kernel
of that name gets its code.
"""

import contextlib
import itertools
import os
import socket
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from aiogpu._building import pool, process

FAULTY_BOOT = str(Path(__file__).with_name("faulty_boot.py"))
REAL_BOOT = process._BOOT
PATIENCE = 120

_values = itertools.count(os.getpid() % 200_000 * 10_000)  # parallel runners share a cache


def fresh():
    """A number that makes a source unlike any other of this run."""
    return next(_values)


def store(backend, value, *, argument="x", head=""):
    """A program with one kernel, which stores `value` in its buffer of ints."""
    if backend == "opencl":
        return f"{head}\nkernel void store(global int *{argument}) {{ {argument}[0] = {value}; }}\n"
    if backend == "cuda":
        return f"{head}\n__global__ void store(int *{argument}) {{ {argument}[0] = {value}; }}\n"
    return (
        f"#version 450\n{head}\nlayout(local_size_x = 1) in;\n"
        f"layout(binding = 0) buffer Out {{ int {argument}[]; }};\n"
        f"void main() {{ {argument}[0] = {value}; }}\n"
    )


def several(backend, values, *, head=""):
    """A program with a kernel for each name, which stores its value."""
    if backend == "opencl":
        kernel = "kernel void {}(global int *x) {{ x[0] = {}; }}\n"
    elif backend == "cuda":
        kernel = "__global__ void {}(int *x) {{ x[0] = {}; }}\n"
    else:
        kernel = (
            '[shader("compute")] [numthreads(1, 1, 1)] '
            "void {}(RWStructuredBuffer<int> x) {{ x[0] = {}; }}\n"
        )
    return f"{head}\n" + "".join(kernel.format(*pair) for pair in values.items())


async def stored(gpu, program, name=None):
    """What the kernel of `store`, or one of `several`, stores."""
    out = await gpu.zeros(1, "i4")
    await program[name or ("main" if gpu.backend == "vulkan" else "store")](1, out)
    return (await out.read())[0]


@dataclass
class Held:
    """A compiler that has reached its gate."""

    connection: socket.socket
    worker: int
    child: int  # of a hung compiler
    scratch: str

    def release(self):
        self.connection.close()


class Gate:
    def __init__(self, path):
        self.path = path
        self._held = []
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(PATIENCE)
        self._socket.bind(path)
        self._socket.listen(64)

    def wait(self):
        """Blocks until a compiler reaches `fault_gate` or `fault_hang`."""
        connection, _ = self._socket.accept()
        worker, child, scratch = connection.recv(4096).decode().split(" ", 2)
        self._held.append(Held(connection, int(worker), int(child), scratch))
        return self._held[-1]

    def close(self):
        for held in self._held:
            held.release()
        self._socket.close()
        os.unlink(self.path)


@contextlib.contextmanager
def faulty_pool(size=2):
    """Puts a pool of faulty workers in place of the process's own. Gives the gate's path."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        own = pool.WorkerPool(size)
        patch.setenv("FAULT_GATE", f"{folder}/gate")
        patch.setenv("REAL_BOOT", REAL_BOOT)
        patch.setattr(process, "_BOOT", FAULTY_BOOT)
        patch.setattr(pool, "_pool", own)
        try:
            yield f"{folder}/gate"
        finally:
            own.close()


def alive(pid):
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return False
    return state not in "ZX"


def eventually(condition):
    """For what sends no signal, such as the end of another's process."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
