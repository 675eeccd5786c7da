"""Runs the benchmarks on the devices and peers that are present, and prints one table."""

import argparse
import asyncio
import dataclasses
import gc
import json
import platform
import subprocess
import sys
import tempfile
import traceback
from importlib import metadata
from pathlib import Path
from typing import Any

import aiogpu
from aiogpu._backends.discovery import select
from benchmarks import clients, growth, launches, memory, stalls, varied
from benchmarks.measure import Row
from benchmarks.peers import Peers

SECTIONS = {
    section.__name__: section
    for section in (
        stalls.stalls,
        varied.varied,
        launches.launches,
        launches.replays,
        clients.requests,
        clients.clients,
        memory.transfers,
        memory.allocation,
        clients.priority,
        growth.backlog,
        growth.crowds,
        growth.idle,
    )
}

# These measure the whole process, so they get a new one, with no peer's heap or threads in it.
ALONE = {"backlog", "crowds", "idle"}


def run_alone(selector: str, section: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "rows.json")
        arguments = ["--device", selector, "--only", section, "--json", str(saved)]
        command = [sys.executable, "-m", "benchmarks", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        rows = json.loads(saved.read_text())["rows"]
    return [Row(**{key: row[key] for key in row if key != "met"}) for row in rows]


async def run(selectors: list[str], sections: list[str]) -> dict[str, Any]:
    devices = await aiogpu.devices()
    report: dict[str, Any] = {"python": platform.python_version(), "devices": [], "errors": []}
    report["packages"] = {
        name: dist.version
        for dist in metadata.distributions()
        if (name := dist.name or "").partition("-")[0] in ("pyopencl", "wgpu", "cupy", "numpy")
    }
    rows: list[Row] = []
    peers: dict[str, Peers] = {}
    for selector in selectors or sorted({info.backend for info in devices}):
        info = await asyncio.to_thread(select, selector)
        report["devices"].append(f"{info.backend}: {info.name}, {info.driver}")
        if info.uuid not in peers and not ALONE.issuperset(sections):
            peers[info.uuid] = Peers(info, devices)
        for name in sections:
            try:
                if name in ALONE and len(sections) > 1:
                    rows += await asyncio.to_thread(run_alone, selector, name)
                    continue
                gc.collect()  # the last section's rubbish is not this one's cost
                async with aiogpu.open(info) as gpu:
                    async for row in SECTIONS[name](gpu, peers.get(info.uuid)):
                        rows.append(row)
                        print(*row.cells(), sep="  ", file=sys.stderr)
            except Exception as error:
                traceback.print_exc()
                report["errors"].append(f"{info.backend} {name}: {error!r}")
    print("", *report["devices"], "", sep="\n")
    print("| backend | work | aiogpu | peer | ratio | target |\n|---|---|---|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(row.cells())} |")
    report["rows"] = [{**dataclasses.asdict(row), "met": row.met} for row in rows]
    return report


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", action="append", default=[], help="a selector; may repeat")
    parser.add_argument("--only", nargs="+", choices=list(SECTIONS), default=list(SECTIONS))
    parser.add_argument("--json", type=Path, default=Path("benchmarks/results/suite.json"))
    arguments = parser.parse_args()
    report = asyncio.run(run(arguments.device, arguments.only))
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n")
    for error in report["errors"]:
        print("failed:", error)
    return 1 if report["errors"] else 0


if __name__ == "__main__":
    sys.exit(main())
