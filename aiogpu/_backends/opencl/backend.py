"""Submits batches to an in-order OpenCL queue: one event and one flush for each."""

import ctypes
import math
import threading
import time
from collections.abc import Generator, Mapping, Sequence
from ctypes import byref, c_int32, c_void_p
from typing import Any

from aiogpu._backends.artifacts import Part
from aiogpu._backends.info import DeviceInfo
from aiogpu._backends.opencl import api, command_buffers, from_source, kernels, steps
from aiogpu._backends.opencl.api import check, lost
from aiogpu._backends.opencl.context import Allocation, Context
from aiogpu._backends.seam import Grid, Refused, Region
from aiogpu._errors import DeviceLostError, Error, UnsupportedError
from aiogpu._scheduling.work import Command

_PART_WEIGHT = 128  # a long graph goes to the driver in parts; the seam promises no fewer
_STATUS_SIZE = ctypes.c_size_t(4)
_LONGEST_NAP = 0.002


class Ticket:
    __slots__ = ("event", "timed")

    def __init__(self, event: c_void_p, timed: list[c_void_p]) -> None:
        self.event = event
        self.timed = timed  # while tracing, each command's first event (if it has two) and last


class OpenCLBackend:
    # NVIDIA's enqueue blocks after about 340 unfinished commands. Urgent work may add an eighth.
    window = 256
    batch_size = 128
    slab_size = 4 << 20
    # Drivers order whole memory objects between queues, so what may go by another gets its own.
    max_slab_block = 256 << 10

    def __init__(self, info: DeviceInfo) -> None:
        self.context = context = Context(info._target)
        self.garbage = context.garbage
        self._quirks = context.quirks
        self._load = kernels.load if info._target.takes_binaries else from_source.load
        self.calls_block_each_other = self._quirks.one_lock
        self._queue = context.queue  # the one that has the latest work
        self._events: dict[Ticket, None] = {}
        self._timed: list[c_void_p] = []
        try:
            # A command buffer can't hold the write that stands in for a fill.
            version = None if self._quirks.fills_fail else command_buffers.version_of(context)
            self._warm_up()
        except Error:
            self.close()
            raise
        self._extension = command_buffers.Extension(context, version) if version else None
        self.has_native_graphs = version is not None
        self.prefers_native_graphs = self.has_native_graphs and self._quirks.prefers_command_buffers

    def allocate(self, size: int, host: bool) -> Allocation:
        return self.context.allocate(size, host)

    def free(self, allocation: Allocation) -> None:
        self.context.free(allocation)

    def load(self, part: Part) -> Mapping[str, kernels.Kernel]:
        return self._load(self.context, part)

    def launch(self, kernel: Any, grid: Grid, arguments: Sequence[Region | int | None]) -> Any:
        return steps.Launch(self.context, kernel, grid, arguments)

    def copy(self, source: Region, target: Region) -> Any:
        return steps.copy(self.context, source, target)

    def stage(self, region: Region, staging: Allocation, down: bool) -> steps.Stage:
        return steps.Stage(self.context, region, staging.address, down)

    def fill(self, target: Region, pattern: bytes) -> tuple[Any, int]:
        made = steps.fill(self.context, target, pattern)
        return made[0] if len(made) == 1 else steps.Series([(s, b"") for s in made]), len(made)

    def record(
        self, commands: Sequence[Command], native: bool
    ) -> Generator[None, None, list[tuple[Any, int, int]]]:
        parts: list[tuple[Any, int, int]] = []
        series, weight = steps.Series([]), 0
        for command in commands:
            series.steps.append((command.op.step, command.data))
            weight += command.op.weight
            if weight >= _PART_WEIGHT or command is commands[-1]:
                step: Any = series
                if native and self._extension is not None:
                    step = yield from self._record_natively(self._extension, series)
                parts.append((step, weight, len(series.steps)))
                series, weight = steps.Series([]), 0
                yield
        return parts

    def submit(self, commands: Sequence[Command], timed: bool) -> Ticket:
        queue = self.context.timed_queue if timed else self.context.queue
        if queue is not self._queue:
            self._switch_to(queue)
        cl, event = self.context.quick, c_void_p()
        last = commands[-1] if commands and not timed else None
        command = None
        try:
            # The queue is in order, so levels need no barriers.
            for command in commands:
                if timed:
                    self._enqueue_timed(queue, command)
                else:
                    out = byref(event) if command is last else None
                    command.op.step.enqueue(queue, command.data, out)
        except DeviceLostError:
            raise
        except Error as error:
            index = commands.index(command)
            raise Refused(error, index, index + 1) from error.__cause__
        status = 0 if last else cl.clEnqueueMarkerWithWaitList(queue, 0, None, byref(event))
        if status:
            raise lost(status, "submitting")
        timed_events, self._timed = self._timed, []
        return self._flush(queue, event, timed_events)

    def poll(self, ticket: Ticket) -> bool:
        cl = self.context.quick
        if not self._has_ended(cl, ticket.event):
            return False
        if not self._quirks.polls_synchronise:
            self._wait_for(cl, ticket.event)  # returns at once, and orders the other queues' work
        return True

    def wait(self, ticket: Ticket, stop: threading.Event, until: float = math.inf) -> None:
        if not self._quirks.waits_spin:
            self._wait_for(self.context.blocking, ticket.event)
            return
        began = time.perf_counter()
        while not self._has_ended(self.context.blocking, ticket.event) and not stop.is_set():
            if time.perf_counter() > until:
                return
            # Naps grow with the wait, so they add a few percent to it and cost next to no CPU.
            time.sleep(min((time.perf_counter() - began) / 32 + 2e-5, _LONGEST_NAP))

    def timings(self, ticket: Ticket) -> list[tuple[float, float]]:
        def read(event: c_void_p, what: int) -> float:
            value = ctypes.c_uint64()
            self.context.quick.clGetEventProfilingInfo(event, what, 8, byref(value), None)
            return value.value * 1e-9

        return [
            (
                read(first or last, api.PROFILING_COMMAND_START),
                read(last, api.PROFILING_COMMAND_END),
            )
            for first, last in zip(ticket.timed[::2], ticket.timed[1::2], strict=True)
        ]

    def recycle(self, ticket: Ticket) -> None:
        del self._events[ticket]
        self.context.quick.clReleaseEvent(ticket.event)  # its command has ended, so it can't wait
        if ticket.timed:
            self._release(ticket.timed)

    def transfer(self, source: Region, target: Region) -> None:
        cl = self.context.blocking
        event = self._enqueue_transfer(cl, source, target)[1]
        try:
            self._wait_for(cl, event)
        finally:
            cl.clReleaseEvent(event)

    def start_transfer(self, source: Region, target: Region) -> Ticket:
        return self._flush(*self._enqueue_transfer(self.context.quick, source, target), [])

    def finish(self) -> None:
        for queue in self.context.queues:
            # Any other failure means that nothing runs there any more.
            if all(
                self.context.blocking.clFinish(queue) == api.OUT_OF_HOST_MEMORY for _ in range(2)
            ):
                raise lost(api.OUT_OF_HOST_MEMORY, "closing it")

    def close(self) -> None:
        for ticket in list(self._events):
            self.recycle(ticket)
        self._release(self._timed)
        self.context.close()

    def _record_natively(
        self, extension: command_buffers.Extension, series: steps.Series
    ) -> Generator[None, None, Any]:
        recorded = command_buffers.CommandBuffer(extension, series)
        try:
            yield from recorded.record()
        except UnsupportedError:
            if not self.prefers_native_graphs:
                raise
            return series  # command buffers were our own choice, which must not fail a graph
        return recorded

    def _flush(self, queue: c_void_p, event: c_void_p, timed: list[c_void_p]) -> Ticket:
        ticket = Ticket(event, timed)
        self._events[ticket] = None
        status = self.context.quick.clFlush(queue)
        if status:
            raise lost(status, "submitting")
        return ticket

    def _enqueue_transfer(
        self, cl: api.Functions, source: Region, target: Region
    ) -> tuple[c_void_p, c_void_p]:
        context = self.context
        queue = context.download_queue if target.allocation.address else context.upload_queue
        if not (source.entire or target.entire):
            queue = self._queue  # two queues must not use one memory object at a time
        step, event = steps.copy(context, source, target), c_void_p()
        enqueue = getattr(cl, step.function)
        check(enqueue(queue, *step.arguments, 0, None, byref(event)), "copying a buffer")
        return queue, event

    def _enqueue_timed(self, queue: c_void_p, command: Command) -> None:
        step, first, last = command.op.step, c_void_p(), c_void_p()
        extra = (byref(first),) if type(step) is steps.Series else ()
        try:
            step.enqueue(queue, command.data, byref(last), *extra)
        except Error:
            self._release([first])
            raise
        self._timed += (first, last)

    def _release(self, events: list[c_void_p]) -> None:
        for event in filter(None, events):
            self.context.quick.clReleaseEvent(event)

    def _has_ended(self, cl: api.Functions, event: c_void_p) -> bool:
        state = c_int32()
        status = cl.clGetEventInfo(
            event, api.EVENT_COMMAND_EXECUTION_STATUS, _STATUS_SIZE, byref(state), None
        )
        if status or state.value < 0:
            raise lost(status or state.value, "running work")
        return not state.value

    def _wait_for(self, cl: api.Functions, event: c_void_p) -> None:
        status = cl.clWaitForEvents(1, byref(event))
        if status:
            raise lost(status, "running work")

    def _switch_to(self, queue: c_void_p) -> None:
        cl, event = self.context.quick, c_void_p()
        status = (
            cl.clEnqueueMarkerWithWaitList(self._queue, 0, None, byref(event))
            or cl.clFlush(self._queue)
            or cl.clEnqueueBarrierWithWaitList(queue, 1, byref(event), None)
        )
        if event:
            self.context.own(self.context.blocking.clReleaseEvent, event)
        if status:
            raise lost(status, "submitting")
        self._queue = queue

    def _warm_up(self) -> None:
        """Drivers set queues up, and build their own fill and copy kernels, at first use."""
        context = self.context
        scratch = context.allocate(1024, host=False)
        try:
            first, second = Region(scratch, 0, 256), Region(scratch, 512, 256)
            work = [steps.copy(context, first, second)]
            work += [steps.fill(context, first, bytes(range(1 << n)))[0] for n in range(8)]
            for queue in (context.queue, context.timed_queue):
                for step in work:
                    enqueue = getattr(context.blocking, step.function)
                    check(enqueue(queue, *step.arguments, 0, None, None), "opening it")
                check(context.blocking.clFinish(queue), "opening it")
        finally:
            self.finish()
            context.free(scratch)
