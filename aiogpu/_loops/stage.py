"""What a device tells the pipeline stage that its caller is in, if it is in one."""

from __future__ import annotations

from collections.abc import Awaitable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Protocol, TypeVar

import numpy as np

from aiogpu._core import Memory, Op
from aiogpu._loops.loops import Callbacks

T = TypeVar("T")


class Stage(Protocol):
    """One item's run through a stage. The next item's begins when this one's turn ends."""

    def queues(self, op: Op, fresh: bool = False) -> None:
        """`fresh` is for a new buffer's first contents."""

    def keeping_turn(self) -> AbstractContextManager[None]:
        """Around a wait that doesn't end the turn."""

    def reading(self, gated: bool) -> AbstractContextManager[None]:
        """Around a download. While the device is `gated`, it may depend on a later item."""

    def holds_up_for_tasks(self) -> bool:
        """Whether a wait for a task should keep the turn."""

    async def before_write(self, memory: Memory | None) -> None:
        """Waits until the item ahead has no more work on it."""

    async def before_return(self) -> None:
        """Ends an allocation or upload. A launch may come next, and that can't be made to wait."""

    async def claim(self, out: np.ndarray) -> None:
        """Waits until no earlier item's result is in this array."""

    def wake_when_due(self, callbacks: Callbacks) -> bool:
        """Has these called once earlier items are through and taken. False if they are already."""


current: ContextVar[Stage | None] = ContextVar("aiogpu stage", default=None)
current_stage = current.get


def in_turn(wait: Awaitable[T]) -> Awaitable[T]:
    """A wait that doesn't let a pipeline's later items overtake the caller."""
    stage = current.get()
    return wait if stage is None else _keeping_turn(stage, wait)


async def _keeping_turn(stage: Stage, wait: Awaitable[T]) -> T:
    with stage.keeping_turn():
        return await wait
