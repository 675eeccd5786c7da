"""Runs the benchmarks on the devices and peers that are present, and prints one table."""

import argparse
import asyncio
import dataclasses
import gc
import json
import platform
import sys
import time
import traceback
from importlib import metadata
from pathlib import Path
from typing import Any

import aiogpu
from benchmarks import clients, growth, launches, memory, stalls
from benchmarks.measure import Row
from benchmarks.peers import Peers

SECTIONS = {
    section.__name__: section
    for section in (
        stalls.stalls,
        launches.launches,
        launches.replays,
        clients.clients,
        memory.transfers,
        memory.allocation,
        clients.priority,
        growth.backlog,
        growth.crowds,
        growth.idle,
    )
}


async def run(selectors: list[str], sections: list[str]) -> dict[str, Any]:
    devices = await aiogpu.devices()
    report: dict[str, Any] = {"python": platform.python_version(), "devices": [], "errors": []}
    report["packages"] = {
        name: dist.version
        for dist in metadata.distributions()
        if (name := dist.name or "").startswith(("pyopencl", "wgpu", "cupy", "numpy"))
    }
    rows: list[Row] = []
    peers: dict[str, Peers] = {}
    for selector in selectors or sorted({info.backend for info in devices}):
        async with aiogpu.open(selector) as gpu:
            info = gpu.info
            report["devices"].append(f"{info.backend}: {info.name}, {info.driver}")
            if info.uuid not in peers:
                peers[info.uuid] = Peers(info, devices)
            for name in sections:
                gc.collect()  # the last section's rubbish is not this one's cost
                try:
                    async for row in SECTIONS[name](gpu, peers[info.uuid]):
                        rows.append(row)
                        print(time.strftime("%X"), *row.cells(), sep="  ", file=sys.stderr)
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
