"""A context manager that says how it is used when it is awaited, iterated or entered twice."""

from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Generic, NoReturn, TypeVar

from aiogpu._errors import ArgumentError, Error

T = TypeVar("T")


class Block(Generic[T]):
    def __init__(self, inner: AbstractAsyncContextManager[T], call: str, target: str = "") -> None:
        self._inner = inner
        self._call = call
        self._as = f" as {target}" if target else ""
        self._entered = False

    async def __aenter__(self) -> T:
        if self._entered:
            raise Error(f"this is entered once; call `{self._call}` again")
        self._entered = True
        return await self._inner.__aenter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        return await self._inner.__aexit__(kind, error, traceback)

    def __repr__(self) -> str:
        return f"<{self._call}, for `async with`>"

    def _refuse(self, *_: object) -> NoReturn:
        raise ArgumentError(f"write `async with {self._call}{self._as}:`")

    __await__ = __aiter__ = __enter__ = __exit__ = _refuse
