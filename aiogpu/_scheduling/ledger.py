"""Unfinished commands in the order they were queued, for fences and for withdrawing a tail."""

from __future__ import annotations

from collections import deque
from contextvars import Context

from aiogpu._scheduling.work import DONE, WITHDRAWN, Command, Failure


class Ledger:
    __slots__ = ("commands", "fences", "floor", "stale")

    def __init__(self) -> None:
        self.commands: deque[Command] = deque()
        self.stale = 0  # ended commands that still stand behind an unfinished one
        self.floor = 0  # the last command that ran out of turn and was pruned
        self.fences: list[Command] = []  # in order

    def __len__(self) -> int:
        return len(self.commands) - self.stale

    def settle(self) -> list[Command]:
        """Drops ended commands, and returns the fences that have nothing left ahead of them."""
        commands = self.commands
        before = len(commands)
        while commands and commands[0].state >= DONE:
            commands.popleft()
        self.stale -= before - len(commands)
        if self.stale > 64 and 2 * self.stale > len(commands):
            self._prune()
        fences = self.fences
        if not fences or (commands and commands[0].seq < fences[0].seq):
            return []
        count = 1
        while count < len(fences) and not (commands and commands[0].seq < fences[count].seq):
            count += 1
        passed = fences[:count]
        del fences[:count]
        return passed

    def _prune(self) -> None:
        left = []
        for command in self.commands:
            if command.state < DONE:
                left.append(command)
            elif command.state != WITHDRAWN and not (command.extra and command.extra.kept):
                self.floor = max(self.floor, command.seq)
        self.commands.clear()
        self.commands.extend(left)
        self.stale = 0


class Lane(Ledger):
    """The scheduler's side of a stream."""

    __slots__ = ("context", "failures", "key", "marker", "name", "parent", "priority", "redirects")

    def __init__(self, priority: int = 0, parent: Lane | None = None, name: str = "") -> None:
        super().__init__()
        self.priority = priority
        self.parent = parent
        self.name = name
        self.key = object()  # names it in failures without keeping it alive
        self.redirects = False  # work queued "on" it goes elsewhere: it was left, or is recording
        self.marker: Command | None = None  # what its later work waits for
        # Failures that nobody has seen, with the first and last command that each reached.
        self.failures: dict[Failure, tuple[int, int]] = {}
        self.context: Context | None = None  # of whoever opened it, for the log

    def nearest_open(self) -> Lane:
        """Where work that is queued on it goes."""
        lane = self
        while lane.redirects and lane.parent is not None:
            lane = lane.parent
        return lane

    def unseen(self) -> list[tuple[int, Failure]]:
        """Its unseen failures, earliest first, each with the first command that it reached."""
        for failure, (_, last) in list(self.failures.items()):
            if failure.is_seen(self, last):
                del self.failures[failure]
        found = [(first, failure) for failure, (first, _) in self.failures.items()]
        return sorted(found, key=lambda pair: pair[0])
