"""What the runtime tells the pipeline stage that its caller is in, if it is in one."""

from __future__ import annotations

from collections.abc import Awaitable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Protocol, TypeVar

from aiogpu._runtime.loop import Callbacks
from aiogpu._scheduling.work import Op

T = TypeVar("T")


class Stage(Protocol):
    """One item's run through a stage. The next item's begins when this one's turn ends."""

    def queues(self, op: Op) -> None: ...

    def keeping_turn(self) -> AbstractContextManager[None]:
        """Around a wait that doesn't end the turn."""

    def shares_state(self) -> bool:
        """Whether other items may use the bytes that it has, with a write on either side."""

    def wake_when_due(self, callbacks: Callbacks) -> bool:
        """Has these called once earlier items are through and taken. False if they are already."""


current: ContextVar[Stage | None] = ContextVar("aiogpu stage", default=None)


async def in_turn(wait: Awaitable[T]) -> T:
    """Waits without letting a pipeline's later items overtake the caller."""
    stage = current.get()
    if stage is None:
        return await wait
    with stage.keeping_turn():
        return await wait
