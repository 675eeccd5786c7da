"""A function of numbers, applied to each element."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np

from aiogpu._api.allocating import empty
from aiogpu._api.buffer import Buffer
from aiogpu._api.python_kernel import PythonKernel, check_features
from aiogpu._arguments import values
from aiogpu._arguments.array_checks import form_of
from aiogpu._arguments.indexing import Sizes, overlap
from aiogpu._arguments.slots import Slot
from aiogpu._core import View
from aiogpu._engine.builds import result_type
from aiogpu._engine.engine import Engine
from aiogpu._errors import ArgumentError
from aiogpu._languages.python.capture import Capture, annotated_types, is_built_in
from aiogpu._languages.python.request import Form
from aiogpu._log import logger
from aiogpu.ops._copying import delivered
from aiogpu.ops._layouts import laid_out
from aiogpu.ops._mapping import Kinds, aligned, defined, launch, mapping
from aiogpu.ops._operands import Operand, check_size, checked_out, operand

_NAME = "elementwise"
_KEPT = 512  # functions
_MANY_VERSIONS = 8  # of one function, with other constants


@dataclass
class _Known:
    """One function, with the constants that it had."""

    capture: Capture
    annotations: list[str]  # of its parameters, in order
    kernels: dict[tuple[Kinds, int], PythonKernel] = field(default_factory=dict)
    results: dict[object, np.dtype[Any]] = field(default_factory=dict)


_known: dict[tuple[Any, ...], _Known] = {}


async def elementwise(
    fn: Callable[..., Any], /, *operands: Any, out: Operand | None = None
) -> Buffer:
    """`fn` of each element, in one kernel. Operands are buffers, which broadcast, and numbers.

    `fn` follows the rules of kernels, and those give the dtype. An `out` may have any.
    """
    given, buffers, engine = list(operands), list[Buffer](), None
    for at, each in enumerate(operands):
        if isinstance(each.value if type(each) is Slot else each, View | np.ndarray | list):
            given[at] = buffer = await operand(_NAME, each, engine)
            buffers.append(buffer)
            engine = buffer._engine
    if engine is None:
        raise ArgumentError("elementwise takes a function, and then at least one buffer")
    engine.check()
    shape = _shape_of(buffers)
    direct = None if out is None else _direct(out, engine, shape, buffers)
    fn = fn if isinstance(fn, FunctionType) else _calling(fn, len(given))
    known = _known_as(fn)
    views = aligned(shape, buffers if direct is None else [*buffers, direct])
    parts = iter(views)
    arguments = [next(parts) if isinstance(each, View) else each for each in given]
    # Before any wait, while the function's constants are those of the key.
    mapper, kinds = _mapper(known, fn, given, len(views[0]._shape))
    types = tuple([each._dtype if isinstance(each, View) else _kind(each) for each in given])
    if (dtype := known.results.get((engine.info.uuid, engine.info.backend, types))) is None:
        dtype = await _result(engine, known, given, kinds)
        known.results[engine.info.uuid, engine.info.backend, types] = dtype
    target = direct or await empty(engine, shape, dtype if out is None else out.dtype)
    if 0 not in shape:
        layout = views[0]._shape, None if direct is None else views[-1]._strides
        launch(mapper, laid_out(target, layout, False), arguments)
    return target if out is None else await delivered(target, out)


def _shape_of(buffers: Sequence[Buffer]) -> Sizes:
    shapes = {each._shape for each in buffers}
    if len(shapes) == 1:
        return shapes.pop()
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(each._shape) for each in buffers)
        raise ArgumentError(f"elementwise: the shapes {listed} don't broadcast together") from None
    check_size(_NAME, shape)
    return shape


def _direct(out: Operand, engine: Engine, shape: Sizes, inputs: Sequence[Buffer]) -> Buffer | None:
    """`out`, unless writing an element of it could change another that is still to be read."""

    def place(view: Buffer) -> object:
        return view._start, view._end, view._shape, view._strides

    buffer = checked_out(_NAME, out, engine, shape)
    is_safe = all(not overlap(buffer, each) or place(each) == place(buffer) for each in inputs)
    return buffer if buffer is out and is_safe else None


def _kind(value: Any) -> type:
    return type(value.value if type(value) is Slot else value)


def _known_as(fn: FunctionType) -> _Known:
    capture = Capture(fn)
    if (known := _known.get(key := capture.key())) is None:
        code, annotations = fn.__code__, annotated_types(fn)
        names = code.co_varnames[: code.co_argcount]
        capture.find_sources()
        known = _known[key] = _Known(capture, [annotations.get(name, "") for name in names])
        if len(_known) > _KEPT:
            _known.pop(next(iter(list(_known))), None)
        if sum(other[0][0] == code for other in list(_known)) == _MANY_VERSIONS:
            logger().warning(
                "elementwise builds a function again for each value of the numbers around it",
                function=f"{code.co_filename}:{code.co_firstlineno}",
                cure="pass what changes as an operand: elementwise(lambda x, k: x * k, x, k)",
            )
    return known


def _mapper(
    known: _Known, fn: FunctionType, given: Sequence[Any], ndim: int
) -> tuple[PythonKernel, Kinds]:
    pairs = zip(given, (*known.annotations, *[""] * len(given)), strict=False)
    kinds = tuple([None if isinstance(each, View) else annotation for each, annotation in pairs])
    if (mapper := known.kernels.get((kinds, ndim))) is None:
        mapper = known.kernels[kinds, ndim] = mapping(_NAME, fn, kinds, ndim)
    return mapper, kinds


async def _result(
    engine: Engine, known: _Known, given: Sequence[Any], kinds: Kinds
) -> np.dtype[Any]:
    names = [f"operand {at + 1}" for at in range(len(given))]
    forms = [
        form_of(_NAME, *each) for each in zip(names, given, (k or None for k in kinds), strict=True)
    ]
    check_features(engine, _NAME, names, forms)
    numbers = [Form(each.type) for each in forms]
    return np.dtype(await result_type(engine, known.capture.describe(), numbers))


def _calling(fn: Any, count: int) -> Any:
    """A function that calls one of `math`'s, a builtin or a cast."""
    if not callable(fn) or not is_built_in(fn):
        raise ArgumentError(
            f"elementwise takes a plain function of numbers first, not {values.describe(fn)}; "
            "write one such as `lambda a, b: math.sqrt(a + b)`"
        )
    name, names = fn.__name__, ", ".join(f"x{at}" for at in range(count))
    return defined("function", f"def function({names}):\n    return {name}({names})\n", **{name: fn})
