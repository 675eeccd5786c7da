"""Log events carry the context of whoever caused them, and stay quiet until asked for."""

import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from structlog.contextvars import bound_contextvars

import aiogpu
from tests import kernels

pytestmark = pytest.mark.anyio
one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])
UNAWAITED = "work failed and nothing awaited it"


def named(logs, name):
    return [event for event in logs if event["event"] == name]


async def logged(logs, name):
    await kernels.until(lambda: named(logs, name))
    return named(logs, name)[0]


@one_loop
async def test_builds_and_the_cache(selector, tmp_path, logs):
    source = kernels.source(selector.partition(":")[0], "add")

    async def build(request):
        async with aiogpu.open(selector, cache_dir=tmp_path) as gpu:
            with bound_contextvars(request=request):
                program = gpu.build(source)
            with bound_contextvars(request="only waiting"):
                await program
        return gpu.info.name

    device = await build("cold")
    await build("warm")
    for entry in tmp_path.rglob("*"):
        if entry.is_file():
            entry.write_bytes(entry.read_bytes()[:-1])
    await build("damaged")

    def requests(name):
        return {event["request"] for event in named(logs, name)}

    done = [(event["request"], event["cached"]) for event in named(logs, "build done")]
    assert done == [("cold", False), ("warm", True), ("damaged", False)]
    assert requests("build cache miss") == {"cold", "damaged"}
    assert requests("build cache hit") == {"warm"}
    assert requests("damaged cache entry dropped") == {"damaged"}
    assert {event["device"] for event in logs} == {device}


async def test_builds_at_the_same_time_keep_their_contexts_apart(gpu, logs):
    async def build(request):
        with bound_contextvars(request=request):
            await gpu.build(kernels.source(gpu.backend, "add"))

    async with anyio.create_task_group() as tasks:
        for request in range(3):
            tasks.start_soon(build, request)
    assert sorted(event["request"] for event in named(logs, "build done")) == [0, 1, 2]


@one_loop
async def test_a_failed_build_is_a_warning_only_if_nothing_awaits_it(gpu, logs):
    with bound_contextvars(request="awaited"), pytest.raises(aiogpu.BuildError):
        await kernels.broken(gpu)
    with bound_contextvars(request="forgotten"):
        kernels.broken(gpu)
    await kernels.until(lambda: len(named(logs, "build failed")) == 2)
    events = named(logs, "build failed")
    levels = [(event["request"], event["log_level"]) for event in events]
    assert levels == [("awaited", "info"), ("forgotten", "warning")]
    assert all("no_such_name" in event["error"] for event in events)


async def test_memory_pressure(selector, logs):
    size = 1 << 20
    async with aiogpu.open(selector, memory_limit=size) as gpu, gpu.stream() as stream:
        first = await gpu.empty(size, "u1")
        with bound_contextvars(request="refused"), pytest.raises(aiogpu.OutOfMemoryError):
            await gpu.empty(size, "u1")
        gate = kernels.hold(stream)
        first.fill(0)
        first.release()
        async with anyio.create_task_group() as tasks:
            with bound_contextvars(request="waiting"):
                tasks.start_soon(gpu.empty, size, "u1")
            waiting = await logged(logs, "waiting for memory")
            gate.open()
    (refused,) = named(logs, "memory limit reached")
    assert (refused["request"], refused["wanted"], refused["in_use"]) == ("refused", size, size)
    assert (waiting["request"], waiting["wanted"]) == ("waiting", size)


async def test_a_failure_that_nothing_awaits_is_logged_once_with_its_callers_context(gpu, logs):
    y = await gpu.zeros(4, "f4")
    add = kernels.unbuilt(gpu, "add")
    with bound_contextvars(request="careless"):
        add(4, y, 1, 4)  # the wrong dtype, which shows only when the build has ended
    with bound_contextvars(request="bystander"):
        event = await logged(logs, UNAWAITED)
    assert (event["request"], event["log_level"]) == ("careless", "error")
    assert "ArgumentError" in event["error"]
    with pytest.raises(aiogpu.ArgumentError):
        await gpu.aclose()
    assert len(named(logs, UNAWAITED)) == 1


@one_loop
async def test_a_failure_in_an_abandoned_stream_has_its_context(gpu, logs):
    y = await gpu.zeros(4, "i4")
    add = kernels.unbuilt(gpu, "add")
    with bound_contextvars(request="gone"), pytest.raises(KeyError):
        async with gpu.stream():
            await kernels.until(add(4, y, 0.5, 4).done)
            raise KeyError
    assert (await logged(logs, UNAWAITED))["request"] == "gone"


SCRIPT = """
import sys, anyio, aiogpu, structlog
from tests import kernels

async def main():
    async with aiogpu.open(sys.argv[1], memory_limit=1024) as gpu:
        await gpu.build(kernels.source(gpu.backend, "add"))
        try:
            await gpu.empty(2048, "u1")
        except aiogpu.OutOfMemoryError:
            pass
        with structlog.contextvars.bound_contextvars(request="r-17"):
            program = gpu.build(kernels.source(gpu.backend, "add") + "\\n#error oops\\n")
        await kernels.until(program.done)
        assert not structlog.is_configured()
        print("configuring", flush=True)
        structlog.configure(processors=[structlog.processors.JSONRenderer()])
        await gpu.build(kernels.source(gpu.backend, "add"))

anyio.run(main)
"""


def test_until_it_is_configured_only_warnings_appear_and_on_stderr(selector):
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", SCRIPT, selector]
    run = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=240)
    assert run.returncode == 0, run.stderr
    before, after = run.stdout.split("configuring\n")
    assert before == "" and '"event": "build done"' in after
    (line,) = run.stderr.splitlines()
    assert "warning" in line and "build failed" in line and "r-17" in line
