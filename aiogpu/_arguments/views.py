"""Whether a buffer or an image can be used."""

from typing import TypeVar

from aiogpu._core import View
from aiogpu._errors import ArgumentError, ClosedError

V = TypeVar("V", bound=View)


def noun(view: View) -> str:
    return "buffer" if view._kind is None else "image"


def released(what: str = "buffer") -> ClosedError:
    return ClosedError(f"this {what} was released; release it only after its last use")


def live(view: V) -> V:
    if view._memory is None:
        raise released(noun(view))
    return view


def live_on(engine: object, view: V) -> V:
    if engine is not view._engine:
        cure = "`await gpu.array(await buffer.read())`"
        raise ArgumentError(
            f"this {noun(view)} belongs to another open device ({view._engine.info.name}); "
            f"move it with {cure if view._kind is None else '`read` and `write`'}"
        )
    return live(view)


def contiguous(view: V, what: str) -> V:
    """For a use that takes only a plain run of bytes."""
    if view._kind is not None:
        raise ArgumentError(f"{what} takes a buffer, not an image; `copy_from` it into one")
    if view._strides is not None:
        raise ArgumentError(
            f"{what} takes a contiguous buffer, and this view has gaps; `copy_from` it into a "
            f"buffer of shape {view._shape}"
        )
    return view
