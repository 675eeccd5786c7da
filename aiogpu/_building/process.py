"""One worker process, as its parent sees it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading

from aiogpu._building.message import GREETING, Message, reader, receive, send

_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot.py")
_OUTPUT_TAIL = 4000


class Process:
    """`kill` is for any thread; the rest belongs to the one thread that talks to the worker."""

    def __init__(self) -> None:
        self.pid = 0
        self._popen: subprocess.Popen[bytes] | None = None
        self._fds: list[int] = []
        self._scratch = ""
        self._killed = False
        self._lock = threading.Lock()

    def start(self) -> None:
        self._scratch = tempfile.mkdtemp(prefix="aiogpu-")
        stdin, self._requests = self._pipe()
        replies, stdout = self._pipe()
        lifeline, _ = self._pipe()  # never written: it ends when this process does
        self._read = reader(replies)
        command = [sys.executable, "-P", "-W", "ignore", _BOOT]
        command += [self._scratch, str(lifeline), str(os.getpid()), *_import_path()]
        environment = {**os.environ, "TMPDIR": self._scratch, "OPENBLAS_NUM_THREADS": "1"}
        environment.pop("PYTHONINSPECT", None)
        with open(os.path.join(self._scratch, "output"), "ab") as output:
            self._popen = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=stdout,
                stderr=output,
                env=environment,
                pass_fds=() if sys.platform == "win32" else (lifeline,),
                # Out of reach of the terminal's Ctrl-C, and one group to kill with its compilers.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        self.pid = self._popen.pid
        for fd in (stdin, stdout, lifeline):
            self._fds.remove(fd)
            os.close(fd)
        if self._killed:
            self.kill()
        seen = self._read(len(GREETING))
        while seen != GREETING:
            if not (byte := self._read(1)):
                raise EOFError
            seen = seen[1:] + byte

    def send(self, message: Message) -> None:
        send(self._requests, message.encode())

    def receive(self) -> Message:
        return receive(self._read)

    def kill(self) -> None:
        with self._lock:
            self._killed = True
            if self._popen is not None:
                with contextlib.suppress(OSError):
                    if sys.platform == "win32":
                        self._popen.kill()
                    else:
                        os.killpg(self.pid, signal.SIGKILL)

    def finish(self) -> tuple[str, str]:
        """Ends the worker and frees all it had. Returns how it ended and what it last printed."""
        self.kill()
        with self._lock:  # once it is reaped, its pid may be another's
            popen, self._popen = self._popen, None
        ending = output = ""
        if popen is not None:
            ending = _describe(popen.wait())
            if sys.platform != "win32":
                # As process 1 of a container, we inherit the worker's children.
                with contextlib.suppress(ChildProcessError):
                    while True:
                        os.waitpid(-self.pid, 0)
            with contextlib.suppress(OSError), open(f"{self._scratch}/output", "rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _OUTPUT_TAIL))
                output = file.read().decode(errors="replace").strip()
        self._close_pipes()
        self.remove_scratch()
        return ending, output

    def remove_scratch(self) -> None:
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def disown(self) -> None:
        """In a forked child, which must neither keep the worker alive nor end it."""
        if self._popen is not None:
            self._popen.returncode = 0  # else its destructor warns
        self._close_pipes()

    def _pipe(self) -> tuple[int, int]:
        pipe = os.pipe()
        self._fds += pipe
        return pipe

    def _close_pipes(self) -> None:
        while self._fds:
            os.close(self._fds.pop())


def _import_path() -> list[str]:
    paths = []
    for path in sys.path:
        if isinstance(path, str):
            with contextlib.suppress(OSError):  # relative to a working directory that is gone
                paths.append(os.path.abspath(path))
    return paths


def _describe(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"signal {-status}"
