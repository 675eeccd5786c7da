"""Finds the card that aiogpu runs on, as another backend or pyopencl sees it."""

import ctypes
import uuid
from typing import Any

import aiogpu

_DEVICE_UUID_KHR = 0x106A


async def all_devices() -> list[aiogpu.DeviceInfo]:
    return await aiogpu.devices() + await aiogpu.devices("cuda")


def twin(
    info: aiogpu.DeviceInfo, devices: list[aiogpu.DeviceInfo], backend: str
) -> aiogpu.DeviceInfo:
    """Two drivers of one CPU give it different UUIDs, so there the kind is enough."""
    for other in sorted(devices, key=lambda other: other.uuid != info.uuid):
        if (other.backend, other.kind) == (backend, info.kind) and (
            other.uuid == info.uuid or info.kind == "cpu" or other.name == info.name
        ):
            return other
    raise LookupError(f"{backend} does not have {info.name}")


def opencl_context(info: aiogpu.DeviceInfo) -> tuple[Any, Any]:
    """pyopencl, and a context of its own on this OpenCL device."""
    import pyopencl as cl  # not sooner: listing aiogpu's devices may add drivers to the loader

    alike = [
        device
        for platform in cl.get_platforms()
        if info.driver.startswith(platform.name.strip())
        for device in platform.get_devices()
        if device.name.strip() == info.name
    ]
    if not alike:
        raise LookupError(f"pyopencl does not have {info.name}")
    if len(alike) > 1:
        alike.sort(key=lambda device: _uuid(cl, device) != info.uuid)
    return cl, cl.Context(alike[:1])


def _uuid(cl: Any, device: Any) -> str | None:
    if "cl_khr_device_uuid" not in device.extensions:
        return None
    # pyopencl has no such query, but its loader's functions resolve through its extension.
    query, raw = ctypes.CDLL(cl._cl.__file__).clGetDeviceInfo, ctypes.create_string_buffer(16)
    query(ctypes.c_void_p(device.int_ptr), _DEVICE_UUID_KHR, ctypes.c_size_t(16), raw, None)
    return str(uuid.UUID(bytes=raw.raw))
