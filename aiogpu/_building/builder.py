"""Builds programs for one device, without ever making the caller wait.

A call reads the sources and starts a flow, which joins the work for their key. Sharing goes
by content, so a build that starts after a file has changed never gets the older result.
"""

import functools
import itertools
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from aiogpu._backends.artifacts import Part, Target
from aiogpu._building.assembly import Assembly, Kernels
from aiogpu._building.cache import Cache
from aiogpu._building.demand import Demand
from aiogpu._building.failures import as_error
from aiogpu._building.flows import Cancelled, DaemonExecutor, Flow, Promise
from aiogpu._building.keys import target_key
from aiogpu._building.python_kernels import result_type, translated
from aiogpu._building.recipes import TranslationUnit, choose_recipe, compile_unit, identify
from aiogpu._building.request import Listener, Outcome, Settings, Source
from aiogpu._building.sharing import InFlight, Shared
from aiogpu._building.sources import read_bundle, snapshot
from aiogpu._building.workshop import Workshop
from aiogpu._errors import ArgumentError, ClosedError, WithdrawnError
from aiogpu._languages.python.request import Request, Translation
from aiogpu._log import caller_context

# Each thread that runs Python can keep the GIL from the loop for a switch interval.
_STEP_THREADS = 2
_LOAD_THREADS = 2
_STARTED = object()


class BuildHandle:
    """One call's interest in a build."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener = listener
        self._adapt: Callable[[Kernels], Kernels] = dict
        self._context = caller_context()
        self._begun = False
        self._demand = Demand()
        self._flow: Flow[None] | None = None
        self._unit: Promise[TranslationUnit] | None = None  # the result of `compile`
        self._wanted_by: set[object] = {None}  # the caller, and the links that need it

    def cancel(self) -> None:
        """The listener hears no more. The work stops unless somebody else wants it."""
        self._listener = None
        self._release(None)

    def _release(self, holder: object) -> None:
        self._wanted_by.discard(holder)
        if not self._wanted_by and (flow := self._flow) is not None:
            flow.cancel()

    def _started(self) -> None:
        if not self._begun and (listener := self._listener) is not None:
            self._begun = True
            listener.started()


@dataclass
class _Delivery:
    part: Part
    kernels: Kernels
    takers: "itertools.count[int]" = field(default_factory=itertools.count)


class Builder:
    def __init__(
        self, target: Target, cache_dir: str | None, load: Callable[[Part], Mapping[str, Any]]
    ) -> None:
        self._target = target
        self._device_key = target_key(target)
        self._cache = Cache(cache_dir)
        self._load_part = load
        self._steps = DaemonExecutor("aiogpu-build", _STEP_THREADS)
        # A load may wait in the driver, so loads have threads of their own.
        self._loads = DaemonExecutor("aiogpu-load", _LOAD_THREADS)
        self._in_flight = InFlight(self._steps)
        self._jobs: set[BuildHandle] = set()
        self._closed = False

    def build(self, source: Source, settings: Settings, listener: Listener) -> BuildHandle:
        bundle = snapshot(source, self._target.backend)

        async def work(job: BuildHandle) -> Outcome:
            unit = identify(await bundle, self._target.backend, self._device_key)
            return await self._program(job, [unit], settings, link=False)

        return self._start(BuildHandle(listener), work)

    def build_python(
        self,
        request: Callable[[], Request],
        settings: Settings,
        adapt: Callable[[Any, Translation], Kernels],
        prepare: Callable[[], None] | None,
        listener: Listener,
    ) -> BuildHandle:
        """`adapt` makes what the listener is given of the one kernel. `prepare` may block."""

        async def work(job: BuildHandle) -> Outcome:
            shop, backend = self._python_workshop(job), self._target.backend
            made = await translated(shop, self._device_key, request())
            if prepare is not None:
                await self._loads.call(prepare)
            job._adapt = lambda kernels: adapt(next(iter(kernels.values())), made)
            source = Source(made.text, language=made.language, options=tuple(made.options))
            unit = identify(read_bundle(source, backend), backend, self._device_key)
            outcome = await self._program(job, [unit], settings, link=False)
            return replace(outcome, warnings=(*made.warnings, *outcome.warnings))

        return self._start(BuildHandle(listener), work)

    def result_type(self, request: Request) -> Promise[str]:
        """Of a function that is written in the language of Python kernels."""
        job = BuildHandle(None)
        job._demand.add(["type"])  # its caller is waiting
        return Flow(self._steps, result_type(self._python_workshop(job), self._device_key, request))

    def compile(self, source: Source, timeout: float, listener: Listener) -> BuildHandle:
        """Compiles one unit for `link`. The listener hears only `started` and `finished`."""
        result: Promise[TranslationUnit] = Promise()
        bundle = snapshot(source, self._target.backend)

        async def work(job: BuildHandle) -> Outcome:
            unit = identify(await bundle, self._target.backend, self._device_key)

            def make(shared: Shared) -> Coroutine[Any, None, TranslationUnit]:
                return compile_unit(self._workshop(job, shared, [unit], timeout), unit)

            with self._in_flight.join((unit.key, timeout), job._demand, make) as shared:
                compiled: TranslationUnit = await shared.follow(functools.partial(self._hear, job))
            result.resolve(compiled)
            return Outcome(log=compiled.log, cached=compiled.cached)

        job = BuildHandle(listener)
        job._unit = result
        return self._start(job, work)

    def link(
        self, units: Sequence[BuildHandle], settings: Settings, listener: Listener
    ) -> BuildHandle:
        needed, holder = list(units), object()
        for unit in needed:
            unit._wanted_by.add(holder)

        async def work(job: BuildHandle) -> Outcome:
            compiled = []
            for unit in needed:
                job._demand.pass_to(unit._demand)
            try:
                for unit in needed:
                    if unit._unit is None:
                        raise ArgumentError("only what gpu.compile returns can be linked")
                    compiled.append(await unit._unit.shielded())
            finally:
                for unit in needed:
                    unit._release(holder)
            outcome = await self._program(job, compiled, settings, link=True)
            return replace(outcome, cached=outcome.cached and all(u.cached for u in compiled))

        return self._start(BuildHandle(listener), work)

    def want(self, job: BuildHandle, kernels: Sequence[str]) -> None:
        """Somebody waits for these kernels, so they are built before the others."""
        self._steps.submit(functools.partial(job._demand.add, kernels))

    def close(self) -> None:
        """Cancels every job, and returns once no `load` is running or will run."""
        self._closed = True
        for job in self._jobs.copy():
            job.cancel()
        self._steps.close()
        self._loads.close()
        self._steps.close()  # for what the last loads set off

    def _start(
        self, job: BuildHandle, work: Callable[[BuildHandle], Coroutine[Any, None, Outcome]]
    ) -> BuildHandle:
        self._jobs.add(job)
        job._flow = Flow(self._steps, self._run(job, work))
        return job

    async def _run(
        self, job: BuildHandle, work: Callable[[BuildHandle], Coroutine[Any, None, Outcome]]
    ) -> None:
        try:
            if self._closed:
                raise ClosedError("the device is closed")
            outcome = await work(job)
        except Cancelled:
            outcome = Outcome(WithdrawnError("the build was withdrawn"))
        except Exception as error:
            outcome = Outcome(as_error(error), getattr(error, "log", ""))
        self._jobs.discard(job)
        if job._unit is not None and outcome.error is not None:
            job._unit.reject(outcome.error)
        listener, job._listener = job._listener, None
        if listener is not None:
            listener.finished(outcome)

    def _python_workshop(self, job: BuildHandle) -> Workshop:
        return Workshop(self._target, self._cache, 0, job._context, job._started, job._demand)

    def _workshop(
        self, job: BuildHandle, shared: Shared, units: list[TranslationUnit], timeout: float
    ) -> Workshop:
        started = functools.partial(shared.publish, _STARTED)
        cacheable = all(unit.bundle.complete for unit in units)
        return Workshop(
            self._target, self._cache, timeout, job._context, started, shared.demand, cacheable
        )

    async def _program(
        self, job: BuildHandle, units: list[TranslationUnit], settings: Settings, *, link: bool
    ) -> Outcome:
        recipe = choose_recipe(self._target.backend, units, settings, link=link)

        def make(shared: Shared) -> Coroutine[Any, None, Outcome]:
            def deliver(part: Part, kernels: Kernels) -> None:
                shared.publish(_Delivery(part, kernels))

            shop = self._workshop(job, shared, units, settings.timeout)
            return Assembly(shop, recipe, settings.split, self._steps, self._load, deliver).run()

        key = (recipe.key, settings.split, settings.timeout)
        with self._in_flight.join(key, job._demand, make) as shared:
            outcome: Outcome = await shared.follow(functools.partial(self._hear, job))
        return outcome

    async def _hear(self, job: BuildHandle, event: object) -> None:
        if not isinstance(event, _Delivery):
            job._started()
            return
        kernels = event.kernels
        if next(event.takers) and any(each.uses_globals for each in event.part.signatures):
            # Equal programs share a compiler's work, but not their variables.
            own = await self._load(event.part)
            kernels = {name: own[name] for name in kernels}
        if (listener := job._listener) is not None:
            listener.loaded(job._adapt(kernels))

    def _load(self, part: Part) -> Promise[Kernels]:
        def load() -> Kernels:
            if self._closed:
                raise Cancelled
            return self._load_part(part)

        return self._loads.call(load)
