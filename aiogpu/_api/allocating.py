"""Makes buffers and images, outside a recording or inside one."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from aiogpu._api.buffer import Buffer
from aiogpu._api.image import Image
from aiogpu._api.resource import Resource
from aiogpu._api.task import record
from aiogpu._arguments import hosts, images
from aiogpu._backends.images import ImageForm
from aiogpu._core import Op
from aiogpu._engine.allocation import obtain
from aiogpu._engine.calls import Call
from aiogpu._engine.engine import Engine
from aiogpu._engine.recorder import Recorder
from aiogpu._engine.transfers import upload
from aiogpu._errors import UnsupportedError
from aiogpu._loops.loops import checkpoint
from aiogpu._loops.stage import current_stage, in_turn

R = TypeVar("R", bound=Resource)


def allocate_now(engine: Engine, shape: Any, dtype: Any) -> Buffer | None:
    """None if the caller has to wait, for a block or for the sake of other tasks."""
    sizes, checked, size = hosts.check_layout(shape, dtype)
    return engine.core.allocate(Buffer, sizes, checked, size)


async def allocate(engine: Engine, shape: Any, dtype: Any) -> Buffer:
    engine.check()
    return await _wait_for(engine, Buffer, *hosts.check_layout(shape, dtype), None)


async def empty(engine: Engine, shape: Any, dtype: Any) -> Buffer:
    if engine.current.get().redirects and (recorder := engine.recorder(False)) is not None:
        make = partial(allocate, engine, shape, dtype)
        buffer = await in_recording(engine, recorder, make, False)
    else:
        buffer = allocate_now(engine, shape, dtype) or await allocate(engine, shape, dtype)
    if (item := current_stage()) is not None:
        await item.before_return()
    return buffer


async def allocate_image(engine: Engine, shape: Any, format: Any, layers: Any) -> Image:
    engine.check()
    if not engine.backend.images.largest:
        raise UnsupportedError(
            f"aiogpu has no images on this {engine.info.backend} device; use buffers, or open the "
            'card with aiogpu.open("vulkan") or aiogpu.open("opencl")'
        )
    form = images.check_form(shape, format, layers, engine.backend.images)
    layout = images.array_shape(form), form.kind.format.dtype, form.nbytes
    image = engine.core.allocate(Image, *layout, False, False, form)
    return image or await _wait_for(engine, Image, *layout, form)


async def _wait_for(
    engine: Engine,
    kind: type[R],
    shape: tuple[int, ...],
    dtype: Any,
    size: int,
    form: ImageForm | None,
) -> R:
    take = partial(engine.core.allocate, kind, shape, dtype, size, False, True, form)
    made = await in_turn(obtain(engine, engine.memory, size, take, form))
    if engine.core.must_yield():
        await in_turn(checkpoint())
        engine.check()
    return made


async def from_host(engine: Engine, host: ArrayLike, dtype: Any = None) -> Buffer:
    stream = engine.stream("an upload")
    if dtype is None:
        array = hosts.as_array(host)
        dtype = array.dtype
    else:
        array = hosts.as_castable(host, dtype := hosts.check_dtype(dtype))
    buffer = allocate_now(engine, array.shape, dtype)
    if buffer is None:
        buffer = await allocate(engine, array.shape, dtype)
        stream = engine.stream("an upload")
    await upload(engine, buffer, array, stream, True)
    if (item := current_stage()) is not None:
        await item.before_return()
    return buffer


def zeroing(made: Resource) -> Op:
    return made._engine.copies.fill(made, bytes(1 if made._kind is None else 16))


async def in_recording(
    engine: Engine, recorder: Recorder, make: Callable[[], Awaitable[R]], zeroed: bool
) -> R:
    assert recorder.script is not None
    temporaries = recorder.script.temporaries
    temporaries.settle()  # first, so that it can have the memory that this frees
    made = await make()
    temporaries.add(made)
    if zeroed:
        assert made._memory is not None
        made._memory.zeroing = zeroing(made)
        recorder.zeroed.append(made._memory)
        record(engine, recorder, Call("fill", lambda given: zeroing(given[0]), [made]))
    return made
