"""Packs structured buffers as Direct3D does, with no padding for vectors. glslang can't."""

from aiogpu._languages.spirv import binary
from aiogpu._languages.spirv.binary import Instruction
from aiogpu._languages.spirv.grammar import Decoration, Opcode

_TYPES = range(Opcode.TypeInt, Opcode.TypeStruct + 1)


def repack(code: bytes) -> bytes:
    words = binary.unpack(code)
    items = list(binary.split(words))
    packer = _Packer(items)
    for at, item in enumerate(items):
        is_mark = item.op in (Opcode.Decorate, Opcode.MemberDecorate)
        if is_mark and (value := packer.values.get((item.op, *item.words[:-1]))) is not None:
            items[at] = Instruction(item.op, (*item.words[:-1], value))
    return binary.pack(words[:5], items)


class _Packer:
    def __init__(self, items: list[Instruction]) -> None:
        self.values: dict[tuple[int, ...], int] = {}  # by all of a decoration but its last word
        self._types = {item.words[0]: item for item in items if item.op in _TYPES}
        constants = (Opcode.Constant, Opcode.SpecConstant)
        self._numbers = {item.words[1]: item.words[2] for item in items if item.op in constants}
        self._marks = {item.words for item in items if item.op == Opcode.MemberDecorate}
        self._known: dict[int, tuple[int, int]] = {}
        for id, item in self._types.items():
            members = map(self._types.get, item.words[1:] if item.op == Opcode.TypeStruct else ())
            if [each and each.op for each in members] == [Opcode.TypeRuntimeArray]:
                self._measure(id)

    def _measure(self, id: int) -> tuple[int, int]:
        """The size and alignment of a type, which is laid out on the way."""
        if id not in self._known:
            item = self._types[id]
            if item.op in (Opcode.TypeInt, Opcode.TypeFloat):
                size = alignment = item.words[1] // 8
            elif item.op == Opcode.TypeStruct:
                size, alignment = self._struct(item)
            else:
                size, alignment = self._measure(item.words[1])
                if item.op in (Opcode.TypeVector, Opcode.TypeMatrix):
                    size *= item.words[2]
                else:
                    self.values[Opcode.Decorate, id, Decoration.ArrayStride] = size
                    size *= self._numbers.get(item.words[2], 1) if item.words[2:] else 0
            self._known[id] = size, alignment
        return self._known[id]

    def _struct(self, item: Instruction) -> tuple[int, int]:
        id, end, widest = item.words[0], 0, 1
        for index, member in enumerate(item.words[1:]):
            size, alignment = self._measure(member)
            end += -end % alignment
            self.values[Opcode.MemberDecorate, id, index, Decoration.Offset] = end
            end, widest = end + size, max(widest, alignment)
            inner = self._types[member]
            while inner.op in (Opcode.TypeArray, Opcode.TypeRuntimeArray):
                inner = self._types[inner.words[1]]
            if inner.op == Opcode.TypeMatrix:
                by_rows = (id, index, Decoration.RowMajor) in self._marks
                stride = inner.words[2] * alignment if by_rows else self._measure(inner.words[1])[0]
                self.values[Opcode.MemberDecorate, id, index, Decoration.MatrixStride] = stride
        return end + -end % widest, widest
