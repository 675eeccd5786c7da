"""The values that NVIDIA's optimiser must not see, whichever language it is given.

It guesses a value's range, and overlooks NaN and overflow: `abs(x)` is taken to be 0 or more. That
of CUDA 13.0 also drops a negation where it fuses two `min`s or `max`es. So writers add to these
values a 0 that is known only at run time.
"""

from collections.abc import Iterator

from aiogpu._languages.python import dtypes
from aiogpu._languages.python.tree import (
    Assign,
    Constant,
    Expression,
    Native,
    Operation,
    Read,
    walk,
)
from aiogpu._languages.python.usage import Usage


def hidden_values(usage: Usage) -> dict[int, Expression]:
    """By their `id`s."""
    return {id(each): each for each in _hidden(usage)}


def _hidden(usage: Usage) -> Iterator[Expression]:
    nodes = list(walk(each for function in usage.functions for each in function.body))
    assigned = {
        (each.target, each.value.name)
        for each in nodes
        if isinstance(each, Assign) and isinstance(each.value, Native)
    }

    def comes_from(name: str, value: Expression) -> bool:
        if isinstance(value, Read):
            return (value.variable, name) in assigned
        return isinstance(value, Native) and value.name == name

    for node in nodes:
        match node:
            case Operation("bool", _, operands):
                yield from (o for o in operands if isinstance(o, Constant) and "float" in o.type)
            case Operation(type_) if dtypes.is_signed(type_) and node.wraps and _negates(node):
                yield node  # of which a choice would make `abs`
            case Native("int32", "min" | "max" as name, operands):
                if any(comes_from(name, each) for each in operands):
                    yield from (each for each in operands if not isinstance(each, Constant))


def _negates(node: Operation) -> bool:
    match node.operator, node.operands:
        case ("-", (_,) | (Constant(_, 0), _)) | ("*", (Constant(_, -1), _) | (_, Constant(_, -1))):
            return True
    return False
