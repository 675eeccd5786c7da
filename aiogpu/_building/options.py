"""Takes -D, -U and -I out of the options, so that they mean the same to every compiler.

The splitter and the cache must know of them too.
"""

import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from aiogpu._errors import ArgumentError

_MACRO = re.compile(r"[A-Za-z_]\w*+(?:\([\w ,.]*+\))?")
_NOT_ONE_LINE = re.compile(r"[\n\r\0]|\\\s*+$")
_FLAGS = ("-D", "-U", "-I")
_NEXT_OPTION = re.compile(r"\s--?[A-Za-z]")
_GROUPED = re.compile(r"""([^=]*+=)(["'])([^"'\s]++\s[^"']*+)\2""")


@dataclass(frozen=True)
class Options:
    defines: tuple[tuple[str, str], ...]
    folders: tuple[str, ...]
    rest: tuple[str, ...]  # for the compiler


def read_options(given: Iterable[str], known: Iterable[tuple[str, str]], language: str) -> Options:
    """`known` are the defines that were given as such. An option overrides them.

    `language` is the one that the driver is given.
    """
    defines, folders, rest = dict(known), [], []
    words = iter(_words(given))
    for word in words:
        if not word.startswith(_FLAGS):
            rest.append(word)
        elif not (value := word[2:].strip() or next(words, "")):
            raise ArgumentError(f"the option {word} needs a value")
        elif word.startswith("-I"):
            folders.append(os.path.abspath(value.strip('"')))
        elif word.startswith("-D"):
            name, equals, text = value.partition("=")
            defines[name] = text if equals else "1"
        elif defines.pop(value, None) is None and language == "opencl":
            rest.append(f"-U{value}")  # it may be one of the driver's own
    if rest and not rest[0].startswith("-"):
        raise ArgumentError(f"{rest[0]!r} is not a compiler option")
    for name, text in defines.items():
        if not _MACRO.fullmatch(name) or _NOT_ONE_LINE.search(text):
            raise ArgumentError(f"can't define {name!r} as {text!r}: give a name and one line")
    return Options(tuple(defines.items()), tuple(folders), tuple(rest))


def _words(given: Iterable[str]) -> list[str]:
    words: list[str] = []
    for option in given:
        if (words and words[-1] in _FLAGS) or (
            option.startswith("-I") and os.path.isdir(option[2:].strip())
        ):
            words.append(option)
        elif option.startswith("-D") and not _NEXT_OPTION.search(option):
            # A shell's rules would turn '1' into 1. Only quotes that hold words together go.
            grouped = _GROUPED.fullmatch(option)
            words.append(grouped[1] + grouped[3] if grouped else option)
        else:
            try:
                words += shlex.split(option, posix=os.name == "posix")
            except ValueError as error:
                raise ArgumentError(f"can't read the option {option!r}: {error}") from None
    return words
