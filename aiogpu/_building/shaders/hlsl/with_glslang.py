"""Compiles HLSL with glslang's command. Gives SPIR-V, or None, and a log."""

import re
from collections.abc import Sequence

from aiogpu._building.failures import merge_logs
from aiogpu._building.shaders import glsl
from aiogpu._building.shaders.hlsl.bindings import rebind
from aiogpu._building.shaders.hlsl.merging import merge
from aiogpu._building.shaders.hlsl.packing import repack
from aiogpu._building.shaders.hlsl.with_slang import SIXTEEN_BITS
from aiogpu._building.shaders.locate import ShaderCompiler
from aiogpu._languages.hlsl import outline
from aiogpu._languages.spirv import binary

_IDLE = "aiogpu_declarations"
_HLSL = ("-D", "-S", "comp")
_NO_FORMATS = "--no-storage-format"
_NEWEST = (1, 3)  # for later versions, glslang 12 still writes blocks in the old way
_THREADS = re.compile(r"(?<=\[)(\s*+)numthreads(?=\s*+\()", re.I)
_FAR_SPACE = re.compile(r"(\bregister\s*+\([^()]{0,40}\bspace)\d{2,}+")
_TEXEL_POINTER = 60  # the opcode that comes before an atomic operation on an image


def run(
    compiler: ShaderCompiler,
    text: str,
    options: Sequence[str],
    version: tuple[int, int],
    link: bool,
) -> tuple[bytes | None, str]:
    """The SPIR-V is empty if the text has no kernel, or unless `link`."""
    options = ["--hlsl-enable-16bit-types" if each == SIXTEEN_BITS else each for each in options]
    version = min(version, _NEWEST)
    # glslang ignores `NumThreads`, and refuses a space past 62.
    text = _FAR_SPACE.sub(r"\g<1>0", _THREADS.sub(r"\1numthreads", text))
    text += f"\n[numthreads(1, 1, 1)] void {_IDLE}() {{}}\n"
    # Or else a `RWTexture2D<float4>` would take no image but one of 32-bit floats.
    code, log = _compile(compiler, text, [_NO_FORMATS, *options], version, link)
    if code and any(item.op == _TEXEL_POINTER for item in binary.split(binary.unpack(code))):
        return _compile(compiler, text, options, version, link)  # atomics need a format
    return code, log


def _compile(
    compiler: ShaderCompiler, text: str, options: list[str], version: tuple[int, int], link: bool
) -> tuple[bytes | None, str]:
    def compile_entry(name: str, *own: str) -> tuple[bytes | None, str]:
        words = [*_HLSL, "--auto-map-bindings", "-e", name, *own, *options]
        return glsl.run(compiler, text, words, version)

    declarations, log = compile_entry(_IDLE, "-Od")
    if declarations is None or not link:
        return declarations and b"", log
    words, names = outline(glsl.run_command([compiler.path, *_HLSL, "-E", glsl.SOURCE], text)[1])
    kernels, logs = [], [log]
    for name in names:
        if name != _IDLE:
            code, log = compile_entry(name)
            if code is None:
                return None, log
            kernels.append(code)
            logs.append(log)
    if not kernels:
        return b"", log
    # Packed first, or a type that a `cbuffer` has too would be merged with the structured one.
    merged = merge(repack(declarations), [repack(kernel) for kernel in kernels])
    return rebind(merged, words), merge_logs(logs)
