"""The disk cache, through the public interface."""

import errno
import os

import pytest

import aiogpu
from aiogpu import _testing
from tests.building.faults import fresh, several, store, stored

# Builds are slow and know no event loop, so one loop will do.
pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture
def requests():
    with _testing.build_requests() as asked:
        yield asked


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
async def own(gpu, folder):
    async with aiogpu.open(gpu.info, cache_dir=folder) as own:
        yield own


async def check(gpu, source, value, *, cached, **options):
    program = await gpu.build(source, **options)
    assert (await stored(gpu, program), program.cached) == (value, cached)


async def test_a_hit_asks_no_worker(gpu, own, folder, requests, logs):
    value = fresh()
    await check(own, store(gpu.backend, value), value, cached=False)
    requests.clear()
    async with aiogpu.open(gpu.info, cache_dir=folder) as again:
        await check(again, store(gpu.backend, value), value, cached=True)
        assert again.statistics().cache_hits == 1
    assert requests == []
    told = [event["event"] for event in logs if event["event"].startswith("build cache")]
    assert told == ["build cache miss", "build cache hit"]


async def test_a_linked_program_is_a_hit_too(own, requests):
    value = fresh()
    for cached in (False, True):
        requests.clear()
        program = await own.link(own.compile(store(own.backend, value)))
        assert (await stored(own, program), program.cached) == (value, cached)
    assert requests == []


async def test_the_key_covers_defines_options_and_headers(own):
    source = store(own.backend, "A + B + C", head='#include "c.h"')
    for a, b, c in [(1, 10, 100), (2, 10, 100), (1, 20, 100), (1, 10, 200)]:
        options = {"defines": {"A": a}, "options": [f"-DB={b}"]}
        headers = {"c.h": f"#define C {c}"}
        await check(own, source, a + b + c, cached=False, headers=headers, **options)


async def test_a_header_that_changes_or_is_shadowed_is_seen(own, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    second.mkdir()
    (second / "outer.h").write_text('#include "inner.h"\n')
    inner = second / "inner.h"
    inner.write_text("#define VALUE 1\n")
    source = store(own.backend, "VALUE", head='#include "outer.h"')
    where = {"include_dirs": [first], "options": ["-I", str(second)]}
    await check(own, source, 1, cached=False, **where)
    await check(own, source, 1, cached=True, **where)
    before = inner.stat()
    inner.write_text("#define VALUE 2\n")
    os.utime(inner, ns=(before.st_atime_ns, before.st_mtime_ns))
    await check(own, source, 2, cached=False, **where)
    (first / "outer.h").write_text("#define VALUE 3\n")
    await check(own, source, 3, cached=False, **where)


async def test_a_header_named_by_a_macro_is_never_stale(opencl_gpu, tmp_path):
    folder = tmp_path / "a b"
    folder.mkdir()
    source = store("opencl", "VALUE", head="#include HEADER")
    for value in (1, 2):
        (folder / "v.h").write_text(f"#define VALUE {value}\n")
        options = {"defines": {"HEADER": '"v.h"'}, "include_dirs": [folder]}
        await check(opencl_gpu, source, value, cached=False, **options)


async def test_editing_one_kernel_rebuilds_that_part_alone(opencl_gpu, requests):
    values = {name: fresh() for name in ("a", "b", "c")}
    await opencl_gpu.build(several("opencl", values), split=True)
    assert requests.count("build") == 3
    requests.clear()
    edited = several("opencl", values | {"a": "\n\n-1"})  # the others move down
    program = await opencl_gpu.build(edited, split=True)
    assert requests.count("build") == 1
    assert [await stored(opencl_gpu, program, name) for name in "ab"] == [-1, values["b"]]


async def test_other_constants_reuse_the_spirv(vulkan_gpu, requests):
    value = fresh()
    source = store("vulkan", f"N + {value}", head="layout(constant_id = 0) const int N = 0;")
    for n in (1, 2):
        await check(vulkan_gpu, source, value + n, cached=False, constants={"N": n})
    assert requests.count("translate") == 1


async def test_damage_costs_time_only(own, folder, logs):
    value = fresh()
    source = store(own.backend, value)
    await check(own, source, value, cached=False)
    for path in folder.iterdir():
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
    await check(own, source, value, cached=False)
    assert "damaged cache entry dropped" in [event["event"] for event in logs]
    await check(own, source, value, cached=True)
    max(folder.iterdir(), key=lambda path: path.stat().st_size).unlink()
    assert await stored(own, own.build(source)) == value


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=["read-only", "full"])
async def test_a_cache_that_cannot_be_written_still_serves(own, folder, monkeypatch, code):
    old, new = fresh(), fresh()
    await check(own, store(own.backend, old), old, cached=False)
    before = set(folder.iterdir())

    def refuse(path, mode="r", *arguments, **options):  # permissions would not stop root
        if str(path).startswith(str(folder)) and mode != "rb":
            if code == errno.ENOSPC:
                real_open(path, mode).close()
            raise OSError(code, os.strerror(code))
        return real_open(path, mode, *arguments, **options)

    real_open = open
    monkeypatch.setattr("builtins.open", refuse)
    await check(own, store(own.backend, new), new, cached=False)
    await check(own, store(own.backend, old), old, cached=True)
    assert set(folder.iterdir()) == before


async def test_a_file_in_place_of_the_folder(own, folder):
    folder.write_text("not a folder")
    value = fresh()
    await check(own, store(own.backend, value), value, cached=False)
    assert folder.read_text() == "not a folder"
