"""From GLSL, HLSL, Slang or SPIR-V to a part that a Vulkan device can load."""

from aiogpu._building.shaders.compiling import check_unit, compile_shader, translate
from aiogpu._building.shaders.locate import compiler_identity
from aiogpu._building.shaders.part import make_part
from aiogpu._building.shaders.unit import ShaderUnit, unit_of

__all__ = [
    "ShaderUnit",
    "check_unit",
    "compile_shader",
    "compiler_identity",
    "make_part",
    "translate",
    "unit_of",
]
