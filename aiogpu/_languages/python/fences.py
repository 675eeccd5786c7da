"""Which barriers must order buffers too. On Vulkan, such a one can cost a tight loop 70% more."""

from collections.abc import Sequence
from functools import partial

from aiogpu._languages.python.tree import Count, If, Invoke, Keyword, Statement, While
from aiogpu._languages.python.usage import Usage


def fenced_barriers(usage: Usage) -> set[int]:
    """The ids of those that may be the first to follow a use of a buffer that is written."""
    written, found = usage.written.intersection(usage.arrays("argument")), set[int]()
    touches = partial(usage.mentions, things=written)

    def follow(block: Sequence[Statement], is_used: bool) -> bool:
        for node in block:
            if node == Keyword("barrier"):
                found.update([id(node)] * is_used)
                is_used = False
            elif isinstance(node, If):
                is_used |= touches(node.condition)
                is_used = follow(node.then, is_used) | follow(node.otherwise, is_used)
            else:
                is_used |= touches(node)  # a loop or a function may be left from anywhere in it
                if isinstance(node, While | Count):
                    follow(node.body, is_used)
                elif isinstance(node, Invoke):
                    follow(node.call.function.body, is_used)
        return is_used

    if usage.has_barrier:
        follow(usage.entry.body, False)
    return found
