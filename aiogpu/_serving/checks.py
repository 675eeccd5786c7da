"""Argument checks that the batcher, the pipeline and the pool share."""

import math
import numbers

from aiogpu._errors import ArgumentError


def check_count(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ArgumentError(f"`{name}` is a positive int, not {value!r:.60}")
    return int(value)


def check_function(value: object, name: str) -> None:
    if not callable(value):
        raise ArgumentError(f"`{name}` is a function, not {value!r:.60}")


def check_wait(value: object, name: str) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ArgumentError(f"`{name}` is a number of seconds, not {value!r:.60}")
    return float(value)
