"""The annotations of a function's parameters, also where Python keeps them as text."""

import ast
import contextlib
import inspect
import sys
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import numpy as np

LOST = object()  # one with a name that can't be looked up, as of an enclosing function's variable
_NUMPY = {"np": np, "numpy": np}
_BLOCKS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


def annotations_of(
    function: FunctionType, enclosed: Callable[[], dict[str, Any]]
) -> Iterator[tuple[str, object]]:
    for name, annotation in _as_kept(function).items():
        is_text = isinstance(annotation, str)
        yield name, _evaluated(annotation, function, enclosed()) if is_text else annotation


def taken_for_globals(function: FunctionType) -> dict[str, list[str]]:
    """The globals in each annotation that a variable around the function may have hidden."""
    if "." not in function.__code__.co_qualname:
        return {}
    known = {*function.__code__.co_freevars, *_generic(function), *_NUMPY}
    return {
        parameter: sorted(name for name in _names_in(text) - known if name in function.__globals__)
        for parameter, text in _as_kept(function).items()
        if isinstance(text, str)
    }


def variables_around(source: str, line: int) -> set[str]:
    """Of the functions around the one that begins there, and of its own class."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # the file is being edited, somewhere else
        return set()
    around = [n for n in nodes if isinstance(n, _BLOCKS) and n.lineno < line <= (n.end_lineno or 0)]
    visible = [n for n in around if not isinstance(n, ast.ClassDef) or n is around[-1]]
    return {name for each in visible for name in _assigned(each)}


def _assigned(parent: ast.AST) -> Iterator[str]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif not isinstance(node, (*_BLOCKS, ast.Lambda, ast.comprehension)):
            yield from _assigned(node)


def _as_kept(function: FunctionType) -> dict[str, Any]:
    if sys.version_info >= (3, 14):  # where one with an undefined name would raise
        from annotationlib import Format

        found = inspect.get_annotations(function, format=Format.FORWARDREF)
    else:
        found = function.__annotations__
    return {name: annotation for name, annotation in found.items() if name != "return"}


def _generic(function: FunctionType) -> dict[str, Any]:
    return {each.__name__: each for each in getattr(function, "__type_params__", ())}


def _evaluated(text: str, function: FunctionType, enclosed: dict[str, Any]) -> object:
    scope = ChainMap(enclosed, _generic(function), function.__globals__, _NUMPY)
    try:
        return eval(_compiled(text), {}, scope)
    except NameError:
        return LOST
    except Exception:  # it is no expression, or only one for type checkers
        return None


@lru_cache(256)
def _compiled(text: str) -> CodeType:
    return compile(text.strip("'\""), "<annotation>", "eval")


@lru_cache(256)
def _names_in(text: str) -> frozenset[str]:
    with contextlib.suppress(SyntaxError):
        nodes = ast.walk(ast.parse(text.strip("'\"")))
        return frozenset(each.id for each in nodes if isinstance(each, ast.Name))
    return frozenset()
