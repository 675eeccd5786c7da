"""Makes a buffer of another library's array, behind what that library has queued."""

from collections.abc import Callable
from functools import partial
from typing import Any

from aiogpu._core import WRITES, Command, StreamState, clock, lock, outline
from aiogpu._engine.engine import Engine
from aiogpu._engine.failures import Failure
from aiogpu._engine.host_commands import when_free
from aiogpu._engine.threads import Threads
from aiogpu._errors import DeviceLostError, Error
from aiogpu._interop.regions import Found, Regions


def adopt(
    regions: Regions, threads: Threads, stream: StreamState, found: Found, wait: Callable[[], None]
) -> Any:
    """`wait` blocks until the producer's work has ended."""
    engine = regions.engine

    def start() -> None:
        engine.core.start_host(command)
        threads.run(partial(_run, engine, command, wait), command.priority)

    with lock:
        engine.check()
        buffer = regions.buffer_on(found)
        # It only orders: both our reads and our writes must follow the producer's.
        op = outline("adopt", "foreign", [(buffer._memory, buffer._start, buffer._end, WRITES)])
        command = engine.core.queue(op, stream, True, True, True)
        when_free(engine, command, start)
    return buffer


def _run(engine: Engine, command: Command, wait: Callable[[], None]) -> None:
    failure, started = None, clock()
    try:
        wait()
    except DeviceLostError as error:
        engine.lose(error)
    except Exception as error:  # nothing may wait for ever
        failure = Failure(Error(f"waiting for an adopted array failed: {error!r}"), command)
    with lock:
        for observer in engine.core.observers:
            observer.transferred(command, started, clock(), 0)
        engine.core.end_host(command, failure)
        engine.pump.run_now()
