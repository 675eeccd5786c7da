"""A function of numbers, applied to each element."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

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
from aiogpu._languages.python.capture import Capture, Described, annotated_types, is_built_in
from aiogpu._languages.python.request import Form
from aiogpu._log import logger
from aiogpu.ops._mapping import Kinds, apply, defined, mapping
from aiogpu.ops._plans import Array, Plan, planned
from aiogpu.ops._running import Operand, carried_out, checked_out, held, layout_of, operand

_NAME = "elementwise"
_KEPT = 512  # functions
_MANY_VERSIONS = 8  # of one function, with other constants


@dataclass(eq=False)
class _Known:
    """One function, with the constants that it had."""

    function: Described
    annotations: list[str]  # of its parameters, in order
    kernels: dict[tuple[Kinds, int], PythonKernel] = field(default_factory=dict)
    results: dict[tuple[object, ...], np.dtype[Any]] = field(default_factory=dict)

    def kinds(self, is_buffer: Sequence[bool]) -> Kinds:
        pairs = zip(is_buffer, (*self.annotations, *[""] * len(is_buffer)), strict=False)
        return tuple([None if each else annotation for each, annotation in pairs])

    def kernel(self, kinds: Kinds, ndim: int) -> PythonKernel:
        if (kinds, ndim) not in self.kernels:
            self.kernels[kinds, ndim] = mapping(_NAME, self.function, kinds, ndim)
        return self.kernels[kinds, ndim]


_known: dict[tuple[Any, ...], _Known] = {}


async def elementwise(
    fn: Callable[..., Any], /, *operands: Any, out: Operand | None = None
) -> Buffer:
    """`fn` of each element, in one kernel. Operands are buffers, which broadcast, and numbers.

    `fn` follows the rules of kernels, and those give the dtype. An `out` may have any.
    """
    given, layouts, types, engine = list(operands), list[Any](), list[object](), None
    for at, each in enumerate(operands):
        value = each.value if type(each) is Slot else each
        if not isinstance(value, View | np.ndarray | list):
            layouts.append(None)
            types.append(type(value))
            continue
        if type(each) is not Buffer or each._memory is None or engine not in (None, each._engine):
            given[at] = each = await operand(_NAME, each, engine)
        engine = each._engine
        layouts.append((each._shape, each._strides, each._dtype))
        types.append(each._dtype)
    if engine is None:
        raise ArgumentError("elementwise takes a function, and then at least one buffer")
    function = fn if type(fn) is FunctionType else _calling(fn, len(given))
    known, key = _known_as(function), (engine.info.uuid, engine.info.backend, *types)
    if (dtype := known.results.get(key)) is None:
        dtype = known.results[key] = await _result(engine, known, given)
    if out is not None:
        if _is_safe(target := held("`out` of elementwise", out, engine), given) and target is out:
            checked_out(_NAME, out, engine, _shape_of([each[0] for each in layouts if each]))
            planned(_NAME, _into_last, (*layouts, layout_of(target)), known).play(
                engine, [*given, target]
            )
            return target
        dtype = target._dtype
    return await carried_out(
        planned(_NAME, _into_new, tuple(layouts), known, dtype), engine, given, out
    )


def _into_new(plan: Plan, *given: Any) -> None:
    *operands, known, dtype = given
    shape = _shape_of([each.shape for each in operands if isinstance(each, Array)])
    _into_last(plan, *operands, plan.output(shape, dtype), known)


def _into_last(plan: Plan, *given: Any) -> None:
    *operands, target, known = given
    kinds = known.kinds([isinstance(each, Array) for each in operands])
    apply(plan, partial(known.kernel, kinds), target._replace(readonly=False), *operands)


def _shape_of(shapes: Sequence[Sizes]) -> Sizes:
    try:
        return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ArgumentError(f"elementwise: the shapes {listed} don't broadcast together") from None


def _is_safe(out: Buffer, operands: Sequence[Any]) -> bool:
    """Whether writing an element of it can't change another that is still to be read."""

    def place(view: Buffer) -> object:
        return view._start, view._end, view._shape, view._strides

    buffers = (each for each in operands if isinstance(each, Buffer))
    return all(not overlap(out, each) or place(each) == place(out) for each in buffers)


def _known_as(fn: FunctionType) -> _Known:
    code = fn.__code__
    is_bare = code.co_name == "<lambda>" and not (code.co_names or code.co_freevars)
    if is_bare and not (fn.__defaults__ or fn.__kwdefaults__) and (known := _known.get(((code,),))):
        return known
    capture = Capture(fn)
    if (known := _known.get(key := capture.key())) is None:
        capture.find_sources()
        annotations, names = annotated_types(fn), code.co_varnames[: code.co_argcount]
        types = [annotations.get(name, "") for name in names]
        known = _known[key] = _Known(Described(capture.describe()), types)
        if len(_known) > _KEPT:
            _known.pop(next(iter(list(_known))), None)
        if sum(other[0][0] == code for other in list(_known)) == _MANY_VERSIONS:
            logger().warning(
                "elementwise builds a function again for each value of the numbers around it",
                function=f"{code.co_filename}:{code.co_firstlineno}",
                cure="pass what changes as an operand: elementwise(lambda x, k: x * k, x, k)",
            )
    return known


async def _result(engine: Engine, known: _Known, given: Sequence[Any]) -> np.dtype[Any]:
    names = [f"operand {at + 1}" for at in range(len(given))]
    kinds = known.kinds([isinstance(each, View) for each in given])
    forms = [form_of(_NAME, n, a, k or None) for n, a, k in zip(names, given, kinds, strict=True)]
    check_features(engine, ((_NAME, form) for form in forms))
    numbers = [Form(each.type) for each in forms]
    return np.dtype(await result_type(engine, known.function.functions, numbers))


def _calling(fn: Any, count: int) -> Any:
    """A function that calls one of `math`'s, a builtin or a cast."""
    if not callable(fn) or not is_built_in(fn):
        raise ArgumentError(
            f"elementwise takes a plain function of numbers first, not {values.describe(fn)}; "
            "write one such as `lambda a, b: math.sqrt(a + b)`"
        )
    name, names = fn.__name__, ", ".join(f"x{at}" for at in range(count))
    return defined(
        "function", f"def function({names}):\n    return {name}({names})\n", **{name: fn}
    )
