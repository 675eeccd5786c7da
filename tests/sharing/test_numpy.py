"""What is particular to calls of NumPy, which go through the host."""

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from tests.conformance.core import holds, one_loop
from tests.sharing.calls import on

pytestmark = [pytest.mark.anyio, one_loop, on("numpy")]


async def test_a_readonly_buffer_is_a_readonly_array(gpu):
    y = await gpu.zeros(4, "i4")
    with pytest.raises(ValueError, match="read-only"):
        await gpu.foreign(lambda y: y.fill(1), "numpy")(y.readonly())
    assert await holds(y, 0)


async def test_records_and_several_pieces(gpu):
    def work(bodies):
        bodies["mass"] *= 2

    host = np.zeros(1_500_000, [("mass", "f8"), ("tag", "u1", 3)])
    host["mass"], host["tag"] = np.arange(host.size), 9
    bodies = await gpu.array(host)
    gpu.foreign(work, "numpy")(bodies[1:-1])
    host["mass"][1:-1] *= 2
    assert (await bodies.read()).tobytes() == host.tobytes()


async def test_a_result_is_as_it_was_when_the_function_returned(gpu):
    scratch = np.zeros(4, "i4")
    count = gpu.foreign(lambda y: np.add(scratch, 1, out=scratch), "numpy")
    y = await gpu.zeros(1, "i4")
    tasks = [count(y) for _ in range(3)]
    await gpu.fence()
    assert [(await (await task).read())[0] for task in tasks] == [1, 2, 3]


async def test_what_no_buffer_can_hold_stays_as_it_is(gpu):
    x = await gpu.array(np.arange(6, dtype="i4").reshape(2, 3))
    work = gpu.foreign(lambda x: (x.T, x.sum(), np.array(["a", "b"])), "numpy")
    transposed, total, names = await work(x)
    assert_array_equal(await transposed.read(), np.arange(6).reshape(2, 3).T)
    assert total == 15 and names.tolist() == ["a", "b"]


async def test_all_who_await_get_the_same_buffers(gpu):
    async def wait():
        results.append(await task)

    task, results = gpu.foreign(np.ones, "numpy")(1 << 20), []
    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(wait)
    assert results[0] is results[1] is results[2] and await holds(results[0], 1)


async def test_a_result_may_need_the_memory_of_its_arguments(selector):
    async with aiogpu.open(selector, memory_limit=1 << 20) as gpu:
        y = await gpu.foreign(lambda x: x + 1, "numpy")(await gpu.zeros(1 << 20, "u1"))
        assert await holds(y, 1)


async def test_containers_without_buffers_stay_the_same_objects(gpu):
    ring = [1]
    ring.append(ring)
    assert await gpu.foreign(lambda given: given, "numpy")(ring) is ring
