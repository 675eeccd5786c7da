"""The annotations of a function's parameters, also where Python keeps them as text."""

import inspect
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import numpy as np

LOST = object()  # one with a name that can't be looked up, as of an enclosing function's variable


def annotations_of(
    function: FunctionType, enclosed: Callable[[], dict[str, Any]]
) -> Iterator[tuple[str, object]]:
    if sys.version_info >= (3, 14):  # where one with an undefined name would raise
        from annotationlib import Format

        found = inspect.get_annotations(function, format=Format.FORWARDREF)
    else:
        found = function.__annotations__
    for name, annotation in found.items():
        if name != "return":
            is_text = isinstance(annotation, str)
            yield name, _evaluated(annotation, function, enclosed()) if is_text else annotation


def _evaluated(text: str, function: FunctionType, enclosed: dict[str, Any]) -> object:
    generic = {each.__name__: each for each in getattr(function, "__type_params__", ())}
    scope = ChainMap(enclosed, generic, function.__globals__, {"np": np, "numpy": np})
    try:
        return eval(_compiled(text), {}, scope)
    except NameError:
        return LOST
    except Exception:  # it is no expression, or only one for type checkers
        return None


@lru_cache(256)
def _compiled(text: str) -> CodeType:
    return compile(text.strip("'\""), "<annotation>", "eval")
