"""Lets equal builds in flight share their work."""

import threading
from collections.abc import Callable, Coroutine, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from aiogpu._building.demand import Demand
from aiogpu._building.flows import DaemonExecutor, Flow, Promise

# An event and the promise of the next, or None at the end.
Link = Promise["tuple[Any, Link] | None"]


class Shared:
    """Work with a feed of events, which each follower reads from the first at its own pace."""

    result: Flow[Any]

    def __init__(self) -> None:
        self.followers = 0
        self.demand = Demand()  # of all followers
        self._first: Link = Promise()
        self._last = self._first
        self._lock = threading.Lock()

    def publish(self, event: object) -> None:
        following: Link = Promise()
        with self._lock:
            last, self._last = self._last, following
        last.resolve((event, following))

    def end(self) -> None:
        self._last.resolve(None)

    async def follow(self, hear: Callable[[Any], Coroutine[Any, None, None]]) -> Any:
        link = self._first
        while (item := await link.shielded()) is not None:
            event, link = item
            await hear(event)
        return self.result.result()


class InFlight:
    def __init__(self, threads: DaemonExecutor) -> None:
        self._threads = threads
        self._lock = threading.Lock()
        self._work: dict[Hashable, Shared] = {}

    @contextmanager
    def join(
        self, key: Hashable, demand: Demand, work: Callable[[Shared], Coroutine[Any, None, Any]]
    ) -> Iterator[Shared]:
        """The work for `key`, started if need be. It is cancelled when its last follower leaves."""
        with self._lock:
            shared = self._work.get(key)
            if shared is None or shared.result.done:
                shared = self._work[key] = Shared()
                demand.pass_to(shared.demand)  # before the work can ask for it
                shared.result = Flow(self._threads, work(shared))
                shared.result.when_done(shared.end)
            else:
                demand.pass_to(shared.demand)
            shared.followers += 1
        try:
            yield shared
        finally:
            with self._lock:
                shared.followers -= 1
                if not shared.followers:
                    shared.result.cancel()
                    if self._work.get(key) is shared:
                        del self._work[key]
