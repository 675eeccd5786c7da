"""Builds as futures. The compiling happens elsewhere; this only hears of it, on the loop."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextvars import copy_context
from time import perf_counter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import anyio.lowlevel

from aiogpu._building.request import Listener, Outcome
from aiogpu._errors import ArgumentError, DeviceLostError, Error, NoSuchKernelError, WithdrawnError
from aiogpu._log import logger
from aiogpu._runtime import display
from aiogpu._runtime.calls import Call
from aiogpu._runtime.kernel import Kernel
from aiogpu._runtime.loop import Callbacks, call_all
from aiogpu._runtime.plan import Plan
from aiogpu._scheduling.ranges import FILLED, Memory, Span
from aiogpu._scheduling.work import PENDING, Command, Cost, Failure, Op

if TYPE_CHECKING:
    from aiogpu._runtime.engine import Engine


class Build:
    """The state that a program shares with its kernels. It is the builder's `Listener`."""

    def __init__(self, engine: Engine, name: str, start: Callable[[Listener], Any]) -> None:
        self.engine = engine
        self.name = name
        self.status = "pending"
        self.outcome: Outcome | None = None
        self.plans: dict[str, Plan] = {}  # of the kernels that can be launched
        self.loaded_plans: dict[str, Plan] = {}  # and of those whose earlier launches go first
        self.callbacks: Callbacks = {}  # called at every change
        self.needed = 0  # by graphs and by `stream.after`
        self.links: list[weakref.ref[Build]] = []  # that it is a unit of
        self._deferred: dict[str, deque[tuple[Command, Call]]] = {}
        self._unshared: dict[Command, None] = {}  # deferred, and not entered on the variables
        self._wanted: dict[str, None] = {}  # and not yet passed on to the builder
        self._failures: dict[int, Failure] = {}
        self._globals = Span(Memory(1, FILLED), 0, 1)
        self._context = copy_context()
        self._began = perf_counter()
        engine.building += 1
        engine.on_stop[self._abort] = None
        self.job = start(self)

    # From the builder's threads

    def started(self) -> None:
        self.engine.loop.from_thread(self._started)

    def loaded(self, kernels: Mapping[str, Any]) -> None:
        self.engine.loop.from_thread(self._loaded, dict(kernels))

    def finished(self, outcome: Outcome) -> None:
        self.engine.loop.from_thread(self._finished, outcome)

    # On the loop

    def error_of(self, kernel: str | None) -> Error | None:
        """Why a kernel, or else the whole, can't be had. None if it can, or may yet."""
        outcome = self.outcome
        if outcome is None or kernel in self.loaded_plans:
            return None
        if kernel is None or outcome.error is not None:
            return outcome.failed.get(kernel or "", outcome.error)
        names = ", ".join(self.loaded_plans) or "none"
        return NoSuchKernelError(f"the program has no kernel {kernel!r}; it has: {names}")

    def failure_of(self, error: Error) -> Failure:
        """One failure for each error, however many launches it reaches."""
        if isinstance(error, NoSuchKernelError):
            return Failure(error)  # made anew each time, so its id may have been another's
        if id(error) not in self._failures:
            self._failures[id(error)] = failure = Failure(error)
            failure.context = self._context
        return self._failures[id(error)]

    def check_name(self, kernel: str) -> None:
        if self.status == "done" and (error := self.error_of(kernel)):
            raise error

    def guess_globals(self) -> Op:
        """Stands for the program's own variables, in case it turns out to have some."""
        # A replay is about to be entered on them, so the launches ahead of it must be.
        for command in self._unshared:
            if command.state == PENDING:
                self.engine.scheduler.share(command, self._globals)
        self._unshared.clear()
        guess = Op(self.name, None, (), (self._globals,), Cost(0))
        guess.inputs = guess.spoils = []
        return guess

    def plan_of(self, kernel: str) -> Plan:
        return self.loaded_plans[kernel]

    def want(self, kernel: str | None) -> None:
        """Has a kernel built before the others. Those of one turn of the loop go together."""
        if kernel is None or self.outcome is not None or kernel in self.loaded_plans:
            return
        if not self._wanted:
            self.engine.loop.from_thread(self._pass_on_wanted)
        self._wanted[kernel] = None

    def defer(self, command: Command, call: Call) -> None:
        """Takes a held launch, and lets it go once its kernel is built or has failed."""
        self._deferred.setdefault(call.name, deque()).append((command, call))
        self._unshared[command] = None
        if self.outcome is not None and call.name not in self.loaded_plans:
            self.engine.start(self._release([call.name]))

    async def wait(self, kernel: str | None = None) -> None:
        engine = self.engine
        engine.check_loop()
        self.want(kernel)
        await anyio.lowlevel.checkpoint()
        while self._must_wait(kernel):
            await engine.wait_for(self.callbacks)
        if error := self.error_of(kernel):
            if isinstance(error, NoSuchKernelError):
                raise error
            failure = self.failure_of(error)
            failure.seen_until = engine.scheduler.seq
            if failure.is_loss:
                engine.mark_loss_seen()
            raise failure.first().with_traceback(None)

    def withdraw(self) -> bool:
        self.engine.check_loop()
        launches = (command for queue in self._deferred.values() for command, _ in queue)
        if (
            self.outcome
            or self._is_needed()
            or any(command.state == PENDING for command in launches)
        ):
            return False
        self._abort(WithdrawnError("this build was withdrawn; build it again"))
        return True

    def _pass_on_wanted(self) -> None:
        wanted, self._wanted = self._wanted, {}
        if self.outcome is None:
            self.engine.driver.builder.want(self.job, list(wanted))

    def _is_needed(self) -> bool:
        links = (link() for link in self.links)
        return bool(self.needed) or any(link and link.outcome is None for link in links)

    def _must_wait(self, kernel: str | None) -> bool:
        if kernel in self.plans:
            return False
        behind = len(self.plans) < len(self.loaded_plans) and self.engine.stopped is None
        return self.outcome is None or behind

    def _started(self) -> None:
        if self.status == "pending":
            self.status = "running"

    def _loaded(self, kernels: dict[str, Any]) -> None:
        if self.outcome is not None:
            return
        plans = {name: Plan(self.engine, kernel, self._globals) for name, kernel in kernels.items()}
        self.loaded_plans.update(plans)
        waiting = [name for name in plans if name in self._deferred]
        # Launches that share the program's variables must be ordered as they were queued, so new
        # ones go on being deferred until the old ones are through.
        if not (waiting and any(plan.shared for plan in plans.values())):
            self.plans.update(plans)
        if waiting:
            self.engine.start(self._release(list(plans)))
        call_all(self.callbacks)

    def _release(self, names: list[str]) -> Iterator[None]:
        while waiting := [entry for name in names for entry in self._deferred.pop(name, ())]:
            waiting.sort(key=lambda entry: entry[0].seq, reverse=True)
            while waiting:
                command, call = waiting.pop()
                if command.state == PENDING:
                    self._resolve(command, call)
                self._unshared.pop(command, None)
                yield
        self.plans.update({n: self.loaded_plans[n] for n in names if n in self.loaded_plans})
        call_all(self.callbacks)

    def _resolve(self, command: Command, call: Call) -> None:
        failure = None
        if isinstance(error := self.error_of(call.name), NoSuchKernelError):
            failure = Failure(error, command)
        elif error is not None:
            failure = self.failure_of(error)
        else:
            try:
                op, command.data = call.resolve({})
            except Error as refusal:
                failure = Failure(refusal, command)
            else:
                guess = command.op
                guess.take_on(op)
                # It stays entered as a writer, but needs and spoils only what it really does.
                guess.inputs, guess.spoils = op.inputs, op.spoils
                if command in self._unshared and self.plan_of(call.name).shared:
                    self.engine.scheduler.share(command, self._globals)
        command.failure = command.failure or failure
        self.engine.lift(command)

    def _abort(self, error: Error) -> None:
        self.job.cancel()
        self._finished(Outcome(error))

    def _finished(self, outcome: Outcome) -> None:
        if self.outcome is not None:
            return
        engine, error = self.engine, outcome.error
        self.outcome = outcome
        self.status = "withdrawn" if isinstance(error, WithdrawnError) else "failed"
        if error is None:
            self.status = "done"
        engine.building -= 1
        engine.builds += error is None
        engine.cache_hits += error is None and outcome.cached
        engine.on_stop.pop(self._abort, None)
        for observer in engine.completion.observers:
            observer.built(
                self.name,
                self._began,
                perf_counter(),
                self.status,
                outcome.cached,
                list(self.loaded_plans),
            )
        self._context.copy().run(self._log, outcome)
        if isinstance(error, DeviceLostError):
            engine.lose(error)
        if engine.stopped is not None:
            self._deferred.clear()
        elif lost := [name for name in self._deferred if name not in self.loaded_plans]:
            engine.start(self._release(lost))
        call_all(self.callbacks)

    def _log(self, outcome: Outcome) -> None:
        log = logger().bind(program=self.name, device=self.engine.info.name)
        for warning in outcome.warnings:
            log.warning(warning)
        seconds = round(perf_counter() - self._began, 4)
        if outcome.error is None:
            log.info("build done", seconds=seconds, cached=outcome.cached)
        elif self.status == "failed" and self.engine.stopped is None:
            # Whoever waits is about to hear of it. Otherwise, the log may be the only one to.
            self.failure_of(outcome.error).logged = not self.callbacks and not self._is_needed()
            report = log.warning if self.failure_of(outcome.error).logged else log.info
            report("build failed", seconds=seconds, error=str(outcome.error))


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
        """Whether the build has ended, in any way. Never waits."""
        return self._build.outcome is not None

    def withdraw(self) -> bool:
        """Gives up an unfinished build that nothing depends on, and says whether it did."""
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
        return MappingProxyType({name: self[name] for name in self._build.loaded_plans})

    def __getitem__(self, name: str) -> Kernel:
        if not isinstance(name, str):
            raise ArgumentError(f"a kernel's name is a string, not {name!r}")
        self._build.check_name(name)
        if name not in self._kernels:
            self._kernels[name] = Kernel(self._build, name)
        return self._kernels[name]

    def __getattr__(self, name: str) -> Kernel:
        if name.startswith("_"):
            raise AttributeError(f"{name!r}; a kernel with such a name is program[{name!r}]")
        kernel = self[name]
        if name in self._build.loaded_plans:
            self.__dict__[name] = kernel  # found without this call from now on
        return kernel

    def __contains__(self, name: object) -> bool:
        return name in self._build.loaded_plans

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._build.loaded_plans})

    def __repr__(self) -> str:
        names = ", ".join(self._build.loaded_plans)
        return f"<aiogpu.Program {self._build.name} ({self.status}){': ' * bool(names)}{names}>"

    def _repr_html_(self) -> str:
        return display.program_html(self)
