"""Runs one of the three GLSL compilers on one text. Each gives SPIR-V, or None, and a log."""

import ctypes
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from aiogpu._building.shaders.locate import ShaderCompiler
from aiogpu._errors import BuildError, UnsupportedError

SOURCE = "aiogpu-source.comp"
_OUTPUT = "aiogpu-output.spv"
_FIRST_TAKEN = ((1, 3), (1, 5), (1, 6))  # the SPIR-V of Vulkan 1.1, 1.2 and 1.3


def run(
    compiler: ShaderCompiler, text: str, options: Sequence[str], version: tuple[int, int]
) -> tuple[bytes | None, str]:
    if compiler.kind == "glslang-library":
        return _call_library(compiler.path, text, options, version)
    vulkan = f"vulkan1.{sum(version >= first for first in _FIRST_TAKEN)}"
    spirv = f"{version[0]}.{version[1]}"
    if compiler.kind == "glslang":
        ours = ["-V", "--target-env", vulkan, "--target-env", f"spirv{spirv}"]
    else:
        ours = [f"--target-env={vulkan}", f"--target-spv=spv{spirv}"]
        if "-O" in options or "-Os" in options:
            ours.append("-g")  # or else the optimiser drops the names of the arguments
    if any(option.startswith("--target-env") for option in options):
        ours = [word for word in ours if word in ("-V", "-g")]
    # The user's options come last, so that an unfinished one can't swallow ours.
    return run_command([compiler.path, *ours, "-o", _OUTPUT, SOURCE, *options], text)


def run_command(command: list[str], text: str) -> tuple[bytes | None, str]:
    """Runs it beside a file `SOURCE` with the text."""
    try:
        with tempfile.TemporaryDirectory(prefix="aiogpu-") as folder:
            Path(folder, SOURCE).write_bytes(text.encode())
            done = subprocess.run(
                command,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                check=False,
            )
            output = Path(folder, _OUTPUT)
            code = output.read_bytes() if done.returncode == 0 and output.exists() else None
    except OSError as error:
        raise BuildError(f"{command[0]} could not be run: {error}") from error
    lines = done.stdout.decode(errors="replace").splitlines()
    # glslang echoes the file's name, and glslc puts it before each line that has no place.
    log = "\n".join(line.removeprefix(f"{SOURCE}: ") for line in lines if line not in (SOURCE, ""))
    if done.returncode < 0:
        log += f"\nerror: {Path(command[0]).name} was ended by signal {-done.returncode}"
    return code, log


_Sink = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
_COMPUTE_STAGE = 6


class _GlslangRequest(ctypes.Structure):
    """`glslang_CompileRequest_1_2`. It is internal to Slang, hence the upper bound on slangpy."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("path", ctypes.c_char_p),
        ("begin", ctypes.c_void_p),
        ("end", ctypes.c_void_p),
        ("on_log", _Sink),
        ("log_context", ctypes.c_void_p),
        ("on_output", _Sink),
        ("output_context", ctypes.c_void_p),
        ("stage", ctypes.c_int),
        ("action", ctypes.c_uint),
        ("optimisation", ctypes.c_uint),
        ("debug_info", ctypes.c_uint),
        ("target", ctypes.c_char_p),
        ("version", ctypes.c_int * 3),
        ("entry_point", ctypes.c_char_p),
    )


def _call_library(
    path: str, text: str, options: Sequence[str], version: tuple[int, int]
) -> tuple[bytes | None, str]:
    if options:
        raise UnsupportedError(
            f"The GLSL compiler in slangpy takes no options but -D, -U and -I. For {options[0]}, "
            "put glslangValidator or glslc on the PATH."
        )
    try:
        function = ctypes.CDLL(path).glslang_compile_1_2
    except (OSError, AttributeError) as error:
        raise UnsupportedError(f"The GLSL compiler in slangpy can't be loaded: {error}") from error
    log, output = bytearray(), bytearray()
    source = ctypes.create_string_buffer(text.encode())
    request = _GlslangRequest(
        size=ctypes.sizeof(_GlslangRequest),
        path=SOURCE.encode(),
        begin=ctypes.addressof(source),
        end=ctypes.addressof(source) + len(source) - 1,
        on_log=_Sink(lambda data, size, _: log.extend(ctypes.string_at(data, size))),
        on_output=_Sink(lambda data, size, _: output.extend(ctypes.string_at(data, size))),
        stage=_COMPUTE_STAGE,
        version=(*version, 0),
    )
    failed = function(ctypes.byref(request))
    return None if failed or not output else bytes(output), log.decode(errors="replace").strip()
