"""Programs and modules: the futures of builds."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from types import MappingProxyType
from typing import Any, Self

from aiogpu._api import display
from aiogpu._api.kernel import Kernel
from aiogpu._core import lock
from aiogpu._engine.builds import Build
from aiogpu._engine.logs import catch_up
from aiogpu._errors import ArgumentError


class _Future:
    __slots__ = ("__weakref__", "_build")

    def __init__(self, build: Build) -> None:
        self._build = build

    @property
    def status(self) -> str:
        """One of "pending", "running", "done", "failed" and "withdrawn"."""
        return self._build.status

    @property
    def log(self) -> str:
        """What the compiler said. Empty until the build has ended."""
        outcome = self._build.outcome
        return "" if outcome is None else outcome.log or getattr(outcome.error, "log", "")

    @property
    def cached(self) -> bool:
        """Whether the build has ended without anything being compiled."""
        return self._build.outcome is not None and self._build.outcome.cached

    def done(self) -> bool:
        """Whether the build has ended, in any way. Never waits for the build."""
        if self._build.outcome is None:
            return False
        with lock:
            catch_up()
        return True

    def withdraw(self) -> bool:
        """Gives up an unfinished build that nothing depends on, and says whether it did."""
        self._build.engine.check_process()
        with lock:
            return self._build.withdraw()

    def __await__(self) -> Generator[Any, None, Self]:
        yield from self._build.wait().__await__()
        return self


class Module(_Future):
    """A future for one compiled unit, from `gpu.compile`. Pass it to `gpu.link`."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<aiogpu.Module {self._build.name} ({self.status})>"


class Program(_Future):
    """A future for a set of kernels: `program.name` or `program["name"]`, built or not."""

    __iter__ = None  # or Python would try `program[0]`

    def __init__(self, build: Build) -> None:
        super().__init__(build)
        self._kernels: dict[str, Kernel] = {}

    @property
    def kernels(self) -> Mapping[str, Kernel]:
        """The kernels that are built so far, by name: all of them once the program is."""
        return MappingProxyType({name: self[name] for name in list(self._build.loaded)})

    def __getitem__(self, name: str) -> Kernel:
        if not isinstance(name, str):
            raise ArgumentError(f"a kernel's name is a string, not {name!r}")
        self._build.check_name(name)
        if name not in self._kernels:
            self._kernels.setdefault(name, Kernel(self._build, name))
        return self._kernels[name]

    def __getattr__(self, name: str) -> Kernel:
        if name.startswith("_"):
            raise AttributeError(f"{name!r}; a kernel with such a name is program[{name!r}]")
        kernel = self[name]
        if name in self._build.loaded:
            self.__dict__[name] = kernel  # found without this call from now on
        return kernel

    def __contains__(self, name: object) -> bool:
        return name in self._build.loaded

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._build.loaded})

    def __repr__(self) -> str:
        names = ", ".join(self._build.loaded)
        return f"<aiogpu.Program {self._build.name} ({self.status}){': ' * bool(names)}{names}>"

    def _repr_html_(self) -> str:
        return display.program_html(self._build, self.log, self.cached)
