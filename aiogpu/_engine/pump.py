"""Who moves a device on: each loop at the end of its turn, and the keeper thread when none does."""

from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter

from aiogpu._core import Core, Turn, lock
from aiogpu._loops import interrupts
from aiogpu._loops.loops import Loop, find_loop
from aiogpu._loops.threads import SLICE_SECONDS, let_others_run


class Pump:
    """`step` retires and submits what it can. `fail` is told of any exception."""

    def __init__(
        self, core: Core, step: Callable[[], None], fail: Callable[[Exception], None]
    ) -> None:
        self._core = core
        self._step = step
        self._fail = fail
        self._running = False
        self._sleeper: Loop | None = None  # the last event loop to have stopped polling
        self._posted: deque[Callable[[], object]] = deque()
        self.chores: deque[Iterator[None]] = deque()  # long work, which yields often

    def present_turn(self) -> Turn | None:
        """The turn of the caller's loop, if it has a loop. Needs the lock."""
        interrupts.guard()
        loop = find_loop()
        return None if loop is None else self._core.turns.get(loop) or self._open(loop)

    def wake(self) -> None:
        """Has the pump run soon. Needs the lock."""
        if self.present_turn() is None:
            self._core.player.alert()

    def run_now(self) -> None:
        """For a thread of the device's own, which saves the keeper's waking. Needs the lock."""
        if not self._running and self._run():
            self._core.player.alert()

    def start(self, chore: Iterator[None]) -> None:
        """Needs the lock."""
        self.chores.append(chore)
        self.wake()

    def post(self, action: Callable[[], object]) -> None:
        """Has it called soon, with the lock. Safe from a destructor, and under any other lock."""
        self._posted.append(action)
        self._core.player.alert()

    def safely(self, action: Callable[[], object]) -> None:
        """Calls it with the lock. That is put off if the caller has interrupted a holder on its own
        thread, as the clean-up of a coroutine does when that is collected."""
        if lock.held:
            self.post(action)
        else:
            with lock:
                action()

    def end_turns_here(self, outer: Loop | None) -> None:
        """Of `outer`, and of any other loop that is running on this thread."""
        with lock:
            for turn in list(self._core.turns.values()):
                if turn.loop is outer or turn.loop.running() is turn.loop.token:
                    self._end(turn, may_poll=False)

    def tend(self, overdue: bool) -> None:
        """For the keeper."""
        with lock:
            for turn in list(self._core.turns.values()) if overdue else ():
                if not turn.loop.is_running():
                    self._close(turn)
            more = self._run()
            if overdue:
                self._core.stop_polling()
            if self._sleeper and not self._core.turns and self._core.should_poll():
                self._sleeper.from_thread(self.safely, self.wake)
                self._sleeper = None
        if more:
            let_others_run()
            self._core.player.alert()

    def _open(self, loop: Loop) -> Turn:
        turn = self._core.open_turn(loop)
        loop.soon(self._end, turn, loop.is_event_loop)
        return turn

    def _close(self, turn: Turn) -> None:
        self._core.end_turn(turn)
        self._posted.extend(turn.callbacks)
        turn.callbacks.clear()

    def _end(self, turn: Turn, may_poll: bool) -> None:
        core = self._core
        with lock:
            if turn.ended:
                return
            self._close(turn)
            more = self._run()
            if turn.loop in core.turns:  # something in there has called `wake`
                if may_poll:
                    return
                self._close(core.turns[turn.loop])
                more = True
            elif may_poll and (more or core.should_poll()):
                self._open(turn.loop)
                return
            self._sleeper = turn.loop if may_poll else None
            core.stop_polling()
            if more:
                core.player.alert()

    def _run(self) -> bool:
        """Returns whether there is more to do."""
        posted, chores = self._posted, self.chores
        self._running = True
        try:
            if posted or chores:
                deadline = perf_counter() + SLICE_SECONDS
                while (posted or chores) and perf_counter() < deadline:
                    if posted:
                        posted.popleft()()
                    elif next(chore := chores[0], True) and chores and chores[0] is chore:
                        chores.popleft()
            self._step()
        except Exception as error:
            self._fail(error)
        finally:
            self._running = False
        return bool(posted or chores) or (self._core.has_lifts and self._core.max_queued >= 0)
