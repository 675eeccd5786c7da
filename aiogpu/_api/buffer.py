"""Arrays in device memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from aiogpu._api import display
from aiogpu._api.task import Task, record
from aiogpu._arguments import hosts
from aiogpu._arguments.slots import refuse_slots
from aiogpu._arguments.views import live, live_on
from aiogpu._core import Op, View
from aiogpu._engine.allocation import obtain
from aiogpu._engine.calls import Call
from aiogpu._engine.engine import Engine
from aiogpu._engine.host_commands import fence_on
from aiogpu._engine.transfers import download, upload
from aiogpu._errors import ArgumentError
from aiogpu._interop.sharing import sharing_of
from aiogpu._interop.tensors import device_of, export
from aiogpu._loops.loops import checkpoint
from aiogpu._loops.stage import current_stage, in_turn

_MAX_FILL_PATTERN = 4096


class Buffer(View):
    """An array on a device, in C order. Get one from `gpu.array`, `gpu.zeros` or `gpu.empty`."""

    __slots__ = ("__weakref__",)
    _engine: Engine

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self._end - self._start

    async def write(self, host: ArrayLike) -> None:
        """Uploads an array of this shape and dtype. Returns once `host` may be changed again."""
        if (item := current_stage()) is not None:
            await item.before_write(live(self)._memory)
        engine = self._engine
        stream = engine.stream("a write")
        self._check_writable("write to")
        if not (
            type(host) is np.ndarray and host.dtype is self._dtype and host.shape == self._shape
        ):
            host = hosts.as_contents(host, self._shape, self._dtype)
        await upload(engine, self, host, stream, False)
        if item is not None:
            await item.before_return()

    async def read(self, out: np.ndarray | None = None) -> np.ndarray:
        """Downloads the contents into a new array, or into `out`, and returns it."""
        if (item := current_stage()) is not None and isinstance(out, np.ndarray):
            await item.claim(out)
        engine = self._engine
        stream = engine.stream("a read")
        live(self)
        if out is None:
            out = target = np.empty(self._shape, self._dtype)
        elif isinstance(out, np.ndarray) and out.flags.writeable:
            target = np.asarray(out)
            hosts.check_match(target, self._shape, self._dtype, "`out`")
        else:
            raise ArgumentError("`out` must be a writable NumPy array")
        if item is None:
            await download(engine, self, target, stream)
        else:
            with item.reading(bool(engine.gated)):
                await download(engine, self, target, stream)
        return out

    def fill(self, value: Any) -> Task:
        """Queues setting every element to `value`."""
        return self._queue("fill", _fill, value)

    def copy_from(self, other: Buffer) -> Task:
        """Queues a copy from a buffer of the same shape and dtype on the same device."""
        return self._queue("copy", _copy, other)

    def fence(self) -> Task:
        """Ends when the work queued so far on these bytes has. It raises if they are spoiled."""
        engine = self._engine
        return Task(engine, fence_on(engine, self, engine.stream("a fence")))

    def __getitem__(self, index: slice) -> Buffer:
        """A view of a range along the first axis."""
        live(self)
        try:
            start, stop, step = index.indices(self._shape[0])
        except (AttributeError, TypeError, ValueError, IndexError):
            step = 0
        if step != 1:
            raise ArgumentError(
                f"a buffer of shape {self._shape} can't be indexed by {index!r}: only slices "
                "along the first axis, without a step, such as buffer[2:5]"
            )
        rows, row = max(stop - start, 0), math.prod(self._shape[1:]) * self._dtype.itemsize
        begin, shape = self._start + start * row, (rows, *self._shape[1:])
        return self._part(begin, begin + rows * row, self._dtype, shape, self._readonly)

    def reshape(self, *shape: int | Sequence[int]) -> Buffer:
        """A view with another shape. One size may be -1."""
        live(self)
        wanted: Any = shape[0] if len(shape) == 1 else shape
        try:
            sizes = np.broadcast_to(np.uint8(0), self._shape).reshape(wanted).shape
        except (TypeError, ValueError):
            raise ArgumentError(f"a buffer of shape {self._shape} can't become {wanted}") from None
        return self._part(self._start, self._end, self._dtype, sizes, self._readonly)

    def view(self, dtype: DTypeLike) -> Buffer:
        """A view of the same bytes as another dtype. The last axis grows or shrinks to fit."""
        shape, new = live(self)._shape, hosts.check_dtype(dtype)
        if new.itemsize != self._dtype.itemsize:
            count, rest = divmod((shape or (1,))[-1] * self._dtype.itemsize, new.itemsize)
            if rest:
                raise ArgumentError(
                    f"the last axis of a {self._dtype} buffer of shape {shape} doesn't hold a "
                    f"whole number of {new}; slice or reshape it first"
                )
            shape = (*shape[:-1], count)
            if not count:
                hosts.check_empty(shape, new)
        return self._part(self._start, self._end, new, shape, self._readonly)

    def readonly(self) -> Buffer:
        """A view that kernels promise not to write, so that work which shares it can overlap."""
        return live(self)._part(self._start, self._end, self._dtype, self._shape, True)

    def release(self) -> None:
        """Lets go of the memory, as dropping the buffer does. Views and queued work keep theirs."""
        self._release()

    def __len__(self) -> int:
        if not self._shape:
            raise ArgumentError("a buffer with no dimensions has no length")
        return self._shape[0]

    def __bool__(self) -> bool:
        return True

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise ArgumentError("a buffer's contents are on the device; use `await buffer.read()`")

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """For `torch.from_dlpack` and the like, on CUDA. Await `fence()` first: it never waits."""
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(
                "a buffer is only shared where it lies; copy the consumer's array, or for one on "
                "the host use `await buffer.read()`"
            )
        versioned = max_version is not None and max_version[0] >= 1
        return export(sharing_of(self._engine, Buffer).regions, self, stream, versioned)

    def __dlpack_device__(self) -> tuple[int, int]:
        return device_of(self._engine)

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a buffer can't be pickled or copied; use `read` or `copy_from`")

    def __repr__(self) -> str:
        state = " released" if self._memory is None else " readonly" if self._readonly else ""
        return f"<aiogpu.Buffer {self._shape} {self._dtype}{state} on {self._engine.info.name}>"

    def _repr_html_(self) -> str:
        return display.buffer_html(self)

    def _check_writable(self, verb: str) -> None:
        if live(self)._readonly:
            raise ArgumentError(f"can't {verb} a readonly() view; use the buffer that it came from")

    def _queue(self, name: str, make: Callable[[Sequence[Any]], Op], argument: Any) -> Task:
        engine = self._engine
        engine.check()
        if (recorder := engine.recorder()) is not None:
            return record(engine, recorder, Call(name, make, (self, argument)))
        refuse_slots([argument])
        return Task(engine, engine.core.queue(make((self, argument)), engine.stream(name)))


def allocate_now(engine: Engine, shape: Any, dtype: Any) -> Buffer | None:
    """None if the caller has to wait, for a block or for the sake of other tasks."""
    sizes, checked, size = hosts.check_layout(shape, dtype)
    return engine.core.allocate(Buffer, sizes, checked, size)


async def allocate(engine: Engine, shape: Any, dtype: Any) -> Buffer:
    engine.check()
    sizes, checked, size = hosts.check_layout(shape, dtype)
    take = partial(engine.core.allocate, Buffer, sizes, checked, size, False, True)
    buffer = await in_turn(obtain(engine, engine.memory, size, take))
    if engine.core.must_yield():
        await in_turn(checkpoint())
        engine.check()
    return buffer


async def from_host(engine: Engine, host: ArrayLike) -> Buffer:
    stream = engine.stream("an upload")
    array = hosts.as_array(host)
    buffer = allocate_now(engine, array.shape, array.dtype)
    if buffer is None:
        buffer = await allocate(engine, array.shape, array.dtype)
        stream = engine.stream("an upload")
    await upload(engine, buffer, array, stream, True)
    if (item := current_stage()) is not None:
        await item.before_return()
    return buffer


def _fill(arguments: Sequence[Any]) -> Op:
    buffer: Buffer = arguments[0]
    value = arguments[1]
    buffer._check_writable("fill")
    element = hosts.convert(value, buffer._dtype)
    if element.shape:
        raise ArgumentError(f"fill takes one {buffer._dtype}, not an array of them; use `write`")
    if buffer._dtype.kind == "V":
        padded = np.zeros((), buffer._dtype)
        hosts.copy_fields(padded, element)
        element = padded
    pattern = element.tobytes()
    if pattern == pattern[:1] * len(pattern):
        pattern = pattern[:1]
    if len(pattern) > _MAX_FILL_PATTERN:
        raise ArgumentError(f"fill takes records of up to {_MAX_FILL_PATTERN} bytes; use `write`")
    return buffer._engine.copies.fill(buffer, pattern)


def _copy(arguments: Sequence[Any]) -> Op:
    buffer: Buffer = arguments[0]
    other = arguments[1]
    buffer._check_writable("copy to")
    if not isinstance(other, Buffer):
        cure = "" if isinstance(other, np.ndarray) else hosts.cure_for(other)
        cure = cure or "; for host data use `write`"
        raise ArgumentError(f"copy_from takes a Buffer, not {type(other).__name__}{cure}")
    live_on(buffer._engine, other)
    if (other.shape, other.dtype) != (buffer.shape, buffer.dtype):
        raise ArgumentError(
            f"can't copy a {other.dtype} buffer of shape {other.shape} to a {buffer.dtype} buffer "
            f"of shape {buffer.shape}; slice, reshape or view one of them"
        )
    if other._memory is buffer._memory and abs(other._start - buffer._start) < buffer.nbytes:
        raise ArgumentError("the source and target of a copy overlap; copy through a third buffer")
    return buffer._engine.copies.copy(other, buffer)
