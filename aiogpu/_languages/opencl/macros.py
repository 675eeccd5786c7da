"""What a source's macros may mean, given that we can't tell which `#if` branches are taken."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass

from aiogpu._languages.opencl.tokens import Directive, balanced, is_word, tokenize

_DEFINITION = re.compile(r"([\w$]++)(?:\(([^)]*+)\))?(.*)", re.S)
_MAX_NESTING = 64


class UnsureError(Exception):
    """The source does something that we can't follow. Never leaves this package."""


@dataclass(frozen=True)
class Macro:
    parameters: tuple[str, ...] | None
    body: list[str]


class Macros:
    """Every definition of every macro, from the source, its headers and the command line."""

    def __init__(self, budget: int = 0) -> None:
        self.definitions: dict[str, list[Macro]] = {}
        self.mentions: dict[str, set[str]] = {}  # the tokens of all a macro's bodies
        self._users: dict[str, list[str]] = defaultdict(list)
        self._history: dict[str, list[tuple[int, Macro | None]]] = defaultdict(list)
        self._foreign: set[str] = set()
        self._undefined: set[str] = set()
        self._budget = budget  # tokens that expansion may handle, so that it stays linear

    def add(self, directive: Directive, *, foreign: bool = False, sure: bool = False) -> None:
        """Note a `#define` or `#undef`: `foreign` to the main file, or `sure` to take effect."""
        match = _DEFINITION.match(directive.rest)
        if directive.name not in ("define", "undef") or match is None:
            return
        name, macro = match[1], None
        if directive.name == "undef":
            self._undefined.add(name)
        else:
            parameters = None if match[2] is None else tuple(re.findall(r"[^\s,]+", match[2]))
            macro = Macro(parameters, tokenize(match[3]))
            self.definitions.setdefault(name, []).append(macro)
            known = self.mentions.setdefault(name, set())
            for token in set(macro.body).difference(parameters or ()) - known:
                known.add(token)
                self._users[token].append(name)
        if foreign:
            self._foreign.add(name)
        else:
            self._history[name].append((directive.start, macro if sure else None))

    def add_defines(self, defines: Iterable[tuple[str, str]]) -> None:
        for name, value in defines:
            self.add(Directive(-1, -1, "define", f"{name} {value}"), sure=True)

    def reaching(self, tokens: Iterable[str], skip: Container[str] = ()) -> set[str]:
        """These tokens, and the macros that may expand to one of them."""
        found = {token for token in tokens if token not in skip}
        pending = list(found)
        while pending:
            for name in self._users.get(pending.pop(), ()):
                if name not in found and name not in skip:
                    found.add(name)
                    pending.append(name)
        return found

    def unbalanced(self) -> set[str]:
        """The macros that may open or close a bracket of the code around them."""
        return self.reaching(
            name
            for name, macros in self.definitions.items()
            if not all(balanced(macro.body) for macro in macros)
        )

    def expand(self, tokens: list[str], start: int, end: int) -> list[str]:
        """Expand those macros whose meaning is sure between two positions of the main file."""
        return self._expand(tokens, (start, end), frozenset(), 0)

    def _meaning(self, name: str, span: tuple[int, int]) -> Macro | None:
        history = self._history.get(name, [])
        before = bisect_left(history, span[0], key=lambda event: event[0])
        if before < len(history) and history[before][0] < span[1]:
            return None
        if name not in self._foreign and before and (macro := history[before - 1][1]):
            return macro
        # A lone function-like macro in a header or behind a guard: its uses need it defined.
        first, *others = self.definitions[name][:2]
        if others or first.parameters is None or name in self._undefined:
            return None
        return first if before or name in self._foreign else None

    def _spend(self, count: int) -> None:
        self._budget -= count
        if self._budget < 0:
            raise UnsureError

    def _expand(
        self, tokens: list[str], span: tuple[int, int], active: frozenset[str], nesting: int
    ) -> list[str]:
        self._spend(len(tokens) + 1)
        if nesting > _MAX_NESTING:
            raise UnsureError
        result: list[str] = []
        at = 0
        while at < len(tokens):
            name = tokens[at]
            at += 1
            macro = self._meaning(name, span) if name in self.definitions else None
            called = tokens[at : at + 1] == ["("]
            if macro is None or name in active or (macro.parameters is not None and not called):
                result.append(name)
                continue
            raw: dict[str, list[str]] = {}
            if macro.parameters is not None:
                raw, at = self._arguments(macro.parameters, tokens, at)
            full = {key: self._expand(arg, span, active, nesting + 1) for key, arg in raw.items()}
            body = self._substitute(macro.body, raw, full)
            result += self._expand(body, span, active | {name}, nesting + 1)
        return result

    def _arguments(
        self, parameters: tuple[str, ...], tokens: list[str], start: int
    ) -> tuple[dict[str, list[str]], int]:
        variadic = bool(parameters) and parameters[-1].endswith("...")
        names = [name.removesuffix("...") or "__VA_ARGS__" for name in parameters]
        values: list[list[str]] = [[]]
        depth = 0
        for at in range(start + 1, len(tokens)):
            token = tokens[at]
            depth += (token == "(") - (token == ")")
            if depth < 0:
                self._spend(len(names))
                values += [[]] * (len(names) - len(values))
                return dict(zip(names, values, strict=False)), at + 1
            if token == "," and not depth and not (variadic and len(values) == len(names)):
                values.append([])
            else:
                values[-1].append(token)
        raise UnsureError

    def _substitute(
        self, body: list[str], raw: dict[str, list[str]], full: dict[str, list[str]]
    ) -> list[str]:
        result: list[str] = []  # "" stands for an empty argument
        for at, token in enumerate(body):
            previous = body[at - 1] if at else ""
            pasted = previous == "##" or body[at + 1 : at + 2] == ["##"]
            value = (raw if pasted else full).get(token, [token]) or [""]
            self._spend(len(value))
            if token in ("#", "##"):
                continue
            if previous == "#":
                value = ['""']
            if previous == "##" and result and result[-1] != ",":
                halves = result.pop(), value[0]
                # Such a half may have been expanded first, to something that we don't know.
                if any(half in self.definitions or _predefined(half) for half in halves):
                    raise UnsureError
                value = ["".join(halves), *value[1:]]
                self._spend(len(value[0]) // 16)
            result += value
        return [token for token in result if token]


def _predefined(token: str) -> bool:
    return bool(token) and is_word(token) and token.startswith(("__", "CL_", "CLK_", "cl_"))
