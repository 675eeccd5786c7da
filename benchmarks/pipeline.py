"""4K frames through `aiogpu.pipeline` at depth 3, over its slowest stage and the best overlap."""

import argparse
import asyncio
import itertools
import json
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import numpy as np

import aiogpu
from benchmarks import mixing
from benchmarks.measure import Row
from benchmarks.pipeline_by_hand import ByHand

SHAPE = (2160, 3840)  # of 32-bit pixels
DEPTH = 3
SLOTS = DEPTH + 1  # the consumer holds one frame while DEPTH more are under way
FRAMES = SLOTS + 1  # so that a slot's next frame differs from its last
OF_SLOWEST, OF_BEST_OVERLAP = 0.8, 0.95  # either is enough
MEMORIES = ("pinned", "ordinary")
# OpenCL's figure says nothing of the other drivers, which have no peer that overlaps by hand.
BOTH_TRANSFERS = ("both_transfers", "aiogpu's own upload and download at once, not by hand")
BEST_OVERLAP = {
    "opencl": ("by_hand", "pyopencl, pinned on three queues"),
    "vulkan": BOTH_TRANSFERS,
    "cuda": BOTH_TRANSFERS,
}
SAMPLE = np.s_[::269, ::383]
Stage = Callable[[int], Awaitable[Any]]


class Frames:
    """The stages, over rings of host arrays and device buffers. Items are frame numbers."""

    @classmethod
    async def make(cls, gpu: aiogpu.Device, pinned: bool) -> "Frames":
        async def host() -> np.ndarray:
            return await gpu.pinned(SHAPE, "u4") if pinned else np.empty(SHAPE, "u4")

        self = cls()
        self.kernel = await mixing.build(gpu)
        self.inputs = [await host() for _ in range(FRAMES)]
        self.outputs = [await host() for _ in range(SLOTS)]
        self.sources = [await gpu.zeros(SHAPE, "u4") for _ in range(SLOTS)]
        self.targets = [await gpu.zeros(SHAPE, "u4") for _ in range(SLOTS)]
        noise = np.random.default_rng(0).integers(0, 2**32, SHAPE, "u4")
        for index, frame in enumerate(self.inputs):
            np.add(noise, np.uint32(index * 1_000_003), out=frame)
        return self

    def set_rounds(self, rounds: int) -> None:
        self.rounds = rounds
        self.expected = [mixing.expected(frame, rounds) for frame in self.inputs]

    async def upload(self, index: int) -> None:
        await self.sources[index % SLOTS].write(self.inputs[index % FRAMES])

    def compute(self, index: int) -> aiogpu.Task:
        x, y = self.sources[index % SLOTS], self.targets[index % SLOTS]
        return self.kernel(x.size, x, y, mixing.FACTOR, self.rounds, local=mixing.LOCAL)

    async def download(self, index: int) -> None:
        await self.targets[index % SLOTS].read(self.outputs[index % SLOTS])

    async def both_transfers(self, index: int) -> None:
        """What the link and the host's memory carry when used both ways: the pipeline's ceiling."""
        await asyncio.gather(self.upload(index), self.download(index))

    async def whole(self, index: int) -> int:
        await self.upload(index)
        self.compute(index)
        await self.download(index)
        return index

    def check(self, index: int, actual: np.ndarray, in_full: bool) -> None:
        part = np.s_[:] if in_full else SAMPLE
        if not np.array_equal(actual[part], self.expected[index % FRAMES][part]):
            raise AssertionError(f"frame {index} is wrong")

    async def rate(self, stage: Stage, depth: int, seconds: float) -> float:
        """Frames a second, with filling and draining counted in."""
        if stage == self.whole:
            return await self._pipeline_rate(depth, seconds)
        # Plain tasks, as a pipeline would make the uploads take turns and so lower the bar.
        start, numbers = time.perf_counter(), itertools.count()

        async def repeat() -> None:
            while time.perf_counter() < start + seconds:
                await stage(next(numbers))

        await asyncio.gather(*(repeat() for _ in range(depth)))
        return next(numbers) / (time.perf_counter() - start)

    async def _pipeline_rate(self, depth: int, seconds: float) -> float:
        start, count = time.perf_counter(), 0

        async def numbers() -> AsyncIterator[int]:
            index = 0
            while index < SLOTS or time.perf_counter() < start + seconds:
                yield index
                index += 1

        async with aiogpu.pipeline(numbers(), self.whole, depth=depth) as results:
            async for index in results:
                # All of a frame would take longer to check than to make.
                self.check(index, self.outputs[index % SLOTS], False)
                count += 1
        elapsed = time.perf_counter() - start
        self.check(index, self.outputs[index % SLOTS], True)
        return count / elapsed


async def compare(frames: Frames, by_hand: ByHand | None, seconds: float) -> dict[str, Any]:
    async with aiogpu.pipeline(range(FRAMES), frames.whole, depth=DEPTH) as results:
        async for index in results:
            frames.check(index, frames.outputs[index % SLOTS], True)
    if by_hand:
        by_hand.rate(frames.rounds, 0, frames.check)
    stages = {"upload": frames.upload, "compute": frames.compute, "download": frames.download}
    rates: defaultdict[str, list[float]] = defaultdict(list)
    for _ in range(3):
        for name, stage in stages.items():
            rates[f"{name}, singly"].append(await frames.rate(stage, 1, seconds))
            rates[name].append(await frames.rate(stage, DEPTH, seconds))
        rates["in_turn"].append(await frames.rate(frames.whole, 1, seconds))
        # These three are compared, so they bear the same share of filling and draining.
        rates["both_transfers"].append(await frames.rate(frames.both_transfers, DEPTH, 4 * seconds))
        rates["pipeline"].append(await frames.rate(frames.whole, DEPTH, 4 * seconds))
        if by_hand:
            rates["by_hand"].append(by_hand.rate(frames.rounds, 4 * seconds, frames.check))
    median = {name: statistics.median(values) for name, values in rates.items()}
    for name in stages:  # a stage alone is credited with its better depth
        median[name] = max(median[name], median.pop(f"{name}, singly"))
    slowest = min(median[name] for name in stages)
    return {"rounds": frames.rounds, **median, "slowest": slowest}


def judge(backend: str, case: dict[str, Any]) -> dict[str, Any]:
    work = f"4K frames, {case['memory']} memory, {case['kernel']} kernel"
    key, peer = BEST_OVERLAP[backend]
    slowest, overlap = (
        Row(backend, work, case["pipeline"], "frames/s", name, rate, at_least=target)
        for name, rate, target in (
            ("its slowest stage", case["slowest"], OF_SLOWEST),
            (peer, case[key], OF_BEST_OVERLAP),
        )
    )
    slowest.announce()
    overlap.announce()
    met = slowest.met or overlap.met
    return {**case, "ratio": slowest.value, "of_best_overlap": overlap.value, "met": met}


async def rounds_for(frames: Frames, rate: float) -> int:
    """Makes the kernel as slow as a transfer, where missing overlap costs the most."""
    for _ in range(12):
        factor = await frames.rate(frames.compute, DEPTH, 0.02) / rate
        frames.rounds = min(max(round(frames.rounds * min(factor, 30)), 1), mixing.CPU_ROUNDS)
    return frames.rounds


async def measure(selector: str | None, memories: list[str], seconds: float) -> dict[str, Any]:
    rows, by_hand = [], None
    async with aiogpu.open(selector) as gpu:
        for memory in memories:
            frames = await Frames.make(gpu, memory == "pinned")
            if gpu.backend == "opencl" and by_hand is None:
                by_hand = ByHand(gpu.info, frames.inputs, DEPTH)
            frames.set_rounds(1)
            light = await compare(frames, by_hand, seconds)
            rows.append(judge(gpu.backend, {"memory": memory, "kernel": "light", **light}))
            transfer = min(light["upload"], light["download"])
            if light["compute"] > transfer:
                frames.set_rounds(await rounds_for(frames, transfer))
                matched = await compare(frames, by_hand, seconds)
                rows.append(judge(gpu.backend, {"memory": memory, "kernel": "matched", **matched}))
        device = f"{gpu.backend}: {gpu.info.name}, {gpu.info.driver}"
        return {"device": device, "best_overlap": BEST_OVERLAP[gpu.backend][1], "rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pipeline", description=__doc__)
    parser.add_argument("--device", help="a selector")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the measured times")
    parser.add_argument("--memory", nargs="+", choices=MEMORIES, default=list(MEMORIES))
    arguments = parser.parse_args()
    report = asyncio.run(measure(arguments.device, arguments.memory, 0.03 * arguments.scale))
    rates = ["upload", "compute", "download", "both_transfers", "by_hand", "in_turn", "pipeline"]
    rates = [name for name in rates if name in report["rows"][0]]
    ratios = [f"of the slowest (≥ {OF_SLOWEST})", f"of the best overlap (≥ {OF_BEST_OVERLAP})"]
    print(f"{report['device']}; frames a second; the best overlap is {report['best_overlap']}\n")
    print(f"| memory | kernel | {' | '.join(rates + ratios)} | either |")
    print("|---" * (len(rates) + 5) + "|")
    for row in report["rows"]:
        cells = [row["memory"], row["kernel"], *(f"{row[name]:,.0f}" for name in rates)]
        cells += [f"{row['ratio']:.2f}", f"{row['of_best_overlap']:.2f}"]
        print(f"| {' | '.join(cells)} | {'met' if row['met'] else 'MISSED'} |")
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
