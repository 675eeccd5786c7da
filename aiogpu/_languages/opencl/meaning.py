"""Tells what an item is: functions that can be left out, variables, or something else."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import compress, count, pairwise
from operator import not_

from aiogpu._languages.opencl.items import AGGREGATES, ATTRIBUTES, Item
from aiogpu._languages.opencl.macros import Macros, UnsureError
from aiogpu._languages.opencl.tokens import CLOSING, INCLUDES, OPENING, depths, is_word, places

_KERNEL = ("kernel", "__kernel", "kernel_exec", "__kernel_exec")
_CONSTANT = ("constant", "__constant", "sampler_t")
_NOT_C = frozenset({"typedef", "template", "namespace", "class", "operator", "using", "asm"})
# Pragmas that belong to the statement or block they are in, and so must go with it.
LOCAL_PRAGMA = re.compile(r"(?:no)?unroll|ivdep|clang\s+(?:loop|fp)|(?:OPENCL|STDC)\s+FP_CONTRACT")
_FILE_PRAGMA = re.compile(r"OPENCL\s+EXTENSION")


@dataclass(frozen=True)
class Meaning:
    uses: frozenset[str]  # the tokens by which it may lead to a function or a macro
    # The functions that it defines or declares, if it does nothing else. Otherwise none.
    functions: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()  # the kernels that it defines, as far as we can name them
    variables: bool = False  # may define a writable variable that outlives a launch


class Reader:
    def __init__(self, macros: Macros) -> None:
        self._macros = macros
        self._kernel = macros.reaching(_KERNEL)
        self._constant = macros.reaching(_CONSTANT) - macros.reaching(["global", "__global"])
        self._const = macros.reaching(["const"])
        self._typedef = macros.reaching(["typedef"])
        self._aggregate = macros.reaching(AGGREGATES)
        self._pasting = macros.reaching(["##"])
        self._structural = macros.reaching(["{", ";", "=", *_NOT_C])
        bodies = [(name, m.body) for name, each in macros.definitions.items() for m in each]
        self._pragma = macros.reaching(name for name, body in bodies if _has_file_pragma(body))
        self._static = macros.reaching(["static"])
        # Macros that make a variable where they stand outside of functions, or anywhere.
        self._outer_variable = macros.reaching(
            name
            for name, body in bodies
            if any(
                self._is_variable(part) and part[-1] == ";"
                for part in _declarations(_outline(body, depths(body)))
            )
        )
        self._unfinished_variable = macros.reaching(  # the semicolon is left to the caller
            name for name, body in bodies if self._is_variable([*_outline(body, depths(body)), ";"])
        )
        self._any_variable = macros.reaching(
            name for name, body in bodies if self._has_static_variable(body, depths(body), 0)
        )

    def read(self, item: Item, *, in_main: bool = True) -> Meaning:
        tokens, levels = item.tokens, item.depths
        outline = _outline(tokens, levels, item.branches)
        uses = self._references(tokens, levels, item.branches)
        macros = self._macros.definitions
        if (
            in_main
            and not item.branches
            and (any(token in macros for token in outline) or not uses.isdisjoint(self._pasting))
        ):
            try:
                tokens = self._macros.expand(tokens, item.start, item.end)
            except UnsureError:
                pass
            else:
                levels = depths(tokens)
                outline = _outline(tokens, levels)
                # A function may share its name with a macro that turns out not to be defined.
                called = {name for name, after in pairwise(item.tokens) if after == "("}
                uses = self._references(tokens, levels) | (called - self._pasting)
        parts = list(_declarations(outline))
        names = [self._function_names(part) for part in parts]
        removable = (
            all(names)
            and uses.isdisjoint(self._pragma)
            and not _has_file_pragma(tokens)
            and not any(_is_entangled(each.name, each.rest) for each in item.directives)
        )
        kernels = [
            name
            for part, found in zip(parts, names, strict=True)
            if part[-1] == "{" and not self._kernel.isdisjoint(part)
            for name in found
        ]
        variables = (
            any(map(self._is_variable, parts))
            or any(
                p[0] in self._unfinished_variable and p[1:] in (["(", ";"], [";"]) for p in parts
            )
            or not self._outer_variable.isdisjoint(outline)
            or not uses.isdisjoint(self._any_variable)
            or self._has_static_variable(tokens, levels, 1)
        )
        functions = dict.fromkeys(name for found in names for name in found) if removable else ()
        return Meaning(uses, tuple(functions), tuple(dict.fromkeys(kernels)), variables)

    def _references(
        self, tokens: list[str], levels: list[int], branches: Collection[int] = ()
    ) -> frozenset[str]:
        """Leaves out variables, lest a parameter called `scale` bring in the kernel of that name.

        OpenCL C has no function pointers, so a function is named only where a call may follow.
        """
        words = set(tokens)
        macros = words & self._macros.definitions.keys()
        found = {word for word in words if word.startswith("__")}
        found.update(tokens[at - 1] for at in branches if at)
        for at in places(tokens, macros | {"("}):
            if at:
                found.add(tokens[at - 1])
            if tokens[at] == "(" and tokens[at + 2 : at + 3] == [")"]:
                found.add(tokens[at + 1])
        end = 0
        for at in places(tokens, macros | ATTRIBUTES):  # all of a macro's arguments count
            if at >= end:
                end = at + 1
                while end < len(tokens) and (levels[end] > levels[at] or tokens[end] in "()"):
                    end += 1
                found.update(tokens[at:end])
        return frozenset(found)

    def _function_names(self, part: list[str]) -> list[str]:
        """What a plain function definition or prototype may be called; nothing for all else."""
        if part[-1] not in ("{", ";") or "(" not in part:
            return []
        head = part[:-1]
        if not all(is_word(token) or token in ("(", "*", "#") for token in head):
            return []
        if not self._structural.isdisjoint(head) or head[0] == "(":
            return []
        if ("(", "(") in pairwise(head) or ("*", "(") in pairwise(head):
            return []
        # Branches may each offer a name for the one parameter list that follows them.
        ends = ("(", "#") if ("#", "(") in pairwise(head) else ("(",)
        names = [name for name, after in pairwise(head) if after in ends and is_word(name)]
        plain = [name for name in names if name not in self._macros.definitions]
        if "#" in head and plain != names:
            return []
        # In `void (name)(int)` and `int (name);` the word before the bracket is a type.
        if head[0] in plain and "#" not in head:
            return []
        return plain

    def _is_variable(self, part: list[str]) -> bool:
        if not self._typedef.isdisjoint(part):
            return False
        head = part[: part.index("=")] if "=" in part else part
        if "(" in head and "=" not in part and "," not in head:
            called = [name for name, after in pairwise(head) if after == "("]
            named = any(name not in self._macros.definitions for name in called)
            if part[-1] == "{" or (named and "[" not in head):  # not `int (*rows)[4]`
                return False
        if "*" in head:  # what counts is the pointer's own qualifier
            head = head[len(head) - head[::-1].index("*") - 1 :]
        if not self._constant.isdisjoint(head) or not self._const.isdisjoint(head):
            return False
        if "{" in head:  # a variable's name would follow the members
            after = head[head.index("{") :]
            return any(is_word(name) and name not in self._macros.definitions for name in after)
        words = sum(is_word(token) or token == "*" for token in head)
        words += ("(", "[") in pairwise(head)
        return words >= (2 if self._aggregate.isdisjoint(head) else 3)

    def _has_static_variable(self, tokens: list[str], levels: list[int], least: int) -> bool:
        for at in places(tokens, self._static):
            if levels[at] >= least:
                if tokens[at] != "static" and tokens[at] in self._structural:
                    continue  # its own body is looked at
                near = tokens[max(at - 1, 0) : at + 32]
                end = next((i for i, each in enumerate(near) if i and each in ";=[({"), None)
                if end is not None and near[end] != "(" and self._is_variable([*near[:end], ";"]):
                    return True
        return False


def _outline(tokens: list[str], levels: list[int], branches: Collection[int] = ()) -> list[str]:
    """The tokens outside of brackets, less attributes. A group shows as its opening bracket."""
    result: list[str] = []
    attribute = False
    outside = [*compress(count(), map(not_, levels)), len(tokens)]
    for at, following in pairwise(outside):
        token = tokens[at]
        if token in CLOSING:
            continue
        if at in branches and result and result[-1] not in ("{", ";"):
            result.append("#")
        if token in ATTRIBUTES:
            result += ["kernel"] * (token in _KERNEL)
        elif not (attribute and token in OPENING):
            result.append(token)
        attribute = token in ATTRIBUTES
        if result[-1:] == ["("] and not {"{", ";"}.isdisjoint(tokens[at + 1 : following]):
            result.append("?")  # a macro's argument that holds declarations
    return result


def _declarations(outline: list[str]) -> Iterator[list[str]]:
    part: list[str] = []
    data = called = False
    for token in outline:
        if token == "(":
            called = len(part) < 2 or part[-2] not in AGGREGATES
        data |= token in ("=", "typedef")
        part.append(token)
        if token == ";" or (token == "{" and called and not data):
            if part != [";"]:
                yield part
            part, data, called = [], False, False
    if part:
        yield part


def _has_file_pragma(tokens: list[str]) -> bool:
    return any(
        not LOCAL_PRAGMA.match("".join(tokens[at + 2 : at + 3])[1:])
        for at in places(tokens, {"_Pragma"})
    )


def _is_entangled(name: str, rest: str) -> bool:
    """Whether a directive inside a function can neither go with it nor stay without it."""
    if name == "pragma":
        return not (LOCAL_PRAGMA.match(rest) or _FILE_PRAGMA.match(rest))
    return name in INCLUDES
