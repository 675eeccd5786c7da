"""A user with no device is told what to do on the system at hand."""

import platform
import sys
from types import SimpleNamespace

import pytest

from aiogpu._backends.opencl.loader import import_pyopencl
from aiogpu._backends.registry import descriptor_of


@pytest.mark.parametrize(
    ("system", "machine", "release", "opencl", "vulkan"),
    [
        ("linux", "x86_64", {"ID": "pop", "ID_LIKE": "ubuntu"}, "[cpu]", "apt install libvulkan1"),
        ("linux", "aarch64", {"ID": "fedora"}, "dnf install pocl", "dnf install vulkan-loader"),
        ("linux", "aarch64", {"ID": "unheard-of"}, "PoCL", "lavapipe"),
        ("darwin", "x86_64", {}, "Apple's OpenCL", "brew install molten-vk vulkan-loader"),
        ("win32", "AMD64", {}, "[cpu]", "vendor's newest driver"),
        ("win32", "ARM64", {}, "vendor's OpenCL driver", "vendor's newest driver"),
    ],
)
def test_each_system_gets_its_own_cure(monkeypatch, system, machine, release, opencl, vulkan):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        patch.setattr(platform, "machine", lambda: machine)
        patch.setattr(platform, "freedesktop_os_release", lambda: release)
        told = descriptor_of("opencl").cure(), descriptor_of("vulkan").cure()
    assert opencl in told[0] and vulkan in told[1]
    assert ("[cpu]" in told[0]) == (opencl == "[cpu]")
    assert ("apt install" in "".join(told)) == ("apt install" in vulkan)


@pytest.mark.parametrize("setting", [None, "radeon"])
def test_an_idle_rusticl_needs_a_setting_and_no_package(run, monkeypatch, setting):
    idle = SimpleNamespace(name="rusticl", get_devices=list)
    monkeypatch.setattr(import_pyopencl(), "get_platforms", lambda: [idle])
    monkeypatch.delenv("RUSTICL_ENABLE", raising=False)
    if setting:
        monkeypatch.setenv("RUSTICL_ENABLE", setting)
    advice = run("devices")[2]
    assert "set RUSTICL_ENABLE to" in advice and "apt install" not in advice
    assert ("RUSTICL_ENABLE=radeon" in advice) == bool(setting)
