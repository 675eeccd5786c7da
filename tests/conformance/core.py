"""What the tests of the core share."""

import os
import subprocess
import sys
import textwrap

import anyio
import numpy as np
import pytest

import aiogpu
from aiogpu import _testing
from tests import kernels

# For tests in which the loop plays no part.
one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])

SMALL = 256  # elements of four bytes: staged on the loop
LARGE = 300_000  # moved in pieces by threads
both_sizes = pytest.mark.parametrize("n", [SMALL, LARGE], ids=["small", "large"])

frozen = _testing.hold_completions  # submitted work seems not to end, however quick the device is


def overriding(**overrides):
    """Marks a test whose device is opened under `_testing.overridden`."""
    return pytest.mark.parametrize("overrides", [overrides], ids=["-".join(overrides)])


async def settle(gpu):
    """Returns once the work that is free to run has had every chance to."""
    async with gpu.stream(priority=-1000):
        scratch = await gpu.empty(1, "u1")
        for _ in range(2):
            await scratch.fill(0)
            while _testing.is_catching_up(gpu):  # for many turns, on a busy machine
                await scratch.fill(0)


async def holds(buffer, value):
    return bool(np.all(await buffer.read() == value))


def other_backend(gpu):
    return "vulkan" if gpu.backend == "opencl" else "opencl"


def failing(gpu, y):
    """Queues a launch that is to write `y`, and whose task fails with an `ArgumentError`."""
    # A build ends on a later turn of the loop at the soonest, even when it is cached.
    return kernels.unbuilt(gpu, "add")(y.size, y, "not a number", y.size)


def has_command_buffers(gpu):
    return gpu.backend != "opencl" or "cl_khr_command_buffer" in gpu.info.features


class GatedStreams:
    """Streams beside the caller's own, all behind one gate. Leaving opens it and waits."""

    def __init__(self, gpu):
        self._gpu = gpu
        self._leave = anyio.Event()
        self.gate = aiogpu.Gate()

    async def __aenter__(self):
        self._group = await anyio.create_task_group().__aenter__()
        return self

    async def __aexit__(self, *error):
        self.gate.open()
        self._leave.set()
        # Not told of the body's exception, so that it isn't wrapped in a group.
        await self._group.__aexit__(None, None, None)

    async def queue(self, work, priority=0):
        """Calls `work` in a new stream behind the gate, and returns its result."""

        async def run(task_status):
            async with self._gpu.stream(priority) as stream:
                stream.after(self.gate)
                task_status.started(work())
                await self._leave.wait()

        return await self._group.start(run)


def python(script, **environment):
    """What a script prints in a new interpreter."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
