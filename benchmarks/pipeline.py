"""4K frames through `aiogpu.pipeline` at depth 3, against its slowest stage alone."""

import argparse
import asyncio
import itertools
import json
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import numpy as np

import aiogpu
from benchmarks import mixing

SHAPE = (2160, 3840)  # of 32-bit pixels
DEPTH = 3
SLOTS = DEPTH + 1  # the consumer holds one frame while DEPTH more are under way
FRAMES = SLOTS + 1  # so that a slot's next frame differs from its last
TARGET = 0.8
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

    def check(self, index: int, part: Any = np.s_[:]) -> None:
        actual, expected = self.outputs[index % SLOTS], self.expected[index % FRAMES]
        if not np.array_equal(actual[part], expected[part]):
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
                self.check(index, SAMPLE)  # all of a frame would take longer to check than to make
                count += 1
        elapsed = time.perf_counter() - start
        self.check(count - 1)
        return count / elapsed


async def compare(frames: Frames, seconds: float) -> dict[str, Any]:
    async with aiogpu.pipeline(range(FRAMES), frames.whole, depth=DEPTH) as results:
        async for index in results:
            frames.check(index)
    stages = {"upload": frames.upload, "compute": frames.compute, "download": frames.download}
    stages |= {"both_transfers": frames.both_transfers, "pipeline": frames.whole}
    rates: dict[tuple[str, int], list[float]] = {}
    for _ in range(3):
        for name, stage in stages.items():
            for depth in (1, DEPTH):
                rate = await frames.rate(stage, depth, seconds * (4 if name == "pipeline" else 1))
                rates.setdefault((name, depth), []).append(rate)
    median = {key: statistics.median(values) for key, values in rates.items()}
    # A stage alone is credited with its better depth.
    alone = {name: max(median[name, 1], median[name, DEPTH]) for name in list(stages)[:3]}
    return {
        "rounds": frames.rounds,
        **alone,
        "both_transfers": median["both_transfers", DEPTH],
        "in_turn": median["pipeline", 1],
        "pipeline": median["pipeline", DEPTH],
        "ratio": median["pipeline", DEPTH] / min(alone.values()),
    }


async def rounds_for(frames: Frames, rate: float) -> int:
    """Makes the kernel as slow as a transfer, where missing overlap costs the most."""
    for _ in range(12):
        factor = await frames.rate(frames.compute, DEPTH, 0.02) / rate
        frames.rounds = min(max(round(frames.rounds * min(factor, 30)), 1), mixing.CPU_ROUNDS)
    return frames.rounds


async def measure(selector: str | None, seconds: float) -> dict[str, Any]:
    rows = []
    async with aiogpu.open(selector) as gpu:
        for memory in ("pinned", "ordinary"):
            frames = await Frames.make(gpu, memory == "pinned")
            frames.set_rounds(1)
            light = await compare(frames, seconds)
            rows.append({"memory": memory, "kernel": "light", **light})
            transfer = min(light["upload"], light["download"])
            if light["compute"] > transfer:
                frames.set_rounds(await rounds_for(frames, transfer))
                rows.append(
                    {"memory": memory, "kernel": "matched", **await compare(frames, seconds)}
                )
        return {"device": f"{gpu.backend}: {gpu.info.name}, {gpu.info.driver}", "rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pipeline", description=__doc__)
    parser.add_argument("--device", help="a selector")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the measured times")
    arguments = parser.parse_args()
    report = asyncio.run(measure(arguments.device, 0.05 * arguments.scale))
    rates = ("upload", "compute", "download", "both_transfers", "in_turn", "pipeline")
    print(f"{report['device']}; frames a second\n")
    print(f"| memory | kernel | {' | '.join(rates)} | of the slowest (≥ {TARGET}) |")
    print("|---" * 9 + "|")
    for row in report["rows"]:
        cells = [row["memory"], row["kernel"], *(f"{row[name]:,.0f}" for name in rates)]
        verdict = "met" if row["ratio"] >= TARGET else "MISSED"
        print(f"| {' | '.join(cells)} | {row['ratio']:.2f}, {verdict} |")
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
