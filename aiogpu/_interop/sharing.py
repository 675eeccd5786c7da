"""One device's dealings with other libraries."""

import importlib.util
import sys
from typing import Any

from aiogpu._backends.registry import BACKENDS, descriptor_of
from aiogpu._core import Command, Handle, Signal, View, clock, lock
from aiogpu._engine.engine import Engine
from aiogpu._engine.threads import Threads
from aiogpu._errors import ArgumentError, UnsupportedError
from aiogpu._interop import tensors
from aiogpu._interop.adoption import adopt
from aiogpu._interop.crew import THREADS, Crew
from aiogpu._interop.on_cupy import OnCupy
from aiogpu._interop.on_numpy import OnNumpy
from aiogpu._interop.on_pyopencl import OnPyOpenCL
from aiogpu._interop.on_torch import OnTorch
from aiogpu._interop.regions import Regions

_LIBRARIES: dict[str, Any] = {each.name: each for each in (OnNumpy, OnPyOpenCL, OnTorch, OnCupy)}


class Sharing:
    def __init__(self, engine: Engine, buffer: type[View]) -> None:
        self.regions = Regions(engine, buffer)
        self._engine = engine
        self._backend = descriptor_of(engine.info.backend)
        self._native = {name: _LIBRARIES[name](self.regions) for name in self._backend.libraries}
        self._crews: list[Crew] = []
        self._finished = Signal(engine.driver.player.polite)
        self._adopters: Threads | None = None

    def crew(self, name: object) -> Crew:
        if not isinstance(name, str):
            raise ArgumentError(f"`library` is a name, one of {list(_LIBRARIES)}; not {name!r:.60}")
        if name != "numpy" and name not in self._native:
            raise UnsupportedError(self._refusal(name))
        if sys.modules.get(name) is None and importlib.util.find_spec(name) is None:
            raise UnsupportedError(f"{name} is not installed; install a build of it for CUDA")
        with lock:
            self._engine.check()
            for crew in self._crews:
                if crew.library.name == name:
                    return crew
            library = self._native.get(name) or OnNumpy(self.regions)
            self._crews.append(Crew(self.regions, library, self._crews, self._finished))
            return self._crews[-1]

    def watch(self, command: Command) -> None:
        """For a lone request's await. Calls that were brief before end sooner than the loop could
        sleep and wake, so they start now and are watched for a moment, without the GIL."""
        crews, finished, seconds = self._crews, self._finished, 4 * self._engine.core.spin_seconds
        with lock:
            ahead = sum([crew.seconds_ahead() for crew in crews])
            if not 0 < ahead < seconds:
                return
            count, until = finished.count, clock() + seconds
            for crew in crews:
                crew.release_all()
        while not command.has_ended() and any(crew.is_busy for crew in crews):
            if not finished.spin(count, until - clock()):
                return
            count += 1

    def adopt(self, array: object) -> Any:
        engine = self._engine
        stream = engine.stream("`adopt`")
        if not self._native:
            raise UnsupportedError(
                f"{self._backend.title} shares no memory with other libraries. Open "
                '"cuda" for PyTorch and CuPy or "opencl" for pyopencl, or copy through the host'
            )
        if isinstance(array, View):
            raise ArgumentError("this is a buffer already; `adopt` takes another library's array")
        answers = (library.find(array) for library in self._native.values())
        answer = next(filter(None, answers), None)
        if answer is None and self._backend.has_dlpack:
            answer = tensors.find(engine, array)
        if answer is None:
            wanted = "a DLPack tensor on CUDA" if self._backend.has_dlpack else "a pyopencl Array"
            cure = "upload data from the host with `await gpu.array(...)`"
            if isinstance(array, Handle):
                cure = "`await` it for its result"
            elif hasattr(array, "get_sub_region"):
                cure = "wrap it in `pyopencl.array.Array(queue, shape, dtype, data=...)`"
            raise ArgumentError(
                f"on {self._backend.title}, `adopt` takes {wanted}, not {type(array).__name__}; "
                + cure
            )
        with lock:
            engine.check()
            if self._adopters is None:
                self._adopters = Threads("foreign", THREADS)
                engine.driver.callers.append(self._adopters)
            return adopt(self.regions, self._adopters, stream, *answer)

    def _refusal(self, name: str) -> str:
        takes = " or ".join(f'"{each}"' for each in (*self._native, "numpy"))
        homes = [each.name for each in BACKENDS.values() if name in each.libraries]
        elsewhere = f'; for {name}, use aiogpu.open("{homes[0]}")' if homes else ""
        return f"on {self._backend.title}, `library` is {takes}, not {name!r:.60}{elsewhere}"


def sharing_of(engine: Engine, buffer: type[View]) -> Sharing:
    """`buffer` is the class of the buffers that it makes."""
    with lock:
        if engine.sharing is None:
            engine.sharing = Sharing(engine, buffer)
        sharing: Sharing = engine.sharing
    return sharing
