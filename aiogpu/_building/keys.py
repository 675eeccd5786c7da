"""Cache keys."""

import functools
import hashlib
import json
import os
from pathlib import Path

from aiogpu._backends.artifacts import Target
from aiogpu._building.bundle import Bundle
from aiogpu._building.records import pack_target

# What is cached depends on this code too, and nobody has to remember to raise a version.
_OUR_CODE = ("_building/**/*.py", "_languages/**/*.py", "_backends/opencl/compiler.py",
             "_backends/opencl/signatures.py", "_backends/opencl/from_source.py",
             "_backends/vulkan/pipelines.py")  # fmt: skip


def digest(*values: object) -> str:
    """A key for byte strings and JSON values."""
    total = hashlib.sha256()
    for value in values:
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        total.update(b"%d:" % len(data))
        total.update(data)
    return total.hexdigest()


@functools.cache
def _code_key() -> str:
    package = Path(__file__).parent.parent
    paths = sorted(path for pattern in _OUR_CODE for path in package.glob(pattern))
    return digest(*(path.read_bytes() for path in paths))


def target_key(target: Target) -> str:
    # Equal devices share binaries, wherever each is plugged in.
    device = {**pack_target(target), "address": None}
    # These change what a driver's compiler makes.
    settings = [os.environ.get(name) for name in ("POCL_EXTRA_BUILD_FLAGS", "POCL_LLVM_CPU_NAME")]
    return digest(_code_key(), device, settings)


def surroundings_key(device: str, compiler: str, bundle: Bundle) -> str:
    """Covers all of a unit but the text of its main file."""
    # Files that we can't know of may have changed, so such a unit equals no other.
    salt = b"" if bundle.complete else os.urandom(16)
    files = [(file.name, file.includes) for file in bundle.files]
    settings = (bundle.language, bundle.defines, bundle.options, files)
    return digest(device, compiler, settings, salt, *(file.data for file in bundle.files[1:]))
