"""Tells NVIDIA's compilers apart without loading one, which would keep the GIL for long."""

import os
import sys
from collections.abc import Iterable, Iterator

_MAJORS = (12, 13, 14)
# Where the wheels of CUDA 12 and of later versions put things, as a toolkit's folder has them.
_WHEELS = ("cuda_nvrtc", "nvjitlink", "cuda_runtime", "cuda_cccl", "cu13", "cu14")
_SYSTEM = ("/usr", "/usr/local/cuda", "/opt/cuda")
_LIBRARY_FOLDERS = (
    *("lib", "lib64", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"),
    *("bin", "bin/x64", "bin/x86_64", "Library/bin"),
)
_HEADERS = (
    "include/cuda_runtime_api.h",
    "include/cuda/std/version",
    "include/cccl/cuda/std/version",
)


def toolkit_identity() -> str:
    """For cache keys: every NVRTC, linker and set of headers that a worker might find."""
    found = []
    for path in _candidates():
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            continue
        found.append(f"{os.path.realpath(path)} {status.st_size} {status.st_mtime_ns}")
    return "\n".join(dict.fromkeys(found))


def is_covered(library: str) -> bool:
    """Whether cache keys change with the library at this path."""
    return f"{os.path.realpath(library)} " in toolkit_identity()


def _candidates() -> Iterator[str]:
    wheels = _folders(os.path.join(entry, "nvidia") for entry in sys.path)
    roots = [os.path.join(folder, name) for folder in wheels for name in _WHEELS]
    roots += [os.environ.get(name, "") for name in ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")]
    roots = _folders([*roots, *_SYSTEM])
    if sys.platform == "win32":
        searched = "PATH"
        names = [f"{name}_{n}0_0.dll" for name in ("nvrtc64", "nvJitLink") for n in _MAJORS]
    else:
        searched = "LD_LIBRARY_PATH"
        names = [f"{name}.so.{n}" for name in ("libnvrtc", "libnvJitLink") for n in _MAJORS]
    folders = [os.path.join(root, name) for root in roots for name in _LIBRARY_FOLDERS]
    for folder in _folders(folders + os.environ.get(searched, "").split(os.pathsep)):
        yield from (os.path.join(folder, name) for name in names)
    yield from (os.path.join(root, name) for root in roots for name in _HEADERS)


def _folders(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if os.path.isdir(path)]
