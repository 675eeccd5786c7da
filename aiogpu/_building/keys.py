"""Cache keys."""

import functools
import hashlib
import json
import os
from pathlib import Path

from aiogpu._backends.artifacts import Target
from aiogpu._backends.registry import descriptor_of
from aiogpu._building.bundle import Bundle
from aiogpu._building.records import pack_target

# What is cached depends on this code too, and nobody has to remember to raise a version.
_OUR_CODE = ("_building/**/*.py", "_languages/**/*.py")


def digest(*values: object) -> str:
    """A key for byte strings and JSON values."""
    total = hashlib.sha256()
    for value in values:
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        total.update(b"%d:" % len(data))
        total.update(data)
    return total.hexdigest()


@functools.cache
def _code_key(backend_modules: tuple[str, ...]) -> str:
    package = Path(__file__).parent.parent
    patterns = [*_OUR_CODE, *(f"_backends/{name}" for name in backend_modules)]
    paths = sorted(path for pattern in patterns for path in package.glob(pattern))
    return digest(*(path.read_bytes() for path in paths))


def target_key(target: Target) -> str:
    # Equal devices share binaries, wherever each is plugged in.
    device = {**pack_target(target), "address": None}
    toolchain = descriptor_of(target.backend).toolchain
    settings = [os.environ.get(name) for name in toolchain.settings]
    return digest(_code_key(toolchain.modules), device, settings)


def surroundings_key(device: str, compiler: str, bundle: Bundle) -> str:
    """Covers all of a unit but the text of its main file."""
    # Files that we can't know of may have changed, so such a unit equals no other.
    salt = b"" if bundle.complete else os.urandom(16)
    files = [(file.name, file.includes) for file in bundle.files]
    settings = (bundle.language, bundle.defines, bundle.options, bundle.instances, files)
    return digest(device, compiler, settings, salt, *(file.data for file in bundle.files[1:]))
