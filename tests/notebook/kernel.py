"""A real Jupyter kernel, driven cell by cell."""

import contextlib
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 60


@dataclass
class Cell:
    text: str = ""
    stderr: str = ""
    shown: list = field(default_factory=list)  # the data of displays, updates and the result
    error: str | None = None
    traceback: str = ""

    @property
    def html(self):
        return "".join(data.get("text/html", "") for data in self.shown)


class Kernel:
    def __init__(self, manager, client):
        self._manager = manager
        self._client = client

    def run(self, code, interrupt_at=None):
        """Runs a cell. Once it has printed `interrupt_at`, it is interrupted."""
        cell, request = Cell(), self._client.execute(code, stop_on_error=False)
        while True:
            message = self._client.get_iopub_msg(timeout=PATIENCE)
            kind, content = message["msg_type"], message["content"]
            if kind == "stream" and content["name"] == "stderr":
                cell.stderr += content["text"]  # even if an earlier cell's work is to blame
            elif message["parent_header"].get("msg_id") != request:
                continue
            elif kind == "stream":
                cell.text += content["text"]
            elif kind in ("display_data", "update_display_data", "execute_result"):
                cell.shown.append(content["data"])
            elif kind == "error":
                cell.error = content["ename"]
                cell.traceback = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            elif kind == "status" and content["execution_state"] == "idle":
                break
            if interrupt_at is not None and interrupt_at in cell.text:
                interrupt_at = None
                self._manager.interrupt_kernel()
        # A slow start leaves spare replies to the client's greetings.
        while message["msg_type"] != "execute_reply":
            message = self._client.get_shell_msg(timeout=PATIENCE)
        reply = message["content"]
        if reply["status"] != "ok":
            cell.error = reply.get("ename", reply["status"])
        return cell

    def ok(self, code):
        """Runs a cell that must succeed, with nothing on stderr."""
        cell = self.run(code)
        assert cell.error is None, f"{code}\n{cell.traceback}{cell.stderr}"
        assert not cell.stderr
        return cell


def _manager():
    # Not at the top, as conftest.py imports this file with or without Jupyter.
    from jupyter_client import KernelManager
    from jupyter_client.kernelspec import KernelSpec, KernelSpecManager

    class ThisPython(KernelSpecManager):
        """Whatever kernels the user has installed, the tests run on their own interpreter."""

        def get_kernel_spec(self, kernel_name):
            argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
            return KernelSpec(argv=argv, language="python")

    return KernelManager(kernel_spec_manager=ThisPython(), ip="127.0.0.1")


@contextlib.contextmanager
def started(selector, folder):
    manager = _manager()
    manager.connection_file = str(folder / "connection.json")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {"AIOGPU_DEVICE": selector, "IPYTHONDIR": str(folder), "PYTHONPATH": path}
    manager.start_kernel(cwd=str(folder), env=os.environ | settings)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=PATIENCE)
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
