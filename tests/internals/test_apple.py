"""What Apple's OpenCL and MoltenVK need, on the drivers at hand, made to fail as those do."""

import ctypes
import dataclasses
import struct

import anyio
import numpy as np
import pytest

import aiogpu
from aiogpu._backends.opencl import context, devices
from aiogpu._backends.opencl.quirks import quirks_of
from aiogpu._core.core import SMALL_TRANSFER as SMALL
from aiogpu._testing import Calls
from tests.conformance.core import holds, one_loop
from tests.conftest import SELECTORS
from tests.kernels import kernel, until

pytestmark = [pytest.mark.anyio, one_loop]
INVALID_OPERATION = -59
APPLE = quirks_of("Apple")


@pytest.fixture
async def apple(anyio_backend, monkeypatch, hooks):
    def quirks(platform):
        own = quirks_of(platform)
        return dataclasses.replace(own, fills_fail=APPLE.fills_fail, prefers_command_buffers=True)

    monkeypatch.setattr(context, "quirks_of", quirks)
    monkeypatch.setattr(devices, "quirks_of", lambda platform: APPLE)
    async with aiogpu.open(SELECTORS["opencl"]) as gpu:
        hooks["clEnqueueFillBuffer"] = lambda *_: INVALID_OPERATION
        if gpu.info.kind == "cpu":
            hooks["clCreateProgramWithBinary"] = lambda *_: pytest.fail("a binary")
        yield gpu


@pytest.fixture
def copies(hooks):
    """Source offset, target offset and size of each region that is copied."""

    def note(copy, commands, source, target, count, where):
        regions.extend(struct.iter_unpack("3Q", ctypes.string_at(where, 24 * (count & 0xFFFFFFFF))))
        copy(commands, source, target, count, where)

    regions, hooks["vkCmdCopyBuffer"] = [], note
    return regions


def odd_bytes(regions):
    """The most that MoltenVK would copy one by one."""
    return max((size for source, to, size in regions if (source | to | size) % 4), default=0)


async def fills_like_numpy(gpu, width, count):
    values = np.zeros(count + 2, [("bytes", "u1", (width,))])
    buffer = await gpu.zeros(values.shape, values.dtype)
    values[1:-1] = pattern = (np.arange(width) % 255 + 1,)
    buffer[1:-1].fill(pattern)
    return (await buffer.read()).tobytes() == values.tobytes()


@pytest.mark.backends("opencl")
async def test_fills_do_without_the_drivers_own(apple):
    for width, count in [(1, 1), (1, 10_001), (3, 5000), (4, 1024), (24, 999), (4095, 3)]:
        assert await fills_like_numpy(apple, width, count)


@pytest.mark.backends("opencl")
async def test_a_graph_does_without_the_drivers_fill_too(apple):
    add, y = await kernel(apple, "add"), await apple.empty(5000, "i4")
    with apple.record() as graph:
        y.fill(40)
        add(5000, y, 2, 5000)
    for _ in range(2):
        await graph.replay()
        assert await holds(y, 42)


@pytest.mark.parametrize("header", ['"answer.h"', "NAME"])
@pytest.mark.backends("opencl")
async def test_programs_load_from_source_when_built_and_when_cached(apple, tmp_path, header):
    (tmp_path / "answer.h").write_text("#define ANSWER (40 + MORE)")
    path = tmp_path / "main.cl"
    path.write_text(f"#include {header}\nkernel void run(global int *y) {{ *y = ANSWER; }}")
    options = {"defines": {"MORE": 2, "NAME": '"answer.h"'}}
    await apple.build(path, **options)
    async with aiogpu.open(SELECTORS["opencl"]) as again:
        for gpu in (apple, again):
            y, program = await gpu.zeros(1, "i4"), await gpu.build(path, **options)
            program.run(1, y)
            assert await holds(y, 42)
        assert program.cached or header == "NAME"


@pytest.mark.backends("opencl")
async def test_a_linked_program_loads_from_source(apple):
    main = apple.compile("int twice(int); kernel void run(global int *y) { *y = twice(21); }")
    y = await apple.zeros(1, "i4")
    apple.link(main, apple.compile("int twice(int n) { return 2 * n; }")).run(1, y)
    assert await holds(y, 42)


@pytest.mark.parametrize("size", [7, 1001, SMALL - 1, SMALL, 4 * SMALL + 3])
async def test_transfers_and_copies_go_by_whole_words(copies, vulkan_gpu, size):
    values = np.random.default_rng(0).integers(1, 256, size, "u1")
    for start in range(4):
        x, y = [await vulkan_gpu.zeros(size + 8, "u1") for _ in range(2)]
        part = slice(start, start + size)
        await x[part].write(values)
        y[part].copy_from(x[part])
        assert np.array_equal(await y[part].read(), values)
        assert np.array_equal(await y.read(), np.pad(values, (start, 8 - start)))
    assert copies and odd_bytes(copies) < 8


async def test_fills_go_by_whole_words(copies, vulkan_gpu):
    for width in (1, 2, 3, 6, 7, 4095):
        assert await fills_like_numpy(vulkan_gpu, width, 100_000 // width)
    assert copies and odd_bytes(copies) < 8


async def test_batches_and_transfers_together_stay_within_64_submissions(tap, vulkan_gpu):
    gpu, size = vulkan_gpu, 2 * SMALL
    host, buffers = await gpu.pinned(size, "u1"), [await gpu.empty(size, "u1") for _ in range(90)]
    tap.stall()
    tap.reset()
    async with anyio.create_task_group() as group:
        for buffer in buffers[:50]:
            group.start_soon(buffer.write, host)
        for buffer in buffers[50:]:
            task = buffer[:4].fill(1)
            await until(lambda task=task: task.status == "running")
        await until(lambda: tap.count(Calls.FLUSH) >= 60)
        polls = tap.count(Calls.POLL)
        await until(lambda: tap.count(Calls.POLL) > polls + 20)
        submitted = tap.count(Calls.FLUSH)
        tap.resume()
    assert submitted <= 64
