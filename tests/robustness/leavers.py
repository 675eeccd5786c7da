"""Programs that end at a bad moment: `python -m tests.robustness.leavers NAME SELECTOR`."""

import asyncio
import atexit
import contextlib
import gc
import json
import os
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import anyio
import numpy as np
import pytest

import aiogpu
from aiogpu._testing import Tap
from tests.kernels import hold, kernel, source, unbuilt, until
from tests.robustness.errands import LARGE

kept = []


def children():
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(path.read_text().rpartition(")")[2].split()[1]) == os.getpid():
                found.append(int(path.parent.name))
    return found


async def start(selector):
    gpu = await aiogpu.open(selector)
    add, y = await kernel(gpu, "add"), await gpu.zeros(LARGE, "i4")
    await add(64, y, 1, 64)
    kept.extend([gpu, add, y, await gpu.pinned(64, "i4")])
    return gpu, add, y


async def pending_work(selector):
    gpu, add, y = await start(selector)
    for _ in range(5000):
        add(64, y, 1, 64)
    kept.append(asyncio.create_task(y.read()))
    hold(await gpu.stream().__aenter__())
    y.fill(0)
    await asyncio.sleep(0)


async def endless_work(selector):
    tap = Tap().__enter__()
    _, add, y = await start(selector)
    tap.stall()
    task = add(64, y, 1, 64)
    await until(lambda: task.status == "running")


async def building(selector):
    gpu, _, _ = await start(selector)
    program = gpu.build(source(gpu.backend, "add"), defines={"NEVER_SEEN": os.getpid()})
    await until(lambda: program.status != "pending" and children())


async def opening(selector):
    tap = Tap().__enter__()
    kept.append(asyncio.ensure_future(aiogpu.open(selector)))
    await until(lambda: tap.calls)


async def daemon_loop(selector):
    busy = threading.Event()

    async def serve():
        _, add, y = await start(selector)
        with contextlib.suppress(aiogpu.Error):
            while True:
                add(64, y, 1, 64)
                await y[:64].write(np.zeros(64, "i4"))
                await y[:64].read()
                busy.set()

    threading.Thread(target=asyncio.run, args=[serve()], daemon=True).start()
    await until(busy.is_set)


async def forked(selector):
    gpu, add, y = await start(selector)
    task = add(64, y, 1, 64)

    async def child():
        for call in (lambda: add(64, y, 1, 64), gpu.fence, y.read, lambda: task, gpu.aclose):
            with pytest.raises(aiogpu.Error, match="fork"):
                await call()
        with pytest.raises(aiogpu.Error, match="fork"):
            await aiogpu.open(selector)

    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    if not (pid := os.fork()):
        signal.alarm(20)  # so that a child that hangs isn't left behind
        asyncio.run(child())
        kept.clear()
        gc.collect()
        # Python's exit handlers, which ours are among. The drivers' own don't survive a fork, and
        # closing the parent's loop here would change its selector.
        atexit._run_exitfuncs()
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status == 0, f"the child's status was {status}"
    assert (await y[:64].read() == 2).all()
    await unbuilt(gpu, "add", defines={"NEVER_SEEN": os.getpid()})


async def interrupted(selector):
    async with aiogpu.open(selector) as gpu, gpu.stream():
        add, y = await kernel(gpu, "add"), await gpu.zeros(LARGE, "i4")
        await add(64, y, 1, 64)
        threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGINT]).start()
        while True:
            for _ in range(200):
                add(64, y, 1, 64)
            await y.read()


if __name__ == "__main__":
    name, selector = sys.argv[1:]
    if name.startswith("interrupted"):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        with pytest.raises(KeyboardInterrupt):
            anyio.run(interrupted, selector, backend=name.partition("_on_")[2])
    else:
        asyncio.run(globals()[name](selector))
    print(json.dumps([time.monotonic(), children()]), flush=True)
