"""Arguments and results, with arrays anywhere in their tuples, lists and dicts."""

import copy
from collections.abc import Callable
from typing import Any

PLAIN = frozenset((int, float, str, bool, bytes, type(None)))


def mapped(value: Any, change: Callable[[Any], Any], above: tuple[int, ...] = ()) -> Any:
    """A container in which nothing changes stays the same object."""
    if not isinstance(value, tuple | list | dict):
        return change(value)
    if id(value) in above:
        return value
    above = (*above, id(value))
    changes = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(item) not in PLAIN and (new := mapped(item, change, above)) is not item:
            changes[key] = new
    if not changes:
        return value
    if isinstance(value, tuple):
        items = [changes.get(index, item) for index, item in enumerate(value)]
        try:
            return getattr(value, "_make", type(value))(items)
        except TypeError:  # its constructor takes other arguments
            return tuple(items)
    twin = copy.copy(value)
    for key, new in changes.items():
        twin[key] = new
    return twin
