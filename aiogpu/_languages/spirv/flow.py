"""Control flow: loops are declared, phis match their blocks, and each value exists where used."""

from aiogpu._languages.spirv import grammar
from aiogpu._languages.spirv.binary import Instruction
from aiogpu._languages.spirv.grammar import Opcode
from aiogpu._languages.spirv.module import Function


class _BasicBlock:
    def __init__(self, label: Instruction) -> None:
        self.label = label
        self.body: list[Instruction] = []
        self.targets: list[_BasicBlock] = []
        self.sources: list[_BasicBlock] = []
        self.is_loop = False
        # Its place in the tree of dominators. `jump` is an ancestor, so spaced that any other is
        # reached in a logarithmic number of steps.
        self.depth = -1  # not reachable
        self.parent = self.jump = self

    def attach(self, parent: "_BasicBlock") -> None:
        far = parent.jump
        even = parent.depth - far.depth == far.depth - far.jump.depth
        self.depth, self.parent, self.jump = parent.depth + 1, parent, far.jump if even else parent

    def ancestor(self, depth: int) -> "_BasicBlock":
        block = self
        while block.depth > depth:
            block = block.jump if block.jump.depth >= depth else block.parent
        return block

    def dominates(self, other: "_BasicBlock") -> bool:
        """Whether every path to `other` passes through this block."""
        return other.depth < 0 or (self.depth >= 0 and other.ancestor(self.depth) is self)


def check_flow(function: Function) -> None:
    blocks, home = _blocks(function)
    first = blocks[0]
    if first.sources:
        raise first.label.error("is the first block of its function, and is branched to")
    first.depth = 0
    order = _forward_order(first)
    for block in order[1:]:
        parent, *others = (source for source in block.sources if source.depth >= 0)
        for other in others:
            parent = _common_dominator(parent, other)
        block.attach(parent)
    passed = set()
    for block in order:
        passed.add(block)
        for target in passed.intersection(block.targets):
            if not (target.is_loop and target.dominates(block)):
                raise target.label.error("is branched back to, but is not the head of a loop")
    for block in blocks:
        sources = sorted(source.label.result for source in block.sources)
        for item in block.body:
            uses = [(id, block) for letter, id in item.uses if letter == "v"]
            if item.op == Opcode.Phi:
                values, parents = item.words[2::2], item.words[3::2]
                if sorted(parents) != sources:
                    raise item.error("does not list the blocks that lead to it")
                uses = [(id, home[parent]) for id, parent in zip(values, parents, strict=True)]
            for id, place in uses:
                if id in home and not home[id].dominates(place):
                    raise item.error(f"uses %{id}, which is not defined on every path to it")


def _blocks(function: Function) -> tuple[list[_BasicBlock], dict[int, _BasicBlock]]:
    """The blocks, and the one in which each id is defined."""
    blocks: list[_BasicBlock] = []
    home: dict[int, _BasicBlock] = {}
    for item in function.body:
        if item.op == Opcode.Label:
            blocks.append(_BasicBlock(item))
        if blocks:
            blocks[-1].body.append(item)
            blocks[-1].is_loop |= item.op == Opcode.LoopMerge
            if item.result:
                home[item.result] = blocks[-1]
    for block in blocks:
        end = next(item for item in reversed(block.body) if item.op in grammar.TERMINATORS)
        block.targets = list(dict.fromkeys(home[id] for letter, id in end.uses if letter == "l"))
        for target in block.targets:
            target.sources.append(block)
    return blocks, home


def _forward_order(first: _BasicBlock) -> list[_BasicBlock]:
    """The reachable blocks, each after all that lead to it other than around a loop."""
    seen, finished = {first}, []
    stack = [(first, iter(first.targets))]
    while stack:
        target = next((target for target in stack[-1][1] if target not in seen), None)
        if target is None:
            finished.append(stack.pop()[0])
        else:
            seen.add(target)
            stack.append((target, iter(target.targets)))
    return finished[::-1]


def _common_dominator(a: _BasicBlock, b: _BasicBlock) -> _BasicBlock:
    a, b = a.ancestor(b.depth), b.ancestor(a.depth)
    while a is not b:
        a, b = (a.parent, b.parent) if a.jump is b.jump else (a.jump, b.jump)
    return a
