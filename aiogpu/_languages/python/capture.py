"""Takes down a function and all that its names mean, as plain data for another process.

This runs on the user's event loop, so it parses nothing.
"""

import builtins
import dis
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from aiogpu._errors import BuildError
from aiogpu._languages.python.annotations import LOST, annotations_of, taken_for_globals
from aiogpu._languages.python.dtypes import ALL
from aiogpu._languages.python.fingerprints import bytecode
from aiogpu._languages.python.inputs import only_read
from aiogpu._languages.python.library import raw

# What a name means. The first item says which kind of thing it is.
Meaning = tuple[Any, ...]

_DEEPEST = 4  # dots or brackets on the way to a constant
_LONGEST_TUPLE = 256
_MOST_FUNCTIONS = 512
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
_LANG = "aiogpu.lang"
_TYPES: dict[object, str] = {int: "int32", float: "float32", bool: "bool"}
_BUILT_IN: dict[int, Meaning] = {
    id(math): ("builtin", "math"),
    id(raw): ("builtin", "raw"),
    **{id(each): ("builtin", each.__name__) for each in (abs, min, max, len, range)},
    **{id(f): ("builtin", f"math.{name}") for name, f in vars(math).items() if callable(f)},
}


@dataclass(frozen=True, eq=False)
class Described:
    """Stands for a function in a kernel's scope, and keeps nothing alive that the function did."""

    functions: list[dict[str, Any]]  # from `Capture.describe`


class Capture:
    """The first function is the one that was given, and the others are those that it may call."""

    def __init__(self, function: FunctionType) -> None:
        self._functions = [function]
        self._scopes: list[dict[str, Meaning]] = []
        self._lines: list[list[str] | None] = []
        self.look()

    def look(self) -> None:
        """Adds the names that have been bound since. The others keep their meaning."""
        self.is_whole = True
        for index, function in enumerate(self._functions):  # which grows meanwhile
            if index == len(self._scopes):
                self._scopes.append({})
            scope, attributes = self._scopes[index], function.__code__.co_names
            for name, value in _bindings(function):
                if name not in scope:
                    scope[name] = self._meaning(value, attributes, _DEEPEST)
            code = function.__code__
            self.is_whole &= all(map(scope.__contains__, _global_names(code) + code.co_freevars))

    def key(self) -> tuple[object, ...]:
        """Equal for functions that compute the same."""
        pairs = zip(self._functions, self._scopes, strict=True)
        return tuple([(function.__code__, *scope.items()) for function, scope in pairs])

    def find_sources(self) -> None:
        for function in self._functions[len(self._lines) :]:
            try:
                self._lines.append(inspect.findsource(function)[0])
            except OSError:
                self._lines.append(None)
        if self._lines[0] is None:
            raise BuildError(no_source(self._functions[0].__name__))

    def inputs(self) -> set[str]:
        """After `find_sources`."""
        return only_read(self._functions[0].__code__, self._lines[0] or ())

    def describe(self) -> list[dict[str, Any]]:
        """After `find_sources`."""
        return [
            {
                "name": function.__code__.co_name,
                "file": function.__code__.co_filename,
                "line": function.__code__.co_firstlineno,
                "text": lines and "".join(lines),
                "free": function.__code__.co_freevars,
                "annotated": taken_for_globals(function),
                "span": span_of(function.__code__),
                "bytecode": bytecode(function.__code__),
                "scope": dict(scope),
            }
            for function, scope, lines in zip(
                self._functions, self._scopes, self._lines, strict=True
            )
        ]

    def _meaning(self, value: object, attributes: tuple[str, ...], depth: int) -> Meaning:
        if found := _BUILT_IN.get(id(value)) or _plain_meaning(value):
            return found
        if isinstance(value, ModuleType) and value.__name__ == _LANG:
            return ("builtin", "lang")
        if type(value) is Described:
            return ("described", value.functions)
        if isinstance(value, FunctionType):
            if value.__module__ == _LANG:
                return ("builtin", f"lang.{value.__name__}")
            if value not in self._functions and len(self._functions) < _MOST_FUNCTIONS:
                self._functions.append(value)
            if value in self._functions:
                return ("function", self._functions.index(value))
        elif depth and type(value) is tuple and len(value) <= _LONGEST_TUPLE:
            return ("tuple", tuple([self._meaning(item, attributes, depth - 1) for item in value]))
        elif depth and (members := _members(value, attributes)):
            found = tuple([(n, self._meaning(v, attributes, depth - 1)) for n, v in members])
            return ("other", _title(value), found)
        return ("other", _title(value), ())


def is_built_in(value: object) -> bool:
    """Whether a kernel can call it, though it is no Python function."""
    return id(value) in _BUILT_IN or (_plain_meaning(value) or ("",))[0] == "type"


def no_source(name: str) -> str:
    return (
        f"Python can't find the source of {name!r}, from which a kernel is made. Define it in a "
        "file or a notebook cell, and not through `exec`, `python -c` or standard input"
    )


def annotated_types(function: FunctionType) -> dict[str, str]:
    """The parameters that are annotated with a number's type."""
    found = {name: _plain_meaning(each) for name, each in _annotations(function)}
    return {name: each[1] for name, each in found.items() if each and each[0] == "type"}


def _annotations(function: FunctionType) -> Iterator[tuple[str, object]]:
    return annotations_of(function, lambda: dict(_enclosed(function)))


def _plain_meaning(value: object) -> Meaning | None:
    if isinstance(value, np.generic):
        return ("number", repr(value.item()), value.dtype.name) if value.dtype.name in ALL else None
    if isinstance(value, bool):
        return ("number", repr(value), "bool")
    if isinstance(value, float):
        return ("number", float.__repr__(value), "float")
    if isinstance(value, int) and value.bit_length() <= 1024:
        return ("number", int.__repr__(value), "int")
    if isinstance(value, type) and value in _TYPES:
        return ("type", _TYPES[value])
    if isinstance(value, np.dtype) or (isinstance(value, type) and value in _numpy_types()):
        return ("type", np.dtype(value).name) if np.dtype(value).name in ALL else None
    return None


@lru_cache(1)
def _numpy_types() -> frozenset[type]:
    return frozenset(np.sctypeDict.values())


def _bindings(function: FunctionType) -> Iterator[tuple[str, object]]:
    """A parameter's default goes by its name and "=", and its NumPy type by its name and ":"."""
    code, defaults = function.__code__, function.__defaults__
    for name in _global_names(code):
        if name in function.__globals__:
            yield name, function.__globals__[name]
        elif name in vars(builtins):
            yield name, vars(builtins)[name]
    if code.co_name != "<lambda>":
        for name, each in _annotations(function):
            is_numpys = isinstance(each, np.dtype | type) and each not in _TYPES
            if each is LOST or (is_numpys and _plain_meaning(each)):
                yield f"{name}:", each
    if code.co_freevars:
        yield from _enclosed(function)
    if defaults or function.__kwdefaults__:
        positional = zip(code.co_varnames[: code.co_argcount][::-1], (defaults or ())[::-1])  # noqa: B905
        for name, value in (*positional, *(function.__kwdefaults__ or {}).items()):
            yield f"{name}=", value


def _enclosed(function: FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not bound yet
            continue


@lru_cache(1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    # `dis.get_instructions` would take milliseconds.
    names, high = dict[str, None](), 0
    for operation, argument in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if operation == _LOAD_GLOBAL:
            names[code.co_names[(high | argument) >> 1]] = None
        high = (high | argument) << 8 if operation == dis.EXTENDED_ARG else 0
    return tuple(names)


def _members(value: object, names: tuple[str, ...]) -> list[tuple[str, object]]:
    """Those that can be read without running the user's code."""
    if isinstance(value, ModuleType):
        known: Mapping[str, object] = vars(value)
        return [(name, known[name]) for name in names if name in known]
    fields = getattr(type(value), "_fields", ()) or getattr(type(value), "__slots__", ())
    found = []
    for name in names:
        member: Any = inspect.getattr_static(value, name, _members)
        if name in fields and inspect.isdatadescriptor(member):
            member = getattr(value, name, _members)
        elif isinstance(member, staticmethod):
            member = member.__func__
        elif member is getattr(type(value), name, None) and isinstance(member, FunctionType):
            member = member.__get__(value)  # or it would be called with no `self`
        if member is not _members:
            found.append((name, member))
    return found


def _title(value: object) -> str:
    if isinstance(value, ModuleType):
        return f"the module {value.__name__}"
    if isinstance(value, Callable):  # type: ignore[arg-type]
        return "something that a kernel can't call"
    return f"a value of type {type(value).__name__}"


def span_of(code: CodeType) -> tuple[int, int, int, int] | None:
    """Tells apart lambdas that share a line: the place of the last thing that it computes."""
    if code.co_name != "<lambda>":
        return None
    for line, end_line, column, end_column in reversed(list(code.co_positions())):
        if line and end_line and column is not None and end_column:
            return line, column, end_line, end_column
    return None
