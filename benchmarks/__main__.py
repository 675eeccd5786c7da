"""Runs the benchmarks on the devices and peers that are present, and prints one table."""

import argparse
import asyncio
import gc
import json
import platform
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import aiogpu
from aiogpu._backends.discovery import select
from benchmarks import (
    clients,
    foreign,
    growth,
    images,
    launches,
    long_stalls,
    memory,
    model_stalls,
    operations,
    overlap,
    python_kernels,
    scale,
    stalls,
    varied,
)
from benchmarks.measure import Row, carrying_on, failures, print_table
from benchmarks.peers import Peers
from benchmarks.twins import all_devices

SECTIONS = {
    section.__name__: section
    for section in (
        stalls.stalls,
        long_stalls.long_stalls,
        varied.varied,
        launches.launches,
        launches.replays,
        clients.requests,
        clients.clients,
        foreign.foreign,
        model_stalls.model_stalls,
        overlap.overlap,
        memory.transfers,
        memory.allocation,
        images.images,
        python_kernels.python_kernels,
        python_kernels.jit_stalls,
        operations.operations,
        operations.small_operations,
        clients.priority,
        growth.backlog,
        growth.crowds,
        scale.scale,
        growth.idle,
    )
}

# These measure the whole process, so they get a new one, with no peer's heap or threads in it.
ALONE = {"long_stalls", "jit_stalls", "backlog", "crowds", "scale", "idle"}
PACKAGES = ("pyopencl", "wgpu", "cupy", "torch", "numpy")


def run_alone(selector: str, section: str, size: int) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "rows.json")
        arguments = ["--device", selector, "--only", section, "--json", str(saved)]
        command = [sys.executable, "-m", "benchmarks", *arguments, f"--size={size}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        rows = json.loads(saved.read_text())["rows"]
    return [Row(**{key: row[key] for key in row if key != "met"}) for row in rows]


async def run(selectors: list[str], sections: list[str], size: int, saved: Path) -> dict[str, Any]:
    devices = await all_devices()
    report: dict[str, Any] = {"python": platform.python_version(), "devices": []}
    report["errors"] = failures
    report["packages"] = {
        name: dist.version
        for dist in metadata.distributions()
        if (name := dist.name or "").partition("-")[0] in PACKAGES
    }
    rows: list[Row] = []
    known: dict[tuple[str, bool], Peers] = {}
    for selector in selectors or sorted({info.backend for info in devices}):
        info = await asyncio.to_thread(select, selector)
        report["devices"].append(f"{info.backend}: {info.name}, {info.driver}")
        peers = known.setdefault((info.uuid, info.backend == "cuda"), Peers(info, devices))
        for name in sections:
            section = partial(scale.scale, size=size) if name == "scale" else SECTIONS[name]
            start = time.perf_counter()
            with carrying_on(f"{info.backend} {name}"):
                if name in ALONE and len(sections) > 1:
                    rows += await asyncio.to_thread(run_alone, selector, name, size)
                else:
                    gc.collect()  # the last section's rubbish is not this one's cost
                    async with aiogpu.open(info) as gpu:
                        async for row in section(gpu, peers):
                            rows.append(row)
                            row.announce()
                    print(f"({name} took {time.perf_counter() - start:.1f} s)", file=sys.stderr)
            report["rows"] = [row.as_json() for row in rows]
            saved.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n")
    print("", *report["devices"], "", sep="\n")
    print_table(rows)
    return report


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", action="append", default=[], help="a selector; may repeat")
    parser.add_argument("--only", nargs="+", choices=list(SECTIONS), default=list(SECTIONS))
    parser.add_argument("--json", type=Path, default=Path("benchmarks/results/suite.json"))
    parser.add_argument("--size", type=int, default=scale.SIZE, help="the smaller one of `scale`")
    arguments = parser.parse_args()
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    report = asyncio.run(run(arguments.device, arguments.only, arguments.size, arguments.json))
    for error in report["errors"]:
        print("failed:", error)
    return 1 if report["errors"] else 0


if __name__ == "__main__":
    sys.exit(main())
