"""What the doctor says of CUDA's compiler. It loads NVRTC, so it runs in the probe's process."""

from importlib import metadata

from aiogpu._backends.info import DeviceInfo
from aiogpu._building.nvrtc.compiler import EXTRA, Compiler, RefusedError

# One of the runtime's and one of CCCL's, which come in separate packages.
_HEADERS = ("cuda_fp16.h", "cuda/std/cstdint")


def findings(info: DeviceInfo) -> list[tuple[bool, str]]:
    """Lines, each with whether all is well. Raises `UnsupportedError` if NVRTC is missing."""
    compiler = Compiler(info._target)
    architecture, _ = compiler.architecture(())
    versions = "NVRTC {}.{}".format(*compiler.version)
    versions += f" for sm_{architecture}, cuda-bindings {metadata.version('cuda-bindings')}"
    lacking = []
    for header in _HEADERS:
        try:
            compiler.compile(f"#include <{header}>\n", [f"-arch=sm_{architecture}"])
        except RefusedError:
            lacking.append(f"<{header}>")
    headers = f"CUDA headers: {', '.join(compiler.folders)}"
    if lacking:
        headers = f"CUDA kernels can't include {' or '.join(lacking)}: {EXTRA}."
    return [(True, f"CUDA compiler: {versions}"), (not lacking, headers)]
