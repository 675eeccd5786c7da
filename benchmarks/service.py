"""A web service on aiogpu, against the same one on pyopencl and threads, over loopback. Linux."""

import argparse
import asyncio
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import mixing
from benchmarks.measure import Row
from benchmarks.service_load import CONNECTIONS, LEAD, Connection, Order, Tally, request, run_in
from benchmarks.service_process import server

PROCESSES = 4 if (os.cpu_count() or 1) >= 8 else 1
CONNECTING = 0.15  # seconds
HEALTH_EVERY = 0.005
OURS = ("aiogpu", "streams", "batcher")
EXTRAS = ("health", "overload")
# Either is enough: times pyopencl's rate, or the share of that of the app with no GPU work.
OVER_PYOPENCL, OF_CEILING = 2, 0.8
Figures = dict[str, Any]


class Bench:
    def __init__(self, port: int, pid: int, clients: ProcessPoolExecutor, scale: float) -> None:
        self._port, self._pid, self._clients, self._scale = port, pid, clients, scale

    async def load(
        self, way: str, seconds: float, rounds: int = 1, rate: float | None = None
    ) -> tuple[float, Tally]:
        """Right answers a second, and the tally. A wrong answer ends the benchmark."""
        seconds *= self._scale
        start, share = time.monotonic() + CONNECTING + LEAD, rate and rate / PROCESSES
        connections = (4 if rate else 1) * CONNECTIONS // PROCESSES
        order = Order(self._port, way, rounds, connections, start, start + seconds, share)
        total = await run_in(self._clients, PROCESSES, order)
        return len(total.latencies) / seconds, total

    async def compare(self, ways: list[str], ours: list[str], seconds: float) -> Figures:
        await self.load("ceiling", 0.5)  # the clients' processes start
        peers = {way: (await self.load(way, 0.5))[0] for way in ways if way.startswith("pyopencl")}
        chosen = [*ours, *sorted(peers, key=peers.__getitem__)[-1:], "ceiling"]
        runs: dict[str, list[tuple[float, Tally]]] = {way: [] for way in chosen}
        for _ in range(3):
            for way in chosen:
                runs[way].append(await self.load(way, seconds))
                print(f"{way}: {runs[way][-1][0]:,.0f}/s", file=sys.stderr, flush=True)
        figures = {
            way: {
                "requests_per_second": statistics.median(rate for rate, _ in results),
                "each_round": [rate for rate, _ in results],
                "p99_ms": p99_ms([one for _, tally in results for one in tally.latencies]),
            }
            for way, results in runs.items()
        }
        return {"ways": figures, "pyopencl_trials": peers}

    async def health_during_build(self) -> Figures:
        builder, prober = await Connection.open(self._port), await Connection.open(self._port)
        building = asyncio.create_task(builder.ask(request("POST", "/build")))
        start = due = time.monotonic()
        latencies = []
        while not building.done():
            await asyncio.sleep(due - time.monotonic())
            if (await prober.ask(request("GET", "/health")))[0] != 200:
                raise AssertionError("the health route failed")
            # From when it was due: a stall then counts for every probe that it held back.
            latencies.append(time.monotonic() - due)
            due += HEALTH_EVERY
        if building.result() != (200, b"false"):
            raise AssertionError(f"the build failed or was cached: {building.result()}")
        builder.close()
        prober.close()
        return {
            "build_seconds": time.monotonic() - start,
            "probes": len(latencies),
            "p99_ms": p99_ms(latencies),
            "max_ms": 1000 * max(latencies),
        }

    async def overload(self, light_rate: float, most_rounds: int) -> Figures:
        # Requests are made heavier until the device is the limit. If HTTP were, the excess would
        # wait in the sockets, where the service can neither see nor refuse it.
        rounds = 1024
        while (await self.load("streams", 0.25, rounds))[0] > light_rate / 6:
            if 4 * rounds > most_rounds:
                break
            rounds *= 4
        capacity = max((await self.load("streams", 1.5, rounds))[0], 1)
        # Long enough for the excess to fill all the room that the service has.
        seconds, resident = min(4 + CONNECTIONS / capacity, 12), []
        loading = asyncio.create_task(self.load("streams", seconds, rounds, rate=2 * capacity))
        while not loading.done():
            await asyncio.wait([loading], timeout=0.25 * self._scale)
            pages = int(Path(f"/proc/{self._pid}/statm").read_text().split()[1])
            resident.append(pages * os.sysconf("SC_PAGE_SIZE") / 2**20)
        answered, tally = loading.result()
        settled = resident[len(resident) // 4 :]  # by then every connection has been used
        return {
            "rounds": rounds,
            "capacity": capacity,
            "right_per_second": answered,
            "refused_per_second": tally.refused / seconds / self._scale,
            "unsent": tally.unsent,
            "resident_mib": resident,
            "growth_mib": max(settled) - settled[0],
        }


def p99_ms(latencies: list[float]) -> float | None:
    return 1000 * float(np.percentile(latencies, 99)) if latencies else None


def judge(backend: str, ways: Figures) -> tuple[list[Row], dict[str, bool]]:
    """Our rates over the two others, and whether each of our ways meets either target."""
    rates = {way: figures["requests_per_second"] for way, figures in ways.items()}
    bars = [(way, rates[way], OVER_PYOPENCL) for way in rates if way.startswith("pyopencl")]
    bars.append(("no GPU work", rates["ceiling"], OF_CEILING))
    rows, met = [], {}
    for way in (way for way in OURS if way in rates):
        own = [
            Row(backend, f"the web service: {way}", rates[way], "requests/s", peer, rate, None, bar)
            for peer, rate, bar in bars
            if rate
        ]
        rows += own
        met[way] = any(row.met for row in own)
    return rows, met


async def measure(
    port: int, pid: int, clients: ProcessPoolExecutor, options: argparse.Namespace
) -> Figures:
    connection = await Connection.open(port)
    about = json.loads((await connection.ask(request("GET", "/health")))[1])
    connection.close()
    bench = Bench(port, pid, clients, options.scale)
    compared = await bench.compare(about["ways"], options.ways, options.seconds)
    rows, met = judge(about["device"].partition(":")[0], compared["ways"])
    for row in rows:
        row.announce()
    report = {"device": about["device"], **compared, "met": met}
    report["rows"] = [row.as_json() for row in rows]
    if "health" not in options.skip:
        report["health"] = await bench.health_during_build()
    if "overload" not in options.skip:
        most_rounds = mixing.CPU_ROUNDS if about["kind"] == "cpu" else 1 << 23
        light = report["ways"].get("streams")
        light_rate = (
            light["requests_per_second"] if light else (await bench.load("streams", 0.5))[0]
        )
        report["overload"] = await bench.overload(light_rate, most_rounds)
    return report


def show(report: Figures) -> None:
    ways = report["ways"]
    peer = next((ways[way]["requests_per_second"] for way in ways if "pyopencl" in way), None)
    print(f"{report['device']}; {CONNECTIONS} connections\n")
    print(
        f"| way | requests/s | p99, ms | over pyopencl (≥ {OVER_PYOPENCL}) "
        f"| of no GPU work (≥ {OF_CEILING}) | either |\n" + "|---" * 6 + "|"
    )
    for way, row in ways.items():
        rate = row["requests_per_second"]
        cells = [way, f"{rate:,.0f}", f"{row['p99_ms'] or float('nan'):.1f}"]
        for bar in (peer, ways["ceiling"]["requests_per_second"]):
            cells.append(f"{rate / bar:.2f}" if bar else "")
        cells.append({True: "met", False: "MISSED", None: ""}[report["met"].get(way)])
        print(f"| {' | '.join(cells)} |")
    if health := report.get("health"):
        print(
            f"\nHealth during a cold build of {health['build_seconds']:.1f} s: "
            f"p99 {health['p99_ms']:.1f} ms (target under 20), worst {health['max_ms']:.1f} ms"
        )
    if overload := report.get("overload"):
        print(
            f"At twice a capacity of {overload['capacity']:,.0f}/s: "
            f"{overload['right_per_second']:,.0f}/s right, {overload['refused_per_second']:,.0f}/s "
            f"refused with 503, no other answer, {overload['unsent']} not sent; "
            f"memory grew {overload['growth_mib']:.1f} MiB, to {overload['resident_mib'][-1]:.0f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.service", description=__doc__)
    parser.add_argument("--device", help="a selector")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the measured times")
    parser.add_argument("--seconds", type=float, default=0.8, help="of each of a way's 3 rounds")
    parser.add_argument("--ways", nargs="+", choices=OURS, default=list(OURS))
    parser.add_argument("--skip", nargs="+", choices=EXTRAS, default=[])
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as cache,
        server("benchmarks.service_app", arguments.device, cache=cache) as (port, pid),
        ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as clients,
    ):
        limit = (170 + 15 * arguments.seconds) * max(arguments.scale, 1)
        report = asyncio.run(asyncio.wait_for(measure(port, pid, clients, arguments), limit))
    show(report)
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
