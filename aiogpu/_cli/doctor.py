"""`aiogpu doctor`. A device that is listed may still be unable to compile, so each one is tried."""

import argparse
import os
import platform
import shutil
import sys
import tempfile
import textwrap
from importlib import metadata

import anyio
import numpy as np

from aiogpu._backends import discovery
from aiogpu._backends.info import DeviceInfo
from aiogpu._building.cache import cache_directory
from aiogpu._building.shaders.locate import find_compiler
from aiogpu._cli import output
from aiogpu._errors import DeviceNotFoundError, Error, UnsupportedError
from aiogpu._runtime import opening

SECONDS = 60.0
SOURCES = {
    "opencl": """kernel void probe(global int *y, int offset) {
    int i = get_global_id(0); y[i] = y[i] * i + offset; }""",
    "vulkan": """#version 450
layout(local_size_x = 64) in;
layout(binding = 0) buffer Y { int y[]; };
layout(push_constant) uniform P { int offset; };
void main() { int i = int(gl_GlobalInvocationID.x); y[i] = y[i] * i + offset; }""",
}
_SETTINGS = ("AIOGPU_", "CUDA_VISIBLE_DEVICES", "OCL_ICD_", "POCL_", "VK_")
_GOOD, _BAD, _NOTE = ("ok       ", "green"), ("failed   ", "bold red"), ("note     ", "yellow")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The status is 0 if at least one device works."
    parser.add_argument("--backend", choices=discovery.BACKENDS, help="check this one alone")
    parser.set_defaults(run=run)


def version() -> str:
    try:
        return metadata.version("aiogpu")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def run(options: argparse.Namespace) -> bool:
    output.line(f"aiogpu {version()}, Python {platform.python_version()}, {platform.platform()}")
    for name, value in sorted(os.environ.items()):
        if name.startswith(_SETTINGS):
            output.line(f"{name}={value}")
    backends = (options.backend,) if options.backend else discovery.BACKENDS
    found = discovery.discover(backends)
    working = sum(_check_device(*device) for device in discovery.labelled(found.devices))
    for backend, why in found.problems.items():
        output.line(_NOTE, f"{backend}: {why}; {discovery.CURES[backend]}.")
    if any(info.backend == "vulkan" for info in found.devices):
        _check_compilers()
    _check_cache()
    if found.devices and not options.backend:
        _check_default()
    output.line(f"Working devices: {working} of {len(found.devices)}")
    return working > 0


def _check_device(selector: str, info: DeviceInfo) -> bool:
    title = f"{selector}  {info.name} ({info.kind}, {info.driver})"
    try:
        with output.console(stderr=True).status(f"Trying {selector}"):
            problem = anyio.run(_try_kernel, info)
    except (Error, OSError) as error:
        problem = str(error)
    if problem is None:
        output.line(_GOOD, title)
        return True
    output.line(_BAD, title)
    output.line(textwrap.indent(f"{problem}\n{_cure(info)}".strip(), " " * len(_BAD[0])))
    return False


async def _try_kernel(info: DeviceInfo) -> str | None:
    """What is wrong with the device, if anything."""
    values = np.arange(256, dtype=np.int32)
    # An empty cache, or an old entry would pass for a compiler that works.
    with (
        tempfile.TemporaryDirectory(prefix="aiogpu-doctor-", ignore_cleanup_errors=True) as cache,
        anyio.move_on_after(SECONDS),
    ):
        async with opening.open(info, cache_dir=cache) as gpu:
            [kernel] = (await gpu.build(SOURCES[info.backend])).kernels.values()
            buffer = await gpu.array(values)
            await kernel(buffer.size, buffer, 7)
            right = np.array_equal(await buffer.read(), values * values + 7)
        return None if right else "The kernel ran, but its result is wrong."
    return f"A small kernel did not end within {SECONDS:g} seconds."


def _cure(info: DeviceInfo) -> str:
    if info.backend == "vulkan":
        try:
            find_compiler("glsl")
        except UnsupportedError:
            return ""  # the error has said what to install
    elif "Portable Computing Language" in info.driver and not shutil.which("ld"):
        return "PoCL needs the linker `ld` on the PATH: install the package binutils."
    elif info.kind == "cpu" and "Intel" in info.driver and " " in sys.prefix:
        return f"Intel's runtime does not start from a path with a space in it: move {sys.prefix}."
    return f"Update this driver, or {discovery.CURES[info.backend]}."


def _check_compilers() -> None:
    for language, name in (("glsl", "GLSL"), ("slang", "Slang")):
        try:
            output.line(_GOOD, f"{name} compiler: {find_compiler(language).path}")
        except UnsupportedError as error:
            output.line(_NOTE, str(error))


def _check_cache() -> None:
    folder = cache_directory()
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cure = "Builds will be repeated; set AIOGPU_CACHE_DIR to another folder."
        output.line(_NOTE, f"The cache {folder} can't be written: {error.strerror}. {cure}")
    else:
        output.line(_GOOD, f"cache: {folder}")


def _check_default() -> None:
    try:
        info = discovery.select(None)
    except DeviceNotFoundError as error:
        output.line(_NOTE, f"aiogpu.open() will fail: {error}")
    else:
        output.line(f"aiogpu.open() picks {info.name} ({info.backend})")
