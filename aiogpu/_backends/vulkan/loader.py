"""Imports the `vulkan` binding, also where the system does not find the loader by its bare name."""

import importlib
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_NAMES = ("libvulkan.so.1", "libvulkan.1.dylib")
# macOS searches none of these: the SDK's system-wide install, Homebrew's and MacPorts'.
_PREFIXES = ("/usr/local", "/opt/homebrew", "/opt/local")
_DRIVER_SETTINGS = {"VK_ICD_FILENAMES", "VK_DRIVER_FILES", "VK_ADD_DRIVER_FILES"}


def import_vulkan() -> Any:
    try:
        return importlib.import_module("vulkan")
    except OSError as error:
        failure = error
    for prefix in _prefixes():
        for path in filter(os.path.isfile, (prefix / "lib" / name for name in _NAMES)):
            try:
                vulkan = _import_with(path)
            except OSError:
                continue  # such as one for another processor
            _offer_own_driver(prefix)
            return vulkan
    raise OSError("the Vulkan loader is not installed") from failure


def _prefixes() -> list[Path]:
    named = [os.environ.get("VULKAN_SDK"), sys.prefix, os.environ.get("HOMEBREW_PREFIX")]
    sdks = sorted(
        Path(os.path.expanduser("~/VulkanSDK")).glob("*/macOS"),
        key=lambda sdk: [int(number) for number in re.findall(r"\d+", sdk.parent.name)],
        reverse=True,
    )
    return [*map(Path, filter(None, named)), *map(Path, _PREFIXES), *sdks]


def _import_with(path: Path) -> Any:
    # The binding takes no path, and search paths can't be changed in a running process. But its
    # failed import has left the module behind whose `ffi` it opens the loader with.
    declarations: Any = sys.modules["vulkan._vulkancache"]
    ffi = declarations.ffi
    library = ffi.dlopen(str(path))
    members = {name: getattr(ffi, name) for name in dir(ffi) if not name.startswith("_")}
    declarations.ffi = SimpleNamespace(**{**members, "dlopen": lambda name: library})
    try:
        vulkan: Any = importlib.import_module("vulkan")
    finally:
        declarations.ffi = ffi
    vulkan.ffi = vulkan._vulkan.ffi = ffi
    return vulkan


def _offer_own_driver(prefix: Path) -> None:
    """An SDK that was only unpacked holds MoltenVK where its loader does not look."""
    manifest = prefix / "share" / "vulkan" / "icd.d" / "MoltenVK_icd.json"
    if prefix.name == "macOS" and manifest.is_file() and not _DRIVER_SETTINGS & os.environ.keys():
        os.environ["VK_ADD_DRIVER_FILES"] = str(manifest)
