"""Cuts OpenCL C into tokens and directives, without preprocessing it."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import accumulate, compress, count, repeat
from operator import sub

from aiogpu._languages.text import COMMENT, LITERAL, strip_comments

OPENING = frozenset("([{")
CLOSING = frozenset(")]}")
IFS = frozenset({"if", "ifdef", "ifndef"})
ELSES = frozenset({"else", "elif", "elifdef", "elifndef"})
CONDITIONALS = IFS | ELSES | {"endif"}
INCLUDES = frozenset({"include", "include_next", "import"})

_CODE = rf"\.?\d(?:[eEpP][+-]|[\w.$])*+|[\w$]++|{LITERAL}|\#\#|\.\.\.|<%|%>|<:|:>|%:|\?\?|\S"
_TOKEN = re.compile(_CODE)
# The braces that headers shared with C++ put around themselves, in two separate conditionals.
_LINKAGE = (
    r"\#\s*+if(?:def\s++|\s++defined[\s(]++)__cplusplus[\s)]++(?:extern\s*+\"C\"\s*+\{|\})"
    r"[ \t]*+(?://[^\n]{0,80}|/\*[^\n*]{0,80}\*/)?\s*+\#\s*+endif\b"
)
_LEXEME = re.compile(
    rf"(?P<skip>{COMMENT}|{_LINKAGE}|\\[ \t]*+\n)"
    rf"|(?P<directive>\#(?:[^\n/\\\"']++|\\[ \t]*+\n|{COMMENT}|{LITERAL}|[/\\])*+)"
    rf"|(?:[^{{}}\#/\\\"']++|/(?![/*]))++|{_CODE}"
)
_STEPS = dict.fromkeys(OPENING, 1) | dict.fromkeys(CLOSING, -1)
_DIRECTIVE = re.compile(r"#\s*+(\w*+)\s*+(.*)", re.S)


@dataclass(frozen=True)
class Directive:
    start: int
    end: int
    name: str  # "define", "if" and so on
    rest: str  # on one line, with no comments


@dataclass(slots=True)
class TextRun:
    """A brace, a literal, or the code between such things, comments and directives.

    Most of a source is inside functions, where a run can be taken in without a Python loop.
    """

    start: int
    text: str
    tokens: list[str]

    def placed(self) -> Iterator[tuple[str, int]]:
        """Each token with its position."""
        return ((match[0], self.start + match.start()) for match in _TOKEN.finditer(self.text))


def tokenize(code: str) -> list[str]:
    """The tokens of text that has no comments."""
    return _TOKEN.findall(code)


def is_word(token: str) -> bool:
    return token[0].isalpha() or token[0] in "_$"


def lex(text: str) -> Iterator[TextRun | Directive]:
    """The directives and the code, in order. Code under `#if 0` is left out."""
    dead = 0  # conditionals open since an `#if 0`
    for match in _LEXEME.finditer(text):
        kind = match.lastgroup
        if kind is None:
            if not dead and (tokens := tokenize(match[0])):
                yield TextRun(match.start(), match[0], tokens)
        elif kind == "directive":
            parts = _DIRECTIVE.match(strip_comments(match[0]))
            assert parts is not None
            name, rest = parts[1], parts[2].strip()
            if dead == 1 and (name in ELSES or name == "endif"):
                dead = 0
            if dead:
                dead += (name in IFS) - (name == "endif")
            else:
                yield Directive(match.start(), match.end(), name, rest)
                dead = name == "if" and rest == "0"


def depths(tokens: list[str], outer: int = 0) -> list[int]:
    """How many brackets are open around each token. A bracket is outside of itself."""
    after = accumulate(map(_STEPS.get, tokens, repeat(0)), initial=outer)
    next(after)
    return list(map(sub, after, map(OPENING.__contains__, tokens)))


def places(tokens: list[str], wanted: Container[str]) -> Iterator[int]:
    """The indices of the tokens that are wanted."""
    return compress(count(), map(wanted.__contains__, tokens))


def balanced(tokens: list[str]) -> bool:
    levels = depths(tokens)
    return not tokens or (min(levels) == levels[-1] == 0 and tokens[-1] not in OPENING)
