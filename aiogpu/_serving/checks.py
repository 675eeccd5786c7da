"""Argument checks that the batcher, the pipeline and the pool share."""

import numbers

from aiogpu._errors import ArgumentError


def check_count(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ArgumentError(f"`{name}` is a positive int, not {value!r:.60}")
    return int(value)


def check_function(value: object, name: str) -> None:
    if not callable(value):
        raise ArgumentError(f"`{name}` is a function, not {value!r:.60}")
