"""GLSL text as its preprocessor sees it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from aiogpu._languages.text import COMMENT, SPLICE, strip_comments

_LINE = re.compile(rf'(?:[^\n/\\"]++|"[^"\n]*+"|{SPLICE.pattern}|{COMMENT}|[/\\"])*+\n')
_DIRECTIVE = re.compile(r"#\s*+(\w*+)\s*+(.*)")
WORD = re.compile(r"\w++")


@dataclass(frozen=True)
class Line:
    """A logical line: with its continuations, and whole comments."""

    number: int
    text: str
    code: str  # without comments
    directive: str | None
    argument: str

    @property
    def following(self) -> int:
        return self.number + self.text.count("\n")

    @property
    def macro(self) -> str:
        return word[0] if (word := WORD.match(self.argument)) else ""


def logical_lines(text: str) -> Iterator[Line]:
    number = at = 0
    while at < len(text):
        if match := _LINE.match(text, at):
            raw, end = match[0], match.end()
        else:  # the last line has no end, which must not make it run on into the next file
            match = _LINE.match(text[at:] + "\n\n")
            raw, end = match[0] if match else "#error a comment is not closed\n", len(text)
        code = strip_comments(raw).strip()
        directive = _DIRECTIVE.match(code)
        yield Line(number + 1, raw, code, *(directive.groups() if directive else (None, "")))
        number, at = number + raw.count("\n"), end


def find_guard(lines: list[Line]) -> str:
    """The macro of an `#ifndef` that wraps the whole file, or ""."""
    code = [line for line in lines if line.code]
    if len(code) < 3 or (code[0].directive, code[1].directive) != ("ifndef", "define"):
        return ""
    depth = 0
    for line in code[:-1]:
        depth += (line.directive in ("if", "ifdef", "ifndef")) - (line.directive == "endif")
        if depth == 0 or (depth == 1 and line.directive in ("else", "elif")):
            return ""
    return code[0].macro if code[0].macro == code[1].macro and code[-1].directive == "endif" else ""
