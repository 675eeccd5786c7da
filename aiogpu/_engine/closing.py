"""Closing a device: as leaving a stream, but never waiting for ever."""

import weakref
from functools import partial

from aiogpu._core import lock
from aiogpu._engine.engine import ENDED_AT_ONCE, Engine, logged_failure
from aiogpu._engine.failures import Failure, unseen_in
from aiogpu._engine.logs import log_soon
from aiogpu._engine.threads import start_timer
from aiogpu._errors import DeviceLostError
from aiogpu._loops.loops import Callbacks, call_all, current_loop
from aiogpu._loops.threads import let_others_run


async def close(engine: Engine, patience: float, wait: bool) -> None:
    """`patience` is how long the device may go without finishing anything."""
    stuck = False
    freed: Callbacks = {}
    unseen: list[tuple[int, Failure]] = []

    def shut_down() -> None:
        _shut_down(engine, 0 if stuck else patience, freed)
        unseen.extend(unseen_in(engine.default)[:1] if wait else [])
        for _, failure in unseen:
            failure.mark_seen(engine.default, engine.core.seq)
        engine.reports.note({engine.default, *engine.core.failed})
        engine.reports.flush()

    try:
        if wait and engine.stopped is None:
            stuck = not await _finish(engine, patience)
    finally:
        engine.pump.safely(shut_down)
    if wait and not stuck and not engine.driver.stopped.is_set():
        await current_loop().wait(freed, engine.driver.stopped.is_set, patience)
    for first, failure in unseen:
        # A loss is in the log already, and closing is its cure.
        if not failure.is_loss:
            raise failure.error_of(engine.default, first)


async def _finish(engine: Engine, patience: float) -> bool:
    core, fence = engine.core, engine.fence()
    core.submit_awaited(fence)
    while True:
        before = (core.ledger.count, core.submissions)
        await engine.wait(fence, patience)
        # A build has a timeout of its own.
        still = before == (core.ledger.count, core.submissions) and not engine.building
        if still or fence.has_ended():
            return fence.has_ended()


def _shut_down(engine: Engine, patience: float, freed: Callbacks) -> None:
    core = engine.core
    if not patience:
        log_soon(
            "error",
            "closing gave up on work that did not end",
            device=engine.info.name,
            commands=core.ledger.count,
        )
    engine.stop()
    if engine.loss is None:
        engine.end_all(None, running=False)
    timer = None
    if not patience:
        _give_up(weakref.ref(engine))
    elif core.ledger.count:  # a timer must not keep a closed device
        timer = start_timer(patience, partial(_give_up, weakref.ref(engine)))

    def at_rest() -> None:
        if timer is not None:
            timer.cancel()
        with lock:
            core.reap()
        assert engine.stopped is not None
        # What is running even now is a transfer whose threads have left, or was never submitted.
        lost = core.player.lost_status
        last = engine.loss or logged_failure(
            engine.backend.loss(lost) if lost else engine.stopped()
        )
        for failure, running in ((engine.loss, False), (last, True)):
            more = True
            while more:
                with lock:
                    more = core.end_all(failure, running, ENDED_AT_ONCE)
                let_others_run()

    engine.driver.shut_down(at_rest, partial(call_all, freed))


def _give_up(alive: "weakref.ref[Engine]") -> None:
    with lock:
        if (engine := alive()) is not None and engine.core.ledger.count:
            error = DeviceLostError("the device was closed, as its work did not end in time")
            engine.end_all(logged_failure(error), running=True)
