"""A server in a process of its own, on a loopback socket that it inherits from its benchmark."""

import argparse
import contextlib
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import uvloop


@contextlib.contextmanager
def server(module: str, device: str | None, **options: str) -> Iterator[tuple[int, int]]:
    """Its port and process number. Connections wait until it is ready."""
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        command = [sys.executable, "-m", module, f"--socket={descriptor}"]
        command += ["--device", device] if device else []
        command += [f"--{name}={value}" for name, value in options.items()]
        process = subprocess.Popen(command, pass_fds=[descriptor])
    try:
        yield port, process.pid
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def serve_from_arguments(serve: Callable[..., Coroutine[Any, Any, None]], *options: str) -> None:
    """The other end: runs `serve(device, listener, *options)` until it is interrupted."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--socket", type=int, required=True, help="an inherited listening socket")
    for name in ("device", *options):
        parser.add_argument(f"--{name}")
    given = parser.parse_args()
    values = [getattr(given, name) for name in options]
    with contextlib.suppress(KeyboardInterrupt):
        uvloop.run(serve(given.device, socket.socket(fileno=given.socket), *values))
