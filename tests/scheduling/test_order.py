"""Dependencies, holds, priorities and fences, one rule at a time."""

import pytest

from aiogpu._core.core import StreamState
from tests.scheduling.bench import Bench, failure, memory, operation, part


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
        [bench.queue(reads=[weights], writes=[x], stream=stream) for _ in range(3)]
        for x, stream in [(memory(), StreamState()) for _ in range(200)]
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
    bench.resolve(first)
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
    bench.resolve(far)
    assert bench.finish() == [free]
    bench.resolve(held)
    assert bench.submit() == [[held], [near], [far]]


def test_a_long_held_chain_is_let_go_in_slices():
    bench, x = Bench(10**6, 10**6), memory()
    op = operation(writes=[x])
    chain = [bench.queue(op, held=not index) for index in range(10_000)]
    bench.resolve(chain[0])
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


def test_a_marker_holds_the_later_work_of_its_stream():
    bench, stream = Bench(), StreamState()
    earlier, marker = bench.queue(stream=stream), bench.add_marker(stream, [])
    later, elsewhere = bench.queue(stream=stream), bench.queue()
    assert bench.finish() == [earlier, elsewhere]
    bench.end_marker(marker)
    last = bench.queue(stream=stream)
    assert set(bench.finish()) == {later, last}


def test_higher_priority_goes_first():
    bench = Bench()
    commands = {priority: bench.queue(stream=StreamState(priority)) for priority in (0, -1, 5, 2)}
    assert bench.finish() == [commands[priority] for priority in (5, 2, 0, -1)]


def test_what_urgent_work_needs_inherits_its_priority_and_runs_once():
    bench, x, y = Bench(), memory(), memory()
    idle = bench.queue()
    far, near = bench.queue(writes=[x]), bench.queue(reads=[x], writes=[y])
    middling = bench.queue(stream=StreamState(1))
    urgent = bench.queue(reads=[y], stream=StreamState(2))
    assert bench.finish() == [far, near, urgent, middling, idle]


def test_priority_is_inherited_through_holds_and_markers():
    bench, x, stream = Bench(), memory(), StreamState(1)
    idle, far = bench.queue(), bench.queue(writes=[x])
    held = bench.queue(reads=[x], held=True)
    bench.add_marker(stream, [held])
    bench.resolve(held)
    assert bench.finish() == [far, held, idle]


def test_a_long_chain_inherits_priority_without_recursion():
    bench, op = Bench(), operation(writes=[memory()])
    idle, chain = bench.queue(), [bench.queue(op) for _ in range(5000)]
    chain.append(bench.queue(op, stream=StreamState(1)))
    assert bench.finish() == [*chain, idle]


def test_a_fence_ends_with_the_work_ahead_of_it_in_its_ledger():
    bench, stream = Bench(), StreamState()
    assert bench.add_fence(stream, True).status == "done"
    held, own = bench.queue(held=True), bench.queue(stream=stream)
    of_stream, of_all = bench.add_fence(stream), bench.add_fence(stream, True)
    bench.queue(stream=stream, held=True)
    bench.submit()
    assert (own.status, of_stream.status) == ("running", "pending")
    bench.finish()
    assert (of_stream.status, of_all.status) == ("done", "pending")
    bench.resolve(held)
    bench.finish()
    assert of_all.status == "done"


def test_what_a_fence_waits_for_inherits_the_priority_of_work_behind_it():
    bench, stream = Bench(), StreamState()
    idle, ahead = bench.queue(), bench.queue(stream=stream)
    fence, later = bench.add_fence(stream), bench.queue(stream=stream)
    bench.add_marker(StreamState(1), [fence])
    assert bench.finish() == [ahead, idle, later]


def test_a_failed_marker_fails_the_work_behind_it_then_and_later():
    bench = Bench()
    marker, behind = bench.add_marker(bench.stream, []), bench.queue()
    bench.end_marker(marker, failure(None))
    later = bench.queue()
    assert bench.finish() == []
    assert behind.failure is later.failure is marker.failure


def test_any_number_of_priorities_on_one_buffer_run_in_order():
    bench, op = Bench(), operation(writes=[memory()])
    chain = [bench.queue(op, stream=StreamState(priority)) for priority in range(5000)]
    assert bench.finish() == chain


def test_a_command_that_reads_a_buffer_and_writes_one_of_many_rows_does_not_wait_for_itself():
    bench, x = Bench(), memory()
    rows = [bench.queue(writes=[part(x, row, row + 1)]) for row in range(1, 20)]
    both = bench.queue(reads=[x], writes=[part(x, 0, 1)])
    assert both.dependants == 0
    assert bench.submit() == [rows, [both]]
