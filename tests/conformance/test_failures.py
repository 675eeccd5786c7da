"""Failures that meet cancellations, other devices and one another. None may go unheard."""

import contextlib

import anyio
import pytest

import aiogpu
from aiogpu import _testing
from tests import kernels
from tests.conformance.core import both_sizes, failing, holds, one_loop

pytestmark = [pytest.mark.anyio, one_loop]


@both_sizes
async def test_a_cancelled_read_does_not_hide_the_failure_ahead_of_it(gpu, n):
    x = await gpu.zeros(n, "i4")
    with pytest.raises(aiogpu.ArgumentError, match="not a number"):
        async with gpu.stream() as stream:
            gate = kernels.hold(stream)
            failing(gpu, x)
            async with anyio.create_task_group() as group:
                group.start_soon(x.read)
                await anyio.wait_all_tasks_blocked()
                x.fill(1)  # so that it can't be withdrawn
                group.cancel_scope.cancel()
            gate.open()


async def test_a_build_that_was_seen_to_fail_on_another_device_fails_this_stream(gpu, selector):
    y = await gpu.zeros(4, "i4")
    async with aiogpu.open(selector) as other:
        for _ in range(20):  # its commands are counted apart from ours
            other.fence()
        kernel = kernels.broken(other)
        with pytest.raises(aiogpu.BuildError):
            await kernel
        with pytest.raises(aiogpu.DependencyError):
            async with gpu.stream() as stream:
                stream.after(kernel)
                y.fill(1)


async def test_a_failure_seen_on_another_device_is_not_raised_again(gpu, selector):
    async with aiogpu.open(selector) as other, gpu.stream() as stream:
        x, y = await other.zeros(4, "i4"), await gpu.zeros(4, "i4")
        stream.after(failing(other, x))
        with pytest.raises(aiogpu.DependencyError) as caught:
            await y.fill(1)
        assert isinstance(caught.value.__cause__, aiogpu.ArgumentError)


async def test_the_loss_of_another_device_is_not_the_loss_of_this_one(selector):
    gpu = await aiogpu.open(selector)
    async with aiogpu.open(selector) as other:
        x, y = await other.zeros(4, "i4"), await gpu.zeros(4, "i4")
        with pytest.raises(aiogpu.DependencyError) as caught:
            async with gpu.stream() as stream:
                stream.after(x.fill(1))
                y.fill(1)
                _testing.lose(other)
    assert isinstance(caught.value.__cause__, aiogpu.DeviceLostError)
    (await gpu.empty(4, "i4")).copy_from(y)
    y.fill(2)
    assert await holds(y, 2)
    with pytest.raises(aiogpu.DependencyError):
        await gpu.aclose()


@pytest.mark.parametrize("how", ["call", "build", "another stream"])
async def test_a_stream_raises_a_loss_unless_it_has_heard_of_it(gpu, how):
    y = await gpu.zeros(4, "i4")
    unheard = pytest.raises(aiogpu.DeviceLostError) if how == "another stream" else None
    with unheard or contextlib.nullcontext():
        async with gpu.stream():
            y.fill(1)
            async with gpu.stream() if unheard else contextlib.nullcontext():
                kernel = kernels.unbuilt(gpu, "add")
                _testing.lose(gpu)
                with pytest.raises(aiogpu.DeviceLostError):
                    await (kernel if how == "build" else y.read())


async def test_each_missing_kernel_of_a_graph_is_named(gpu):
    y, graphs = await gpu.zeros(4, "i4"), {}
    program = gpu.build(kernels.source(gpu.backend, "add"))
    for name in "abcdefgh":
        with gpu.record() as graphs[name]:
            program[name](4, y, 1, 4)
    await program
    for name, graph in graphs.items():
        with pytest.raises(aiogpu.ArgumentError, match=f"no kernel '{name}'"):
            await graph.replay()
        y.fill(0)


async def test_a_graph_cures_a_buffer_in_parts(gpu):
    y, out = await gpu.zeros(64, "i4"), await gpu.zeros(64, "i4")
    with gpu.record() as whole:
        for start in (40, 0, 20):
            y[start : start + 24].fill(1)
        out.copy_from(y)
    with gpu.record() as gapped:
        y[:20].fill(1)
        y[21:].fill(1)
        out.copy_from(y)
    failing(gpu, y)
    with pytest.raises(aiogpu.DependencyError):
        await gapped.replay()
    await whole.replay()
    assert await holds(out, 1)


async def test_a_device_that_was_not_awaited_says_so():
    opening = aiogpu.open()
    assert "await" in repr(opening)
    with pytest.raises(AttributeError, match="await aiogpu"):
        opening.build("")
    with pytest.raises(TypeError, match="async with"), opening:
        pass
