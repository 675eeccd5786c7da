"""Slang or HLSL to CUDA C++ and on to a cubin.

It is compiled to SPIR-V too, since what a kernel takes on Vulkan is what it is to take here.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from aiogpu._backends.artifacts import Part, Target
from aiogpu._building import shaders
from aiogpu._building.failures import merge_logs
from aiogpu._building.nvrtc.compiler import Compiler, RefusedError
from aiogpu._building.records import Built
from aiogpu._building.shaders import slang
from aiogpu._building.shaders.compiling import join_hlsl
from aiogpu._building.shaders.hlsl.with_slang import as_hlsl
from aiogpu._building.shaders.locate import find_compiler
from aiogpu._building.shaders.part import Constants, check_limits
from aiogpu._languages import spirv
from aiogpu._languages.cuda.log import nvrtc_error
from aiogpu._languages.cuda.slang_wrapper import wrap
from aiogpu._languages.diagnostics import build_error

SPIRV_VERSION = (1, 5)


def build_slang(
    units: Sequence[shaders.ShaderUnit],
    language: str,
    guessed: bool,
    constants: Constants,
    compiler: Compiler,
    target: Target,
) -> Built:
    path = find_compiler("slang").path
    architecture, _ = compiler.architecture([each for unit in units for each in unit.options])
    units = [replace(unit, options=compiler.architecture(unit.options)[1]) for unit in units]
    made = shaders.translate(units, language, guessed, SPIRV_VERSION)
    is_hlsl = made.language == "hlsl"
    unit = as_hlsl(join_hlsl(units)[0], made.log) if is_hlsl else units[0]
    shader = spirv.read(made.code, dict(constants))
    for signature in shader.signatures:
        check_limits(signature, 0, target)  # NVRTC checks the shared memory
    names = [signature.name for signature in shader.signatures]
    output, own_log = slang.to_cuda(path, unit, names)
    if output is None:
        raise build_error(own_log, unit.sources, unit.name)
    text, reflection = output
    source, signatures = wrap(
        text, json.loads(reflection), shader.signatures, shader.values, is_hlsl
    )
    try:
        cubin = compiler.compile(source, [f"-arch=sm_{architecture}", "-w"]).cubin
    except RefusedError as refusal:
        headline = f"NVRTC refused the CUDA C++ that Slang made of {unit.name}"
        raise nvrtc_error(refusal.log, {"aiogpu.cu": source}, unit.name, headline) from None
    return Built(Part(signatures, cubin), merge_logs([made.log, own_log]), made.warnings)
