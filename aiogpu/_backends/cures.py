"""What to install or set where a backend has no device, in the terms of the system at hand."""

import os
import platform
import sys

# By the names in os-release: the packages of PoCL, and of the Vulkan loader with lavapipe.
_PACKAGES = {
    "debian": ("apt install", "pocl-opencl-icd", "libvulkan1 mesa-vulkan-drivers"),
    "fedora": ("dnf install", "pocl", "vulkan-loader mesa-vulkan-drivers"),
    "arch": ("pacman -S", "pocl", "vulkan-icd-loader vulkan-swrast"),
    "suse": ("zypper install", "pocl", "libvulkan1 libvulkan_lvp"),
    "alpine": ("apk add", "", "vulkan-loader mesa-vulkan-swrast"),
}
_ALIASES = {"ubuntu": "debian", "rhel": "fedora", "opensuse": "suse"}


def cure(backend: str) -> str:
    """The end of a sentence, which begins with a verb."""
    system: str = sys.platform
    if backend == "opencl":
        return _for_opencl(system)
    if system == "darwin":
        return (
            "install MoltenVK and the Vulkan loader (`brew install molten-vk vulkan-loader`), "
            "or the Vulkan SDK and set VULKAN_SDK"
        )
    if system == "win32":
        return "install your GPU vendor's newest driver, which brings Vulkan and its loader"
    command, _, packages = _packages()
    return (
        "install the Vulkan loader and your GPU vendor's driver, or for a CPU device Mesa's "
        "lavapipe" + (f" (`{command} {packages}`)" if packages else "")
    )


def for_rusticl() -> str:
    """Why Mesa's OpenCL may list nothing, with the cure."""
    setting = os.environ.get("RUSTICL_ENABLE")
    now = f" with RUSTICL_ENABLE={setting}" if setting else ""
    return (
        f"Rusticl is installed but lists no device{now}; set RUSTICL_ENABLE to your GPU's Mesa "
        "driver, such as radeonsi (AMD) or iris (Intel), or to llvmpipe for the CPU"
    ) + (", and see that libclc is installed" if setting else "")


def _for_opencl(system: str) -> str:
    if system == "darwin":
        return (
            "use a pyopencl that reaches Apple's OpenCL, which is part of macOS: PyPI's, or "
            "conda-forge's with ocl_icd_wrapper_apple (or with pocl, for a CPU device)"
        )
    choices = []
    if system != "win32":
        command, package, _ = _packages()
        choices.append(f"PoCL (`{command} {package}`)" if package else "PoCL")
    if (system, platform.machine()) in (("linux", "x86_64"), ("win32", "AMD64")):
        choices.append("aiogpu's extra [cpu]")
    on_cpu = f", or for a CPU device {' or '.join(choices)}" if choices else ""
    return f"install your GPU vendor's OpenCL driver{on_cpu}"


def _packages() -> tuple[str, str, str]:
    try:
        release = platform.freedesktop_os_release()
    except (OSError, ValueError):
        release = {}
    for name in f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".split():
        if row := _PACKAGES.get(_ALIASES.get(name, name)):
            return row
    return "", "", ""
