"""What the scheduler does and keeps grows no faster than the work. Counted, not timed."""

import gc
import sys
import weakref

import pytest

from aiogpu._core.core import READ, StreamState, outline
from tests.scheduling.bench import Bench, failure, memory, operation, part

N = 1000


def rows(x):
    return [part(x, row, row + 1) for row in range(N)]


def rows_then_reads(x):
    return [operation(writes=[row]) for row in rows(x)] + [operation([x])] * N


def reads_then_rows(x):
    return rows_then_reads(x)[::-1]


def rows_and_reads_in_turn(x):
    return [op for row in rows(x) for op in (operation(writes=[row]), operation([x]))]


def each_writes_a_row_and_reads_all(x):
    return [operation([x], [row]) for row in rows(x)]


def rows_then_reads_of_a_view(x):
    return [operation(writes=[row]) for row in rows(x)] + [operation([part(x, 1, N)])] * N


def rows_and_reads_of_all_so_far(x):
    steps = [(operation(writes=[row]), operation([part(x, 0, row.end)])) for row in rows(x)]
    return [op for step in steps for op in step]


def reads_of_rows_and_of_all(x):
    return [operation(writes=[x]), *(operation([row, x]) for row in rows(x)), operation([], [x])]


@pytest.mark.parametrize(
    "pattern",
    [
        rows_then_reads,
        reads_then_rows,
        rows_and_reads_in_turn,
        each_writes_a_row_and_reads_all,
        rows_then_reads_of_a_view,
        reads_of_rows_and_of_all,
    ],
)
def test_each_command_has_a_few_dependencies_on_average(pattern):
    bench, ops = Bench(), pattern(memory(N))
    commands = [bench.queue(op) for op in ops * 2]
    assert sum(command.dependants for command in commands) <= 4 * len(commands)
    assert bench.ready <= len(commands) + 4  # the others are joins
    assert len(bench.finish()) == len(commands)


def test_a_buffers_fence_does_not_follow_each_rows_reader_again():
    bench, x, commands = Bench(), memory(N), []
    for row in rows(x):
        commands += [bench.queue(reads=[row]), bench.queue(outline("", "fence", [(*x, READ)]))]
    assert sum(command.dependants for command in commands) <= 2 * N


def test_a_view_that_grows_does_not_follow_each_row_again():
    bench, ops = Bench(), rows_and_reads_of_all_so_far(memory(N))
    commands = [bench.queue(op) for op in ops]
    assert sum(command.dependants for command in commands) <= 10 * N
    assert sorted(bench.finish(), key=lambda command: command.seq) == commands


def test_a_line_of_joins_goes_with_the_last_reader_that_needed_it():
    bench, x, readers = Bench(), memory(N), []
    for row in range(x.end):
        bench.queue(writes=[part(x, row, row + 1)])
        readers.append(bench.queue(reads=[part(x, 0, row + 1)]))
    assert all(bench.withdraw(reader) for reader in readers[:-1])
    assert bench.withdraw(readers[-1])
    assert bench.ready == x.end


def blocks_left_by(step):
    """How many more of Python's allocations there are after many steps than after a few."""
    counts = []
    for steps in (range(N), range(N, 4 * N)):
        for index in steps:
            step(index)
        gc.collect()
        counts.append(sys.getallocatedblocks())
    return counts[1] - counts[0]


@pytest.mark.parametrize("access", ["reads", "writes"])
@pytest.mark.parametrize("span", ["whole", "same part", "new part"])
def test_ended_commands_do_not_pile_up_behind_a_held_one(access, span):
    bench, x = Bench(), memory(5 * N)
    bench.queue(reads=[part(x, 5 * N - 1, 5 * N)], held=True)
    if (access, span) == ("writes", "whole"):
        x = part(x, 0, 4 * N)

    def step(index):
        spans = {"whole": x, "same part": part(x, 0, 9), "new part": part(x, index, index + 1)}
        bench.queue(**{access: [spans[span]]})
        assert len(bench.finish()) == 1

    assert blocks_left_by(step) < 300
    assert bench.ledger.count == bench.stream.count == 1


def test_a_long_history_is_freed_as_its_work_ends_and_not_all_by_the_last():
    bench, x = Bench(), memory(N + 1)
    last = bench.queue(writes=[part(x, N, N + 1)], held=True)
    for op in rows_and_reads_of_all_so_far(x):
        bench.queue(op)
    del op
    bench.finish()
    before = sys.getallocatedblocks()
    bench.resolve(last)
    assert bench.finish() == [last]
    assert before - sys.getallocatedblocks() < N


def test_ever_higher_priorities_leave_nothing_behind():
    bench = Bench()

    def step(index):
        bench.queue(stream=StreamState(index))
        assert len(bench.finish()) == 1

    assert blocks_left_by(step) < 300


@pytest.mark.parametrize("fails", [False, True])
def test_a_stream_that_ends_with_a_marker_is_freed(fails):
    bench, stream = Bench(), StreamState()
    bench.end_marker(bench.add_marker(stream, []), failure(None) if fails else None)
    alive = weakref.ref(stream)
    del stream
    assert alive() is None


def test_a_scheduler_that_is_dropped_with_work_frees_its_streams():
    bench, x = Bench(), memory(N)
    for op in rows_then_reads(x):
        bench.queue(op)
    bench.take()
    bench.add_marker(bench.stream, [bench.queue()])
    bench.queue(writes=[x])
    bench.add_fence(bench.stream)
    alive = weakref.ref(bench.stream)
    del bench
    gc.collect()
    assert alive() is None


def slices_of(bench, most):
    count = 1
    while bench.withdraw_tail(bench.stream, most):
        count += 1
    return count


def test_kept_writes_behind_a_gate_are_let_go_in_slices_and_each_only_once():
    bench = Bench()
    marker = bench.add_marker(bench.stream, [])
    for row in rows(memory(N)):
        bench.queue(writes=[row], kept=True)
    assert bench.withdraw_tail(bench.stream, 100)
    assert marker.dependants == N - 100
    assert slices_of(bench, 100) == 10
    assert marker.dependants == 0


def test_slices_grow_when_each_must_take_out_the_same_kept_writes_again():
    bench, op = Bench(), operation(writes=[memory()])
    commands = [bench.queue(op, kept=index % 2) for index in range(4 * N)]
    assert 3 < slices_of(bench, 10) < 20
    assert bench.finish() == commands[1::2]
