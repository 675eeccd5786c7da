"""`aiogpu build` and `aiogpu cache`."""

import subprocess
from pathlib import Path

import anyio
import pytest

import aiogpu
from aiogpu._building import cache
from tests import kernels

pytestmark = pytest.mark.processes

SHADER = kernels.source("vulkan", "add")
SIGNATURE = "  main(int *y, int value, uint n)  local size (64, 1, 1)\n"


@pytest.fixture(autouse=True)
def files(run):
    Path("add.comp").write_text(SHADER)
    Path("one.cl").write_text("kernel void one(global const float *x, global int *y) { *y = *x; }")


def test_each_file_goes_to_its_backend_and_warms_the_cache(run):
    status, out, err = run("build", "one.cl", "add.comp", "one.cl")
    assert (status, err) == (0, "")
    assert "  one(const float *x, int *y)\n" in out and SIGNATURE in out
    assert out.count("1 kernel built for") == 2 and out.endswith("Built 2 of 2 files\n")
    assert run("build", "one.cl", "add.comp")[1].count("1 kernel cached for") == 2

    async def is_cached(selector, name):
        async with aiogpu.open(selector) as gpu:
            return (await gpu.build(Path(name))).cached

    assert anyio.run(is_cached, "opencl", "one.cl") and anyio.run(is_cached, "vulkan", "add.comp")


def test_a_file_without_a_known_suffix_is_judged_by_its_contents(run):
    Path("saved.txt").write_text(SHADER.replace("\n", "\r\n"), "utf-16")
    subprocess.run(["glslangValidator", "-V", "--quiet", "add.comp", "-o", "blob"], check=True)
    status, out, _ = run("build", "saved.txt", "blob")
    assert status == 0
    assert out.count(SIGNATURE) == 2


def test_the_headers_of_pyopencl_are_found(run):
    Path("z.cl").write_text("#include <pyopencl-complex.h>\nkernel void z(global cfloat_t *y) {}")
    status, out, _ = run("build", "z.cl")
    assert status == 0 and "z(cfloat_t *y)" in out


def test_options_reach_the_build(run):
    Path("my headers").mkdir()
    Path("my headers/type.h").write_text("#if WIDE\n#define VALUE KIND\n#endif\n")
    Path("add.comp").write_text(
        '#version 450\n#include "type.h"\nlayout(ID) in;\n'
        "layout(binding = 0) buffer Y { VALUE y[]; };\nvoid main() { y[0] = 1; }"
    )
    defines = ["-DWIDE", "-D", "KIND=float", "--option=-DID=local_size_x_id=3"]
    status, out, _ = run("build", "add.comp", "-I", "my headers", "--constant", "3=16", *defines)
    assert status == 0
    assert "main(float *y)  local size (16, 1, 1)" in out


def test_errors_show_the_users_text_unchanged_and_spare_the_other_files(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    line = "void main() { y[bold] = 1; } // [/red] :smile: " + "and so on " * 5 + "for long"
    Path("[red]é.comp").write_text(SHADER.rpartition("\n")[0] + "\n" + line)
    status, out, err = run("build", "[red]é.comp", "missing.comp", "add.comp")
    assert status == 1
    assert "[red]é.comp:5" in err and f"{line}\n" in err
    assert "missing.comp: No such file" in err
    assert SIGNATURE in out and out.endswith("Built 1 of 3 files\n")


def test_a_missing_backend_fails_its_own_files_alone(run, without):
    without("opencl")
    status, out, err = run("build", "one.cl", "add.comp")
    assert status == 1
    assert "one.cl: failed" in err and "pocl-opencl-icd" in err
    assert SIGNATURE in out


def test_a_chosen_device_is_not_second_guessed(run, monkeypatch):
    monkeypatch.setenv("AIOGPU_DEVICE", "vulkan")
    status, _, err = run("build", "one.cl")
    assert status == 1 and "(vulkan)" in err
    status, _, err = run("build", "one.cl", "--device", "abacus")
    assert status == 1 and "no device matches 'abacus'" in err


def test_hlsl_goes_to_vulkan_and_wgsl_is_refused(run):
    Path("k.comp.hlsl").write_text(
        "RWStructuredBuffer<float> y : register(u0); StructuredBuffer<float> x : register(t0);\n"
        "[numthreads(8, 1, 1)] void Copy(uint i : SV_DispatchThreadID) { y[i] = x[i]; }"
    )
    Path("k.wgsl").write_text("@compute @workgroup_size(1) fn main() {}")
    status, out, err = run("build", "k.comp.hlsl", "k.wgsl")
    assert status == 1 and "Copy(float *y, const float *x)" in out and "naga" in err


def test_a_kernel_that_cannot_be_launched_says_so(run):
    Path("image.comp").write_text(
        "#version 450\nlayout(binding = 0, r32f) uniform image2DMS picture;\n"
        "void main() { imageStore(picture, ivec2(0), 1, vec4(1)); }"
    )
    status, out, _ = run("build", "image.comp")
    assert status == 0 and "can't be launched" in out


@pytest.mark.parametrize(
    ("option", "status", "message"),
    [
        ("--constant=WIDTH", 2, "write it like WIDTH=64"),
        ("--timeout=0", 1, "error: `timeout` is a positive number"),
        ("-D2x", 1, "error: '2x' can't be the name of a define"),
    ],
)
def test_bad_options_are_refused(run, option, status, message):
    got, _, err = run("build", "add.comp", option)
    assert got == status and message in err


def test_a_terminal_gets_a_progress_bar(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    err = run("build", "add.comp")[2]
    assert "Building" in err and "1/1" in err


def test_the_cache_is_shown_and_cleared(run, tmp_path, monkeypatch):
    there = ("--cache-dir", "[other]")
    run("build", "add.comp", *there)
    Path("[other]/notes.txt").write_text("not ours")
    entries = cache.cache_info("[other]").entries
    assert entries > 0
    assert (
        f"folder   {tmp_path / '[other]'}\nentries  {entries}\n" in run("cache", "info", *there)[1]
    )
    assert "entries  0\nsize     0 bytes\nlimit    1 GiB" in run("cache", "info")[1]
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_remove", lambda path: False)
        status, _, err = run("cache", "clear", *there)
        assert status == 1 and "could not be deleted" in err
    status, out, _ = run("cache", "clear", *there)
    assert status == 0 and out.startswith(f"Deleted {entries} entr")
    assert [path.name for path in Path("[other]").iterdir()] == ["notes.txt"]
