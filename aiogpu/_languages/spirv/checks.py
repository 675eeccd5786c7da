"""Type rules. Drivers trust a module, and crash or compute nothing where it breaks them.

This is not a whole validator: the rules of rarer instructions, and of how branches nest, are left
to the driver, which first meets the module in a worker process.
"""

from collections.abc import Callable, Sequence

from aiogpu._errors import BuildError, UnsupportedError
from aiogpu._languages.limits import MAX_TYPE_DEPTH
from aiogpu._languages.spirv import grammar, images
from aiogpu._languages.spirv.binary import Instruction
from aiogpu._languages.spirv.flow import check_flow
from aiogpu._languages.spirv.grammar import Opcode, Storage, opcodes
from aiogpu._languages.spirv.module import Function, SpirvModule

_SCALARS = (Opcode.TypeBool, Opcode.TypeInt, Opcode.TypeFloat)
_INT, _FLOAT, _BOOL = Opcode.TypeInt, Opcode.TypeFloat, Opcode.TypeBool

# Operations that work lane by lane: the kinds of their result and of their operands.
_LANEWISE = {
    op: kinds
    for ops, kinds in {
        "109 110": (_INT, _FLOAT),
        "111 112": (_FLOAT, _INT),
        "113 114 126 128 130 132 134 135 137-139 194-200 204 205": (_INT, _INT),
        "115 116 127 129 131 133 136 140 141": (_FLOAT, _FLOAT),
        "156 157 180-191": (_BOOL, _FLOAT),
        "164-168": (_BOOL, _BOOL),
        "170-179": (_BOOL, _INT),
    }.items()
    for op in opcodes(ops)
}
_ANY_WIDTH = opcodes("109-115 194-196 205")
_HALF_VECTORS = ((_FLOAT, 16, 2), (_FLOAT, 16, 4))
_OF_ANY_LENGTH = grammar.ARRAYS | grammar.COOPERATIVE_MATRICES
_ON_STORAGE_IMAGES = (Opcode.ImageRead, Opcode.ImageWrite, Opcode.ImageTexelPointer)
_OTHER_CONSTANT_OPERATIONS = opcodes("79 81 82 124 169")
# How many operands each instruction of GLSL.std.450 takes.
_GLSL_OPERANDS = {
    **dict.fromkeys(range(1, 82), 1),
    **dict.fromkeys(opcodes("25 26 35 37-42 48 51 53 67 68 71 77-80"), 2),
    **dict.fromkeys(opcodes("43-47 49 50 70 72 81"), 3),
}


def check(module: SpirvModule) -> None:
    checker = _Checker(module)
    for instruction in module.preamble:
        if instruction.op in grammar.TYPES:
            checker.check_type(instruction)
        else:
            checker.check(instruction)
    for function in module.functions.values():
        checker.check_function(function)
        check_flow(function)
    for entry in module.entries:
        kind = module.defined[module.functions[entry.words[1]].head.words[3]]
        if len(kind.words) != 2 or module.defined[kind.words[1]].op != Opcode.TypeVoid:
            raise entry.error("names a function that takes or returns something")


class _Checker:
    def __init__(self, module: SpirvModule) -> None:
        self.module = module
        self.defined = module.defined
        self.depth: dict[int, int] = {}
        self.returns = 0  # the return type of the function at hand
        self.rules: dict[int, Callable[[Instruction], bool]] = {
            **dict.fromkeys(_LANEWISE, self.lanewise),
            **dict.fromkeys(grammar.ATOMICS, self.atomic),
            **dict.fromkeys(opcodes("41 42 48 49"), lambda i: self.kind(i.type) == _BOOL),
            **dict.fromkeys(opcodes("43 50"), self.number),
            **dict.fromkeys(opcodes("44 51 80"), self.composite),
            **dict.fromkeys(opcodes("65 66"), self.access_chain),
            **dict.fromkeys(opcodes("224 225"), self.barrier),
            **dict.fromkeys(opcodes("3 8"), lambda i: self.names_only(i.ids(), Opcode.String)),
            **dict.fromkeys(
                opcodes("74 75"), lambda i: self.names_only(i.ids()[:1], Opcode.DecorationGroup)
            ),
            **dict.fromkeys(opcodes("142-146 148"), self.product),
            **dict.fromkeys(grammar.ON_IMAGES, self.on_image),
            **dict.fromkeys(grammar.REPLICATES, self.replicate),
            **dict.fromkeys(grammar.MATRIX_LENGTHS, lambda i: self.are_matrices(i.words[2])),
            **dict.fromkeys(opcodes("4457 5359"), lambda i: self.moves_matrix(i.words[2], i.type)),
            **dict.fromkeys(
                opcodes("4458 5360"), lambda i: self.moves_matrix(i.words[0], self.type(i.words[1]))
            ),
            **dict.fromkeys(
                opcodes("4459 5361"),
                lambda i: self.are_matrices(i.type, *map(self.type, i.words[2:5])),
            ),
            Opcode.ExecutionModeId: self.mode,
            Opcode.SpecConstantOp: self.constant_operation,
            Opcode.Variable: self.variable,
            Opcode.Load: lambda i: self.target(i.words[2]) == i.type,
            Opcode.Store: lambda i: self.target(i.words[0]) == self.type(i.words[1]),
            Opcode.ArrayLength: self.array_length,
            Opcode.FunctionCall: self.call,
            Opcode.ExtInst: self.extended,
            Opcode.VectorShuffle: self.shuffle,
            Opcode.CompositeExtract: lambda i: (
                self.walk(self.type(i.words[2]), i.words[3:]) == i.type
            ),
            Opcode.CompositeInsert: self.insert,
            Opcode.CopyObject: lambda i: self.type(i.words[2]) == i.type,
            Opcode.Select: self.select,
            Opcode.Phi: lambda i: all(self.type(id) == i.type for id in i.words[2::2]),
            Opcode.BranchConditional: lambda i: self.kind(self.type(i.words[0])) == _BOOL,
            Opcode.Switch: lambda i: self.kind(self.type(i.words[0])) == _INT,
            Opcode.Return: lambda i: self.kind(self.returns) == Opcode.TypeVoid,
            Opcode.ReturnValue: lambda i: self.type(i.words[0]) == self.returns,
        }

    def check(self, instruction: Instruction) -> None:
        rule = self.rules.get(instruction.op)
        if rule is not None and not rule(instruction):
            raise instruction.error("has operands that do not fit it")

    def check_function(self, function: Function) -> None:
        kind = self.defined[function.head.words[3]]
        self.returns = function.head.type
        takes = [item.type for item in function.body if item.op == Opcode.FunctionParameter]
        if kind.op != Opcode.TypeFunction or kind.words[1:] != (self.returns, *takes):
            raise function.head.error("does not match its type")
        for instruction in function.body:
            self.check(instruction)

    def check_type(self, type: Instruction) -> None:
        op, words = type.op, type.words
        parts = [id for letter, id in type.uses if letter == "y"]
        fits = True
        if op == _FLOAT and len(words) > 2:
            raise UnsupportedError(
                "The shader needs bfloat16 or float8, which aiogpu can't enable."
            )
        if op == _INT:
            fits = words[1] in (8, 16, 32, 64) and words[2] < 2
        elif op == _FLOAT:
            fits = words[1] in (16, 32, 64)
        elif op == Opcode.TypeVector:
            fits = self.kind(words[1]) in _SCALARS and 2 <= words[2] <= 4
        elif op == Opcode.TypeMatrix:
            kind, _, rows = self.lanes(words[1])
            fits = kind == _FLOAT and rows > 1 and 2 <= words[2] <= 4
        elif op in grammar.COOPERATIVE_MATRICES:
            fits = self.kind(words[1]) in (_INT, _FLOAT) and self.all_constant(type)
        elif op == Opcode.TypeImage:
            image = images.Image(*words[:8])
            fits = self.kind(image.texel) in (_INT, _FLOAT) and image.sampled in (1, 2)
            fits = fits and image.arrayed < 2 and image.format < len(images.FORMATS)
        elif op == Opcode.TypeSampledImage:
            fits = self.kind(words[1]) == Opcode.TypeImage
        elif op == Opcode.TypeStruct or op in grammar.ARRAYS:
            kinds = [self.kind(id) for id in parts]
            fits = Opcode.TypeVoid not in kinds and Opcode.TypeFunction not in kinds
            fits = fits and Opcode.TypeRuntimeArray not in (
                kinds[:-1] if op == Opcode.TypeStruct else kinds
            )
            if op == Opcode.TypeArray:
                length = self.defined[words[2]]
                fits = fits and length.op in grammar.CONSTANTS and self.kind(length.type) == _INT
        if not fits:
            raise type.error("is not a valid type")
        # A pointer starts anew: nothing follows one, and device addresses may form cycles.
        inner = [] if op == Opcode.TypePointer else [self.depth.get(id, 0) for id in parts]
        self.depth[type.result] = 1 + max(inner, default=0)
        if self.depth[type.result] > MAX_TYPE_DEPTH:
            raise BuildError(f"The shader nests types deeper than the limit of {MAX_TYPE_DEPTH}.")

    def type(self, value: int) -> int:
        return self.defined[value].type

    def kind(self, type: int) -> int:
        return self.defined[type].op if type else 0

    def target(self, pointer: int) -> int:
        """The type that a value points to, or 0."""
        type = self.defined[self.type(pointer)]
        return type.words[2] if type.op == Opcode.TypePointer else 0

    def lanes(self, id: int) -> tuple[int, int, int]:
        """The kind, width and count of a scalar's or a vector's components.

        A cooperative matrix has a count of 0.
        """
        type, count = self.defined[id], 1
        if type.op == Opcode.TypeVector:
            type, count = self.defined[type.words[1]], type.words[2]
        elif type.op in grammar.COOPERATIVE_MATRICES:
            type, count = self.defined[type.words[1]], 0
        return type.op, type.words[1] if type.op in (_INT, _FLOAT) else 0, count

    def walk(self, id: int, indices: Sequence[int | None]) -> int:
        """The type that the indices lead to, or 0. None is an index known only at run time."""
        for index in indices:
            type = self.defined[id]
            if type.op == Opcode.TypeStruct:
                if index is None or index >= len(type.words) - 1:
                    return 0
                id = type.words[1 + index]
            elif type.op in _OF_ANY_LENGTH or (
                type.op in (Opcode.TypeVector, Opcode.TypeMatrix) and (index or 0) < type.words[2]
            ):
                id = type.words[1]
            else:
                return 0
        return id

    def lanewise(self, instruction: Instruction) -> bool:
        gives, takes = _LANEWISE[instruction.op]
        kind, width, count = self.lanes(instruction.type)
        operands = [self.lanes(self.type(id)) for id in instruction.words[2:]]
        if kind != gives or any((k, n) != (takes, count) for k, _, n in operands):
            return False
        widths = {w for _, w, _ in operands} | ({width} if gives == takes else set())
        return len(widths) == 1 or instruction.op in _ANY_WIDTH

    def names_only(self, ids: Sequence[int], op: int) -> bool:
        return all(self.defined[id].op == op for id in ids)

    def product(self, instruction: Instruction) -> bool:
        """Vectors and matrices, multiplied by each other or by a scalar."""
        types = (instruction.type, *map(self.type, instruction.words[2:]))
        if instruction.op == Opcode.MatrixTimesScalar and self.are_matrices(types[0]):
            return types[1:] == (types[0], self.defined[types[0]].words[1])
        result, left, right = shapes = [self.shape(id) for id in types]
        if any(shape[:2] != (_FLOAT, result[1]) for shape in shapes):
            return False
        (rows, inner), (others, columns) = left[2:], right[2:]
        if instruction.op in (Opcode.VectorTimesScalar, Opcode.MatrixTimesScalar):
            return result == left and (others, columns) == (1, 1)
        if inner == 1:  # a vector on the left is a row
            return rows == others and result[2:] == (columns, 1)
        return inner == others and result[2:] == (rows, columns)

    def shape(self, id: int) -> tuple[int, int, int, int]:
        """As `lanes`, and then the number of columns."""
        type = self.defined[id]
        if type.op == Opcode.TypeMatrix:
            return (*self.lanes(type.words[1]), type.words[2])
        return (*self.lanes(id), 1)

    def number(self, constant: Instruction) -> bool:
        kind, width, count = self.lanes(constant.type)
        return kind in (_INT, _FLOAT) and count == 1 and len(constant.words) == 3 + (width > 32)

    def composite(self, instruction: Instruction) -> bool:
        type = self.defined[instruction.type]
        parts = [self.type(id) for id in instruction.words[2:]]
        if instruction.op != Opcode.CompositeConstruct and not self.all_constant(instruction):
            return False
        if type.op == Opcode.TypeStruct:
            return tuple(parts) == type.words[1:]
        if type.op == Opcode.TypeVector:  # compilers mix the signs of its parts, which does no harm
            lanes = [self.lanes(id) for id in parts]
            alike = all(part[:2] == self.lanes(type.result)[:2] for part in lanes)
            count = sum(part[2] for part in lanes)
            joins = instruction.op == Opcode.CompositeConstruct or count == len(parts)
            return alike and joins and count == type.words[2]
        if type.op == Opcode.TypeArray:
            length = self.defined[type.words[2]]
            count = length.words[2] if length.op == Opcode.Constant else len(parts)
        elif type.op == Opcode.TypeMatrix:
            count = type.words[2]
        elif type.op in grammar.COOPERATIVE_MATRICES:
            return list(map(self.lanes, parts)) == [self.lanes(type.words[1])]
        else:
            return False
        return len(parts) == count and all(id == type.words[1] for id in parts)

    def replicate(self, instruction: Instruction) -> bool:
        fits = self.walk(instruction.type, [0]) == self.type(instruction.words[2])
        return fits and (instruction.op not in grammar.CONSTANTS or self.all_constant(instruction))

    def are_matrices(self, *types: int) -> bool:
        return all(self.kind(type) in grammar.COOPERATIVE_MATRICES for type in types)

    def moves_matrix(self, pointer: int, matrix: int) -> bool:
        return bool(self.target(pointer)) and self.are_matrices(matrix)

    def mode(self, mode: Instruction) -> bool:
        if mode.words[1] != grammar.FAST_MATH_DEFAULT:
            return self.all_constant(mode)
        ops = [self.defined[id].op for id in mode.words[2:]]
        return len(ops) == 2 and ops[0] == _FLOAT and ops[1] in grammar.CONSTANTS

    def all_constant(self, instruction: Instruction) -> bool:
        kinds = (self.defined[id].op for id in instruction.ids()[1:])
        return all(op in grammar.CONSTANTS or op == Opcode.Undef for op in kinds)

    def constant_operation(self, instruction: Instruction) -> bool:
        type, result, op, *operands = instruction.words
        if op in grammar.MATRIX_LENGTHS:
            return self.are_matrices(*operands)
        if op not in _LANEWISE and op not in _OTHER_CONSTANT_OPERATIONS:
            return False
        inner = Instruction(op, (type, result, *operands), instruction.at)
        inner.decode()
        self.check(inner)
        return self.all_constant(instruction)

    def variable(self, variable: Instruction) -> bool:
        pointer = self.defined[variable.type]
        if pointer.op != Opcode.TypePointer or pointer.words[1] != variable.words[2]:
            return False
        if pointer.words[1] == Storage.PhysicalStorageBuffer:
            return False
        if self.kind(pointer.words[2]) in (Opcode.TypeVoid, Opcode.TypeFunction):
            return False
        return all(self.type(initial) == pointer.words[2] for initial in variable.words[3:])

    def access_chain(self, chain: Instruction) -> bool:
        base, result = self.module.type_of(chain.words[2]), self.defined[chain.type]
        if not base.op == result.op == Opcode.TypePointer or base.words[1] != result.words[1]:
            return False
        id = base.words[2]
        for index in (self.defined[operand] for operand in chain.words[3:]):
            if not id or self.kind(index.type) != _INT:
                return False
            # Only a member's index must be in range: elsewhere it may stand in dead code.
            member = self.kind(id) == Opcode.TypeStruct and index.op == Opcode.Constant
            id = self.walk(id, [index.words[2] if member else None])
        return id == result.words[2]

    def array_length(self, instruction: Instruction) -> bool:
        block = self.target(instruction.words[2])
        return bool(block) and (
            self.kind(self.walk(block, instruction.words[3:])) == Opcode.TypeRuntimeArray
        )

    def atomic(self, instruction: Instruction) -> bool:
        stores = instruction.op == Opcode.AtomicStore
        pointer, scope, semantics, *rest = instruction.words[0 if stores else 2 :]
        type = self.target(pointer)
        return (
            bool(type)
            and (self.kind(type) in (_INT, _FLOAT) or self.lanes(type) in _HALF_VECTORS)
            and (stores or instruction.type == type)
            and all(self.kind(self.type(id)) == _INT for id in (scope, semantics))
            and all(self.type(id) == type for id in rest[-1:])
        )

    def on_image(self, instruction: Instruction) -> bool:
        image = images.operand_of(self.module, instruction)
        return image is not None and (image.storage or instruction.op not in _ON_STORAGE_IMAGES)

    def barrier(self, instruction: Instruction) -> bool:
        operands = (self.defined[id] for id in instruction.words)
        return all(i.op in grammar.CONSTANTS and self.kind(i.type) == _INT for i in operands)

    def call(self, call: Instruction) -> bool:
        kind = self.defined[self.defined[call.words[2]].words[3]]
        given = [self.type(id) for id in call.words[3:]]
        if len(kind.words) != len(given) + 2 or kind.words[1] != call.type:
            return False
        # Before it is optimised, code from HLSL passes pointers of another storage class.
        return all(
            wanted == type or self.kind(type) == Opcode.TypePointer
            for wanted, type in zip(kind.words[2:], given, strict=True)
        )

    def extended(self, instruction: Instruction) -> bool:
        if self.defined[instruction.words[2]].text != "GLSL.std.450":
            return True
        return _GLSL_OPERANDS.get(instruction.words[3]) == len(instruction.words) - 4

    def shuffle(self, instruction: Instruction) -> bool:
        result = self.lanes(instruction.type)
        first, second = (self.lanes(self.type(id)) for id in instruction.words[2:4])
        picks = instruction.words[4:]
        return (
            result[:2] == first[:2] == second[:2]
            and min(result[2], first[2], second[2]) > 1
            and len(picks) == result[2]
            and all(pick < first[2] + second[2] or pick == 0xFFFFFFFF for pick in picks)
        )

    def insert(self, instruction: Instruction) -> bool:
        part, whole = (self.type(id) for id in instruction.words[2:4])
        return whole == instruction.type and self.walk(whole, instruction.words[4:]) == part

    def select(self, instruction: Instruction) -> bool:
        condition, yes, no = (self.type(id) for id in instruction.words[2:])
        kind, _, count = self.lanes(condition)
        fits = kind == _BOOL and count in (1, self.lanes(instruction.type)[2])
        return fits and yes == no == instruction.type
