"""The numbers of SPIR-V, and the operands of each instruction that a Vulkan shader may hold."""

from enum import IntEnum

MAGIC = 0x07230203
GL_COMPUTE = 5  # execution model
LOCAL_SIZE, LOCAL_SIZE_ID, FAST_MATH_DEFAULT = 17, 38, 6028  # execution modes
WORKGROUP_SIZE = 25  # built-in


class Opcode(IntEnum):
    Nop = 0
    Undef = 1
    Source = 3
    Name = 5
    MemberName = 6
    String = 7
    Line = 8
    Extension = 10
    ExtInstImport = 11
    ExtInst = 12
    MemoryModel = 14
    EntryPoint = 15
    ExecutionMode = 16
    Capability = 17
    TypeVoid = 19
    TypeBool = 20
    TypeInt = 21
    TypeFloat = 22
    TypeVector = 23
    TypeMatrix = 24
    TypeImage = 25
    TypeSampler = 26
    TypeSampledImage = 27
    TypeArray = 28
    TypeRuntimeArray = 29
    TypeStruct = 30
    TypePointer = 32
    TypeFunction = 33
    TypeForwardPointer = 39
    ConstantTrue = 41
    ConstantFalse = 42
    Constant = 43
    ConstantComposite = 44
    ConstantNull = 46
    SpecConstantTrue = 48
    SpecConstantFalse = 49
    SpecConstant = 50
    SpecConstantComposite = 51
    SpecConstantOp = 52
    Function = 54
    FunctionParameter = 55
    FunctionEnd = 56
    FunctionCall = 57
    Variable = 59
    ImageTexelPointer = 60
    Load = 61
    Store = 62
    CopyMemory = 63
    AccessChain = 65
    InBoundsAccessChain = 66
    ArrayLength = 68
    Decorate = 71
    MemberDecorate = 72
    DecorationGroup = 73
    GroupDecorate = 74
    GroupMemberDecorate = 75
    VectorShuffle = 79
    CompositeConstruct = 80
    CompositeExtract = 81
    CompositeInsert = 82
    CopyObject = 83
    SampledImage = 86
    ImageGather = 96
    ImageRead = 98
    ImageWrite = 99
    UConvert = 113
    SConvert = 114
    VectorTimesScalar = 142
    MatrixTimesScalar = 143
    Select = 169
    AtomicLoad = 227
    AtomicStore = 228
    AtomicExchange = 229
    Phi = 245
    LoopMerge = 246
    SelectionMerge = 247
    Label = 248
    Branch = 249
    BranchConditional = 250
    Switch = 251
    Return = 253
    ReturnValue = 254
    NoLine = 317
    ExecutionModeId = 331
    DecorateId = 332
    CopyLogical = 400
    GroupNonUniformRotate = 4431
    ExtInstWithForwardRefs = 4433
    ReadClock = 5056
    DecorateString = 5632
    MemberDecorateString = 5633


class Storage(IntEnum):
    UniformConstant = 0
    Input = 1
    Uniform = 2
    Output = 3
    Workgroup = 4
    Private = 6
    Function = 7
    PushConstant = 9
    Image = 11
    StorageBuffer = 12
    PhysicalStorageBuffer = 5349


class Decoration(IntEnum):
    SpecId = 1
    Block = 2
    BufferBlock = 3
    RowMajor = 4
    ArrayStride = 6
    MatrixStride = 7
    BuiltIn = 11
    NonWritable = 24
    NonReadable = 25
    Binding = 33
    DescriptorSet = 34
    Offset = 35
    NonUniform = 5300


def opcodes(text: str) -> frozenset[int]:
    """Expand "1 4-6" to {1, 4, 5, 6}."""
    spans = (item.partition("-") for item in text.split())
    return frozenset(n for low, _, high in spans for n in range(int(low), int(high or low) + 1))


# One letter for each operand. After "|" they are optional, and "*" repeats the optional ones.
#   t  the result's type      r  the result            n  a number       s  a string
#   v  an earlier value       y  an earlier type       l  a label        a  any id, anywhere
#   m  a memory-access mask and what it calls for      c  a `switch` case, as wide as the selector
#   f  a function that it calls                        x  a tensor-addressing mask and its ids
_SHAPES = {
    "": "0 56 218 219 252 253 255 317 4416 5380",
    "s": "2 4 10 330",
    "n": "17",
    "nn": "14",
    "nn|as": "3",
    "as": "5",
    "ans": "6",
    "ann": "8",
    "nas|a*": "15",
    "an|n*": "16 71",
    "ann|n*": "72",
    "an|a*": "331 332",
    "ans|s*": "5632",
    "anns|s*": "5633",
    "an": "39",
    "a|a*": "74",
    "a|an*": "75",
    "r": "19 20 26 73 248",
    "rs": "7 11",
    "rnn": "21",
    "rn|n": "22",
    "ryn": "23 24",
    "rynnnnnn|n": "25",
    "ry": "27 29",
    "ryv": "28",
    "ryvvv": "5358",
    "ryvvvv": "4456",
    "rvv": "5370",
    "rvv|v*": "5371",
    "r|y*": "30",
    "rny": "32",
    "ry|y*": "33",
    "tr": "1 41 42 46 48 49 55 5372 5377 5381",
    "trn|n": "43 50",
    "trn|n*": "52",  # the rest is read by the shape of the operation that it names
    "tr|v*": "44 51 80",
    "tran|a*": "12 4433",
    "trny": "54",
    "trf|v*": "57",
    "trn|v": "59",
    "trv|m": "61",
    "vv|m": "62",
    "vv|mm": "63",
    "trv|v*": "65 66 5373-5375 5378 5379 5384",
    "trvv|v*": "67",
    "trvn": "68",
    "trv|n*": "81",
    "trvv|n*": "79 82",
    "trv": "83 84 100 104 106 107 109-117 120 124 126 127 154-157 168 200 204 205 207-215 316 "
    "333 400 4421 4422 4428-4430 4461-4463 5056 5110 5111 5293 5296 5390",
    "trvv": "77 86 103 105 128-152 164-167 170-191 194-199 334-336 338-340 343 344 401-403 "
    "4432 5376 5631",
    "trvvv": "60 78 169 202 203 227 232 233 337 341 345-348 365 366 5361",
    "trvvvv": "201 229 234-242 5614 5615 6035",
    "trvvvvvv": "230 5382",
    "trvvv|v": "4431",
    "trvnv": "342",
    "trvnv|v": "349-364",
    "trvv|n": "4450-4452",
    "trvvv|n": "4453-4455 4459",
    "try": "4460 5362",
    "trvv|vm": "4457",
    "vvv|vm": "4458",
    "trvvv|m": "5359",
    "vvvv|m": "5360",
    "trvnf": "5366",
    "trvvvmx": "5367",
    "vvvmx": "5368",
    "trvf|v*": "5369",
    "trvv|ii": "87 88 91 92 95 98 305 306 309 310 313 320",  # ii: an image mask and its values
    "trvvv|ii": "89 90 93 94 96 97 307 308 311 312 314 315",
    "vvv|ii": "99",
    "v": "220 221 254 5630",
    "vv": "225",
    "vvv": "224",
    "vvvv": "228",
    "tr|al*": "245",
    "lln|n*": "246",
    "ln": "247",
    "l": "249",
    "vll|nn": "250",
    "vl|cl*": "251",
}


def _split(shape: str) -> tuple[str, str, bool]:
    required, _, optional = shape.partition("|")
    return required, optional.rstrip("*"), optional.endswith("*")


# Opcode to its required operands, its optional ones, and whether those repeat.
SHAPES = {op: _split(shape) for shape, ops in _SHAPES.items() for op in opcodes(ops)}

TYPES = opcodes("19-30 32 33 4456 5358 5370 5371")
COOPERATIVE_MATRICES = opcodes("4456 5358")  # Khronos's type, and NVIDIA's
MATRIX_LENGTHS = opcodes("4460 5362")
CONSTANTS = opcodes("41-44 46 48-52 4461 4462")
REPLICATES = opcodes("4461-4463")  # they make a composite of equal parts
TERMINATORS = opcodes("249-255 4416")
ATOMICS = opcodes("227-230 232-242 5614 5615 6035")
ARRAYS = frozenset({Opcode.TypeArray, Opcode.TypeRuntimeArray})
CHAINS = frozenset({Opcode.AccessChain, Opcode.InBoundsAccessChain})
ON_IMAGES = opcodes("60 86-100 103-107 305-315 320")  # their first operand is one
ON_ONE_ID = opcodes("5 6 39 71 72 332 5632 5633")  # names and decorations
EXTENDED = frozenset({Opcode.ExtInst, Opcode.ExtInstWithForwardRefs})
ANNOTATIONS = opcodes("71-75 332 5632 5633")

# The sections of a module, in the order in which they must come.
_SECTIONS = (
    *map(opcodes, ("17", "10", "11", "14", "15", "16 331", "2-7 330")),
    ANNOTATIONS,
    TYPES | CONSTANTS | {Opcode.TypeForwardPointer},
)
SECTION = {op: place for place, ops in enumerate(_SECTIONS) for op in ops}
DECLARATIONS = len(_SECTIONS) - 1
# These may stand among the declarations as well as in a function.
ANYWHERE = EXTENDED | {Opcode.Nop, Opcode.Undef, Opcode.Line, Opcode.NoLine, Opcode.Variable}
