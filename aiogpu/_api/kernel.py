"""A kernel of a program, which is launched by calling it."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from typing import Any

from aiogpu._api.task import Task, record
from aiogpu._arguments.geometry import Size, shape_of
from aiogpu._arguments.parameters import ParameterInfo
from aiogpu._arguments.slots import Slot, bound, identity, leaves, refuse_slots, take_leases
from aiogpu._core import Op, lock
from aiogpu._engine.builds import Build
from aiogpu._engine.calls import Call
from aiogpu._errors import Error


class Kernel:
    """One kernel. It can be launched before it is built; `await kernel` waits until it is."""

    __slots__ = ("__weakref__", "_build", "_core", "_name", "_packer")

    def __init__(self, build: Build, name: str) -> None:
        self._build = build
        self._core = build.engine.core
        self._name = name
        self._packer = build.packers.get(name)

    @property
    def name(self) -> str:
        return self._name

    @property
    def parameters(self) -> Mapping[str, ParameterInfo]:
        """What it takes, in order: each name's `kind`, `readonly` and `dtype`. Once it is built."""
        build, name = self._build, self._name
        if name not in build.loaded:
            raise build.error_of(name) or Error(
                f"kernel {name!r} is still building; `await` it before you ask what it takes"
            )
        return build.loaded[name][0].parameters

    def __call__(
        self,
        size: Size | Slot | tuple[int | Slot, ...],
        /,
        *args: Any,
        local: int | tuple[int, ...] | None = None,
        **named: Any,
    ) -> Task:
        """Queues a launch of `size` work-items, x first, on the current stream."""
        task = self._core.launch(Task, self._packer, size, local, args, named)
        return task or self._launch(size, local, args, named)

    def __await__(self) -> Generator[Any, None, Kernel]:
        yield from self._build.wait(self._name).__await__()
        return self

    def __repr__(self) -> str:
        if self._name not in self._build.loaded:
            return f"<aiogpu.Kernel {self._name} ({self._build.status})>"
        return f"<aiogpu.Kernel {self._build.loaded[self._name][0].signature}>"

    def _launch(self, size: Any, local: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Task:
        """All that takes more care than a built kernel on an open stream."""
        build, name = self._build, self._name
        engine = build.engine
        engine.check()
        packer = self._packer = build.packers.get(name)
        recorder = engine.recorder()
        if packer is not None and recorder is None:
            op = packer.pack(size, local, args, named)
            return Task(engine, engine.core.queue(op, engine.stream(name)))
        with lock:
            build.check_name(name)
            build.want(name)
        plain, local = shape_of(bound(size, {}), local)
        if not any(type(leaf) is Slot for leaf in leaves([size])):
            size = plain
        count, keys = 1 + len(args), tuple(named)

        def make(arguments: Sequence[Any]) -> Op:
            by_name = dict(zip(keys, arguments[count:], strict=True))
            return build.loaded[name][1].pack(
                arguments[0], local, tuple(arguments[1:count]), by_name
            )

        call = Call(name, make, (size, *args, *named.values()), build)
        if recorder is not None:
            call.site += (identity(call.arguments[0]), local, keys)
            return record(engine, recorder, call)
        refuse_slots(call.slots)
        with lock:
            if call.ready():  # another thread has heard of the build just now
                return Task(engine, engine.core.queue(call.resolve({}), engine.stream(name)))
            command = engine.core.queue(call.guess(engine, {}), engine.stream(name), True)
            take_leases(call.views)  # the command has their memory now
            build.defer(command, call)
        return Task(engine, command)
