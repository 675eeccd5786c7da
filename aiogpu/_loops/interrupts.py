"""Keeps a KeyboardInterrupt from landing in the middle of our bookkeeping.

`asyncio.run` turns Ctrl-C into a cancellation, and needs none of this. But a notebook's plain cell
and `run_until_complete` leave Python's default handler in place, which raises at any bytecode.
While a device is open, that handler is wrapped so that it tries again a moment later.
"""

import _signal  # type: ignore[import-not-found]  # `signal` makes enums, which takes microseconds
import _thread
import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from aiogpu._core import lock

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_FOLDERS = ("_api", "_interop", "_engine", "_loops", "_tracing", "_backends")
_FRAGILE = tuple(os.path.join(_PACKAGE, name) for name in _FOLDERS)
# These call the user's code, or sleep, and are ready for any exception.
_STURDY = (os.path.join(_PACKAGE, "_arguments"), os.path.join(_PACKAGE, "_loops", "plain.py"))
_LOOP = (asyncio.events.__file__, asyncio.base_events.__file__)  # may hold a callback of ours
_holders: set[int] = set()  # the open devices
_SIGINT, _DEFAULT, _current = _signal.SIGINT, _signal.default_int_handler, _signal.getsignal


def guard() -> None:
    """Called again and again, since a notebook puts the default back for each cell."""
    if _holders and _current(_SIGINT) is _DEFAULT and _on_main_thread():
        _signal.signal(_SIGINT, _handle)


def hold(key: int) -> None:
    _holders.add(key)
    guard()


def release(key: int) -> None:
    _holders.discard(key)
    if not _holders and _current(_SIGINT) is _handle and _on_main_thread():
        _signal.signal(_SIGINT, _DEFAULT)


def take_from_loop() -> Any:
    """Replaces and returns a handler that leaves Ctrl-C to a loop, which is not going to turn."""
    handler = _current(_SIGINT)
    module = getattr(getattr(handler, "func", handler), "__module__", None) or ""
    if module.startswith(("ipykernel.", "asyncio.runners")) and _on_main_thread():
        return _signal.signal(_SIGINT, _handle)
    return None


def protect_on_trio(*functions: Callable[..., object]) -> None:
    """trio has its own handler, and its own way to say so."""
    trio = sys.modules.get("trio")
    for function in functions if trio else ():
        trio.lowlevel.enable_ki_protection(function)  # type: ignore[union-attr]


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _handle(number: int, frame: FrameType | None) -> None:
    fragile = lock.held or (frame is not None and frame.f_code.co_filename in _LOOP)
    while frame is not None and not fragile and not frame.f_code.co_filename.startswith(_STURDY):
        fragile = frame.f_code.co_filename.startswith(_FRAGILE)
        frame = frame.f_back
    if not fragile:
        raise KeyboardInterrupt
    threading.Timer(0.001, _interrupt_again).start()


def _interrupt_again() -> None:
    if hasattr(signal, "pthread_kill"):
        # A real signal, because by now the loop may be asleep.
        signal.pthread_kill(threading.main_thread().ident or 0, _SIGINT)
    else:
        _thread.interrupt_main()
