"""What a finished tree uses, and how."""

from collections import defaultdict
from collections.abc import Set

from aiogpu._languages.python.tree import (
    Array,
    Atomic,
    Expression,
    Function,
    Keyword,
    Load,
    Node,
    Store,
    Variable,
    functions_of,
    walk,
)


class Usage:
    def __init__(self, entry: Function) -> None:
        self.entry = entry
        self.functions = functions_of(entry)
        # Of each function: the arrays and global variables that it needs, or those that it calls.
        self.globals: dict[Function, dict[Variable | Array, None]] = {}
        self.locals: dict[Function, dict[Variable, None]] = {}
        self.read: set[Array] = set()
        self.written: set[Array] = set()
        self.atomics: defaultdict[Array, set[str]] = defaultdict(set)
        self.types: set[str] = set()
        self.has_barrier = False
        for function in self.functions:
            self._add(function)

    def arrays(self, space: str) -> list[Array]:
        found = self.globals[self.entry]
        return [each for each in found if isinstance(each, Array) and each.space == space]

    def mentions(self, node: Node, things: Set[Variable | Array]) -> bool:
        """Whether it uses one of them, itself or through a function that it calls."""
        return any(
            not things.isdisjoint(self.globals[each] if isinstance(each, Function) else [each])
            for each in walk([node])
            if isinstance(each, Variable | Array | Function)
        )

    def _add(self, function: Function) -> None:
        needed = self.globals[function] = {}
        own = self.locals[function] = {}
        for node in walk(function.body):
            if isinstance(node, Expression | Variable):
                self.types.add(node.type)
            match node:
                case Array() | Variable(is_global=True):
                    needed[node] = None
                case Variable() if node not in function.parameters:
                    own[node] = None
                case Function():
                    needed.update(self.globals[node])
                case Load(array=array):
                    self.read.add(array)
                case Store(array):
                    self.written.add(array)
                case Atomic(array=array):
                    self.read.add(array)
                    self.written.add(array)
                    self.atomics[array].add(node.operation)
                case Keyword("barrier"):
                    self.has_barrier = True
