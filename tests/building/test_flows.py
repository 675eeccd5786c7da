import queue
import threading

import pytest

from aiogpu._building import flows
from aiogpu._building.flows import Cancelled, DaemonExecutor, Flow, Promise, gather
from tests.building.faults import PATIENCE, eventually


def wait(promise):
    done = threading.Event()
    promise.when_done(done.set)
    assert done.wait(PATIENCE)
    return promise.result()


@pytest.fixture
def threads():
    threads = DaemonExecutor("test-flow", 2)
    yield threads
    threads.close()
    eventually(lambda: count() == 0)


def count():
    return sum(thread.name == "test-flow" for thread in threading.enumerate())


async def after(promise):
    return await promise


def test_waiting_flows_hold_no_thread(threads):
    promises = [Promise() for _ in range(500)]
    flow = Flow(threads, gather(threads, map(after, promises)))
    assert wait(threads.call(count)) <= 2
    for value, promise in enumerate(promises):
        promise.resolve(value)
    assert wait(flow) == list(range(500))


def test_work_does_not_wait_behind_a_blocked_thread(threads):
    gate = queue.SimpleQueue()
    blocked = threads.call(gate.get)
    threads.submit(lambda: gate.put("through"))
    assert wait(blocked) == "through"


def test_cancelling_reaches_what_is_awaited_unless_shielded(threads):
    own, shared = Promise(), Promise()
    flow = Flow(threads, gather(threads, [after(own), after(shared.shielded())]))
    flow.cancel()
    for cancelled in (flow, own):
        with pytest.raises(Cancelled):
            wait(cancelled)
    threads.close()
    assert not shared.done


def test_idle_threads_leave(threads, monkeypatch):
    monkeypatch.setattr(flows, "IDLE_SECONDS", 0.01)
    for value in range(3):
        assert wait(threads.call(lambda value=value: value)) == value
        eventually(lambda: count() == 0)
