"""Lists OpenCL devices."""

import ctypes
import uuid
from collections import Counter
from typing import Any

from aiogpu._backends.artifacts import Target
from aiogpu._backends.info import DeviceInfo, Limits
from aiogpu._backends.opencl.api import Functions
from aiogpu._backends.opencl.loader import import_pyopencl
from aiogpu._backends.opencl.quirks import quirks_of

_DEVICE_UUID_KHR = 0x106A
_MAX_GROUPS = 2**31 - 1  # OpenCL states no limit; drivers count groups in 32 bits
_FEATURES = {
    "cl_khr_fp16": "float16",
    "cl_khr_fp64": "float64",
    "cl_khr_int64_base_atomics": "int64_atomics",
    "cl_khr_subgroups": "subgroup_basic",
}


def list_devices() -> list[DeviceInfo]:
    cl = import_pyopencl()
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    found = []
    for p, platform in enumerate(platforms):
        twins: Counter[str] = Counter()
        try:
            for d, device in enumerate(platform.get_devices()):
                twins[device.name] += 1
                if device.available and device.compiler_available and _version(device) >= (1, 2):
                    found.append(_describe(cl, platform, device, (p, d), twins[device.name]))
        except cl.Error:
            continue  # one broken driver leaves the others working
    return found


def has_idle_rusticl() -> bool:
    """Whether Mesa's driver is there with no device, as it is until it is told which to offer."""
    cl = import_pyopencl()
    try:
        platforms = [each for each in cl.get_platforms() if each.name.lower() == "rusticl"]
        return any(not platform.get_devices() for platform in platforms)
    except cl.Error:
        return False


def find(target: Target) -> Any:
    """pyopencl's object for a device."""
    platform, device = target.address
    return import_pyopencl().get_platforms()[platform].get_devices()[device]


def _version(device: Any) -> tuple[int, ...]:
    return tuple(int(part) for part in device.version.split()[1].split(".")[:2])


def _describe(cl: Any, platform: Any, device: Any, address: tuple[int, int], n: int) -> DeviceInfo:
    extensions = set(device.extensions.split())
    features = {name for extension, name in _FEATURES.items() if extension in extensions}
    features |= {"int8", "int16"} | extensions
    if device.profile == "FULL_PROFILE" or "cles_khr_int64" in extensions:
        features.add("int64")
    if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        features.add("rounded_division")
    kind = "other"
    if device.type & (cl.device_type.GPU | cl.device_type.CPU):
        kind = "cpu" if device.type & cl.device_type.CPU else "gpu"
    x, y, z = [*device.max_work_item_sizes, 1, 1][:3]
    limits = Limits(
        max_buffer_size=device.max_mem_alloc_size,
        max_binding_size=device.max_mem_alloc_size,
        max_uniform_size=device.max_constant_buffer_size,
        max_groups=(_MAX_GROUPS, _MAX_GROUPS, _MAX_GROUPS),
        max_local_size=(x, y, z),
        max_local_items=device.max_work_group_size,
        max_local_memory=device.local_mem_size,
        alignment=device.mem_base_addr_align // 8,
    )
    name = device.name.strip()
    driver = f"{platform.name.strip()} {device.driver_version.strip()}"
    identity = uuid.uuid5(uuid.NAMESPACE_OID, f"{platform.name}/{name}/{n}")
    if "cl_khr_device_uuid" in extensions:
        raw = ctypes.create_string_buffer(16)
        handle, size = ctypes.c_void_p(device.int_ptr), ctypes.c_size_t(16)
        if not Functions().clGetDeviceInfo(handle, _DEVICE_UUID_KHR, size, raw, None):
            identity = uuid.UUID(bytes=raw.raw)
    quirks = quirks_of(platform.name)
    target = Target(
        backend="opencl",
        address=address,
        name=name,
        kind=kind,
        driver=f"{driver} {platform.version}",
        features=frozenset(features),
        max_local_size=limits.max_local_size,
        max_local_items=limits.max_local_items,
        max_local_memory=limits.max_local_memory,
        takes_binaries=not (kind == "cpu" and quirks.cpu_refuses_binaries),
        hides_kernels=quirks.hides_kernels,
    )
    return DeviceInfo(
        backend="opencl",
        name=name,
        kind=kind,
        uuid=str(identity),
        memory=device.global_mem_size,
        driver=driver,
        limits=limits,
        features=target.features,
        _target=target,
        _vendor=f"{device.vendor} {platform.vendor} {platform.version}",
        _discrete=kind == "gpu" and not device.host_unified_memory,
    )
