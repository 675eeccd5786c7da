"""Logs the failures that nobody is there to see."""

from contextvars import Context

from aiogpu._log import logger
from aiogpu._runtime.loop import Loop
from aiogpu._scheduling.ledger import Lane

_GRACE_SECONDS = 0.25  # in which whoever awaits the work, or what depends on it, hears first
_KEPT = 16  # logged failures of the default stream that a fence or closing can still raise


class Reports:
    def __init__(self, loop: Loop, default: Lane, device: str) -> None:
        self._loop = loop
        self._default = default
        self._device = device
        self._lanes: set[Lane] = set()

    def note(self, lanes: set[Lane]) -> None:
        """These lanes have new failures. An open stream raises its own when it is left."""
        idle = not self._lanes
        self._lanes |= {lane for lane in lanes if lane.redirects or lane is self._default}
        if idle and self._lanes:
            self._loop.later(_GRACE_SECONDS, self.flush)

    def flush(self) -> None:
        while self._lanes:
            self.log(self._lanes.pop())

    def log(self, lane: Lane) -> None:
        for index, (_, failure) in enumerate(lane.unseen()):
            if not failure.logged:
                failure.logged = True
                context = failure.context or lane.context or Context()
                context.copy().run(self._log, failure.error)
            if index >= _KEPT:
                del lane.failures[failure]

    def _log(self, error: Exception) -> None:
        logger().error(
            "work failed and nothing awaited it",
            device=self._device,
            error=f"{type(error).__name__}: {error}",
        )
