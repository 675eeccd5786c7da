"""The random programs of the model, from several threads and loops at once on one device."""

import contextlib
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import aiogpu
from aiogpu import blocking
from tests import kernels
from tests.conformance.test_model import SEEDS, Run
from tests.conftest import LOOPS


class Beside(Run):
    async def catch_up(self):
        """A fence would wait for the other threads' gates."""
        while self.gates:
            self.gates.pop().open()
        for _, task in self.history[-3:]:
            if task is not None and task.status != "withdrawn":
                with contextlib.suppress(aiogpu.WithdrawnError):  # its stream may be aborting
                    await task


@pytest.fixture(autouse=True)
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(2e-5)
    yield
    sys.setswitchinterval(usual)


def on_every_loop(pool, function):
    options = [loop.values[0] for loop in LOOPS]
    return [
        pool.submit(anyio.run, function, index, backend=name, backend_options=own)
        for index, (name, own) in enumerate(options)
    ]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_each_thread_sees_its_own_order_and_the_order_of_their_calls(selector, seed):
    gpu = blocking(aiogpu.open(selector))
    blend, x = blocking(kernels.kernel(gpu, "blend")), blocking(gpu.zeros(64, "u4"))
    shared, in_turn, salts = blocking(gpu.zeros(64, "u4")), threading.Lock(), []

    async def own_program(index):
        async with anyio.create_task_group() as group:
            run = Beside(gpu, f"{seed} {index}", group)
            await run.prepare()
            await run.go()
        return run

    async def request(salt):
        """One launch on the shared buffer, and a private copy of what that then holds."""
        async with gpu.stream(priority=salt % 3):
            copy = await gpu.empty(64, "u4")
            with in_turn:
                blend(64, x, shared, salt, 64)
                copy.copy_from(shared)
                salts.append(salt)
                count = len(salts)
            return count, await copy.read()

    async def requests(index):
        numbers = random.Random(f"{seed} {index}")
        return [await request(numbers.randrange(1000)) for _ in range(100)]

    def plain_requests():
        return [blocking(request(salt)) for salt in range(100)]

    with ThreadPoolExecutor(2 * len(LOOPS) + 2) as pool:
        programs, clients = on_every_loop(pool, own_program), on_every_loop(pool, requests)
        clients += [pool.submit(plain_requests) for _ in range(2)]
    blocking(gpu.aclose())
    for program in programs:
        program.result().check()
        assert program.result().reads >= 5
    expected = [0]
    for salt in salts:
        expected.append((expected[-1] * 31 + salt) % 2**32)
    for count, values in (pair for client in clients for pair in client.result()):
        assert np.all(values == expected[count])
    statistics = gpu.statistics()
    assert (statistics.queued, statistics.in_flight) == (0, 0)
