"""Imports pyopencl so that it also finds a CPU runtime that pip installed."""

import os
import sys
from importlib import metadata
from types import ModuleType


def import_pyopencl() -> ModuleType:
    if "pyopencl" not in sys.modules or "OCL_ICD_FILENAMES" not in os.environ:
        _offer_intel_runtime()
    import pyopencl

    return pyopencl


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
