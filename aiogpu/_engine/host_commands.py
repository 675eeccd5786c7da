"""Commands that the host carries out itself, once all that they depend on has ended."""

from collections.abc import Callable

from aiogpu._arguments.views import live
from aiogpu._core import READ, Command, StreamState, View, lock, outline
from aiogpu._engine.engine import Engine


def when_free(engine: Engine, command: Command, action: Callable[[], object]) -> None:
    """Calls it now or later, unless the command or the device ends first. Needs the lock."""
    if command.pending and engine.stopped is None:
        # Looked up each time, as a withdrawal ahead of it can leave it with other dependencies.
        if (blocker := engine.core.blocker_of(command)) is None:
            action()
        else:
            engine.core.callbacks_of(blocker)[lambda _: when_free(engine, command, action)] = None


def fence_on(engine: Engine, view: View, stream: StreamState) -> Command:
    """It waits for the work on these bytes alone, and fails as a read of them would."""
    core = engine.core

    def end() -> None:
        core.start_host(command)
        core.end_host(command)
        engine.pump.wake()

    with lock:
        op = outline("fence", "fence", live(view)._uses(READ))
        command = core.queue(op, stream, True, True)
        when_free(engine, command, end)
    return command
