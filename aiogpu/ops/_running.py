"""A call of an operation: its operands and `out` are checked, its buffers made, its plan played."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aiogpu._api.allocating import empty
from aiogpu._api.buffer import Buffer, Element
from aiogpu._api.resource import queue_copy
from aiogpu._arguments import hosts, values
from aiogpu._arguments.indexing import Sizes, overlap
from aiogpu._arguments.slots import Slot, refuse_slots
from aiogpu._arguments.views import live_on
from aiogpu._engine.engine import Engine
from aiogpu._errors import ArgumentError
from aiogpu._loops.stage import current_stage
from aiogpu.ops._copying import copy
from aiogpu.ops._plans import Array, Layout, Plan, planned

Operand = Buffer | Slot


async def perform(
    name: str,
    planner: Callable[..., None],
    operands: Sequence[Any],
    out: Operand | None,
    *options: Any,
) -> Buffer:
    bases, engine = list(operands), None
    for at, each in enumerate(operands):
        if type(each) is not Buffer or each._memory is None or engine not in (None, each._engine):
            bases[at] = each = await operand(name, each, engine)
        engine = each._engine
    assert engine is not None
    layouts = tuple([(each._shape, each._strides, each._dtype) for each in bases])
    try:
        plan = planned(name, planner, layouts, *options)
    except TypeError as error:
        if isinstance(error, ArgumentError):
            raise
        raise ArgumentError(f"{name} takes ints and tuples as its options, not {options}") from None
    return await carried_out(plan, engine, bases, out)


async def carried_out(plan: Plan, engine: Engine, bases: list[Any], out: Operand | None) -> Buffer:
    """All is allocated first, so that a failure or a cancellation leaves nothing half done."""
    operands = len(bases)
    is_plain = not engine.current.get().redirects and current_stage() is None
    for shape, dtype, size in plan.made:
        if out is not None and len(bases) == plan.result:
            made = _as_target(plan.name, out, engine, shape, dtype, bases[:operands])
        else:
            made = engine.core.allocate(Buffer, shape, dtype, size) if is_plain else None
        bases.append(await empty(engine, shape, dtype) if made is None else made)
    plan.play(engine, bases)
    result: Buffer = bases[plan.result]
    if out is not None:
        return result if out is result else await _delivered(result, out)
    if not result._shape:
        result.__class__ = Element
    return result


def held(name: str, given: Any, engine: Engine | None) -> Buffer:
    """The buffer, or the one that a slot holds."""
    buffer = given.value if type(given) is Slot else given
    if not isinstance(buffer, Buffer):
        cure = hosts.cure_for(buffer)
        raise ArgumentError(f"{name} takes a buffer, not {values.describe(buffer)}{cure}")
    live_on(engine or buffer._engine, buffer)
    if given is not buffer and buffer._engine.recorder() is None:
        refuse_slots([given])
    return buffer


async def operand(name: str, given: Any, engine: Engine | None) -> Buffer:
    """A slot is copied, as the buffer that replaces it may have any strides."""
    buffer = held(name, given, engine)
    if buffer is not given:
        buffer = await empty(buffer._engine, buffer._shape, buffer._dtype)
        buffer.copy_from(given)
    return buffer


def checked_out(name: str, out: Operand, engine: Engine, shape: Sizes) -> Buffer:
    buffer = held(f"`out` of {name}", out, engine)
    if buffer._shape != shape:
        raise ArgumentError(f"{name}: `out` must have the shape {shape}, not {buffer._shape}")
    buffer._check_writable("write to")
    return buffer


def layout_of(buffer: Buffer) -> Layout:
    return buffer._shape, buffer._strides, buffer._dtype


def _as_target(
    name: str, out: Operand, engine: Engine, shape: Sizes, dtype: np.dtype[Any], inputs: list[Any]
) -> Buffer | None:
    """`out`, if it is contiguous, of that dtype, and apart from the inputs."""
    buffer = checked_out(name, out, engine, shape)
    if not np.can_cast(dtype, buffer._dtype, "same_kind"):
        raise ArgumentError(
            f"{name} gives {dtype}, which an `out` of {buffer._dtype} can't hold; use `astype`"
        )
    is_alike = buffer is out and buffer._dtype == dtype and buffer._strides is None
    meets = any(isinstance(each, Buffer) and overlap(buffer, each) for each in inputs)
    return buffer if is_alike and not meets else None


async def _delivered(result: Buffer, out: Operand) -> Buffer:
    if isinstance(out, Slot):
        if result._dtype != out.dtype:
            result = await _delivered(result, await empty(result._engine, out.shape, out.dtype))
        queue_copy(out, result)
        return result
    planned("`out`", _copy, (layout_of(result), layout_of(out))).play(out._engine, [result, out])
    return out


def _copy(plan: Plan, source: Array, target: Array) -> None:
    copy(plan, source, target._replace(readonly=False))
