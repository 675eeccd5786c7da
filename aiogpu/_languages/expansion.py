"""What a macro in an `#include` may stand for.

Conditions are not evaluated, so each definition of a macro is tried.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from aiogpu._languages.text import LITERAL, strip_comments

_DEFINE = re.compile(r"^[ \t]*+#[ \t]*+define[ \t]++(\w++)(?:\(([^()\n]*+)\))?(.*)", re.M)
_TOKEN = re.compile(rf"\w++|{LITERAL}|##|\S")
_MAX_CHOICES = 256
_MAX_DEPTH = 32
_MAX_TOKENS = 20_000  # for one text, as a few macros can double it without end


@dataclass(frozen=True)
class _Definition:
    parameters: tuple[str, ...] | None
    body: str


class _TooLongError(Exception):
    pass


class Definitions:
    def __init__(self, defines: Iterable[tuple[str, str]] = ()) -> None:
        self._macros: dict[str, list[_Definition]] = {}
        self._chosen: dict[str, int] = {}  # which definition of each macro that was met
        self._left = 0
        self._known: dict[str, list[str]] = {}  # expansions, until a definition is added
        self.read("".join(f"#define {name} {value}\n" for name, value in defines))

    def read(self, text: str) -> None:
        for match in _DEFINE.finditer(strip_comments(text) if "define" in text else ""):
            names = None if match[2] is None else tuple(map(str.strip, match[2].split(",")))
            macro, others = _Definition(names, match[3]), self._macros.setdefault(match[1], [])
            if len(others) < _MAX_CHOICES and macro not in others:
                others.append(macro)
                self._known.clear()

    def expansions(self, text: str) -> list[str]:
        """What the text may become, with no space between its tokens."""
        if text in self._known:
            return self._known[text]
        found: dict[str, None] = {}
        self._chosen, self._left = {}, _MAX_TOKENS
        with suppress(_TooLongError):
            for _ in range(_MAX_CHOICES):
                found["".join(self._expand(_TOKEN.findall(text), frozenset(), 0))] = None
                if not self._choose_next():
                    break
        return self._known.setdefault(text, list(found))

    def _choose_next(self) -> bool:
        while self._chosen:
            name, index = self._chosen.popitem()
            if index + 1 < len(self._macros[name]):
                self._chosen[name] = index + 1
                return True
        return False

    def _expand(self, tokens: list[str], hidden: frozenset[str], depth: int) -> list[str]:
        self._left -= len(tokens) + 1
        if self._left < 0 or depth > _MAX_DEPTH:
            raise _TooLongError
        out, rest = [], tokens[::-1]
        while rest:
            name = rest.pop()
            if name in hidden or name not in self._macros:
                out.append(name)
                continue
            macro = self._macros[name][self._chosen.setdefault(name, 0)]
            if macro.parameters is not None and rest[-1:] != ["("]:
                out.append(name)
                continue
            given = {} if macro.parameters is None else _take_arguments(macro.parameters, rest)
            body = self._substitute(macro, given, hidden, depth + 1)
            out += self._expand(body, hidden | {name}, depth + 1)
            if out and out[-1] != name and rest[-1:] == ["("]:  # it may name another macro
                self._left -= 1
                if self._left < 0:
                    raise _TooLongError
                rest.append(out.pop())
        return out

    def _substitute(
        self, macro: _Definition, given: dict[str, list[str]], hidden: frozenset[str], depth: int
    ) -> list[str]:
        out: list[str] = []
        body = _TOKEN.findall(macro.body)
        for before, token, after in zip(["", *body], body, [*body[1:], ""], strict=False):
            if token == "##" or (token == "#" and after in given):
                continue
            if token not in given:
                new = [token]
            elif before == "#":
                new = [f'"{"".join(given[token])}"']
            elif "##" in (before, after):
                new = given[token] or [""]
            else:
                new = self._expand(given[token], hidden, depth)
            if before == "##" and out and new:
                new = [out.pop() + new[0], *new[1:]]
            self._left -= sum(map(len, new)) // 8  # pasting and quoting make long tokens
            out += new
        return out


def _take_arguments(parameters: tuple[str, ...], rest: list[str]) -> dict[str, list[str]]:
    """Takes a bracketed list off `rest`, which is in reverse."""
    arguments: list[list[str]] = [[]]
    depth = 0
    rest.pop()
    while rest and ((token := rest.pop()) != ")" or depth):
        depth += (token == "(") - (token == ")")
        if token == "," and not depth and len(arguments) < len(parameters):
            arguments.append([])
        else:
            arguments[-1].append(token)
    names = ("__VA_ARGS__" if name == "..." else name for name in parameters)
    return dict(zip(names, arguments, strict=False))
