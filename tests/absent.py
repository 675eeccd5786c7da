"""Tests that need an absent extra or tool say so at once, and the others still run."""

import functools
import importlib.util
import shutil
import subprocess
import sys

import pytest

VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
# Too large for `scripts/test` to install, and of no use without an NVIDIA card.
CUDA_LIBRARIES = {"torch", "torchvision", "cupy"}
_ALSO_CALLED = {"chromium": "chromium-browser"}
_OURS = {"aiogpu", "benchmarks", "examples", "tests"}
_LIST_LAYERS = """import vulkan
print(*(layer.layerName for layer in vulkan.vkEnumerateInstanceLayerProperties()))"""
_COUNT_CARDS = """import ctypes, sys
driver, count = ctypes.CDLL("nvcuda" if sys.platform == "win32" else "libcuda.so.1"), ctypes.c_int()
sys.exit(driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value)"""


def has_nvidia_card():
    """Asked of the driver, in a process of its own, and with no need of the extra `[cuda]`."""
    command = [sys.executable, "-S", "-c", _COUNT_CARDS]
    return subprocess.run(command, capture_output=True).returncode == 0


@functools.cache
def is_installed(name):
    """Whether there is a Python module, a program or a Vulkan layer of that name."""
    if name.startswith("VK_LAYER_"):
        # In a process of its own, so that this one loads no driver before its time.
        listed = subprocess.run([sys.executable, "-c", _LIST_LAYERS], capture_output=True)
        return name.encode() in listed.stdout.split()
    program = shutil.which(name) or shutil.which(_ALSO_CALLED.get(name, name))
    return bool(program or importlib.util.find_spec(name))


class Module(pytest.Module):
    """A file that imports an absent extra becomes one test that needs it."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            name = (getattr(error.__cause__, "name", None) or "tests").partition(".")[0]
            if name in _OURS or importlib.util.find_spec(name):
                raise
        # pytest leaves half a module there, which another file's import would take for whole.
        sys.modules.pop(self.nodeid.removesuffix(".py").replace("/", "."), None)
        stand_in = _Imports.from_parent(self, name="imports")
        stand_in.add_marker(pytest.mark.needs(name))
        return [stand_in]


class _Imports(pytest.Item):
    def runtest(self):
        pytest.fail("this file imports a module that is not installed")

    def reportinfo(self):
        return self.path, 0, self.nodeid
