"""Puts wrappers around the drivers' C functions, as devices call them."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

Function = Callable[..., Any]


@contextlib.contextmanager
def wrapped(wrap: Callable[[str, Function], Function]) -> Iterator[None]:
    """Devices that are opened inside the block call `wrap(name, function)` for `function`."""
    # Not at the top, as that would load a driver for everything that imports this package.
    from aiogpu._backends.opencl import api as opencl
    from aiogpu._backends.opencl.command_buffers import Extension
    from aiogpu._backends.vulkan import api as vulkan
    from aiogpu._backends.vulkan import context

    # An earlier device may still be closing, and is none of this block's business.
    claim = f"claimed by {id(wrap)}"

    def intercept(table: Any) -> Iterator[Any]:
        initialise, find = table.__init__, table._resolve

        def claiming(self: Any, *arguments: Any, **named: Any) -> None:
            vars(self)[claim] = wrap
            initialise(self, *arguments, **named)

        def finding(self: Any, name: str) -> Function:
            function: Function = find(self, name)
            return wrap(name, function) if claim in vars(self) else function

        yield patch.object(table, "__init__", claiming)
        yield patch.object(table, "_resolve", finding)

    with contextlib.ExitStack() as stack:
        for table in (opencl.Functions, vulkan.Functions, Extension):
            for change in intercept(table):
                stack.enter_context(change)
        stack.enter_context(patch.object(context, "lib", _Loader(vars(context)["lib"], wrap)))
        yield


def number(handle: Any) -> int:
    """A driver's handle, whichever binding it came through."""
    if isinstance(handle, ctypes.c_void_p):
        return handle.value or 0
    if isinstance(handle, int):
        return handle
    from aiogpu._backends.vulkan import api as vulkan

    return vulkan.number(handle)


class _Loader:
    """The Vulkan loader, whose `vkCreateDevice` comes before any device's own functions."""

    def __init__(self, library: Any, wrap: Callable[[str, Function], Function]) -> None:
        self._library = library
        self.vkCreateDevice = wrap("vkCreateDevice", library.vkCreateDevice)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, name)
