"""Makes one SPIR-V module of several that glslang compiled from one text.

It compiles one entry point at a time, and drops what that does not use. Users count all that they
declared, so the resources and specialisation constants come from a module of their own.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from aiogpu._building.shaders.hlsl.bindings import BOUND, is_place
from aiogpu._languages.spirv import binary
from aiogpu._languages.spirv.binary import Instruction
from aiogpu._languages.spirv.grammar import SHAPES, Opcode, Storage

_SHARED = (*BOUND, Storage.PushConstant)
_SETTABLE = (Opcode.SpecConstantTrue, Opcode.SpecConstantFalse, Opcode.SpecConstant)
_SETTINGS = (Opcode.Capability, Opcode.Extension, Opcode.MemoryModel)
_ENTRIES = (Opcode.EntryPoint, Opcode.ExecutionMode, Opcode.ExecutionModeId)
_NAMES = (Opcode.Name, Opcode.MemberName)
_DECORATIONS = (Opcode.Decorate, Opcode.MemberDecorate)
# The sections of a module, in their order. All else that is no function follows them.
_SECTIONS = (
    *([Opcode.Capability], [Opcode.Extension], [Opcode.ExtInstImport], [Opcode.MemoryModel]),
    *(_ENTRIES[:1], _ENTRIES[1:], [Opcode.String], [Opcode.Source], _NAMES, _DECORATIONS),
)
_SECTION_OF: dict[int, int] = {op: at for at, ops in enumerate(_SECTIONS) for op in ops}
_HLSL = 5


class _Word(int):
    """Knows its place, so that `Instruction.decode` tells where the ids are."""

    at: int


def merge(declarations: bytes, kernels: Sequence[bytes]) -> bytes:
    """The resources of the result have no bindings."""
    merged = _Merged()
    first = _Module(declarations, merged)
    for id, item in first.globals.items():
        if item.op in _SETTABLE or _is_shared(item):
            first.adopt(id)
    code = [item for kernel in kernels for item in _Module(kernel, merged).adopt_code()]
    merged.items.append(Instruction(Opcode.Source, (_HLSL, 500)))
    merged.items.sort(key=lambda item: _SECTION_OF.get(item.op, len(_SECTIONS)))
    return binary.pack((*first.header[:3], merged.bound, 0), [*merged.items, *code])


def _is_shared(item: Instruction) -> bool:
    return item.op == Opcode.Variable and item.words[2] in _SHARED


class _Merged:
    def __init__(self) -> None:
        self.items: list[Instruction] = []  # all but the functions
        self.ids: dict[object, int] = {}  # of what the modules have in common
        self.bound = 1


class _Module:
    def __init__(self, data: bytes, merged: _Merged) -> None:
        words = binary.unpack(data)
        self.header = words[:5]
        self.globals: dict[int, Instruction] = {}
        self._merged = merged
        self._ids: dict[int, int] = {}
        self._marks: dict[int, list[Instruction]] = defaultdict(list)  # names and decorations
        self._entries: list[Instruction] = []
        self._code: list[Instruction] = []
        for item in map(_decoded, binary.split(words)):
            if self._code or item.op == Opcode.Function:
                self._code.append(item)
            elif item.op in _SETTINGS and (item.op, item.words) not in merged.ids:
                merged.ids[item.op, item.words] = 0
                merged.items.append(item)
            elif item.op in _ENTRIES:
                self._entries.append(item)
            elif item.op in (*_NAMES, *_DECORATIONS) and not is_place(item):
                self._marks[item.words[0]].append(item)
            elif item.result:
                self.globals[item.result] = item

    def adopt_code(self) -> list[Instruction]:
        self._merged.items += [self._renumbered(item) for item in self._entries]
        return [self._renumbered(item) for item in self._code]

    def adopt(self, id: int) -> int:
        """What the id is in the merged module, which gets its declaration if it has none alike."""
        if id not in self._ids:
            merged, item = self._merged, self.globals.get(id)
            key = object() if item is None else self._key(item)
            if key in merged.ids:
                self._ids[id] = merged.ids[key]
            else:
                self._ids[id] = merged.ids[key] = merged.bound
                merged.bound += 1
                own = [*filter(None, [item]), *self._marks[id]]
                merged.items += [self._renumbered(each) for each in own]
        return self._ids[id]

    def _key(self, item: Instruction) -> object:
        marks = self._marks[item.result]
        if any(mark.op == Opcode.MemberName and mark.text.startswith("@") for mark in marks):
            # Buffers of one type share a block, which is named after the first that is used.
            marks = [mark for mark in marks if mark.op != Opcode.Name]
        words = self._words(item, item.ids())
        words[_place(item.result)] = 0
        is_own = item.op == Opcode.Variable and not _is_shared(item)
        notes = frozenset((mark.op, mark.words[1:]) for mark in marks)
        return object() if is_own else (item.op, tuple(words), notes)

    def _renumbered(self, item: Instruction) -> Instruction:
        ids = [*item.ids(), *filter(None, [item.result])]
        return Instruction(item.op, tuple(self._words(item, ids)))

    def _words(self, item: Instruction, ids: Iterable[int]) -> list[int]:
        words = list(item.words)
        for id in ids:
            words[_place(id)] = self.adopt(id)
        return words


def _decoded(item: Instruction) -> Instruction:
    if item.op not in SHAPES:
        raise item.error("is not for Vulkan")
    words = tuple(map(_Word, item.words))
    for at, word in enumerate(words):
        word.at = at
    item.words = words
    item.decode()
    return item


def _place(id: int) -> int:
    assert isinstance(id, _Word)
    return id.at
