"""Device timestamps around the commands of one batch."""

import ctypes

from aiogpu._backends.vulkan.api import pointer, vk
from aiogpu._backends.vulkan.context import Context
from aiogpu._backends.vulkan.recording import Recording


class Timestamps:
    def __init__(self, context: Context, capacity: int) -> None:
        self._context = context
        self._capacity = capacity
        self._count = 0
        self._pool = context.create(
            "QueryPool", "QUERY_POOL", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=capacity
        )
        self._handle = pointer(self._pool)

    @staticmethod
    def supported(context: Context) -> bool:
        return bool(context.physical.families[context.queue.family].timestampValidBits)

    def reset(self, recording: Recording) -> None:
        self._count = 0
        recording.api.vkCmdResetQueryPool(recording.handle, self._handle, 0, self._capacity)

    def write(self, recording: Recording) -> None:
        stage = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
        recording.api.vkCmdWriteTimestamp(recording.handle, stage, self._handle, self._count)
        self._count += 1

    def read(self) -> list[tuple[float, float]]:
        context = self._context
        ticks = (ctypes.c_uint64 * self._count)()
        if not self._count or context.quick.vkGetQueryPoolResults(
            context.handle,
            self._handle,
            0,
            self._count,
            ctypes.c_size_t(ctypes.sizeof(ticks)),
            ticks,
            ctypes.c_uint64(8),
            vk.VK_QUERY_RESULT_64_BIT,
        ):
            return []
        period = context.physical.limits.timestampPeriod * 1e-9
        mask = (1 << context.physical.families[context.queue.family].timestampValidBits) - 1
        seconds = [(ticks[0] + (tick - ticks[0] & mask)) * period for tick in ticks]  # it may wrap
        return list(zip(seconds[::2], seconds[1::2], strict=True))

    def close(self) -> None:
        self._context.destroy("QueryPool", self._pool)
