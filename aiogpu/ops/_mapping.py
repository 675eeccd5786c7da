"""The kernel that applies a function to each element. It is written out for its operands."""

import linecache
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from aiogpu import lang
from aiogpu._api.python_kernel import PythonKernel, kernel
from aiogpu._building.keys import digest
from aiogpu._languages.python.capture import Described
from aiogpu.ops._layouts import GROUP, broadcast, ceil_div, merged
from aiogpu.ops._plans import Array, Given, Plan

EACH = 4  # elements for a work-item, whose loads are then all under way at once
# Of each operand: None for a buffer, else a value's annotation or "".
Kinds = tuple[str | None, ...]

_KERNEL = """\
def {name}(out, {parameters}):
    first = lang.group_index() * lang.local_size() * EACH + lang.local_index()
{declarations}
    for k in range(EACH):
        at = place_of(min(first + k * lang.local_size(), out.size - 1), out)
{loads}
    for k in range(EACH):
        if first + k * lang.local_size() < out.size:
            out[place_of(first + k * lang.local_size(), out)] = function({arguments})
"""
_PLACE = """\
def place_of(i, out):
    rest = np.uint32(i)
{steps}
    return ({indices},)
"""


def mapping(
    name: str, function: Callable[..., Any] | Described, kinds: Kinds, ndim: int
) -> PythonKernel:
    names = [f"x{at}" for at in range(len(kinds))]
    buffers = [each for each, kind in zip(names, kinds, strict=True) if kind is None]
    annotations = [f": np.{kind}" if kind else "" for kind in kinds]
    text = _KERNEL.format(
        name=name,
        parameters=", ".join(map(str.__add__, names, annotations)),
        declarations="\n".join(f"    {x}s = lang.private(EACH, {x}.dtype)" for x in buffers),
        loads="\n".join(f"        {x}s[k] = {x}[at]" for x in buffers),
        arguments=", ".join(f"{x}s[k]" if x in buffers else x for x in names),
    )
    return kernel(defined(name, text, function=function, place_of=_placing(ndim)))


def defined(name: str, text: str, **scope: object) -> Callable[..., Any]:
    """The function in a text of our own, whose source Python can find."""
    exec(_compiled(text), scope := {"lang": lang, "np": np, "EACH": EACH, **scope})
    function: Callable[..., Any] = scope[name]  # type: ignore[assignment]
    linecache.cache[function.__code__.co_filename] = (0, None, text.splitlines(True), name)
    return function


@lru_cache(256)
def _compiled(text: str) -> Any:
    return compile(text, f"<aiogpu.ops {digest(text)[:8]}>", "exec")


def _placing(ndim: int) -> Callable[..., Any]:
    steps = [
        f"    length = np.uint32(out.shape[{axis}])\n"
        f"    i{axis}, rest = rest % length, rest // length"
        for axis in range(ndim - 1, 0, -1)
    ]
    indices = ", ".join(["rest", *(f"i{axis}" for axis in range(1, ndim))])
    return defined("place_of", _PLACE.format(steps="\n".join(steps), indices=indices))


def apply(
    plan: Plan, mapper: Callable[[int], PythonKernel], target: Array, *operands: Array | Given
) -> None:
    """`mapper` gives the kernel for a number of axes. The arrays broadcast to the target."""
    if target.size:
        arrays = (broadcast(each, target.shape) for each in operands if isinstance(each, Array))
        target, *flat = merged(target, *arrays)
        given = [flat.pop(0) if isinstance(each, Array) else each for each in operands]
        plan.launch(
            mapper(target.ndim), ceil_div(target.size, GROUP * EACH) * GROUP, target, *given
        )
