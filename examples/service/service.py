"""The way of one request: admission, upload, decoding, the device, encoding."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

import aiogpu

from . import images
from .filters import Filters
from .metrics import Metrics
from .settings import Settings

T = TypeVar("T")


def try_later(reason: str) -> HTTPException:
    return HTTPException(503, reason, headers={"Retry-After": "1"})


@dataclass
class Service:
    settings: Settings
    pool: aiogpu.Pool[Filters]
    threads: Executor
    metrics: Metrics
    under_way: int = 0

    async def answer(self, name: str, request: Request) -> bytes:
        """The filtered image as a PNG. Every way of failing is an HTTPException."""
        # Refused before the body is read, so that overload costs no memory.
        if self.under_way >= self.settings.max_requests:
            raise try_later("too many requests are under way")
        self.under_way += 1
        try:
            with self.metrics.under_way.track_inprogress():
                async with asyncio.timeout(self.settings.deadline):
                    data = await read_body(request, self.settings.max_bytes)
                    return await while_connected(request, self._filter(name, data))
        except TimeoutError:
            raise HTTPException(504, f"not done in {self.settings.deadline:g} s") from None
        except ClientDisconnect:
            raise HTTPException(499, "the client left") from None  # only the metrics see this
        except (aiogpu.OverloadedError, aiogpu.OutOfMemoryError):
            raise try_later("the device is full") from None
        except aiogpu.DeviceLostError:
            raise try_later("the device was lost, and is being reopened") from None
        finally:
            self.under_way -= 1

    async def _filter(self, name: str, data: bytes) -> bytes:
        pixels = await self._in_thread("decode", images.decode, data, self.settings.max_pixels)
        async with self.pool.acquire() as filters:
            width, height = filters.largest()
            if pixels.shape[1] > width or pixels.shape[0] > height:
                raise HTTPException(413, f"the image is over {width:,} wide or {height:,} high")
            with self.metrics.seconds.labels("device").time():
                pixels = await filters.apply(name, pixels)
            now = filters.gpu.statistics()
            self.metrics.device_bytes.set(now.bytes_in_use + now.bytes_pooled)
        return await self._in_thread("encode", images.encode, pixels, data)

    async def _in_thread(self, step: str, function: Callable[..., T], *args: object) -> T:
        with self.metrics.seconds.labels(step).time():
            return await asyncio.get_running_loop().run_in_executor(self.threads, function, *args)


async def read_body(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"the body is larger than {limit:,} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():  # a chunked body declares no length
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


async def while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Cancels `work` if the client leaves. Left alone, the server would let it run to its end."""
    working = asyncio.create_task(work)
    leaving = asyncio.create_task(request.receive())  # after the body comes only the disconnect
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        leaving.cancel()
        await asyncio.gather(working, leaving, return_exceptions=True)
    if working.cancelled():
        raise ClientDisconnect
    return working.result()
