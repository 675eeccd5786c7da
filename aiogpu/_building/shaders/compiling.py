"""GLSL and Slang to SPIR-V. These calls block, so they belong in a worker process."""

import re
from collections.abc import Sequence

from aiogpu._building.shaders import glsl, slang
from aiogpu._building.shaders.flatten import Flattened
from aiogpu._building.shaders.locate import find_compiler
from aiogpu._building.shaders.unit import ShaderUnit
from aiogpu._errors import ArgumentError, BuildError, UnsupportedError
from aiogpu._languages.diagnostics import build_error

# For 1.6, compilers give every local size by id, which needs a feature and gains a kernel nothing.
_NEWEST = (1, 5)
_LINK_ONLY = re.compile(r"Linking compute stage: (?:Missing entry point|No function definition)")
# Slang only warns of these two, and the kernel would read one buffer in place of another.
_SHARED_REGISTER = (r"warning(?:\[E| )39029", r"warning(?:\[E| )39001")
_ERROR = re.compile(r"(?:^ERROR: |\berror: )")


def compile_shader(
    units: Sequence[ShaderUnit], language: str, spirv_version: tuple[int, int]
) -> tuple[bytes, str]:
    """Compile and link the units, to SPIR-V no newer than given. Returns it and the log."""
    return _compile(units, language, spirv_version, link=True)


def check_unit(unit: ShaderUnit, language: str, spirv_version: tuple[int, int]) -> str:
    """Compile a unit that may lack `main`, or the bodies of functions. Returns the log."""
    return _compile([unit], language, spirv_version, link=False)[1]


def _compile(
    units: Sequence[ShaderUnit], language: str, newest: tuple[int, int], link: bool
) -> tuple[bytes, str]:
    if language not in ("glsl", "slang"):
        raise UnsupportedError(f"Vulkan builds GLSL, Slang and SPIR-V, not {language!r}.")
    if not units:
        raise ArgumentError("There is nothing to link.")
    version = min(max((newest[0], newest[1]), (1, 0)), _NEWEST)
    compiler = find_compiler(language)
    main = units[0].name
    if language == "slang":
        if len(units) > 1:
            raise UnsupportedError(
                "Slang units can't be linked. Pass the others as `headers`, and import them."
            )
        sources = {**dict(units[0].headers), main: units[0].text}
        code, log = slang.run(compiler.path, units[0], version, link)
        if code is not None and all(re.search(warning, log) for warning in _SHARED_REGISTER):
            raise BuildError(
                f"{main} puts several parameters at one binding, as registers such as t0 and u0 "
                "are the same on Vulkan. Number them apart, or leave `register` out.",
                log,
            )
        if link and (code == b"" or "contains no exported symbols" in log):
            raise BuildError(
                f'{main} has no kernel. Mark one with [shader("compute")] and [numthreads(...)].',
                log,
            )
    else:
        text = Flattened(units)
        sources = text.sources
        # Options go in groups, such as a flag and its value, so only whole lists are merged.
        lists = dict.fromkeys(tuple(unit.options) for unit in units)
        code, log = glsl.run(compiler, text.text, [o for group in lists for o in group], version)
        log = text.rename(log).replace(glsl.SOURCE, main)
        if code is None and not link and _failed_only_to_link(log):
            return b"", "\n".join(line for line in log.split("\n") if "warning: " in line.lower())
    if code is None:
        names = ", ".join(unit.name for unit in units)
        headline = f"{names} did not link" if len(units) > 1 else None
        raise build_error(log, sources, main, headline=headline)
    return code, log


def _failed_only_to_link(log: str) -> bool:
    errors = [line for line in log.split("\n") if _ERROR.search(line)]
    return bool(errors) and all(map(_LINK_ONLY.search, errors))
