"""Finding the drivers' loaders as on Windows and macOS."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from aiogpu._backends import discovery
from aiogpu._backends.opencl import loader
from tests.conformance.core import python
from tests.conftest import SELECTORS

PROGRAM = """
import os, sys, anyio, aiogpu
from aiogpu._backends.vulkan import loader
loader._PREFIXES, sys.prefix = (), os.environ["HOME"]

async def main():
    try:
        async with aiogpu.open(os.environ["SELECTOR"]) as gpu:
            print(await (await gpu.zeros(2, "i4")).read())
    except aiogpu.DeviceNotFoundError as error:
        print(error)

anyio.run(main)
"""


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (b"\0OpenCL.dll\0python311.dll\0", "OpenCL.dll"),
        (b"\0OpenCL.dll\0msvcp140-a4c2.dll\0opencl-9c0d85.dll\0", "opencl-9c0d85.dll"),
    ],
)
def test_windows_gets_the_loader_that_pyopencl_imports(names, expected, tmp_path, monkeypatch):
    extension = tmp_path / "_cl.pyd"
    extension.write_bytes(names)
    with monkeypatch.context() as patch:
        patch.setattr(loader.import_pyopencl()._cl, "__file__", str(extension))
        patch.setattr(sys, "platform", "win32")
        found = loader.loader_library()
    assert found == expected


@pytest.fixture
def as_on_macos(tmp_path):
    """Runs the program with a copy of the binding that finds no loader by its bare name."""
    binding = tmp_path / "vulkan"
    shutil.copytree(Path(importlib.util.find_spec("vulkan").origin).parent, binding)
    code = binding / "_vulkan.py"
    code.write_text(code.read_text().replace("libvulkan.", "libabsent."))
    settings = {"HOME": str(tmp_path), "SELECTOR": SELECTORS["vulkan"]}
    settings |= {"VULKAN_SDK": "", "HOMEBREW_PREFIX": ""}
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{PROGRAM}"
    return lambda **more: python(script, **settings | more)


def loader_in(prefix):
    (prefix / "lib").mkdir(parents=True)
    return prefix / "lib" / "libvulkan.1.dylib"


@pytest.mark.parametrize("setting", ["VULKAN_SDK", "HOMEBREW_PREFIX", None])
@pytest.mark.backends("vulkan")
def test_the_vulkan_loader_is_found_in_an_sdk_or_in_homebrew(as_on_macos, tmp_path, setting):
    discovery.select(SELECTORS["vulkan"])
    mapped = Path("/proc/self/maps").read_text().split()
    real = next(path for path in mapped if "/libvulkan.so" in path)
    prefix = tmp_path / ("prefix" if setting else "VulkanSDK/1.4.9/macOS")
    loader_in(prefix).symlink_to(real)
    loader_in(tmp_path / "VulkanSDK/1.4.10/macOS").write_text("for another processor")
    assert as_on_macos(**{setting: str(prefix)} if setting else {}) == "[0 0]\n"


@pytest.mark.backends("vulkan")
def test_without_a_vulkan_loader_the_error_says_so(as_on_macos):
    assert "vulkan: the Vulkan loader is not installed; install" in as_on_macos()
