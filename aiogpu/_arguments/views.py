"""Whether a buffer can be used."""

from typing import TypeVar

from aiogpu._core import View
from aiogpu._errors import ArgumentError, ClosedError

V = TypeVar("V", bound=View)


def released() -> ClosedError:
    return ClosedError("this buffer was released; release it only after its last use")


def live(view: V) -> V:
    if view._memory is None:
        raise released()
    return view


def live_on(engine: object, view: V) -> V:
    if engine is not view._engine:
        raise ArgumentError(
            f"this buffer belongs to another open device ({view._engine.info.name}); "
            "move it with `await gpu.array(await buffer.read())`"
        )
    return live(view)
