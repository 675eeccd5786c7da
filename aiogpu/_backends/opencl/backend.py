"""An open OpenCL device: sets its player up, and words what the driver refuses."""

from collections.abc import Mapping
from ctypes import c_void_p
from functools import partial
from typing import Any

from aiogpu._backends.artifacts import Part
from aiogpu._backends.gathering import gathering
from aiogpu._backends.images import FORMATS, ImageForm
from aiogpu._backends.info import DeviceInfo
from aiogpu._backends.opencl import api, command_buffers, from_source, images, kernels, player
from aiogpu._backends.opencl.context import Context, MemoryObject
from aiogpu._backends.seam import must_share_cores
from aiogpu._core import Allocation, Op, Player
from aiogpu._errors import ArgumentError, DeviceLostError, Error, UnsupportedError


class OpenCLBackend:
    window = 2048
    batch_size = 256
    slab_size = 4 << 20
    # Some drivers order whole memory objects between queues, so what may go by another has its own.
    max_slab_block = 256 << 10
    replays_in_one = False

    def __init__(self, info: DeviceInfo, joined: Any = None) -> None:
        self.context = context = Context(info._target, joined)
        self.garbage = context.garbage
        self._load = kernels.load if info._target.takes_binaries else from_source.load
        quirks = context.quirks
        try:
            # A command buffer can't hold the write that stands in for a fill.
            version = None if quirks.fills_fail else command_buffers.version_of(context)
            self.images = images.support_of(
                context.api,
                context.handle,
                context.largest_images,
                info.limits.alignment,
                context.unsound_formats,
            )
        except Error:
            context.close()
            raise
        self._player = player.OpenCLPlayer(
            context.api.address_of,
            context.handle.value or 0,
            context.device.value or 0,
            context.first_uses.value or 0,
            context.max_pattern,
            quirks,
            version,
            [(*images.codes_of(format), format.size) for format in FORMATS.values()],
            must_share_cores(info),
        )
        self.player: Player = self._player
        if quirks.slow_at_narrow_rows:
            self.player.gather_by(partial(gathering, kernels.load_gather, context))
        self.has_native_graphs = version is not None
        self.prefers_native_graphs = self.has_native_graphs and quirks.prefers_command_buffers

    def allocate(self, size: int, host: bool) -> MemoryObject:
        return self.context.allocate(size, host)

    def allocate_image(self, form: ImageForm) -> MemoryObject:
        return self.context.allocate_image(form)

    def free(self, allocation: MemoryObject) -> None:
        self.release_sub_buffers(allocation)
        self.context.free(allocation)

    def sub_buffer(self, allocation: Allocation, whole: Any, start: int, size: int) -> Any:
        """Takes and gives a buffer of pyopencl's."""
        if not self.context.quirks.keeps_sub_buffers:
            return whole.get_sub_region(start, size)
        status, handle = self._player.keep_sub_buffer(allocation, start, size)
        api.check(status, "sharing a buffer")
        return whole.from_int_ptr(handle)

    def release_sub_buffers(self, allocation: Allocation) -> None:
        self._player.release_sub_buffers(allocation)

    def load(self, part: Part) -> Mapping[str, kernels.Kernel]:
        return self._load(self.context, part)

    def refusal(self, status: int, op: Op | None) -> Error:
        if status == player.NO_COMMAND_BUFFER_STATUS:
            return UnsupportedError(
                "the driver's command buffers don't take all of this graph, which may have a "
                "kernel that calls printf, an indirect launch, or a copy or fill of an image or a "
                "strided view; leave `native` out"
            )
        if op is None or op.kernel is None:
            is_graph = op is not None and op.kind == "graph"
            doing = "replaying a graph" if is_graph else "copying or filling a buffer"
            return api.classify(status, doing)
        error = api.classify(status, f"launching {op.name}")
        # Some drivers take a `constant` buffer over their limit; others only give a status.
        pointers = (p for p in op.kernel.signature.parameters if p.kind != "value")
        sizes = {p.name: n for p, n in zip(pointers, op.sizes(), strict=False) if p.constant and n}
        limit = self.context.max_constant_size
        if sum(sizes.values()) <= limit or isinstance(error, DeviceLostError):
            return error
        refusal = ArgumentError(
            f"{op.name}: the driver refused {sum(sizes.values()):,} bytes of `constant` "
            f"memory in {', '.join(map(repr, sizes))}, over this device's max_uniform_size of "
            f"{limit:,}; declare it `global const`, or pass a slice"
        )
        refusal.__cause__ = error.__cause__
        return refusal

    def loss(self, status: int) -> DeviceLostError:
        return api.lost(status, "running work")

    def finish(self) -> None:
        finish = self.context.api.clFinish
        for queue in map(c_void_p, self._player.queue_handles):
            status = finish(queue)
            if (
                status == api.OUT_OF_HOST_MEMORY
                and (status := finish(queue)) == api.OUT_OF_HOST_MEMORY
            ):
                raise api.lost(status, "closing it")
            if status:  # any other failure means that nothing runs there any more
                self.player.note_lost(status)

    def close(self) -> None:
        for queue in self._player.queue_handles:
            self.context.api.clReleaseCommandQueue(c_void_p(queue))
        self.context.close()
