"""Work on other threads: awaiting it, and keeping it from holding a loop up."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import anyio.lowlevel

from aiogpu._loops.loops import Callbacks, call_all, current_loop

OPENING_THREAD = "aiogpu-open"
SLICE_SECONDS = 0.0005  # of long work, after which others get the loop or the GIL
T = TypeVar("T")


def let_others_run() -> None:
    """Between slices of long work. A thread that only yielded would take the GIL straight back."""
    time.sleep(50e-6)


def paced(items: Iterable[T]) -> Iterator[T]:
    """The same items. A thread that works through them gives the GIL up now and then."""
    due = time.perf_counter() + SLICE_SECONDS
    for item in items:
        yield item
        if time.perf_counter() > due:
            let_others_run()
            due = time.perf_counter() + SLICE_SECONDS


async def in_thread(work: Callable[[], T], discard: Callable[[T], object] = lambda _: None) -> T:
    """Runs `work` on a new thread. If the wait is cancelled, its result goes to `discard`.

    anyio's threads would either hold the cancellation up or lose the result, and they hold up the
    interpreter's exit while a driver hangs.
    """
    loop = current_loop()
    if loop.is_event_loop:
        await anyio.lowlevel.checkpoint_if_cancelled()
    callbacks: Callbacks = {}
    results: list[T] = []
    errors: list[BaseException] = []
    lock, wanted = threading.Lock(), True

    def run() -> None:
        try:
            result = work()
        except BaseException as error:
            errors.append(error)
        else:
            with lock:
                if wanted:
                    results.append(result)
                else:
                    discard(result)
        call_all(callbacks)

    threading.Thread(target=run, name=OPENING_THREAD, daemon=True).start()
    try:
        await loop.wait(callbacks, lambda: results or errors)
    except BaseException:
        with lock:
            wanted = False
            if results:
                discard(results.pop())
        raise
    if errors:
        raise errors.pop()
    return results.pop()
