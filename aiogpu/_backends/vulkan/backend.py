"""An open Vulkan device: sets its player up, and words what the driver refuses."""

from collections.abc import Callable, Mapping
from typing import Any

from aiogpu._backends.artifacts import Part
from aiogpu._backends.images import ImageForm
from aiogpu._backends.info import DeviceInfo
from aiogpu._backends.seam import must_share_cores
from aiogpu._backends.vulkan import box, images, pipelines, player
from aiogpu._backends.vulkan.api import classify, number, vk
from aiogpu._backends.vulkan.context import Bound, Context
from aiogpu._core import STOPPED_STATUS, Op, Player
from aiogpu._errors import ClosedError, DeviceLostError, Error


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
        self._unsettled: list[Bound] = []
        self.images = images.support_of(context.physical)
        self._supplies = _Supplies(context)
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
                self._supplies.allocate,
                self._supplies.load_box_copy,
                images.NUMBERS,
                info.kind == "cpu",
                must_share_cores(info),
            )
        except Error:
            self.close()
            raise

    def allocate(self, size: int, host: bool) -> Bound:
        return self.context.allocate(size, host)

    def allocate_image(self, form: ImageForm) -> Bound:
        image = images.allocate(self.context, form)
        if not (status := self.player.prepare(image)):
            return image
        if status == STOPPED_STATUS or self.player.lost_status:
            self._unsettled.append(image)  # the device may still be at work on it
        else:
            self.free(image)
        if status == STOPPED_STATUS:
            raise ClosedError("the device was closed while this image was being made")
        raise self.loss(status) if self.player.lost_status else classify(status, "making an image")

    def free(self, allocation: Bound) -> None:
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
        for allocation in self._supplies.made + self._unsettled:
            self.free(allocation)
        self.context.close()


class _Supplies:
    """What the player asks for, and keeps until the device closes."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.made: list[Bound] = []
        self._kernels: list[pipelines.Pipeline] = []

    def allocate(self, size: int) -> Bound | int:
        return _keep(self.made, lambda: self._context.allocate(size, host=True)) or self.made[-1]

    def load_box_copy(self) -> object:
        return _keep(self._kernels, lambda: box.load(self._context)) or self._kernels[-1].code


def _keep(kept: list[Any], make: Callable[[], object]) -> int:
    """Returns a result code."""
    try:
        kept.append(make())
    except DeviceLostError:
        return int(vk.VK_ERROR_DEVICE_LOST)
    except (Error, OSError):
        return int(vk.VK_ERROR_OUT_OF_HOST_MEMORY)
    return 0
