"""`aiogpu doctor` outlives the drivers, and says which one did what."""

import os

import pytest

from aiogpu._backends import discovery
from aiogpu._cli import isolation

FILL_DOES_NOTHING = """
from aiogpu._testing.functions import wrapped
hook = wrapped(lambda name, real: (lambda *_: 0) if name == "vkCmdFillBuffer" else real)
hook.__enter__()
"""
FILL_CRASHES = """
import os
from aiogpu._testing.functions import wrapped
crash = lambda *_: os.write(2, b"last words") and os.abort()
hook = wrapped(lambda name, real: crash if name == "vkCmdFillBuffer" else real)
hook.__enter__()
"""
# It happens as soon as the loader is given the manifest `bad.json`.
BAD_DRIVER = """
import os
from aiogpu._engine import driver
from aiogpu._backends import discovery
if "bad.json" in os.environ["VK_DRIVER_FILES"]:
    {} = lambda *_: os.abort()
"""
BOTH_CRASH = """
import os
from dataclasses import replace
from aiogpu._backends.registry import BACKENDS
loaded = {}
def fragile(real):
    def list_devices():
        loaded[real.name] = True
        return os.abort() if list(loaded) == ORDER else real.list_devices()
    return replace(real, list_devices=list_devices)
BACKENDS.update({name: fragile(real) for name, real in BACKENDS.items()})
"""


@pytest.fixture
def bad_manifest(tmp_path, monkeypatch):
    """One more driver, beside one of the real ones."""
    discovery.discover()  # this process's loader must not see it
    alone = (
        each.manifest
        for each in isolation.drivers("vulkan")
        if isolation.ask({"backends": ["vulkan"], "devices": []}, 60, each).reply.get("devices")
    )
    good, bad = next(alone), tmp_path / "bad.json"
    bad.write_text("{}")
    monkeypatch.setenv("VK_DRIVER_FILES", f"{bad}{os.pathsep}{good}")
    return good, bad


def test_a_fill_that_does_nothing_fails(run, in_probes):
    in_probes(FILL_DOES_NOTHING)
    status, out, _ = run("doctor", "--backend", "vulkan")
    assert status == 1
    assert "failed   vulkan:0" in out and "filled, but holds something else" in out


def test_a_crash_is_reported_and_the_other_backend_still_works(run, in_probes, monkeypatch):
    monkeypatch.setattr(isolation, "drivers", lambda backend: [])
    in_probes(FILL_CRASHES)
    status, out, _ = run("doctor")
    assert status == 0
    assert "ok       opencl:0" in out and "failed   vulkan:0" in out
    assert "crashed (SIGABRT) while filling a buffer" in out and "last words" in out


@pytest.mark.parametrize("when", ["discovery.discover", "driver.open_backend"])
def test_a_driver_that_brings_another_down_is_told_from_it(run, bad_manifest, in_probes, when):
    good, bad = bad_manifest
    in_probes(BAD_DRIVER.format(when))
    status, out, _ = run("doctor", "--backend", "vulkan")
    assert status == 1
    assert f"set VK_DRIVER_FILES={good}" in out
    assert (f"{bad} fails by itself" in out) == (when == "discovery.discover")


@pytest.mark.parametrize(
    ("order", "cure"),
    [(["opencl", "vulkan"], "AIOGPU_DEVICE"), (["vulkan", "opencl"], "aiogpu.devices() first")],
)
def test_drivers_that_crash_only_together_are_reported(run, in_probes, without, order, cure):
    without("cuda")
    in_probes(f"ORDER = {order}{BOTH_CRASH}")
    status, out, _ = run("doctor")
    assert status == 0
    assert "ok       opencl:0" in out and "ok       vulkan:0" in out
    assert "failed   the drivers of all backends in one process" in out and cure in out
