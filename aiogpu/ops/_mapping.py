"""The kernel that applies a function to each element. It is written out for its operands."""

import linecache
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from aiogpu import lang
from aiogpu._api.buffer import Buffer
from aiogpu._api.python_kernel import PythonKernel, kernel
from aiogpu._arguments.indexing import Sizes
from aiogpu._building.keys import digest
from aiogpu.ops._layouts import GROUP, broadcast_strides, ceil_div, laid_out, layout_of, merged

EACH = 4  # elements for a work-item, whose loads are then all under way at once
Kinds = tuple[
    str | None, ...
]  # of each operand: None for a buffer, else a value's annotation or ""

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


def mapping(name: str, function: Callable[..., Any], kinds: Kinds, ndim: int) -> PythonKernel:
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


def aligned(shape: Sizes, buffers: Sequence[Buffer]) -> list[Buffer]:
    """Each broadcast to that shape, and then all with the same few axes. They are read-only."""
    for each in buffers:
        if each._shape != shape or each._strides is not None:
            break
    else:
        flat = (math.prod(shape),), None
        return [laid_out(each, flat) for each in buffers]
    lengths, *strides = merged(shape, *[broadcast_strides(each, shape) for each in buffers])
    return [
        laid_out(each, layout_of(lengths, own, each._dtype.itemsize))
        for each, own in zip(buffers, strides, strict=True)
    ]


def launch(mapper: PythonKernel, target: Buffer, operands: Sequence[Any]) -> None:
    mapper(ceil_div(math.prod(target._shape), GROUP * EACH) * GROUP, target, *operands)
