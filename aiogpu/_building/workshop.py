"""What one build has to work with: the cache, the workers and the log."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from aiogpu._backends.artifacts import Target
from aiogpu._building.cache import Cache
from aiogpu._building.demand import Demand
from aiogpu._building.failures import lost_error
from aiogpu._building.flows import Promise
from aiogpu._building.message import Message
from aiogpu._building.pool import WorkerLostError, shared_pool
from aiogpu._log import logger

T = TypeVar("T")


@dataclass
class Workshop:
    target: Target
    cache: Cache
    timeout: float
    context: dict[str, Any]  # what the caller had bound for its log
    started: Callable[[], None]
    demand: Demand
    cacheable: bool = True
    compiled: bool = False  # a compiler was needed

    def log(self, level: str, event: str, **fields: object) -> None:
        try:
            bound = logger().bind(**{**self.context, "device": self.target.name, **fields})
            getattr(bound, level)(event)
        except Exception:
            return  # a closed stream or a faulty processor is no reason to fail a build

    def get(self, key: str, unpack: Callable[[Message], T]) -> T | None:
        return self.cache.get(key, unpack, self.log) if self.cacheable else None

    def put(self, key: str, message: Message) -> None:
        if self.cacheable:
            self.cache.put(key, message, self.log)

    async def compile(
        self, request: Message, what: str, rank: int = 0, urgent: Promise[None] | None = None
    ) -> Message:
        """Runs a compiler. If its worker is lost, that is the `BuildError`'s `__cause__`.

        Unless `urgent` says when, the request is urgent as soon as any kernel is wanted.
        """
        self.compiled = True
        reply = await self._ask(request, what, self.timeout, rank, urgent or self.demand.begun)
        if reply.fields.get("stale"):  # it was made from other files than the keys stand for
            self.cacheable = False
        return reply

    async def read(self, request: Message, what: str) -> Message:
        """Runs one of our own parsers, which the user's timeout is not meant for."""
        return await self._ask(request, what, max(self.timeout, 120.0), 0, self.demand.begun)

    async def _ask(
        self, request: Message, what: str, timeout: float, rank: int, urgent: Promise[None]
    ) -> Message:
        # The key names the compiler that is on the PATH now, not when the worker started.
        request.fields["PATH"] = os.environ.get("PATH", os.defpath)
        try:
            pool = shared_pool()
            return await pool.submit(self.target, request, timeout, self.started, rank, urgent)
        except WorkerLostError as lost:
            event = "build worker timed out" if lost.timed_out else "build worker died"
            self.log("warning", event, pid=lost.pid, ending=lost.ending, building=what)
            raise lost_error(lost, what, timeout) from lost
