"""Names the block of each `ByteAddressBuffer` in Slang's SPIR-V as DXC does, for the reader.

Slang makes it a structured buffer of whatever is loaded from it, so only reflection can tell.
"""

import ctypes
from collections.abc import Iterator
from ctypes import c_int, c_uint, c_void_p

from aiogpu._languages.spirv import binary, grammar
from aiogpu._languages.spirv.binary import Instruction
from aiogpu._languages.spirv.grammar import Opcode
from aiogpu._languages.spirv.kernels import SLANG_PARAMETERS

FUNCTIONS = {  # the result, then the arguments
    "spReflectionVariable_GetType": (c_void_p, c_void_p),
    "spReflectionType_GetKind": (c_int, c_void_p),
    "spReflectionType_GetElementType": (c_void_p, c_void_p),
    "spReflectionType_GetFieldCount": (c_uint, c_void_p),
    "spReflectionType_GetFieldByIndex": (c_void_p, c_void_p, c_uint),
    "spReflectionType_GetResourceShape": (c_int, c_void_p),
}
_STRUCT, _RESOURCE = 1, 7  # kinds of types
_WRAPPERS = (2, 6, 11)  # and those of an array, a ConstantBuffer and a ParameterBlock
_RAW_SHAPE = 7
_BLOCK = binary.string("type.ByteAddressBuffer")


def mark(library: ctypes.CDLL, request: int, code: bytes) -> bytes:
    if not (raw := set(_declared(library, library.spGetReflection(request)))):
        return code
    words = binary.unpack(code)
    items = list(binary.split(words))
    variables = {item.words[1]: item.words[0] for item in items if item.op == Opcode.Variable}
    inside = {item.words[0]: item.words[2] for item in items if item.op == Opcode.TypePointer}
    inside |= {item.words[0]: item.words[1] for item in items if item.op in grammar.ARRAYS}
    blocks = set()
    for item in items:
        if item.op == Opcode.Name and (type := variables.get(item.words[0])):
            item.decode()
            if item.text.rpartition("::")[2].removeprefix("globalParams.") in raw:
                while type in inside:
                    type = inside[type]
                blocks.add(type)
    for index, item in enumerate(items):
        if item.op == Opcode.Name and item.words[0] in blocks:
            items[index] = Instruction(item.op, (item.words[0], *_BLOCK))
    return binary.pack(words[:5], items)


def _declared(library: ctypes.CDLL, reflection: int) -> Iterator[str]:
    variable_of = library.spReflectionVariableLayout_GetVariable
    for index in range(library.spReflection_GetParameterCount(reflection)):
        parameter = library.spReflection_GetParameterByIndex(reflection, index)
        yield from _within(library, variable_of(parameter), "")
    for number in range(library.spReflection_getEntryPointCount(reflection)):
        entry = library.spReflection_getEntryPointByIndex(reflection, number)
        for index in range(library.spReflectionEntryPoint_getParameterCount(entry)):
            parameter = library.spReflectionEntryPoint_getParameterByIndex(entry, index)
            yield from _within(library, variable_of(parameter), f"{SLANG_PARAMETERS}.")


def _within(library: ctypes.CDLL, variable: int, prefix: str) -> Iterator[str]:
    name = prefix + (library.spReflectionVariable_GetName(variable) or b"").decode()
    type = library.spReflectionVariable_GetType(variable)
    while (kind := library.spReflectionType_GetKind(type)) in _WRAPPERS:
        type = library.spReflectionType_GetElementType(type)
    if kind == _RESOURCE and library.spReflectionType_GetResourceShape(type) == _RAW_SHAPE:
        yield name
    elif kind == _STRUCT:
        for index in range(library.spReflectionType_GetFieldCount(type)):
            field = library.spReflectionType_GetFieldByIndex(type, index)
            yield from _within(library, field, f"{name}.")
