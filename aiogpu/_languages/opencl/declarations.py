"""Finds typedefs and the names of struct members: the one thing a compiler won't tell us."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from aiogpu._languages.limits import MAX_INCLUDE_DEPTH, MAX_TYPE_DEPTH
from aiogpu._languages.opencl.items import AGGREGATES, ATTRIBUTES
from aiogpu._languages.opencl.macros import Macros
from aiogpu._languages.opencl.tokens import (
    CLOSING,
    ELSES,
    IFS,
    INCLUDES,
    OPENING,
    Directive,
    is_word,
    lex,
    tokenize,
)


@dataclass(frozen=True, eq=False)
class Condition:
    """An `#if` that some code is under, inside its `parent`."""

    text: str
    position: int
    parent: "Condition | None"


@dataclass
class _Token:
    """A token, or a bracket with everything up to its partner."""

    text: str
    condition: Condition | None
    inner: list["_Token"] = field(default_factory=list)


@dataclass(eq=False)
class Declarator:
    """A typedef, a struct's tag or a struct member."""

    name: str
    condition: Condition | None
    mentions: list[str] = field(default_factory=list)  # the names in its type
    rank: int = 0  # array dimensions
    members: list["Declarator"] | None = None  # if it spells out a struct that we can read


class Declarations:
    """The types of a source. Headers given by name can be read in order, which settles more."""

    def __init__(
        self,
        text: str,
        headers: Mapping[str, str] | Iterable[str] = (),
        defines: Iterable[tuple[str, str]] = (),
    ) -> None:
        self.types: dict[str, list[Declarator]] = defaultdict(list)
        self.macros = Macros()
        self.macros.add_defines(defines)
        self._changed: dict[str, int] = {}  # where each macro is last defined or undefined
        if not isinstance(headers, Mapping):
            headers = {f"<{index}>": header for index, header in enumerate(headers)}
        self._unread: dict[str, list[str]] = defaultdict(list)
        for name, header in headers.items():
            self._unread[_basename(name)].append(header)
        self._placed = True  # whether we know where the file being read is included
        tokens = self._nest(self._in_order(text))
        self._hiding = self.macros.reaching([";", "{"]) - {";", "{"}
        self._settle_changes()
        for statement in _statements(tokens):
            texts = [token.text for token in statement]
            if "typedef" in texts:
                for declarator in self._declarators(statement[texts.index("typedef") :], 0) or ():
                    self.types[declarator.name].append(declarator)
            elif "struct" in texts:
                self._declarators(statement, 0)

    def is_stable(self, condition: Condition) -> bool:
        """Whether the condition has the same value at the end of the source."""
        changes = (self._changed.get(token, -1) for token in tokenize(condition.text))
        return max(changes, default=-1) < condition.position

    def _settle_changes(self) -> None:
        """A macro also changes when one that it uses does."""
        seen: set[str] = set()
        for name, position in sorted(self._changed.items(), key=lambda change: -change[1]):
            for user in self.macros.reaching([name], seen):
                self._changed[user] = position
                seen.add(user)

    def _in_order(self, text: str) -> Iterator[str | Directive]:
        yield from self._inline(text, 0)
        self._placed = False
        while self._unread:
            for header in self._unread.popitem()[1]:
                yield from self._inline(header, 0)

    def _inline(self, text: str, depth: int) -> Iterator[str | Directive]:
        for lexeme in lex(text):
            if not isinstance(lexeme, Directive):
                yield from lexeme.tokens
                continue
            yield lexeme
            if lexeme.name in INCLUDES:
                headers = self._unread.pop(_basename(lexeme.rest[1:-1]), ())
                for header in headers if depth < MAX_INCLUDE_DEPTH else ():
                    yield from self._inline(header, depth + 1)

    def _nest(self, lexemes: Iterable[str | Directive]) -> list[_Token]:
        levels: list[list[_Token]] = [[]]
        condition: Condition | None = None
        # For each open `#if`: the condition around it, that no branch so far is taken, the depth.
        conditionals: list[tuple[Condition | None, Condition | None, int]] = []
        for position, lexeme in enumerate(lexemes):
            if not isinstance(lexeme, Directive):
                if lexeme in CLOSING:
                    del levels[max(len(levels) - 1, 1) :]
                    continue
                levels[-1].append(token := _Token(lexeme, condition))
                if token.text in OPENING:
                    levels.append(token.inner)
            elif lexeme.name in ("define", "undef") and lexeme.rest:
                self.macros.add(lexeme)
                self._changed[tokenize(lexeme.rest)[0]] = position
            elif lexeme.name in IFS or (lexeme.name in ELSES and conditionals):
                outer, untaken, depth = (
                    (condition, condition, len(levels))
                    if lexeme.name in IFS
                    else conditionals.pop()
                )
                del levels[depth:]
                test = _test(lexeme)
                at = position if self._placed else 0  # any #define may come after it
                condition = Condition(test, at, untaken)
                conditionals.append((outer, Condition(f"!({test})", at, untaken), depth))
            elif lexeme.name == "endif" and conditionals:
                condition = conditionals.pop()[0]
        return levels[0]

    def _declarators(self, statement: list[_Token], depth: int) -> list[Declarator] | None:
        """What a statement declares, or None if unsure. Notes the tags that it defines."""
        tokens = list(self._without_attributes(statement))
        texts = [token.text for token in tokens]
        mentions = [
            f"{before} {text}" if before in AGGREGATES else text
            for before, text in zip(["", *texts], texts, strict=False)
            if is_word(text)
        ]
        members, start = None, 0
        if "{" in texts:
            start = texts.index("{") + 1
            body = tokens[start - 1]
            mentions = []
            if "struct" in texts[:start] and depth < MAX_TYPE_DEPTH:
                members = self._members(body, depth + 1)
                head = texts[texts.index("struct") + 1 : start - 1]
                if tags := [name for name in head if self._is_name(name)]:
                    tag = Declarator(f"struct {tags[-1]}", body.condition, members=members)
                    self.types[tag.name].append(tag)
        if not self._hiding.isdisjoint(texts) or "(" in texts[start:] or ":" in texts:
            return None
        groups: list[list[_Token]] = [[]]
        for token in tokens[start:]:
            if token.text == ",":
                groups.append([])
            else:
                groups[-1].append(token)
        result = []
        for group in groups:
            rank = sum(token.text == "[" for token in group)
            names = [token for token in group if self._is_name(token.text)]
            if not names or (not start and len(tokens) - rank < 2):
                return None
            name = names[-1]
            if any(token.condition is not name.condition for token in group[-rank - 1 :]):
                return None
            pointer = any(token.text == "*" for token in group)
            result.append(
                Declarator(name.text, name.condition, [], rank)
                if pointer
                else Declarator(name.text, name.condition, mentions, rank, members)
            )
        # The names being declared are no part of the type, though the first may be spelled alike.
        declared = {each.name for each in result[1:]}
        kept = [name for name in mentions if name not in declared]
        if result[0].name in kept:
            kept.remove(result[0].name)
        mentions[:] = kept
        return result

    def _is_name(self, text: str) -> bool:
        return is_word(text) and text not in self.macros.definitions

    def _members(self, body: _Token, depth: int) -> list[Declarator] | None:
        members: list[Declarator] = []
        for statement in _statements(body.inner):
            found = self._declarators(statement, depth)
            if found is None or not self._is_name(_last_word(statement, self.macros)):
                return None
            members += found
        checked = {body.condition}
        for member in members:
            condition = member.condition
            while condition not in checked:
                if condition is None or not self.is_stable(condition):
                    return None
                checked.add(condition)
                condition = condition.parent
        return members

    def _without_attributes(self, tokens: list[_Token]) -> Iterator[_Token]:
        """Also drops the arguments of macros, which stand for attributes or types."""
        previous = ""
        for token in tokens:
            applied = previous in ATTRIBUTES or previous in self.macros.definitions
            if token.text not in ATTRIBUTES and not (applied and token.text == "("):
                yield token
            previous = token.text


def _last_word(statement: list[_Token], macros: Macros) -> str:
    """The last word that is no attribute. If it is a macro, the member's real name is hidden."""
    words = [
        token.text
        for token in statement
        if is_word(token.text)
        and token.text not in ATTRIBUTES
        and ATTRIBUTES.isdisjoint(macros.mentions.get(token.text, ()))
    ]
    return words[-1] if words else "?"


def _statements(tokens: list[_Token]) -> Iterator[list[_Token]]:
    statement: list[_Token] = []
    aggregate = False  # braces would be those of a type, not of a function
    for token in tokens:
        if token.text == ";" or (token.text == "{" and not aggregate):
            if statement and token.text == ";":
                yield statement
            statement, aggregate = [], False
            continue
        if token.text == "(" and len(statement) > 2 and statement[-1].text not in ATTRIBUTES:
            aggregate &= statement[-2].text in AGGREGATES
        aggregate |= token.text in AGGREGATES
        statement.append(token)
    if statement:
        yield statement


def _test(directive: Directive) -> str:
    if directive.name.endswith("def"):
        return f"{'!' * directive.name.endswith('ndef')}defined({directive.rest})"
    return "1" if directive.name == "else" else directive.rest


def _basename(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]
