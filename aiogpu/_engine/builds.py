"""Builds as futures. The compiling happens elsewhere; this hears of it, and lets launches go."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any

from aiogpu._arguments.checks import Checks
from aiogpu._building.python_kernels import machine_of
from aiogpu._building.request import Listener, Outcome
from aiogpu._core import WRITES, Command, Memory, Op, Packer, clock, lock, outline
from aiogpu._engine.calls import Call
from aiogpu._engine.engine import Engine
from aiogpu._engine.failures import Failure
from aiogpu._engine.logs import catch_up, log_soon
from aiogpu._errors import DeviceLostError, Error, NoSuchKernelError, WithdrawnError
from aiogpu._languages.python.request import Form, Request
from aiogpu._loops.loops import Callbacks, call_all, checkpoint
from aiogpu._loops.stage import in_turn


class _News:
    """The builder's `Listener`. A build does not end within the turn that began it, unless
    something on another thread or loop waits for it."""

    def __init__(self, build: Build) -> None:
        self._build = build
        self._pump = build.engine.pump
        self._held: deque[Callable[[], None]] | None = None
        self.turn = self._pump.present_turn()
        if self.turn is not None:
            self._held = deque()
            self.turn.callbacks.append(self.release)
            build.engine.held_news[self._ask] = None

    def started(self) -> None:
        self._post(self._build.note_started)

    def loaded(self, kernels: Mapping[str, Any]) -> None:
        self._post(partial(self._build.note_loaded, dict(kernels)))

    def finished(self, outcome: Outcome) -> None:
        self._post(partial(self._build.note_finished, outcome))

    def release(self) -> None:
        held, self._held, self.turn = self._held, None, None
        self._build.engine.held_news.pop(self._ask, None)
        for note in held or ():
            note()

    def _ask(self, loop: object) -> None:
        if self.turn is not None and self.turn.loop is not loop and self._build.holds_work():
            self._pump.post(self.release)

    def _post(self, note: Callable[[], None]) -> None:
        self._pump.post(lambda: note() if self._held is None else self._held.append(note))


async def result_type(
    engine: Engine, functions: list[dict[str, Any]], forms: Sequence[Form]
) -> str:
    """Of a function of such numbers, by the rules of kernels in Python."""
    callbacks: Callbacks = {}
    answer = engine.driver.builder.result_type(Request(functions, forms, machine_of(engine.info)))
    answer.when_done(partial(call_all, callbacks))
    await in_turn(engine.wait_until(callbacks, lambda: answer.done))
    engine.check()
    return answer.result()


class Build:
    """The state that a program shares with its kernels. It changes only under the lock."""

    def __init__(
        self,
        engine: Engine,
        name: str,
        start: Callable[[Listener], Any],
        checks: Callable[[Engine, Any], Checks] = Checks,
    ) -> None:
        self._checks = checks
        self.engine = engine
        self.name = name
        self.status = "pending"
        self.outcome: Outcome | None = None
        self.loaded: dict[str, tuple[Checks, Packer]] = {}
        self.packers: dict[str, Packer] = {}  # of those that have no earlier launches to go first
        self.callbacks: Callbacks = {}  # called at every change
        self.needed = 0  # by graphs and by `stream.after`
        self.links: list[weakref.ref[Build]] = []  # that it is a unit of
        self._deferred: dict[str, deque[tuple[Command, Call]]] = {}
        self._unshared: dict[Command, None] = {}  # deferred, and not entered on the variables
        self._wanted: dict[str, None] = {}  # and not yet passed on to the builder
        self._failures: dict[int, Failure] = {}
        self._variables = Memory(1)
        self._context = copy_context()
        self._began = clock()
        with lock:
            engine.check()
            self._news = _News(self)
            engine.building += 1
        try:
            self.job = start(self._news)  # which reads files, so not under the lock
        except BaseException:
            with lock:
                engine.building -= 1
            raise
        with lock:
            if engine.stopped is not None:
                self._abort(engine.stopped())
            elif self.outcome is None:
                engine.on_stop[self._abort] = None

    def is_launchable(self, kernel: str) -> bool:
        return kernel in self.packers

    def holds_work(self) -> bool:
        return bool(self._deferred or self.needed)

    def error_of(self, kernel: str | None) -> Error | None:
        """Why a kernel, or else the whole, can't be had. None if it can, or may yet."""
        outcome = self.outcome
        if outcome is None or kernel in self.loaded:
            return None
        if kernel is None or outcome.error is not None:
            return outcome.failed.get(kernel or "", outcome.error)
        names = ", ".join(self.loaded) or "none"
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

    def guess_variables(self) -> Op:
        """Stands for the program's own variables, in case it turns out to have some."""
        # A replay is about to be entered on them, so the launches ahead of it must be.
        for command in self._unshared:
            if command.pending:
                self.engine.core.share(command, self._variables)
        self._unshared.clear()
        return outline(self.name, "launch", [(self._variables, 0, 1, WRITES)])

    def want(self, kernel: str | None) -> None:
        """Has a kernel built before the others. Those of one turn of the loop go together."""
        if self.outcome is not None or kernel in self.loaded:
            return
        pump = self.engine.pump
        turn = pump.present_turn()
        if self._news.turn not in (None, turn):
            pump.post(self._news.release)
        if kernel is not None:
            if not self._wanted:
                (pump.post if turn is None else turn.callbacks.append)(self._pass_on_wanted)
            self._wanted[kernel] = None

    def defer(self, command: Command, call: Call) -> None:
        """Takes a held launch, and lets it go once its kernel is built or has failed."""
        self._deferred.setdefault(call.name, deque()).append((command, call))
        self._unshared[command] = None
        if self.outcome is not None and call.name not in self.loaded:
            self.engine.pump.start(self._release([call.name]))

    async def wait(self, kernel: str | None = None) -> None:
        engine = self.engine
        engine.check_process()
        with lock:
            self.want(kernel)
        await checkpoint()
        await engine.wait_until(self.callbacks, lambda: not self._must_wait(kernel))
        with lock:
            catch_up()
            if error := self.error_of(kernel):
                if isinstance(error, NoSuchKernelError):
                    raise error
                failure = self.failure_of(error)
                failure.seen_until = engine.core.seq
                if failure.is_loss:
                    engine.mark_loss_seen()
                raise failure.first().with_traceback(None)

    def withdraw(self) -> bool:
        launches = (command for queue in self._deferred.values() for command, _ in queue)
        if self.outcome or self._is_needed() or any(command.pending for command in launches):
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
        if kernel in self.packers:
            return False
        behind = len(self.packers) < len(self.loaded) and self.engine.stopped is None
        return self.outcome is None or behind

    def note_started(self) -> None:
        if self.status == "pending":
            self.status = "running"

    def note_loaded(self, kernels: dict[str, Any]) -> None:
        if self.outcome is not None:
            return
        for name, kernel in kernels.items():
            checks = self._checks(self.engine, kernel)
            self.loaded[name] = checks, checks.make_packer(self._variables)
        waiting = any(name in self._deferred for name in kernels)
        # Launches that share the program's variables must be ordered as they were queued, so new
        # ones go on being deferred until the old ones are through.
        if not (waiting and any(kernel.signature.uses_globals for kernel in kernels.values())):
            self.packers.update({name: self.loaded[name][1] for name in kernels})
        if waiting:
            self.engine.pump.start(self._release(list(kernels)))
        call_all(self.callbacks)

    def _release(self, names: list[str]) -> Iterator[None]:
        while waiting := [entry for name in names for entry in self._deferred.pop(name, ())]:
            waiting.sort(key=lambda entry: entry[0].seq, reverse=True)
            while waiting:
                command, call = waiting.pop()
                if command.pending:
                    self._resolve(command, call)
                self._unshared.pop(command, None)
                yield
        self.packers.update({n: self.loaded[n][1] for n in names if n in self.loaded})
        call_all(self.callbacks)

    def _resolve(self, command: Command, call: Call) -> None:
        op = failure = None
        if isinstance(error := self.error_of(call.name), NoSuchKernelError):
            failure = Failure(error, command)
        elif error is not None:
            failure = self.failure_of(error)
        else:
            try:
                op = call.resolve({})
            except Error as refusal:
                failure = Failure(refusal, command)
            else:
                # It stays entered as a writer, but needs and spoils only what it really does.
                if command in self._unshared and self.loaded[call.name][0].signature.uses_globals:
                    self.engine.core.share(command, self._variables)
        self.engine.core.resolve(command, op, failure)

    def _abort(self, error: Error) -> None:
        self.job.cancel()
        self.note_finished(Outcome(error))

    def note_finished(self, outcome: Outcome) -> None:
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
        for observer in engine.core.observers:
            observer.built(
                self.name,
                self._began,
                clock(),
                self.status,
                outcome.cached,
                list(self.loaded),
            )
        self._log(outcome)
        if isinstance(error, DeviceLostError):
            engine.lose(error)
        if engine.stopped is not None:
            self._deferred.clear()
        elif lost := [name for name in self._deferred if name not in self.loaded]:
            engine.pump.start(self._release(lost))
        call_all(self.callbacks)

    def _log(self, outcome: Outcome) -> None:
        log = partial(
            log_soon, context=self._context, program=self.name, device=self.engine.info.name
        )
        for warning in outcome.warnings:
            log("warning", warning)
        seconds = round(clock() - self._began, 4)
        if outcome.error is None:
            log("info", "build done", seconds=seconds, cached=outcome.cached)
        elif self.status == "failed" and self.engine.stopped is None:
            # Whoever waits is about to hear of it. Otherwise, the log may be the only one to.
            failure = self.failure_of(outcome.error)
            failure.logged = not self.callbacks and not self._is_needed()
            level = "warning" if failure.logged else "info"
            log(level, "build failed", seconds=seconds, error=str(outcome.error))
