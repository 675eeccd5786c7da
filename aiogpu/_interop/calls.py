"""A foreign call: a host command that runs a function, and then waits for what that has queued."""

import contextlib
import inspect
import math
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from aiogpu._arguments.slots import refuse_slots, snapshot, take_leases, views_in
from aiogpu._arguments.views import contiguous, live_on
from aiogpu._core import READ, UPDATE, Handle, StreamState, View, clock, lock, outline
from aiogpu._engine.failures import Failure
from aiogpu._engine.threads import EagerThread
from aiogpu._errors import ArgumentError, DeviceLostError, Error
from aiogpu._interop.crew import Crew
from aiogpu._interop.library import Session
from aiogpu._interop.on_numpy import Unsent
from aiogpu._interop.raised import Raised
from aiogpu._interop.regions import Loan
from aiogpu._interop.trees import mapped
from aiogpu._loops import stage

PLAIN_FUNCTIONS = (
    "`foreign` calls its function once, on a thread, so it takes a plain `def` that neither awaits "
    "nor yields"
)
_UNRUN = (CoroutineType, GeneratorType, AsyncGeneratorType)
_SUSPENDS = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


@dataclass(slots=True)
class Function:
    crew: Crew
    fn: Callable[..., Any]
    name: str
    seconds: float = math.inf  # that its last call took


class ForeignCall:
    """What its task keeps. The function and its arguments are let go when the command ends."""

    def __init__(
        self, function: Function, args: tuple[Any, ...], named: dict[str, Any], stream: StreamState
    ) -> None:
        self.result: Any = None
        self.unsent: list[Unsent] = []  # among the result
        self.error: Exception | None = None
        crew = function.crew
        engine, library, views = crew.engine, crew.library, list[View]()

        def note(value: Any) -> Any:
            if isinstance(value, View):
                library.check(contiguous(live_on(engine, value), "a foreign call"))
                views.append(value := snapshot(value))
            elif isinstance(value, Handle):
                raise ArgumentError(f"{function.name} was given a task; `await` it for its result")
            else:
                refuse_slots([value])
            return value

        arguments = mapped((args, named), note)
        job = _Job(self, function, arguments, views)
        uses = [use for v in views_in(views) for use in v._uses(READ if v._readonly else UPDATE)]
        with lock:
            job.command = self.command = engine.core.queue(
                outline(function.name, "foreign", uses), stream, True
            )
            take_leases(views)  # the command has their memory now
            crew.add(self.command, job)


class _Job:
    def __init__(
        self, call: ForeignCall, function: Function, arguments: Any, views: list[View]
    ) -> None:
        self.command: Any = None
        self._call = weakref.ref(call)  # if the task is dropped, so is the result
        self.seconds = function.seconds
        self._function = function
        self._crew = function.crew
        self._arguments = arguments
        self._views = views
        self._begin = function.crew.library.prepare()
        self._session: Session | None = None
        self._loans: list[weakref.ref[Loan]] = []
        self._result: Any = None
        self._unsent: list[Unsent] = []

    def run(self, thread: EagerThread) -> None:
        started = clock()
        self._finish(thread, started, self.command.context.copy().run(self._invoke))
        del self  # an exception's traceback leads to this frame, and may last long

    def _finish(self, thread: EagerThread, started: float, raised: Exception | None) -> None:
        crew, engine, error = self._crew, self._crew.engine, None
        with lock:
            crew.returned()
        try:
            if self._session is not None:
                self._session.finish(raised is None)
        except Error as failed:
            error = failed.with_traceback(None)
        except Exception as bug:  # nothing may wait for ever
            error = Error(f"a foreign call failed: {bug!r}")
        if raised is not None:
            _clear_frames(raised)
        self._arguments = None  # only now, as the device may have been reading them
        self._function.seconds = clock() - started
        with lock:
            crew.done(thread, partial(self._end, raised, error, started))
            engine.pump.run_now()
            engine.core.watch_brief_work()
            engine.pump.run_now()
        crew.finished.send()

    def _invoke(self) -> Exception | None:
        if self.command.failure is not None or self._crew.engine.stopped is not None:
            return None
        stage.current.set(None)  # a pipeline's stage is not safe on another thread
        try:
            self._session = self._begin(self._views, self.command.priority, self._loans)
            self._result = self._call_in(self._session)
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, StopIteration):
                return error
            # These must not pass for the awaiting task's own.
            name = self._function.name
            return Error(f"{name} raised {error!r}, which a foreign call can't pass on")
        return None

    def _call_in(self, session: Session) -> Any:
        def take(value: Any) -> Any:
            if type(taken := session.take(value)) is Unsent:
                self._unsent.append(taken)
            elif isinstance(taken, View) and taken is not value and self._is_readonly(taken):
                return taken._twin(True)
            return taken

        with session.current():
            args, named = mapped(
                self._arguments,
                lambda value: session.lend(value) if isinstance(value, View) else value,
            )
            result = self._function.fn(*args, **named)
            if isinstance(result, _UNRUN):
                getattr(result, "close", bool)()
                raise ArgumentError(f"{self._function.name} did nothing. {PLAIN_FUNCTIONS}")
            return mapped(result, take)

    def _is_readonly(self, result: View) -> bool:
        met = [
            view
            for view in self._views
            if view._memory is result._memory
            and max(view._start, result._start) < min(view._end, result._end)
        ]
        return any(view._readonly for view in met) and not any(
            not view._readonly and view._start <= result._start and result._end <= view._end
            for view in met
        )

    def _end(self, raised: Exception | None, error: Error | None, started: float) -> None:
        engine, command, call = self._crew.engine, self.command, self._call()
        for alive in self._loans:
            if (loan := alive()) is not None and self._session is not None:
                self._crew.regions.extend(loan, self._session.wait_later())
        own = raised if self._session is None else error  # the function's may be another device's
        if isinstance(own, DeviceLostError):
            engine.lose(own)
        if command.has_ended():
            return
        failure: Failure | None = None
        if raised is not None:
            failure = Raised(self._function.name, raised, command, self._call)
        elif error is not None or engine.stopped is not None:
            failure = Failure(error or engine.stopped(), command)  # type: ignore[misc]
        if call is not None:
            call.error = raised
            if failure is None:
                call.result, call.unsent = self._result, self._unsent
        self._result, self._unsent = None, []
        for observer in engine.core.observers if self._session is not None else ():
            observer.transferred(command, started, clock(), 0)
        engine.core.end_host(command, failure)


def _clear_frames(error: BaseException) -> None:
    """Or their variables would keep arrays, and so our memory, for as long as the error lasts."""
    left, seen = [error], set()
    while left:
        each = left.pop()
        if id(each) not in seen:
            seen.add(id(each))
            for frame, _ in traceback.walk_tb(each.__traceback__):
                # If it was raised before, its catcher is here too, and clearing would close that.
                if not frame.f_code.co_flags & _SUSPENDS:
                    with contextlib.suppress(RuntimeError):  # it is still running
                        frame.clear()
            left += [other for other in (each.__cause__, each.__context__) if other is not None]
            left += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
