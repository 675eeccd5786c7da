"""Ctrl-C where Python's own handler is in place, as in a notebook: the next cell must still work.

Python runs a signal's handler on entering a function, among other places. A trace function does the
same here, at a chosen entry, for each of our functions that the loop's thread goes through.
"""

import asyncio
import gc
import importlib
import os
import random
import signal
import sys
from collections import Counter

import numpy as np
import pytest

import aiogpu
from aiogpu import _testing
from tests.kernels import kernel, until
from tests.robustness import errands

PACKAGE = os.path.dirname(aiogpu.__file__)
SEED = int(os.environ.get("AIOGPU_TEST_SEED", "0"))


class Notebook:
    def __init__(self, loop):
        self.loop = loop
        self.entries = Counter()
        self.target = None

    def run(self, cell):
        return self.loop.run_until_complete(asyncio.wait_for(cell, 20))

    def interrupt(self, cell, target):
        """Runs the cell. True if the signal came, at that entry of that function."""
        self.entries, self.target, self.sent = Counter(), target, False
        task = self.loop.create_task(self._then_wait(cell))
        # Held here too: Python 3.11 goes on to call it after a destructor's entry has unset it.
        enter = self._enter
        sys.settrace(enter)
        try:
            self.loop.run_until_complete(task)
        except KeyboardInterrupt:
            assert self.sent
        else:
            assert not self.sent, "the interrupt was swallowed"
        finally:
            sys.settrace(None)
        task.cancel()
        self.run(asyncio.wait([task]))
        assert task.cancelled() or isinstance(task.exception(), KeyboardInterrupt | None)
        return self.sent

    def deliver(self):
        """Stands in for the second try, which would come at a time that can't be repeated."""
        self.loop.call_soon_threadsafe(signal.default_int_handler, signal.SIGINT, None)

    async def _then_wait(self, cell):
        async with asyncio.timeout(20):
            await cell
            self.target = None  # the device's last turn may come after the cell has ended
            if self.sent:
                await asyncio.Event().wait()

    def _enter(self, frame, event, argument):
        code = frame.f_code
        if code.co_filename.startswith(PACKAGE):
            self.entries[code] += 1
            if (code, self.entries[code]) == self.target:
                self.sent = True
                sys.settrace(None)
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)


@pytest.fixture(params=["asyncio", pytest.param("uvloop", marks=pytest.mark.needs("uvloop"))])
def notebook(request):
    notebook = Notebook(importlib.import_module(request.param).new_event_loop())
    with _testing.redirect_interrupts(notebook.deliver):
        yield notebook
    notebook.loop.close()


def test_an_interrupt_in_any_function_leaves_the_device_working(
    selector, notebook, logs, record_property
):
    async def start():
        gpu = await aiogpu.open(selector, close_timeout=5)
        return gpu, await kernel(gpu, "add"), await gpu.zeros(errands.LARGE, "i4")

    async def cell():
        _testing.trim(gpu)  # so that every run has to allocate
        for _ in range(3):
            queued.append(add(64, y, 1, 64))
        await errands.fills_and_copies(gpu)
        await y[64:].write(np.zeros(y.size - 64, "i4"))
        async with gpu.stream():
            await errands.launches(gpu)
        await errands.graphs(gpu)
        await y.read()

    async def next_cell():
        await gpu.fence()
        assert all(task.status == "done" for task in queued)
        assert (await y[:64].read() == len(queued)).all()
        await y.fill(0)
        queued.clear()
        # An interrupted cell's frames are in a cycle, and its build may still hold an argument.
        await until(lambda: gpu.statistics().bytes_in_use == y.nbytes or gc.collect() < 0)

    rng, queued, tried = random.Random(SEED), [], 0
    gpu, add, y = notebook.run(start())
    gc.freeze()  # so that the many collections are quick
    try:
        for _ in range(2):  # the second run is like those to come
            assert not notebook.interrupt(cell(), None)
        for code, count in notebook.entries.items():
            entry = rng.choice((1, rng.randint(1, count)))
            try:
                tried += notebook.interrupt(cell(), (code, entry))
                notebook.run(next_cell())
            except BaseException as error:
                error.add_note(f"interrupted at entry {entry} of {code.co_qualname}")
                raise
    finally:
        gc.unfreeze()
        notebook.run(gpu.__aexit__(KeyboardInterrupt, None, None))
    assert tried > 100
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    record_property("interrupt points", tried)
