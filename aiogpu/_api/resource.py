"""What buffers and images have in common: transfers, fills and copies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from aiogpu._api.task import Task, record
from aiogpu._arguments import hosts
from aiogpu._arguments.indexing import overlap
from aiogpu._arguments.slots import Slot, refuse_slots
from aiogpu._arguments.views import live, live_on, noun
from aiogpu._core import Op, View
from aiogpu._engine.calls import Call
from aiogpu._engine.engine import Engine
from aiogpu._engine.transfers import download, upload
from aiogpu._errors import ArgumentError
from aiogpu._loops.stage import current_stage


class Resource(View):
    __slots__ = ("__weakref__",)
    _engine: Engine

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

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
            host = hosts.as_contents(host, self)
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
            hosts.check_match(target, self, "`out`")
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

    def copy_from(self, other: Resource) -> Task:
        """Queues a copy from a buffer or an image of the same shape and dtype, on this device."""
        return self._queue("copy", _copy, other)

    def readonly(self) -> Self:
        """A view that kernels promise not to write, so that work which shares it can overlap."""
        return live(self)._twin(True)

    def release(self) -> None:
        """Lets go of the memory, as dropping it does. Views and queued work keep theirs."""
        self._release()

    def __bool__(self) -> bool:
        return True

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        what = noun(self)
        raise ArgumentError(f"this {what}'s contents are on the device; use `await {what}.read()`")

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            f"this {noun(self)} can't be pickled or copied; use `read` or `copy_from`"
        )

    def _pattern(self, value: Any) -> bytes:
        """What the core fills it with."""
        raise NotImplementedError

    def _state(self) -> str:
        state = " released" if self._memory is None else " readonly" if self._readonly else ""
        return f"{state} on {self._engine.info.name}"

    def _check_writable(self, verb: str) -> None:
        if live(self)._readonly:
            raise ArgumentError(
                f"can't {verb} a readonly() view; use the {noun(self)} that it came from"
            )

    def _queue(self, name: str, make: Callable[[Sequence[Any]], Op], argument: Any) -> Task:
        engine = self._engine
        engine.check()
        if (recorder := engine.recorder()) is not None:
            return record(engine, recorder, Call(name, make, (self, argument)))
        refuse_slots([argument])
        return Task(engine, engine.core.queue(make((self, argument)), engine.stream(name)))


def queue_copy(target: Slot, source: Resource) -> None:
    """Inside a recording."""
    recorder = source._engine.recorder()
    assert recorder is not None
    record(source._engine, recorder, Call("copy", _copy, (target, source)))


def _fill(arguments: Sequence[Any]) -> Op:
    target: Resource = arguments[0]
    target._check_writable("fill")
    return target._engine.copies.fill(target, target._pattern(arguments[1]))


def _copy(arguments: Sequence[Any]) -> Op:
    target: Resource = arguments[0]
    source = arguments[1]
    target._check_writable("copy to")
    if not isinstance(source, Resource):
        cure = "" if isinstance(source, np.ndarray) else hosts.cure_for(source)
        cure = cure or "; for host data use `write`"
        raise ArgumentError(
            f"copy_from takes a Buffer or an Image, not {type(source).__name__}{cure}"
        )
    live_on(target._engine, source)
    both_images = source._kind is not None and target._kind is not None
    if (source._shape, source._dtype) != (target._shape, target._dtype) or (
        both_images and source._kind is not target._kind
    ):
        cure = (
            "images must be alike; a kernel can convert"
            if both_images
            else "slice, reshape or view one of them"
        )
        raise ArgumentError(f"can't copy {_described(source)} to {_described(target)}; {cure}")
    if overlap(source, target):
        raise ArgumentError("the source and target of a copy overlap; copy through a third buffer")
    return target._engine.copies.copy(source, target)


def _described(view: View) -> str:
    if view._kind is None:
        return f"a {view._dtype} buffer of shape {view._shape}"
    kind = f"{'layered ' * view._kind.layered}{view._kind.dimensions}-D {view._kind.format.name}"
    return f"a {kind} image that holds {view._dtype} of shape {view._shape}"
