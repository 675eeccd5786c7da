"""An open Vulkan device: sets its player up, and words what the driver refuses."""

from collections.abc import Mapping
from typing import Any

from aiogpu._backends.artifacts import Part
from aiogpu._backends.info import DeviceInfo
from aiogpu._backends.seam import must_share_cores
from aiogpu._backends.vulkan import pipelines, player
from aiogpu._backends.vulkan.api import classify, number, vk
from aiogpu._backends.vulkan.context import BoundBuffer, Context
from aiogpu._core import Op, Player
from aiogpu._errors import DeviceLostError, Error


class VulkanBackend:
    window = 2048
    batch_size = 256
    slab_size = 64 << 20
    max_slab_block = 16 << 20
    has_native_graphs = True
    prefers_native_graphs = True
    replays_in_one = True

    def __init__(self, info: DeviceInfo) -> None:
        self.context = context = Context(info._target)
        self.garbage = context.garbage
        self._pools: list[Any] = []
        self._scratch = _Scratch(context)
        (main, _), *_, (side, _) = context.queues
        *work, upload, download = [handle for _, handle in context.queues]
        flags = vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        try:
            for family in (main, side):
                self._pools.append(
                    context.create(
                        "CommandPool", "COMMAND_POOL", flags=flags, queueFamilyIndex=family
                    )
                )
            self.player: Player = player.VulkanPlayer(
                context.api.address_of,
                number(context.device),
                work,
                (upload, download),
                (number(self._pools[0]), number(self._pools[1])),
                context.max_push_descriptors > 0,
                context.physical.families[main].timestampValidBits,
                context.physical.limits.timestampPeriod * 1e-9,
                self._scratch.allocate,
                must_share_cores(info),
            )
        except Error:
            self.close()
            raise

    def allocate(self, size: int, host: bool) -> BoundBuffer:
        return self.context.allocate(size, host)

    def free(self, allocation: BoundBuffer) -> None:
        self.context.free(allocation)

    def load(self, part: Part) -> Mapping[str, pipelines.Pipeline]:
        return pipelines.load(self.context, part, keep_cache=False)[0]

    def refusal(self, status: int, op: Op | None) -> Error:
        return classify(status, "submitting work")

    def loss(self, status: int) -> DeviceLostError:
        error = classify(status, "waiting for work")
        if isinstance(error, DeviceLostError):
            return error
        lost = DeviceLostError(f"{error}. Close the device and open it anew")
        lost.__cause__ = error
        return lost

    def finish(self) -> None:
        wait, device = self.context.api.vkDeviceWaitIdle, self.context.device
        result = wait(device) and wait(device)  # twice, if it fails
        if result == vk.VK_ERROR_DEVICE_LOST:  # and so as idle as it will ever be
            self.player.note_lost(result)
        elif result:
            raise self.loss(result)

    def close(self) -> None:
        for pool in self._pools:
            self.context.destroy("CommandPool", pool)
        for allocation in self._scratch.made:
            self.context.free(allocation)
        self.context.close()


class _Scratch:
    """Host memory that the player asks for, and keeps until the device closes."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.made: list[BoundBuffer] = []

    def allocate(self, size: int) -> BoundBuffer | int:
        try:
            self.made.append(self._context.allocate(size, host=True))
        except DeviceLostError:
            return int(vk.VK_ERROR_DEVICE_LOST)
        except Error:
            return int(vk.VK_ERROR_OUT_OF_HOST_MEMORY)
        return self.made[-1]
