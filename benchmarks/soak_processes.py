"""Shares a soak among processes, as one loop has only one core."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def run(options: argparse.Namespace) -> tuple[int, dict[str, Any]]:
    """The worst exit status, and the result of them all. Each judges its own growth."""
    with tempfile.TemporaryDirectory(prefix="aiogpu-soak-") as folder:
        paths = [Path(folder, f"{part}.json") for part in range(options.processes)]
        children = [
            subprocess.Popen(_command(options, part, path)) for part, path in enumerate(paths)
        ]
        try:
            statuses = [child.wait() for child in children]
        finally:
            for child in children:
                child.kill()
        parts = [json.loads(path.read_text()) if path.exists() else None for path in paths]
    return max(map(abs, statuses)), _merge(parts, statuses)


def _command(options: argparse.Namespace, part: int, path: Path) -> list[str]:
    command = [sys.executable, "-m", "benchmarks.soak", f"--part={part}", f"--json={path}"]
    command += [f"--device={selector}" for selector in options.device or []]
    command += ["--library", *options.library] if options.library else []
    for name in ("tasks", "loop", "seed", "interval", "hang_seconds"):
        command.append(f"--{name.replace('_', '-')}={getattr(options, name)}")
    if options.operations:
        return [*command, f"--operations={-(-options.operations // options.processes)}"]
    return [*command, f"--seconds={options.seconds}"]


def _merge(parts: list[dict[str, Any] | None], statuses: list[int]) -> dict[str, Any]:
    devices: dict[int, dict[str, Any]] = {}
    growth: dict[str, float] = {}
    problems = []
    for number, (part, status) in enumerate(zip(parts, statuses, strict=True)):
        found = part["problems"] if part else []
        if status and not found:
            found = [f"it ended with status {status}"]
        problems += [f"process {number}: {problem}" for problem in found]
        if part is None:
            continue
        for name, rise in part["growth"].items():
            growth[name] = max(growth.get(name, rise), rise)
        for index, device in enumerate(part["devices"]):
            total = devices.setdefault(index, {})
            for name, value in device.items():
                if isinstance(value, int):
                    total[name] = total.get(name, 0) + value
                else:
                    total[name] = max(total.get(name, value), value)
    summary = {"devices": list(devices.values()), "growth": growth, "problems": problems}
    return {"processes": len(parts), **summary, "samples": [p and p["samples"] for p in parts]}
