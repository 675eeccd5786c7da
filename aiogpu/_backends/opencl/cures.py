"""What to install or set where OpenCL has no device that works."""

import os
import platform
import shutil
import sys

from aiogpu._backends.info import DeviceInfo
from aiogpu._backends.packages import with_command

_POCL = {"debian": "pocl-opencl-icd", "fedora": "pocl", "arch": "pocl", "suse": "pocl"}


def for_no_device() -> str:
    system: str = sys.platform
    if system == "darwin":
        return (
            "use a pyopencl that reaches Apple's OpenCL, which is part of macOS: PyPI's, or "
            "conda-forge's with ocl_icd_wrapper_apple (or with pocl, for a CPU device)"
        )
    choices = [] if system == "win32" else [with_command("PoCL", _POCL)]
    if (system, platform.machine()) in (("linux", "x86_64"), ("win32", "AMD64")):
        choices.append("aiogpu's extra [cpu]")
    on_cpu = f", or for a CPU device {' or '.join(choices)}" if choices else ""
    return f"install your GPU vendor's OpenCL driver{on_cpu}"


def for_rusticl() -> str:
    """Why Mesa's OpenCL may list nothing, with the cure."""
    setting = os.environ.get("RUSTICL_ENABLE")
    now = f" with RUSTICL_ENABLE={setting}" if setting else ""
    return (
        f"Rusticl is installed but lists no device{now}; set RUSTICL_ENABLE to your GPU's Mesa "
        "driver, such as radeonsi (AMD) or iris (Intel), or to llvmpipe for the CPU"
    ) + (", and see that libclc is installed" if setting else "")


def for_failed_device(info: DeviceInfo) -> str:
    if "Portable Computing Language" in info.driver and not shutil.which("ld"):
        return "PoCL needs the linker `ld` on the PATH: install the package binutils."
    if info.kind == "cpu" and "Intel" in info.driver and " " in sys.prefix:
        return f"Intel's runtime does not start from a path with a space in it: move {sys.prefix}."
    return ""
