"""Random work against the definition of a barrier plan. A CPU driver would forgive a wrong one."""

import random

import pytest
from aiogpu._scheduling.ledger import Lane
from aiogpu._scheduling.plan import arrange, combine
from aiogpu._scheduling.work import DONE, FAILED, PENDING, RUNNING, WITHDRAWN

from tests.scheduling.bench import Bench, conflict, memory, operation, part

SIZE = 8


def random_operation(rng, memories):
    def spans(count):
        wholes = rng.choices(memories, k=count)
        return [
            part(whole, *sorted(rng.choices(range(SIZE + 1), k=2))) if rng.randrange(3) else whole
            for whole in wholes
        ]

    op = operation(spans(rng.randrange(3)), spans(rng.randrange(3)), overwrites=rng.random() < 0.4)
    op.settled = rng.random() < 0.2
    return op


class Run:
    """Keeps its own account of what conflicts, and checks each batch against that."""

    def __init__(self, seed, failure_rate):
        self.rng = rng = random.Random(seed)
        self.bench = Bench(rng.choice([8, 1000]), rng.choice([3, 1000]))
        self.failure_rate = failure_rate
        self.memories = [memory(SIZE) for _ in range(rng.randint(1, 5))]
        self.lanes = [Lane(rng.randrange(3)) for _ in range(4)]
        self.ops = {}  # of each command, in the order of queueing
        self.ahead = {}  # for each command, the unfinished ones that it conflicted with
        self.origins = set()
        self.kept = set()
        self.releases = []

    def queue(self):
        rng, bench = self.rng, self.bench
        again = self.ops and rng.random() < 0.3
        op = rng.choice(list(self.ops.values())) if again else random_operation(rng, self.memories)
        held, fails = rng.random() < 0.1, rng.random() < self.failure_rate
        command = bench.queue(op, lane=rng.choice(self.lanes), held=held, fails=fails)
        self.ahead[command] = [c for c in self.ops if c.state < DONE and conflict(self.ops[c], op)]
        self.ops[command] = op
        if not op.reads and rng.random() < 0.5:  # as an upload that has returned
            command.more().kept = True
            self.kept.add(command)
        if fails:
            self.origins.add(command)
        if held:
            self.releases.append(lambda: bench.lift(command))
        for other in self.ahead[command]:
            assert other.state != PENDING or other.priority >= command.lane.priority

    def gate(self):
        lane = self.rng.choice(self.lanes)
        if lane.marker is None:
            marker = self.bench.add_marker(lane, [])
            self.releases.append(lambda: self.bench.end_marker(marker))

    def release(self):
        if self.releases:
            self.releases.pop(self.rng.randrange(len(self.releases)))()

    def withdraw(self):
        for command in self.rng.sample(list(self.ops)[-4:], min(len(self.ops), 2)):
            expected = self.is_free(command) and command not in self.kept
            assert self.bench.withdraw(command) == expected

    def abandon(self):
        lane, tail = self.rng.choice(self.lanes), set()
        left = [c for c in self.ops if c.lane is lane and c.state != WITHDRAWN]
        for command in reversed(left):
            if self.is_free(command, but_for=tail):
                tail.add(command)
            elif command not in self.kept:
                break
        self.bench.withdraw_all(self.bench.tail(lane))
        assert {command for command in left if command.state == WITHDRAWN} == tail - self.kept

    def is_free(self, command, but_for=()):
        others = (c for c in self.ops if c.state < DONE and c not in but_for)
        return command.state == PENDING and not any(command in self.ahead[c] for c in others)

    def submit(self):
        levels = self.bench.submit()
        level_of = {command: n for n, level in enumerate(levels or ()) for command in level}
        for command, level in level_of.items():
            ahead = [other for other in self.ahead[command] if other.state < DONE]
            assert all(other.state == RUNNING for other in ahead)
            # What is in flight counts as level 0. What fails runs as nothing, but takes a level.
            least = max((level_of.get(c, 0) + 1 for c in ahead if c.failure is None), default=0)
            assert level >= least, "a barrier is missing"
            assert level == least or self.failure_rate, "a barrier is needless"

    def retire(self):
        if self.bench.window.batches:
            self.bench.retire_oldest()

    def go(self):
        actions = [self.release, self.withdraw, self.submit, self.retire, self.abandon]
        for action in self.rng.choices(
            [self.queue, self.gate, *actions], [20, 1, 3, 3, 3, 3, 2], k=200
        ):
            action()
        while self.releases:
            self.release()
        for _ in self.ops:
            self.submit()
            self.retire()
        assert not self.bench.ledger.commands
        assert not any(self.lanes)
        assert not any(whole.memory.users for whole in self.memories)


@pytest.mark.parametrize(
    "seeds", [range(start, start + 25) for start in range(0, 100, 25)], ids=str
)
def test_barriers_stand_between_conflicts_and_nowhere_else(seeds):
    for seed in seeds:
        run = Run(seed, failure_rate=0)
        run.go()
        assert {command.state for command in run.ops} <= {DONE, WITHDRAWN}, seed


def test_failures_spread_as_if_work_ran_in_the_order_it_was_queued():
    def bytes_of(spans):
        return {(span.memory, byte) for span in spans for byte in range(span.start, span.end)}

    for seed in range(50):
        run, spoiled = Run(seed, failure_rate=0.03), set()
        run.go()
        for command, op in run.ops.items():
            if command.state == WITHDRAWN:
                continue
            fails = command in run.origins or bool(spoiled & bytes_of(op.inputs))
            assert command.state == (FAILED if fails else DONE), seed
            spoiled = spoiled | bytes_of(op.writes) if fails else spoiled - bytes_of(op.covers)


def test_a_graph_gets_the_same_plan_and_conflicts_with_what_its_commands_do():
    for seed in range(50):
        rng = random.Random(seed)
        memories = [memory(SIZE) for _ in range(8)]
        ops = [random_operation(rng, memories) for _ in range(rng.choice([3, 70]))]
        arranging = arrange([(op, bytes([index])) for index, op in enumerate(ops)])
        with pytest.raises(StopIteration) as end:
            while True:
                next(arranging)
        levels = []
        for op in ops:
            ahead = [n for n, other in zip(levels, ops, strict=False) if conflict(other, op)]
            levels.append(max(ahead, default=-1) + 1)
        planned = [(command.level, command.data[0]) for command in end.value.value]
        assert planned == sorted((level, index) for index, level in enumerate(levels)), seed
        whole = combine("graph", ops)
        for other in (random_operation(rng, memories) for _ in range(10)):
            assert conflict(whole, other) == any(conflict(op, other) for op in ops), seed
