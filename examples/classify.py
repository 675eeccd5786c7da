"""Serves a torchvision network. Requests gather in batches, and the loop never waits for the card.

pip install ".[cuda,web]" torch torchvision
python -m examples.classify
curl --data-binary @photo.jpg http://127.0.0.1:8000/classify
"""

import argparse
import asyncio
import gc
import io
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import numpy as np
import torch
import torchvision
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from PIL import Image, ImageOps, UnidentifiedImageError

import aiogpu

SIDE = 224
# cuDNN makes a plan for each new shape, which is slow. So a batch is padded to one of these sizes.
SIZES = (1, 2, 4, 8, 16, 24, 32)
CONCURRENCY = 1  # two batches at once would be smaller, and their threads would compete for the GIL
MAX_BYTES = MAX_PIXELS = 1 << 24
FORMATS = ("JPEG", "PNG", "WEBP")
LABELS = torchvision.models.ResNet50_Weights.DEFAULT.meta["categories"]  # ImageNet's

# From bytes with the channels last to floats with them first, scaled as ImageNet's networks expect.
KERNEL = """
__global__ void normalise(const unsigned char *pixels, float *planes, int area) {
    const float mean[] = {0.485f, 0.456f, 0.406f}, deviation[] = {0.229f, 0.224f, 0.225f};
    int i = blockIdx.x * blockDim.x + threadIdx.x, image = i / area, at = i % area;
    for (int c = 0; c < 3; c++)
        planes[(3 * image + c) * area + at] = (pixels[3 * i + c] / 255.0f - mean[c]) / deviation[c];
}
"""

Classify = Callable[[np.ndarray], Awaitable[np.ndarray]]
ClassifyAll = Callable[[list[np.ndarray]], Awaitable[list[np.ndarray]]]


async def load(gpu: aiogpu.Device, model: torch.nn.Module) -> ClassifyAll:
    """A function from images to each one's probabilities, ready to serve."""

    def probabilities(planes: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode():
            return model(planes).softmax(1)

    normalise, predict = gpu.build(KERNEL).normalise, gpu.foreign(probabilities, "torch")
    await gpu.foreign(model.eval().cuda, "torch")()

    async def classify_all(images: list[np.ndarray]) -> list[np.ndarray]:
        count = len(images)
        async with gpu.stream():  # withdraws the work if the batch is cancelled
            pixels = await gpu.empty((count, SIDE, SIDE, 3), "u1")
            planes = await gpu.zeros((min(n for n in SIZES if n >= count), 3, SIDE, SIDE), "f4")
            for index, image in enumerate(images):
                await pixels[index : index + 1].write(image[None])
            normalise(count * SIDE * SIDE, pixels, planes, SIDE * SIDE)
            result = await predict(planes.readonly())  # PyTorch, after the kernel, on its memory
            return list(await result[:count].read())

    # PyTorch keeps the plans for each thread, so warm up with as many calls at once as will run.
    for size in SIZES:
        blank = [np.zeros((SIDE, SIDE, 3), "u1")] * size
        await asyncio.gather(*(classify_all(blank) for _ in range(CONCURRENCY)))
    return classify_all


def decode(data: bytes) -> np.ndarray:
    """The middle of the image as RGB, of shape (SIDE, SIDE, 3). Slow: call it in a thread."""
    too_large = HTTPException(413, f"the image has more than {MAX_PIXELS:,} pixels")
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height <= MAX_PIXELS:  # only the header has been read so far
                rgb = ImageOps.exif_transpose(image).convert("RGB")
                return np.asarray(ImageOps.fit(rgb, (SIDE, SIDE), Image.BILINEAR, bleed=1 / 16))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except UnidentifiedImageError:
        raise HTTPException(415, f"the body is not an image in {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise HTTPException(400, f"the image is damaged: {error}") from None
    raise too_large


async def answer(request: Request, classify: Classify) -> list[dict[str, Any]]:
    """The five likeliest labels for the image file in the body."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BYTES:
            raise HTTPException(413, f"the body has more than {MAX_BYTES:,} bytes")
    try:
        chances = await classify(await asyncio.to_thread(decode, bytes(body)))
    except aiogpu.OverloadedError:
        raise HTTPException(503, "too many images are waiting", {"Retry-After": "1"}) from None
    return [
        {"label": LABELS[i], "probability": float(chances[i])} for i in chances.argsort()[:-6:-1]
    ]


def create_app(model: torch.nn.Module, device: str = "cuda") -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with aiogpu.open(device) as gpu:
            classify_all = await load(gpu, model)
            async with aiogpu.Batcher(
                classify_all, max_size=SIZES[-1], concurrency=CONCURRENCY, max_pending=1000
            ) as app.state.batcher:
                yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    @app.post("/classify")
    async def classify(request: Request) -> list[dict[str, Any]]:
        return await answer(request, app.state.batcher)

    return app


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.classify")
    parser.add_argument("--model", default="resnet50", help="a classifier of 224x224 images")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--device", default="cuda", help="a selector, such as cuda:1")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    weights = None if options.random_weights else "DEFAULT"
    model = torchvision.models.get_model(options.model, weights=weights)
    gc.freeze()  # or each full collection stops the loop to walk all of PyTorch
    uvicorn.run(create_app(model, options.device), port=options.port)


if __name__ == "__main__":
    main()
