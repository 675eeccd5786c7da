"""The routes, and the lifespan that opens the device."""

import asyncio
import os
import uuid
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import structlog
from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse
from prometheus_client import CONTENT_TYPE_LATEST

import aiogpu

from .filters import WEIGHTS, Filters
from .metrics import Metrics
from .service import Service, try_later
from .settings import Settings

router = APIRouter()


def create_app(settings: Settings | None = None) -> FastAPI:
    """An app on the device that AIOGPU_DEVICE names, or else the best one."""
    limits = settings or Settings.from_environment()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        # Each worker process opens its own device here, on the loop that will serve with it.
        with ThreadPoolExecutor(limits.threads) as threads, closing(Metrics()) as metrics:
            # Even a pool of one is worth having: it reopens a device that is lost.
            async with aiogpu.open_pool(Filters.load, [None]) as pool:
                app.state.service = Service(limits, pool, threads, metrics)
                yield

    # FastAPI's own documentation pages load their scripts from other hosts.
    app = FastAPI(title="Image filters", lifespan=lifespan, docs_url=None, redoc_url=None)
    app.include_router(router)
    return app


@router.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("page.html"))


@router.get("/filters")
async def filter_names() -> list[str]:
    return list(WEIGHTS)


@router.post("/filters/{name}")
async def filter_image(name: str, request: Request) -> Response:
    """Takes an image file as the body, and returns a PNG."""
    service: Service = request.app.state.service
    request_id, status = uuid.uuid4().hex, 500
    try:
        if name not in WEIGHTS:
            raise HTTPException(404, f"there is no filter {name!r}; try {', '.join(WEIGHTS)}")
        # Whatever aiogpu logs about this request's work carries the id.
        with structlog.contextvars.bound_contextvars(request_id=request_id):
            png = await service.answer(name, request)
        status = 200
        return Response(png, media_type="image/png", headers={"X-Request-Id": request_id})
    except HTTPException as refusal:
        status = refusal.status_code
        raise
    finally:
        service.metrics.requests.labels(status).inc()


@router.get("/health")
async def health(request: Request) -> dict[str, Any]:
    """Queues no work, so it answers at once however busy the device is."""
    service: Service = request.app.state.service
    try:
        async with asyncio.timeout(0.5), service.pool.acquire() as filters:
            return {
                "device": filters.gpu.info.name,
                "backend": filters.gpu.backend,
                "worker": os.getpid(),
                "under_way": service.under_way,
                "statistics": asdict(filters.gpu.statistics()),
            }
    except (TimeoutError, aiogpu.DeviceLostError):
        raise try_later("the device was lost, and is being reopened") from None


@router.get("/metrics")
def report_metrics(request: Request) -> Response:
    """Not async, so FastAPI runs it in a thread: with several workers it reads files."""
    return Response(request.app.state.service.metrics.render(), media_type=CONTENT_TYPE_LATEST)
