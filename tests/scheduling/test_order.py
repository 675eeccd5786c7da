"""Dependencies, holds, priorities and fences, one rule at a time."""

import pytest
from aiogpu._scheduling.ledger import Lane
from aiogpu._scheduling.work import DONE, PENDING, RUNNING

from tests.scheduling.bench import Bench, memory, operation, part


@pytest.mark.parametrize("first", ["reads", "writes"])
@pytest.mark.parametrize("second", ["reads", "writes"])
@pytest.mark.parametrize(
    ("start", "end", "overlaps"),
    [
        (0, 100, True),
        (0, 11, True),
        (19, 30, True),
        (0, 10, False),
        (20, 30, False),
        (15, 15, False),
    ],
)
def test_a_barrier_needs_an_overlap_and_a_writer(first, second, start, end, overlaps):
    bench, x = Bench(), memory()
    a = bench.queue(**{first: [part(x, 10, 20)]})
    b = bench.queue(**{second: [part(x, start, end)]})
    assert bench.submit() == ([[a], [b]] if overlaps and "writes" in (first, second) else [[a, b]])


def test_chains_of_all_streams_share_a_batch_and_its_barriers():
    bench, weights = Bench(), memory()
    chains = [
        [bench.queue(reads=[weights], writes=[x], lane=lane) for _ in range(3)]
        for x, lane in [(memory(), Lane()) for _ in range(200)]
    ]
    assert bench.submit() == [list(level) for level in zip(*chains, strict=True)]


def test_a_command_does_not_depend_on_itself():
    bench, x = Bench(), memory()
    command = bench.queue(reads=[x, part(x, 1, 5)], writes=[part(x, 0, 9), x, x])
    assert bench.submit() == [[command]]


def test_a_writer_follows_every_reader_however_many():
    bench, x = Bench(), memory()
    first = bench.queue(reads=[x], held=True)
    for _ in range(500):
        bench.queue(reads=[x])
        bench.finish()
    writer = bench.queue(writes=[x])
    assert bench.finish() == []
    bench.lift(first)
    assert bench.submit() == [[first], [writer]]


def test_work_in_flight_needs_a_barrier_and_retired_work_does_not():
    bench, x = Bench(), memory()
    for _ in range(3):
        bench.queue(writes=[x])
    bench.submit()
    reader, free = bench.queue(reads=[x]), bench.queue(writes=[memory()])
    assert bench.submit() == [[free], [reader]]
    bench.retire_oldest()
    another = bench.queue(reads=[x])
    assert bench.submit() == [[another]]


def test_a_held_command_holds_only_what_depends_on_it():
    bench, x, y = Bench(), memory(), memory()
    held = bench.queue(writes=[x], held=True)
    near, far = bench.queue(reads=[x], writes=[y]), bench.queue(reads=[y], held=True)
    free = bench.queue(writes=[memory()])
    bench.lift(far)
    assert bench.finish() == [free]
    bench.lift(held)
    assert bench.submit() == [[held], [near], [far]]


def test_a_long_held_chain_is_let_go_in_slices():
    bench, x = Bench(10**6, 10**6), memory()
    op = operation(writes=[x])
    chain = [bench.queue(op, held=not index) for index in range(10_000)]
    bench.lift(chain[0])
    first = [command for (command,) in bench.submit()]
    assert 0 < len(first) < len(chain)
    assert first + bench.finish() == chain


def test_a_host_command_holds_its_dependants_until_it_ends():
    bench, x = Bench(), memory()
    before, host = bench.queue(writes=[x]), bench.queue(writes=[x], held=True)
    after = bench.queue(reads=[x])
    assert bench.finish() == [before]
    bench.end_host(host)
    assert bench.submit() == [[after]]


def test_a_marker_holds_the_later_work_of_its_lane():
    bench, lane = Bench(), Lane()
    earlier, marker = bench.queue(lane=lane), bench.add_marker(lane, [])
    later, elsewhere = bench.queue(lane=lane), bench.queue()
    assert bench.finish() == [earlier, elsewhere]
    bench.end_marker(marker)
    last = bench.queue(lane=lane)
    assert set(bench.finish()) == {later, last}


def test_higher_priority_goes_first():
    bench = Bench()
    commands = {priority: bench.queue(lane=Lane(priority)) for priority in (0, -1, 5, 2)}
    assert bench.finish() == [commands[priority] for priority in (5, 2, 0, -1)]


def test_what_urgent_work_needs_inherits_its_priority_and_runs_once():
    bench, x, y = Bench(), memory(), memory()
    idle = bench.queue()
    far, near = bench.queue(writes=[x]), bench.queue(reads=[x], writes=[y])
    middling = bench.queue(lane=Lane(1))
    urgent = bench.queue(reads=[y], lane=Lane(2))
    assert bench.finish() == [far, near, urgent, middling, idle]


def test_priority_is_inherited_through_holds_and_markers():
    bench, x, lane = Bench(), memory(), Lane(1)
    idle, far = bench.queue(), bench.queue(writes=[x])
    held = bench.queue(reads=[x], held=True)
    bench.add_marker(lane, [held])
    bench.lift(held)
    assert bench.finish() == [far, held, idle]


def test_a_long_chain_inherits_priority_without_recursion():
    bench, op = Bench(), operation(writes=[memory()])
    idle, chain = bench.queue(), [bench.queue(op) for _ in range(5000)]
    chain.append(bench.queue(op, lane=Lane(1)))
    assert bench.finish() == [*chain, idle]


def test_a_fence_ends_with_the_work_ahead_of_it_in_its_ledger():
    bench, lane = Bench(), Lane()
    assert bench.add_fence(lane, bench.ledger).state == DONE
    held, own = bench.queue(held=True), bench.queue(lane=lane)
    of_lane, of_all = bench.add_fence(lane, lane), bench.add_fence(lane, bench.ledger)
    bench.queue(lane=lane, held=True)
    bench.submit()
    assert (own.state, of_lane.state) == (RUNNING, PENDING)
    bench.finish()
    assert (of_lane.state, of_all.state) == (DONE, PENDING)
    bench.lift(held)
    bench.finish()
    assert of_all.state == DONE


def test_ended_commands_do_not_pile_up_behind_a_held_one():
    bench, x = Bench(), memory()
    bench.queue(reads=[x], held=True)
    for _ in range(2000):
        bench.queue(reads=[x])
        bench.finish()
    assert len(bench.ledger) == len(bench.lane) == 1
    assert len(bench.ledger.commands) < 200
    assert len(x.memory.whole.readers) < 200


@pytest.mark.parametrize("settled", [False, True])
def test_dropped_memory_is_freed_when_its_last_user_ends(settled):
    bench, x, unused = Bench(), memory(), memory()
    op = operation(writes=[x])
    op.settled = settled
    bench.queue(op)
    bench.submit()
    bench.drop(x.memory)
    bench.drop(unused.memory)
    assert bench.freed == [unused.memory]
    bench.finish()
    assert bench.freed == [unused.memory, x.memory]


def test_a_command_that_went_untracked_is_still_followed():
    bench, x = Bench(), memory()
    op = operation(writes=[x])
    op.settled = True
    first, second, reader = bench.queue(op), bench.queue(op), bench.queue(reads=[x])
    assert bench.submit() == [[first], [second], [reader]]
    bench.finish()
    assert x.memory.users == 0
