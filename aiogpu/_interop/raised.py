"""The failure of a foreign call whose function has raised an exception of its own."""

import copy
import traceback
from collections.abc import Callable
from typing import Any, cast

from aiogpu._core import Command, StreamState
from aiogpu._engine.failures import Failure
from aiogpu._errors import Error
from aiogpu._interop.trees import PLAIN


class Raised(Failure):
    """Once raised, the exception has its catcher's frames, and so perhaps the spoiled buffer. That
    has this failure, where the collector can't see. So from then on only the task keeps the
    exception, and if the task is gone there are copies."""

    __slots__ = ("_call", "_model", "_traceback", "_unraised")

    def __init__(
        self, name: str, error: Exception, command: Command, call: Callable[[], Any]
    ) -> None:
        super().__init__(Error(f"{name} raised {_text(error)}"), command)
        self._call = call
        self._traceback = error.__traceback__
        self._unraised: Exception | None = error
        self._model = _copy(error)

    def first(self) -> Exception:
        if self._unraised is not None:
            return self._unraised
        if (call := self._call()) is not None and call.error is not None:
            error: Exception = call.error
            return error
        twin = None if self._model is None else _copy(self._model)
        return super().first() if twin is None else twin

    def error_of(self, stream: StreamState, seq: int) -> Exception:
        if not self.began_at(stream, seq):
            return super().error_of(stream, seq)
        error, self._unraised = self.first(), None
        return error.with_traceback(self._traceback)


def _text(error: Exception) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def _copy(error: Exception) -> Exception | None:
    try:
        twin = copy.copy(error)
    except Exception:  # its constructor takes other arguments than it keeps
        return None
    # Anything else may be an array on the spoiled buffer, or refer to one.
    return twin if all(map(_is_plain, (*twin.args, *vars(twin).values()))) else None


def _is_plain(value: object) -> bool:
    if type(value) in (tuple, list):
        return all(type(each) in PLAIN for each in cast(list[object], value))
    return type(value) in PLAIN
