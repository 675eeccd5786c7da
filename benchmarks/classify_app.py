"""The server that benchmarks.classify measures: the example's route, with several ways to run it.

They share the model, the decoding and the answer. The peers use PyTorch alone.
"""

import asyncio
import gc
import io
import socket
import sys
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
import torchvision
import uvicorn
from fastapi import FastAPI, Request
from PIL import Image

import aiogpu
from benchmarks.classify_load import TOLERANCE
from benchmarks.measure import carrying_on, failures
from benchmarks.service_process import serve_from_arguments
from examples import classify as example
from examples.classify import CONCURRENCY, SIDE, SIZES, Classify

PHOTOS = 16
BLANK = np.zeros((SIDE, SIDE, 3), "u1")


def photos() -> list[bytes]:
    """Smooth JPEGs of 400x300, each brighter than the last, so that their answers differ."""
    random, files = np.random.default_rng(0), []
    for number in range(PHOTOS):
        coarse = random.integers(12 * number, 12 * number + 64, (30, 40, 3)).astype("u1")
        Image.fromarray(coarse).resize((400, 300)).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    return files


class Plain:
    """The model as PyTorch's own users call it, from a thread."""

    def __init__(self, name: str) -> None:
        torch.manual_seed(0)
        self.model = torchvision.models.get_model(name, weights=None).eval().to("cuda")
        self._mean, self._deviation = (
            255 * torch.tensor(values, device="cuda").view(3, 1, 1)
            for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        )
        # Random weights give huge logits, and then every image has one label with probability 1.
        with torch.no_grad():
            last = [each for each in self.model.modules() if isinstance(each, torch.nn.Linear)][-1]
            last.weight /= self._logits(torch.from_numpy(BLANK[None])).std()

    def one(self, image: np.ndarray) -> np.ndarray:
        return self.probabilities(torch.tensor(image[None]))[0]

    def probabilities(self, pixels: torch.Tensor) -> np.ndarray:
        with torch.inference_mode():
            return self._logits(pixels).softmax(1).cpu().numpy()

    def _logits(self, pixels: torch.Tensor) -> torch.Tensor:
        planes = pixels.to("cuda", non_blocking=True).permute(0, 3, 1, 2).contiguous()
        return self.model((planes - self._mean) / self._deviation)


class BatchingByHand:
    """A queue, and tasks that each take what has gathered to a thread, stream and pinned array."""

    def __init__(self, plain: Plain) -> None:
        self._plain = plain
        self._queue = asyncio.Queue[tuple[np.ndarray, asyncio.Future[np.ndarray]]]()
        self._tasks: list[asyncio.Task[None]] = []

    async def add_worker(self) -> None:
        thread = ThreadPoolExecutor(
            1, initializer=torch.cuda.set_stream, initargs=(torch.cuda.Stream(),)
        )
        pinned = torch.zeros((SIZES[-1], *BLANK.shape), dtype=torch.uint8, pin_memory=True)

        def work(images: list[np.ndarray]) -> np.ndarray:
            np.stack(images, out=pinned.numpy()[: len(images)])
            return self._plain.probabilities(pinned[: min(n for n in SIZES if n >= len(images))])

        run = partial(asyncio.get_running_loop().run_in_executor, thread, work)
        for size in SIZES:
            await run([BLANK] * size)
        self._tasks.append(asyncio.create_task(self._serve(run)))

    async def __call__(self, image: np.ndarray) -> np.ndarray:
        self._queue.put_nowait((image, future := asyncio.Future[np.ndarray]()))
        return await future

    async def _serve(self, run: Any) -> None:
        while True:
            batch = [await self._queue.get()]
            while len(batch) < SIZES[-1] and not self._queue.empty():
                batch.append(self._queue.get_nowait())
            results = await run([image for image, _ in batch])
            for (_, future), result in zip(batch, results, strict=False):
                if not future.done():
                    future.set_result(result)


async def make_ways(gpu: aiogpu.Device, plain: Plain) -> dict[str, Classify]:
    ways: dict[str, Classify] = {}
    with carrying_on("the example"):
        batcher = partial(aiogpu.Batcher, await example.load(gpu, plain.model), max_size=SIZES[-1])
        ways["aiogpu"] = batcher(concurrency=CONCURRENCY)
        ways["aiogpu-2-at-once"] = batcher(concurrency=2, max_wait=0.04)
    ways["unbatched-to_thread"] = partial(asyncio.to_thread, plain.one)
    # Many threads fight for the GIL, so one may be quicker.
    run = asyncio.get_running_loop().run_in_executor
    ways["unbatched-1-thread"] = partial(run, ThreadPoolExecutor(1), plain.one)
    for workers in (1, 2):
        with carrying_on("batching by hand"):
            by_hand = BatchingByHand(plain)
            for _ in range(workers):
                await by_hand.add_worker()
            ways[f"by-hand-{workers}-at-once"] = by_hand
    return ways


async def serve(selector: str | None, listener: socket.socket, model: str) -> None:
    start, plain, files = time.perf_counter(), Plain(model), photos()
    images = [example.decode(file) for file in files]
    expected = [plain.one(image) for image in images]
    async with aiogpu.open(selector or "cuda") as gpu:
        ways = await make_ways(gpu, plain)
        for name, way in list(ways.items()):
            with carrying_on(name):
                del ways[name]
                # Twice, which also reaches all the threads of `to_thread`, for their cuDNN plans.
                got = await asyncio.gather(*map(way, 2 * images))
                np.testing.assert_allclose(got, 2 * expected, rtol=TOLERANCE, atol=1e-5)
                ways[name] = way

        async def no_model(image: np.ndarray) -> np.ndarray:
            return expected[0]

        ways["ceiling"] = no_model
        app = FastAPI(openapi_url=None)

        @app.post("/run/{way}")
        async def run(request: Request) -> list[dict[str, Any]]:
            return await example.answer(request, ways[request.path_params["way"]])

        @app.get("/about")
        async def about() -> dict[str, Any]:
            return {
                "device": f"{gpu.backend}: {gpu.info.name}, {gpu.info.driver}",
                "ways": list(ways),
                "errors": failures,
                "photos": [b64encode(file).decode() for file in files],
                "probabilities": [float(each.max()) for each in expected],
            }

        print(f"(warming up took {time.perf_counter() - start:.1f} s)", file=sys.stderr)
        gc.freeze()
        config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=60)
        await uvicorn.Server(config).serve([listener])


if __name__ == "__main__":
    serve_from_arguments(serve, "model")
