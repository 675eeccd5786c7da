"""Reads the plain part of a mangled C++ name."""

import re

_START = re.compile(r"_Z(N?)[KL]?")
_LENGTH = re.compile(r"L?(\d{1,5})")
_HIDDEN = ("_GLOBAL__N_", "_INTERNAL_")  # what the compiler calls a namespace with no name


def scoped_name(symbol: str) -> list[str]:
    """The namespaces and the name, up to any template arguments. Empty if it is not mangled."""
    if not (start := _START.match(symbol)):
        return []
    parts: list[str] = []
    at = start.end()
    while (length := _LENGTH.match(symbol, at)) and (start[1] or not parts):
        at = length.end() + int(length[1])
        parts.append(symbol[length.end() : at])
    return [part for part in parts if not part.startswith(_HIDDEN)]


def readable(symbol: str) -> str:
    return "::".join(scoped_name(symbol)) or symbol
