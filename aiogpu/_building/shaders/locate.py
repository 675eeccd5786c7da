"""Finds the shader compilers, without running or loading any."""

import importlib.util
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from aiogpu._errors import UnsupportedError

COMPILED_LANGUAGES = ("glsl", "hlsl", "slang")  # those that `find_compiler` is for


@dataclass(frozen=True)
class ShaderCompiler:
    kind: Literal["glslang", "glslc", "glslang-library", "slang"]
    path: str


def find_compiler(language: str) -> ShaderCompiler:
    if language != "glsl" and (path := _bundled("slang-compiler")):
        return ShaderCompiler("slang", path)
    if language == "slang":
        raise UnsupportedError("Building Slang needs its compiler: install aiogpu's extra [slang]")
    if glslang := find_glslang():
        return glslang
    if language == "hlsl":
        raise UnsupportedError(
            "Building HLSL or Slang needs a compiler: install aiogpu's extra [slang]. For HLSL on "
            "Vulkan, glslangValidator on the PATH will do too."
        )
    if path := shutil.which("glslc"):
        return ShaderCompiler("glslc", os.path.abspath(path))
    if path := _bundled("slang-glslang"):
        return ShaderCompiler("glslang-library", path)
    raise UnsupportedError(
        "Building GLSL needs a compiler: install aiogpu's extra [slang], or put glslangValidator "
        "or glslc on the PATH (apt install glslang-tools, brew install glslang, or the Vulkan SDK)."
    )


def find_glslang() -> ShaderCompiler | None:
    path = shutil.which("glslangValidator") or shutil.which("glslang")
    return ShaderCompiler("glslang", os.path.abspath(path)) if path else None


def compiler_identity(language: str) -> str:
    """For cache keys: changes whenever the output for this language may."""
    if language == "spirv":
        return "spirv"
    if language == "hlsl":  # a source may need either
        return f"{compiler_identity('slang')} {compiler_identity('glsl')}"
    try:
        compiler = find_compiler(language)
        path = os.path.realpath(compiler.path)
        status = os.stat(path)
    except (UnsupportedError, OSError):
        return "none"  # the build that follows says what is missing
    # The names of slangpy's libraries hold their version.
    return f"{compiler.kind} {path} {status.st_size} {status.st_mtime_ns}"


def _bundled(name: str) -> str | None:
    """A library in the slangpy wheel. Importing that package would take seconds."""
    spec = importlib.util.find_spec("slangpy")
    for folder in (spec and spec.submodule_search_locations) or ():
        for pattern in (f"lib{name}*.so*", f"lib{name}*.dylib", f"{name}*.dll"):
            if found := sorted(Path(folder).glob(pattern)):
                return str(found[-1])
    return None
