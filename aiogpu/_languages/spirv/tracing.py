"""Which images each function reads and writes."""

from collections import defaultdict

from aiogpu._languages.spirv import grammar
from aiogpu._languages.spirv.grammar import Opcode, Storage
from aiogpu._languages.spirv.module import SpirvModule

READS, WRITES, ATOMIC = 1, 2, 4

_USES: dict[int, int] = {
    Opcode.ImageRead: READS,
    Opcode.ImageWrite: WRITES,
    Opcode.ImageTexelPointer: READS | WRITES | ATOMIC,
}
# A value; or a descriptor, as one function names it. The rest have 0 for the function.
_Node = tuple[int, int]


def trace_images(module: SpirvModule) -> dict[_Node, int]:
    """The uses of each image variable, keyed by the function that names it, and the variable.

    A use is handed back from each value to those that it is made from. There are three uses, so
    no step is taken more than three times.
    """
    holders: set[int] = set()  # types with an image in them
    for item in module.preamble:
        if item.op == Opcode.TypeImage or (
            item.op in grammar.TYPES and not holders.isdisjoint(item.ids())
        ):
            holders.add(item.result)
    if not holders:
        return {}
    graph = _Graph(module, holders)
    for id in module.functions:
        graph.add(id)
    uses: dict[_Node, int] = defaultdict(int)
    while graph.pending:
        node, use = graph.pending.pop()
        if use & ~uses[node]:
            uses[node] |= use
            graph.pending += ((source, use) for source in graph.sources.get(node, ()))
    return dict(uses)


class _Graph:
    def __init__(self, module: SpirvModule, holders: set[int]) -> None:
        self._module = module
        self._holders = holders
        self._parameters = {
            id: [item.result for item in function.body if item.op == Opcode.FunctionParameter]
            for id, function in module.functions.items()
        }
        self.sources: dict[_Node, list[_Node]] = defaultdict(list)
        self.pending: list[tuple[_Node, int]] = []

    def add(self, function: int) -> None:
        module = self._module
        roots: dict[int, int] = {}  # the variable that a pointer leads into

        def node(id: int) -> _Node:
            variable = module.variables.get(id)
            bound = variable is not None and variable.words[2] == Storage.UniformConstant
            return function if bound else 0, id

        def link(made: int, source: int) -> None:
            if module.defined[source].type in self._holders:
                self.sources[node(made)].append(node(source))

        for item in module.functions[function].body:
            op, words = item.op, item.words
            if op in _USES:
                self.pending.append((node(words[0 if op == Opcode.ImageWrite else 2]), _USES[op]))
            elif op in (Opcode.Store, Opcode.CopyMemory):
                link(roots.get(words[0], words[0]), words[1])
            elif op == Opcode.ReturnValue:
                link(function, words[0])
            elif op == Opcode.FunctionCall:
                link(item.result, words[2])
                for parameter, argument in zip(self._parameters[words[2]], words[3:], strict=True):
                    link(parameter, argument)
            elif item.type in self._holders:
                if op in grammar.CHAINS:
                    roots[item.result] = roots.get(words[2], words[2])
                for id in item.ids()[1:]:
                    link(item.result, id)
