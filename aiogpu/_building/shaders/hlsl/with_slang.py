"""Compiles HLSL with Slang, which is told to keep Direct3D's rules in place of its own."""

import ctypes
import re
from dataclasses import replace

from aiogpu._building.shaders import slang, slang_entries
from aiogpu._building.shaders.hlsl.bindings import rebind
from aiogpu._building.shaders.unit import ShaderUnit

SIXTEEN_BITS = "-enable-16bit-types"  # DXC's option, without which these types have 32 bits
_NARROW = {
    **dict.fromkeys(("half", "min16float", "min10float"), "float"),
    **dict.fromkeys(("min16int", "min12int"), "int"),
    "min16uint": "uint",
}
_SHAPES = ("", *"1234", *(f"{rows}x{columns}" for rows in "1234" for columns in "1234"))
# Of registers that are taken for bindings, and of globals that are parameters, as in all HLSL.
_QUIET = ("-warnings-disable", "39001,39013,39019,39029")
# Slang ignores this pragma. As a warning, it shows in the log unless it is under a false `#if`.
_PRAGMA = re.compile(r"#[ \t]*+pragma[ \t]++pack_matrix[ \t]*+\([ \t]*+(\w++)[ \t]*+\)")
_NOTICE = r"#warning \1 holds for all of the source"
_NOTICED = re.compile(r"(row|column)_major holds for all of the source")


def as_hlsl(unit: ShaderUnit, log: str = "") -> ShaderUnit:
    """The unit as Slang is to get it for any target, given the log of an earlier run."""
    options = [option for option in unit.options if option != SIXTEEN_BITS]
    orders = set(_NOTICED.findall(log))
    if orders or not any(option.startswith("-matrix-layout-") for option in options):
        options = [option for option in options if not option.startswith("-matrix-layout-")]
        options.append(f"-matrix-layout-{min(orders, default='column')}-major")
    narrow = {} if SIXTEEN_BITS in unit.options else _NARROW
    wide = {name + shape: to + shape for name, to in narrow.items() for shape in _SHAPES}
    return replace(
        unit,
        text=_PRAGMA.sub(_NOTICE, unit.text),
        headers={name: _PRAGMA.sub(_NOTICE, text) for name, text in dict(unit.headers).items()},
        options=(*_QUIET, *options),
        defines=wide | dict(unit.defines),
        hlsl=True,
    )


def run(
    path: str, unit: ShaderUnit, version: tuple[int, int], link: bool
) -> tuple[bytes | None, str]:
    if not any(option.endswith("-layout") for option in unit.options):
        unit = replace(unit, options=("-fvk-use-dx-layout", *unit.options))
    code, log = slang.run(path, as_hlsl(unit), version, link, _take)
    if len(orders := set(_NOTICED.findall(log))) > 1:
        return None, "error: Slang takes one pack_matrix: mark matrices row_major or column_major"
    return slang.run(path, as_hlsl(unit, log), version, link, _take) if orders else (code, log)


def _take(library: ctypes.CDLL, request: int) -> bytes:
    code = slang.take_spirv(library, request)
    return code and rebind(code, slang_entries.global_names(library, request))
