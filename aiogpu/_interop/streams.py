"""The CUDA streams on which other libraries work for us.

They last as long as the process, since those libraries keep cached memory and events by stream.
"""

import threading
from typing import cast

from aiogpu._backends.cuda import api
from aiogpu._backends.cuda.backend import CudaBackend
from aiogpu._backends.cuda.context import STREAM_NON_BLOCKING
from aiogpu._engine.engine import Engine

LEGACY = 1  # the default stream, which also waits for each thread's own default
_DOING = "running another library's work"
_lock = threading.Lock()
_streams: dict[tuple[int, str, int], int] = {}  # by card, purpose and hardware priority


class Streams:
    """All of its methods block. It keeps no engine alive."""

    def __init__(self, engine: Engine) -> None:
        self._backend = cast(CudaBackend, engine.backend)
        self.device = self._backend.context.index

    def get(self, purpose: str, priority: int = 0) -> int:
        key = self.device, purpose, self._backend.cuda_player.hardware_priority(priority)
        if key not in _streams:
            with _lock:
                if key not in _streams:
                    cu = api.bindings()
                    self._backend.context.enter(_DOING)
                    api.checked(cu.cuDevicePrimaryCtxRetain(self.device), _DOING)  # for good
                    stream = cu.cuStreamCreateWithPriority(STREAM_NON_BLOCKING, key[2])
                    _streams[key] = int(api.checked(stream, _DOING))
        return _streams[key]

    def follow(self, stream: int, other: int) -> None:
        if stream != other and (status := self._backend.cuda_player.follow(stream, _named(other))):
            raise api.classify(-status, "following the caller's stream")

    def wait_for(self, stream: int) -> None:
        if status := self._backend.cuda_player.wait_for(_named(stream)):
            raise api.lost(-status, _DOING)  # that work may still be using our memory

    def wait_for_consumer(self, stream: object) -> None:
        """For the work that a library may have queued on an array that it has dropped."""
        ours = [each for key, each in list(_streams.items()) if key[0] == self.device]
        if stream in (None, -1, 0, 1, 2, *ours):
            for each in (LEGACY, *ours):
                self.wait_for(each)
        else:  # it may have been destroyed by now
            self._backend.context.enter(_DOING)
            api.checked(self._backend.context.api.cuCtxSynchronize(), _DOING)


def _named(stream: int) -> int:
    return LEGACY if stream in (0, 2) else stream
