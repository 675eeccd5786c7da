"""NumPy arrays in page-locked memory."""

import weakref
from typing import Any

import numpy as np

from aiogpu._arguments import hosts
from aiogpu._core import View, lock
from aiogpu._engine.allocation import obtain
from aiogpu._engine.engine import Engine
from aiogpu._loops.loops import checkpoint
from aiogpu._loops.stage import in_turn


async def allocate_pinned(engine: Engine, shape: Any, dtype: Any) -> np.ndarray:
    engine.check()
    sizes, checked, size = hosts.check_layout(shape, dtype)

    def take() -> View | None:
        return engine.core.allocate(View, sizes, checked, size, True, True)

    await in_turn(checkpoint())
    view = take() or await in_turn(obtain(engine, engine.pinned, size, take))
    return np.asarray(_PinnedMemory(engine, view)).view(checked).reshape(sizes)


class _PinnedMemory:
    """The base of a pinned array. While it lives, so does the memory, even past closing."""

    def __init__(self, engine: Engine, view: View) -> None:
        self._driver = engine.driver
        self._engine = weakref.ref(engine)
        with lock:  # or another thread could close the device before it knows of this
            engine.pins[id(self)] = view._take_lease()
            self._pin = engine.driver.pin()
            engine.check()
        allocation, offset, _ = view._address()
        self.__array_interface__ = {
            "shape": (view._end,),
            "typestr": "|u1",
            "data": (allocation.address + offset, False),
            "version": 3,
        }

    def __del__(self) -> None:
        if (engine := self._engine()) is not None:
            del engine.pins[id(self)]
        self._driver.unpin(self._pin)
