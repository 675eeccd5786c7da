"""An open CUDA device: sets its player up, and words what the driver refuses."""

from collections.abc import Mapping
from functools import partial

from aiogpu._backends.artifacts import Part
from aiogpu._backends.cuda import api, kernels, player
from aiogpu._backends.cuda.context import Context, Memory
from aiogpu._backends.gathering import gathering
from aiogpu._backends.images import ImageForm, ImageSupport
from aiogpu._backends.info import DeviceInfo
from aiogpu._backends.seam import must_share_cores
from aiogpu._core import Op, Player
from aiogpu._errors import DeviceLostError, Error, UnsupportedError

_GRAPH_BRANCHES = 8


class CudaBackend:
    images = ImageSupport()
    window = 2048
    batch_size = 256
    slab_size = 32 << 20
    max_slab_block = 4 << 20
    has_native_graphs = prefers_native_graphs = replays_in_one = True

    def __init__(self, info: DeviceInfo) -> None:
        self.context = context = Context(info._target.address[0])
        self.garbage = context.garbage
        self._most_shared = info.limits.max_local_memory
        try:
            self.cuda_player = player.CudaPlayer(
                context.api.address_of,
                int(context.handle),
                *context.priorities,
                _GRAPH_BRANCHES,
                must_share_cores(info),
            )
        except Error:
            context.close()
            raise
        self.player: Player = self.cuda_player
        self.player.gather_by(partial(gathering, kernels.load_gather, context))

    def allocate(self, size: int, host: bool) -> Memory:
        return self.context.allocate(size, host)

    def allocate_image(self, form: ImageForm) -> Memory:
        raise UnsupportedError("there are no images on CUDA")

    def free(self, allocation: Memory) -> None:
        self.context.free(allocation)

    def load(self, part: Part) -> Mapping[str, kernels.Kernel]:
        if b"vprintf" in part.binary:
            self.cuda_player.expect_printing()
        return kernels.load(self.context, part, self._most_shared)

    def refusal(self, status: int, op: Op | None) -> Error:
        if status == player.NOT_IN_A_GRAPH_STATUS:
            return UnsupportedError(
                "a CUDA graph can't hold an indirect launch; leave `native` out"
            )
        doing = "copying or filling a buffer"
        if op is not None and op.kind in ("launch", "graph"):
            doing = "replaying a graph" if op.kernel is None else f"launching {op.name}"
        return api.classify(-status, doing)

    def loss(self, status: int) -> DeviceLostError:
        return api.lost(-status, "running work")

    def finish(self) -> None:
        self.context.enter_to_free()
        wait = self.context.api.cuStreamSynchronize
        for stream in self.cuda_player.stream_handles:
            [status] = wait(stream)
            if status == api.OUT_OF_MEMORY and (status := wait(stream)[0]) == api.OUT_OF_MEMORY:
                raise api.lost(status, "closing it")
            if status:  # any other failure means that nothing runs there any more
                self.player.note_lost(-int(status))

    def close(self) -> None:
        self.context.enter_to_free()
        self.cuda_player.release_events()
        for stream in self.cuda_player.stream_handles:
            self.context.api.cuStreamDestroy(stream)
        self.context.close()
