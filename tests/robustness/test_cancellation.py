"""Cancels every kind of call at every suspension, and holds what survives to a NumPy model.

AIOGPU_TEST_SEED picks another sequence.
"""

import gc
import itertools
import os
import random
from collections import Counter
from functools import partial

import anyio
import anyio.lowlevel
import numpy as np
import pytest

import aiogpu
from aiogpu._testing import Calls
from tests.kernels import hold, kernel, unbuilt, until
from tests.robustness.cancelling import cancel_at
from tests.robustness.errands import LARGE, SMALL, launches

pytestmark = pytest.mark.anyio
SEED = int(os.environ.get("AIOGPU_TEST_SEED", "0"))
SCRIBBLE = 0xDEADBEEF


def every_way(test):
    """trio has scopes alone."""
    uvloop = ("asyncio", {"use_uvloop": True})
    ways = [
        ("asyncio", False),
        ("asyncio", True),
        pytest.param(uvloop, True, marks=pytest.mark.needs("uvloop")),
        pytest.param("trio", False, marks=pytest.mark.needs("trio")),
    ]
    ids = ["asyncio-scope", "asyncio-native", "uvloop-native", "trio-scope"]
    return pytest.mark.parametrize(("anyio_backend", "native"), ways, ids=ids)(test)


class Model:
    """A buffer and what it should hold. Each method is a call to cancel, or checks up on one."""

    async def start(self, gpu, size, rng):
        self.gpu, self.size, self.rng = gpu, size, rng
        self.blend = await kernel(gpu, "blend")
        self.host_x, self.host = self.data(SMALL), self.data(size)
        self.x, self.y = await gpu.array(self.host_x), await gpu.array(self.host)
        self.witness = await gpu.empty(size, "u4")
        self.pinned = await gpu.pinned(size, "u4")

    def data(self, size):
        return np.arange(size, dtype="u4") * np.uint32(self.rng.getrandbits(32) | 1)

    def launch(self, apply=True):
        salt = self.rng.getrandbits(31)
        if apply:
            self.apply(salt)
        return self.blend(SMALL, self.x, self.y, salt, SMALL), salt

    def apply(self, salt):
        self.host[:SMALL] = self.host[:SMALL] * 31 + self.host_x[::-1] + np.uint32(salt)

    def follow(self):
        """Work that needs the call's own, which can then no longer be withdrawn."""
        self.follower = self.witness.copy_from(self.y)
        self.followed = len(self.launched)

    async def write(self, pinned=False):
        self.new = self.data(self.size)
        source = self.pinned if pinned else np.empty(self.size, "u4")
        source[:] = self.new
        try:
            await self.y.write(source)
        finally:
            if not pinned:
                source[:] = SCRIBBLE
        source[:] = SCRIBBLE
        self.host = self.new

    async def read(self, pinned=False):
        out = self.pinned if pinned else np.empty(self.size, "u4")
        try:
            await self.y.read(out=out)
            assert np.array_equal(out, self.host)
        finally:
            if not pinned:
                out[:] = SCRIBBLE
                self.untouched = out

    async def write_pinned(self):
        await self.write(pinned=True)

    async def read_pinned(self):
        await self.read(pinned=True)

    async def array(self):
        source = self.data(self.size + self.rng.randrange(self.size))  # often a new size class
        expected = source.copy()
        try:
            buffer = await self.gpu.array(source)
        finally:
            source[:] = SCRIBBLE
        assert np.array_equal(await buffer.read(), expected)

    async def allocate(self):
        await self.gpu.pinned(self.rng.randrange(self.size), "u4")
        assert not (await (await self.gpu.zeros(self.rng.randrange(self.size), "u4")).read()).any()

    async def wait(self):
        await self.launch()[0]
        await self.gpu.drain()
        await self.gpu.fence()

    async def replay(self):
        with self.gpu.record() as graph:
            salts = [self.launch(apply=False)[1] for _ in range(3)]
        for salt in salts:
            self.apply(salt)
        await graph.replay()

    async def build(self):
        blend = unbuilt(self.gpu, "blend")
        task = blend(SMALL, self.x, self.y, 9, SMALL)
        self.apply(9)
        await blend
        await task

    async def stream(self):
        launched = self.launched
        try:
            async with self.gpu.stream(priority=self.rng.randrange(2)):
                for _ in range(2):
                    launched += [self.launch(apply=False) for _ in range(3)]
                    await anyio.lowlevel.checkpoint()
        finally:
            withdrawn = [task.status == "withdrawn" for task, _ in launched]
            assert withdrawn == sorted(withdrawn), "only a tail is withdrawn"
            if self.follower and self.follower.status == "withdrawn":
                self.follower = None  # it was queued on this stream, as part of its tail
            elif self.follower:
                assert not any(withdrawn[: self.followed]), "other work needs these"
            for number, (_, salt) in enumerate(launched[: withdrawn.count(False)], 1):
                self.apply(salt)
                if self.follower and number == self.followed:
                    self.witnessed = self.host.copy()

    async def check(self, cancelled_write):
        await self.gpu.fence()
        assert (self.untouched == SCRIBBLE).all()
        try:
            got = await self.y.read()
        except aiogpu.DependencyError as error:
            assert cancelled_write
            assert isinstance(error.__cause__, aiogpu.WithdrawnError)
            if self.follower:
                with pytest.raises(aiogpu.DependencyError):
                    await self.follower
            await self.y.write(self.host)
            return
        if cancelled_write and np.array_equal(got, self.new):
            self.host = self.new
        assert np.array_equal(got, self.host)
        if self.follower:
            expected = self.host if self.witnessed is None else self.witnessed
            assert np.array_equal(await self.witness.read(), expected)

    async def trial(self, name, point, native):
        """Behind nothing, queued work or a gate; with or without work that depends on it."""
        rng, gate, stream = self.rng, aiogpu.Gate(), self.gpu.stream()
        self.follower = self.witnessed = None
        self.launched, self.untouched = [], np.empty(0)

        async def open_later(turns):
            for _ in range(turns):
                await anyio.lowlevel.checkpoint()
            gate.open()

        async with anyio.create_task_group() as group, stream:
            if rng.random() < 0.4:
                stream.after(gate)
            for _ in range(rng.choice((0, 1, 5))):
                self.launch()
            group.start_soon(open_later, rng.randrange(12))
            # In a stream of its own, which neither the gate nor the outer stream's exit touches.
            async with self.gpu.stream():
                cancelled = await cancel_at(
                    getattr(self, name),
                    point,
                    native=native,
                    turns=rng.choice((0, 0, 1, 2, 3, 8)),
                    before=self.follow if rng.random() < 0.5 else lambda: None,
                )
                await self.check(cancelled and name.startswith("write"))
        return cancelled


CALLS = ("write", "read", "write_pinned", "read_pinned", "array", "allocate")
CALLS += ("wait", "replay", "build", "stream")


@every_way
async def test_cancellation_at_every_point(selector, native, logs, record_property):
    rng, cancelled = random.Random(SEED), Counter()
    async with aiogpu.open(selector) as gpu:
        for size in (SMALL, LARGE):
            await (model := Model()).start(gpu, size, rng)
            for name, round_ in itertools.product(CALLS, range(100)):
                # A quick call may end before a late cancellation, so it gets rounds until one hits.
                if round_ >= 4 and (cancelled[name] or size == SMALL):
                    continue
                misses = 0
                for point in itertools.count():
                    with anyio.fail_after(60):
                        hit = await model.trial(name, point, native)
                    cancelled[name] += hit
                    misses = 0 if hit else misses + 1
                    if misses == 2:
                        break
        del model
        await gpu.fence()
        gc.collect()
        statistics = gpu.statistics()
        assert (statistics.bytes_in_use, statistics.queued, statistics.in_flight) == (0, 0, 0)
    assert all(cancelled[name] for name in CALLS)
    assert not [event for event in logs if event["log_level"] == "error"]
    record_property("cancellation points", cancelled.total())


@every_way
async def test_cancelling_a_write_that_is_set_aside_behind_a_gate(selector, native):
    async with aiogpu.open(selector) as gpu:
        for point in itertools.count():
            y, source = await gpu.zeros(LARGE, "u4"), np.ones(LARGE, "u4")
            async with gpu.stream() as stream:
                gate = hold(stream)
                cancelled = await cancel_at(partial(y.write, source), point, native=native)
                source[:] = SCRIBBLE
                gate.open()
            assert (await y.read() == (not cancelled)).all()
            if not cancelled:
                break
    assert point >= 2


@every_way
async def test_cancelled_opening_and_closing_free_everything(tap, selector, native):
    async def lifetime():
        async with aiogpu.open(selector) as gpu:
            (await gpu.zeros(SMALL, "u4")).fill(1)

    def all_closed():
        return tap.count(Calls.CLOSE) > point

    for point in itertools.count():
        cancelled = await cancel_at(lifetime, point, native=native)
        await until(all_closed)
        assert not tap.leaked()
        if not cancelled:
            break
    assert point >= 3


@every_way
async def test_a_cancelled_allocation_at_the_limit_takes_nothing(selector, native):
    async with aiogpu.open(selector, memory_limit=1 << 20) as gpu:
        async with gpu.stream() as stream:
            gate = hold(stream)
            (await gpu.empty(1 << 20, "u1")).fill(0)
            assert await cancel_at(lambda: gpu.empty(1 << 20, "u1"), 0, native=native, turns=3)
            gate.open()
        assert gpu.statistics().bytes_in_use == 0
        await launches(gpu)
