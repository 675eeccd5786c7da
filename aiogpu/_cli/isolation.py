"""Runs `probe` in another process, with all of a backend's drivers or with a single one."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from aiogpu._cli.probe import main; main(sys.argv[1])"
)
_LAST_LINES = 8
_KILL_SECONDS = 5.0


@dataclass(frozen=True)
class Driver:
    backend: str
    manifest: Path

    def how_to_choose(self) -> str:
        if self.backend == "vulkan":
            # The newer name overrides the older, which every loader knows.
            name = "VK_DRIVER_FILES" if os.environ.get("VK_DRIVER_FILES") else "VK_ICD_FILENAMES"
            return f"set {name}={self.manifest}"
        return f"set OCL_ICD_VENDORS to a folder that holds only {self.manifest}"


@dataclass(frozen=True)
class Outcome:
    reply: dict[str, Any]  # all that the probe reported
    death: str  # how the process ended, if a crash or a hang did that
    printed: str

    @property
    def problem(self) -> str:
        last = self.printed.splitlines()[-_LAST_LINES:] if self.death else []
        return "\n".join(filter(None, [self.reply.get("problem"), self.death, *last]))


def ask(request: dict[str, Any], seconds: float, only: Driver | None = None) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="aiogpu-doctor-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "request").write_text(json.dumps(request))
        (folder / "reply").touch()
        status = _run(folder, seconds, _settings(only, folder) if only else {})
        reply = {"step": "starting"}
        for line in (folder / "reply").read_text().split("\n")[:-1]:  # the last may be cut short
            reply.update(json.loads(line))
        printed = (folder / "output").read_text(errors="replace").strip()
    step, death = reply["step"], ""
    if status is None:
        death = f"It hung: {step} did not end within {seconds:g} seconds."
    elif status or step != "exiting":
        death = f"The process crashed ({_describe(status)}) while {step}."
    return Outcome(reply, death, printed)


def drivers(backend: str) -> list[Driver]:
    """Those that the backend's loader would find in files. Windows has them in its registry."""
    if backend == "opencl":
        places, pattern = [os.environ.get("OCL_ICD_VENDORS") or "/etc/OpenCL/vendors"], "*.icd"
    else:
        places, pattern = _vulkan_places(), "*.json"
    paths = [Path(place) for place in places if place]
    found = [each for path in paths for each in sorted(path.glob(pattern)) or [path]]
    return [Driver(backend, path) for path in dict.fromkeys(found) if os.path.isfile(path)]


def _vulkan_places() -> list[str]:
    get = os.environ.get
    if chosen := get("VK_DRIVER_FILES") or get("VK_ICD_FILENAMES"):
        return chosen.split(os.pathsep)
    roots = [
        get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"),
        *(get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"),
        "/etc",
        get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"),
        *(get("XDG_DATA_DIRS") or "/usr/local/share:/usr/share").split(":"),
    ]
    added = get("VK_ADD_DRIVER_FILES", "").split(os.pathsep)
    return added + [os.path.join(root, "vulkan", "icd.d") for root in roots]


def _settings(only: Driver, folder: Path) -> dict[str, str]:
    if only.backend == "vulkan":
        return dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), str(only.manifest))
    vendors = folder / "vendors"  # not every loader takes a single file
    vendors.mkdir()
    with contextlib.suppress(OSError):  # then the loader could not have read it either
        shutil.copy(only.manifest, vendors)
    return {"OCL_ICD_VENDORS": f"{vendors}{os.sep}"}


def _run(folder: Path, seconds: float, settings: dict[str, str]) -> int | None:
    """The exit status, or None after a hang."""
    # A file, as a pipe would stay open for as long as anything that a driver started.
    with open(folder / "output", "wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, folder, *map(os.path.abspath, sys.path)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, **settings},
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # one stuck in the kernel never ends
            process.wait(_KILL_SECONDS)


def _describe(status: int) -> str:
    if status < 0:
        with contextlib.suppress(ValueError):
            return signal.Signals(-status).name
    return f"exit status {status:#x}" if status > 255 else f"exit status {status}"
