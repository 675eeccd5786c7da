"""A module, read in one pass that refuses what is out of place, undefined or unfinished."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from aiogpu._errors import UnsupportedError
from aiogpu._languages.spirv import binary, capabilities, grammar
from aiogpu._languages.spirv.binary import Instruction, malformed
from aiogpu._languages.spirv.grammar import Decoration, Opcode, Storage

WHOLE = -1  # in place of a member's index: the id itself

_KEPT = frozenset(Decoration)
_WITH_NUMBER = grammar.opcodes("1 6 7 11 33-35")  # the kept decorations that carry one
_HLSL_AND_SLANG = (5, 11)
_NO_CODE = frozenset({Opcode.Nop, Opcode.Line, Opcode.NoLine})


@dataclass
class Function:
    head: Instruction
    body: list[Instruction] = field(default_factory=list)  # up to and with OpFunctionEnd
    calls: set[int] = field(default_factory=set)
    variables: set[int] = field(default_factory=set)  # the global ones that it names


class SpirvModule:
    def __init__(self, data: bytes) -> None:
        words = binary.unpack(data)
        self.header = words[:5]
        self.version = (words[1] >> 16, words[1] >> 8 & 0xFF)
        self.preamble: list[Instruction] = []  # all that comes before the first function
        self.functions: dict[int, Function] = {}
        self.defined: dict[int, Instruction] = {}
        self.variables: dict[int, Instruction] = {}  # global ones
        self.entries: list[Instruction] = []
        self.modes: dict[int, list[Instruction]] = {}
        self.capabilities: set[int] = set()
        self.is_from_hlsl = False  # or from Slang
        self.forward_pointers: set[int] = set()
        self.names: dict[tuple[int, int], str] = {}
        self._decorations: dict[tuple[int, int], dict[int, int]] = {}
        self._owner: dict[int, int] = {}  # the function that defines an id
        self._later: list[tuple[Instruction, str, int, int]] = []
        self.instructions = list(binary.split(words))
        self._read(iter(self.instructions))
        self._check_references()
        self._check_entries()
        self._refuse_recursion()

    def name(self, id: int, member: int = WHOLE) -> str:
        return self.names.get((id, member), "")

    def decorations(self, id: int, member: int = WHOLE) -> dict[int, int]:
        return self._decorations.get((id, member), {})

    def type_of(self, id: int) -> Instruction:
        return self.defined[self.defined[id].type]

    def pointee(self, id: int) -> Instruction:
        return self.defined[self.type_of(id).words[2]]

    def is_non_semantic(self, instruction: Instruction) -> bool:
        """Debug information, which may be dropped and on which nothing else depends."""
        if instruction.op not in grammar.EXTENDED:
            return False
        return self.defined[instruction.words[2]].text.startswith("NonSemantic.")

    def _read(self, instructions: Iterator[Instruction]) -> None:
        section = 0
        for instruction in instructions:
            op = instruction.op
            self._define(instruction, 0)
            if op == Opcode.Function:
                self._read_function(instruction, instructions)
                continue
            if self.functions:
                if op not in _NO_CODE and not self.is_non_semantic(instruction):
                    raise instruction.error("stands between functions")
                continue
            place = grammar.DECLARATIONS if op in grammar.ANYWHERE else grammar.SECTION.get(op, -1)
            if place < section or (
                op in grammar.EXTENDED and not self.is_non_semantic(instruction)
            ):
                raise instruction.error("is out of place")
            section = place
            self.preamble.append(instruction)
            self._note(instruction)

    def _define(self, instruction: Instruction, owner: int) -> None:
        op, words, defined = instruction.op, instruction.words, self.defined
        if op not in grammar.SHAPES:
            if foreign := capabilities.foreign(self.capabilities):
                raise UnsupportedError(f"The shader needs {foreign}, which aiogpu can't enable.")
            raise instruction.error("is unknown")
        wide = False
        if op == Opcode.Switch and words and words[0] in defined:
            selector = defined.get(defined[words[0]].type)
            wide = selector is not None and selector.op == Opcode.TypeInt and selector.words[1] > 32
        instruction.decode(2 if wide else 1)
        if op in grammar.EXTENDED:
            if words[2] not in defined or defined[words[2]].op != Opcode.ExtInstImport:
                raise instruction.error("names no imported set of instructions")
            if not self.is_non_semantic(instruction):
                instruction.uses[2:] = [("v", id) for id in words[4:]]
        for letter, id in instruction.uses:
            source = defined.get(id)
            if letter in "alf":
                self._later.append((instruction, letter, id, owner))
            elif source is None:
                if letter == "v" or instruction.type or id not in self.forward_pointers:
                    raise instruction.error(f"uses %{id}, which is not defined before it")
            elif letter == "y":
                if source.op not in grammar.TYPES:
                    raise instruction.error(f"takes %{id} for a type")
            elif not source.type or source.op == Opcode.Function:
                raise instruction.error(f"takes %{id} for a value")
            elif self._owner.get(id, owner) != owner:
                raise instruction.error(f"uses %{id} of another function")
        if result := instruction.result:
            if result in defined:
                raise instruction.error(f"defines %{result} a second time")
            if result >= self.header[3]:
                raise instruction.error(f"defines %{result}, which is past the header's bound")
            defined[result] = instruction
            if owner:
                self._owner[result] = owner

    def _note(self, instruction: Instruction) -> None:
        op, words = instruction.op, instruction.words
        if op == Opcode.Capability:
            self.capabilities.add(words[0])
        elif op == Opcode.EntryPoint:
            self.entries.append(instruction)
        elif op in (Opcode.ExecutionMode, Opcode.ExecutionModeId):
            self.modes.setdefault(words[0], []).append(instruction)
        elif op == Opcode.Source:
            self.is_from_hlsl |= words[0] in _HLSL_AND_SLANG
        elif op == Opcode.Name:
            self.names[words[0], WHOLE] = instruction.text
        elif op == Opcode.MemberName:
            self.names[words[0], words[1]] = instruction.text
        elif op == Opcode.Decorate:
            self._decorate(instruction, WHOLE, words[1:])
        elif op == Opcode.MemberDecorate:
            self._decorate(instruction, words[1], words[2:])
        elif op in (Opcode.GroupDecorate, Opcode.GroupMemberDecorate):
            members = [WHOLE] * len(words) if op == Opcode.GroupDecorate else words[2::2]
            for target in zip(instruction.ids()[1:], members, strict=False):
                self._decorations.setdefault(target, {}).update(self.decorations(words[0]))
        elif op == Opcode.TypeForwardPointer:
            self.forward_pointers.add(words[0])
        elif op == Opcode.Variable:
            if words[2] == Storage.Function:
                raise instruction.error("declares a local variable outside a function")
            self.variables[instruction.result] = instruction

    def _decorate(self, instruction: Instruction, member: int, words: tuple[int, ...]) -> None:
        kind, *values = words
        if kind in _KEPT:
            if len(values) != (kind in _WITH_NUMBER):
                raise instruction.error("has the wrong number of operands")
            found = self._decorations.setdefault((instruction.words[0], member), {})
            if found.setdefault(kind, sum(values)) != sum(values):
                raise instruction.error(f"gives a second, different {Decoration(kind).name}")

    def _read_function(self, head: Instruction, instructions: Iterator[Instruction]) -> None:
        function = self.functions[head.result] = Function(head)
        blocks = 0
        in_block = False
        previous: int = Opcode.Function  # the last instruction that is not debug information
        for instruction in instructions:
            op = instruction.op
            self._define(instruction, head.result)
            function.body.append(instruction)
            function.variables.update(id for _, id in instruction.uses if id in self.variables)
            if op in _NO_CODE or self.is_non_semantic(instruction):
                continue
            if op == Opcode.FunctionParameter:
                fits = not blocks
            elif op == Opcode.Label:
                fits = not in_block
                blocks += 1
                in_block = True
            elif op == Opcode.FunctionEnd:
                if in_block or not blocks:
                    raise instruction.error("ends a function that is not complete")
                return
            elif not in_block or op in grammar.SECTION or op == Opcode.Function:
                fits = False
            elif previous == Opcode.LoopMerge:
                fits = op in (Opcode.Branch, Opcode.BranchConditional)
            elif previous == Opcode.SelectionMerge:
                fits = op in (Opcode.Switch, Opcode.BranchConditional)
            elif op == Opcode.Variable:
                fits = blocks == 1 and instruction.words[2] == Storage.Function
            else:
                fits = op != Opcode.Phi or previous in (Opcode.Label, Opcode.Phi)
            if not fits:
                raise instruction.error("is out of place")
            if op in grammar.TERMINATORS:
                in_block = False
            function.calls.update(id for letter, id in instruction.uses if letter == "f")
            previous = op
        raise head.error("has no end")

    def _check_references(self) -> None:
        for instruction, letter, id, owner in self._later:
            source = self.defined.get(id)
            if source is None:
                raise instruction.error(f"refers to %{id}, which is never defined")
            if letter == "l" and (source.op != Opcode.Label or self._owner[id] != owner):
                raise instruction.error(f"takes %{id} for a block of its function")
            if owner and self._owner.get(id, owner) != owner:
                raise instruction.error(f"uses %{id} of another function")
        for id, member in (*self.names, *self._decorations):
            struct = self.defined[id]
            if member != WHOLE and (
                struct.op != Opcode.TypeStruct or member >= len(struct.words) - 1
            ):
                raise malformed(f"%{id} has no member {member} to name or decorate")
        for id in self.forward_pointers:
            pointer = self.defined[id]
            if (
                pointer.op != Opcode.TypePointer
                or pointer.words[1] != Storage.PhysicalStorageBuffer
            ):
                raise malformed(f"%{id} is declared ahead, but is not a device address")

    def _check_entries(self) -> None:
        models = [item for item in self.preamble if item.op == Opcode.MemoryModel]
        if len(models) != 1:
            raise malformed("it must have one OpMemoryModel")
        if capabilities.KERNEL in self.capabilities:
            raise UnsupportedError(
                "This SPIR-V module was made for OpenCL. Vulkan needs one with the Shader "
                "capability and a GLCompute entry point."
            )
        if not capabilities.fit_model(self.capabilities, *models[0].words):
            raise models[0].error("does not go with the module's capabilities")
        if not self.entries:
            raise malformed("it has no entry point")
        seen = set()
        for entry in self.entries:
            function, *interface = entry.ids()
            if function not in self.functions:
                raise entry.error("names no function")
            if any(id not in self.variables for id in interface):
                raise entry.error("lists something that is not a global variable")
            if not entry.text or "\ufffd" in entry.text:
                raise entry.error("has no readable name")
            if (entry.words[0], entry.text) in seen:
                raise entry.error(f"repeats the name {entry.text!r}")
            seen.add((entry.words[0], entry.text))
        entries = {entry.words[1] for entry in self.entries}
        if not self.modes.keys() <= entries:
            raise malformed("an execution mode belongs to no entry point")
        for function_ in self.functions.values():
            if any(id not in self.functions or id in entries for id in function_.calls):
                raise function_.head.error("calls an entry point, or what is not a function")

    def _refuse_recursion(self) -> None:
        callers = dict.fromkeys(self.functions, 0)
        for function in self.functions.values():
            for id in function.calls:
                callers[id] += 1
        free = [id for id, count in callers.items() if not count]
        for caller in free:
            for id in self.functions[caller].calls:
                callers[id] -= 1
                if not callers[id]:
                    free.append(id)
        if len(free) < len(callers):
            raise malformed("its functions are recursive, which Vulkan forbids")
