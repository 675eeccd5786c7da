"""Arrays in device memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from numbers import Number
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from aiogpu._api import display
from aiogpu._api.resource import Resource
from aiogpu._api.task import Task
from aiogpu._arguments import hosts
from aiogpu._arguments.indexing import indexed
from aiogpu._arguments.values import describe
from aiogpu._arguments.views import contiguous, live, live_on
from aiogpu._engine.host_commands import fence_on
from aiogpu._errors import ArgumentError, UnsupportedError
from aiogpu._interop.sharing import sharing_of
from aiogpu._interop.tensors import device_of, export

_MAX_FILL_PATTERN = 4096


class Buffer(Resource):
    """An array on a device, in C order. Get one from `gpu.array`, `gpu.zeros` or `gpu.empty`."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def address(self) -> int:
        """Where it lies on the device, to be stored for a kernel. `reaching` orders such uses."""
        self._engine.check()
        if address := contiguous(live(self), "an address")._device_address(True):
            return address
        raise UnsupportedError(
            f"this {self._engine.info.backend} device has no addresses for buffers; store offsets "
            "into one buffer instead"
        )

    def fence(self) -> Task:
        """Ends when the work queued so far on these bytes has. It raises if they are spoiled."""
        engine = self._engine
        return Task(engine, fence_on(engine, self, engine.stream("a fence")))

    def __getitem__(self, index: Any) -> Buffer:
        """A view, by NumPy's basic indexing with positive steps."""
        shape = live(self)._shape
        if type(index) is slice and index.step is self._strides is None and shape:
            try:  # the usual case, which has no gaps
                start, stop, _ = index.indices(shape[0])
            except TypeError:
                pass
            else:
                rows, row = max(stop - start, 0), math.prod(shape[1:]) * self._dtype.itemsize
                begin = self._start + start * row
                return self._part(
                    begin, begin + rows * row, self._dtype, (rows, *shape[1:]), self._readonly
                )
        view = indexed(self, index)
        if not view._shape:
            view.__class__ = Element
        return view

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise ArgumentError(
            "a buffer's items can't be assigned; use `buffer[index].fill(number)`, "
            "`buffer[index].copy_from(other)` or `await buffer[index].write(array)`"
        )

    def reaching(self, *buffers: Buffer) -> Buffer:
        """A view that makes a launch use those buffers too, as their addresses are stored in it."""
        reach = list(live(self)._reach or ())
        for buffer in buffers:
            if not isinstance(buffer, Buffer):
                raise ArgumentError(f"`reaching` takes buffers, one by one, not {describe(buffer)}")
            own = live_on(self._engine, buffer)._twin()
            reach += (own, *(own._reach or ()))
            own._reach = None
        view = self._twin()
        view._reach = tuple(reach)
        return view

    def reshape(self, *shape: int | Sequence[int]) -> Buffer:
        """A view with another shape. One size may be -1."""
        contiguous(live(self), "`reshape`")
        wanted: Any = shape[0] if len(shape) == 1 else shape
        try:
            sizes = np.broadcast_to(np.uint8(0), self._shape).reshape(wanted).shape
        except (TypeError, ValueError):
            raise ArgumentError(f"a buffer of shape {self._shape} can't become {wanted}") from None
        return self._part(self._start, self._end, self._dtype, sizes, self._readonly)

    def view(self, dtype: DTypeLike) -> Buffer:
        """A view of the same bytes as another dtype. The last axis grows or shrinks to fit."""
        shape, new = live(self)._shape, hosts.check_dtype(dtype)
        strides = self._strides
        if new.itemsize != self._dtype.itemsize:
            if strides is not None:
                if shape[-1] > 1 and strides[-1] != self._dtype.itemsize:
                    contiguous(self, "`view` as a dtype of another size")
                strides = (*strides[:-1], new.itemsize)
            count, rest = divmod((shape or (1,))[-1] * self._dtype.itemsize, new.itemsize)
            if rest:
                raise ArgumentError(
                    f"the last axis of a {self._dtype} buffer of shape {shape} doesn't hold a "
                    f"whole number of {new}; slice or reshape it first"
                )
            shape = (*shape[:-1], count)
            if not count:
                hosts.check_empty(shape, new)
        return self._part(self._start, self._end, new, shape, self._readonly, strides)

    def __len__(self) -> int:
        if not self._shape:
            raise ArgumentError("a buffer with no dimensions has no length")
        return self._shape[0]

    def __iter__(self) -> Iterator[Buffer]:
        return map(self.__getitem__, range(len(self)))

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
        if self._strides is not None:
            raise BufferError("a view with gaps is not shared; index the consumer's array instead")
        versioned = max_version is not None and max_version[0] >= 1
        return export(sharing_of(self._engine, Buffer).regions, self, stream, versioned)

    def __dlpack_device__(self) -> tuple[int, int]:
        return device_of(self._engine)

    def __repr__(self) -> str:
        return f"<aiogpu.Buffer {self._shape} {self._dtype}{self._state()}>"

    def _repr_html_(self) -> str:
        return display.resource_html(self, "Buffer", f"{self._shape} {self._dtype}")

    def _pattern(self, value: Any) -> bytes:
        element = hosts.convert(value, self._dtype)
        if element.shape:
            raise ArgumentError(f"fill takes one {self._dtype}, not an array of them; use `write`")
        if self._dtype.kind == "V":
            padded = np.zeros((), self._dtype)
            hosts.copy_fields(padded, element)
            element = padded
        pattern = element.tobytes()
        if pattern == pattern[:1] * len(pattern):
            pattern = pattern[:1]
        if len(pattern) > _MAX_FILL_PATTERN:
            raise ArgumentError(
                f"fill takes records of up to {_MAX_FILL_PATTERN} bytes; use `write`"
            )
        return pattern


class Element(Buffer):
    """What NumPy would give as a number, and so might be taken for one."""

    __slots__ = ()
    __hash__ = Buffer.__hash__

    def __bool__(self) -> bool:
        return bool(self._shape) or self._refuse()

    def __eq__(self, other: object) -> bool:
        return self._refuse() if isinstance(other, Number) and not self._shape else self is other

    def __float__(self) -> float:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise ArgumentError("this number is on the device; `await` its `read()` first")
