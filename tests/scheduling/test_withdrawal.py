"""Taking commands back, and what failed ones leave behind."""

import pytest
from aiogpu._scheduling.ranges import BLANK
from aiogpu._scheduling.work import DONE, FAILED, WITHDRAWN

from aiogpu._errors import DependencyError, Error, WithdrawnError
from tests.scheduling.bench import Bench, memory, part


def test_only_a_pending_command_that_nothing_needs_is_withdrawn():
    bench, x = Bench(), memory()
    running = bench.queue(writes=[x])
    bench.submit()
    needed, last, kept = bench.queue(writes=[x]), bench.queue(reads=[x]), bench.queue()
    kept.more().kept = True
    assert not any(bench.withdraw(command) for command in (running, needed, kept))
    assert bench.withdraw(last)
    assert bench.withdraw(needed)
    assert not bench.withdraw(needed)
    assert bench.finish() == [kept]
    assert (last.state, len(bench.ledger)) == (WITHDRAWN, 0)


def test_withdrawing_a_writer_brings_back_what_it_displaced():
    bench, x = Bench(), memory()
    writer, reader = bench.queue(writes=[part(x, 0, 10)]), bench.queue(reads=[part(x, 5, 20)])
    assert bench.withdraw(bench.queue(writes=[x]))
    after_writer = bench.queue(reads=[part(x, 0, 1)])
    after_reader = bench.queue(writes=[part(x, 15, 16)])
    free = bench.queue(writes=[part(x, 20, 100)])
    assert bench.submit() == [[writer, free], [reader, after_writer], [after_reader]]


def test_only_ranges_that_nothing_else_had_filled_are_abandoned():
    bench, x = Bench(), memory(content=BLANK)
    bench.queue(writes=[part(x, 0, 10)])
    assert bench.withdraw(bench.queue(writes=[part(x, 0, 20)]))
    bench.finish()
    readers = [bench.queue(reads=[part(x, at, at + 10)]) for at in (0, 10, 20)]
    bench.finish()
    assert [reader.state for reader in readers] == [DONE, FAILED, DONE]
    assert isinstance(readers[1].failure.error, WithdrawnError)


@pytest.mark.parametrize("since", [1, 500], ids=["listed", "pruned"])
def test_a_tail_ends_at_a_command_that_ran_out_of_turn(since):
    bench = Bench()
    early = bench.queue(held=True)
    for _ in range(since):
        bench.queue()
    late = bench.queue(held=True)
    bench.finish()
    for command in bench.tail(bench.lane):
        if not bench.withdraw(command):
            break
    assert late.state == WITHDRAWN
    assert early.state != WITHDRAWN


def test_a_failure_reaches_the_readers_of_what_it_was_to_write():
    bench, x, y = Bench(), memory(), memory()
    earlier = bench.queue(reads=[x])
    origin = bench.queue(reads=[y], writes=[part(x, 0, 10)], fails=True)
    beside = bench.queue(reads=[part(x, 10, 20), y])
    near, far = bench.queue(reads=[x], writes=[y]), bench.queue(writes=[y])
    assert bench.finish() == [earlier, beside]
    assert {command.state for command in (origin, near, far)} == {FAILED}
    first = origin.failure.error_of(bench.lane, origin.seq)
    assert (type(first), str(first)) == (Error, "on purpose")
    error = far.failure.error_of(bench.lane, far.seq)
    assert isinstance(error, DependencyError)
    assert error.__cause__ is first
    assert bench.lane.unseen() == [(origin.seq, origin.failure)]


def test_overwriting_cures_exactly_its_range():
    bench, x = Bench(), memory()
    bench.queue(writes=[x], fails=True)
    bench.queue(writes=[part(x, 10, 20)], overwrites=True)
    readers = [bench.queue(reads=[part(x, *where)]) for where in ((9, 11), (10, 20), (19, 21))]
    bench.finish()
    assert [reader.state for reader in readers] == [FAILED, DONE, FAILED]
    bench.queue(writes=[x], overwrites=True)
    bench.finish()
    assert not bench.faults.memories


def test_a_refused_command_fails_its_readers_in_the_same_batch_and_later():
    bench, x, y = Bench(), memory(), memory()
    refused, free = bench.queue(writes=[x]), bench.queue()
    reader = bench.queue(reads=[x], writes=[y])
    cure = bench.queue(writes=[x], overwrites=True)
    batch = bench.take()
    bench.reject(batch, [refused], Error("refused"))
    assert batch.runnable == [free, cure]
    bench.submitted(batch)
    of_x, of_y = bench.queue(reads=[x]), bench.queue(reads=[y])
    assert bench.finish() == [of_x]
    assert {command.state for command in (refused, reader, of_y)} == {FAILED}


def test_a_cure_in_the_batch_of_a_refused_command_holds_for_its_readers():
    bench, x = Bench(), memory()
    refused = bench.queue(writes=[x])
    cure = bench.queue(writes=[part(x, 0, 50)], overwrites=True)
    cured, beyond = bench.queue(reads=[part(x, 0, 50)]), bench.queue(reads=[part(x, 49, 51)])
    batch = bench.take()
    bench.reject(batch, [refused], Error("refused"))
    assert batch.runnable == [cure, cured]
    assert beyond.failure is refused.failure
