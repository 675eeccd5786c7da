"""What crosses between a build worker and an open device. Plain data."""

from dataclasses import dataclass

from aiogpu._languages.signature import Signature


@dataclass(frozen=True)
class Target:
    """A device to build for, in terms that let another process find it."""

    backend: str  # its descriptor's name
    # OpenCL: (platform, device) indices in pyopencl's own order. Others: (device,).
    address: tuple[int, ...]
    name: str
    kind: str  # "gpu", "cpu" or "other"
    driver: str  # vendor and version: changes whenever binaries may
    features: frozenset[str] = frozenset()
    spirv_version: tuple[int, int] = (0, 0)  # the newest that a Vulkan device takes
    max_local_size: tuple[int, int, int] = (0, 0, 0)
    max_local_items: int = 0
    max_local_memory: int = 0
    # How many descriptors of each kind a Vulkan kernel may have.
    max_buffers: int = 0
    max_uniforms: int = 0
    max_sampled_images: int = 0
    max_storage_images: int = 0
    max_samplers: int = 0
    max_resources: int = 0  # all of those but the samplers
    takes_binaries: bool = True  # if not, an OpenCL part's `binary` holds source
    hides_kernels: bool = False  # its OpenCL compiler can be made to skip kernels, and that pays
    compute_capability: int = 0  # of a CUDA device, such as 90


@dataclass(frozen=True)
class Part:
    """One driver program, ready to load without compiling."""

    signatures: tuple[Signature, ...]
    binary: bytes  # an OpenCL program binary, checked and repaired SPIR-V, or a cubin
    options: str = ""  # OpenCL: what `clBuildProgram` needs again when loading the binary
    constants: tuple[tuple[int, bytes], ...] = ()  # Vulkan: specialisation id and packed value
    pipeline_data: bytes = b""  # Vulkan: a pipeline cache that holds these kernels
