"""Tells what is alive, for tests of leaks."""

import gc
import threading
import weakref
from collections import Counter
from collections.abc import Callable

from aiogpu._api.buffer import Buffer
from aiogpu._api.device import Device

_JOBS = ("player", "keeper", "allocator", "uploader", "downloader", "releaser", "open", "foreign")
_THREADS = {f"aiogpu-{job}" for job in _JOBS}


def live_objects() -> Counter[str]:
    """How many objects of each of our kinds the process has, after a collection."""
    gc.collect()
    found: Counter[str] = Counter()
    for kind, count in Counter(map(type, gc.get_objects())).items():
        if str(kind.__module__).startswith("aiogpu"):
            found[kind.__name__] += count
    return found


def device_threads() -> set[object]:
    """A token for each thread of any device. Those of builds, which leave when idle, are not."""
    return {thread for thread in threading.enumerate() if thread.name in _THREADS}


def watch(gpu: Device) -> Callable[[], bool]:
    """Gives a test of whether the device's state is freed. Its buffers keep that too."""
    engine = weakref.ref(gpu._engine)
    return lambda: engine() is None


def memory_of(buffer: Buffer) -> object:
    """Equal for two buffers that got the same memory. It doesn't keep that from being reused."""
    return buffer._memory and buffer._memory.block
