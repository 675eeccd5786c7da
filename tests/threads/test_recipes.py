"""The manual's recipes, in the settings that they are for."""

import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

import aiogpu

PAGE = (Path(__file__).parents[2] / "docs" / "threads.md").read_text("utf-8")
_, FLASK, ROUTES, WIDGET, FIXTURE = re.findall(r"^```python\n(.*?)^```$", PAGE, re.M | re.S)


def run(recipe):
    names = {"__name__": "recipe"}
    exec(recipe, names)
    return names


@pytest.mark.needs("flask")
@pytest.mark.backends("opencl")
def test_flask_on_a_threaded_server():
    from werkzeug.serving import make_server

    def ask(number):
        body, headers = json.dumps([number] * 64).encode(), {"Content-Type": "application/json"}
        with urlopen(Request(f"http://127.0.0.1:{server.port}/twice", body, headers)) as answer:
            return json.load(answer)

    names = run(FLASK)
    server = make_server("127.0.0.1", 0, names["app"], threaded=True)
    threading.Thread(target=server.serve_forever).start()
    try:
        with ThreadPoolExecutor(8) as clients:
            assert list(clients.map(ask, range(80))) == [[2 * n] * 64 for n in range(80)]
    finally:
        server.shutdown()
        server.server_close()
        aiogpu.blocking(names["gpu"].aclose())


@pytest.mark.needs("starlette", "httpcore")  # `fastapi` and `httpx` are programs too
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*httpx")
def test_a_def_route_beside_an_async_one(selector, monkeypatch):
    def ask(number):
        return client.get(f"/{('async', 'plain')[number % 2]}?value={number}").json()

    monkeypatch.setenv("AIOGPU_DEVICE", selector)
    names = run(ROUTES)
    with names["TestClient"](names["app"]) as client, ThreadPoolExecutor(8) as clients:
        assert list(clients.map(ask, range(80))) == [[n, n] for n in range(80)]


@pytest.mark.anyio
@pytest.mark.needs("ipywidgets")
async def test_a_widget_calls_back_on_a_running_loop(selector, monkeypatch):
    monkeypatch.setenv("AIOGPU_DEVICE", selector)
    assert run(WIDGET)["label"].value == "[7 7 7]"


def test_one_fixture_serves_plain_and_async_tests(selector, monkeypatch, tmp_path):
    monkeypatch.setenv("AIOGPU_DEVICE", selector)
    (tmp_path / "test_recipe.py").write_text(FIXTURE, "utf-8")
    command = [sys.executable, "-m", "pytest", "-p", "no:benchmark", "-Werror::ResourceWarning"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert re.search(r"= [23] passed", done.stdout), done.stdout
