"""The routes, what they refuse, and the lifespan that loads the model."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from fastapi import FastAPI, HTTPException, Request, Response
from starlette.requests import ClientDisconnect

import aiogpu

from .encoder import SIZES, Encoder, Sentence, bucket_of
from .model import DEFAULT, Vocabulary, read_model

MAX_BYTES = 1 << 20
MAX_TEXTS = 256  # in a request
MAX_REQUESTS = 512  # whose bodies have come, and that are not answered yet
MAX_PENDING = 4096  # texts that wait for a batch


def try_later(reason: str) -> HTTPException:
    return HTTPException(503, reason, {"Retry-After": "1"})


async def body_of(request: Request) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BYTES:
                raise HTTPException(413, f"the body has more than {MAX_BYTES:,} bytes")
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    return bytes(body)


def texts_in(body: bytes) -> list[str]:
    try:
        asked = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"the body is not JSON: {error}") from None
    texts = asked.get("texts") if isinstance(asked, dict) else None
    if not isinstance(texts, list) or not texts:
        raise HTTPException(422, 'the body must be {"texts": [...]}, with one string or more')
    if len(texts) > MAX_TEXTS:
        raise HTTPException(413, f"there are more than {MAX_TEXTS} texts")
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise HTTPException(422, f"texts[{number}] is not a string")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise HTTPException(422, f"texts[{number}] has a lone surrogate") from None
    return texts


def render(embeddings: list[np.ndarray], tokens: list[int], truncated: list[bool]) -> str:
    # A row at a time, as one call for all of them would keep the GIL from the loop.
    rows = ",".join(json.dumps(row.tolist()) for row in embeddings)
    return f'{{"embeddings": [{rows}], "tokens": {tokens}, "truncated": {json.dumps(truncated)}}}'


@dataclass
class Service:
    gpu: aiogpu.Device
    vocabulary: Vocabulary
    batcher: aiogpu.Batcher
    under_way: int = 0

    async def answer(self, body: bytes) -> str:
        if self.under_way >= MAX_REQUESTS:
            raise try_later("too many requests are under way")
        self.under_way += 1
        try:
            sentences, truncated = await asyncio.to_thread(
                lambda: self.vocabulary.tokenise(texts_in(body))
            )
            embeddings = await self._embed(sentences)
            return await asyncio.to_thread(render, embeddings, [*map(len, sentences)], truncated)
        finally:
            self.under_way -= 1

    async def _embed(self, sentences: list[list[int]]) -> list[np.ndarray]:
        calls = [asyncio.ensure_future(self.batcher(sentence)) for sentence in sentences]
        try:
            return await asyncio.gather(*calls)
        except aiogpu.OverloadedError:
            raise try_later("too many texts are waiting") from None
        finally:
            for call in calls:
                call.cancel()  # so that a refused request's other texts leave the queue


def create_app(model: str = DEFAULT, device: str | None = None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        vocabulary, weights = await asyncio.to_thread(read_model, model)
        async with aiogpu.open(device) as gpu:
            encoder = await Encoder.load(gpu, weights)
            del weights  # the host's copy

            async def encode(sentences: list[Sentence]) -> list[np.ndarray]:
                return list(await encoder.encode(sentences))

            async with aiogpu.Batcher(
                encode, max_size=SIZES[-1], max_pending=MAX_PENDING, key=bucket_of
            ) as batcher:
                app.state.service = Service(gpu, vocabulary, batcher)
                yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    @app.post("/embed")
    async def embed(request: Request) -> Response:
        answer = await app.state.service.answer(await body_of(request))
        return Response(answer, media_type="application/json")

    @app.get("/health")
    async def health() -> dict[str, Any]:
        service: Service = app.state.service
        return {
            "device": service.gpu.info.name,
            "backend": service.gpu.backend,
            "max_tokens": service.vocabulary.limit,
            "statistics": asdict(service.gpu.statistics()),
        }

    return app
