"""PyTorch's tensors, through DLPack and on a stream of ours."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from aiogpu._core import View
from aiogpu._errors import ArgumentError, UnsupportedError
from aiogpu._interop import dlpack, dtypes, tensors
from aiogpu._interop.library import check_aligned, loaded
from aiogpu._interop.on_stream import StreamSession
from aiogpu._interop.regions import Found, Regions
from aiogpu._interop.streams import LEGACY, Streams


class OnTorch:
    name = "torch"
    at_once = 1 << 30

    def __init__(self, regions: Regions) -> None:
        self.regions = regions
        self.streams = Streams(regions.engine)
        self.wrappers: dict[int, Any] = {}  # of our streams

    def check(self, view: View) -> None:
        check_aligned(view)
        if dtypes.kind_of(view._dtype) is None:
            raise ArgumentError(f"PyTorch has no dtype {view._dtype}; pass `buffer.view(dtype)`")

    def prepare(self) -> Callable[[list[View], int, list[Any]], "_Session"]:
        torch = loaded("torch")
        if torch is None:
            return partial(_Session, self, LEGACY, True, False, None)
        autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast
        return partial(_Session, self, self._current_stream(torch), *modes)

    def find(self, array: Any) -> tuple[Found, Callable[[], None]] | None:
        """If it is a tensor: where it lies, and a wait for the work on it."""
        torch = loaded("torch")
        if torch is None or not isinstance(array, torch.Tensor):
            return None
        device = (tensors.CUDA, array.device.index) if array.is_cuda else (0, 0)
        tensors.check_device(self.regions.engine, device)
        return _found(torch, array), partial(self.streams.wait_for, self._current_stream(torch))

    def _current_stream(self, torch: Any) -> int:
        if not torch.cuda.is_initialized():  # asking would start it, which takes long
            return LEGACY
        return int(torch.cuda.current_stream(self.streams.device).cuda_stream)


class _Session(StreamSession):
    def __init__(
        self,
        library: OnTorch,
        caller: int,
        grad: bool,
        inference: bool,
        autocast: Any,
        views: list[View],
        priority: int,
        loans: list[Any],
    ) -> None:
        import torch

        if not library.wrappers and not torch.cuda.is_available():
            raise UnsupportedError("this PyTorch has no CUDA; install a build that has")
        super().__init__(library.regions, library.streams, "torch", priority, caller, loans)
        self._torch: Any = torch
        self._wrappers = library.wrappers
        self._modes = grad, inference, autocast

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        torch, (grad, inference, autocast) = self._torch, self._modes
        if self.stream not in self._wrappers:
            self._wrappers[self.stream] = torch.cuda.ExternalStream(self.stream, self.device)
        # The thread is ours and each call sets these, so they needn't be put back.
        torch.cuda.set_stream(self._wrappers[self.stream])
        torch.set_grad_enabled(grad)
        with (
            torch.inference_mode() if inference else contextlib.nullcontext(),
            torch.autocast("cuda", autocast) if autocast else contextlib.nullcontext(),
        ):
            yield

    def lend(self, view: View) -> Any:
        loan, address = self.expose(view)
        kind = dtypes.kind_of(view._dtype)
        assert kind is not None
        capsule = dlpack.export(loan, address, self.device, kind, view._shape, False, False)
        return self._torch.from_dlpack(capsule)

    def take(self, value: Any) -> Any:
        torch = self._torch
        if not (isinstance(value, torch.Tensor) and value.is_cuda):
            return value
        if value.device.index != self.device:
            return value
        if value.layout is torch.strided and not _is_plain(value):
            value = value.detach().resolve_conj().resolve_neg().contiguous()
        return self.buffer_on(_found(torch, value))


def _is_plain(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


def _found(torch: Any, tensor: Any) -> Found:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ArgumentError("only a dense tensor can be a buffer; use `tensor.to_dense()`")
    dtype = dtypes.named(str(tensor.dtype).removeprefix("torch."))
    tensors.check_contiguous(tensor.shape, tensor.stride(), 1)
    if not _is_plain(tensor):
        raise ArgumentError(
            "this tensor's memory holds other numbers than it shows; use "
            "`tensor.resolve_conj().resolve_neg()`"
        )
    # The storage keeps no autograd graph alive.
    storage = tensor.untyped_storage()
    extent = storage.data_ptr(), storage.nbytes()
    return tensors.found_at(tensor.data_ptr(), tensor.shape, dtype, storage, extent)
