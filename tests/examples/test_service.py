"""The web service, always through a real server on loopback."""

import asyncio
import io
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
import uvicorn
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import aiogpu
from examples.service import images
from examples.service.app import create_app
from examples.service.filters import WEIGHTS, reference
from examples.service.settings import Settings
from tests.conftest import SELECTORS
from tests.examples.pictures import LINEAR_RGB
from tests.kernels import until

pytestmark = pytest.mark.anyio
PIXELS = np.random.default_rng(0).integers(0, 256, (37, 53, 4), "u1")
PNG = images.encode(PIXELS)


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


def pixels_of(response):
    assert (response.status_code, response.headers["content-type"]) == (200, "image/png")
    return np.asarray(Image.open(io.BytesIO(response.content)))


def file_of(pixels, format, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


@pytest.fixture
def serving(selector, monkeypatch):
    """Runs uvicorn on the test's own loop, from where the test can hold the device's work."""
    monkeypatch.setenv("AIOGPU_DEVICE", selector)

    @asynccontextmanager
    async def serve(**limits):
        app = create_app(Settings(**limits))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            running = asyncio.create_task(server.serve([listener]))
            try:
                await until(lambda: server.started or running.done())
                async with app.state.service.pool.acquire() as filters:
                    gpu = filters.gpu
                async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client:
                    yield client, gpu, server
            finally:
                server.should_exit = True
                await running
        assert "closed" in repr(gpu)

    return serve


def hold_requests(gpu):
    """Makes every stream of the device wait for the returned gate."""
    gate, stream = aiogpu.Gate(), gpu.stream

    @asynccontextmanager
    async def held(inner):
        async with inner:
            inner.after(gate)
            yield inner

    gpu.stream = lambda: held(stream())
    return gate


async def held_request(client, gpu):
    request = asyncio.create_task(client.post("/filters/blur", content=PNG))
    await until(lambda: gpu.statistics().queued >= 2 and not gpu.statistics().in_flight)
    return request


async def test_filters_match_numpy_and_no_request_builds(serving):
    async with serving() as (client, gpu, _):
        assert (gpu.statistics().builds, gpu.statistics().launches) == (1, 1)
        assert (await client.get("/filters")).json() == list(WEIGHTS)
        large = np.tile(PIXELS, (8, 6, 1))
        cases = [(name, image) for name in WEIGHTS for image in (PIXELS, PIXELS[:1, :1], large)]
        responses = await asyncio.gather(
            *(client.post(f"/filters/{name}", content=images.encode(x)) for name, x in cases)
        )
        for (name, image), response in zip(cases, responses, strict=True):
            np.testing.assert_array_equal(pixels_of(response), reference(name, image))
        health = (await client.get("/health")).json()
        assert (health["backend"], health["statistics"]["builds"]) == (gpu.backend, 1)
        metrics = (await client.get("/metrics")).text
        assert 'service_requests_total{status="200"} 12.0' in metrics
        assert 'service_step_seconds_count{step="device"} 12.0' in metrics


async def test_other_kinds_of_image(serving):
    turned = Image.Exif()
    turned[0x0112] = 6
    async with serving() as (client, _, _):
        photo = file_of(PIXELS[..., :3], "JPEG", exif=turned)
        assert pixels_of(await client.post("/filters/blur", content=photo)).shape == (53, 37, 4)
        deep = file_of(np.full((2, 2), 0x4000, "u2"), "PNG")
        grey = pixels_of(await client.post("/filters/blur", content=deep))
        assert grey[0, 0].tolist() == [64, 64, 64, 255]
        clear = file_of(np.array([[0x4000, 0x4001]], "u2"), "PNG", transparency=0x4000)
        kept = pixels_of(await client.post("/filters/blur", content=clear))
        assert kept[0, :, 3].tolist() == [0, 255]
        tagged = file_of(PIXELS, "PNG", icc_profile=LINEAR_RGB)
        answer = await client.post("/filters/blur", content=tagged)
        assert Image.open(io.BytesIO(answer.content)).info["icc_profile"] == LINEAR_RGB


async def test_bad_requests_are_refused_with_the_reason(serving):
    async def chunked():
        for _ in range(3):
            yield bytes(10_000)

    async with serving(max_bytes=20_000, max_pixels=10_000) as (client, gpu, _):
        for name, body, status, reason in [
            ("sepia", PNG, 404, "no filter 'sepia'"),
            ("blur", b"", 415, "not an image"),
            ("blur", file_of(PIXELS, "TIFF"), 415, "not an image"),
            ("blur", PNG[:2000], 400, "damaged"),
            ("blur", bytes(20_001), 413, "20,000 bytes"),
            ("blur", chunked(), 413, "20,000 bytes"),
            ("blur", images.encode(np.zeros((101, 100), "u1")), 413, "10,000 pixels"),
        ]:
            response = await client.post(f"/filters/{name}", content=body)
            assert response.status_code == status
            assert reason in response.json()["detail"]
        assert gpu.statistics().launches == 1


async def test_a_side_too_long_for_one_launch_is_refused_or_filtered(serving):
    async with serving() as (client, gpu, _):
        across, down, _ = gpu.info.limits.max_groups
        for shape, fits in [((1, 1_100_000), across > 70_000), ((600_000, 1), down > 70_000)]:
            strip = images.encode(np.zeros(shape, "u1"))
            response = await client.post("/filters/blur", content=strip)
            assert response.status_code == (200 if fits else 413)


@pytest.mark.parametrize("value", ["soon", "inf", "0"])
def test_a_bad_setting_is_named(value, monkeypatch):
    monkeypatch.setenv("SERVICE_DEADLINE", value)
    with pytest.raises(ValueError, match="SERVICE_DEADLINE"):
        Settings.from_environment()


async def test_health_answers_while_an_image_is_decoded(serving, monkeypatch):
    entered, go_on, decode = threading.Event(), threading.Event(), images.decode

    def slow(*arguments):
        entered.set()
        go_on.wait(60)
        return decode(*arguments)

    monkeypatch.setattr(images, "decode", slow)
    async with serving() as (client, _, _):
        request = asyncio.create_task(client.post("/filters/blur", content=PNG))
        await until(entered.is_set)
        assert (await client.get("/health")).json()["under_way"] == 1
        go_on.set()
        assert (await request).status_code == 200


async def test_a_client_that_leaves_has_its_work_withdrawn(serving):
    async with serving(deadline=3600) as (client, gpu, _):
        before, gate = gpu.statistics(), hold_requests(gpu)
        (await held_request(client, gpu)).cancel()
        await until(lambda: not gpu.statistics().queued)
        gate.open()
        await gpu.fence()
        assert gpu.statistics().launches == before.launches
        assert 'service_requests_total{status="499"} 1.0' in (await client.get("/metrics")).text
        await until(lambda: gpu.statistics().bytes_in_use == before.bytes_in_use)


async def test_the_deadline_ends_a_request_and_withdraws_its_work(serving):
    async with serving(deadline=0.2) as (client, gpu, _):
        gate = hold_requests(gpu)
        response = await client.post("/filters/blur", content=PNG)
        assert (response.status_code, response.json()["detail"]) == (504, "not done in 0.2 s")
        gate.open()
        await gpu.fence()
        assert gpu.statistics().launches == 1


async def test_overload_is_a_503_while_health_answers(serving):
    async with serving(max_requests=1, deadline=3600) as (client, gpu, _):
        gate = hold_requests(gpu)
        admitted = await held_request(client, gpu)
        refused = await client.post("/filters/blur", content=PNG)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert (await client.get("/health")).status_code == 200
        gate.open()
        np.testing.assert_array_equal(pixels_of(await admitted), reference("blur", PIXELS))
        assert (await client.post("/filters/blur", content=PNG)).status_code == 200


async def test_a_lost_device_is_a_503_and_then_the_service_recovers(serving, logs):
    async with serving(deadline=3600) as (client, gpu, _):
        hold_requests(gpu)
        request = await held_request(client, gpu)
        gpu._engine.lose(aiogpu.DeviceLostError("unplugged"))
        assert (await request).status_code == 503
        response = await client.post("/filters/blur", content=PNG)
        np.testing.assert_array_equal(pixels_of(response), reference("blur", PIXELS))


async def test_shutting_down_finishes_the_requests_under_way(serving):
    async with serving(deadline=3600) as (client, gpu, server):
        gate = hold_requests(gpu)
        request = await held_request(client, gpu)
        server.should_exit = True
        await until(lambda: not server.servers[0].is_serving())
        gate.open()
        np.testing.assert_array_equal(pixels_of(await request), reference("blur", PIXELS))


@contextmanager
def command(selector, workers):
    """Runs the service as a user does, and gives its URL. It must then stop cleanly."""
    options = ["--device", selector, "--port", "0", "--workers", str(workers)]
    with subprocess.Popen(
        [sys.executable, "-m", "examples.service", *options],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as server:
        log = ""
        try:
            while "running on" not in log or log.count("startup complete") < workers:
                line = server.stdout.readline()
                assert line and "startup failed" not in line, log
                log += line
            yield re.search(r"http://127\.0\.0\.1:\d+", log)[0]
        finally:
            server.send_signal(signal.SIGINT)
            log += server.communicate(timeout=60)[0]
    assert server.returncode == 0, log
    assert log.count("shutdown complete") == workers, log
    assert not re.search("Traceback|Warning|Error", log), log


def test_several_workers_serve_and_share_their_metrics(selector):
    with command(selector, workers=2) as url:
        workers = set()
        for count in (1, 2):
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                # A stopped worker accepts nothing, so the next connection goes to the other.
                for worker in workers:
                    os.kill(worker, signal.SIGSTOP)
                try:
                    answering = client.get("/health").json()["worker"]
                finally:
                    for worker in workers:
                        os.kill(worker, signal.SIGCONT)
                workers.add(answering)
                response = client.post("/filters/edges", content=PNG)
                np.testing.assert_array_equal(pixels_of(response), reference("edges", PIXELS))
                assert f'total{{status="200"}} {count}.0' in client.get("/metrics").text
    assert len(workers) == 2


@pytest.mark.needs("chromium")
def test_the_page_in_chromium(tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    with command(next(iter(SELECTORS.values())), workers=1) as url, sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[only_loopback])
        page, errors = browser.new_page(viewport={"width": 1000, "height": 560}), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        status, after = page.locator("#status"), page.locator("#after")
        expect(status).to_contain_text("sample.png: blur in", timeout=60_000)
        page.select_option("#filter", "edges")
        expect(status).to_contain_text("sample.png: edges in", timeout=60_000)
        expect(after).to_have_js_property("naturalWidth", 480)
        page.screenshot(path=tmp_path / "page.png")

        page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": PNG})
        expect(status).to_contain_text("a.png: edges in", timeout=60_000)
        shown = after.evaluate(
            "async (img) => [...new Uint8Array(await (await fetch(img.src)).arrayBuffer())]"
        )
        np.testing.assert_array_equal(
            Image.open(io.BytesIO(bytes(shown))), reference("edges", PIXELS)
        )

        name = "<b>notes.png"
        page.set_input_files("#file", {"name": name, "mimeType": "image/png", "buffer": b"text"})
        expect(status).to_contain_text(f"{name}: the body is not an image", timeout=60_000)
        expect(after).to_be_hidden()
        assert (page.locator("b").count(), errors) == (0, [])
        browser.close()
