"""The script that a build worker runs: `boot.py SCRATCH LIFELINE PARENT PATH...`.

It is run by its file name, as importing `aiogpu` would load the whole runtime.
"""

import contextlib
import os
import select
import signal
import sys
import threading
import types


def _guard(lifeline: int, parent: int, scratch: str) -> None:
    """Ends the worker and its compilers once the parent is gone.

    This takes a process: a hung compiler may hold the GIL, so no thread or signal handler can.
    """
    worker = os.getpid()
    if os.fork():
        os.close(lifeline)
        return
    try:
        # The parent learns of a crash from the end of these pipes.
        os.close(0)
        os.close(1)
        # A process that the parent forked outside Python may hold the lifeline open.
        with contextlib.suppress(ProcessLookupError):
            poll = select.poll()
            poll.register(lifeline, select.POLLIN)
            while not poll.poll(2000):
                os.kill(parent, 0)
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)
        import shutil

        shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os.killpg(worker, signal.SIGKILL)


def _guard_on_windows(parent: int) -> None:
    if sys.platform == "win32":
        import _winapi

        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent)
        _winapi.WaitForSingleObject(handle, _winapi.INFINITE)
        os._exit(1)


def prepare() -> tuple[int, int]:
    """Returns the pipes for requests and for replies."""
    scratch, lifeline, parent, *path = sys.argv[1:]
    if sys.platform == "win32":
        threading.Thread(target=_guard_on_windows, args=(int(parent),), daemon=True).start()
    else:
        import resource

        _guard(int(lifeline), int(parent), scratch)
        # A crash is reported to the parent. Dumping a driver's core would delay that by seconds.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Not the default: where other programs fill the cores, such a worker all but stops.
    if sys.platform == "linux" and os.environ.get("AIOGPU_BUILD_IDLE") == "1":
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))

    # From here on, whatever a compiler prints goes to the same file as stderr.
    requests, replies = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    sys.path[:] = path
    package = sys.modules["aiogpu"] = types.ModuleType("aiogpu")
    package.__path__ = [os.path.dirname(os.path.dirname(os.path.abspath(__file__)))]
    return requests, replies


if __name__ == "__main__":
    pipes = prepare()
    from aiogpu._building.worker import serve

    serve(*pipes)
    os._exit(0)  # a driver's exit handlers can hang
