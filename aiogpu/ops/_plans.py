"""An operation is planned once for its operands' layouts, and each call only plays that plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from aiogpu._api.buffer import Buffer
from aiogpu._api.python_kernel import PythonKernel, check_features
from aiogpu._arguments.array_checks import type_name
from aiogpu._arguments.indexing import Sizes, packed_strides
from aiogpu._engine.engine import Engine
from aiogpu._errors import ArgumentError
from aiogpu._languages.python.request import Form

MOST_ELEMENTS = 2**31 - 2**16  # so that an index past the last tile is still an int32
Layout = tuple[Sizes, Sizes | None, np.dtype[Any]]  # a buffer's shape, strides and dtype


class Array(NamedTuple):
    """All the bytes of one of a plan's buffers. Its strides may be in any order, or 0."""

    base: int
    shape: Sizes
    strides: Sizes
    dtype: np.dtype[Any]
    readonly: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def laid_out(self, shape: Sequence[int], strides: Sequence[int] | None = None) -> Array:
        """Without strides, it must be contiguous."""
        shape = tuple(shape)
        strides = packed_strides(shape, self.dtype.itemsize) if strides is None else tuple(strides)
        return Array(self.base, shape, strides, self.dtype, self.readonly)

    def as_input(self) -> Array:
        return self._replace(readonly=True)

    def as_bits(self) -> Array:
        """So that one build serves each width, and no float is changed on the way."""
        return self._replace(dtype=np.dtype(f"u{self.dtype.itemsize}"))


class Given(NamedTuple):
    """An operand that is a number."""

    base: int


class Plan:
    """Its buffers are numbered: the operands, then those that it needs made."""

    def __init__(self, name: str, operands: int) -> None:
        self.name = name
        self.made: list[tuple[Sizes, np.dtype[Any], int]] = []  # with the bytes of each
        self.result = -1
        self._operands = operands
        self._types: dict[str, None] = {}
        self._suits: object = None  # the features that were last found to be enough
        self._steps: list[tuple[Callable[..., object], list[Any], list[Any], int | None]] = []

    def empty(self, shape: Sizes, dtype: DTypeLike) -> Array:
        dtype = np.dtype(dtype)
        self.made.append((shape, dtype, math.prod(shape) * dtype.itemsize))
        return self.array(self._operands + len(self.made) - 1, (shape, None, dtype))

    def output(self, shape: Sizes, dtype: DTypeLike) -> Array:
        made = self.empty(shape, dtype)
        self.result = made.base
        return made

    def array(self, base: int, layout: Layout, readonly: bool = False) -> Array:
        shape, strides, dtype = layout
        self._types[type_name(dtype, self.name)] = None
        if math.prod(shape) > MOST_ELEMENTS:
            raise ArgumentError(
                f"{self.name} takes and gives up to {MOST_ELEMENTS:,} elements, and the shape "
                f"{shape} has more; pass a slice at a time"
            )
        return Array(base, shape, strides or packed_strides(shape, dtype.itemsize), dtype, readonly)

    def launch(self, kernel: PythonKernel, size: int, *args: Any, local: int | None = None) -> None:
        """It must write all of each array that it writes and doesn't read."""
        kernel._fills = True
        self._add(kernel, [size, *args], local)

    def fill(self, array: Array, value: float) -> None:
        self._add(_fill, [array, value], None)

    def play(self, engine: Engine, bases: Sequence[Any]) -> None:
        engine.check()
        if engine.info.features is not self._suits:  # so that no step runs if a later one can't
            check_features(engine, ((self.name, Form(each, 1)) for each in self._types))
            self._suits = engine.info.features
        for call, fixed, changing, local in self._steps:
            args = fixed.copy()
            for at, base, layout in changing:
                own = bases[base]
                args[at] = own if layout is None else own._part(own._start, own._end, *layout)
            call(*args, local=local)

    def _add(self, call: Callable[..., object], args: list[Any], local: int | None) -> None:
        changing = [
            (at, each.base, _view_of(each) if isinstance(each, Array) else None)
            for at, each in enumerate(args)
            if isinstance(each, Array | Given)
        ]
        self._steps.append((call, args, changing, local))


@lru_cache(4096, typed=True)
def planned(
    name: str, planner: Callable[..., None], layouts: tuple[Layout | None, ...], *options: Any
) -> Plan:
    """`planner` is given the plan, the operands and the options. None is a number's layout."""
    plan = Plan(name, len(layouts))
    operands = [
        Given(at) if each is None else plan.array(at, each, True) for at, each in enumerate(layouts)
    ]
    planner(plan, *operands, *options)
    return plan


def _view_of(array: Array) -> tuple[Any, ...]:
    packed = packed_strides(array.shape, array.dtype.itemsize)
    axes = zip(array.shape, array.strides, packed, strict=True)
    is_packed = all(length == 1 or own == usual for length, own, usual in axes)
    return array.dtype, array.shape, array.readonly, None if is_packed else array.strides


def _fill(buffer: Buffer, value: float, local: None) -> None:
    buffer.fill(value)
