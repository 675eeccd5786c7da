"""GLSL, HLSL and Slang to SPIR-V. These calls block, so they belong in a worker process."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from aiogpu._building.shaders import glsl, slang
from aiogpu._building.shaders.flatten import Flattened
from aiogpu._building.shaders.hlsl import bindings, readings, with_glslang, with_slang
from aiogpu._building.shaders.locate import COMPILED_LANGUAGES, find_compiler, find_glslang
from aiogpu._building.shaders.unit import ShaderUnit
from aiogpu._errors import ArgumentError, BuildError, UnsupportedError
from aiogpu._languages.diagnostics import build_error
from aiogpu._languages.text import is_surely_hlsl

# For 1.6, compilers give every local size by id, which needs a feature. Only cooperative matrices
# gain by it. NVIDIA's first extension for them does not, and older compilers know no other.
_USUAL, _NEWEST = (1, 5), (1, 6)
_MATRICES = re.compile(r"\b(?:GL_KHR_cooperative_matrix|GL_NV_cooperative_matrix2|CoopMat)\b")
_LINK_ONLY = re.compile(r"Linking compute stage: (?:Missing entry point|No function definition)")
# Slang only warns of these two, and the kernel would read one buffer in place of another.
_SHARED_REGISTER = (r"warning(?:\[E| )39029", r"warning(?:\[E| )39001")
_ERROR = re.compile(r"(?:^ERROR: |\berror: )")
_NO_SLANG = "\nglslang read it as HLSL. If it is Slang, install aiogpu's extra [slang]."

Version = tuple[int, int]


@dataclass(frozen=True)
class Translation:
    code: bytes
    log: str
    language: str  # that it was read as
    warnings: tuple[str, ...] = ()


def compile_shader(
    units: Sequence[ShaderUnit], language: str, spirv_version: Version
) -> tuple[bytes, str]:
    """Compile and link the units, to SPIR-V no newer than given. Returns it and the log."""
    return _compile(units, language, spirv_version, link=True)


def translate(
    units: Sequence[ShaderUnit], language: str, guessed: bool, spirv_version: Version
) -> Translation:
    """As `compile_shader`, but a source that was only guessed to be HLSL is Slang if it can be.

    Nothing in a text tells the two apart for sure, and programs rely on Slang's layouts.
    """
    language = _likely(units, language, guessed)
    if language == "hlsl" and guessed:
        with suppress(BuildError, UnsupportedError):
            code, log = compile_shader(units, "slang", spirv_version)
            if bindings.all_are_bound(code):
                return Translation(code, log, "slang", _doubts(units[0], code, spirv_version))
    return Translation(*compile_shader(units, language, spirv_version), language)


def check_unit(
    unit: ShaderUnit, language: str, spirv_version: Version, guessed: bool = False
) -> str:
    """Compile a unit that may lack `main`, or the bodies of functions. Returns the log."""
    language = _likely([unit], language, guessed)
    if language == "hlsl" and guessed:
        with suppress(BuildError, UnsupportedError):
            return check_unit(unit, "slang", spirv_version)
    return _compile([unit], language, spirv_version, link=False)[1]


def _likely(units: Sequence[ShaderUnit], language: str, guessed: bool) -> str:
    """A mistake in what may be Slang must be an error, and no cause to take other rules."""
    if language == "hlsl" and guessed and not _are_surely_hlsl(units):
        return "slang" if find_compiler("hlsl").kind == "slang" else language
    return language


def _are_surely_hlsl(units: Sequence[ShaderUnit]) -> bool:
    return any(is_surely_hlsl(text, name) for unit in units for name, text in unit.sources.items())


def _doubts(unit: ShaderUnit, as_slang: bytes, version: Version) -> tuple[str, ...]:
    with suppress(BuildError, UnsupportedError):
        if what := readings.difference(as_slang, compile_shader([unit], "hlsl", version)[0]):
            return (
                f"{unit.name} was built by Slang's rules, and {what} is not as in HLSL. "
                'Pass language="hlsl" for Direct3D\'s rules, or language="slang" for these.',
            )
    return ()


def _compile(
    units: Sequence[ShaderUnit], language: str, newest: Version, link: bool
) -> tuple[bytes, str]:
    if language not in COMPILED_LANGUAGES:
        raise UnsupportedError(f"Vulkan builds GLSL, HLSL, Slang and SPIR-V, not {language!r}.")
    if not units:
        raise ArgumentError("There is nothing to link.")
    version = min(max((newest[0], newest[1]), (1, 0)), _wanted_version(units))
    run = {"glsl": _run_glsl, "hlsl": _run_hlsl, "slang": _run_slang}[language]
    return run(units, version, link)


def _wanted_version(units: Sequence[ShaderUnit]) -> Version:
    texts = (text for unit in units for text in unit.sources.values())
    return _NEWEST if any(map(_MATRICES.search, texts)) else _USUAL


def _run_glsl(units: Sequence[ShaderUnit], version: Version, link: bool) -> tuple[bytes, str]:
    compiler, text = find_compiler("glsl"), Flattened(units)
    code, log = glsl.run(compiler, text.text, _options(units), version)
    log = text.rename(log).replace(glsl.SOURCE, units[0].name)
    if code is None and not link and _failed_only_to_link(log):
        return b"", "\n".join(line for line in log.split("\n") if "warning: " in line.lower())
    if code is None:
        raise _refusal(units, log, text.sources)
    return code, log


def _run_slang(units: Sequence[ShaderUnit], version: Version, link: bool) -> tuple[bytes, str]:
    compiler, main = find_compiler("slang"), units[0].name
    if len(units) > 1:
        raise UnsupportedError(
            "Slang units can't be linked. Pass the others as `headers`, and import them."
        )
    code, log = slang.run(compiler.path, units[0], version, link)
    if code is not None and all(re.search(warning, log) for warning in _SHARED_REGISTER):
        raise BuildError(
            f"{main} puts several parameters at one binding, as registers such as t0 and u0 "
            'are the same in Slang. Number them apart, or pass language="hlsl".',
            log,
        )
    if link and (code == b"" or "contains no exported symbols" in log):
        raise BuildError(
            f'{main} has no kernel. Mark one with [shader("compute")] and [numthreads(...)].', log
        )
    if code is None:
        raise _refusal(units, log, units[0].sources)
    return code, log


def _run_hlsl(units: Sequence[ShaderUnit], version: Version, link: bool) -> tuple[bytes, str]:
    compiler, main = find_compiler("hlsl"), units[0].name
    code, log, sources = None, "", units[0].sources
    if compiler.kind == "slang":
        unit, text = join_hlsl(units)
        code, log = with_slang.run(compiler.path, unit, version, link)
        if text is not None:
            log, sources = text.rename(log), text.sources
    # Slang refuses some sound HLSL, such as a method that changes its struct.
    if code is None and (glslang := find_glslang()):
        text = Flattened(units)
        code, own_log = with_glslang.run(glslang, text.body, _options(units), version, link)
        if code is not None or compiler.kind != "slang":
            log, sources = text.rename(own_log).replace(glsl.SOURCE, main), text.sources
    if link and (code == b"" or "contains no exported symbols" in log):
        raise BuildError(f"{main} has no compute shader. Mark one with [numthreads(...)].", log)
    if code is None:
        error = _refusal(units, log, sources)
        if compiler.kind == "slang" or _are_surely_hlsl(units):
            raise error
        raise BuildError(f"{error}{_NO_SLANG}", error.log, error.diagnostics)
    return code, log


def join_hlsl(units: Sequence[ShaderUnit]) -> tuple[ShaderUnit, Flattened | None]:
    """One unit for Slang, and what it was joined by if there were several."""
    if len(units) == 1:
        return units[0], None
    text = Flattened(units)
    return replace(units[0], text=text.body, defines=(), headers=(), options=_options(units)), text


def _options(units: Sequence[ShaderUnit]) -> list[str]:
    # Options go in groups, such as a flag and its value, so only whole lists are merged.
    return [
        each for group in dict.fromkeys(tuple(unit.options) for unit in units) for each in group
    ]


def _refusal(units: Sequence[ShaderUnit], log: str, sources: dict[str, str]) -> BuildError:
    names = ", ".join(unit.name for unit in units)
    headline = f"{names} did not link" if len(units) > 1 else None
    return build_error(log, sources, units[0].name, headline=headline)


def _failed_only_to_link(log: str) -> bool:
    errors = [line for line in log.split("\n") if _ERROR.search(line)]
    return bool(errors) and all(map(_LINK_ONLY.search, errors))
