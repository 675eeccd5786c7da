"""What a foreign call needs of a library."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from aiogpu._core import View
from aiogpu._errors import ArgumentError


class Session(Protocol):
    """One call's use of a library, on that call's thread. Its methods may block."""

    def current(self) -> AbstractContextManager[object]:
        """Around the function, and around `lend` and `take`."""

    def lend(self, view: View) -> Any:
        """The library's array for an argument."""

    def take(self, value: Any) -> Any:
        """A buffer for one of the library's arrays. Anything else is returned as it is."""

    def finish(self, succeeded: bool) -> None:
        """Waits until the device has all that the function has written."""

    def wait_later(self) -> Callable[[], object]:
        """What to call before reusing memory on which the function has kept an array."""


class Library(Protocol):
    """One library on one device. The caller's thread calls it, so it neither waits nor imports."""

    name: str
    at_once: int  # how many functions may be running

    def check(self, view: View) -> None:
        """Raises if it can't have an array on this."""

    def prepare(self) -> Callable[[list[View], int, list[Any]], Session]:
        """Notes the state that the library keeps for the caller's thread.

        The result takes the call's buffers, its priority, and a list for the loans that it makes.
        """


def loaded(name: str) -> Any:
    """The module, if its import has ended. Another thread may be in the middle of that."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def check_aligned(view: View) -> None:
    """A misaligned access is fatal on a GPU."""
    dtype = view._dtype
    step = dtype.alignment if dtype.names else min(dtype.itemsize & -dtype.itemsize, 16)
    if view._start % step:
        raise ArgumentError(
            f"this {dtype} buffer starts at byte {view._start} of its memory, which is no multiple "
            f"of {step}; copy it to a new buffer first"
        )
