"""Which kernels of a build somebody is waiting for."""

import threading
from collections.abc import Iterable

from aiogpu._building.flows import Promise


class Demand:
    """It only grows. Any thread may use it."""

    def __init__(self) -> None:
        self.begun: Promise[None] = Promise()  # resolved by the first name
        self._grown: Promise[None] = Promise()
        self._names: dict[str, None] = {}
        self._followers: list[Demand] = []
        self._lock = threading.Lock()

    def add(self, names: Iterable[str]) -> None:
        with self._lock:
            new = dict.fromkeys(name for name in names if name not in self._names)
            if not new:
                return
            self._names |= new
            grown, self._grown = self._grown, Promise()
            followers = list(self._followers)
        self.begun.resolve(None)
        grown.resolve(None)
        for follower in followers:
            follower.add(new)

    def read(self) -> tuple[list[str], Promise[None]]:
        """The names, oldest first, and the promise of more."""
        with self._lock:
            return list(self._names), self._grown.shielded()

    def pass_to(self, other: "Demand") -> None:
        """What is wanted here, now or later, is wanted there too."""
        with self._lock:
            self._followers.append(other)
            names = list(self._names)
        other.add(names)
