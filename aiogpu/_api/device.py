"""An open device."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from aiogpu._api import display
from aiogpu._api.allocating import (
    allocate,
    allocate_image,
    allocate_now,
    empty,
    from_host,
    in_recording,
    zeroing,
)
from aiogpu._api.async_only import AsyncOnly
from aiogpu._api.buffer import Buffer
from aiogpu._api.foreign import Foreign
from aiogpu._api.graph import Graph
from aiogpu._api.image import Image
from aiogpu._api.pinned import allocate_pinned
from aiogpu._api.program import Module, Program
from aiogpu._api.statistics import Statistics, statistics_of
from aiogpu._api.stream import Stream
from aiogpu._api.task import Task
from aiogpu._api.trace import Trace
from aiogpu._arguments import sources
from aiogpu._backends.info import DeviceInfo
from aiogpu._engine.builds import Build
from aiogpu._engine.closing import close
from aiogpu._engine.driver import Driver
from aiogpu._engine.engine import Engine
from aiogpu._errors import ArgumentError
from aiogpu._interop.sharing import sharing_of
from aiogpu._loops import interrupts
from aiogpu._loops.stage import current_stage

Shape = int | tuple[int, ...]
Path = str | os.PathLike[str]


class Device(AsyncOnly):
    """From `aiogpu.open`. Any thread or loop of the process that opened it may use it."""

    def __init__(self, engine: Engine, close_timeout: float) -> None:
        self._engine = engine
        self._close_timeout = close_timeout
        interrupts.hold(id(engine.driver))
        # On the engine, since buffers and kernels go on working without this object.
        self._unclosed = weakref.finalize(engine, _abandon, engine.driver, engine.info.name)

    @property
    def info(self) -> DeviceInfo:
        return self._engine.info

    @property
    def backend(self) -> str:
        """One of "opencl", "vulkan" and "cuda"."""
        return self._engine.info.backend

    def build(
        self,
        source: str | bytes | os.PathLike[str],
        *,
        language: str | None = None,
        defines: Mapping[str, Any] | None = None,
        include_dirs: Iterable[Path] = (),
        headers: Mapping[str, str] | None = None,
        options: Iterable[str] = (),
        instances: Iterable[str] = (),
        constants: Mapping[str | int, float] | None = None,
        split: bool | None = None,
        timeout: float = 120,
    ) -> Program:
        """Starts building text, SPIR-V bytes or a file, and returns the program at once."""
        engine = self._engine
        engine.check()
        unit = sources.make_source(
            self.backend, source, language, defines, include_dirs, headers, options, instances
        )
        settings = sources.make_settings(constants, (), split, timeout)
        builder, name = engine.driver.builder, sources.name_of(unit)
        return Program(Build(engine, name, lambda to: builder.build(unit, settings, to)))

    def compile(
        self,
        source: str | bytes | os.PathLike[str],
        *,
        language: str | None = None,
        defines: Mapping[str, Any] | None = None,
        include_dirs: Iterable[Path] = (),
        headers: Mapping[str, str] | None = None,
        options: Iterable[str] = (),
        instances: Iterable[str] = (),
        timeout: float = 120,
    ) -> Module:
        """Starts compiling one unit for `link`, and returns the module at once."""
        engine = self._engine
        engine.check()
        unit = sources.make_source(
            self.backend, source, language, defines, include_dirs, headers, options, instances
        )
        seconds = sources.check_seconds(timeout, "timeout")
        builder, name = engine.driver.builder, sources.name_of(unit)
        return Module(Build(engine, name, lambda to: builder.compile(unit, seconds, to)))

    def link(
        self,
        *modules: Module,
        options: Iterable[str] = (),
        constants: Mapping[str | int, float] | None = None,
        timeout: float = 120,
    ) -> Program:
        """Links modules, which may still be compiling, and returns the program at once."""
        engine = self._engine
        engine.check()
        if not modules or not all(
            isinstance(module, Module) and module._build.engine is engine for module in modules
        ):
            raise ArgumentError("`link` takes one or more modules from this device's `compile`")
        settings = sources.make_settings(constants, options, None, timeout)
        units = [module._build for module in modules]
        for unit in units:
            if unit.status == "withdrawn":
                raise ArgumentError(f"module {unit.name} was withdrawn; compile it again")
        builder, jobs = engine.driver.builder, [unit.job for unit in units]
        name = " + ".join(unit.name for unit in units)
        build = Build(engine, name, lambda to: builder.link(jobs, settings, to))
        for unit in units:
            unit.links.append(weakref.ref(build))
        return Program(build)

    async def empty(self, shape: Shape, dtype: DTypeLike) -> Buffer:
        """A buffer whose contents are whatever its memory held before."""
        return await empty(self._engine, shape, dtype)

    async def zeros(self, shape: Shape, dtype: DTypeLike) -> Buffer:
        """A buffer of zeros. Inside a recording, each replay zeroes it again."""
        engine = self._engine
        if engine.current.get().redirects and (recorder := engine.recorder(False)) is not None:
            make = partial(allocate, engine, shape, dtype)
            buffer = await in_recording(engine, recorder, make, True)
        else:
            buffer = allocate_now(engine, shape, dtype) or await allocate(engine, shape, dtype)
            engine.core.queue(zeroing(buffer), engine.stream("`zeros`"), False, True, True)
        if (item := current_stage()) is not None:
            await item.before_return()
        return buffer

    async def array(self, host: ArrayLike, dtype: DTypeLike | None = None) -> Buffer:
        """A buffer with a copy of any array-like or CPU tensor, cast to `dtype` if one is given."""
        return await from_host(self._engine, host, dtype)

    async def image(self, shape: Shape, format: str, *, layers: int | None = None) -> Image:
        """An image of zeros, of shape (w,), (h, w) or (d, h, w). Formats have WebGPU's names."""
        engine = self._engine
        make = partial(allocate_image, engine, shape, format, layers)
        if (recorder := engine.recorder(False)) is not None:
            image = await in_recording(engine, recorder, make, True)
        else:
            image = await make()
            engine.core.queue(zeroing(image), engine.stream("an image"), False, True, True)
        if (item := current_stage()) is not None:
            await item.before_return()
        return image

    def adopt(self, array: object) -> Buffer:
        """A buffer on another library's device memory, which it keeps alive.

        It takes a contiguous `pyopencl.array.Array` of this context, or on CUDA a DLPack tensor.
        Work on it follows what that library had queued.
        """
        buffer: Buffer = sharing_of(self._engine, Buffer).adopt(array)
        return buffer

    def foreign(self, fn: Callable[..., Any], library: str) -> Callable[..., Task]:
        """A callable that queues `fn` as one command, to be called on a thread.

        `library` is "pyopencl" on OpenCL, "torch" or "cupy" on CUDA, or "numpy" anywhere. `fn` gets
        buffers as its arrays, and awaiting the task gives the result with its arrays as buffers.
        """
        return Foreign(self._engine, fn, library)

    async def pinned(self, shape: Shape, dtype: DTypeLike) -> np.ndarray:
        """An uninitialised, page-locked NumPy array, which transfers move without staging."""
        array = await allocate_pinned(self._engine, shape, dtype)
        if (item := current_stage()) is not None:
            await item.before_return()
        return array

    def stream(self, priority: int = 0) -> Stream:
        """A stream, for `async with`. Work of higher priority is submitted first."""
        self._engine.check()
        if type(priority) is int:
            return Stream(self._engine, priority)
        if isinstance(priority, bool) or not isinstance(priority, int | np.integer):
            raise ArgumentError(f"a priority is an int, not {priority!r}")
        return Stream(self._engine, int(priority))

    def record(self, *, native: bool | None = None) -> Graph:
        """A graph, for `with`: this task's launches, fills and copies are recorded, not run."""
        self._engine.check()
        return Graph(self._engine, native)

    def trace(self) -> Trace:
        """A trace, for `async with`: host and device timings of all the work queued inside."""
        self._engine.check()
        return Trace(self._engine)

    def fence(self) -> Task:
        """Ends when all work queued so far has ended. It raises only `DeviceLostError`."""
        engine = self._engine
        engine.stream("a fence")
        return Task(engine, engine.fence())

    async def drain(self) -> None:
        """Waits until the backlog is short: 4,096 commands or half of `max_queued`, if less."""
        await self._engine.drain()

    def statistics(self) -> Statistics:
        self._engine.check_process()
        return statistics_of(self._engine, self._unclosed.alive)

    async def aclose(self) -> None:
        """Waits for the queued work, frees the device, and raises the first unseen failure."""
        await self._close(wait=True)

    async def __aenter__(self) -> Self:
        self._engine.check()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._engine.forked:
            await self._close(wait=kind is None)

    def __repr__(self) -> str:
        state = (
            "" if self._engine.stopped is None else ", lost" if self._unclosed.alive else ", closed"
        )
        return f"<aiogpu.Device {self.info.name} ({self.backend}{state})>"

    def _repr_html_(self) -> str:
        return display.device_html(self._engine, self._unclosed.alive)

    async def _close(self, wait: bool) -> None:
        if self._unclosed.alive:
            self._engine.check_process()
        if self._unclosed.detach():
            await close(self._engine, self._close_timeout, wait)


def _abandon(driver: Driver, name: str) -> None:
    interrupts.release(id(driver))
    if driver.pid == os.getpid():
        if threading.main_thread().is_alive():  # at exit, the driver looks after itself
            driver.shut_down()
        warnings.warn(
            f"unclosed aiogpu device {name!r}; use `async with`, or `await gpu.aclose()`",
            ResourceWarning,
            stacklevel=1,
        )
