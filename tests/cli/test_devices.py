"""`aiogpu devices` and `aiogpu doctor`."""

import dataclasses
import json
import subprocess
import sys

import anyio
import pytest

import aiogpu
from aiogpu._backends import discovery
from aiogpu._building.shaders import locate
from aiogpu._cli import doctor

pytestmark = pytest.mark.processes

OTHER_KERNEL = """
from dataclasses import replace
from aiogpu._backends.registry import BACKENDS
checkup = BACKENDS["vulkan"].checkup
checkup = replace(checkup, kernel=checkup.kernel.replace("+ offset", {!r}))
BACKENDS["vulkan"] = replace(BACKENDS["vulkan"], checkup=checkup)
"""


def test_json_lists_what_the_library_does_with_selectors_that_pick_them(run, without):
    without("cuda")
    status, out, _ = run("devices", "--json")
    listed, devices = json.loads(out), anyio.run(aiogpu.devices)
    assert status == 0
    assert {row["backend"] for row in listed} == {"opencl", "vulkan"}
    assert [discovery.select(row["selector"]) for row in listed] == devices
    assert [(row["name"], row["uuid"], row["limits"]["alignment"]) for row in listed] == [
        (info.name, info.uuid, info.limits.alignment) for info in devices
    ]


def test_the_table_shows_a_name_as_it_is(run, monkeypatch):
    name = "Card [bold]9[/red] :smile:"
    card = dataclasses.replace(discovery.select("vulkan"), name=name, memory=3 << 29)
    monkeypatch.setattr(discovery, "discover", lambda _: discovery.Discovery([card]))
    status, out, _ = run("devices")
    assert status == 0
    assert out.splitlines()[1].startswith(f"vulkan:0  {name}")
    assert "1.5 GiB" in out


def test_no_device_is_an_empty_list_and_advice(run, without):
    without("opencl", "vulkan", "cuda")
    assert run("devices", "--json") == (0, "[]\n", "")
    assert "pocl-opencl-icd" in run("devices")[2]
    status, out, _ = run("doctor")
    assert status == 1
    assert "pocl-opencl-icd" in out and "mesa-vulkan-drivers" in out


def test_the_doctor_tries_both_backends_and_leaves_the_cache_empty(run, tmp_path):
    status, out, _ = run("doctor")
    assert status == 0
    assert "ok       opencl:0" in out and "ok       vulkan:0" in out
    assert list((tmp_path / "cache").iterdir()) == []


def test_one_working_backend_is_enough_unless_the_other_is_asked_for(run, without, monkeypatch):
    without("opencl")
    monkeypatch.setenv("AIOGPU_DEVICE", "opencl")
    monkeypatch.setenv("AIOGPU_CACHE_DIR", f"{__file__}/cache")
    status, out, _ = run("doctor")
    assert status == 0
    assert "aiogpu.open() will fail: no device matches 'opencl' (from AIOGPU_DEVICE)" in out
    assert "can't be written" in out
    assert run("doctor", "--backend", "opencl")[0] == 1


@pytest.mark.parametrize(
    ("instead", "message"), [("- offset", "its result is wrong"), ("+ nothing", "'nothing'")]
)
def test_a_device_that_miscomputes_or_cannot_compile_fails(run, in_probes, instead, message):
    in_probes(OTHER_KERNEL.format(instead))
    status, out, _ = run("doctor", "--backend", "vulkan")
    assert status == 1
    assert "failed   vulkan:0" in out and message in out and "Update this driver" in out


def test_a_device_that_does_not_answer_fails(run, monkeypatch):
    monkeypatch.setattr(doctor, "SECONDS", 0)
    status, out, _ = run("doctor", "--backend", "vulkan")
    assert status == 1
    assert "did not end within" in out


@pytest.mark.parametrize(
    ("driver", "cure"),
    [("Portable Computing Language 3.1", "binutils"), ("Intel(R) OpenCL", "move /my projects")],
)
def test_known_troubles_of_cpu_drivers_get_their_own_cure(monkeypatch, driver, cure):
    info = dataclasses.replace(discovery.select("opencl"), kind="cpu", driver=driver)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "prefix", "/my projects/.venv")
    assert cure in doctor._cure(info)


def test_missing_compilers_are_named(run, monkeypatch, capfd):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(locate, "_bundled", lambda name: None)
    doctor._check_compilers({"glsl", "slang"})
    out = capfd.readouterr().out
    assert "glslang-tools" in out and "Building Slang needs" in out


@pytest.mark.parametrize("arguments", [(), ("cache",), ("build",), ("dance",)])
def test_wrong_usage_shows_the_right_one(run, arguments):
    status, out, err = run(*arguments)
    assert (status, out) == (2, "")
    assert err.startswith("usage: aiogpu")


def test_python_dash_m_is_the_same_command():
    command = [sys.executable, "-m", "aiogpu", "--version"]
    assert subprocess.check_output(command, text=True) == f"aiogpu {doctor.version()}\n"
