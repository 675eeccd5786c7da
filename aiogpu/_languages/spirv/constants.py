"""Specialisation: the caller's values, and the constants that follow from them."""

import operator
import struct
from collections.abc import Callable, Mapping

from aiogpu._errors import ArgumentError, BuildError
from aiogpu._languages.spirv import grammar
from aiogpu._languages.spirv.binary import Instruction, malformed
from aiogpu._languages.spirv.grammar import Decoration, Opcode
from aiogpu._languages.spirv.module import SpirvModule
from aiogpu._languages.spirv.types import scalar_name

# A scalar's bits, the parts of a composite, or None where it is undefined or not worked out.
Value = int | tuple["Value", ...] | None

_SETTABLE = (Opcode.SpecConstantTrue, Opcode.SpecConstantFalse, Opcode.SpecConstant)
_MAX_COPY = 256  # parts of a composite that one operation may copy, to keep the time linear


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# By opcode. The first table reads its operands as unsigned, the second as signed.
_UNSIGNED: dict[int, Callable[..., int]] = {
    113: int,
    124: int,
    128: operator.add,
    130: operator.sub,
    132: operator.mul,
    134: operator.floordiv,
    137: operator.mod,
    164: operator.eq,
    165: operator.ne,
    166: operator.or_,
    167: operator.and_,
    168: operator.not_,
    170: operator.eq,
    171: operator.ne,
    172: operator.gt,
    174: operator.ge,
    176: operator.lt,
    178: operator.le,
    194: operator.rshift,
    196: lambda a, b: a << min(b, 64),
    197: operator.or_,
    198: operator.xor,
    199: operator.and_,
    200: operator.invert,
}
_SIGNED: dict[int, Callable[..., int]] = {
    114: int,
    126: operator.neg,
    135: _quotient,
    138: lambda a, b: a - b * _quotient(a, b),
    139: operator.mod,
    173: operator.gt,
    175: operator.ge,
    177: operator.lt,
    179: operator.le,
    195: operator.rshift,
}


class Constants:
    """Every constant of a module, after specialisation."""

    def __init__(self, module: SpirvModule, given: Mapping[str | int, bool | int | float]) -> None:
        self._module = module
        self._values: dict[int, Value] = {}
        self._settable: dict[int, list[Instruction]] = {}  # several may share one SpecId
        self._workgroup_size = 0
        self._sizes: dict[int, tuple[int, int, int]] = {}
        declared = [item for item in module.preamble if item.op in grammar.CONSTANTS]
        for constant in declared:
            decorations = module.decorations(constant.result)
            if Decoration.SpecId in decorations:
                if constant.op not in _SETTABLE:
                    raise constant.error("has a SpecId, but is no scalar specialisation constant")
                self._settable.setdefault(decorations[Decoration.SpecId], []).append(constant)
            if decorations.get(Decoration.BuiltIn) == grammar.WORKGROUP_SIZE:
                self._workgroup_size = constant.result
        self.packed = self._pack_all(given) if given else {}
        for constant in declared:
            self._values[constant.result] = self._evaluate(constant)

    def by_name(self) -> dict[str, int]:
        """The bits of each constant that the caller can set."""
        values = {
            name: self._values[self._settable[id][0].result] for name, id in self._names().items()
        }
        return {name: value for name, value in values.items() if isinstance(value, int)}

    def length(self, array: Instruction) -> int:
        return self._positive(array.words[2], self._values[array.words[2]], "An array's length")

    def local_size(self, entry: Instruction) -> tuple[int, int, int]:
        function = entry.words[1]
        if function not in self._sizes:
            self._sizes[function] = self._local_size(entry)
        return self._sizes[function]

    def _local_size(self, entry: Instruction) -> tuple[int, int, int]:
        what = f"The local size of kernel {entry.text!r}"
        sizes: list[int] = []
        for mode in self._module.modes.get(entry.words[1], ()):
            if mode.words[1] not in (grammar.LOCAL_SIZE, grammar.LOCAL_SIZE_ID):
                continue
            by_id = mode.words[1] == grammar.LOCAL_SIZE_ID
            if len(mode.words) != 5 or by_id != (mode.op == Opcode.ExecutionModeId):
                raise mode.error("does not give three sizes")
            if not self._workgroup_size:
                sizes = [
                    self._positive(word, self._values.get(word), what) if by_id else word
                    for word in mode.words[2:]
                ]
        # The built-in overrides the execution mode, for every entry point.
        if id := self._workgroup_size:
            value = self._values[id]
            if isinstance(value, tuple) and self._module.type_of(id).op == Opcode.TypeVector:
                sizes = [self._positive(id, part, what) for part in value]
        if len(sizes) != 3 or not all(sizes):
            raise malformed(f"kernel {entry.text!r} has no local size")
        return sizes[0], sizes[1], sizes[2]

    def _positive(self, id: int, value: Value, what: str) -> int:
        if id not in self._values or (type := self._scalar_type(id)).op != Opcode.TypeInt:
            raise malformed(f"%{id} is used as a size, but is not an integer constant")
        if isinstance(value, int):
            value = _signed(value, type.words[1]) if type.words[2] else value
            if value > 0:
                return value
        problem = f"{what} is {'undefined' if value is None else value}"
        cure = ""
        if sources := self._sources(id):
            cure = f" It follows from {', '.join(sources)}: pass another value in constants=."
        if self.packed:
            raise ArgumentError(f"{problem} with these constants; it must be at least 1.{cure}")
        raise BuildError(f"{problem}; it must be at least 1.{cure}")

    def _sources(self, id: int) -> list[str]:
        """The constants that the caller can set, and that this one is made from."""
        seen, pending = {id}, [id]
        while pending:
            constant = self._module.defined[pending.pop()]
            if constant.op in (Opcode.SpecConstantOp, Opcode.SpecConstantComposite):
                parts = (set(constant.ids()) & self._values.keys()) - seen
                seen |= parts
                pending += parts
        names = {id: name for name, id in reversed(self._names().items())}
        return [
            f"{names[id]} (id {id})" if id in names else f"the constant with id {id}"
            for id, items in sorted(self._settable.items())
            if any(item.result in seen for item in items)
        ]

    def _scalar_type(self, id: int) -> Instruction:
        type = self._module.type_of(id)
        return self._module.defined[type.words[1]] if type.op == Opcode.TypeVector else type

    def _width(self, id: int) -> int:
        type = self._scalar_type(id)
        return type.words[1] if type.op in (Opcode.TypeInt, Opcode.TypeFloat) else 1

    def _names(self) -> dict[str, int]:
        module = self._module
        ids = {item.result: id for id, items in self._settable.items() for item in items}
        names = {module.name(result): id for result, id in ids.items() if module.name(result)}
        # GLSL's `local_size_x_id` makes a constant with no name.
        sources = [mode for modes in module.modes.values() for mode in modes]
        sources = [mode for mode in sources if mode.words[1] == grammar.LOCAL_SIZE_ID]
        if self._workgroup_size:
            sources = [module.defined[self._workgroup_size]]
        if len(sources) == 1:
            for axis, result in zip("xyz", sources[0].words[2:], strict=False):
                if result in ids:
                    names.setdefault(f"local_size_{axis}", ids[result])
        return names

    def _pack_all(self, given: Mapping[str | int, bool | int | float]) -> dict[int, bytes]:
        names = self._names()
        packed: dict[int, bytes] = {}
        for key, value in given.items():
            id = names.get(key, -1) if isinstance(key, str) else key
            if isinstance(id, bool) or id not in self._settable:
                problem = f"The shader has no specialisation constant {key!r}."
                raise ArgumentError(f"{problem} {self._choices(names)}")
            if id in packed:
                raise ArgumentError(f"Specialisation constant {key!r} is given by two keys.")
            for constant in self._settable[id]:
                type = self._module.defined[constant.type]
                data = _pack(value, type)
                if data is None or packed.setdefault(id, data) != data:
                    raise ArgumentError(
                        f"{value!r} does not fit specialisation constant {key!r}, whose type is "
                        f"{scalar_name(type)}. {self._choices(names)}"
                    )
        return packed

    def _choices(self, names: Mapping[str, int]) -> str:
        named = {id: f"{name} " for name, id in reversed(list(names.items()))}
        choices = (
            f"{scalar_name(self._module.defined[items[0].type])} {named.get(id, '')}(id {id})"
            for id, items in sorted(self._settable.items())
        )
        return f"It has: {', '.join(choices)}." if self._settable else "It has none."

    def _evaluate(self, constant: Instruction) -> Value:
        op, words = constant.op, constant.words
        id = self._module.decorations(constant.result).get(Decoration.SpecId)
        if id is not None and id in self.packed:
            return int.from_bytes(self.packed[id], "little")
        if op in (Opcode.Constant, Opcode.SpecConstant):
            bits = sum(word << 32 * place for place, word in enumerate(words[2:]))
            return bits % (1 << self._width(constant.result))
        if op in (Opcode.ConstantComposite, Opcode.SpecConstantComposite):
            return tuple(self._values.get(part) for part in words[2:])
        if op == Opcode.ConstantNull:
            type = self._module.defined[constant.type]
            return (0,) * type.words[2] if type.op == Opcode.TypeVector else 0
        if op in grammar.REPLICATES:
            type, part = self._module.defined[constant.type], self._values.get(words[2])
            return (part,) * type.words[2] if type.op == Opcode.TypeVector else None
        if op == Opcode.SpecConstantOp:
            # How much of a matrix each work-item holds is known only to the driver.
            return None if words[2] in grammar.MATRIX_LENGTHS else self._operate(constant)
        return int(op in (Opcode.ConstantTrue, Opcode.SpecConstantTrue))

    def _operate(self, constant: Instruction) -> Value:
        op, ids = constant.words[2], constant.ids()[1:]
        operands = [self._values.get(id) for id in ids]
        numbers = constant.words[3 + len(ids) :]
        if op == Opcode.CompositeExtract:
            value = operands[0]
            for index in numbers:
                if isinstance(value, tuple):  # otherwise it is null or undefined, like its parts
                    value = value[index] if index < len(value) else None
            return value
        if op == Opcode.CompositeInsert:
            return _insert(operands[0], operands[1], numbers)
        if op == Opcode.Select and isinstance(operands[0], int):
            return operands[1] if operands[0] else operands[2]
        types = [self._module.type_of(id) for id in ids]
        lanes = [
            _lanes(value, type.words[2] if type.op == Opcode.TypeVector else 1)
            for value, type in zip(operands, types, strict=True)
        ]
        if op == Opcode.VectorShuffle:
            both = lanes[0] + lanes[1]
            return tuple(both[index] if index < len(both) else None for index in numbers)
        widths = [self._width(id) for id in (constant.result, *ids)]
        results = tuple(_apply(op, lane, widths) for lane in zip(*lanes, strict=False))
        vector = self._module.defined[constant.type].op == Opcode.TypeVector
        return results if vector else results[0]


def _lanes(value: Value, count: int) -> tuple[Value, ...]:
    return value if isinstance(value, tuple) and len(value) == count else (value,) * count


def _apply(op: int, operands: tuple[Value, ...], widths: list[int]) -> Value:
    numbers = [operand for operand in operands if isinstance(operand, int)]
    if len(numbers) < len(operands):
        return None
    if op == Opcode.Select:
        return numbers[1] if numbers[0] else numbers[2]
    function = _UNSIGNED.get(op) or _SIGNED.get(op)
    if function is None or (op == 124 and widths[0] != widths[1]):
        return None  # floating point, from which no size can follow
    if op in _SIGNED:
        numbers = list(map(_signed, numbers, widths[1:]))
    try:
        return int(function(*numbers)) % (1 << widths[0])
    except (ZeroDivisionError, ValueError):  # undefined, which matters only if a size needs it
        return None


def _insert(part: Value, whole: Value, indices: tuple[int, ...]) -> Value:
    if not indices:
        return part
    index = indices[0]
    if not isinstance(whole, tuple) or not index < len(whole) <= _MAX_COPY:
        return None
    return (*whole[:index], _insert(part, whole[index], indices[1:]), *whole[index + 1 :])


def _signed(bits: int, width: int) -> int:
    return bits - (1 << width) if bits >> (width - 1) else bits


def _pack(value: object, type: Instruction) -> bytes | None:
    """The bytes that Vulkan wants for a constant of this type, or None if it does not fit."""
    try:
        if type.op == Opcode.TypeFloat:
            return struct.pack({16: "<e", 32: "<f", 64: "<d"}[type.words[1]], value)
        if not isinstance(value, int):
            return None
        if type.op == Opcode.TypeBool:
            return struct.pack("<I", value) if value in (0, 1) else None
        return value.to_bytes(type.words[1] // 8, "little", signed=bool(type.words[2]))
    except (OverflowError, struct.error):
        return None
