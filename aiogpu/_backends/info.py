"""What a device is and what it can do."""

from dataclasses import dataclass, field

from aiogpu._backends.artifacts import Target


@dataclass(frozen=True)
class Limits:
    """A device's limits. Sizes are in bytes; triples are (x, y, z)."""

    max_buffer_size: int
    max_binding_size: int  # of one buffer given to a kernel
    max_uniform_size: int  # of a Vulkan uniform block or an OpenCL `constant` buffer
    max_groups: tuple[int, int, int]
    max_local_size: tuple[int, int, int]
    max_local_items: int  # work-items in one group
    max_local_memory: int
    alignment: int  # of the start of a buffer given to a kernel


@dataclass(frozen=True)
class DeviceInfo:
    """One device, as one backend sees it. Pass it to `aiogpu.open`."""

    backend: str  # "opencl", "vulkan" or "cuda"
    name: str
    kind: str  # "gpu", "cpu" or "other"
    uuid: str
    memory: int  # bytes
    driver: str
    limits: Limits = field(repr=False)
    features: frozenset[str] = field(repr=False)
    _target: Target = field(repr=False, compare=False)
    _vendor: str = field(repr=False, compare=False)
    _discrete: bool = field(repr=False, compare=False)
