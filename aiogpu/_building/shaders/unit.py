"""One unit of shader source, as the compilers are given it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from aiogpu._errors import ArgumentError

Pairs = Mapping[str, str] | Sequence[tuple[str, str]]

_MACRO = re.compile(r"[A-Za-z_]\w*+(?:\([\w, .]*+\))?", re.ASCII)


@dataclass(frozen=True)
class Unit:
    name: str  # the file name that the user knows
    text: str
    defines: Pairs = ()
    include_dirs: Sequence[str] = ()
    headers: Pairs = ()  # name and text; these are found before any file on disk
    options: Sequence[str] = ()


def settle(unit: Unit) -> Unit:
    """Move -D, -U and -I out of the options, so that they mean the same to every compiler."""
    defines, folders, options = dict(unit.defines), list(unit.include_dirs), []
    words = iter(unit.options)
    for word in words:
        if "\0" in word:
            raise ArgumentError(f"The option {word!r} holds a NUL character.")
        if word[:2] not in ("-D", "-U", "-I"):
            options.append(word)
        elif not (value := word[2:] or next(words, "")):
            raise ArgumentError(f"The option {word} needs a value.")
        elif word[1] == "D":
            name, equals, text = value.partition("=")
            defines[name] = text if equals else "1"
        elif word[1] == "U":
            defines.pop(value, None)
        else:
            folders.append(value)
    if options and not options[0].startswith("-"):
        raise ArgumentError(f"{options[0]!r} is not a compiler option.")
    for name, text in defines.items():
        if not _MACRO.fullmatch(name):
            raise ArgumentError(f"{name!r} is not a name that can be defined.")
        if re.search(r"[\n\r\0]|\\\s*$", text):
            raise ArgumentError(f"The value defined for {name} must be one line.")
    return replace(unit, defines=defines, include_dirs=folders, options=options)
