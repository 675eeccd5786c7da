"""A kernel of a program, which is launched by calling it."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from aiogpu._errors import Error
from aiogpu._runtime.calls import Call, record, refuse_slots, take_leases
from aiogpu._runtime.geometry import Size, shape_of
from aiogpu._runtime.parameters import Parameter
from aiogpu._runtime.task import Task
from aiogpu._scheduling.work import Op

if TYPE_CHECKING:
    from aiogpu._runtime.plan import Plan
    from aiogpu._runtime.program import Build


class Kernel:
    """One kernel. It can be launched before it is built; `await kernel` waits until it is."""

    __slots__ = ("__weakref__", "_build", "_engine", "_name", "_plan")

    def __init__(self, build: Build, name: str) -> None:
        self._build = build
        self._engine = build.engine
        self._name = name
        self._plan: Plan | None = build.plans.get(name)

    @property
    def name(self) -> str:
        return self._name

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """What it takes, in order: each name's `kind`, `readonly` and `dtype`. Once it is built."""
        build, name = self._build, self._name
        if name not in build.loaded_plans:
            raise build.error_of(name) or Error(
                f"kernel {name!r} is still building; `await` it before you ask what it takes"
            )
        return build.plan_of(name).parameters

    def __call__(
        self, size: Size, /, *args: Any, local: int | tuple[int, ...] | None = None, **named: Any
    ) -> Task:
        """Queues a launch of `size` work-items, x first, on the current stream."""
        plan = self._plan
        if plan is not None:
            try:
                whole = plan.arrange(args, named) if named or len(args) != plan.count else args
                key, data = plan.pack(size, local, whole)
                op = plan.ops.get(key)
            except Exception:
                op = None  # found again below, and explained
            if op is not None:
                task = self._engine.run(op, data)
                if task is not None:
                    return task
        return self._launch(size, local, args, named)

    def __await__(self) -> Generator[Any, None, Kernel]:
        yield from self._build.wait(self._name).__await__()
        return self

    def __repr__(self) -> str:
        plan = self._build.plans.get(self._name)
        if plan is None:
            return f"<aiogpu.Kernel {self._name} ({self._build.status})>"
        return f"<aiogpu.Kernel {plan.signature}>"

    def _launch(self, size: Any, local: Any, args: Sequence[Any], named: Mapping[str, Any]) -> Task:
        engine, build, name = self._engine, self._build, self._name
        engine.check()
        plan = self._plan = build.plans.get(name)
        recorder = engine.recorder()
        if plan is not None and recorder is None:
            op, data = plan.prepare(size, local, args, named)
            return engine.run(op, data) or Task(engine, engine.queue(op, data, engine.lane(name)))
        if plan is None:
            build.check_name(name)
            build.want(name)
        size, local = shape_of(size, local)
        count, keys = len(args), tuple(named)

        def make(arguments: Sequence[Any]) -> tuple[Op, bytes]:
            by_name = dict(zip(keys, arguments[count:], strict=True))
            return build.plan_of(name).prepare(size, local, arguments[:count], by_name)

        call = Call(name, make, (*args, *named.values()), build, (size, local, keys))
        if recorder is not None:
            return record(engine, recorder, call)
        refuse_slots(call.arguments)
        command = engine.queue(call.guess(engine, {}), b"", engine.lane(name), held=True)
        take_leases(call.arguments)  # the command has their memory now
        build.defer(command, call)
        return Task(engine, command)
