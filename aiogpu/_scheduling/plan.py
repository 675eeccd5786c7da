"""Orders the commands of a graph once, by the same rules as queued work."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence

from aiogpu._scheduling.hazards import track
from aiogpu._scheduling.ledger import Lane
from aiogpu._scheduling.ranges import FILLED, Memory, Ranges, Span
from aiogpu._scheduling.work import Command, Cost, Op


def combine(name: str, ops: Sequence[Op]) -> Op:
    """One operation that touches all that these do. It has no step yet."""
    reads: dict[Span, None] = {}
    writes: dict[Span, None] = {}
    inputs: dict[Span, None] = {}
    covers: dict[Span, None] = {}
    covered: defaultdict[Memory, Ranges] = defaultdict(Ranges)
    spoils: dict[Span, None] = {}
    memories: dict[Memory, None] = {}  # those of empty views too, which the driver is given
    for op in dict.fromkeys(ops):
        memories.update(dict.fromkeys(op.memories))
        reads.update(dict.fromkeys(op.reads))
        writes.update(dict.fromkeys(op.writes))
        for span in op.inputs:
            if span.memory not in covered or not covered[span.memory].covers(span):
                inputs[span] = None
        spoils.update(dict.fromkeys(op.spoils))
        for span in op.covers:
            covers[span] = None
            covered[span.memory].add(span)
    only_read = [span for span in reads if span not in writes]
    whole = Op(name, None, only_read, writes, Cost(0.0), sum(op.launches for op in ops))
    whole.inputs, whole.spoils, whole.covers = list(inputs), list(spoils), list(covers)
    whole.memories, whole.kind = list(memories), "graph"
    return whole


def arrange(work: Iterable[tuple[Op, bytes]]) -> Generator[None, None, list[Command]]:
    """The commands by level, so that barriers stand only where some are needed. Yields often."""
    lane = Lane()
    # Stand-ins keep this apart from the history of the real memory.
    doubles: dict[Memory, Memory] = {}

    def double(span: Span) -> Span:
        if span.memory not in doubles:
            doubles[span.memory] = Memory(span.memory.size, FILLED)
        return Span(doubles[span.memory], span.start, span.end)

    commands = []
    for index, (op, data) in enumerate(work):
        if op.step is not None:
            command = Command(op, data, lane)
            deps = track(command, map(double, op.writes), map(double, op.reads))
            command.level = max((dep.level + 1 for dep in deps), default=0)
            commands.append(command)
        if index % 64 == 63:
            yield
    return sorted(commands, key=lambda command: command.level)
