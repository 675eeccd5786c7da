"""Listing, choosing and opening devices, and what an open one tells about itself."""

import dataclasses
import uuid

import anyio
import pytest

import aiogpu
from tests import kernels
from tests.conformance.core import frozen, holds, one_loop, other_backend, python, settle

pytestmark = pytest.mark.anyio


async def chosen(selector):
    async with aiogpu.open(selector) as gpu:
        return gpu.info


async def listed_with(backend):
    """The devices among which one of that backend is found."""
    return await (aiogpu.devices("cuda") if backend == "cuda" else aiogpu.devices())


@pytest.mark.backends("opencl", "vulkan")
async def test_both_backends_are_listed_best_first_and_once():
    found = await aiogpu.devices()
    assert {info.backend for info in found} == {"opencl", "vulkan"}
    assert len({(info.backend, info.uuid, info.driver) for info in found}) == len(found)
    kinds = [info.kind for info in found]
    assert kinds == sorted(kinds, key=["gpu", "other", "cpu"].index)
    assert found == await aiogpu.devices()


@one_loop
async def test_info_describes_the_device(gpu, selector):
    info, limits = gpu.info, gpu.info.limits
    assert info in await listed_with(gpu.backend)
    assert info in await aiogpu.devices(gpu.backend)
    assert gpu.backend == info.backend == selector.partition(":")[0]
    assert info.name and info.name in repr(gpu)
    assert str(uuid.UUID(info.uuid)) == info.uuid
    assert info.memory >= limits.max_buffer_size >= limits.max_binding_size > 0
    assert limits.alignment.bit_count() == 1
    assert len(limits.max_groups) == len(limits.max_local_size) == 3
    assert all(isinstance(feature, str) for feature in info.features)
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.name = "another"


async def test_open_by_await(selector):
    gpu = await aiogpu.open(selector)
    assert await holds(await gpu.zeros(4, "i4"), 0)
    await gpu.aclose()
    await gpu.aclose()
    with pytest.raises(aiogpu.ClosedError, match="open it anew"):
        await gpu.zeros(4, "i4")


@one_loop
async def test_every_form_of_selector(gpu):
    info, found = gpu.info, await listed_with(gpu.backend)
    index = [each for each in found if each.backend == info.backend].index(info)
    for selector in (
        info,
        f"{info.backend}:{index}",
        f" {info.backend.upper()}:{index} ",
        f"{info.backend}:{info.uuid}",
    ):
        assert await chosen(selector) == info
    assert (await chosen(f"{info.backend}:{info.name.upper()}")).name == info.name
    assert (await chosen(f"{info.backend}:{info.kind}")).kind == info.kind
    for selector in () if info.backend == "cuda" else (info.uuid, f"GPU-{info.uuid}"):
        assert (await chosen(selector)).uuid == info.uuid
    assert await chosen(info.backend) == next(i for i in found if i.backend == info.backend)


@one_loop
@pytest.mark.backends("opencl", "vulkan")
async def test_the_environment_chooses_only_when_the_caller_does_not(anyio_backend, monkeypatch):
    best = (await aiogpu.devices())[0]
    assert await chosen(None) == best
    monkeypatch.setenv("AIOGPU_DEVICE", "")
    assert await chosen(None) == best
    monkeypatch.setenv("AIOGPU_DEVICE", "vulkan")
    assert (await chosen(None)).backend == "vulkan"
    assert (await chosen("opencl")).backend == "opencl"
    monkeypatch.setenv("AIOGPU_DEVICE", "abacus")
    with pytest.raises(aiogpu.DeviceNotFoundError, match=r"abacus.*AIOGPU_DEVICE"):
        await chosen(None)


@one_loop
async def test_an_unknown_selector_lists_what_there_is(gpu):
    gone = dataclasses.replace(gpu.info, uuid=str(uuid.UUID(int=1)))
    unknown = ["cuda:99", gone]
    if gpu.backend != "cuda":  # whose devices are listed only for a selector that names it
        unknown += ["metal", "vulkan:99", "opencl:abacus", "vulkan:" + "9" * 5000, gone.uuid]
    for selector in unknown:
        with pytest.raises(aiogpu.DeviceNotFoundError, match="opencl:0") as caught:
            await chosen(selector)
        assert gpu.info.name in str(caught.value)
    assert await holds(await gpu.zeros(4, "i4"), 0)


@pytest.mark.parametrize(
    "options",
    [
        {"selector": 0},
        {"selector": ["opencl"]},
        {"memory_limit": 0},
        {"memory_limit": "1G"},
        {"max_queued": -1},
        {"max_queued": None},
        {"max_queued": True},
        {"cache_dir": 3},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(aiogpu.ArgumentError, match=next(iter(options))):
        aiogpu.open(**options)


@one_loop
async def test_an_empty_cuda_visible_devices_hides_only_nvidia(anyio_backend):
    script = "import anyio, aiogpu; print([info.name for info in anyio.run(aiogpu.devices)])"
    others = [info.name for info in await aiogpu.devices() if "NVIDIA" not in info.driver]
    assert python(script, CUDA_VISIBLE_DEVICES="").strip() == str(others)


def test_importing_loads_no_driver_and_starts_no_thread():
    script = """
        import sys, threading, aiogpu
        heavy = {"pyopencl", "vulkan", "slangpy", "trio", "cuda.bindings", "torch", "cupy"}
        print(sorted(heavy & set(sys.modules)))
        print(threading.active_count())
    """
    assert python(script).split() == ["[]", "1"]


def without_drivers(folder, backends):
    """Settings under which each loader finds nothing."""
    settings = {
        "opencl": {"OCL_ICD_VENDORS": str(folder), "OCL_ICD_FILENAMES": ""},
        "vulkan": dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES"), str(folder / "no.json")),
    }
    return {name: value for backend in backends for name, value in settings[backend].items()}


# A runtime that pip installed is found whatever the loader's settings are.
NO_WHEEL = """
        from aiogpu import _testing
        _testing.hide_pip_drivers()
"""


def test_with_no_driver_the_error_says_what_to_install(tmp_path):
    script = """
        import anyio, aiogpu
        async def main():
            assert await aiogpu.devices() == []
            try:
                await aiogpu.open()
            except aiogpu.DeviceNotFoundError as error:
                print(error)
        anyio.run(main)
    """
    message = python(NO_WHEEL + script, **without_drivers(tmp_path, ["opencl", "vulkan"]))
    assert "pocl-opencl-icd" in message
    assert "mesa-vulkan-drivers" in message


@pytest.mark.parametrize("lacking", ["driver", "binding"])
def test_a_missing_backend_leaves_the_other_working(selector, lacking, tmp_path):
    missing, binding = ("vulkan",) * 2 if selector.startswith("opencl") else ("opencl", "pyopencl")
    named = selector if selector.startswith("cuda") else None
    script = f"""
        import sys, anyio, aiogpu
        if {lacking == "binding"}:
            sys.modules[{binding!r}] = None
        async def main():
            try:
                await aiogpu.open({missing!r})
            except aiogpu.DeviceNotFoundError as error:
                assert "install" in str(error), error
                async with aiogpu.open({named!r}) as gpu:
                    print(gpu.backend, await (await gpu.array([1, 2])).read())
        anyio.run(main)
    """
    settings = without_drivers(tmp_path, [missing] if lacking == "driver" else [])
    output = python(NO_WHEEL * (missing == "opencl") + script, **settings)
    assert output.strip() == f"{selector.partition(':')[0]} [1 2]"


@one_loop
async def test_a_language_that_the_device_cannot_run(gpu):
    other = other_backend(gpu)
    with pytest.raises(aiogpu.UnsupportedError, match=f"(?i){other}"):
        await gpu.build(kernels.source(other, "add"))
    y = await gpu.zeros(4, "i4")
    (await kernels.kernel(gpu, "add"))(4, y, 1, 4)
    assert await holds(y, 1)


async def test_statistics_follow_the_work(gpu):
    assert set(dataclasses.astuple(gpu.statistics())) == {0}
    source, y = kernels.source(gpu.backend, "add"), await gpu.empty(64, "i4")
    add = (await gpu.build(source))[kernels.entry(gpu.backend, "add")]
    async with gpu.stream() as stream:
        gate = kernels.hold(stream)
        tasks = [add(64, y, 1, 64) for _ in range(3)]
        before = gpu.statistics()
        with frozen(gpu):
            gate.open()
            await kernels.until(lambda: tasks[-1].status == "running")
            during = gpu.statistics()
    after = gpu.statistics()
    assert (before.queued, before.in_flight, before.launches, before.builds) == (3, 0, 0, 1)
    assert (during.queued, during.in_flight) == (0, 3)
    assert (after.queued, after.in_flight, after.launches, after.bytes_in_use) == (0, 0, 3, 256)
    assert after.submissions >= 1
    assert after.barriers >= 1
    await gpu.build(source)
    assert gpu.statistics().cache_hits == after.cache_hits + 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        after.launches = 0


async def test_past_max_queued_nothing_is_added(selector):
    async with aiogpu.open(selector, max_queued=10) as gpu:
        add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(4, "i4")
        other = await gpu.zeros(4, "i4")
        with gpu.record() as graph:
            add(4, y, 100, 4)
        await gpu.fence()
        async with gpu.stream() as stream:
            gate = kernels.hold(stream)
            for _ in range(10):
                add(4, y, 1, 4)
            for queue in (
                lambda: add(4, y, 100, 4),
                lambda: kernels.unbuilt(gpu, "add")(4, y, 100, 4),
                lambda: y.fill(100),
                lambda: y.copy_from(other),
                lambda: y.write([100] * 4),
                lambda: gpu.zeros(4, "i4"),
                y.read,
                graph.replay,
            ):
                with pytest.raises(aiogpu.OverloadedError, match="drain"):
                    await queue()
            assert gpu.statistics().queued == 10
            gate.open()
        assert await holds(y, 10)


async def test_drain_waits_until_the_backlog_is_short(selector):
    async with aiogpu.open(selector, max_queued=10) as gpu:
        add, y = await kernels.kernel(gpu, "add"), await gpu.zeros(4, "i4")
        backlogs = []

        async def drain():
            await gpu.drain()
            backlogs.append(gpu.statistics().queued)

        async with anyio.create_task_group() as group, gpu.stream() as stream:
            gate = kernels.hold(stream)
            add(4, y, 1, 4)
            await gpu.drain()  # short already, though nothing can run
            for _ in range(5):
                add(4, y, 1, 4)
            group.start_soon(drain)
            await settle(gpu)
            assert not backlogs
            gate.open()
        assert backlogs[0] <= 5
        for _ in range(200):
            add(4, y, 1, 4)
            await gpu.drain()
        assert await holds(y, 206)


def test_errors_derive_from_error_and_the_matching_built_in():
    exported = [getattr(aiogpu, name) for name in aiogpu.__all__ if name.endswith("Error")]
    assert len(exported) == 12
    assert all(issubclass(error, aiogpu.Error) for error in exported)
    for error, base in [
        (aiogpu.DeviceNotFoundError, LookupError),
        (aiogpu.BuildTimeoutError, aiogpu.BuildError),
        (aiogpu.BuildTimeoutError, TimeoutError),
        (aiogpu.ArgumentError, TypeError),
        (aiogpu.ArgumentError, ValueError),
        (aiogpu.OutOfMemoryError, MemoryError),
        (aiogpu.UnsupportedError, NotImplementedError),
    ]:
        assert issubclass(error, base)
