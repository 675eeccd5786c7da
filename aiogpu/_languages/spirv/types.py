"""Names and memory layouts of a module's types."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

from aiogpu._errors import BuildError
from aiogpu._languages.limits import MAX_TYPE_MEMBERS
from aiogpu._languages.signature import StructMember, Type
from aiogpu._languages.spirv import grammar
from aiogpu._languages.spirv.binary import Instruction
from aiogpu._languages.spirv.grammar import Decoration, Opcode, Storage
from aiogpu._languages.spirv.module import SpirvModule

MAX_NAME = 255

_NAMES = {"f4": "float", "f8": "double", "i4": "int", "u4": "uint"}
_PREFIXES = {"f4": "", "f8": "d", "i4": "i", "u4": "u"}
_SLANG_LAYOUT = re.compile(r"_(std140|std430|natural|scalar|c)$")
_SLANG_WRAPPERS = ("_Array_", "_MatrixStorage_")


def _dtype(type: Instruction) -> str:
    kind = "f" if type.op == Opcode.TypeFloat else "ui"[type.words[2]]
    return f"{kind}{type.words[1] // 8}"


def scalar_name(type: Instruction) -> str:
    if type.op == Opcode.TypeBool:
        return "bool"
    dtype = _dtype(type)
    return _NAMES.get(dtype) or f"{_NAMES[dtype[0] + '4']}{type.words[1]}_t"


def _prefix(dtype: str) -> str:
    return _PREFIXES.get(dtype, f"{dtype[0]}{int(dtype[1]) * 8}")


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def unique(name: str, taken: dict[str, int]) -> str:
    """`name`, or else `name_2`, `name_3`, ..., noted in `taken`."""
    free = name = name[:MAX_NAME]
    while free in taken:
        taken[name] += 1
        free = f"{name}_{taken[name]}"
    taken[free] = 1
    return free


@dataclass(frozen=True)
class Layout:
    type: Type
    end: int  # where its last byte ends: the size without trailing padding
    scalar_alignment: int
    alignment: int  # by the standard rules for its kind of block
    standard: bool = True  # False if only a device with scalar block layout takes it
    nodes: int = 1
    is_vector: bool = False


class Layouts:
    """Lays out the types in blocks, each once."""

    def __init__(self, module: SpirvModule, length: Callable[[Instruction], int]) -> None:
        self._module = module
        self._length = length
        self._known: dict[tuple[int, bool, int, bool], Layout] = {}
        self._packed: dict[int, int] = {}
        self._readonly: dict[int, bool] = {}

    def of(self, id: int, uniform: bool, matrix_stride: int = 0, row_major: bool = False) -> Layout:
        """A matrix's layout is given by the member that holds it, so it is handed down."""
        type = self._module.defined[id]
        if type.op != Opcode.TypeMatrix and type.op not in grammar.ARRAYS:
            matrix_stride, row_major = 0, False
        key = (id, uniform, matrix_stride, row_major)
        if key not in self._known:
            if type.op in (Opcode.TypeInt, Opcode.TypeFloat):
                size = type.words[1] // 8
                scalar = Type("scalar", scalar_name(type), size, _dtype(type))
                layout = Layout(scalar, size, size, size)
            elif type.op == Opcode.TypeVector:
                layout = self._vector(type)
            elif type.op == Opcode.TypeMatrix:
                layout = self._matrix(type, uniform, matrix_stride, row_major)
            elif type.op in grammar.ARRAYS:
                layout = self._array(type, self.of(type.words[1], *key[1:]), uniform)
            elif type.op == Opcode.TypeStruct:
                layout = self._struct(type, uniform)
            elif type.op == Opcode.TypePointer and type.words[1] == Storage.PhysicalStorageBuffer:
                layout = Layout(self._address(self._module.defined[type.words[2]]), 8, 8, 8)
            else:
                raise type.error("is in a block, where it has no layout")
            # Types share parts, so a few lines can stand for a tree too large to write out.
            if layout.nodes > MAX_TYPE_MEMBERS:
                raise BuildError(
                    f"A type in the shader has more parts than the limit of {MAX_TYPE_MEMBERS:,}."
                )
            self._known[key] = layout
        return self._known[key]

    def packed_size(self, id: int) -> int:
        """The size with no padding: the least that any driver needs for a shared variable."""
        if id not in self._packed:
            type = self._module.defined[id]
            if type.op in (Opcode.TypeInt, Opcode.TypeFloat):
                size = type.words[1] // 8
            elif type.op in (Opcode.TypeVector, Opcode.TypeMatrix):
                size = type.words[2] * self.packed_size(type.words[1])
            elif type.op == Opcode.TypeArray:
                size = self._length(type) * self.packed_size(type.words[1])
            elif type.op == Opcode.TypeStruct:
                size = sum(map(self.packed_size, type.words[1:]))
            elif type.op == Opcode.TypePointer:
                size = 8
            else:
                size = 4  # Vulkan counts a bool as 32 bits
            self._packed[id] = size
        return self._packed[id]

    def is_readonly(self, block: Instruction) -> bool:
        if block.result not in self._readonly:
            marks = (self._module.decorations(block.result, i) for i in range(len(block.words) - 1))
            self._readonly[block.result] = all(Decoration.NonWritable in each for each in marks)
        return self._readonly[block.result]

    def _address(self, target: Instruction) -> Type:
        """Only the name of what it leads to is looked at, since that may lead back here."""
        module, name = self._module, "void*"
        is_struct = target.op == Opcode.TypeStruct
        if is_struct:
            name = _SLANG_LAYOUT.sub("", module.name(target.result)[:MAX_NAME]) or "struct"
            # In GLSL, a block's name stands for the reference to it.
            name += "*" * (Decoration.Block not in module.decorations(target.result))
        elif target.op in (Opcode.TypeInt, Opcode.TypeFloat, Opcode.TypeVector):
            name = f"{self.of(target.result, False).type.name}*"
        readonly = is_struct and len(target.words) > 1 and self.is_readonly(target)
        return Type("scalar", name, 8, "u8", address="readonly" if readonly else "writable")

    def _vector(self, type: Instruction) -> Layout:
        scalar, count = self.of(type.words[1], False).type, type.words[2]
        name, size = f"{_prefix(scalar.dtype)}vec{count}", count * scalar.size
        vector = Type("array", name, size, element=scalar, count=count, stride=scalar.size)
        alignment = _round_up(count, 2) * scalar.size
        return Layout(vector, size, scalar.size, alignment, nodes=2, is_vector=True)

    def _matrix(self, type: Instruction, uniform: bool, stride: int, row_major: bool) -> Layout:
        column, columns = self.of(type.words[1], False).type, type.words[2]
        assert column.element is not None
        rows, width = column.count, column.element.size
        lines, across = (rows, columns) if row_major else (columns, rows)
        if stride < across * width or stride % width:
            raise type.error("is in a block with a missing or impossible MatrixStride")
        name = f"{_prefix(column.element.dtype)}mat{columns}" + f"x{rows}" * (rows != columns)
        if row_major:
            column = replace(column, size=(rows - 1) * stride + width, stride=stride)
        step = width if row_major else stride
        matrix = Type("array", name, lines * stride, element=column, count=columns, stride=step)
        alignment = max(_round_up(across, 2) * width, 16 * uniform)
        end = (lines - 1) * stride + across * width
        return Layout(matrix, end, width, alignment, stride % alignment == 0, nodes=3)

    def _array(self, type: Instruction, item: Layout, uniform: bool) -> Layout:
        count = self._length(type) if type.op == Opcode.TypeArray else 0
        stride = self._module.decorations(type.result).get(Decoration.ArrayStride, 0)
        if stride < max(item.end, 1) or stride % item.scalar_alignment:
            raise type.error("is in a block with a missing or impossible ArrayStride")
        element = replace(item.type, size=stride) if item.type.kind == "struct" else item.type
        base, bracket, inner = element.name.partition("[")
        name = f"{base}[{count or ''}]{bracket}{inner}"
        array = Type("array", name, count * stride, element=element, count=count, stride=stride)
        alignment = max(item.alignment, 16 * uniform)
        standard = item.standard and stride % alignment == 0
        end = (count - 1) * stride + item.end if count else 0
        return Layout(array, end, item.scalar_alignment, alignment, standard, item.nodes + 1)

    def _struct(self, type: Instruction, uniform: bool) -> Layout:
        module, taken = self._module, dict[str, int]()
        members: list[StructMember] = []
        placed: list[tuple[int, Layout]] = []
        for index, id in enumerate(type.words[1:]):
            marks = module.decorations(type.result, index)
            matrix = marks.get(Decoration.MatrixStride, 0), Decoration.RowMajor in marks
            layout, offset = self.of(id, uniform, *matrix), marks.get(Decoration.Offset)
            if offset is None or offset % layout.scalar_alignment:
                raise type.error(f"is in a block with a missing or misaligned Offset {index}")
            name = unique(module.name(type.result, index) or f"member{index}", taken)
            members.append(StructMember(name, offset, layout.type))
            placed.append((offset, layout))
        placed.sort(key=lambda pair: pair[0])
        standard = all(_is_standard(*pair) for pair in placed)
        for (offset, layout), (following, _) in pairwise(placed):
            if following < offset + layout.end:
                raise self._overlap(type)
            if layout.type.kind != "scalar" and not layout.is_vector:
                standard &= following >= _round_up(offset + layout.end, layout.alignment)
        name = module.name(type.result)[:MAX_NAME]
        if name.startswith(_SLANG_WRAPPERS) and [member.offset for member in members] == [0]:
            return placed[0][1]  # Slang's own box around an array; the user wrote the array
        layouts = [layout for _, layout in placed]
        size = max((member.offset + member.type.size for member in members), default=0)
        name = f"struct {_SLANG_LAYOUT.sub('', name)}".strip()
        return Layout(
            Type("struct", name, size, members=tuple(members)),
            end=max((offset + layout.end for offset, layout in placed), default=0),
            scalar_alignment=max((layout.scalar_alignment for layout in layouts), default=1),
            alignment=max([1, 16 * uniform, *(layout.alignment for layout in layouts)]),
            standard=standard,
            nodes=1 + sum(layout.nodes for layout in layouts),
        )

    def _overlap(self, struct: Instruction) -> BuildError:
        module = self._module
        arrays = [item for item in module.preamble if item.op == Opcode.TypeArray]
        if all(module.defined[item.words[2]].op == Opcode.Constant for item in arrays):
            return struct.error("has members that overlap")
        return BuildError(
            f"The members of {module.name(struct.result) or 'a block'} overlap. An array that a "
            "specialisation constant makes longer does not move what follows it: put it last, or "
            "size it with a define."
        )


def _is_standard(offset: int, layout: Layout) -> bool:
    if not layout.is_vector:
        return layout.standard and offset % layout.alignment == 0
    # Since Vulkan 1.1 a vector may lie anywhere that does not straddle 16 bytes needlessly.
    return offset % 16 == 0 or offset % 16 + layout.end <= 16
