"""Logs the failures that nobody is there to see."""

import threading
from collections.abc import Iterable
from contextvars import Context

from aiogpu._core import StreamState, lock
from aiogpu._engine.failures import unseen_in
from aiogpu._engine.logs import log_soon
from aiogpu._engine.threads import start_timer

_GRACE_SECONDS = 0.25  # in which whoever awaits the work, or what depends on it, hears first
_KEPT = 16  # logged failures of the default stream that a fence or closing can still raise


class Reports:
    def __init__(self, default: StreamState, device: str) -> None:
        self._default = default
        self._device = device
        self._streams: set[StreamState] = set()
        self._timer: threading.Timer | None = None

    def note(self, streams: Iterable[StreamState]) -> None:
        """These streams have new failures. An open one raises its own when it is left."""
        self._streams.update(
            s for s in streams if s.failures and (s.redirects or s is self._default)
        )
        if self._streams and self._timer is None:
            self._timer = start_timer(_GRACE_SECONDS, self.flush)

    def flush(self) -> None:
        with lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            while self._streams:
                self.log(self._streams.pop())

    def log(self, stream: StreamState) -> None:
        for index, (_, failure) in enumerate(unseen_in(stream)):
            if not failure.logged:
                failure.logged = True
                context = failure.context or stream.context or Context()
                error = f"{type(failure.error).__name__}: {failure.error}"
                event = "work failed and nothing awaited it"
                log_soon("error", event, context, device=self._device, error=error)
            if index >= _KEPT and stream.failures:
                del stream.failures[failure]
