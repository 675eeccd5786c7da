"""Command buffers and fences, both recycled, and what recorded commands need to stay alive."""

import ctypes
from typing import Any

from aiogpu._backends.vulkan.api import Structs, check, ffi, pointer, vk
from aiogpu._backends.vulkan.context import Allocation, Context, Queue

_COPY = vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_COPY_WRITE = vk.VK_ACCESS_TRANSFER_WRITE_BIT
_STAGES = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | _COPY
_WRITES = vk.VK_ACCESS_SHADER_WRITE_BIT | _COPY_WRITE
_READS = (
    vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_UNIFORM_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT
)
_SCRATCH_BYTES = 256 * 1024
_structs = Structs()


def _barrier(stages: int, access: int, next_stages: int, next_access: int) -> tuple[Any, ...]:
    info = _structs.new(
        "VkMemoryBarrier", "MEMORY_BARRIER", srcAccessMask=access, dstAccessMask=next_access
    )
    return (stages, next_stages, 0, 1, pointer(info), 0, None, 0, None)


def _begin(flags: int) -> ctypes.c_void_p:
    return pointer(
        _structs.new("VkCommandBufferBeginInfo", "COMMAND_BUFFER_BEGIN_INFO", flags=flags)
    )


# One global barrier is what drivers do anyway, and is far cheaper to record than one per buffer.
BETWEEN = _barrier(_STAGES, _WRITES, _STAGES, _READS | _WRITES)
# A fence alone doesn't make the device's writes visible to the host.
TO_HOST = _barrier(_COPY, _COPY_WRITE, vk.VK_PIPELINE_STAGE_HOST_BIT, vk.VK_ACCESS_HOST_READ_BIT)
ONCE = _begin(vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
AGAIN = _begin(0)  # after it has ended
SHARED = _begin(vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)  # at any time


class Recorder:
    """One queue's command buffers and fences. Used by one thread at a time."""

    def __init__(self, context: Context, queue: Queue) -> None:
        self.context = context
        self.queue = queue
        self.spare_buffers: list[ctypes.c_void_p] = []
        self.spare_scratch: list[Allocation] = []
        self.spare_fences: list[ctypes.c_void_p] = []
        self._scratch: list[Allocation] = []
        self._fences: list[Any] = []
        self._pool = context.create(
            "CommandPool",
            "COMMAND_POOL",
            flags=vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
            queueFamilyIndex=queue.family,
        )
        self._submit = Structs().new("VkSubmitInfo", "SUBMIT_INFO")
        self._submit_pointer = pointer(self._submit)
        self._make_room(4)

    def command_buffer(self) -> ctypes.c_void_p:
        if self.spare_buffers:
            return self.spare_buffers.pop()
        info = Structs().new(
            "VkCommandBufferAllocateInfo",
            "COMMAND_BUFFER_ALLOCATE_INFO",
            commandPool=self._pool,
            commandBufferCount=1,
        )
        # A new one gets its memory when first begun, which can wait behind a large allocation
        # on another thread. So that is done without the GIL.
        api, handle = self.context.blocking, ffi.new("VkCommandBuffer *")
        check(api.vkAllocateCommandBuffers(self.context.device, info, handle), "recording")
        begin = ffi.cast("VkCommandBufferBeginInfo *", ONCE.value)
        check(api.vkBeginCommandBuffer(handle[0], begin), "recording")
        check(api.vkEndCommandBuffer(handle[0]), "recording")
        return pointer(handle[0])

    def scratch(self, size: int) -> Allocation:
        for index, spare in enumerate(self.spare_scratch):
            if spare.size >= size:
                return self.spare_scratch.pop(index)
        # Rare, small, and never waits for a kernel.
        self._scratch.append(self.context.allocate(max(size, _SCRATCH_BYTES), host=True))
        return self._scratch[-1]

    def submit(self, recordings: "list[Recording]") -> ctypes.c_void_p:
        """Returns the fence, which goes back to `spare_fences` once it has signalled."""
        context = self.context
        if self.spare_fences:
            fence = self.spare_fences.pop()
            if result := context.quick.vkResetFences(context.handle, 1, ctypes.byref(fence)):
                check(result, "submitting")
        else:
            self._fences.append(context.create("Fence", "FENCE"))
            fence = pointer(self._fences[-1])
        if len(recordings) > len(self._buffers):
            self._make_room(len(recordings))
        for index, recording in enumerate(recordings):
            self._buffers[index] = recording.handle.value
        self._submit.commandBufferCount = len(recordings)
        with self.queue.lock:
            result = context.quick.vkQueueSubmit(self.queue.handle, 1, self._submit_pointer, fence)
        if result:
            self.spare_fences.append(fence)
            check(result, "submitting")
        return fence

    def _make_room(self, count: int) -> None:
        self._buffers = ffi.new("uintptr_t[]", count)
        self._submit.pCommandBuffers = ffi.cast("VkCommandBuffer *", self._buffers)

    def close(self) -> None:
        self.context.destroy("CommandPool", self._pool)
        for fence in self._fences:
            self.context.destroy("Fence", fence)
        for allocation in self._scratch:
            self.context.free(allocation)


class Recording:
    """A command buffer. Whoever submits it holds it until it has run; dropping it recycles it."""

    __slots__ = (
        "_recorder",
        "_scratch",
        "_used",
        "alive",
        "api",
        "constants",
        "ended",
        "handle",
        "infos",
        "pending",
        "pipeline",
        "writes_host",
    )

    def __init__(self, recorder: Recorder, usage: ctypes.c_void_p = ONCE) -> None:
        self.ended = self.pending = False
        self._recorder = recorder
        self._scratch: list[Allocation] = []
        self._used = 0
        self.api = recorder.context.quick
        self.alive: list[Any] = []
        self.writes_host = False
        # What is bound now, so that a launch records only what it changes.
        self.pipeline: Any = None
        self.infos: bytes | None = None
        self.constants: bytes | None = None
        self.handle = recorder.command_buffer()
        check(self.api.vkBeginCommandBuffer(self.handle, usage), "recording")

    def __del__(self) -> None:
        # One that was left half recorded can't be begun again; it goes with the pool.
        if self.ended:
            self._recorder.spare_buffers.append(self.handle)
        self._recorder.spare_scratch += self._scratch

    def barrier(self) -> None:
        self.api.vkCmdPipelineBarrier(self.handle, *BETWEEN)

    def stash(self, data: bytes) -> tuple[Allocation, int]:
        """Puts bytes where the device can read them for as long as this recording lives."""
        if not self._scratch or self._used + len(data) > self._scratch[-1].size:
            self._scratch.append(self._recorder.scratch(len(data)))
            self._used = 0
        scratch, offset = self._scratch[-1], self._used
        ffi.memmove(ffi.cast("char *", scratch.address + offset), data, len(data))
        self._used += -(-len(data) // 256) * 256  # the strictest alignment that a device may ask
        return scratch, offset

    def end(self) -> None:
        if self.writes_host:
            self.api.vkCmdPipelineBarrier(self.handle, *TO_HOST)
        check(self.api.vkEndCommandBuffer(self.handle), "recording")
        self.ended = True
