"""What all the devices of a process share: build workers, drivers and Ctrl-C."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from aiogpu._backends.opencl import loader
from aiogpu._building import pool, process
from aiogpu._loops import interrupts


def build_workers(*, busy: bool = False) -> list[int]:
    """The process ids of the workers, or only of those that have a request."""
    return pool.shared_pool().pids(busy=busy)


def start_workers_with(script: str) -> None:
    """From now on, a new worker runs this script in place of ours."""
    process._BOOT = script


@contextlib.contextmanager
def build_requests() -> Iterator[list[str]]:
    """A list that gets what workers are asked to do, such as "build" or "translate"."""
    asked: list[str] = []
    submit = pool.WorkerPool.submit

    def note(
        self: pool.WorkerPool, target: Any, message: Any, *arguments: Any, **named: Any
    ) -> Any:
        asked.append(message.fields["do"])
        return submit(self, target, message, *arguments, **named)

    with patch.object(pool.WorkerPool, "submit", note):
        yield asked


def hide_pip_drivers() -> None:
    """From now on, only the loaders' own settings decide which drivers are found."""
    loader._offer_intel_runtime = lambda: None


@contextlib.contextmanager
def redirect_interrupts(deliver: Callable[[], object]) -> Iterator[None]:
    """A Ctrl-C that was put off calls `deliver` on some thread, in place of a second signal."""
    with patch.object(interrupts, "_interrupt_again", deliver):
        yield
