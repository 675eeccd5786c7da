"""examples/classify.py at 64 connections, against PyTorch unbatched and batched by hand. Linux."""

import argparse
import asyncio
import json
import math
import multiprocessing
import statistics
import sys
import time
from base64 import b64decode
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.classify_load import PhotoOrder
from benchmarks.measure import Row, carrying_on, failures, finish, print_table
from benchmarks.service import CONNECTING, PROCESSES, p99_ms
from benchmarks.service_load import Connection, request, run_in
from benchmarks.service_process import server

CONNECTIONS = 64
ROUNDS = 3
LEAD = 0.35  # seconds before each measured stretch: the slowest way's first answers take long
TARGETS = {"unbatched": 2, "by-hand": 1}  # times the rate of the quickest way of each kind


async def measure(port: int, clients: ProcessPoolExecutor, seconds: float) -> dict[str, Any]:
    connection = await Connection.open(port)
    about = json.loads((await connection.ask(request("GET", "/about")))[1])
    connection.close()
    failures.extend(about["errors"])
    photos = tuple(zip(map(b64decode, about["photos"]), about["probabilities"], strict=True))

    async def load(way: str, seconds: float) -> list[float]:
        start = time.monotonic() + CONNECTING + LEAD
        share = CONNECTIONS // PROCESSES
        order = PhotoOrder(port, way, 1, share, start, start + seconds, lead=LEAD, photos=photos)
        return (await run_in(clients, PROCESSES, order)).latencies

    await load("ceiling", seconds / 2)  # the clients' processes start
    rounds: dict[str, list[list[float]]] = {way: [] for way in about["ways"]}
    for number in range(ROUNDS):
        for way, results in rounds.items():
            if len(results) == number:  # one that has failed is not tried again
                with carrying_on(way):
                    results.append(await load(way, seconds))
                    print(
                        f"{way}: {len(results[-1]) / seconds:,.0f}/s", file=sys.stderr, flush=True
                    )
    ways = {
        way: {
            "requests_per_second": statistics.median(map(len, results)) / seconds,
            "each_round": [len(latencies) / seconds for latencies in results],
            "p99_ms": p99_ms([one for latencies in results for one in latencies]),
        }
        for way, results in rounds.items()
        if results
    }
    return {"device": about["device"], "ways": ways, "errors": failures}


def judge(ways: dict[str, Any]) -> list[Row]:
    rates = {way: figures["requests_per_second"] for way, figures in ways.items()}
    rows = []
    for kind, target in TARGETS.items():
        peers = [way for way, rate in rates.items() if way.startswith(kind) and rate]
        if peers and "aiogpu" in rates:
            best, work = (
                max(peers, key=rates.__getitem__),
                f"the example at {CONNECTIONS} connections",
            )
            rows.append(
                Row("cuda", work, rates["aiogpu"], "requests/s", best, rates[best], None, target)
            )
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.classify", description=__doc__)
    parser.add_argument("--device", default="cuda", help="a selector")
    parser.add_argument("--model", default="resnet50", help="torchvision's, with random weights")
    parser.add_argument("--seconds", type=float, default=1, help="of each of a way's 3 rounds")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    with (
        server("benchmarks.classify_app", arguments.device, model=arguments.model) as (port, _),
        ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as clients,
    ):
        measuring = measure(port, clients, arguments.seconds)
        report = asyncio.run(asyncio.wait_for(measuring, 120 + 25 * arguments.seconds))
    print(f"{report['device']}; {arguments.model}\n\n| way | requests/s | p99, ms |\n|---|---|---|")
    for way, row in report["ways"].items():
        print(f"| {way} | {row['requests_per_second']:,.0f} | {row['p99_ms'] or math.nan:.1f} |")
    print()
    print_table(rows := judge(report["ways"]))
    return finish(report, rows, arguments.json)


if __name__ == "__main__":
    sys.exit(main())
