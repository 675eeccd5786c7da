"""Another library's function, which is queued like a kernel."""

import inspect
from collections.abc import Callable, Generator
from typing import Any

from aiogpu._api.allocating import from_host
from aiogpu._api.buffer import Buffer
from aiogpu._api.task import Task
from aiogpu._engine.engine import Engine
from aiogpu._errors import ArgumentError
from aiogpu._interop.calls import PLAIN_FUNCTIONS, ForeignCall, Function
from aiogpu._interop.on_numpy import Unsent
from aiogpu._interop.sharing import sharing_of
from aiogpu._interop.trees import mapped


class Foreign:
    def __init__(self, engine: Engine, fn: Callable[..., Any], library: str) -> None:
        engine.check()
        if not callable(fn):
            raise ArgumentError(f"`foreign` takes a function or a model, not {fn!r:.60}")
        if inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn):
            raise ArgumentError(PLAIN_FUNCTIONS)
        self._engine = engine
        name = str(getattr(fn, "__name__", type(fn).__name__))
        self._function = Function(sharing_of(engine, Buffer).crew(library), fn, name)

    def __call__(self, /, *args: Any, **named: Any) -> Task:
        engine = self._engine
        stream = engine.stream("a foreign call")
        return ForeignTask(engine, ForeignCall(self._function, args, named, stream))

    def __repr__(self) -> str:
        function = self._function
        return f"<aiogpu foreign call of {function.name} on {function.crew.library.name}>"


class ForeignTask(Task):
    __slots__ = ("_call",)

    def __init__(self, engine: Engine, call: ForeignCall) -> None:
        super().__init__(engine, call.command)
        self._call = call

    def __await__(self) -> Generator[Any, None, Any]:
        yield from super().__await__()
        if self._command.succeeded:
            if self._call.unsent:
                yield from _send(self._engine, self._call).__await__()
            return self._call.result
        try:
            raise self._engine.error_of(self._command)
        finally:
            del self  # it has the exception, whose traceback has this frame and its catcher's

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a task has no attribute {name!r}; `await` it for the call's result")

    def _raise(self) -> None:
        """Left to `__await__`."""


async def _send(engine: Engine, call: ForeignCall) -> None:
    """Not part of the command, or it might wait for the memory that its own end would free."""
    for each in call.unsent:
        if each.buffer is None:
            buffer = await from_host(engine, each.array)
            each.buffer = each.buffer or buffer  # another task may be awaiting it too
    if call.unsent:
        call.result = mapped(call.result, lambda x: x.buffer if type(x) is Unsent else x)
        call.unsent = []
