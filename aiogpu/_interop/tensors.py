"""Arrays at a CUDA address, and DLPack in both directions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from aiogpu._arguments.hosts import check_layout
from aiogpu._arguments.views import live
from aiogpu._backends.cuda.context import Memory
from aiogpu._backends.registry import descriptor_of
from aiogpu._core import View, lock
from aiogpu._engine.engine import Engine
from aiogpu._errors import ArgumentError
from aiogpu._interop import dlpack, dtypes
from aiogpu._interop.library import check_aligned
from aiogpu._interop.regions import Found, Loan, Regions
from aiogpu._interop.streams import LEGACY, Streams

CUDA = 2  # DLPack's type of device
_ALIGNMENT = 256  # at least that of any kernel's argument


def device_of(engine: Engine) -> tuple[int, int]:
    if not descriptor_of(engine.info.backend).has_dlpack:
        raise BufferError(
            'only a buffer on CUDA has DLPack; use aiogpu.open("cuda"), or `await buffer.read()`'
        )
    return CUDA, engine.info._target.address[0]


def expose(regions: Regions, view: View) -> tuple[Loan, int]:
    """A loan of it, and its address."""
    with lock:
        allocation: Any
        allocation, offset, _ = view._address()
        return regions.expose(view, 0, allocation.pointer), allocation.pointer + offset


def export(regions: Regions, view: View, stream: object, versioned: bool) -> object:
    engine = regions.engine
    device = device_of(engine)[1]
    if (kind := dtypes.kind_of(view._dtype)) is None:
        raise BufferError(f"DLPack has no dtype {view._dtype}; share `buffer.view('u1')`")
    if view._readonly and not versioned:
        raise BufferError("this consumer's DLPack has no read-only arrays; share the buffer itself")
    check_aligned(view)
    with lock:
        engine.check()
        if regions.lender.is_busy(live(view)):
            raise BufferError("work on this buffer has not ended; `await buffer.fence()` first")
        if (failure := regions.lender.fault_in(view)) is not None:
            raise BufferError(
                "work that was to write this buffer has failed; write, fill or copy to it first"
            ) from failure.first()
        loan, address = expose(regions, view)
        regions.extend(loan, partial(Streams(engine).wait_for_consumer, stream))
    return dlpack.export(loan, address, device, kind, view._shape, versioned, view._readonly)


def find(engine: Engine, array: Any) -> tuple[Found, Callable[[], None]] | None:
    """For any producer of DLPack: where its array lies, and a wait for the work on it."""
    if not hasattr(array, "__dlpack__") or not hasattr(array, "__dlpack_device__"):
        return None
    streams = Streams(engine)
    check_device(engine, tuple(array.__dlpack_device__()))
    try:
        # Making a stream may block, and this one is always there.
        try:
            capsule = array.__dlpack__(stream=LEGACY, max_version=(1, 0))
        except TypeError:  # a producer from before DLPack 1
            capsule = array.__dlpack__(stream=LEGACY)
        tensor = dlpack.Tensor(capsule)
    except BufferError as error:
        raise ArgumentError(f"this {type(array).__name__} can't be shared: {error}") from error
    check_device(engine, tensor.device)
    if tensor.strides is not None:
        check_contiguous(tensor.shape, tensor.strides, 1)
    found = found_at(tensor.address, tensor.shape, dtypes.of_kind(tensor.kind), tensor)
    found.readonly = tensor.readonly
    return found, partial(streams.wait_for, LEGACY)


def check_device(engine: Engine, device: tuple[int, ...]) -> None:
    if device[0] != CUDA:
        raise ArgumentError(
            "this array is not in a CUDA device's own memory; upload it with `await gpu.array(...)`"
        )
    if device != device_of(engine):
        raise ArgumentError(
            f"this array is on cuda:{device[1]}, not on cuda:{device_of(engine)[1]}; move it, or "
            "open that device"
        )


def check_contiguous(shape: Sequence[int], strides: Sequence[int], step: int) -> None:
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != step and 0 not in shape:
            raise ArgumentError(
                f"a buffer is contiguous and in C order, and this array of shape {tuple(shape)} "
                f"has strides {tuple(strides)}; make a contiguous copy of it"
            )
        step *= size


def found_at(
    address: int,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    owner: object,
    storage: tuple[int, int] = (0, 0),
) -> Found:
    """`storage` is the address and size of all that `owner` keeps alive, if that is known."""
    sizes, dtype, size = check_layout(tuple(shape), dtype)
    start, end = address, address + size
    if size and storage[0] <= start and end <= sum(storage):
        start, end = storage[0], sum(storage)

    def borrow() -> tuple[Memory, Callable[[Any], None]]:
        base, owners = start - start % _ALIGNMENT, [owner]  # so that offsets show the alignment
        return Memory(end - base, base), partial(_let_go, owners)

    return Found((0, address), sizes, dtype, size, (start, end), borrow)


def _let_go(owners: list[object], _: object) -> None:
    owners.clear()
