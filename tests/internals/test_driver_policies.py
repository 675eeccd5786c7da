"""Choices that depend on a driver which the tests may not have."""

import gc
import threading
from ctypes import c_size_t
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
from tests.kernels import kernel, until
from tests.sharing.calls import add_one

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


@pytest.fixture
def racing(monkeypatch):
    quirks = {"keeps_sub_buffers": True, "first_use_races": True}
    monkeypatch.setattr(context, "quirks_of", lambda name: replace(quirks_of(name), **quirks))


def launch_and_call(gpu, add, y):
    """Each adds 1 to its own part."""
    return {
        "launch": lambda: add(1024, y[:1024], 1, 1024),
        "call": lambda: gpu.foreign(add_one, "pyopencl")(y[1024:]),
    }


class FirstUses:
    """Logs what is done to sub-buffers, and holds the first one's thread in its first use."""

    def __init__(self, hooks):
        self.log, self.held, self.go = [], threading.Event(), threading.Event()
        hooks.update(
            clCreateSubBuffer=self.create, clEnqueueMigrateMemObjects=self.use, clFinish=self.finish
        )

    def create(self, real, *arguments):
        self.log.append(("made", made := real(*arguments)))
        return made

    def use(self, real, queue, count, handles, flags, *events):
        if flags == 0:  # an allocation's differ, as its bytes don't matter
            self.log.append(("used", c_size_t.from_address(handles).value))
        return real(queue, count, handles, flags, *events)

    def finish(self, real, queue):
        if self.log and self.log[-1][0] == "used":
            self.held.set()
            self.go.wait(120)
            self.log.append(("finished", self.log[-1][1]))
        return real(queue)


@pytest.mark.anyio
@pytest.mark.parametrize("first", ["launch", "call"])
@pytest.mark.backends("opencl")
async def test_a_sub_buffer_is_used_once_before_any_thread_makes_another(
    anyio_backend, racing, hooks, first
):
    uses = FirstUses(hooks)
    async with aiogpu.open(SELECTORS["opencl"]) as gpu:
        add, y = await kernel(gpu, "add"), await gpu.zeros(4096, "i4")
        await y.fence()
        work = launch_and_call(gpu, add, y)
        try:
            for name in sorted(work, key=lambda name: name != first):
                task = work[name]()
                await until(lambda task=task: uses.held.is_set() and task.status == "running")
        finally:
            uses.go.set()
        for again in work.values():
            again()
        assert_array_equal(await y.read(), 2)
    made = [handle for what, handle in uses.log if what == "made"]
    assert len(made) == 2
    assert uses.log == [(what, handle) for handle in made for what in ("made", "used", "finished")]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("refused", ["clEnqueueMigrateMemObjects", "clFinish"])
@pytest.mark.parametrize("user", ["launch", "call"])
@pytest.mark.backends("opencl")
async def test_a_sub_buffer_whose_first_use_failed_is_given_to_nobody(racing, tap, refused, user):
    async with aiogpu.open(SELECTORS["opencl"]) as gpu:
        add, y = await kernel(gpu, "add"), await gpu.zeros(4096, "i4")
        await y.fence()
        work = launch_and_call(gpu, add, y)
        tap.fail_next((refused,), "refused")
        with pytest.raises(aiogpu.OutOfMemoryError):
            await work[user]()
        y.fill(0)
        for again in work.values():
            again()
        assert_array_equal(await y.read(), 1)
    assert tap.calls["clCreateSubBuffer"] == 3 and not tap.leaked()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("held_in", ["clCreateImage", "clEnqueueNDRangeKernel"])
@pytest.mark.backends("opencl")
async def test_no_sub_buffer_is_made_beside_a_texel_buffers_new_image(racing, hooks, held_in):
    source = """kernel void look(read_only image1d_buffer_t texels, global int *out) {
        out[get_global_id(0)] = read_imagei(texels, (int)get_global_id(0)).x; }"""
    log, go = [], threading.Event()

    def hold(real, *arguments):
        log.append("entered")
        go.wait(120)
        result = real(*arguments)
        log.append("left")
        return result

    async with aiogpu.open(SELECTORS["opencl"]) as gpu:
        look = await gpu.build(source).look
        y, out = await gpu.array([7] * 4096, "i4"), await gpu.empty(1024, "i4")
        await look(1024, y[:1024], out)
        hooks[held_in] = hold
        hooks["clCreateSubBuffer"] = lambda create, *a: log.append("made") or create(*a)
        try:
            look(1024, y[:1024], out)
            await until(lambda: log)
            call = gpu.foreign(add_one, "pyopencl")(y[1024:])
            await until(lambda: call.status != "pending")
        finally:
            go.set()
        await call
        assert_array_equal(await out.read(), 7)
    assert log == ["entered", "left", "made"]


def test_only_nvidia_needs_that_first_use():
    assert quirks_of("NVIDIA CUDA").first_use_races
    assert not quirks_of("Portable Computing Language").first_use_races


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
