"""Linked GLSL units may each declare a block, a struct or a global. One text must have it once."""

import re
from collections.abc import Mapping, Set

from aiogpu._building.shaders.lines import WORD, Line

_TOKEN = re.compile(r"\w++|\S")


class DeclarationTracker:
    """Follows the lines of the units, and tells where each declaration outside a function is."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._braces = 0
        self._code: list[str] = []  # of the declaration or function under way

    def starts(self, line: Line) -> bool:
        return not self._code and bool(line.code) and line.directive is None

    def ends(self, line: Line, macros: Mapping[str, Set[str]]) -> str:
        """Take a line. If it ends a declaration, give a macro name that stands for that."""
        if self._code or self.starts(line):
            self._code.append(line.code)
        if line.directive is not None or not line.code:
            return ""
        self._braces += line.code.count("{") - line.code.count("}")
        if self._braces or not line.code.endswith((";", "}")):
            return ""
        code, self._code = self._code, []
        if line.code.endswith("}"):
            return ""
        # Only what is spelt alike, macros and all, is the same declaration.
        seen: set[str] = set()
        for piece in code:  # which grows meanwhile
            for word in WORD.findall(piece):
                if word not in seen:
                    seen.add(word)
                    code += sorted(macros.get(word, ()))
        key = " ".join(_TOKEN.findall(" ".join(code)))
        return f"AIOGPU_DECLARED_{self._numbers.setdefault(key, len(self._numbers))}"
