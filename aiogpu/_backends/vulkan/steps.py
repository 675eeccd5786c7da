"""Launches, copies and fills, each ready to be recorded with few calls."""

import math
import struct
from collections.abc import Sequence
from ctypes import c_uint32, c_uint64
from typing import Any

from aiogpu._backends.seam import Grid, Region
from aiogpu._backends.vulkan.api import vk
from aiogpu._backends.vulkan.context import Allocation
from aiogpu._backends.vulkan.descriptors import Sets, describe
from aiogpu._backends.vulkan.pipelines import Pipeline
from aiogpu._backends.vulkan.recording import Recording
from aiogpu._languages.signature import Parameter
from aiogpu._scheduling.work import Command

_BIND_POINT = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_STAGE = vk.VK_SHADER_STAGE_COMPUTE_BIT
_COPY = struct.Struct("QQQ")  # VkBufferCopy
_SEED_BYTES = 4096


class Launch:
    __slots__ = ("_groups", "_infos", "_pipeline", "_sets", "blocks", "kept")

    def __init__(self, pipeline: Pipeline, grid: Grid, arguments: Sequence[Any]) -> None:
        assert grid.groups is not None
        self._pipeline = pipeline
        self._groups = grid.groups
        self._sets: Sets | None = None
        self.kept: tuple[bytes, Recording] | None = None  # a recording of it alone, with its data
        # With uniform blocks in the command's data: for each binding its bytes, or their size.
        self.blocks: list[bytes | int] = []
        parameters: Sequence[Parameter] = pipeline.signature.parameters
        if not pipeline.binds_all:
            arguments = [a for a, p in zip(arguments, parameters, strict=False) if not p.unused]
            parameters = [parameter for parameter in parameters if not parameter.unused]
        for region in arguments:
            if region is not None and region.binding is None:
                region.binding = describe(region.allocation, region.offset, region.size)
        if None in arguments:
            self._infos = b""
            for region, parameter in zip(arguments, parameters, strict=False):
                self.blocks.append(region.binding if region else parameter.type.size)
        else:
            self._infos = b"".join([region.binding for region in arguments])

    def encode(self, recording: Recording, data: bytes) -> None:
        api, commands, pipeline = recording.api, recording.handle, self._pipeline
        if recording.pipeline is not pipeline:
            api.vkCmdBindPipeline(commands, _BIND_POINT, pipeline.handle)
            recording.pipeline = pipeline
            recording.constants = b""
            recording.infos = b""
        infos = self._stash_blocks(recording, data) if self.blocks else self._infos
        if infos != recording.infos:
            recording.infos = infos
            descriptors = pipeline.descriptors
            if descriptors.pushes:
                descriptors.push(commands, pipeline.layout, infos)
            else:
                if self._sets is None or self.blocks:
                    self._sets = descriptors.write(infos)
                recording.alive.append(self._sets)
                descriptors.bind(commands, pipeline.layout, self._sets)
        if data != recording.constants and pipeline.push_size:
            recording.constants = data
            api.vkCmdPushConstants(commands, pipeline.layout, _STAGE, 0, pipeline.push_size, data)
        api.vkCmdDispatch(commands, *self._groups)

    def _stash_blocks(self, recording: Recording, data: bytes) -> bytes:
        infos, start = b"", self._pipeline.push_size
        for block in self.blocks:
            if isinstance(block, bytes):
                infos += block
            else:
                infos += describe(*recording.stash(data[start : start + block]), block)
                start += block
        return infos


def _regions(source: int, target: int, size: int) -> tuple[int, bytes]:
    """A count and that many VkBufferCopy: whole words apart from the odd bytes at either end.

    MoltenVK gives a region that is not all aligned words to one GPU thread, byte by byte.
    """
    if not (source | target | size) & 3 or (source ^ target) & 3 or size < 8:
        return 1, _COPY.pack(source, target, size)
    head = -source % 4
    tail = size - (size - head) % 4
    pieces = [(start, end) for start, end in ((0, head), (head, tail), (tail, size)) if start < end]
    return len(pieces), b"".join(_COPY.pack(source + a, target + a, b - a) for a, b in pieces)


class Copy:
    __slots__ = ("_arguments", "_to_host")

    def __init__(self, source: Region, target: Region) -> None:
        where = _regions(source.offset, target.offset, source.size)
        self._arguments = (source.allocation.handle, target.allocation.handle, *where)
        self._to_host = bool(target.allocation.address)

    def encode(self, recording: Recording, data: bytes) -> None:
        recording.api.vkCmdCopyBuffer(recording.handle, *self._arguments)
        if self._to_host:
            recording.writes_host = True


class Stage:
    __slots__ = ("_device", "_down", "_offset", "_size", "_staging")

    def __init__(self, region: Region, staging: Allocation, down: bool) -> None:
        self._device, self._staging = region.allocation.handle, staging.handle
        self._offset, self._size = region.offset, region.size
        self._down = down

    def encode(self, recording: Recording, offset: int) -> None:
        copy = recording.api.vkCmdCopyBuffer
        if self._down:
            where = _regions(self._offset, offset, self._size)
            copy(recording.handle, self._device, self._staging, *where)
            recording.writes_host = True
        else:
            where = _regions(offset, self._offset, self._size)
            copy(recording.handle, self._staging, self._device, *where)


class Fill:
    """Vulkan fills whole aligned words with one word. All else is copied from a seed."""

    __slots__ = ("_pattern", "_target")

    def __init__(self, target: Region, pattern: bytes) -> None:
        self._target = target
        self._pattern = pattern

    def encode(self, recording: Recording, data: bytes) -> None:
        target, pattern = self._target, self._pattern
        start, end = target.offset, target.offset + target.size
        first, last = -(-start // 4) * 4, end // 4 * 4
        if 4 % len(pattern) or first >= last:
            self._double(recording)
            return
        repeated = pattern * 12
        word = c_uint32.from_buffer_copy(repeated, first - start)
        recording.api.vkCmdFillBuffer(
            recording.handle,
            target.allocation.handle,
            c_uint64(first),
            c_uint64(last - first),
            word,
        )
        for left, right in ((start, first), (last, end)):
            if left < right:
                edge = repeated[(left - start) % 4 :][: right - left]
                self._copy(recording, *recording.stash(edge), left, len(edge))

    def _double(self, recording: Recording) -> None:
        target, pattern = self._target, self._pattern
        # Whole words, placed within a word as the target is, so that every copy can be aligned.
        unit, skew = math.lcm(len(pattern), 4), target.offset % 4
        seed = (pattern * (unit // len(pattern) * max(_SEED_BYTES // unit, 1)))[: target.size]
        scratch, offset = recording.stash(bytes(skew) + seed)
        self._copy(recording, scratch, offset + skew, target.offset, len(seed))
        done = len(seed)
        while done < target.size:
            size = min(done, target.size - done)
            recording.barrier()
            self._copy(recording, target.allocation, target.offset, target.offset + done, size)
            done += size

    def _copy(
        self, recording: Recording, source: Allocation, offset: int, to: int, size: int
    ) -> None:
        target = Region(self._target.allocation, to, size)
        Copy(Region(source, offset, size), target).encode(recording, b"")


class Series:
    """Commands that are recorded anew each time, with a barrier wherever the level rises."""

    __slots__ = ("_commands",)

    def __init__(self, commands: Sequence[Command]) -> None:
        self._commands = commands

    def encode(self, recording: Recording, data: bytes) -> None:
        level = self._commands[0].level
        for command in self._commands:
            if command.level != level:
                level = command.level
                recording.barrier()
            command.op.step.encode(recording, command.data)


class Replay:
    """A finished, reusable command buffer. It is submitted beside the others, not recorded."""

    __slots__ = ("recording",)

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
