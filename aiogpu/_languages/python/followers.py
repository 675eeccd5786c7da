"""Which of a function's names get their types from which."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator


def followers(function: ast.FunctionDef, names: Iterable[str]) -> set[str]:
    """Those that are made of one of these, and that it is not made of in turn."""
    feeds = defaultdict[str, set[str]](set)
    for node in ast.walk(function):
        match node:
            case ast.Assign(targets, value):
                pass
            case ast.AugAssign(target, _, value) | ast.For(target, value):
                targets = [target]
            case _:
                continue
        assigned = [each.id for each in _names_in(targets) if isinstance(each.ctx, ast.Store)]
        for source in _names_in([value]):
            feeds[source.id].update(assigned)

    def reached(start: str) -> set[str]:
        found, newest = set[str](), {start}
        while newest := {each for name in newest for each in feeds[name]} - found:
            found |= newest
        return found

    return {each for name in names for each in reached(name) if name not in reached(each)}


def _names_in(nodes: Iterable[ast.AST]) -> Iterator[ast.Name]:
    """But not those in an index, whose type is not the element's."""
    for node in nodes:
        if isinstance(node, ast.Name):
            yield node
        elif isinstance(node, ast.Subscript):
            yield from _names_in([node.value])
        else:
            yield from _names_in(ast.iter_child_nodes(node))
