"""An open device."""

from __future__ import annotations

import math
import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

import anyio.lowlevel
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from aiogpu._backends.info import DeviceInfo
from aiogpu._errors import ArgumentError
from aiogpu._runtime import display, hosts, interrupts, sources
from aiogpu._runtime.buffer import Buffer, allocate, fill_op
from aiogpu._runtime.closing import close
from aiogpu._runtime.driver import Driver
from aiogpu._runtime.engine import Engine
from aiogpu._runtime.graph import Graph
from aiogpu._runtime.pool import Lease
from aiogpu._runtime.program import Build, Module, Program
from aiogpu._runtime.stage import current_stage, in_turn
from aiogpu._runtime.stream import Stream
from aiogpu._runtime.task import Task
from aiogpu._runtime.trace import Trace

Shape = int | tuple[int, ...]
Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Statistics:
    """A device's counters at one moment. How work is batched may change between releases."""

    launches: int  # submitted so far
    submissions: int
    barriers: int  # between the commands of batches, whether or not the driver needs them spelled
    queued: int  # commands that are not submitted yet
    in_flight: int  # commands that are submitted and have not ended
    bytes_in_use: int  # by buffers, and by dropped ones that queued work still uses
    bytes_pooled: int
    builds: int  # that have succeeded, cached or not
    cache_hits: int


class Device:
    """From `aiogpu.open`. It belongs to the event loop and the process that opened it."""

    def __init__(self, engine: Engine, close_timeout: float) -> None:
        self._engine = engine
        self._close_timeout = close_timeout
        # On the engine, since buffers and kernels go on working without this object.
        self._unclosed = weakref.finalize(engine, _abandon, engine.driver, engine.info.name)

    @property
    def info(self) -> DeviceInfo:
        return self._engine.info

    @property
    def backend(self) -> str:
        """Either "opencl" or "vulkan"."""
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
        constants: Mapping[str | int, float] | None = None,
        split: bool | None = None,
        timeout: float = 120,
    ) -> Program:
        """Starts building text, SPIR-V bytes or a file, and returns the program at once."""
        engine = self._engine
        engine.check()
        unit = sources.make_source(
            self.backend, source, language, defines, include_dirs, headers, options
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
        timeout: float = 120,
    ) -> Module:
        """Starts compiling one unit for `link`, and returns the module at once."""
        engine = self._engine
        engine.check()
        unit = sources.make_source(
            self.backend, source, language, defines, include_dirs, headers, options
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
        buffer = await allocate(self._engine, shape, dtype)
        if (item := current_stage()) is not None:
            await item.before_return()
        return buffer

    async def zeros(self, shape: Shape, dtype: DTypeLike) -> Buffer:
        """A buffer of zeros."""
        engine = self._engine
        buffer = await allocate(engine, shape, dtype)
        op = fill_op(engine, buffer._view(), b"\0")
        engine.queue(op, b"", engine.lane("`zeros`"), fresh=True).more().kept = True
        if (item := current_stage()) is not None:
            await item.before_return()
        return buffer

    async def array(self, host: ArrayLike) -> Buffer:
        """A buffer with a copy of any array-like or CPU tensor."""
        engine = self._engine
        engine.lane("an upload")
        array = hosts.as_array(host)
        buffer = await allocate(engine, array.shape, array.dtype)
        await engine.transfers.upload(buffer._view(), array, engine.lane("an upload"), fresh=True)
        if (item := current_stage()) is not None:
            await item.before_return()
        return buffer

    async def pinned(self, shape: Shape, dtype: DTypeLike) -> np.ndarray:
        """An uninitialised, page-locked NumPy array, which transfers move without staging."""
        engine = self._engine
        engine.check()
        sizes, checked = hosts.check_shape(shape), hosts.check_dtype(dtype)
        size = math.prod(sizes) * checked.itemsize or hosts.check_empty(sizes, checked)
        await in_turn(anyio.lowlevel.checkpoint())
        engine.check()
        lease = await in_turn(engine.pinned.obtain(size))
        if (item := current_stage()) is not None:
            await item.before_return()
        return np.asarray(_PinnedMemory(engine, lease)).view(checked).reshape(sizes)

    def stream(self, priority: int = 0) -> Stream:
        """A stream, for `async with`. Work of higher priority is submitted first."""
        self._engine.check()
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
        engine.lane("a fence")
        return Task(engine, engine.scheduler.add_fence(engine.default, engine.scheduler.ledger))

    async def drain(self) -> None:
        """Waits until the backlog is short: 4,096 commands or half of `max_queued`, if less."""
        await self._engine.drain()

    def statistics(self) -> Statistics:
        engine = self._engine
        engine.check_loop()
        if engine.stopped is None:
            engine.collect()
        completion, is_open = engine.completion, self._unclosed.alive
        in_flight = sum(len(flight.batch.commands) for flight in completion.flights)
        in_flight += engine.transfers.ring.busy
        return Statistics(
            launches=completion.launches,
            submissions=completion.submissions,
            barriers=completion.barriers,
            queued=len(engine.scheduler.ledger) - in_flight,
            in_flight=in_flight,
            bytes_in_use=engine.pool.in_use * is_open,
            bytes_pooled=engine.pool.pooled * is_open,
            builds=engine.builds,
            cache_hits=engine.cache_hits,
        )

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
        return display.device_html(self)

    async def _close(self, wait: bool) -> None:
        if self._unclosed.alive:
            self._engine.check_loop()
            self._unclosed.detach()
            await close(self._engine, self._close_timeout, wait)


class _PinnedMemory:
    """The base of a pinned array. While it lives, so does the memory, even past closing."""

    def __init__(self, engine: Engine, lease: Lease) -> None:
        self._driver = engine.driver
        self._engine = weakref.ref(engine)
        engine.pins[id(self)] = lease
        engine.driver.pin(+1)
        block = lease.block
        address = block.slab.allocation.address + block.offset
        self.__array_interface__ = {
            "shape": (block.size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }

    def __del__(self) -> None:
        if (engine := self._engine()) is not None:
            del engine.pins[id(self)]
        self._driver.pin(-1)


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
