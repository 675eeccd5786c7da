"""Makes the later work of a stream wait for tasks, builds and gates."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from aiogpu._core import Command, StreamState
from aiogpu._engine.builds import Build
from aiogpu._engine.engine import Engine
from aiogpu._engine.failures import Failure
from aiogpu._loops.loops import Callbacks

# Whether something has ended, and what fails the work that waited for it.
State = Callable[[], tuple[bool, Failure | None]]


class After:
    """Ends a stream's marker once all that it watches has ended. Needs the lock."""

    def __init__(
        self, engine: Engine, stream: StreamState, own: list[Command], active: dict[After, None]
    ) -> None:
        """`own` are the commands of this device that it is going to watch. It is among the
        `active` ones until it ends, which is not before `arm`."""
        self._engine = engine
        self._active = active
        self._undo: list[Callable[[], object]] = []
        self._left = 1
        self._failure: Failure | None = None
        earlier = stream.marker
        self.marker = engine.core.add_marker(stream, own, engine.present_turn())
        active[self] = None
        if earlier is not None and earlier.pending:
            callbacks = engine.core.callbacks_of(earlier)
            self._watch(callbacks, lambda: (earlier.has_ended(), earlier.failure))

    def arm(self) -> None:
        self._arrive(None)
        self._engine.pump.wake()

    def drop_if_unused(self) -> None:
        if not self.marker.dependants:
            self._end()

    def watch_gate(self, callbacks: Callbacks, is_open: Callable[[], bool]) -> None:
        self._count_as_gated()
        self._watch(callbacks, lambda: (is_open(), None), is_locked=False)

    def watch_command(
        self, source: Engine, command: Command, failure: Callable[[], Failure | None]
    ) -> None:
        def state() -> tuple[bool, Failure | None]:
            ended = command.has_ended()
            return ended, self._adopt(failure(), source) if ended else None

        if source is not self._engine and not command.has_ended():
            self._count_as_gated()
            # A marker over there keeps it from being withdrawn, and passes our priority on.
            stream, core = StreamState(self.marker.priority), source.core
            pin = core.add_marker(stream, [command], source.present_turn())
            self._undo.append(partial(core.end_marker, pin))
            source.pump.wake()
        self._watch(source.core.callbacks_of(command), state)

    def watch_build(self, build: Build, kernel: str | None) -> None:
        def state() -> tuple[bool, Failure | None]:
            error = build.error_of(kernel)
            ended = build.outcome is not None or kernel in build.loaded
            return ended, self._adopt(build.failure_of(error), build.engine) if error else None

        build.want(kernel)
        build.needed += 1
        self._undo.append(lambda: setattr(build, "needed", build.needed - 1))
        self._watch(build.callbacks, state)

    def _count_as_gated(self) -> None:
        engine = self._engine
        engine.gated += 1
        self._undo.append(lambda: setattr(engine, "gated", engine.gated - 1))

    def _adopt(self, failure: Failure | None, source: Engine) -> Failure | None:
        return failure if failure is None or source is self._engine else failure.elsewhere()

    def _watch(self, callbacks: Callbacks, state: State, is_locked: bool = True) -> None:
        arrived = False

        def look(_: object = None) -> None:
            nonlocal arrived
            if arrived or self not in self._active:
                return
            # Joined before looking, or a gate that another thread opens just now would be missed.
            callbacks[hear] = None
            arrived, failure = state()
            if arrived:
                self._arrive(failure)

        hear = look if is_locked else lambda _: self._engine.pump.safely(look)
        self._left += 1
        self._undo.append(lambda: callbacks.pop(hear, None))
        look()

    def _arrive(self, failure: Failure | None) -> None:
        self._left -= 1
        self._failure = self._failure or failure
        if not self._left:
            self._end()

    def _end(self) -> None:
        if self in self._active:
            del self._active[self]
            while self._undo:
                self._undo.pop()()
            if self.marker.dependants:  # a chore, or a long chain of markers would recurse
                self._engine.pump.start(self._end_later())
            else:
                self._engine.core.end_marker(self.marker, self._failure)
                self._engine.pump.wake()  # for writes that a withdrawal has left behind it

    def _end_later(self) -> Iterator[None]:
        self._engine.core.end_marker(self.marker, self._failure)
        yield
