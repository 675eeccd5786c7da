"""Lists CUDA devices. That makes no context."""

import uuid
from typing import Any

from aiogpu._backends.artifacts import Target
from aiogpu._backends.cuda import api
from aiogpu._backends.cuda.api import checked
from aiogpu._backends.info import DeviceInfo, Limits
from aiogpu._errors import UnsupportedError

_DOING = "listing devices"
_FEATURES = frozenset(
    ("float16", "float64", "int8", "int16", "int64", "int64_atomics", "subgroup_basic")
)
_ALIGNMENT = 16  # of `float4`, as which kernels often read plain numbers


def list_devices() -> list[DeviceInfo]:
    cu = api.bindings()
    try:
        [status] = cu.cuInit(0)
    except RuntimeError as error:
        raise UnsupportedError("NVIDIA's driver is not installed") from error
    if status == api.NO_DEVICE:
        return []
    checked((status,), "starting")
    version = checked(cu.cuDriverGetVersion(), _DOING)
    if version // 1000 < cu.CUDA_VERSION // 1000:
        raise UnsupportedError(
            f"NVIDIA's driver has CUDA {version // 1000}, and cuda-bindings needs "
            f"{cu.CUDA_VERSION // 1000}"
        )
    driver = f"CUDA {version // 1000}.{version % 1000 // 10}"
    return [_describe(cu, index, driver) for index in range(checked(cu.cuDeviceGetCount(), _DOING))]


def attribute(index: int, name: str) -> int:
    cu = api.bindings()
    which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(cu.cuDeviceGetAttribute(which, index), _DOING))


def _describe(cu: Any, index: int, driver: str) -> DeviceInfo:
    def triple(name: str) -> tuple[int, int, int]:
        x, y, z = (attribute(index, f"{name}_{axis}") for axis in "XYZ")
        return x, y, z

    device = checked(cu.cuDeviceGet(index), _DOING)
    name = checked(cu.cuDeviceGetName(256, device), _DOING).partition(b"\0")[0].decode().strip()
    memory = int(checked(cu.cuDeviceTotalMem(device), _DOING))
    limits = Limits(
        max_buffer_size=memory,
        max_binding_size=memory,
        max_uniform_size=attribute(index, "TOTAL_CONSTANT_MEMORY"),
        max_groups=triple("MAX_GRID_DIM"),
        max_local_size=triple("MAX_BLOCK_DIM"),
        max_local_items=attribute(index, "MAX_THREADS_PER_BLOCK"),
        max_local_memory=attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        alignment=_ALIGNMENT,
    )
    major, minor = (attribute(index, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    target = Target(
        backend="cuda",
        address=(index,),
        name=name,
        kind="gpu",
        driver=driver,
        features=_FEATURES,
        max_local_size=limits.max_local_size,
        max_local_items=limits.max_local_items,
        max_local_memory=limits.max_local_memory,
        compute_capability=10 * major + minor,
    )
    return DeviceInfo(
        backend="cuda",
        name=name,
        kind="gpu",
        uuid=str(uuid.UUID(bytes=checked(cu.cuDeviceGetUuid(device), _DOING).bytes)),
        memory=memory,
        driver=driver,
        limits=limits,
        features=_FEATURES,
        _target=target,
        _vendor="NVIDIA",
        _discrete=not attribute(index, "INTEGRATED"),
    )
