"""CUDA's descriptor. What needs `cuda-bindings` is imported only when it is called."""

from typing import TYPE_CHECKING

from aiogpu._backends.descriptor import Checkup, Descriptor, Toolchain
from aiogpu._backends.info import DeviceInfo

if TYPE_CHECKING:
    from aiogpu._backends.seam import Backend

_KERNEL = """__global__ void probe(int *y, int offset) {
    int i = blockIdx.x * blockDim.x + threadIdx.x; y[i] = y[i] * i + offset; }"""


def _list_devices() -> list[DeviceInfo]:
    from aiogpu._backends.cuda.devices import list_devices

    return list_devices()


def _cure() -> str:
    return (
        "have an NVIDIA card and its driver, and install aiogpu's extra [cuda], "
        "or [cuda12] for a driver before 580"
    )


def _open(info: DeviceInfo, context: object) -> "Backend":
    from aiogpu._backends.cuda.backend import CudaBackend

    return CudaBackend(info)


CUDA = Descriptor(
    name="cuda",
    title="CUDA",
    languages=("cuda", "slang", "hlsl"),
    libraries=("torch", "cupy"),
    has_dlpack=True,
    listed_by_default=False,
    rounds_up=True,
    picks_local=True,
    has_offsets=False,
    has_trailing_local=True,
    list_devices=_list_devices,
    cure=_cure,
    open=_open,
    toolchain=Toolchain(driver_language="cuda", modules=()),
    checkup=Checkup(kernel=_KERNEL, settings=("CUDA_",)),
)
