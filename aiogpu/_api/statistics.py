"""A device's counters."""

from dataclasses import dataclass

from aiogpu._core import lock
from aiogpu._engine.engine import Engine


@dataclass(frozen=True)
class Statistics:
    """A device's counters at one moment. How work is batched may change between releases."""

    launches: int  # submitted so far
    submissions: int
    barriers: int  # between the commands of batches, whether or not the driver needs them spelled
    queued: int  # commands that are not submitted yet
    in_flight: int  # commands that are submitted and have not ended
    bytes_in_use: int  # by buffers, and by dropped ones that queued work still uses
    bytes_pooled: int
    builds: int  # that have succeeded, cached or not
    cache_hits: int


def statistics_of(engine: Engine, is_open: bool) -> Statistics:
    core = engine.core
    with lock:
        if engine.stopped is None:
            core.collect()
        return Statistics(
            launches=core.launches,
            submissions=core.submissions,
            barriers=core.barriers,
            queued=core.ledger.count - core.running,
            in_flight=core.running,
            bytes_in_use=core.pool.in_use * is_open,
            bytes_pooled=core.pool.pooled * is_open,
            builds=engine.builds,
            cache_hits=engine.cache_hits,
        )
