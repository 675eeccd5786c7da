"""OpenCL's descriptor. What needs pyopencl is imported only when it is called."""

import contextlib
import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiogpu._backends.descriptor import Checkup, Descriptor, Toolchain
from aiogpu._backends.info import DeviceInfo
from aiogpu._backends.opencl import cures
from aiogpu._errors import ArgumentError

if TYPE_CHECKING:
    from aiogpu._backends.seam import Backend

_KERNEL = """kernel void probe(global int *y, int offset) {
    int i = get_global_id(0); y[i] = y[i] * i + offset; }"""


def _list_devices() -> list[DeviceInfo]:
    from aiogpu._backends.opencl.devices import list_devices

    return list_devices()


def _problem(listed: list[DeviceInfo]) -> str:
    from aiogpu._backends.opencl.devices import has_idle_rusticl

    has_gpu = any(info.kind == "gpu" for info in listed)
    return cures.for_rusticl() if not has_gpu and has_idle_rusticl() else ""


def _is_context(thing: object) -> bool:
    return isinstance(thing, getattr(sys.modules.get("pyopencl"), "Context", ()))


def _is_device_of(info: DeviceInfo, context: Any) -> bool:
    from aiogpu._backends.opencl.devices import find

    if len(devices := context.devices) != 1:
        raise ArgumentError(
            f"this context has {len(devices)} devices; make one with `pyopencl.Context([device])`"
        )
    return bool(find(info._target) == devices[0])


def _open(info: DeviceInfo, context: Any) -> "Backend":
    from aiogpu._backends.opencl.backend import OpenCLBackend

    return OpenCLBackend(info, context)


def _manifest_places() -> list[str]:
    return [os.environ.get("OCL_ICD_VENDORS") or "/etc/OpenCL/vendors"]


def _isolate(manifest: Path, scratch: Path) -> dict[str, str]:
    vendors = scratch / "vendors"  # not every loader takes a single file
    vendors.mkdir()
    with contextlib.suppress(OSError):  # then the loader could not have read it either
        shutil.copy(manifest, vendors)
    return {"OCL_ICD_VENDORS": f"{vendors}{os.sep}"}


def _how_to_isolate(manifest: Path) -> str:
    return f"set OCL_ICD_VENDORS to a folder that holds only {manifest}"


OPENCL = Descriptor(
    name="opencl",
    title="OpenCL",
    languages=("opencl",),
    libraries=("pyopencl",),
    list_devices=_list_devices,
    problem=_problem,
    cure=cures.for_no_device,
    is_context=_is_context,
    is_device_of=_is_device_of,
    open=_open,
    toolchain=Toolchain(
        driver_language="opencl",
        modules=("opencl/compiler.py", "opencl/from_source.py", "opencl/signatures.py"),
        settings=("POCL_EXTRA_BUILD_FLAGS", "POCL_LLVM_CPU_NAME"),
    ),
    checkup=Checkup(
        kernel=_KERNEL,
        settings=("OCL_ICD_", "POCL_", "RUSTICL_"),
        manifest_places=_manifest_places,
        manifest_pattern="*.icd",
        isolate=_isolate,
        how_to_isolate=_how_to_isolate,
        known_cure=cures.for_failed_device,
    ),
)
