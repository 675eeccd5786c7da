"""How much goes to the driver at once."""

import pytest

from aiogpu._core.core import WINDOW_SECONDS, Cost, StreamState
from tests.scheduling.bench import LONG, PART, Bench, graph, memory, operation

RELAXED_SECONDS, URGENT_SECONDS, URGENT_LASTS, UNKNOWN_SECONDS = WINDOW_SECONDS
MOST_BATCHES = 40


def sizes(bench):
    """Of the batches that go out before the window is full."""
    return [sum(map(len, levels)) for levels in iter(bench.submit, None)]


def backlog(bench, count, seconds=1e-9):
    op = operation(seconds=seconds)
    return [bench.queue(op) for _ in range(count)]


def run_one(bench, seconds_each, now=0.0):
    """Returns how many commands the next batch had, and how long it was expected to take."""
    batch = bench.take()
    ops = [op for *_, op in batch.entries]
    bench.window.learn(batch, sum(map(seconds_each, ops)), now)
    bench.retire(batch)
    return len(ops), batch.seconds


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
    urgent = bench.queue(stream=StreamState(1))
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
    bench, op = Bench(10, 10), operation(weight=50)
    commands = [bench.queue(op), bench.queue(op)]
    assert sizes(bench) == [1]
    assert bench.finish() == commands[1:]


@pytest.mark.parametrize("seconds", [1e-9, 60], ids=["by count", "by time"])
def test_urgent_work_enters_a_window_that_lesser_work_has_filled(seconds):
    bench = Bench(capacity=80, batch_capacity=80)
    backlog(bench, 200, seconds)
    sizes(bench)
    urgent = bench.queue(stream=StreamState(1))
    assert bench.submit() == [[urgent]]
    assert bench.submit() is None


def test_urgent_work_takes_only_a_little_more_than_the_window():
    bench = Bench(capacity=80, batch_capacity=80)
    for priority in range(4):
        for _ in range(200):
            bench.queue(stream=StreamState(priority))
        sizes(bench)
    assert bench.window.weight == 90


def test_the_window_is_short_while_priorities_are_about():
    bench = Bench()
    backlog(bench, 1000, 0.001)
    bench.window.expect_priorities(now=0.0)
    assert run_one(bench, lambda _: 0.001)[1] <= URGENT_SECONDS + 0.001
    run_one(bench, lambda _: 0.001, now=URGENT_LASTS + 1)
    assert run_one(bench, lambda _: 0.001)[1] >= RELAXED_SECONDS


@pytest.mark.parametrize(("seconds", "settles_at"), [(1e-6, 500), (0.0051, 5), (1.0, 1)])
def test_batches_come_to_fit_the_measured_cost(seconds, settles_at):
    bench, op = Bench(500, 500), operation(cost=Cost(UNKNOWN_SECONDS))
    for _ in range(5000):
        bench.queue(op)
    batches = [run_one(bench, lambda _: seconds) for _ in range(8)]
    assert batches[-1][0] == settles_at


def test_a_surprise_is_put_down_to_the_newcomer():
    bench, known, new = Bench(), Cost(1e-4, True), Cost(UNKNOWN_SECONDS)
    bench.queue(cost=known)
    bench.queue(cost=new)
    bench.window.learn(bench.take(), 1.0 + 1e-4, 0.0)
    assert (known.seconds, new.seconds) == pytest.approx((1e-4, 1.0))


def test_a_busy_loop_does_not_pass_for_a_slow_device():
    bench, cost = Bench(), Cost(0.001, True)
    bench.queue(cost=cost)
    bench.window.learn(bench.take(), seconds=0.0, now=5.0)
    assert 0 < cost.seconds <= 0.001


def test_a_long_graph_goes_in_parts_that_urgent_work_can_come_between():
    bench, x = Bench(capacity=PART + 8, batch_capacity=PART + 8), memory()
    command = bench.queue(graph([operation(writes=[x])] * (3 * PART)))
    reader = bench.queue(reads=[x])
    assert bench.submit() == [[command]]
    assert bench.submit() is None
    assert bench.withdraw(reader)
    assert not bench.withdraw(command)
    reader, urgent = bench.queue(reads=[x]), bench.queue(stream=StreamState(1))
    assert bench.finish() == [urgent, command, command, reader]
    assert (command.status, bench.launches) == ("done", 3 * PART + 2)


def test_a_barrier_stands_between_the_parts_of_a_graph():
    bench = Bench()
    command = bench.queue(graph([operation(writes=[memory()])] * (PART + 1)))
    assert list(iter(bench.submit, None)) == [[[command]], [[], [command]]]


def test_brief_work_stays_in_one_batch_however_many_queues_there_are():
    bench = Bench(queues=4)
    backlog(bench, 100)
    assert sizes(bench) == [100]


def test_long_chains_take_a_queue_each_and_what_needs_both_waits():
    bench, x, y = Bench(queues=4), memory(), memory()
    for span in (x, y, x, y):
        bench.queue(writes=[span], seconds=LONG)
    bench.queue(reads=[x, y])
    batches = list(iter(bench.take, None))
    assert [batch.queue for batch in batches[:4]] == [0, 1, 0, 1]
    assert [batch.waits_for for batch in batches] == [[], [], [], [], [batches[3]]]


def test_brief_work_keeps_out_of_the_way_of_long_work():
    bench = Bench(queues=2)
    bench.queue(seconds=LONG)
    bench.queue()
    assert [batch.queue for batch in iter(bench.take, None)] == [0, 1]


def test_a_long_lived_stream_with_a_priority_keeps_the_window_short():
    bench = Bench()
    bench.window.expect_priorities(0.0)
    bench.queue(operation(seconds=1e-9), stream=StreamState(priority=1))
    run_one(bench, lambda op: 1e-9, now=URGENT_LASTS + 1)
    assert bench.window.budget == URGENT_SECONDS
