"""Finds barriers that only some of a group may reach. Drivers then hang, or give wrong results.

It is only a suspicion, since a test of the index may come out the same for a whole group.
"""

from collections.abc import Iterable, Sequence
from functools import partial

from aiogpu._languages.python.tree import (
    Assign,
    Atomic,
    Count,
    Function,
    If,
    Invoke,
    Keyword,
    Return,
    Statement,
    Variable,
    While,
    walk,
)
from aiogpu._languages.python.usage import Usage


def may_diverge(usage: Usage, indices: Iterable[Variable]) -> bool:
    """Whether a test of those puts a barrier in a branch, or a `return` ahead of one."""
    body, varying = usage.entry.body, set(indices)
    varies = partial(usage.mentions, things=varying)

    count = -1
    while count < (count := len(varying)):
        for node in walk(body):
            match node:
                case Assign(target, value) | Count(target, value) if varies(value):
                    varying.add(target)
                case Invoke(targets, call) if varies(call):
                    varying.update(targets)
                case Atomic(target):
                    varying.add(target)

    def is_in(block: Sequence[Statement], barrier_follows: bool) -> bool:
        for node in reversed(block):
            waits = _waits(node)
            if isinstance(node, If):
                leaves = any(isinstance(each, Return) for each in walk([node]))
                if varies(node.condition) and (waits or (leaves and barrier_follows)):
                    return True
                if is_in(node.then, barrier_follows) or is_in(node.otherwise, barrier_follows):
                    return True
            elif isinstance(node, While | Count) and is_in(node.body, barrier_follows or waits):
                return True
            barrier_follows |= waits
        return False

    return is_in(body, False)


def _waits(statement: Statement) -> bool:
    return any(
        Usage(each).has_barrier if isinstance(each, Function) else each == Keyword("barrier")
        for each in walk([statement])
    )
