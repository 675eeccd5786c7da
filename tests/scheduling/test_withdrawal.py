"""Taking commands back, and what failed ones leave behind."""

import pytest

from aiogpu._core.core import StreamState
from aiogpu._engine.failures import unseen_in
from aiogpu._errors import DependencyError, Error, WithdrawnError
from tests.scheduling.bench import Bench, failure, levels_of, memory, part


def test_only_a_pending_command_that_nothing_needs_is_withdrawn():
    bench, x = Bench(), memory()
    running = bench.queue(writes=[x])
    bench.submit()
    needed, last, kept = bench.queue(writes=[x]), bench.queue(reads=[x]), bench.queue()
    bench.keep(kept)
    assert not any(bench.withdraw(command) for command in (running, needed, kept))
    assert bench.withdraw(last)
    assert bench.withdraw(needed)
    assert not bench.withdraw(needed)
    assert bench.finish() == [kept]
    assert (last.status, bench.ledger.count) == ("withdrawn", 0)


def test_withdrawing_a_writer_brings_back_what_it_displaced():
    bench, x = Bench(), memory()
    writer, reader = bench.queue(writes=[part(x, 0, 10)]), bench.queue(reads=[part(x, 5, 20)])
    assert bench.withdraw(bench.queue(writes=[x]))
    after_writer = bench.queue(reads=[part(x, 0, 1)])
    after_reader = bench.queue(writes=[part(x, 15, 16)])
    free = bench.queue(writes=[part(x, 20, 100)])
    assert bench.submit() == [[writer, free], [reader, after_writer], [after_reader]]


def test_only_ranges_that_nothing_else_had_filled_are_abandoned():
    bench, x = Bench(), memory(blank=True)
    bench.queue(writes=[part(x, 0, 10)])
    assert bench.withdraw(bench.queue(writes=[part(x, 0, 20)]))
    bench.finish()
    readers = [bench.queue(reads=[part(x, at, at + 10)]) for at in (0, 10, 20)]
    bench.finish()
    assert [reader.status for reader in readers] == ["done", "failed", "done"]
    assert isinstance(readers[1].failure.error, WithdrawnError)


def test_a_tail_ends_at_a_command_that_ran_out_of_turn():
    bench = Bench()
    early, _, late = bench.queue(held=True), bench.queue(), bench.queue(held=True)
    bench.finish()
    assert not bench.withdraw_tail(bench.stream, -1)
    assert (early.status, late.status) == ("pending", "withdrawn")


def test_none_of_a_tail_starts_between_its_slices():
    bench = Bench()
    tail = [bench.queue() for _ in range(25)]
    for left in (15, 5):
        assert bench.withdraw_tail(bench.stream, 10)
        assert bench.submit() is None
        assert [command for command in tail if command.pending] == tail[:left]
    assert not bench.withdraw_tail(bench.stream, 10)
    assert bench.stream.count == 0


def test_a_tail_goes_past_the_markers_that_wait_for_its_own_work():
    bench, tail = Bench(), []
    for _ in range(3):
        tail.append(bench.queue())
        bench.add_marker(bench.stream, tail[-1:])
    assert not bench.withdraw(tail[-1])
    bench.withdraw_tail(bench.stream, -1)
    assert {command.status for command in tail} == {"withdrawn"}


def test_a_kept_write_outlives_its_tail_and_follows_what_is_left():
    bench, x = Bench(), memory()
    other = bench.queue(reads=[x], stream=StreamState(), held=True)
    gone, kept = bench.queue(writes=[x]), bench.queue(writes=[x], kept=True)
    bench.withdraw_tail(bench.stream, -1)
    assert gone.status == "withdrawn"
    assert bench.finish() == []
    bench.resolve(other)
    assert bench.submit() == [[other], [kept]]


def test_a_kept_write_stands_behind_the_join_that_it_gets_when_it_is_put_back():
    bench, x = Bench(), memory()
    readers = [bench.queue(reads=[x], stream=StreamState()) for _ in range(20)]
    bench.queue(writes=[x])
    kept = bench.queue(writes=[part(x, 0, 1)], kept=True)
    bench.withdraw_tail(bench.stream, -1)
    assert bench.submit() == [readers, [kept]]


def test_a_join_goes_with_the_last_command_that_needed_it():
    bench, x = Bench(), memory()
    rows = [bench.queue(writes=[part(x, row, row + 1)]) for row in range(20)]
    first, second = bench.queue(reads=[x]), bench.queue(reads=[x])
    assert bench.withdraw(first)
    assert not bench.withdraw(rows[0])
    assert bench.withdraw(second)
    assert all(bench.withdraw(row) for row in rows)
    assert bench.ready == 0


def test_a_failure_reaches_the_readers_of_what_it_was_to_write():
    bench, x, y = Bench(), memory(), memory()
    earlier = bench.queue(reads=[x])
    origin = bench.queue(reads=[y], writes=[part(x, 0, 10)], fails=True)
    beside = bench.queue(reads=[part(x, 10, 20), y])
    near, far = bench.queue(reads=[x], writes=[y]), bench.queue(writes=[y])
    assert bench.finish() == [earlier, beside]
    assert {command.status for command in (origin, near, far)} == {"failed"}
    first = origin.failure.error_of(bench.stream, origin.seq)
    assert (type(first), str(first)) == (Error, "on purpose")
    error = far.failure.error_of(bench.stream, far.seq)
    assert isinstance(error, DependencyError)
    assert error.__cause__ is first
    assert unseen_in(bench.stream) == [(origin.seq, origin.failure)]


def test_overwriting_cures_exactly_its_range():
    bench, x = Bench(), memory()
    bench.queue(writes=[x], fails=True)
    bench.queue(writes=[part(x, 10, 20)], overwrites=True)
    readers = [bench.queue(reads=[part(x, *where)]) for where in ((9, 11), (10, 20), (19, 21))]
    bench.finish()
    assert [reader.status for reader in readers] == ["failed", "done", "failed"]
    bench.queue(writes=[x], overwrites=True)
    reader = bench.queue(reads=[x])
    bench.finish()
    assert reader.succeeded


def test_a_refused_command_fails_its_readers_in_the_same_batch_and_later():
    bench, x, y = Bench(), memory(), memory()
    refused, free = bench.queue(writes=[x]), bench.queue()
    reader = bench.queue(reads=[x], writes=[y])
    cure = bench.queue(writes=[x], overwrites=True)
    batch = bench.take()
    bench.reject(batch, 0, 1, failure)
    assert levels_of(batch) == [[free], [], [cure]]
    of_x, of_y = bench.queue(reads=[x]), bench.queue(reads=[y])
    assert bench.finish() == [of_x]
    assert {command.status for command in (refused, reader, of_y)} == {"failed"}


def test_a_cure_in_the_batch_of_a_refused_command_holds_for_its_readers():
    bench, x = Bench(), memory()
    refused = bench.queue(writes=[x])
    cure = bench.queue(writes=[part(x, 0, 50)], overwrites=True)
    cured, beyond = bench.queue(reads=[part(x, 0, 50)]), bench.queue(reads=[part(x, 49, 51)])
    batch = bench.take()
    bench.reject(batch, 0, 1, failure)
    assert levels_of(batch) == [[], [cure], [cured]]
    assert beyond.failure is refused.failure
