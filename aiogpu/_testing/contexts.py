"""Hands the context of a closed device to the next one that is opened.

A GPU's driver is slow to make a context, and makes one at a time for all processes. The device
itself, with its queues, memory, kernels and threads, is still new. CUDA's devices share the
card's primary context, which lasts for as long as one retain of it does.
"""

import contextlib
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from aiogpu._testing.functions import Function, number, wrapped

_MOST = 2  # idle contexts for each device, as each holds some of its memory


@contextlib.contextmanager
def kept_contexts() -> Iterator[None]:
    """Acts on the devices that are opened inside the block. It makes no two share a context."""
    with contextlib.closing(_Keeper()) as keeper, wrapped(keeper.wrap, player=False):
        yield


class _Keeper:
    def __init__(self) -> None:
        self._closed = False
        self._lock = threading.Lock()
        self._devices: dict[int, int] = {}  # of the contexts in use
        self._idle: dict[int, list[tuple[Any, Callable[[], object]]]] = defaultdict(list)
        self._joined: Counter[int] = Counter()  # retains of contexts that the caller brought
        self._primaries: dict[int, Callable[[], object]] = {}  # the release put off, by card

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for idle in self._idle.values():
                while idle:
                    idle.pop()[1]()
            while self._primaries:
                self._primaries.popitem()[1]()

    def wrap(self, name: str, function: Function) -> Function:
        if name == "clCreateContext":
            return partial(self._create_context, function)
        if name == "vkCreateDevice":
            return partial(self._create_device, function)
        if name == "clRetainContext":
            return partial(self._join, function)
        if name in ("clReleaseContext", "vkDestroyDevice"):
            return partial(self._release, function)
        if name == "cuDevicePrimaryCtxRelease":
            return partial(self._release_primary, function)
        return function

    def _create_context(self, create: Function, *arguments: Any) -> Any:
        device = number(arguments[2]._obj)
        kept = self._take(device)
        context = create(*arguments) if kept is None else number(kept)
        if context:
            self._devices[context] = device
        return context

    def _create_device(self, create: Function, *arguments: Any) -> Any:
        device, out = number(arguments[0]), arguments[3]
        if (kept := self._take(device)) is not None:
            out[0] = kept
        elif status := create(*arguments):
            return status
        self._devices[number(out[0])] = device
        return 0

    def _join(self, retain: Function, context: Any) -> Any:
        with self._lock:
            self._joined[number(context)] += 1
        return retain(context)

    def _take(self, device: int) -> Any:
        with self._lock:
            return self._idle[device].pop()[0] if self._idle[device] else None

    def _release(self, release: Function, context: Any, *rest: Any) -> Any:
        with self._lock:
            if self._joined[number(context)]:
                self._joined[number(context)] -= 1
            else:
                idle = self._idle[self._devices.pop(number(context))]
                if not self._closed and len(idle) < _MOST:
                    idle.append((context, partial(release, context, *rest)))
                    return 0
        return release(context, *rest)

    def _release_primary(self, release: Function, card: Any) -> Any:
        with self._lock:
            if not self._closed and int(card) not in self._primaries:
                self._primaries[int(card)] = partial(release, card)
                return 0
        return release(card)
