"""Choices that depend on a driver which the tests may not have."""

import gc
from dataclasses import replace
from types import SimpleNamespace

import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu._backends.opencl import context
from aiogpu._backends.opencl.quirks import Quirks, quirks_of
from aiogpu._backends.vulkan.context import choose_queues
from aiogpu._building.staging import restore_places
from tests.conformance.imaging import filled
from tests.conftest import SELECTORS
from tests.kernels import kernel

ALL, COMPUTE, COPY = 7, 6, 4


@pytest.mark.parametrize(
    ("families", "expected"),
    [
        ([(ALL, 1)], [(0, 0), (0, 0), (0, 0)]),
        ([(ALL, 2)], [(0, 0), (0, 0), (0, 1)]),
        ([(ALL, 4), (COMPUTE, 1)], [(0, 0), (0, 1), (0, 2), (0, 3)]),
        ([(ALL, 16), (COPY, 2), (COMPUTE, 8)], [*((2, i) for i in range(8)), (1, 0), (1, 1)]),
        ([(COPY, 1), (COMPUTE, 2)], [(1, 0), (1, 1), (0, 0), (0, 0)]),
    ],
)
def test_transfers_get_queues_of_their_own_where_there_are_any(families, expected):
    listed = [SimpleNamespace(queueFlags=flags, queueCount=count) for flags, count in families]
    assert choose_queues(listed) == expected


def test_only_clvk_prefers_command_buffers():
    assert quirks_of("clvk").prefers_command_buffers
    assert not quirks_of("NVIDIA CUDA").prefers_command_buffers
    assert not quirks_of("Portable Computing Language").prefers_command_buffers
    assert quirks_of("Oclgrind") == Quirks()


@pytest.mark.anyio
@pytest.mark.backends("opencl")
async def test_kept_sub_buffers_are_few_and_released_newest_first(
    anyio_backend, monkeypatch, hooks
):
    made, released = [], []
    monkeypatch.setattr(context, "quirks_of", lambda _: Quirks(keeps_sub_buffers=True))
    hooks["clCreateSubBuffer"] = lambda create, *a: made.append(create(*a)) or made[-1]
    hooks["clReleaseMemObject"] = lambda release, handle: released.append(handle) or release(handle)
    async with aiogpu.open(SELECTORS["opencl"]) as gpu:
        add, y = await kernel(gpu, "add"), await gpu.zeros(1024, "i4")
        for end in range(1, 201):
            await add(end, y[:end], 1, end, local=1 if gpu.info.kind == "cpu" else None)
        gc.collect()
        assert (await y.read()).tolist() == [*range(200, 0, -1), *[0] * 824]
        assert (len(made), released) == (3, [])
    assert [handle for handle in released if handle in made] == made[::-1]


@pytest.mark.anyio
@pytest.mark.backends("opencl")
async def test_the_layers_of_a_row_go_one_by_one_where_they_must(anyio_backend, monkeypatch, tap):
    monkeypatch.setattr(
        context, "quirks_of", lambda name: replace(quirks_of(name), copies_first_layer=True)
    )
    async with aiogpu.open(SELECTORS["opencl"]) as gpu:
        image, host = await filled(gpu, (37,), "rgba16float", 3)
        out, upside_down = await gpu.empty(host.shape, "f2"), await gpu.array(host[::-1])
        out.copy_from(image)
        image.copy_from(upside_down)
        assert_array_equal([await out.read(), await image.read()], [host, host[::-1]])
    assert tap.calls["clEnqueueCopyImage"] == 6 and not tap.leaked()


def test_a_log_that_ignores_line_marks_is_put_right():
    files = [SimpleNamespace(name=name) for name in ("main.cl", "/x/a b.h")]
    bundle = SimpleNamespace(defines=(("A", "1"),), files=files, main=files[0])
    log = "<kernel>:2:1: a\n<kernel>:6:5: b\n/tmp/t/aiogpu-file-1.h:3:2: c\nmain.cl:7:1: d"
    expected = "<defines>:1:1: a\nmain.cl:3:5: b\n/x/a b.h:2:2: c\nmain.cl:7:1: d"
    assert restore_places(log, bundle) == expected


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.backends("opencl")
async def test_a_poll_ends_in_a_wait_unless_the_driver_needs_none(tap, trusted, monkeypatch):
    monkeypatch.setattr(context, "quirks_of", lambda _: Quirks(polls_synchronise=trusted))
    async with aiogpu.open(SELECTORS["opencl"]) as gpu:
        await (await gpu.empty(1, "i4")).fill(1)
    assert tap.calls["clWaitForEvents"] == (not trusted)
