"""What the builder promises the runtime, where the public interface can't show it."""

import queue
import threading

import pytest

from aiogpu._backends.discovery import select
from aiogpu._building.builder import Builder
from aiogpu._building.failures import merge_logs
from aiogpu._building.opencl_tasks import _definitions
from aiogpu._building.request import Settings, Source
from aiogpu._errors import BuildError, ClosedError, OutOfMemoryError, WithdrawnError
from tests.building.faults import PATIENCE, eventually, fresh, several, store


class Ear:
    def __init__(self):
        self.kernels = {}
        self.outcomes = queue.SimpleQueue()

    def started(self):
        pass

    def loaded(self, kernels):
        assert not self.kernels.keys() & kernels.keys()
        self.kernels.update(kernels)

    def finished(self, outcome):
        self.outcomes.put(outcome)

    def wait(self):
        return self.outcomes.get(timeout=PATIENCE)


class Bench:
    """A builder whose `load` first runs the next of `hooks`."""

    def __init__(self, backend, folder):
        self.hooks = []
        self.builder = Builder(select(backend)._target, str(folder), self.load)

    def load(self, part):
        if self.hooks:
            self.hooks.pop(0)()
        return {signature.name: object() for signature in part.signatures}

    def build(self, text, **settings):
        self.builder.build(Source(text), Settings(**settings), ear := Ear())
        return ear


@pytest.fixture
def bench(tmp_path):
    bench = Bench("opencl", tmp_path)
    yield bench
    bench.builder.close()


def fail(error):
    def hook():
        raise error

    return hook


def test_a_cached_part_that_does_not_load_is_built_again(bench):
    text = store("opencl", fresh())
    assert bench.build(text).wait().error is None
    bench.hooks = [fail(RuntimeError("stale binary"))]
    ear = bench.build(text)
    outcome = ear.wait()
    assert (outcome.error, outcome.cached, list(ear.kernels)) == (None, False, ["store"])
    assert bench.build(text).wait().cached


def test_a_fresh_part_that_does_not_load_is_the_error(bench):
    text, ours, theirs = store("opencl", fresh()), OutOfMemoryError("full"), RuntimeError("odd")
    bench.hooks = [fail(ours), fail(theirs)]
    assert bench.build(text).wait().error is ours
    error = bench.build(text).wait().error
    assert isinstance(error, BuildError)
    assert error.__cause__ is theirs


def test_close_waits_for_a_load_and_ends_the_threads(tmp_path):
    before = set(threading.enumerate())
    bench, entered, leave, order = Bench("opencl", tmp_path), *[threading.Event() for _ in "ab"], []
    bench.hooks = [lambda: (entered.set(), leave.wait(PATIENCE), order.append("loaded"))]
    ear = bench.build(store("opencl", fresh()))
    assert entered.wait(PATIENCE)
    closer = threading.Thread(target=lambda: (bench.builder.close(), order.append("closed")))
    closer.start()
    eventually(lambda: not bench.builder._jobs)
    leave.set()
    closer.join()
    assert order == ["loaded", "closed"]
    assert ear.outcomes.empty()
    assert not ear.kernels
    names = {"aiogpu-build", "aiogpu-load"}
    eventually(lambda: not any(t.name in names for t in set(threading.enumerate()) - before))
    assert isinstance(bench.build("kernel void k() {}").wait().error, ClosedError)


def test_a_kernel_that_is_in_several_parts_is_delivered_once(bench):
    text = several("opencl", {"inner": fresh()}) + "kernel void outer(global int *x) { inner(x); }"
    ear = bench.build(text, split=True)
    assert ear.wait().error is None
    assert set(ear.kernels) == {"inner", "outer"}


def test_linking_a_unit_that_was_withdrawn_fails(bench):
    hold = threading.Event()
    for _ in range(2):
        bench.builder._steps.submit(hold.wait)
    unit = bench.builder.compile(Source(store("opencl", fresh())), PATIENCE, Ear())
    unit.cancel()
    hold.set()
    bench.builder.link([unit], Settings(), ear := Ear())
    assert isinstance(ear.wait().error, WithdrawnError)


def test_a_compile_goes_on_while_a_link_needs_it(bench):
    unit = bench.builder.compile(Source(store("opencl", fresh())), PATIENCE, muted := Ear())
    bench.builder.link([unit], Settings(), ear := Ear())
    unit.cancel()
    assert ear.wait().error is None
    assert list(ear.kernels) == ["store"]
    assert muted.outcomes.empty()


def test_logs_are_merged_message_by_message():
    shared, own = "k.cl:1:2: warning: a\n  x;\n ^~", "k.cl:5:2: warning: b\n  x;\n ^~"
    assert merge_logs([f"{shared}\ndone", "", f"{shared}\n{own}\ndone"]) == f"{shared}\ndone\n{own}"


def test_which_functions_a_unit_offers():
    code = """
    #define BEGIN {
    float declared(float);
    static int hidden(void) { if (1) { return 1; } }
    constant int table[] = { 1 };
    struct S { int a; };
    __attribute__((reqd_work_group_size(1, 1, 1))) kernel void k(global int *x) { for (;;) {} }
    float offered(float x) { return x; }
    """
    assert _definitions(code) == {"k", "offered"}
