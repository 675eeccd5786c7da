"""Cuts a file into items: stretches that hold whole declarations whichever `#if` is taken."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from aiogpu._languages.opencl.macros import Macros, UnsureError
from aiogpu._languages.opencl.tokens import (
    CLOSING,
    CONDITIONALS,
    ELSES,
    IFS,
    OPENING,
    Directive,
    TextRun,
    depths,
)

ATTRIBUTES = frozenset({"__attribute__", "__attribute", "__kernel_exec", "kernel_exec"})
AGGREGATES = frozenset({"struct", "union", "enum"})
_ODD_SPELLINGS = frozenset({"<%", "%>", "<:", ":>", "%:", "??", "\\"})


@dataclass
class Item:
    start: int
    end: int = 0
    tokens: list[str] = field(default_factory=list)  # of all branches, one after another
    depths: list[int] = field(default_factory=list)  # the brackets open around each token
    directives: list[Directive] = field(default_factory=list)
    branches: set[int] = field(default_factory=set)  # the tokens that follow a conditional
    conditional: bool = False


@dataclass(frozen=True)
class _State:
    """What we know of the declaration being read, from its tokens outside of brackets."""

    last: tuple[str, str] = ("", "")
    data: bool = False  # braces hold members or values, so only a semicolon ends it
    aggregate: bool = False  # names a struct, which it may define or return
    called: bool = False  # ends in a parameter list
    macro: bool = False  # a macro call that makes whole declarations


_BETWEEN = _State()


@dataclass
class _Conditional:
    entry: tuple[int, _State]
    clean: bool  # it and those around it began, and so far branched, between declarations
    exits: list[tuple[int, _State]] = field(default_factory=list)
    exhaustive: bool = False


def whole_declaration_macros(macros: Macros) -> set[str]:
    """The macros that end in a complete declaration, such as one that stamps out a kernel."""
    found: set[str] = set()
    for name, definitions in macros.definitions.items():  # inner ones usually come first
        endings = [_last_outer_token(macro.body) for macro in definitions if macro.body]
        if endings and all(ending in ("}", ";") or ending in found for ending in endings):
            found.add(name)
    return found


def _last_outer_token(body: list[str]) -> str:
    depth = 0
    for token in reversed(body):
        if not depth and token != ")":
            return token
        depth += (token == ")") - (token == "(")
    return ""


class Scanner:
    """Follows brackets through every branch. Raises `UnsureError` where branches disagree."""

    def __init__(self, macros: Macros, complete: set[str]) -> None:
        self._macros = macros
        self._complete = complete
        self._items: list[Item] = []
        self._item: Item | None = None
        self._depth = 0
        self._state = _BETWEEN
        self._open: list[_Conditional] = []

    def scan(self, lexemes: Iterable[TextRun | Directive]) -> list[Item]:
        for lexeme in lexemes:
            if isinstance(lexeme, Directive):
                self._directive(lexeme)
            else:
                self._run(lexeme)
        if self._depth or self._open:
            raise UnsureError
        return self._items

    def _run(self, run: TextRun) -> None:
        if not _ODD_SPELLINGS.isdisjoint(run.tokens):
            raise UnsureError
        item = self._item
        if item and self._depth and min(levels := depths(run.tokens, self._depth)) > 0:
            item.tokens += run.tokens
            item.depths += levels
            self._depth = levels[-1] + (run.tokens[-1] in OPENING)
        else:
            for token, start in run.placed():
                self._token(token, start)

    def _token(self, token: str, start: int) -> None:
        if (item := self._item) is None:
            item = self._item = Item(start, conditional=bool(self._open))
            self._items.append(item)
        self._depth -= token in CLOSING
        if self._depth < 0:
            raise UnsureError
        item.end = start + len(token)
        item.tokens.append(token)
        item.depths.append(self._depth)
        if not self._depth:
            self._state = self._advance(self._state, token)
            self._end_item()
        self._depth += token in OPENING

    def _advance(self, state: _State, token: str) -> _State:
        if token == ";" or (token == "}" and not state.data) or (token == ")" and state.macro):
            return _BETWEEN
        macro, called = state.macro, state.called
        if state is _BETWEEN and token in self._complete:
            if self._macros.definitions[token][0].parameters is None:
                return _BETWEEN
            macro = True
        before, name = state.last
        if token == "(" and name not in ATTRIBUTES:
            called = before not in AGGREGATES and name not in self._macros.definitions
        data = token in ("=", "typedef") or (token == "{" and state.aggregate and not called)
        aggregate = state.aggregate or token in AGGREGATES
        return _State((name, token), state.data or data, aggregate, called, macro)

    def _end_item(self) -> None:
        if self._state is _BETWEEN and (not self._open or self._open[-1].clean):
            self._item = None

    def _directive(self, directive: Directive) -> None:
        name, here = directive.name, (self._depth, self._state)
        if self._item is not None:
            self._item.directives.append(directive)
            if name in CONDITIONALS:
                self._item.branches.add(len(self._item.tokens))
        if name in IFS:
            self._open.append(_Conditional(here, clean=self._item is None))
        elif name in CONDITIONALS:
            if not self._open:
                raise UnsureError
            current = self._open[-1]
            current.exits.append(here)
            current.clean &= self._item is None
            current.exhaustive |= name == "else"
            if name in ELSES:
                self._depth, self._state = current.entry
            else:
                self._join(self._open.pop())

    def _join(self, conditional: _Conditional) -> None:
        exits = conditional.exits + ([] if conditional.exhaustive else [conditional.entry])
        if any(depth != self._depth for depth, _ in exits):
            raise UnsureError
        unfinished = [state for _, state in exits if state is not _BETWEEN]
        self._state = max(unfinished, key=lambda state: state.data, default=_BETWEEN)
        self._end_item()
