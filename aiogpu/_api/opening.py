"""Listing and opening devices. Drivers take long to load, so it happens on a thread."""

import os
import threading
import weakref
from collections.abc import Generator
from types import TracebackType
from typing import TYPE_CHECKING, Any

from aiogpu._api.device import Device
from aiogpu._arguments.sources import check_seconds
from aiogpu._backends import discovery
from aiogpu._backends.info import DeviceInfo
from aiogpu._backends.registry import BACKENDS, USUAL
from aiogpu._engine.driver import Driver
from aiogpu._engine.engine import Engine
from aiogpu._errors import ArgumentError, Error
from aiogpu._loops.jupyter import wake_on_signals
from aiogpu._loops.threads import in_thread

if TYPE_CHECKING:
    import pyopencl

_CURE = (
    "write `async with aiogpu.open() as gpu`, or `gpu = await aiogpu.open()`, or in plain code "
    "`gpu = aiogpu.blocking(aiogpu.open())`"
)
_open: weakref.WeakKeyDictionary[Device, None] = weakref.WeakKeyDictionary()
_open_lock = threading.Lock()


def open_devices() -> list[Device]:
    """The working devices of this process."""
    with _open_lock:
        everywhere = list(_open)
    return [device for device in everywhere if device._engine.usable()]


async def devices(backend: str | None = None) -> list[DeviceInfo]:
    """The devices of one backend, or else of OpenCL and Vulkan, best first.

    A card is listed once for each backend that it has.
    """
    if backend is not None and not (isinstance(backend, str) and backend in BACKENDS):
        raise ArgumentError(f"`backend` is one of {list(BACKENDS)} or None, not {backend!r}")
    names = USUAL if backend is None else (backend,)
    return (await in_thread(lambda: discovery.discover(names))).devices


def open(
    selector: "str | DeviceInfo | pyopencl.Context | None" = None,
    *,
    memory_limit: int | None = None,
    max_queued: int = 1_000_000,
    cache_dir: str | os.PathLike[str] | None = None,
    close_timeout: float = 60,
) -> "Opening":
    """Opens a device, by `async with` or by `await`.

    `selector` is "opencl", "vulkan", "cuda", "vulkan:1", "opencl:nvidia", a UUID, a `DeviceInfo`
    or a `pyopencl.Context` to share. None means `AIOGPU_DEVICE`, or else the best device on OpenCL
    or Vulkan. `memory_limit` caps the bytes in buffers, and `max_queued` the unfinished commands.
    Closing gives up on work once nothing has ended for `close_timeout` seconds.
    """
    discovery.check_selector(selector)
    for name, value in (("memory_limit", memory_limit), ("max_queued", max_queued)):
        if not (type(value) is int and value > 0) and (name, value) != ("memory_limit", None):
            raise ArgumentError(f"`{name}` is a positive int, not {value!r}")
    if cache_dir is not None and not isinstance(cache_dir, str | os.PathLike):
        raise ArgumentError(f"`cache_dir` is a path, not {cache_dir!r}")
    folder = None if cache_dir is None else os.path.abspath(cache_dir)
    patience = check_seconds(close_timeout, "close_timeout")
    return Opening(selector, memory_limit, max_queued, folder, patience)


class Opening:
    """What `aiogpu.open` returns: await it, or enter it with `async with`."""

    def __init__(
        self,
        selector: object,
        memory_limit: int | None,
        max_queued: int,
        cache_dir: str | None,
        close_timeout: float,
    ) -> None:
        self._selector = selector
        self._memory_limit = memory_limit
        self._max_queued = max_queued
        self._cache_dir = cache_dir
        self._close_timeout = close_timeout
        self._entered: Device | None = None

    def __await__(self) -> Generator[Any, None, Device]:
        return self._open().__await__()

    def __repr__(self) -> str:
        return f"<aiogpu.open({self._selector!r}), to be awaited or entered by `async with`>"

    if not TYPE_CHECKING:  # or a type checker would let these mistakes pass

        def __getattr__(self, name):
            raise AttributeError(f"no attribute {name!r}, as this is not a device yet; {_CURE}")

        def __enter__(self):
            raise ArgumentError(f"a plain `with` can't open a device; {_CURE}")

        def __exit__(self, *error):
            pass

    async def __aenter__(self) -> Device:
        if self._entered is not None:
            raise Error("this is open already; call `aiogpu.open()` again")
        self._entered = await self._open()
        return self._entered

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        device, self._entered = self._entered, None
        if device is not None:
            await device.__aexit__(kind, error, traceback)

    async def _open(self) -> Device:
        wake_on_signals()

        def load() -> Engine:
            info = discovery.select(self._selector)
            context = self._selector if discovery.is_context(self._selector) else None
            driver = Driver(info, self._cache_dir, context)
            return Engine(driver, info, self._memory_limit, self._max_queued)

        engine = await in_thread(load, lambda opened: opened.driver.shut_down())
        device = Device(engine, self._close_timeout)
        with _open_lock:
            _open[device] = None
        return device
