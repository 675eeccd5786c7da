"""Runs `probe` in another process, with all of a backend's drivers or with a single one."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiogpu._backends.registry import descriptor_of

_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from aiogpu._cli.probe import main; main(sys.argv[1])"
)
_LAST_LINES = 8
_KILL_SECONDS = 5.0


@dataclass(frozen=True)
class InstalledDriver:
    backend: str
    manifest: Path

    def environment(self, scratch: Path) -> dict[str, str]:
        """The variables with which its backend loads no other driver."""
        return descriptor_of(self.backend).checkup.isolate(self.manifest, scratch)

    def how_to_choose(self) -> str:
        return descriptor_of(self.backend).checkup.how_to_isolate(self.manifest)


@dataclass(frozen=True)
class ProbeResult:
    reply: dict[str, Any]  # all that the probe reported
    death: str  # how the process ended, if a crash or a hang did that
    printed: str

    @property
    def problem(self) -> str:
        last = self.printed.splitlines()[-_LAST_LINES:] if self.death else []
        return "\n".join(filter(None, [self.reply.get("problem"), self.death, *last]))


def ask(
    request: dict[str, Any], seconds: float, only: InstalledDriver | None = None
) -> ProbeResult:
    with tempfile.TemporaryDirectory(prefix="aiogpu-doctor-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "request").write_text(json.dumps(request))
        (folder / "reply").touch()
        status = _run(folder, seconds, only.environment(folder) if only else {})
        reply = {"step": "starting"}
        for line in (folder / "reply").read_text().split("\n")[:-1]:  # the last may be cut short
            reply.update(json.loads(line))
        printed = (folder / "output").read_text(errors="replace").strip()
    step, death = reply["step"], ""
    if status is None:
        death = f"It hung: {step} did not end within {seconds:g} seconds."
    elif status or step != "exiting":
        death = f"The process crashed ({_describe(status)}) while {step}."
    return ProbeResult(reply, death, printed)


def drivers(backend: str) -> list[InstalledDriver]:
    """Those that the backend's loader would find in files. Windows has them in its registry."""
    checkup = descriptor_of(backend).checkup
    paths = [Path(place) for place in checkup.manifest_places() if place]
    found = [each for at in paths for each in sorted(at.glob(checkup.manifest_pattern)) or [at]]
    return [InstalledDriver(backend, path) for path in dict.fromkeys(found) if os.path.isfile(path)]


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
