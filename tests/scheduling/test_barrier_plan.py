"""Random work against the definition of a barrier plan. A CPU driver would forgive a wrong one."""

import random

import pytest

from aiogpu._core.core import Planner
from aiogpu._engine.variants import combine
from tests.scheduling.bench import memory, operation, part
from tests.scheduling.oracle import SIZE, Bytes, Run, random_operation


def runs(seeds, **options):
    for seed in seeds:
        run = Run(seed, **options)
        try:
            run.go()
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        yield run


@pytest.mark.parametrize("seeds", [range(20), range(20, 40)], ids=str)
def test_barriers_stand_between_conflicts_and_nowhere_else(seeds):
    assert sum(run.joined for run in runs(seeds)) > 3


@pytest.mark.parametrize("queues", [2, 8])
def test_batches_on_several_queues_wait_for_all_that_they_conflict_with(queues):
    assert max(len(run.used_queues) for run in runs(range(20), queues=queues)) >= min(queues, 3)


@pytest.mark.parametrize("queues", [1, 3])
def test_failures_and_refusals_spread_as_if_work_ran_in_the_order_it_was_queued(queues):
    ended = runs(range(25), queues=queues, failure_rate=0.01)
    statuses = {command.status for run in ended for command in run.work}
    assert statuses == {"done", "failed", "withdrawn"}


def test_a_graph_gets_the_same_plan_and_conflicts_with_what_its_commands_do():
    for seed in range(50):
        rng = random.Random(seed)
        memories = [memory(SIZE) for _ in range(8)]
        ops = [random_operation(rng, memories) for _ in range(rng.choice([3, 70]))]
        for whole in rng.choices(memories, k=seed % 4):  # runs that are long enough to be joined
            at = rng.randrange(len(ops))
            ops[at:at] = [operation(writes=[part(whole, n, n + 1)]) for n in range(10)]
            ops[at + 10 : at + 10] = [operation(reads=[whole])] * 10
        touched = [Bytes(op, memories) for op in ops]
        planner, levels = Planner(), []
        for op, own in zip(ops, touched, strict=True):
            ahead = [
                n for n, each in zip(levels, touched, strict=False) if each.conflicts_with(own)
            ]
            levels.append(max(ahead, default=-1) + 1)
            assert planner.add(op) == levels[-1], seed
        whole = Bytes(combine(ops), memories)
        for other in (Bytes(random_operation(rng, memories), memories) for _ in range(10)):
            assert whole.conflicts_with(other) == any(map(other.conflicts_with, touched)), seed
