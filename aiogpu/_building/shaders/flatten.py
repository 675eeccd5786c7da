"""GLSL or HLSL units and all that they include, as one text that keeps the user's line numbers.

The three compilers differ in what they can do: only glslang's command links (and not where one
unit sets the local size by a constant), and the library in slangpy has no `#include`. One text
gives the same result with all of them.
"""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from aiogpu._building.shaders.lines import Line, find_guard, logical_lines
from aiogpu._building.shaders.linking import DeclarationTracker
from aiogpu._building.shaders.unit import ShaderUnit
from aiogpu._errors import BuildError
from aiogpu._languages.limits import MAX_INCLUDE_DEPTH, MAX_SOURCE_SIZE
from aiogpu._languages.text import normalise

_TARGET = re.compile(r'"([^"]++)"|<([^>]++)>')
_ALIAS = re.compile(r'"?aiogpu-file-(\d{1,9})"?')
_DEFAULT_VERSION = "450"


@dataclass(frozen=True)
class _ParsedFile:
    name: str
    alias: str  # names may hold quotes and the like, so the compiler is never told them
    lines: list[Line]
    guard: str  # the macro of its include guard, if it has one
    once: bool  # it says `#pragma once`


@dataclass(eq=False)
class _Branch:
    """One side of an `#if`."""

    level: int
    tests: str = ""  # the conditions that lead to it


class Flattened:
    def __init__(self, units: Sequence[ShaderUnit]) -> None:
        self.sources: dict[str, str] = {}  # for quoting in errors
        self._files: dict[tuple[str, str], _ParsedFile] = {}
        self._uses: Counter[str] = Counter()
        self._out: list[str] = []
        self._size = 0
        self._versions: list[str] = []
        self._declarations = DeclarationTracker() if len(units) > 1 else None
        self._start = 0, _Branch(0), ""  # where the declaration under way began
        for unit in units:
            self._unit(unit)
        version = max(self._versions, default=_DEFAULT_VERSION)
        extension = "#extension GL_GOOGLE_cpp_style_line_directive : enable\n"
        self.body = "".join(self._out)  # all that HLSL has
        self.text = f"#version {version}\n{extension}{self.body}"

    def rename(self, log: str) -> str:
        """The log, with the user's own file names."""
        names = {file.alias: file.name for file in self._files.values()}
        return _ALIAS.sub(lambda match: names.get(match[0].strip('"'), match[0]), log)

    def _emit(self, text: str) -> None:
        self._size += len(text)
        if self._size > MAX_SOURCE_SIZE:
            raise BuildError(
                f"With all that it includes, the source is over the limit of {MAX_SOURCE_SIZE:,} "
                "bytes. Does a header without a guard include itself?"
            )
        self._out.append(text)

    def _resume(self, file: _ParsedFile, number: int) -> None:
        self._emit(f'#line {number} "{file.alias}"\n')

    def _file(self, name: str, text: str) -> _ParsedFile:
        if (name, text) not in self._files:
            # Linked units that were given as text all have one name.
            self._uses[name] += 1
            label = name if self._uses[name] == 1 else f"{name} ({self._uses[name]})"
            self.sources[label] = clean = normalise(text)
            lines = list(logical_lines(clean))
            once = any((line.directive, line.argument) == ("pragma", "once") for line in lines)
            alias = f"aiogpu-file-{len(self._files)}"
            self._files[name, text] = _ParsedFile(label, alias, lines, find_guard(lines), once)
        return self._files[name, text]

    def _unit(self, unit: ShaderUnit) -> None:
        self._current = unit
        self._found: dict[tuple[str, str], _ParsedFile | None] = {}
        self._macros: dict[str, set[str]] = {}  # all definitions that each name has had
        self._undefined: set[str] = set()
        # The open `#if` branches, and in which of them each guarded header was last read.
        self._branches = [_Branch(0)]
        self._read_in: dict[str, _Branch] = {}
        self._active: Counter[str] = Counter()
        defines = "".join(f"#define {name} {value}\n" for name, value in dict(unit.defines).items())
        main = self._file(unit.name, unit.text)
        if defines:
            self._expand(self._file("<defines>", defines), 0)
        self._expand(main, 0)
        if self._declarations is not None:  # a unit's macros are its own
            self._emit("".join(f"#undef {name}\n" for name in self._macros if name[:3] != "GL_"))

    def _find(self, name: str, parent: _ParsedFile) -> _ParsedFile | None:
        if (name, parent.alias) not in self._found:
            self._found[name, parent.alias] = self._search(name, os.path.dirname(parent.name))
        return self._found[name, parent.alias]

    def _search(self, name: str, beside: str) -> _ParsedFile | None:
        unit, near = self._current, [os.path.join(beside, name), name]
        # The working directory is no place to look, unless it was named.
        paths = [*filter(os.path.isabs, near), *(os.path.join(d, name) for d in unit.include_dirs)]
        in_memory = (unit.header(each) for each in near if not os.path.isabs(each))
        found = next(filter(None, chain(in_memory, map(unit.file, paths))), None)
        return None if found is None else self._file(*found)

    def _include(self, line: Line, parent: _ParsedFile, depth: int) -> None:
        # Errors are left to the compiler, which alone knows whether this line is under a false #if.
        target = _TARGET.fullmatch(line.argument)
        if target is None:
            return self._emit("#error include takes a file name in quotes\n")
        name = (target[1] or target[2]).replace("\\", "/")  # as written on Windows
        file = self._find(name, parent)
        quoted = '"' + name.replace('"', "") + '"'
        if file is None:
            return self._emit(f"#error cannot find the included file {quoted}\n")
        if self._is_read(file):
            return None
        if depth >= MAX_INCLUDE_DEPTH or self._active[file.alias] > 8:
            return self._emit(f"#error {quoted} is included too many levels deep\n")
        self._read_in[file.alias] = self._branches[-1]
        if file.once:
            mark = file.alias.upper().replace("-", "_")
            self._macros.setdefault(mark, set())
            self._emit(f"#ifndef {mark}\n#define {mark}\n")
        self._expand(file, depth + 1)
        return self._emit("#endif\n" * file.once)

    def _is_read(self, file: _ParsedFile) -> bool:
        """Whether its guard is sure to be set, so that a copy would only make the text longer."""
        if file.alias not in self._read_in:
            return False
        branch = self._read_in[file.alias]
        guarded = file.once or (bool(file.guard) and file.guard not in self._undefined)
        return guarded and branch in self._branches[branch.level : branch.level + 1]

    def _expand(self, file: _ParsedFile, depth: int) -> None:
        self._active[file.alias] += 1
        self._resume(file, 1)
        # A guard that is open for certain adds no doubt about what is included under it.
        certain = bool(file.guard) and file.guard not in self._macros
        base = len(self._branches)
        for line in file.lines:
            kind = line.directive
            if self._declarations is not None:
                if kind is None:
                    self._link(self._declarations, file, line)
                    continue
                self._declarations.ends(line, self._macros)
            if kind == "include":
                self._resume(file, line.number)
                self._include(line, file, depth)
            elif kind == "version":
                self._versions.append(line.argument)
            elif (kind, line.argument) != ("pragma", "once") and not _is_ours(line):
                self._emit(line.text)
            if kind in ("define", "undef"):
                # Units with equal headers differ if their conditions do, so those count too.
                tests = self._branches[-1].tests.replace(f" ifndef {line.macro};", "")
                self._macros.setdefault(line.macro, set()).add(line.argument + tests)
                if kind == "undef":
                    self._undefined.add(line.macro)
            elif kind in ("if", "ifdef", "ifndef"):
                self._branches.append(
                    self._branches[-1] if certain else self._branch(line, self._branches[-1])
                )
                certain = False
            elif kind in ("else", "elif", "endif") and len(self._branches) > base:
                before = self._branches.pop()
                if kind != "endif":
                    self._branches.append(self._branch(line, before))
            # The last three, because a `#line` in a branch that was skipped had no effect.
            if kind in ("include", "version", "pragma", "extension", "else", "elif", "endif"):
                self._resume(file, line.following)
        self._active[file.alias] -= 1

    def _branch(self, line: Line, before: _Branch) -> _Branch:
        if self._declarations is None:
            return _Branch(len(self._branches))
        return _Branch(len(self._branches), f"{before.tests} {line.directive} {line.argument};")

    def _link(self, declarations: DeclarationTracker, file: _ParsedFile, line: Line) -> None:
        """Write a line of code. A declaration goes under a guard, which skips any repeat of it."""
        if declarations.starts(line):
            self._start = (
                len(self._out),
                self._branches[-1],
                f'#line {line.number} "{file.alias}"\n',
            )
        self._emit(line.text)
        if mark := declarations.ends(line, self._macros):
            at, branch, place = self._start
            if branch is self._branches[-1]:  # or else the guard would cross an `#if`
                self._out[at] = f"#ifndef {mark}\n#define {mark}\n{place}{self._out[at]}"
                self._emit("#endif\n")
                self._resume(file, line.following)


def _is_ours(line: Line) -> bool:
    return line.directive == "extension" and line.macro in (
        "GL_GOOGLE_include_directive",
        "GL_ARB_shading_language_include",
    )
