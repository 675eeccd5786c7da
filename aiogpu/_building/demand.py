"""Which kernels of a build somebody is waiting for."""

import threading
from collections.abc import Iterable, Set

from aiogpu._building.flows import Promise


class Demand:
    """It only grows. Any thread may use it."""

    def __init__(self) -> None:
        self.begun: Promise[None] = Promise()  # resolved by the first name
        self._grown: Promise[None] = Promise()
        self._names: dict[str, int] = {}  # and when each came
        self._watching: dict[str, list[Promise[None]]] = {}
        self._followers: list[Demand] = []
        self._lock = threading.Lock()

    def add(self, names: Iterable[str]) -> None:
        with self._lock:
            new = dict.fromkeys(name for name in names if name not in self._names)
            if not new:
                return
            self._names |= {name: place for place, name in enumerate(new, len(self._names))}
            watchers = [each for name in new for each in self._watching.pop(name, ())]
            grown, self._grown = self._grown, Promise()
            followers = list(self._followers)
        self.begun.resolve(None)
        for promise in (grown, *watchers):
            promise.resolve(None)
        for follower in followers:
            follower.add(new)

    def read(self, among: Set[str] | None) -> tuple[list[str], Promise[None]]:
        """The names, oldest first, and the promise of more. Only those `among`, if it is given."""
        with self._lock:
            if among is None:
                return list(self._names), self._grown.shielded()
            more: Promise[None] = Promise()
            for name in among:
                if name not in self._names:
                    self._watching.setdefault(name, []).append(more)
            return sorted(
                filter(self._names.__contains__, among), key=self._names.__getitem__
            ), more

    def pass_to(self, other: "Demand") -> None:
        """What is wanted here, now or later, is wanted there too."""
        with self._lock:
            self._followers.append(other)
            names = list(self._names)
        other.add(names)
