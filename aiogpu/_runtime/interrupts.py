"""Keeps a KeyboardInterrupt from landing in the middle of our bookkeeping.

`asyncio.run` turns Ctrl-C into a cancellation, and needs none of this. But a notebook's plain cell
and `run_until_complete` leave Python's default handler in place, which raises at any bytecode.
While a device has a turn pending, that handler is wrapped so that it tries again a moment later.
"""

import _signal  # type: ignore[import-not-found]  # `signal` makes enums, which takes microseconds
import _thread
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_FRAGILE = tuple(os.path.join(_PACKAGE, name) for name in ("_runtime", "_scheduling", "_backends"))
_SIGINT, _DEFAULT, _current = _signal.SIGINT, _signal.default_int_handler, _signal.getsignal


def guard() -> None:
    if _current(_SIGINT) is _DEFAULT and threading.current_thread() is threading.main_thread():
        _signal.signal(_SIGINT, _handle)


def unguard() -> None:
    if _current(_SIGINT) is _handle and threading.current_thread() is threading.main_thread():
        _signal.signal(_SIGINT, _DEFAULT)


def protect_on_trio(*functions: Callable[..., object]) -> None:
    """trio has its own handler, and its own way to say so."""
    trio = sys.modules.get("trio")
    for function in functions if trio else ():
        trio.lowlevel.enable_ki_protection(function)  # type: ignore[union-attr]


def _handle(number: int, frame: FrameType | None) -> None:
    while frame is not None:
        if frame.f_code.co_filename.startswith(_FRAGILE):
            threading.Timer(0.001, _thread.interrupt_main).start()
            return
        frame = frame.f_back
    raise KeyboardInterrupt
