from contextlib import AsyncExitStack

import anyio
import pytest

import aiogpu
from aiogpu._testing import lose
from tests import kernels
from tests.conftest import SELECTORS
from tests.kernels import until

pytestmark = [pytest.mark.anyio, pytest.mark.backends("opencl", "vulkan")]
BOTH = [selector for name, selector in SELECTORS.items() if name != "cuda"]


class Setup:
    """Notes the devices that it is given. A test can make it wait or fail."""

    def __init__(self):
        self.devices, self.gate, self.error = [], None, None

    async def __call__(self, gpu):
        self.devices.append(gpu)
        if self.gate is not None:
            await self.gate.wait()
        if self.error is not None:
            raise self.error
        return gpu

    def all_closed(self):
        return all(closed(gpu) for gpu in self.devices)


def closed(gpu):
    return "closed" in repr(gpu)


async def pick(pool):
    async with pool.acquire() as state:
        return state


async def test_work_spreads_over_one_device_of_each_backend():
    async def setup(gpu):
        return gpu, await kernels.kernel(gpu, "add")

    async def stage(item):
        async with pool.acquire() as (gpu, add):
            buffer = await gpu.zeros(4, "i4")
            add(4, buffer, item, 4)
            return gpu, (await buffer.read()).tolist()

    async with aiogpu.open_pool(setup, BOTH) as pool, aiogpu.pipeline(range(8), stage) as results:
        devices, values = zip(*[result async for result in results], strict=True)
    assert list(values) == [[item] * 4 for item in range(8)]
    assert sorted(gpu.backend for gpu in set(devices)) == ["opencl", "vulkan"]
    assert all(closed(gpu) for gpu in devices)
    with pytest.raises(aiogpu.ClosedError):
        await pick(pool)


async def test_the_least_busy_device_is_given():
    async with aiogpu.open_pool(Setup(), BOTH) as pool:
        assert await pick(pool) is not await pick(pool)
        async with pool.acquire() as held:
            assert held not in [await pick(pool) for _ in range(3)]
        async with held.stream() as stream:
            gate = kernels.hold(stream)
            (await held.empty(4, "i4")).fill(1)
            assert held not in [await pick(pool) for _ in range(3)]
            gate.open()


async def test_a_lost_device_is_passed_over_and_reopened(selector, logs):
    setup = Setup()
    async with aiogpu.open_pool(setup, BOTH if selector in BOTH else [BOTH[0], selector]) as pool:
        lost = next(gpu for gpu in setup.devices if selector.startswith(gpu.backend))
        setup.gate = anyio.Event()
        lose(lost)
        assert lost.backend not in [(await pick(pool)).backend for _ in range(3)]
        setup.gate.set()
        await until(lambda: "2 working" in repr(pool) and closed(lost))
        fresh = setup.devices[2]
        assert fresh.info == lost.info
        assert await pick(pool) is fresh
        assert (await (await fresh.array([1, 2])).read()).tolist() == [1, 2]
    assert len(setup.devices) == 3
    assert setup.all_closed()


async def test_acquire_waits_for_the_only_device_and_its_holder_sees_the_loss(selector, logs):
    async with aiogpu.open_pool(Setup(), [selector]) as pool:
        async with pool.acquire() as lost:
            lose(lost)
            assert await pick(pool) is not lost
            with pytest.raises(aiogpu.DeviceLostError):
                lost.fence()
        await until(lambda: closed(lost))


async def test_failed_reopening_is_reported_and_tried_again(logs):
    setup = Setup()
    async with aiogpu.open_pool(setup, BOTH[:1]) as pool:
        setup.error = OSError("no weights")
        lose(setup.devices[0])
        with pytest.raises(aiogpu.DeviceLostError) as raised:
            await pick(pool)
        assert raised.value.__cause__ is setup.error
        setup.error = None
        await until(lambda: "1 working" in repr(pool))
        assert await pick(pool) is setup.devices[-1]
    assert "OSError: no weights" in [event.get("error") for event in logs]
    assert setup.all_closed()


async def test_closing_ends_a_reopening_and_those_who_wait_for_it(logs):
    async def wait_in_vain(pool):
        with pytest.raises(aiogpu.ClosedError):
            await pick(pool)

    setup = Setup()
    async with anyio.create_task_group() as group, aiogpu.open_pool(setup, BOTH[:1]) as pool:
        setup.gate = anyio.Event()
        lose(setup.devices[0])
        group.start_soon(wait_in_vain, pool)
        await until(lambda: len(setup.devices) == 2)
    assert setup.all_closed()


async def test_a_failed_setup_is_raised_as_itself_and_closes_every_device():
    devices = []

    async def setup(gpu):
        devices.append(gpu)
        if len(devices) == 2:
            raise KeyError("boom")

    with pytest.raises(KeyError):
        await AsyncExitStack().enter_async_context(aiogpu.open_pool(setup, BOTH))
    assert [closed(gpu) for gpu in devices] == [True, True]


async def test_an_exception_closes_without_waiting_for_work():
    setup = Setup()
    with pytest.raises(KeyError):
        async with aiogpu.open_pool(setup, BOTH) as pool, pool.acquire() as gpu:
            kernels.hold(await gpu.stream().__aenter__())  # never left, so only closing ends it
            task = (await gpu.empty(4, "i4")).fill(1)
            raise KeyError
    assert task.status == "withdrawn"
    assert setup.all_closed()


async def test_bad_arguments():
    for selectors in ("vulkan", [], None):
        with pytest.raises(aiogpu.ArgumentError, match="selectors"):
            aiogpu.open_pool(Setup(), selectors)
    with pytest.raises(aiogpu.DeviceNotFoundError):
        await AsyncExitStack().enter_async_context(aiogpu.open_pool(Setup(), ["vulkan:99"]))


async def test_a_setup_that_closes_its_device_is_refused():
    async def setup(gpu):
        await gpu.aclose()

    with pytest.raises(aiogpu.ClosedError, match="`setup` closed"):
        await AsyncExitStack().enter_async_context(aiogpu.open_pool(setup, BOTH[:1]))


async def test_a_device_that_is_lost_again_during_setup_counts_as_a_failed_reopening(logs):
    devices = []

    async def setup(gpu):
        devices.append(gpu)
        if len(devices) > 1:
            lose(gpu)

    async with aiogpu.open_pool(setup, BOTH[:1]) as pool:
        lose(devices[0])
        with anyio.fail_after(60), pytest.raises(aiogpu.DeviceLostError, match="keeps trying"):
            await pick(pool)


async def test_mistakes_in_its_use_are_explained():
    with pytest.raises(aiogpu.ArgumentError, match="async function"):
        await AsyncExitStack().enter_async_context(aiogpu.open_pool(repr, BOTH[:1]))
    with pytest.raises(aiogpu.ArgumentError, match=r"async with aiogpu\.open_pool"):
        await aiogpu.open_pool(Setup(), BOTH[:1])
    async with aiogpu.open_pool(Setup(), BOTH[:1]) as pool:
        with pytest.raises(aiogpu.ArgumentError, match=r"async with pool\.acquire"):
            await pool.acquire()
