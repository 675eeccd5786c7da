"""Checking what an operation is given, and finding the buffer that its kernels are to write."""

import math
from typing import Any

import numpy as np

from aiogpu._api.allocating import empty
from aiogpu._api.buffer import Buffer
from aiogpu._arguments import hosts, values
from aiogpu._arguments.array_checks import type_name
from aiogpu._arguments.indexing import Sizes, overlap
from aiogpu._arguments.slots import Slot, refuse_slots
from aiogpu._arguments.views import live, live_on
from aiogpu._engine.engine import Engine
from aiogpu._errors import ArgumentError

Operand = Buffer | Slot
MOST_ELEMENTS = 2**31 - 2**16  # so that an index past the last tile is still an int32


def held(name: str, given: Any, engine: Engine | None = None) -> Buffer:
    """The buffer, or the one that a slot holds."""
    buffer = given.value if type(given) is Slot else given
    if not isinstance(buffer, Buffer):
        cure = hosts.cure_for(buffer)
        raise ArgumentError(f"{name} takes a buffer, not {values.describe(buffer)}{cure}")
    live_on(engine or buffer._engine, buffer)
    if given is not buffer and buffer._engine.recorder() is None:
        refuse_slots([given])
    if buffer._end - buffer._start > MOST_ELEMENTS:
        check_size(name, buffer._shape)
    return buffer


async def operand(name: str, given: Any, engine: Engine | None = None) -> Buffer:
    """A slot is copied, as the buffer that replaces it may have any strides."""
    buffer = held(name, given, engine)
    type_name(buffer._dtype, name)
    if buffer is not given:
        buffer = await empty(buffer._engine, buffer._shape, buffer._dtype)
        buffer.copy_from(given)
    return buffer


def check_size(name: str, shape: Sizes) -> None:
    if math.prod(shape) > MOST_ELEMENTS:
        raise ArgumentError(
            f"{name} takes and gives up to {MOST_ELEMENTS:,} elements, and the shape {shape} has "
            "more; pass a slice at a time"
        )


def checked_out(name: str, out: Operand, engine: Engine, shape: Sizes) -> Buffer:
    buffer = held(f"`out` of {name}", out, engine)
    if buffer._shape != shape:
        raise ArgumentError(f"{name}: `out` must have the shape {shape}, not {buffer._shape}")
    live(buffer)._check_writable("write to")
    return buffer


async def target_for(
    name: str, out: Operand | None, shape: Sizes, dtype: np.dtype[Any], *inputs: Buffer
) -> Buffer:
    """A contiguous buffer of that dtype, apart from the inputs: `out` if it is one."""
    engine = inputs[0]._engine
    engine.check()
    if out is not None:
        buffer = checked_out(name, out, engine, shape)
        if not np.can_cast(dtype, buffer._dtype, "same_kind"):
            raise ArgumentError(
                f"{name} gives {dtype}, which an `out` of {buffer._dtype} can't hold; use `astype`"
            )
        is_alike = buffer is out and buffer._dtype == dtype and buffer._strides is None
        if is_alike and not any(overlap(buffer, each) for each in inputs):
            return buffer
    check_size(name, shape)
    return await empty(engine, shape, dtype)
