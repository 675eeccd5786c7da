"""Finds the edges in photos from many tasks at once, on each backend, and checks the result."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

import anyio
import numpy as np

import aiogpu
from examples.edges import images, reference
from examples.edges.detector import Detector

MAX_FRAMES = 128
MAX_TASKS = 32
PIXEL_BUDGET = 40_000_000  # large photos are repeated less, which bounds time and memory


class Heartbeat:
    """Notes how late the event loop is, at worst, to wake a task that sleeps for 1 ms."""

    worst = 0.0

    async def run(self) -> None:
        while True:
            due = perf_counter() + 0.001
            await anyio.sleep(0.001)
            self.worst = max(self.worst, perf_counter() - due)


async def detect_all(detect: Detector, frames: Sequence[np.ndarray]) -> list[np.ndarray]:
    results: dict[int, np.ndarray] = {}
    waiting = enumerate(frames)

    async def work() -> None:
        for index, frame in waiting:
            results[index] = await detect(frame)

    async with anyio.create_task_group() as group:
        for _ in range(min(MAX_TASKS, len(frames))):
            group.start_soon(work)
    return [results[index] for index in range(len(frames))]


async def run_on(gpu: aiogpu.Device, photos: list[np.ndarray]) -> list[np.ndarray]:
    """Pushes the photos through the device many times over, and prints how it went."""
    pixels = sum(photo.shape[0] * photo.shape[1] for photo in photos)
    frames = photos * max(1, min(MAX_FRAMES // len(photos), PIXEL_BUDGET // pixels))
    print(f"{gpu.info.name} ({gpu.backend})", flush=True)
    # Python's full collections stop the loop. This spares them all that start-up has imported.
    gc.freeze()
    heartbeat = Heartbeat()
    async with anyio.create_task_group() as group:
        group.start_soon(heartbeat.run)
        began = perf_counter()
        detect = Detector(gpu)
        await detect_all(detect, photos)
        warm, before = perf_counter(), gpu.statistics()
        results = await detect_all(detect, frames)
        ended, after = perf_counter(), gpu.statistics()
        group.cancel_scope.cancel()
    batched = (after.launches - before.launches) / (after.submissions - before.submissions)
    print(f"  build and first pass     {warm - began:.2f} s")
    print(f"  frames                   {len(frames)}, by {min(MAX_TASKS, len(frames))} tasks")
    print(f"  frames per second        {len(frames) / (ended - warm):.1f}")
    print(f"  launches per submission  {batched:.1f}")
    print(f"  loop's worst stall       {heartbeat.worst * 1000:.1f} ms")
    return results


async def best_of_each_backend() -> list[aiogpu.DeviceInfo]:
    best: dict[str, aiogpu.DeviceInfo] = {}
    for info in await aiogpu.devices() + await aiogpu.devices("cuda"):
        best.setdefault(info.backend, info)
    return list(best.values())


async def demo(paths: list[Path], output: Path, selector: str | None) -> bool:
    """Whether every device worked. One that fails does not stop the next."""
    photos = [images.load(path) for path in paths]
    expected = [reference.edges(photo) for photo in photos]
    # With no device at all, opening None raises the error that says what to install.
    found = [] if selector else await best_of_each_backend()
    choices: Sequence[aiogpu.DeviceInfo | str | None] = found or [selector]
    right = []
    for choice in choices:
        try:
            async with aiogpu.open(choice) as gpu:
                results = await run_on(gpu, photos)
        except* aiogpu.Error as group:
            print(f"error: {first_of(group)}", file=sys.stderr)
        else:
            same = [np.array_equal(got, expected[i % len(photos)]) for i, got in enumerate(results)]
            print(f"  equal to NumPy's         {sum(same)} of {len(same)}")
            if all(same):
                right.append(results[: len(photos)])
            else:
                print("error: this device gave wrong pixels", file=sys.stderr)
    if right:
        images.save(output, photos, right[0])
        print(f"wrote {output}")
    return len(right) == len(choices)


def first_of(error: BaseException) -> BaseException:
    """Many tasks fail for one reason, so one error from their task groups tells it all."""
    if isinstance(error, BaseExceptionGroup):
        return first_of(error.exceptions[0])
    return error.__cause__ or error if isinstance(error, aiogpu.DependencyError) else error


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    add = parser.add_argument
    add("images", metavar="IMAGE", nargs="*", type=Path, help="default: a sample photo")
    add("--output", metavar="PATH", type=Path, default=Path("demo.png"), help="default: demo.png")
    add(
        "--device",
        metavar="SELECTOR",
        default=os.environ.get("AIOGPU_DEVICE"),
        help="such as cuda or opencl:1; default: AIOGPU_DEVICE, else each backend's best",
    )
    options = parser.parse_args(arguments)
    paths = options.images or [images.sample_photo()]
    if options.output.resolve() in [path.resolve() for path in paths]:
        parser.error(f"{options.output} is an input; choose another --output")
    try:
        return 0 if anyio.run(demo, paths, options.output, options.device) else 1
    except images.ImageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
