"""Splits an OpenCL C source into parts that can be built apart.

A part is the source itself with the functions that it does not need blanked out. Directives,
types and whatever we don't understand stay in every part, so lines, columns and macros are as
they were. When in doubt a function stays, and when in deep doubt the source stays whole.
"""

import hashlib
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from aiogpu._languages.limits import check_source_size
from aiogpu._languages.opencl.items import Item, Scanner, whole_declaration_macros
from aiogpu._languages.opencl.macros import Macros, UnsureError
from aiogpu._languages.opencl.meaning import LOCAL_PRAGMA, Meaning, Reader
from aiogpu._languages.opencl.tokens import IFS, INCLUDES, Directive, TextRun, lex, tokenize

_MARKER = re.compile(r"^// Function: \w", re.M)
_POSITIONAL = frozenset({"__LINE__", "__builtin_LINE", "__builtin_COLUMN"})
# Spellings that change where a token or a comment ends: `??/`, raw strings, and a continued line
# in the middle of a comment's mark.
_TRAPS = re.compile(r'\?\?/|R(?<!\wR)"[^\s()"]{0,16}\(|/\\\n[/*]|\*\\\n/')
_SPLIT_WORD = re.compile(r"\\(?<=\w\\)[ \t]*+\n(?:\\[ \t]*+\n)*+\w")

Lexemes = list[TextRun | Directive]


@dataclass(frozen=True)
class SplitUnit:
    """The least that can be built alone: usually one kernel."""

    index: int
    # For messages and scheduling only. What a part really holds is for the driver to say:
    # a kernel under a false `#if` is missing, and one that is called or included is extra.
    names: tuple[str, ...]


class SplitPlan:
    """How a source can be split. This base keeps it whole; there is always a unit."""

    def __init__(
        self, text: str, names: Iterable[str], reason: str, *, uses_globals: bool = False
    ) -> None:
        self._text = text
        self.names = tuple(names)  # of all kernels that can be told, those of headers too
        self.units: tuple[SplitUnit, ...] = (SplitUnit(0, self.names),)
        self.uses_globals = uses_globals
        self.reason = reason  # why it stays whole, if it must

    def gaps(self, units: Iterable[SplitUnit]) -> list[int]:
        """Where each stretch that a program with these units leaves out starts and ends."""
        return []

    def render(self, units: Iterable[SplitUnit]) -> str:
        """The source of a program with these units."""
        return leave_out(self._text, self.gaps(units))

    def fingerprint(self, units: Iterable[SplitUnit]) -> str:
        """A digest of what `render` gives, which stays the same when that code only moves."""
        return _digest([self.render(units)])


def split(
    text: str,
    headers: Mapping[str, str] | Iterable[str] = (),
    defines: Mapping[str, str] | Iterable[tuple[str, str]] = (),
) -> SplitPlan:
    """Plan the parts of normalised `text`, given every header that it may include."""
    check_source_size(len(text))
    others = list(headers.values() if isinstance(headers, Mapping) else headers)
    try:
        macros, files, (items, *included) = read_items([text, *others], dict(defines))
    except UnsureError:
        # Assuming variables is the safe side: it only keeps launches from overlapping.
        return SplitPlan(text, (), "its preprocessing is too hard to follow", uses_globals=True)
    reader = Reader(macros)
    meanings = [reader.read(item) for item in items]
    foreign = [reader.read(item, in_main=False) for file in included for item in file]
    names = dict.fromkeys(name for meaning in meanings + foreign for name in meaning.kernels)
    if any(meaning.variables for meaning in meanings + foreign):
        return SplitPlan(
            text, names, "its kernels share program-scope variables", uses_globals=True
        )
    if any("__COUNTER__" in each for each in (text, *others, *dict(defines).values())):
        return SplitPlan(text, names, "__COUNTER__ depends on all the code before it")
    if not any(meaning.functions and meaning.kernels for meaning in meanings):
        return SplitPlan(text, names, "no kernel of its own can be told apart")
    directives = [[each for each in file if isinstance(each, Directive)] for file in files]
    roots = {token for meaning in foreign for token in meaning.uses}
    for file in directives:
        roots.update(t for each in file if each.name != "define" for t in tokenize(each.rest))
    return _DividedPlan(text, names, items, meanings, directives[0], macros, roots)


def read_items(
    texts: list[str], defines: dict[str, str]
) -> tuple[Macros, list[Lexemes], list[list[Item]]]:
    """The macros of a source and its headers, and each file's lexemes and items."""
    files = [list(lex(each)) for each in texts]
    macros = _collect_macros(files, defines)
    _check_readable(texts, files, macros)
    complete = whole_declaration_macros(macros)
    return macros, files, [Scanner(macros, complete).scan(file) for file in files]


def leave_out(text: str, gaps: Sequence[int]) -> str:
    """The text with a plan's gaps blanked. Unlike a plan, this takes next to no time."""
    pieces = (text[start:end] for start, end in pairwise([0, *gaps, len(text)]))
    return "".join(_blank(piece) if at % 2 else piece for at, piece in enumerate(pieces))


def _collect_macros(files: list[Lexemes], defines: dict[str, str]) -> Macros:
    macros = Macros(budget=500_000 + 30 * len(files[0]))
    macros.add_defines(defines.items())
    for index in reversed(range(len(files))):
        depth = 0
        for each in files[index]:
            if isinstance(each, Directive):
                depth += (each.name in IFS) - (each.name == "endif")
                macros.add(each, foreign=index > 0, sure=not depth)
    return macros


def _check_readable(texts: list[str], files: list[Lexemes], macros: Macros) -> None:
    unbalanced = macros.unbalanced()
    for text, file in zip(texts, files, strict=True):
        if _TRAPS.search(text) or _has_computed_include(file):
            raise UnsureError
        splices = {match.start() for match in _SPLIT_WORD.finditer(text)}
        for each in file:
            if isinstance(each, Directive):
                if each.name == "pragma" and "_macro" in each.rest:  # push_macro and pop_macro
                    raise UnsureError
            elif not unbalanced.isdisjoint(each.tokens) or each.start + len(each.text) in splices:
                raise UnsureError


def _has_computed_include(file: Lexemes) -> bool:
    return any(
        isinstance(each, Directive) and each.name in INCLUDES and each.rest[:1] not in '"<'
        for each in file
    )


def _digest(pieces: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(pieces).encode(errors="replace")).hexdigest()


def _blank(text: str) -> str:
    """White space after which the line and column are the same, counted in bytes as clang does."""
    return "\n" * text.count("\n") + " " * len(text.rpartition("\n")[2].encode(errors="replace"))


class _DividedPlan(SplitPlan):
    def __init__(
        self,
        text: str,
        names: Iterable[str],
        items: list[Item],
        meanings: list[Meaning],
        directives: list[Directive],
        macros: Macros,
        roots: set[str],
    ) -> None:
        super().__init__(text, names, "")
        self._items, self._meanings, self._directives = items, meanings, directives
        self._mentions = macros.mentions
        self._repeats = self._repeated_preambles()
        self._by_name: dict[str, list[int]] = defaultdict(list)
        for index, meaning in enumerate(meanings):
            for name in meaning.functions:
                self._by_name[name].append(index)
        self._sorted_names = sorted({*self._by_name, *self._mentions})
        fixed = [index for index, meaning in enumerate(meanings) if not meaning.functions]
        self._shared: set[int] = set()
        self._shared_words: set[str] = set()
        self._shared, self._shared_words = self._needed(fixed, roots)
        self._seeds = self._group_kernels()
        self.units = tuple(
            SplitUnit(
                index, tuple(dict.fromkeys(name for i in seeds for name in meanings[i].kernels))
            )
            for index, seeds in enumerate(self._seeds)
        )
        # Unused functions are compiled once, so that a split hides no error in them.
        used, _ = self._needed(index for seeds in self._seeds for index in seeds)
        self._seeds[0] += sorted(set(range(len(items))) - used - self._shared)

    def _repeated_preambles(self) -> set[int]:
        """Generators such as TVM join whole modules, each with a copy of the same helpers."""
        markers = [match.start() for match in _MARKER.finditer(self._text)]
        first: dict[tuple[str, ...], int] = {}
        repeats = set()
        for index, item in enumerate(self._items if markers else ()):
            if not (item.conditional or item.directives or self._meanings[index].kernels):
                section = bisect_right(markers, item.start)
                plain = not any(token in self._mentions for token in item.tokens)
                if plain and first.setdefault(tuple(item.tokens), section) != section:
                    repeats.add(index)
        return repeats

    def _group_kernels(self) -> list[list[int]]:
        """The items of each unit. Alternative definitions of one kernel go together."""
        groups: list[list[int]] = []
        group_of: dict[str, int] = {}
        for index, meaning in enumerate(self._meanings):
            if meaning.functions and meaning.kernels:
                group = next((group_of[n] for n in meaning.kernels if n in group_of), len(groups))
                if group == len(groups):
                    groups.append([])
                groups[group].append(index)
                for name in meaning.kernels:
                    group_of.setdefault(name, group)
        return groups

    def _needed(self, seeds: Iterable[int], roots: Iterable[str] = ()) -> tuple[set[int], set[str]]:
        """The items and words that these lead to, beyond the items that all parts have."""
        items = set(seeds)
        pending = [*roots, *(word for index in items for word in self._meanings[index].uses)]
        words: set[str] = set()
        stems: list[str] = []
        while pending:
            word = pending.pop()
            if word not in words:
                words.add(word)
                stems.append(word)
                pending += self._mentions.get(word, ())
                for index in self._by_name.get(word, ()):
                    if index not in items and index not in self._shared:
                        items.add(index)
                        pending += self._meanings[index].uses
            if not pending and "##" in words:
                # A name that is pasted together begins with some word that is in reach.
                pending = [name for stem in stems for name in self._beginning_with(stem)]
                stems = []
        return items, words

    def _beginning_with(self, stem: str) -> list[str]:
        names = self._sorted_names
        return names[bisect_right(names, stem) : bisect_left(names, stem + "\U0010ffff")]

    def _select(self, units: Iterable[SplitUnit]) -> tuple[set[int], bool]:
        """The items to keep, and whether their code depends on where it stands."""
        items, words = self._needed(index for unit in units for index in self._seeds[unit.index])
        positional = not (
            _POSITIONAL.isdisjoint(words) and _POSITIONAL.isdisjoint(self._shared_words)
        )
        return (items | self._shared) - self._repeats, positional

    def gaps(self, units: Iterable[SplitUnit]) -> list[int]:
        kept, _ = self._select(units)
        starts = [directive.start for directive in self._directives]
        gaps: list[int] = []
        for index, item in enumerate(self._items):
            if index in kept:
                continue
            # Neighbours make one gap, or many small parts would each list all the others.
            if (
                gaps
                and index - 1 not in kept
                and bisect_left(starts, gaps[-1]) == bisect_left(starts, item.start)
            ):
                gaps.pop()
            else:
                gaps.append(item.start)
            for directive in item.directives:
                if directive.start < item.end and not _goes_with_function(directive):
                    gaps += directive.start, directive.end
            gaps.append(item.end)
        return gaps

    def fingerprint(self, units: Iterable[SplitUnit]) -> str:
        units = tuple(units)
        kept, positional = self._select(units)
        if positional:
            return super().fingerprint(units)
        inner = {
            directive.start
            for index, item in enumerate(self._items)
            for directive in item.directives
            if directive.start < item.end and (index in kept or _goes_with_function(directive))
        }
        spans: list[Item | Directive] = [self._items[index] for index in kept]
        spans += [each for each in self._directives if each.start not in inner]
        return _digest(map(self._source, sorted(spans, key=lambda span: span.start)))

    def _source(self, span: Item | Directive) -> str:
        return self._text[span.start : span.end]


def _goes_with_function(directive: Directive) -> bool:
    return directive.name == "pragma" and bool(LOCAL_PRAGMA.match(directive.rest))
