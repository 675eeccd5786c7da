"""Arrays in device memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import anyio.lowlevel
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from aiogpu._errors import ArgumentError, ClosedError
from aiogpu._runtime import display, hosts
from aiogpu._runtime.calls import Call, record, refuse_slots
from aiogpu._runtime.pool import Lease, View
from aiogpu._runtime.stage import current_stage, in_turn
from aiogpu._runtime.task import Task
from aiogpu._scheduling.work import Cost, Op

if TYPE_CHECKING:
    from aiogpu._runtime.engine import Engine

_MAX_FILL_PATTERN = 4096


class Buffer:
    """An array on a device, in C order. Get one from `gpu.array`, `gpu.zeros` or `gpu.empty`."""

    __slots__ = ("__weakref__", "_dtype", "_engine", "_lease", "_shape", "_span")

    def __init__(self, engine: Engine, lease: Lease, view: View, shape: tuple[int, ...]) -> None:
        self._engine = engine
        self._lease: Lease | None = lease
        self._span: View | None = view
        self._shape = shape
        self._dtype = view.dtype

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
        return self.size * self._dtype.itemsize

    async def write(self, host: ArrayLike) -> None:
        """Uploads an array of this shape and dtype. Returns once `host` may be changed again."""
        if (item := current_stage()) is not None:
            await item.before_write(self._view().memory)
        engine = self._engine
        lane, view = engine.lane("a write"), self._writable("write to")
        if not (
            type(host) is np.ndarray and host.dtype is self._dtype and host.shape == self._shape
        ):
            host = hosts.as_contents(host, self._shape, self._dtype)
        await engine.transfers.upload(view, host, lane, False)
        if item is not None:
            await item.before_return()

    async def read(self, out: np.ndarray | None = None) -> np.ndarray:
        """Downloads the contents into a new array, or into `out`, and returns it."""
        if (item := current_stage()) is not None and isinstance(out, np.ndarray):
            await item.claim(out)
        engine = self._engine
        lane, view = engine.lane("a read"), self._view()
        if out is None:
            out = target = np.empty(self._shape, self._dtype)
        elif isinstance(out, np.ndarray) and out.flags.writeable:
            target = np.asarray(out)
            hosts.check_match(target, self._shape, self._dtype, "`out`")
        else:
            raise ArgumentError("`out` must be a writable NumPy array")
        if item is None:
            await engine.transfers.download(view, target, lane)
        else:
            with item.reading(bool(engine.gated)):
                await engine.transfers.download(view, target, lane)
        return out

    def fill(self, value: Any) -> Task:
        """Queues setting every element to `value`."""
        return self._queue("fill", _fill, value)

    def copy_from(self, other: Buffer) -> Task:
        """Queues a copy from a buffer of the same shape and dtype on the same device."""
        return self._queue("copy", _copy, other)

    def __getitem__(self, index: slice) -> Buffer:
        """A view of a range along the first axis."""
        view = self._view()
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
        begin = view.start + start * row
        part = view.block.view(begin, begin + rows * row, view.dtype, view.readonly)
        return self._with(part, (rows, *self._shape[1:]))

    def reshape(self, *shape: int | Sequence[int]) -> Buffer:
        """A view with another shape. One size may be -1."""
        view = self._view()
        wanted: Any = shape[0] if len(shape) == 1 else shape
        try:
            sizes = np.broadcast_to(np.uint8(0), self._shape).reshape(wanted).shape
        except (TypeError, ValueError):
            raise ArgumentError(f"a buffer of shape {self._shape} can't become {wanted}") from None
        return self._with(view, sizes)

    def view(self, dtype: DTypeLike) -> Buffer:
        """A view of the same bytes as another dtype. The last axis grows or shrinks to fit."""
        view, new, shape = self._view(), hosts.check_dtype(dtype), self._shape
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
        return self._with(view.block.view(view.start, view.end, new, view.readonly), shape)

    def readonly(self) -> Buffer:
        """A view that kernels promise not to write, so that work which shares it can overlap."""
        view = self._view()
        return self._with(view.block.view(view.start, view.end, view.dtype, True), self._shape)

    def release(self) -> None:
        """Lets go of the memory, as dropping the buffer does. Views and queued work keep theirs."""
        self._span = self._lease = None

    def __len__(self) -> int:
        if not self._shape:
            raise ArgumentError("a buffer with no dimensions has no length")
        return self._shape[0]

    def __bool__(self) -> bool:
        return True

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise ArgumentError("a buffer's contents are on the device; use `await buffer.read()`")

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a buffer can't be pickled or copied; use `read` or `copy_from`")

    def __repr__(self) -> str:
        view = self._span
        state = " released" if view is None else " readonly" if view.readonly else ""
        return f"<aiogpu.Buffer {self._shape} {self._dtype}{state} on {self._engine.info.name}>"

    def _repr_html_(self) -> str:
        return display.buffer_html(self)

    def _view(self) -> View:
        if self._span is None:
            raise ClosedError("this buffer was released; release it only after its last use")
        return self._span

    def _view_on(self, engine: Engine) -> View:
        if engine is not self._engine:
            raise ArgumentError(
                f"this buffer belongs to another open device ({self._engine.info.name}); "
                "move it with `await gpu.array(await buffer.read())`"
            )
        return self._view()

    def _writable(self, verb: str) -> View:
        view = self._view()
        if view.readonly:
            raise ArgumentError(f"can't {verb} a readonly() view; use the buffer that it came from")
        return view

    def _with(self, view: View, shape: tuple[int, ...]) -> Buffer:
        assert self._lease is not None
        return Buffer(self._engine, self._lease, view, shape)

    def _twin(self) -> Buffer:
        return self._with(self._view(), self._shape)

    def _queue(
        self, name: str, make: Callable[[Sequence[Any]], tuple[Op, bytes]], argument: Any
    ) -> Task:
        engine = self._engine
        engine.check()
        if (recorder := engine.recorder()) is not None:
            return record(engine, recorder, Call(name, make, (self, argument)))
        refuse_slots([argument])
        op, data = make((self, argument))
        return engine.run(op, data) or Task(engine, engine.queue(op, data, engine.lane(name)))


async def allocate(engine: Engine, shape: Any, dtype: Any) -> Buffer:
    engine.check()
    sizes = (shape,) if type(shape) is int and shape >= 0 else hosts.check_shape(shape)
    checked = hosts.check_dtype(dtype)
    size = math.prod(sizes) * checked.itemsize or hosts.check_empty(sizes, checked)
    lease = engine.pool.take(size) or await in_turn(engine.pool.obtain(size))
    buffer = Buffer(engine, lease, lease.block.view(0, size, checked), sizes)
    if engine.must_yield():
        await in_turn(anyio.lowlevel.checkpoint())
        engine.check()
    return buffer


def fill_op(engine: Engine, view: View, pattern: bytes) -> Op:
    if pattern == pattern[:1] * len(pattern):
        pattern = pattern[:1]
    if len(pattern) > _MAX_FILL_PATTERN:
        raise ArgumentError(f"fill takes records of up to {_MAX_FILL_PATTERN} bytes; use `write`")
    step, weight = engine.backend.fill(view.region, pattern) if view.region.size else (None, 0)
    op = Op("fill", step, (), (view,), _cost(engine, "fill", view), 0, True, "fill")
    op.weight = weight
    return op


def _fill(arguments: Sequence[Any]) -> tuple[Op, bytes]:
    buffer, value = arguments
    view = buffer._writable("fill")
    element = hosts.convert(value, view.dtype)
    if element.shape:
        raise ArgumentError(f"fill takes one {view.dtype}, not an array of them; use `write`")
    if view.dtype.kind == "V":
        padded = np.zeros((), view.dtype)
        hosts.copy_fields(padded, element)
        element = padded
    return fill_op(buffer._engine, view, element.tobytes()), b""


def _copy(arguments: Sequence[Any]) -> tuple[Op, bytes]:
    buffer, other = arguments
    engine, target = buffer._engine, buffer._writable("copy to")
    if not isinstance(other, Buffer):
        raise ArgumentError(
            f"copy_from takes a Buffer, not {type(other).__name__}; for host data use `write`"
        )
    source = other._view_on(engine)
    if (other.shape, other.dtype) != (buffer.shape, buffer.dtype):
        raise ArgumentError(
            f"can't copy a {other.dtype} buffer of shape {other.shape} to a {buffer.dtype} buffer "
            f"of shape {buffer.shape}; slice, reshape or view one of them"
        )
    if source.overlaps(target):
        raise ArgumentError("the source and target of a copy overlap; copy through a third buffer")
    step = engine.backend.copy(source.region, target.region) if target.region.size else None
    cost = _cost(engine, "copy", target)
    return Op("copy", step, (source,), (target,), cost, overwrites=True, kind="copy"), b""


def _cost(engine: Engine, kind: str, view: View) -> Cost:
    size = view.region.size
    key = (kind, size.bit_length())
    if key not in engine.costs:
        engine.costs[key] = Cost(2e-6 + size / 20e9, known=True)
    return engine.costs[key]
