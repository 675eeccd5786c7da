"""Closing a device: as leaving a stream, but never waiting for ever."""

import weakref

import anyio
import anyio.lowlevel

from aiogpu._errors import DeviceLostError
from aiogpu._log import logger
from aiogpu._runtime.engine import Engine
from aiogpu._runtime.loop import Callbacks, call_all
from aiogpu._scheduling.work import PENDING, WITHDRAWN


async def close(engine: Engine, patience: float, wait: bool) -> None:
    """`patience` is how long the device may go without finishing anything."""
    stuck = False
    freed: Callbacks = {}
    try:
        if wait and engine.stopped is None:
            stuck = not await _finish(engine, patience)
            await anyio.lowlevel.checkpoint()  # reads that have just ended copy their data out
    finally:
        _shut_down(engine, 0 if stuck else patience, freed)
        unseen = engine.default.unseen()[:1] if wait else []
        for _, failure in unseen:
            failure.mark_seen(engine.default, engine.scheduler.seq)
        engine.reports.note({engine.default, *engine.scheduler.failed})
        engine.reports.flush()
    if wait and not stuck and not engine.driver.stopped.is_set():
        with anyio.move_on_after(patience):
            await engine.loop.wait(freed)
    for first, failure in unseen:
        # A loss is in the log already, and closing is its cure.
        if not failure.is_loss:
            raise failure.error_of(engine.default, first)


async def _finish(engine: Engine, patience: float) -> bool:
    scheduler = engine.scheduler
    fence = scheduler.add_fence(engine.default, scheduler.ledger)
    while fence.state == PENDING:
        before = (len(scheduler.ledger), engine.completion.submissions)
        with anyio.move_on_after(patience):
            await engine.wait(fence, hurry=False)
        # A build has a timeout of its own.
        if before == (len(scheduler.ledger), engine.completion.submissions) and not engine.building:
            return fence.state != PENDING
    return True


def _shut_down(engine: Engine, patience: float, freed: Callbacks) -> None:
    scheduler = engine.scheduler
    if not patience:
        logger().error(
            "closing gave up on work that did not end",
            device=engine.info.name,
            commands=len(scheduler.ledger),
        )
    engine.stop()
    pending = [command for command in scheduler.ledger.commands if command.state == PENDING]
    for command in pending:
        command.failure = None
    scheduler.end(pending, WITHDRAWN)
    alive = weakref.ref(engine)  # a timer must not keep a closed device

    def give_up() -> None:
        if (left := alive()) is not None and left.scheduler.ledger.commands:
            left.fail_all(DeviceLostError("the device was closed, as its work did not end in time"))

    if not patience:
        give_up()
    elif scheduler.ledger.commands:
        engine.loop.later(patience, give_up)

    def at_rest() -> None:
        while engine.completion.flights:
            scheduler.retire(engine.completion.flights.popleft().batch)
        if scheduler.ledger.commands:  # transfers whose threads have left
            engine.fail_all(engine.stopped() if engine.stopped else DeviceLostError())
        call_all(freed)

    engine.driver.shut_down(lambda: engine.loop.from_thread(at_rest))
