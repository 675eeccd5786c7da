"""Imports pyopencl so that it also finds a CPU runtime that pip installed, and finds its loader."""

import functools
import os
import re
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType


def import_pyopencl() -> ModuleType:
    if "pyopencl" not in sys.modules or "OCL_ICD_FILENAMES" not in os.environ:
        _offer_intel_runtime()
    import pyopencl

    return pyopencl


def loader_library() -> str:
    """What to give ctypes to reach the loader that pyopencl uses, and whose handles we pass."""
    extension: str = import_pyopencl()._cl.__file__
    # Symbols of a library's own dependencies resolve through it, except on Windows. There, a
    # bare name finds the library that is already loaded.
    return _imported_dll(extension) if sys.platform == "win32" else extension


@functools.cache
def _imported_dll(extension: str) -> str:
    # A wheel that brings its own loader adds a hash to the name, and the plain one stays behind.
    own = re.search(rb"(?i)\0(opencl-[0-9a-f]+\.dll)\0", Path(extension).read_bytes())
    return own[1].decode() if own else "OpenCL.dll"


def _offer_intel_runtime() -> None:
    # Intel's wheel has an .icd file, but with a placeholder where the path should be.
    try:
        files = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return
    for file in files:
        if file.name in ("libintelocl.so", "intelocl64.dll"):
            path = os.path.normpath(str(file.locate()))
            known = [n for n in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if n]
            if path not in known:
                os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join([*known, path])
            return
