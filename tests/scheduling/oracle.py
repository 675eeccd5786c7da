"""Random work for a scheduler, with an account of its own of what each byte calls for."""

import random
from dataclasses import dataclass, field

from aiogpu._core.core import COVERS, NEEDS, READS, SPOILS, WRITES, StreamState
from tests.scheduling.bench import LONG, PART, Bench, failure, graph, memory, operation, part

SIZE = 16


class Bytes:
    """What an operation touches, with one bit for each byte of the memories."""

    def __init__(self, op, memories):
        offsets = {whole.memory: index * SIZE for index, whole in enumerate(memories)}

        def having(flag):
            bits = 0
            for owner, start, end, flags in op.uses():
                if flags & flag:
                    bits |= ((1 << end) - (1 << start)) << offsets[owner]
            return bits

        self.reads, self.writes, self.needs = having(READS), having(WRITES), having(NEEDS)
        self.covers, self.spoils = having(COVERS), having(SPOILS)

    def conflicts_with(self, other):
        return bool(self.writes & (other.reads | other.writes) or self.reads & other.writes)


def random_operation(rng, memories):
    def spans(count):
        return [
            part(whole, *sorted(rng.choices(range(SIZE + 1), k=2))) if rng.randrange(3) else whole
            for whole in rng.choices(memories, k=count)
        ]

    seconds = rng.choice([1e-9, 1e-9, LONG])
    return operation(spans(rng.randrange(3)), spans(rng.randrange(3)), seconds, rng.random() < 0.4)


@dataclass(eq=False)
class Work:
    command: object
    bytes: Bytes
    ahead: list  # the unfinished work that it conflicted with
    marker: object
    parts: int  # still to be submitted
    filled: int  # bytes that it was the first to write
    held: bool = False
    host: bool = False
    kept: bool = False
    fails: bool = False  # by its own fault
    places: list = field(default_factory=list)  # the batch and level of each part

    @property
    def is_waiting(self):
        return self.command.pending and not self.places


class Run:
    def __init__(self, seed, queues=1, failure_rate=0.0):
        self.rng = rng = random.Random(seed)
        self.bench = Bench(rng.choice([8, 1000]), rng.choice([3, 1000]), queues)
        self.is_exact = queues == 1 and not failure_rate
        self.failure_rate = failure_rate
        blank = [failure_rate and rng.random() < 0.5 for _ in range(rng.randint(1, 5))]
        self.memories = [memory(SIZE, each) for each in blank]
        self.blank = sum((2**SIZE - 1) << n * SIZE for n, each in enumerate(blank) if each)
        self.abandoned = 0
        self.streams = [self.new_stream() for _ in range(rng.randint(1, 4))]
        self.work = {}  # by command, in the order of queueing
        self.ops = []
        self.markers = {}  # each with its stream, the one before it and the commands it waits for
        self.fences = {}  # each with the commands ahead of it
        self.leaving = []  # streams whose tails are being withdrawn
        self.behind = {}  # for each batch, those that have ended when it starts
        self.used_queues, self.joined = set(), False

    def new_stream(self):
        return StreamState(self.rng.randrange(3))

    def unfinished(self):
        return [work for command, work in self.work.items() if not command.has_ended()]

    def pick(self, choices):
        choices = list(choices)
        return [self.rng.choice(choices)] if choices else []

    # Queueing

    def add(self, op, parts=1, stream=None):
        rng, touched = self.rng, Bytes(op, self.memories)
        stream = stream or rng.choice(self.streams)
        ahead = [work for work in self.unfinished() if work.bytes.conflicts_with(touched)]
        filled = touched.writes & (self.blank | self.abandoned)
        self.blank &= ~filled
        self.abandoned &= ~filled
        held, host = rng.random() < 0.05, parts == 1 and rng.random() < 0.02
        fails = not (held or host) and rng.random() < self.failure_rate
        kept = parts == 1 and not touched.reads and rng.random() < 0.4  # as a returned upload
        markers = [marker for marker, (own, *_) in self.markers.items() if own is stream]
        command = self.bench.queue(op, stream=stream, held=held or host, fails=fails, kept=kept)
        fails |= bool(touched.reads & self.abandoned)
        marker = markers[-1] if markers else None
        self.work[command] = Work(
            command, touched, ahead, marker, parts, filled, held or host, host, kept, fails
        )

    def queue(self):
        if not self.ops or self.rng.random() < 0.7:
            self.ops.append(random_operation(self.rng, self.memories))
            self.add(self.ops[-1])
        else:
            self.add(self.rng.choice(self.ops))

    def queue_run(self):
        """Enough readers or partial writers of one memory to be joined."""
        rng, whole = self.rng, self.rng.choice(self.memories)
        stream = rng.choice([None, rng.choice(self.streams)])
        read, reads = rng.choice([whole, part(whole, 1, SIZE - 1)]), rng.random() < 0.5
        for at in rng.sample(range(SIZE), rng.randint(9, 13)):
            byte = part(whole, at, at + 1)
            self.add(operation([read]) if reads else operation([], [byte]), stream=stream)
        self.add(operation([read] * rng.randrange(2), [byte] * rng.randrange(2)), stream=stream)

    def queue_graph(self):
        ops = [random_operation(self.rng, self.memories) for _ in range(3)]
        parts = self.rng.randint(2, 3)
        self.add(graph(ops + [operation()] * PART * (parts - 1)), parts)

    def gate(self):
        stream = self.rng.choice(self.streams)
        others = [work.command for work in self.unfinished() if work.command.stream is not stream]
        commands = self.pick(others) * self.rng.randrange(2)
        earlier = [marker for marker, (own, *_) in self.markers.items() if own is stream]
        self.markers[self.bench.add_marker(stream, commands)] = (stream, earlier[-1:], commands)

    def fence(self):
        stream, of_device = self.rng.choice(self.streams), self.rng.random() < 0.5
        ahead = [w.command for w in self.unfinished() if of_device or w.command.stream is stream]
        self.fences[self.bench.add_fence(stream, of_device)] = ahead

    def release(self):
        bench = self.bench
        for marker in self.pick(self.markers):
            _, earlier, commands = self.markers[marker]
            if all(command.has_ended() for command in earlier + commands):
                bench.end_marker(marker)
                del self.markers[marker]
        for work in self.pick(work for work in self.unfinished() if work.held):
            if not work.host:
                work.held = False
                bench.resolve(work.command)
            elif not work.command.pending:
                bench.end_host(work.command)
            elif bench.blocker_of(work.command) is None:
                assert all(other.command.has_ended() for other in work.ahead)
                bench.start_host(work.command)

    # Withdrawal

    def pinned(self, surely):
        """By markers. Those of a stream that was left may have let go."""
        return {
            command
            for stream, _, commands in self.markers.values()
            for command in commands
            if stream in self.streams or not surely
        }

    def is_free(self, work, pinned, but_for=()):
        if not work.is_waiting or work.command in pinned:
            return False
        return not any(work in other.ahead for other in self.unfinished() if other not in but_for)

    def withdraw(self):
        for work in self.pick(list(self.work.values())[-4:]):
            must, may = (
                self.is_free(work, self.pinned(surely)) and not work.kept
                for surely in (False, True)
            )
            went = self.bench.withdraw(work.command)
            assert must <= went <= may
            self.abandoned |= work.filled * went

    def tail(self, stream, pinned):
        tail = []
        for command, work in reversed(self.work.items()):
            if command.stream is stream and command.status != "withdrawn":
                if self.is_free(work, pinned, but_for=tail):
                    tail.append(work)
                elif not work.kept:
                    break
        return [work for work in tail if not work.kept]

    def leave(self):
        self.leaving.append(self.streams.pop(self.rng.randrange(len(self.streams))))
        self.streams.append(self.new_stream())
        self.withdraw_slice(self.leaving[-1])

    def withdraw_slice(self, stream=None):
        for leaving in [stream] if stream else self.pick(self.leaving):
            must, may = (self.tail(leaving, self.pinned(surely)) for surely in (False, True))
            before = self.unfinished()
            more = self.bench.withdraw_tail(leaving, self.rng.choice([-1, 1, 3]))
            went = [work for work in reversed(before) if work.command.has_ended()]
            assert went == may[: len(went)]
            assert more or len(went) >= len(must)
            for work in went:
                self.abandoned |= work.filled
            for work in self.unfinished():
                self.abandoned &= ~work.bytes.writes
            if not more:
                self.leaving.remove(leaving)

    # Batches

    def submit(self):
        bench = self.bench
        earlier, has_idlers = list(bench.window.batches), self.has_idlers()
        batch = bench.take()
        self.check_holds(batch)
        if batch is None:
            return
        self.used_queues.add(batch.queue)
        self.joined |= self.has_idlers()
        behind = self.behind[batch] = set()
        for other in earlier:
            if other in batch.waits_for:
                behind |= {other, *self.ahead_on_queue(other)}
            if other in batch.waits_for or other.queue == batch.queue:
                behind |= self.behind[other]
        assert all(other.queue != batch.queue for other in batch.waits_for)
        for command, level, _ in batch.entries:
            work = self.work[command]
            assert not work.held
            assert work.marker not in self.markers
            assert command.stream not in self.leaving or self.is_before_floor(work)
            least = self.least_level(work, batch)
            assert level >= least, "a barrier is missing"
            # A join in flight costs a barrier even when all that it stood for has ended.
            assert level <= max(least, has_idlers) or not self.is_exact, "a barrier is needless"
            work.places.append((batch, level))
            work.parts -= 1
            assert command.pending == (work.parts > 0)

    def has_idlers(self):
        """Whether the window holds joins, or work that fails."""
        window = self.bench.window
        return window.weight > sum(op.launches for b in window.batches for *_, op in b.entries)

    def is_before_floor(self, work):
        stream, seq = work.command.stream, work.command.seq
        return any(
            command.stream is stream and command.seq >= seq and not other.kept
            for command, other in self.work.items()
            if command.status not in ("pending", "withdrawn")
        )

    def least_level(self, work, batch):
        least, places = 0, list(work.places)
        for other in work.ahead:
            if not other.command.has_ended():
                assert other.command.status == "running"
                assert not other.host
                places += other.places
        for other, level in places:
            if other is batch:
                least = max(least, level + 1)
            elif other in self.bench.window.batches and other not in self.behind[batch]:
                assert other.queue == batch.queue, "a wait for another queue is missing"
                least = max(least, 1)
        return least

    def ahead_on_queue(self, batch):
        batches = self.bench.window.batches
        return [other for other in batches[: batches.index(batch)] if other.queue == batch.queue]

    def check_holds(self, batch):
        assert not self.bench.has_lifts
        blocked = set()
        for work in self.unfinished():
            command = work.command
            if work.held or work.marker in self.markers or blocked.intersection(work.ahead):
                blocked.add(work)
            assert (command.holds > 0) == (work in blocked)
            for other in work.ahead if command.pending else ():
                assert other.command.priority >= command.priority or not other.command.pending
            assert command.priority >= command.stream.priority
            if batch is not None and batch.entries and command.pending and work not in blocked:
                assert command.priority <= batch.entries[0][0].priority

    def retire(self):
        batches = self.bench.window.batches
        for batch in self.pick(
            batch
            for batch in batches
            if not self.ahead_on_queue(batch) and not set(batch.waits_for) & set(batches)
        ):
            self.bench.retire(batch)
        for fence, ahead in self.fences.items():
            assert fence.has_ended() == all(command.has_ended() for command in ahead)

    def refuse(self):
        def fail(command, op):
            self.work[command].fails = True
            return failure(command)

        for batch in self.pick(self.bench.window.batches if self.failure_rate else ()):
            self.bench.reject(batch, self.rng.randrange(4), self.rng.randint(1, 2), fail)
            for each in self.bench.window.batches:
                assert all(command.failure is None for command, *_ in each.entries)

    def go(self, steps=150):
        rng = self.rng
        weights = {
            self.queue: 20,
            self.queue_run: rng.choice([0, 1, 3]),
            self.queue_graph: 0.3,
            self.gate: 0.7,
            self.fence: 1,
            self.release: 5,
            self.withdraw: rng.choice([1, 6]),
            self.leave: 1.5,
            self.withdraw_slice: 4,
            self.submit: rng.choice([2, 12]),
            self.retire: rng.choice([2, 8]),
            self.refuse: 0.5,
        }
        for action in rng.choices(list(weights), list(weights.values()), k=steps):
            action()
        for _ in range(20 * len(self.work)):
            if not (self.bench.ledger.count or self.bench.window.batches):
                break
            for action in (self.withdraw_slice, self.release, self.submit, self.retire):
                action()
        assert not self.unfinished()
        assert self.bench.ledger.count == self.bench.ready == self.bench.running == 0
        assert self.bench.window.weight == 0
        assert not any(stream.count for stream in self.streams)
        assert not any(whole.memory.users for whole in self.memories)
        self.check_outcomes()

    def check_outcomes(self):
        """Failures have spread as if the work had run in the order in which it was queued."""
        spoiled = 0
        for command, work in self.work.items():
            if command.status != "withdrawn":
                fails = work.fails or bool(spoiled & work.bytes.needs)
                assert command.status == ("failed" if fails else "done")
                assert fails or work.host or not work.parts
                spoiled = spoiled | work.bytes.spoils if fails else spoiled & ~work.bytes.covers
