"""What calls of PyTorch and CuPy have in common."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from aiogpu._core import View, lock
from aiogpu._interop import tensors
from aiogpu._interop.regions import Found, Loan, Regions
from aiogpu._interop.streams import Streams


class StreamSession:
    """A library's calls of one priority share a stream, and so its cache of memory."""

    def __init__(
        self,
        regions: Regions,
        streams: Streams,
        name: str,
        priority: int,
        caller: int,
        loans: list[Any],
    ) -> None:
        """`caller` is the stream that was current at the call."""
        self._regions = regions
        self._streams = streams
        self._loans = loans
        self.device = streams.device
        self.stream = streams.get(name, priority)
        streams.follow(self.stream, caller)  # it may still be writing a model's weights

    def expose(self, view: View) -> tuple[Loan, int]:
        loan, address = tensors.expose(self._regions, view)
        self._loans.append(weakref.ref(loan))
        return loan, address

    def buffer_on(self, found: Found) -> Any:
        with lock:
            return self._regions.buffer_on(found)

    def finish(self, succeeded: bool) -> None:
        self._streams.wait_for(self.stream)

    def wait_later(self) -> Callable[[], object]:
        return partial(self._streams.wait_for_consumer, None)
