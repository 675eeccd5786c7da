"""Vulkan's descriptor. What needs the Vulkan loader is imported only when it is called."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from aiogpu._backends.descriptor import Checkup, Descriptor, Toolchain
from aiogpu._backends.info import DeviceInfo
from aiogpu._backends.packages import with_command

if TYPE_CHECKING:
    from aiogpu._backends.seam import Backend

_KERNEL = """#version 450
layout(local_size_x = 64) in;
layout(binding = 0) buffer Y { int y[]; };
layout(push_constant) uniform P { int offset; };
void main() { int i = int(gl_GlobalInvocationID.x); y[i] = y[i] * i + offset; }"""
_LOADER_AND_LAVAPIPE = {
    "debian": "libvulkan1 mesa-vulkan-drivers",
    "fedora": "vulkan-loader mesa-vulkan-drivers",
    "arch": "vulkan-icd-loader vulkan-swrast",
    "suse": "libvulkan1 libvulkan_lvp",
    "alpine": "vulkan-loader mesa-vulkan-swrast",
}


def _list_devices() -> list[DeviceInfo]:
    from aiogpu._backends.vulkan.devices import list_devices

    return list_devices()


def _cure() -> str:
    system: str = sys.platform
    if system == "darwin":
        return (
            "install MoltenVK and the Vulkan loader (`brew install molten-vk vulkan-loader`), "
            "or the Vulkan SDK and set VULKAN_SDK"
        )
    if system == "win32":
        return "install your GPU vendor's newest driver, which brings Vulkan and its loader"
    on_cpu = with_command("Mesa's lavapipe", _LOADER_AND_LAVAPIPE)
    return f"install the Vulkan loader and your GPU vendor's driver, or for a CPU device {on_cpu}"


def _open(info: DeviceInfo, context: object) -> "Backend":
    from aiogpu._backends.vulkan.backend import VulkanBackend

    return VulkanBackend(info)


def _manifest_places() -> list[str]:
    get = os.environ.get
    if chosen := get("VK_DRIVER_FILES") or get("VK_ICD_FILENAMES"):
        return chosen.split(os.pathsep)
    roots = [
        get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"),
        *(get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"),
        "/etc",
        get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"),
        *(get("XDG_DATA_DIRS") or "/usr/local/share:/usr/share").split(":"),
    ]
    added = get("VK_ADD_DRIVER_FILES", "").split(os.pathsep)
    return added + [os.path.join(root, "vulkan", "icd.d") for root in roots]


def _isolate(manifest: Path, scratch: Path) -> dict[str, str]:
    return dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), str(manifest))


def _how_to_isolate(manifest: Path) -> str:
    # The newer name overrides the older, which every loader knows.
    name = "VK_DRIVER_FILES" if os.environ.get("VK_DRIVER_FILES") else "VK_ICD_FILENAMES"
    return f"set {name}={manifest}"


VULKAN = Descriptor(
    name="vulkan",
    title="Vulkan",
    languages=("glsl", "spirv", "slang", "hlsl"),
    rounds_up=True,
    builds_in_local=True,
    binds_by_descriptor=True,
    has_push_constants=True,
    list_devices=_list_devices,
    cure=_cure,
    open=_open,
    toolchain=Toolchain(driver_language="spirv", modules=("vulkan/pipelines.py",)),
    checkup=Checkup(
        kernel=_KERNEL,
        settings=("VK_", "VULKAN_"),
        manifest_places=_manifest_places,
        manifest_pattern="*.json",
        isolate=_isolate,
        how_to_isolate=_how_to_isolate,
    ),
)
