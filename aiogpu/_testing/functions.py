"""Puts wrappers around the drivers' C functions, as devices call them."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

Function = Callable[..., Any]


@contextlib.contextmanager
def wrapped(wrap: Callable[[str, Function], Function], player: bool = True) -> Iterator[None]:
    """Devices that are opened inside the block call `wrap(name, function)` for `function`.

    Their `player` does so too, through a table of callbacks, whose arguments are all ints.
    CUDA's bindings give a tuple that begins with the status, and a wrapper may give that alone.
    """
    # Not at the top, as that would load a driver for everything that imports this package.
    from aiogpu._backends.cuda import api as cuda
    from aiogpu._backends.opencl import api as opencl
    from aiogpu._backends.vulkan import api as vulkan
    from aiogpu._backends.vulkan import context

    # An earlier device may still be closing, and is none of this block's business.
    claim = f"claimed by {id(wrap)}"

    def intercept(table: Any) -> Iterator[Any]:
        initialise, find, locate = table.__init__, table._resolve, table.address_of

        def claiming(self: Any, *arguments: Any, **named: Any) -> None:
            vars(self)[claim] = []  # the callbacks that its player was given
            initialise(self, *arguments, **named)

        def finding(self: Any, name: str) -> Function:
            function: Function = find(self, name)
            if claim not in vars(self):
                return function
            function = wrap(name, function)
            return partial(_in_a_tuple, function) if table is cuda.Functions else function

        def locating(self: Any, name: str, count: int) -> int:
            address: int = locate(self, name, count)
            if claim not in vars(self) or not player:
                return address
            result = ctypes.c_size_t if name.startswith("clCreate") else ctypes.c_int32
            prototype = ctypes.CFUNCTYPE(result, *[ctypes.c_size_t] * count)
            function = wrap(name, prototype(address))
            vars(self)[claim].append(prototype(lambda *arguments: function(*arguments) or 0))
            return number(ctypes.cast(vars(self)[claim][-1], ctypes.c_void_p))

        yield patch.object(table, "address_of", locating)
        yield patch.object(table, "__init__", claiming)
        yield patch.object(table, "_resolve", finding)

    with contextlib.ExitStack() as stack:
        for table in (opencl.Functions, vulkan.Functions, cuda.Functions):
            for change in intercept(table):
                stack.enter_context(change)
        stack.enter_context(patch.object(context, "lib", _Loader(vars(context)["lib"], wrap)))
        yield


def _in_a_tuple(function: Function, *arguments: Any) -> tuple[Any, ...]:
    answer = function(*arguments)
    return answer if isinstance(answer, tuple) else (answer or 0,)


def number(handle: Any) -> int:
    """A driver's handle, whichever binding it came through."""
    if isinstance(handle, ctypes.c_void_p):
        return handle.value or 0
    if isinstance(handle, int) or type(handle).__module__.startswith("cuda."):
        return int(handle)
    from aiogpu._backends.vulkan import api as vulkan

    return vulkan.number(handle)


def target_of(pointer: Any) -> ctypes.c_int32:
    """The int that an argument points to."""
    target: ctypes.c_int32
    target = ctypes.c_int32.from_address(pointer) if isinstance(pointer, int) else pointer._obj
    return target


class _Loader:
    """The Vulkan loader, whose `vkCreateDevice` comes before any device's own functions."""

    def __init__(self, library: Any, wrap: Callable[[str, Function], Function]) -> None:
        self._library = library
        self.vkCreateDevice = wrap("vkCreateDevice", library.vkCreateDevice)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, name)
