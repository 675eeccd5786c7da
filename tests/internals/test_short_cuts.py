"""What is done only for speed, and which nothing else would miss."""

import asyncio

import anyio
import pytest

import aiogpu
from aiogpu import _testing
from aiogpu._backends.cuda import backend as cuda
from aiogpu._backends.opencl import backend as opencl
from aiogpu._backends.vulkan import backend as vulkan
from aiogpu._loops.loops import current_loop
from tests.conformance.core import holds, one_loop, overriding
from tests.kernels import kernel, until

pytestmark = [pytest.mark.anyio, one_loop]


@overriding(instant=True)
async def test_a_lone_request_ends_without_the_loop_turning(gpu):
    y, turns = await gpu.zeros(64, "i4"), []
    for _ in range(50):  # a turn that the machine has made long gets no more of it
        await gpu.fence()
        await asyncio.sleep(0.001)
        handle = asyncio.get_running_loop().call_soon(turns.append, 1)
        turns.clear()
        await y.fill(1)
        handle.cancel()
        if not turns:
            break
    assert not turns


async def test_a_long_run_starts_before_its_turn_ends(gpu):
    y = await gpu.empty(64, "i4")
    tasks = [y.fill(value) for value in range(200)]
    assert tasks[0].status != "pending" and tasks[-1].status == "pending"


async def test_vulkan_begins_the_next_command_buffer_while_it_is_idle(tap, vulkan_gpu):
    y = await vulkan_gpu.empty(64, "i4")
    for count in range(1, 4):
        await y.fill(count)
        await until(lambda count=count: tap.calls["vkBeginCommandBuffer"] == count + 1)
    assert await holds(y, 3)


async def test_long_independent_kernels_get_a_queue_each(tap, opencl_gpu):
    gpu = opencl_gpu
    if not gpu._engine.core.player.shares_allocations:
        return
    spin, buffers = await kernel(gpu, "spin"), [await gpu.zeros(1, "u4") for _ in range(4)]
    for _ in range(3):
        await spin(1, buffers[0], 300)
    before = tap.calls["clCreateCommandQueue"]
    with _testing.hold_completions(gpu):
        tasks = [spin(1, buffer, 300) for buffer in buffers]
        await until(lambda: tap.calls["clCreateCommandQueue"] == before + 3)
    await tasks[-1]
    assert len({int((await buffer.read())[0]) for buffer in buffers[1:]}) == 1


async def test_a_sleeping_loop_is_woken_to_poll_for_work_that_is_about_to_end(
    selector, anyio_backend, monkeypatch
):
    for module in (opencl, vulkan, cuda):
        monkeypatch.setattr(module, "must_share_cores", lambda info: False)
    loop, woken = current_loop(), []
    real = loop.from_thread
    monkeypatch.setattr(loop, "from_thread", lambda *call: woken.extend(call) or real(*call))
    async with aiogpu.open(selector) as gpu:
        spin, y, rounds = await kernel(gpu, "spin"), await gpu.zeros(1, "u4"), 100
        with anyio.move_on_after(60):
            while gpu._engine.pump.wake not in woken:  # its end can't be foreseen every time
                began = anyio.current_time()
                await spin(1, y, rounds)
                # Too long to be polled for from the start, and short enough to be foreseen.
                seconds = anyio.current_time() - began
                rounds += rounds * (seconds < 0.003) - rounds // 2 * (seconds > 0.015)
        assert gpu._engine.pump.wake in woken
