"""Submits batches to a Vulkan device: one command buffer and one fence for each."""

import contextlib
import math
import threading
import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from aiogpu._backends.artifacts import Part
from aiogpu._backends.info import DeviceInfo
from aiogpu._backends.seam import Grid, Refused, Region
from aiogpu._backends.vulkan import pipelines
from aiogpu._backends.vulkan.api import check, ffi, vk
from aiogpu._backends.vulkan.context import Allocation, Context, Queue
from aiogpu._backends.vulkan.recording import AGAIN, BETWEEN, ONCE, SHARED, Recorder, Recording
from aiogpu._backends.vulkan.steps import Copy, Fill, Launch, Replay, Series, Stage
from aiogpu._backends.vulkan.timestamps import Timestamps
from aiogpu._errors import DeviceLostError, Error
from aiogpu._scheduling.work import Command

_PART_SIZE = 128  # commands of a graph that is not native, in one batch
_SLICE = 32  # commands of a graph that are recorded between two looks at the clock
_WARM_TICKETS = 16
_WARM_SIDES = 6  # for each direction: one for each thread that may copy
_WAIT_SECONDS = 0.1


class Ticket:
    __slots__ = ("fence", "recorder", "recordings", "timestamps")

    def __init__(self, recorder: Recorder, recordings: list[Recording]) -> None:
        """Submits the recordings."""
        self.fence = recorder.submit(recordings)
        self.recorder = recorder
        self.recordings = recordings
        self.timestamps: Timestamps | None = None


class VulkanBackend:
    window = 2048
    batch_size = 128
    slab_size = 64 << 20
    max_slab_block = 16 << 20
    calls_block_each_other = False
    has_native_graphs = True
    prefers_native_graphs = True

    def __init__(self, info: DeviceInfo) -> None:
        self.context = context = Context(info._target)
        self.garbage = context.garbage
        self._recorders: list[Recorder] = []
        self._side: dict[Queue, list[Recorder]] = {}  # for transfers, and not in use now
        self._last: tuple[int, object] = (0, b"")  # the last launch that went alone
        self._spare_timestamps: list[Timestamps] = []
        self._timestamps: list[Timestamps] = []
        try:
            self._recorder = self._add_recorder(context.queue)
            self._recorder.spare_scratch.append(self._recorder.scratch(0))
            self._barrier = Recording(self._recorder, SHARED)
            self._barrier.barrier()
            self._barrier.end()
            # Queues, fences and command buffers take milliseconds at first, so not on the loop.
            tickets = [self.submit([], timed=False) for _ in range(_WARM_TICKETS)]
            sides = 1 if info.kind == "cpu" else _WARM_SIDES
            for queue in (context.upload_queue, context.download_queue) * sides:
                recorder = self._side_recorder(queue)
                recording = Recording(recorder)
                recording.end()
                tickets.append(Ticket(recorder, [recording]))
            for ticket in tickets:
                self.wait(ticket, _NEVER)
                self.recycle(ticket)
        except (Error, Refused) as error:
            self.finish()
            self.close()
            raise (error.error if isinstance(error, Refused) else error) from error.__cause__

    def allocate(self, size: int, host: bool) -> Allocation:
        return self.context.allocate(size, host)

    def free(self, allocation: Allocation) -> None:
        self.context.free(allocation)

    def load(self, part: Part) -> Mapping[str, pipelines.Pipeline]:
        return pipelines.load(self.context, part, keep_cache=False)[0]

    def launch(self, kernel: Any, grid: Grid, arguments: Sequence[Region | int | None]) -> Launch:
        return Launch(kernel, grid, arguments)

    def copy(self, source: Region, target: Region) -> Copy:
        return Copy(source, target)

    def stage(self, region: Region, staging: Allocation, down: bool) -> Stage:
        return Stage(region, staging, down)

    def fill(self, target: Region, pattern: bytes) -> tuple[Fill, int]:
        return Fill(target, pattern), 1 if 4 % len(pattern) == 0 else 16

    def record(
        self, commands: Sequence[Command], native: bool
    ) -> Generator[None, None, list[tuple[Any, int, int]]]:
        if not native:
            parts = [commands[i : i + _PART_SIZE] for i in range(0, len(commands), _PART_SIZE)]
            return [(Series(part), len(part), len(part)) for part in parts]
        recording = Recording(self._recorder, SHARED)
        recording.alive.append(commands)
        for start in range(0, len(commands), _SLICE):
            if start and commands[start].level != commands[start - 1].level:
                recording.barrier()
            Series(commands[start : start + _SLICE]).encode(recording, b"")
            yield
        recording.end()
        return [(Replay(recording), 1, len(commands))]

    def submit(self, commands: Sequence[Command], timed: bool) -> Ticket:
        try:
            timestamps = self._take_timestamps() if timed else None
            recordings = self._encode(commands, timestamps)
            ticket = Ticket(self._recorder, recordings)
        except DeviceLostError:
            raise
        except Error as error:
            raise Refused(error, 0, len(commands)) from error.__cause__
        ticket.timestamps = timestamps
        return ticket

    def poll(self, ticket: Ticket) -> bool:
        result = self.context.quick.vkGetFenceStatus(self.context.handle, ticket.fence)
        if result < 0:
            self._check_wait(result)
        return not result

    def wait(self, ticket: Ticket, stop: threading.Event, until: float = math.inf) -> None:
        context = self.context
        fences = ffi.new("VkFence[]", [ffi.cast("VkFence", ticket.fence.value)])
        result = vk.VK_TIMEOUT
        while result == vk.VK_TIMEOUT and not stop.is_set():
            seconds = min(until - time.perf_counter(), _WAIT_SECONDS)
            if seconds <= 0:
                break
            wait = context.blocking.vkWaitForFences
            result = wait(context.device, 1, fences, 1, int(seconds * 1e9))
        self._check_wait(result)

    def timings(self, ticket: Ticket) -> list[tuple[float, float]]:
        return ticket.timestamps.read() if ticket.timestamps else []

    def recycle(self, ticket: Ticket) -> None:
        recorder = ticket.recorder
        recorder.spare_fences.append(ticket.fence)
        ticket.recordings[0].pending = False
        ticket.recordings = []
        if ticket.timestamps is not None:
            self._spare_timestamps.append(ticket.timestamps)
        if recorder is not self._recorder:
            self._side[recorder.queue].append(recorder)

    def transfer(self, source: Region, target: Region) -> None:
        ticket = self.start_transfer(source, target)
        self.wait(ticket, _NEVER)
        self.recycle(ticket)

    def start_transfer(self, source: Region, target: Region) -> Ticket:
        context = self.context
        queue = context.download_queue if target.allocation.address else context.upload_queue
        recorder = self._side_recorder(queue)
        recording = Recording(recorder)
        Copy(source, target).encode(recording, b"")
        recording.end()
        return Ticket(recorder, [recording])

    def finish(self) -> None:
        context = self.context
        with contextlib.ExitStack() as locks:
            for queue in {context.queue, context.upload_queue, context.download_queue}:
                locks.enter_context(queue.lock)
            wait = context.blocking.vkDeviceWaitIdle
            result = wait(context.device) and wait(context.device)  # twice, if it fails
        if result != vk.VK_ERROR_DEVICE_LOST:  # a lost device is as idle as it will ever be
            self._check_wait(result)

    def close(self) -> None:
        for recorder in self._recorders:
            recorder.close()
        for timestamps in self._timestamps:
            timestamps.close()
        self.context.close()

    def _encode(
        self, commands: Sequence[Command], timestamps: Timestamps | None
    ) -> list[Recording]:
        if len(commands) == 1 and timestamps is None:
            step = commands[0].op.step
            if type(step) is Replay:
                return [self._barrier, step.recording] if commands[0].level else [step.recording]
            # One with uniform values is not kept, as its recording holds scratch memory.
            if type(step) is Launch and not commands[0].level and not step.blocks:
                return [self._encode_alone(step, commands[0].data)]
        recording = Recording(self._recorder)
        recordings = [recording]
        barrier = recording.api.vkCmdPipelineBarrier
        level = 0
        if timestamps:
            timestamps.reset(recording)
        for command in commands:
            if command.level != level:
                level = command.level
                barrier(recording.handle, *BETWEEN)
            if timestamps:
                timestamps.write(recording)
            step = command.op.step
            if type(step) is Replay:
                # Barriers reach across command buffers, as long as they are submitted in order.
                recording.end()
                recording = Recording(self._recorder)
                recordings += [step.recording, recording]
            else:
                step.encode(recording, command.data)
            if timestamps:
                timestamps.write(recording)
        recording.end()
        return recordings

    def _encode_alone(self, step: Launch, data: bytes) -> Recording:
        """A launch that goes alone twice running keeps its command buffer for the next time."""
        kept = step.kept
        if kept is not None and kept[0] == data and not kept[1].pending:
            recording = kept[1]
        else:
            again = self._last == (id(step), data)
            self._last = (id(step), data)
            recording = Recording(self._recorder, AGAIN if again else ONCE)
            step.encode(recording, data)
            recording.end()
            step.kept = (data, recording) if again else None
        recording.pending = True
        return recording

    def _take_timestamps(self) -> Timestamps | None:
        if not Timestamps.supported(self.context):
            return None
        if self._spare_timestamps:
            return self._spare_timestamps.pop()
        self._timestamps.append(Timestamps(self.context, 2 * self.batch_size))
        return self._timestamps[-1]

    def _side_recorder(self, queue: Queue) -> Recorder:
        try:
            return self._side.setdefault(queue, []).pop()
        except IndexError:
            return self._add_recorder(queue)

    def _add_recorder(self, queue: Queue) -> Recorder:
        recorder = Recorder(self.context, queue)
        self._recorders.append(recorder)
        return recorder

    def _check_wait(self, result: int) -> None:
        try:
            check(result, "waiting for work")
        except DeviceLostError:
            raise
        except Error as error:
            # There is no telling any more what the device has finished with.
            raise DeviceLostError(f"{error}. Close the device and open it anew") from error


_NEVER = threading.Event()
