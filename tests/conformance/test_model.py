"""Random programs of everything at once, against the same steps done in order with NumPy."""

import contextlib
import contextvars
import operator
import os
import random

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from tests import absent, kernels
from tests.conformance.core import LARGE, has_command_buffers

pytestmark = pytest.mark.anyio

STEPS = 400
SEEDS = int(os.environ.get("AIOGPU_TEST_PROGRAMS", "4"))


class Abort(Exception):
    pass


class Run:
    """A step is a function of the model's arrays. Those that were withdrawn are left out."""

    def __init__(self, gpu, seed, group):
        self.gpu, self.group, self.random = gpu, group, random.Random(seed)
        self.unit = max(gpu.info.limits.alignment // 4, 8)
        self.buffers, self.gates, self.graphs = [], [], []
        self.streams = []  # the context in which each is current, the stream, and how to leave it
        self.history = []  # each step, with its task if it has one
        self.reads = 0
        self.native = has_command_buffers(gpu)
        native = {"opencl": ["pyopencl"], "cuda": ["torch", "cupy"]}.get(gpu.backend, [])
        self.libraries = ["numpy", *filter(absent.is_installed, native)]

    async def prepare(self):
        self.blend = await kernels.kernel(self.gpu, "blend")
        for size in [4 * self.unit] * 4 + [LARGE]:
            self.buffers.append(await self.gpu.zeros(size, "u4"))
        self.iteration = [self.command(kinds="l") for _ in range(24)]

    def model(self):
        return [np.zeros(buffer.size, "u4") for buffer in self.buffers]

    def check(self):
        arrays = self.model()
        for step, task in self.history:
            assert task is None or task.status in ("done", "withdrawn")
            if task is None or task.status == "done":
                step(arrays)

    def ranges(self, count, unit, large=False):
        """Places of one length that don't overlap."""
        pick = self.random.randrange
        size = pick(1, 2 * self.unit) if pick(3) else 4 * self.unit
        if large:
            start = pick(100)
            return [(4, slice(start, LARGE - pick(100)))]
        while True:
            places = []
            for _ in range(count):
                start = pick((4 * self.unit - size) // unit + 1) * unit
                places.append((pick(len(self.buffers)), slice(start, start + size)))
            (a, left), (b, right) = places[0], places[-1]
            if count == 1 or a != b or abs(left.start - right.start) >= size:
                return places

    def command(self, slot=None, kinds="lllbcf"):
        """A call to make, and its step. `slot` makes a slot of the value."""
        kind, value = self.random.choice(kinds), self.random.randrange(2**32)
        (a, left), (b, right) = self.ranges(2, self.unit if kind in "lb" else 1)
        source, target, n = self.buffers[a][left], self.buffers[b][right], left.stop - left.start
        given = value if slot is None else aiogpu.Slot(slot, value)

        def step(arrays, value=value):
            x, y = arrays[a][left], arrays[b][right]
            y[:] = x if kind == "c" else value if kind == "f" else y * 31 + x[::-1] + value

        def call():
            if kind in "cf":
                return target.copy_from(source) if kind == "c" else target.fill(given)
            building = kind == "b" and value % 8 == 0
            blend = kernels.unbuilt(self.gpu, "blend") if building else self.blend
            # One size for all, as a CPU driver may compile anew for each.
            x = source.readonly() if value % 2 else source
            return blend(4 * self.unit, x, target, given, n)

        return call, step

    def somewhere(self, function, *args, **named):
        contexts = [contextvars.copy_context(), *(entry[0] for entry in self.streams)]
        return self.random.choice(contexts).run(function, *args, **named)

    async def queue(self):
        call, step = self.command()
        self.history.append((step, self.somewhere(call)))

    async def call_foreign(self):
        value = self.random.randrange(2**31)
        (a, left), (b, right) = self.ranges(2, 1)

        def mix(x, y):
            y += x
            y += value

        def step(arrays):
            mix(arrays[a][left].view("i4"), arrays[b][right].view("i4"))

        source, target = self.buffers[a][left].view("i4"), self.buffers[b][right].view("i4")
        call = self.gpu.foreign(mix, self.random.choice(self.libraries))
        task = self.somewhere(call, source.readonly() if value % 2 else source, target)
        self.history.append((step, task))

    async def fence(self):
        ((index, where),) = self.ranges(1, 1)
        self.history.append((len, self.somewhere(self.buffers[index][where].fence)))

    async def iterate(self):
        """The same launches each time, which the runtime may notice."""
        if self.random.randrange(2):
            await self.catch_up()
        self.history += [(step, call()) for call, step in self.iteration]

    async def record(self):
        slots = [self.random.choice([None, "value"]) for _ in range(self.random.randrange(1, 6))]
        commands = [self.command(slot) for slot in slots]
        native = self.random.choice([self.native, False])
        with self.gpu.record(native=native) as graph:
            for call, _ in commands:
                call()
        self.graphs.append((graph, slots, [step for _, step in commands]))

    async def replay(self):
        if not self.graphs:
            return
        graph, slots, steps = self.random.choice(self.graphs)
        rebound = {"value": self.random.randrange(3)} if self.random.randrange(2) else {}
        if "value" not in repr(graph):  # only copies had it, and they take no value
            rebound = {}

        def step(arrays):
            for slot, each in zip(slots, steps, strict=True):
                each(arrays, **(rebound if slot else {}))

        self.history.append((step, self.somewhere(graph.replay, **rebound)))

    async def transfer(self):
        ((index, where),) = self.ranges(1, 1, large=not self.random.randrange(6))
        view, writing = self.buffers[index][where], self.random.randrange(2)
        host = np.arange(view.size, dtype="u4") + self.random.randrange(2**31)
        if not self.random.randrange(3):
            values, host = host, await self.gpu.pinned(view.size, "u4")
            host[:] = values
        await self.start_moving(index, where, host, writing, self.somewhere)

    async def start_moving(self, index, where, host, writing, place=operator.call):
        started = anyio.Event()
        place(self.group.start_soon, self.move, index, where, host, writing, started)
        await started.wait()

    async def move(self, index, where, host, writing, started):
        def step(arrays):
            if writing:
                arrays[index][where] = host
            else:
                assert_array_equal(host, arrays[index][where])
                self.reads += 1

        view = self.buffers[index][where]
        entry = (step, None)
        self.history.append(entry)
        started.set()
        try:
            await (view.write(host) if writing else view.read(out=host))
        except aiogpu.WithdrawnError:  # its stream was left by an exception
            self.history.remove(entry)

    async def withdraw(self):
        for _, task in reversed(self.history[-self.random.randrange(1, 6) :]):
            if task is not None and task.withdraw():
                assert task.status == "withdrawn"

    async def enter(self):
        async def stay(priority, task_status):
            leave, abort = anyio.Event(), self.random.randrange(2)
            with contextlib.suppress(Abort):
                async with self.gpu.stream(priority) as stream:
                    task_status.started((contextvars.copy_context(), stream, leave))
                    await leave.wait()
                    if abort:
                        raise Abort

        self.streams.append(await self.group.start(stay, self.random.randrange(-1, 3)))
        if len(self.streams) > 4:
            self.streams.pop(self.random.randrange(5))[2].set()

    async def hold(self):
        if not self.streams:
            return
        stream = self.random.choice(self.streams)[1]
        tasks = [task for _, task in self.history[-9:] if task and task.status != "withdrawn"]
        if tasks and self.random.randrange(2):
            stream.after(self.random.choice(tasks))
        else:
            self.gates.append(kernels.hold(stream))

    async def open_gate(self):
        if self.gates:
            self.gates.pop(self.random.randrange(len(self.gates))).open()

    async def pause(self):
        for _ in range(self.random.randrange(1, 6)):
            await anyio.lowlevel.checkpoint()

    async def catch_up(self):
        while self.gates:
            self.gates.pop().open()
        await self.gpu.fence()

    async def go(self):
        weights = {
            self.queue: 40,
            self.call_foreign: 6,
            self.fence: 2,
            self.iterate: 4,
            self.record: 2,
            self.replay: 10,
            self.transfer: 10,
            self.withdraw: 7,
            self.enter: 4,
            self.hold: 6,
            self.open_gate: 4,
            self.pause: 8,
            self.catch_up: 2,
        }
        for action in self.random.choices(list(weights), list(weights.values()), k=STEPS):
            await action()
        await self.catch_up()
        for _, _, leave in self.streams:
            leave.set()
        for index, buffer in enumerate(self.buffers):
            await self.start_moving(index, slice(None), np.empty(buffer.size, "u4"), 0)


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_results_are_as_if_work_ran_in_the_order_it_was_queued(gpu, anyio_backend, seed):
    await check_run(Run, gpu, f"{seed} {anyio_backend}")


async def check_run(kind, gpu, seed):
    async with anyio.create_task_group() as group:
        run = kind(gpu, seed, group)
        await run.prepare()
        await run.go()
    run.check()
    assert run.reads >= len(run.buffers)
    assert {task.status for _, task in run.history if task} == {"done", "withdrawn"}
    statistics = gpu.statistics()
    assert (statistics.queued, statistics.in_flight) == (0, 0)
