"""Keeps devices busy from many tasks, and fails on a wrong value, a hang or anything that grows.

    python -m benchmarks.soak --device opencl --device vulkan --seconds 600
    python -m benchmarks.soak --device vulkan --operations 2500000 --json soak.json
    python -m benchmarks.soak --device vulkan --operations 50000000 --processes 4
    python -m benchmarks.soak --device cuda --library torch cupy

All the devices run at once, on one loop in each process. Linux only: it reads /proc.
"""

import argparse
import contextlib
import faulthandler
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import anyio

import aiogpu
from benchmarks import soak_processes
from benchmarks.soak_work import LIBRARIES, Shared, Worker

MIB = 1 << 20
# What each measure may rise by and still be flat. Build workers and their pipes come and go.
SLACK = {"host_mib": 24, "pool_mib": 16, "card_mib": 64, "threads": 2, "fds": 4}
LEAST_SAMPLES = 12
HANG_STATUS = 3


def growth(samples):
    """For each measure: the end of the run against the peak of its second quarter.

    The first quarter is the warm-up, in which pools and caches fill.
    """
    quarter = len(samples) // 4
    rises = {}
    for name in SLACK:
        early, late = (
            [sample[name] for sample in part if sample[name] is not None]
            for part in (samples[quarter : 2 * quarter], samples[-quarter:])
        )
        if early and late:
            rises[name] = round(statistics.median(late) - max(early), 1)
    return rises


def verdict(samples):
    """What is wrong with these samples: nothing, if they are flat."""
    if len(samples) < LEAST_SAMPLES:
        return [f"{len(samples)} samples are too few to judge; run longer, or lower --interval"]
    rises = growth(samples).items()
    return [f"{name} rose by {rise} after warm-up" for name, rise in rises if rise > SLACK[name]]


def card_mib():
    """The memory in use on NVIDIA's cards, by any process. None without them."""
    if shutil.which("nvidia-smi"):
        command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        with contextlib.suppress(ValueError, OSError, subprocess.SubprocessError):
            return sum(map(int, subprocess.check_output(command, timeout=10).split()))
    return None


class Soak:
    def __init__(self, options):
        self.options = options
        self.devices = []
        self.workers = set()
        self.samples = []
        self.seconds = {}
        self.began = self.heartbeat = time.monotonic()
        self.over = threading.Event()

    async def run(self, cache_dir):
        async with contextlib.AsyncExitStack() as stack:
            for selector in self.options.device or [None]:
                gpu = await stack.enter_async_context(aiogpu.open(selector, cache_dir=cache_dir))
                self.devices.append(shared := Shared(gpu, self.options.library))
                await shared.warm_up()
            self.began = time.monotonic()
            async with anyio.create_task_group() as sampling:
                sampling.start_soon(self.sample)
                async with anyio.create_task_group() as group:
                    for shared in self.devices:
                        for number in range(self.options.tasks):
                            seed = f"{self.options.seed}/{self.options.part or 0}/{number}"
                            group.start_soon(self.work, shared, seed)
                sampling.cancel_scope.cancel()

    async def work(self, shared, seed):
        self.workers.add(worker := Worker(shared, seed))
        await worker.start()
        while not self.is_done(shared):
            await worker.round()
        self.workers.remove(worker)
        self.seconds[shared] = time.monotonic() - self.began

    def is_done(self, shared):
        if self.options.operations:
            return shared.operations.total() >= self.options.operations
        return time.monotonic() - self.began >= self.options.seconds

    async def sample(self):
        while True:
            self.heartbeat = time.monotonic()
            pools = [shared.gpu.statistics() for shared in self.devices]
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            sample = {
                "seconds": round(self.heartbeat - self.began, 2),
                "operations": sum(shared.operations.total() for shared in self.devices),
                "host_mib": round(pages * os.sysconf("SC_PAGE_SIZE") / MIB, 1),
                "pool_mib": round(sum(p.bytes_in_use + p.bytes_pooled for p in pools) / MIB, 1),
                "threads": len(os.listdir("/proc/self/task")),
                "fds": len(os.listdir("/proc/self/fd")),
                "card_mib": None,
            }
            if not self.options.part:  # the figure is of all processes, so one of them takes it
                sample["card_mib"] = await anyio.to_thread.run_sync(card_mib)
            if len(self.samples) % 30 == 0:
                print(sample, flush=True)
            self.samples.append(sample)
            await anyio.sleep(self.options.interval)

    def watch(self):
        """On a thread, so that it also catches a frozen loop. One stuck task is a hang too."""
        while not self.over.wait(1):
            limit = time.monotonic() - self.options.hang_seconds
            stuck = Counter(w.doing for w in self.workers.copy() if w.last_round < limit)
            if stuck or self.heartbeat < limit:
                self.report([f"hang: {dict(stuck) or 'the loop, opening or closing'}"])
                faulthandler.dump_traceback()
                os._exit(HANG_STATUS)

    def report(self, problems):
        devices = [
            {
                "device": shared.gpu.info.name,
                "backend": shared.gpu.backend,
                "seconds": round(self.seconds.get(shared, time.monotonic() - self.began), 1),
                "operations": shared.operations.total(),
                **shared.operations,
                **shared.events,
            }
            for shared in self.devices
        ]
        result = {
            "tasks": self.options.tasks,
            "devices": devices,
            "growth": growth(self.samples),
            "problems": problems,
        }
        publish(self.options, {**result, "samples": self.samples})


def publish(options, result):
    if options.part is None or result["problems"]:
        summary = {name: value for name, value in result.items() if name != "samples"}
        print(json.dumps(summary, indent=2), flush=True)
    if options.json:
        options.json.write_text(json.dumps(result))


def parse(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", action="extend", nargs="+", metavar="SELECTOR")
    parser.add_argument(
        "--library", nargs="+", choices=LIBRARIES, default=[], help="to call as well as NumPy"
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, default=60)
    length.add_argument("--operations", type=int, help="on each device, by all processes")
    parser.add_argument("--json", type=Path, help="where to save the result and every sample")
    parser.add_argument("--tasks", type=int, default=256, help="on each device, in each process")
    parser.add_argument("--processes", type=int, default=1, help="each opens every device")
    parser.add_argument("--part", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--loop", choices=("asyncio", "uvloop", "trio"), default="asyncio")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--interval", type=float, default=1, help="seconds between samples")
    parser.add_argument("--hang-seconds", type=float, default=120)
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    if options.processes > 1:
        status, result = soak_processes.run(options)
        publish(options, result)
        return status
    soak = Soak(options)
    threading.Thread(target=soak.watch, daemon=True).start()
    try:
        # A cache of its own, which the builds that never repeat would otherwise litter.
        with tempfile.TemporaryDirectory(prefix="aiogpu-soak-") as cache_dir:
            anyio.run(
                soak.run,
                cache_dir,
                backend="trio" if options.loop == "trio" else "asyncio",
                backend_options={"use_uvloop": True} if options.loop == "uvloop" else {},
            )
    except Exception as error:
        soak.report([repr(error)])
        raise
    finally:
        soak.over.set()
    problems = verdict(soak.samples)
    soak.report(problems)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
