"""Lets an interrupt reach a notebook cell that is waiting for the device.

ipykernel's handler for SIGINT schedules the cell's cancellation, but does not wake the loop. A loop
that is asleep, as it is during a long kernel or build, would act on it only when that has ended.
"""

import asyncio
import contextlib
import signal
import socket
import sys
import threading

_sockets: list[socket.socket] = []  # for the life of the kernel


def wake_on_signals() -> None:
    """In a Jupyter kernel, makes signals wake the running loop, unless something does already."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    loop = asyncio._get_running_loop()
    on_main = threading.current_thread() is threading.main_thread()
    if _sockets or loop is None or not on_main or not hasattr(shell, "kernel"):
        return
    reader, writer = socket.socketpair()
    reader.setblocking(False)
    writer.setblocking(False)
    earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    if earlier == -1:
        with contextlib.suppress(NotImplementedError):  # Windows' default loop has no readers
            loop.add_reader(reader, _empty, reader)
            _sockets.extend((reader, writer))
            return
    signal.set_wakeup_fd(earlier)
    reader.close()
    writer.close()


def _empty(reader: socket.socket) -> None:
    with contextlib.suppress(BlockingIOError):
        reader.recv(4096)
