"""How much goes to the driver at once."""

import pytest
from aiogpu._scheduling.ledger import Lane
from aiogpu._scheduling.window import (
    MOST_BATCHES,
    RELAXED_SECONDS,
    UNKNOWN_SECONDS,
    URGENT_LASTS,
    URGENT_SECONDS,
)
from aiogpu._scheduling.work import DONE, Cost

from tests.scheduling.bench import Bench, memory, operation


def sizes(bench):
    """Of the batches that go out before the window is full."""
    return [sum(map(len, levels)) for levels in iter(bench.submit, None)]


def backlog(bench, count, seconds=1e-9):
    op = operation(seconds=seconds)
    return [bench.queue(op) for _ in range(count)]


def run_one(bench, seconds_each, now=0.0):
    batch = bench.take()
    seconds = sum(seconds_each(command.op) for command in batch.runnable)
    bench.submitted(batch)
    bench.window.learn(batch, seconds, seconds, now)
    bench.retire(batch)
    return batch


def test_the_window_holds_a_count_and_the_rest_stays_withdrawable():
    bench = Bench(capacity=25, batch_capacity=10)
    commands = backlog(bench, 100)
    assert sizes(bench) == [10, 10, 5]
    assert not bench.withdraw(commands[24])
    assert bench.withdraw(commands[25])
    bench.retire_oldest()
    assert sizes(bench) == [10]
    assert bench.finish() == commands[36:]


def test_work_that_trickles_in_behind_many_batches_gathers_into_one():
    bench = Bench()
    for _ in range(MOST_BATCHES + 10):
        backlog(bench, 1)
        bench.submit()
    assert len(bench.window.batches) == MOST_BATCHES
    urgent = bench.queue(lane=Lane(1))
    assert bench.submit() == [[urgent]]
    bench.retire_oldest()
    bench.retire_oldest()
    assert sizes(bench) == [10]


def test_the_window_holds_a_span_of_device_time():
    bench = Bench()
    backlog(bench, 100, RELAXED_SECONDS / 10)
    assert 10 <= sum(sizes(bench)) <= 17


def test_one_slow_command_stands_behind_another_and_no_more():
    bench = Bench()
    backlog(bench, 10, seconds=60)
    assert sizes(bench) == [1, 1]


def test_a_command_heavier_than_the_window_still_goes():
    bench, op = Bench(10, 10), operation()
    op.weight = 50
    commands = [bench.queue(op), bench.queue(op)]
    assert sizes(bench) == [1]
    assert bench.finish() == commands[1:]


@pytest.mark.parametrize("seconds", [1e-9, 60], ids=["by count", "by time"])
def test_urgent_work_enters_a_window_that_lesser_work_has_filled(seconds):
    bench = Bench(capacity=80, batch_capacity=80)
    backlog(bench, 200, seconds)
    sizes(bench)
    urgent = bench.queue(lane=Lane(1))
    assert bench.submit() == [[urgent]]
    assert bench.submit() is None


def test_urgent_work_takes_only_a_little_more_than_the_window():
    bench = Bench(capacity=80, batch_capacity=80)
    for priority in range(4):
        for _ in range(200):
            bench.queue(lane=Lane(priority))
        sizes(bench)
    assert bench.window.weight == 90


def test_the_window_is_short_while_priorities_are_about():
    bench = Bench()
    backlog(bench, 1000, 0.001)
    bench.window.expect_priorities(now=0.0)
    assert run_one(bench, lambda _: 0.001).seconds <= URGENT_SECONDS + 0.001
    run_one(bench, lambda _: 0.001, now=URGENT_LASTS + 1)
    assert run_one(bench, lambda _: 0.001).seconds >= RELAXED_SECONDS


@pytest.mark.parametrize(("seconds", "settles_at"), [(1e-6, 500), (0.0051, 5), (1.0, 1)])
def test_batches_come_to_fit_the_measured_cost(seconds, settles_at):
    bench, op = Bench(500, 500), operation()
    op.cost = Cost(UNKNOWN_SECONDS)
    for _ in range(5000):
        bench.queue(op)
    batches = [run_one(bench, lambda _: seconds) for _ in range(8)]
    assert len(batches[-1].commands) == settles_at


def test_a_surprise_is_put_down_to_the_newcomer():
    bench, known, new = Bench(), operation(seconds=1e-4), operation()
    new.cost = Cost(UNKNOWN_SECONDS)
    bench.queue(known)
    bench.queue(new)
    run_one(bench, lambda op: 1.0 if op is new else 1e-4)
    assert (known.cost.seconds, new.cost.seconds) == pytest.approx((1e-4, 1.0))


def test_a_busy_loop_does_not_pass_for_a_slow_device():
    bench = Bench()
    (command,) = backlog(bench, 1, 0.001)
    bench.window.learn(bench.take(), seconds=0.0, at_most=5.0, now=5.0)
    assert command.op.cost.seconds <= 0.001


def test_a_long_command_goes_in_parts_that_urgent_work_can_come_between():
    bench, x = Bench(capacity=16, batch_capacity=16), memory()
    long = operation(writes=[x])
    long.parts = [operation() for _ in range(3)]
    for each in long.parts:
        each.weight = 10
    command, reader = bench.queue(long), bench.queue(reads=[x])
    ((first,),) = bench.submit()
    assert bench.submit() is None
    assert bench.withdraw(reader)
    assert not bench.withdraw(command)
    reader, urgent = bench.queue(reads=[x]), bench.queue(lane=Lane(1))
    ran = [first, *bench.finish()]
    assert ran[1] is urgent
    assert [ran[index].op for index in (0, 2, 3)] == long.parts
    assert min(ran[2].level, ran[3].level) >= 1  # a barrier after the part before
    assert ran[4:] == [reader]
    assert command.state == DONE


def test_a_long_lived_stream_with_a_priority_keeps_the_window_short():
    bench = Bench()
    bench.window.expect_priorities(0.0)
    bench.queue(operation(seconds=1e-9), lane=Lane(priority=1))
    run_one(bench, lambda op: 1e-9, now=URGENT_LASTS + 1)
    assert bench.window.budget == URGENT_SECONDS
