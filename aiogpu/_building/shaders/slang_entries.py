"""Notes in Slang's SPIR-V which entry point declared each parameter.

Slang keeps the unused ones as variables, but lists with an entry point only those that it uses.
"""

import ctypes
from collections import deque
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p

from aiogpu._languages.spirv import binary
from aiogpu._languages.spirv.binary import Instruction
from aiogpu._languages.spirv.grammar import Opcode
from aiogpu._languages.spirv.kernels import SLANG_PARAMETERS

FUNCTIONS = {  # the result, then the arguments
    "spGetReflection": (c_void_p, c_void_p),
    "spReflection_GetParameterCount": (c_uint, c_void_p),
    "spReflection_GetParameterByIndex": (c_void_p, c_void_p, c_uint),
    "spReflection_getEntryPointCount": (c_size_t, c_void_p),
    "spReflection_getEntryPointByIndex": (c_void_p, c_void_p, c_size_t),
    "spReflectionEntryPoint_getName": (c_char_p, c_void_p),
    "spReflectionEntryPoint_hasDefaultConstantBuffer": (c_int, c_void_p),
    "spReflectionEntryPoint_getParameterCount": (c_uint, c_void_p),
    "spReflectionEntryPoint_getParameterByIndex": (c_void_p, c_void_p, c_uint),
    "spReflectionVariableLayout_GetVariable": (c_void_p, c_void_p),
    "spReflectionVariableLayout_GetTypeLayout": (c_void_p, c_void_p),
    "spReflectionTypeLayout_GetParameterCategory": (c_int, c_void_p),
    "spReflectionVariable_GetName": (c_char_p, c_void_p),
}
_UNBOUND = (0, 4, 8)  # the categories of built-ins, of other inputs and of plain values


def list_parameters(library: ctypes.CDLL, request: int, code: bytes) -> bytes:
    """The module, with all of each entry point's parameters in its interface list."""
    entries = _declared(library, request)
    if len(entries) < 2:
        return code
    words = binary.unpack(code)
    items = list(binary.split(words))
    for item in items:
        if item.op in (Opcode.Name, Opcode.EntryPoint):
            item.decode()
    names = {item.words[0]: item.text for item in items if item.op == Opcode.Name}
    ids = (item.words[1] for item in items if item.op == Opcode.Variable)
    # They come entry point by entry point: the block of its values, then its resources in order.
    queue = deque(id for id in ids if names.get(id, "").partition(".")[0] == SLANG_PARAMETERS)
    owned: dict[str, dict[str, int]] = {}
    for entry, declared in entries.items():
        own = owned[entry] = {}
        for name in declared:
            while queue and names[queue[0]] not in own and _is_part(names[queue[0]], name):
                own[names[queue[0]]] = queue[0]
                queue.popleft()
    for index, item in enumerate(items):
        if item.op == Opcode.EntryPoint:
            listed = set(item.ids())
            more = (id for id in owned.get(item.text, {}).values() if id not in listed)
            items[index] = Instruction(item.op, (*item.words, *more))
    return binary.pack(words[:5], items)


def global_names(library: ctypes.CDLL, request: int) -> list[str]:
    """Of the parameters that no entry point declared, in their order."""
    reflection = library.spGetReflection(request)
    return [
        _name(library, library.spReflection_GetParameterByIndex(reflection, index))
        for index in range(library.spReflection_GetParameterCount(reflection))
    ]


def _name(library: ctypes.CDLL, parameter: int) -> str:
    variable = library.spReflectionVariableLayout_GetVariable(parameter)
    return str((library.spReflectionVariable_GetName(variable) or b"").decode())


def _is_part(variable: str, parameter: str) -> bool:
    """A struct of resources becomes a variable for each."""
    return variable == parameter or ("." in parameter and variable.startswith(f"{parameter}."))


def _declared(library: ctypes.CDLL, request: int) -> dict[str, list[str]]:
    """For each entry point, what the names of its variables begin with."""
    reflection, entries = library.spGetReflection(request), {}
    for number in range(library.spReflection_getEntryPointCount(reflection)):
        entry = library.spReflection_getEntryPointByIndex(reflection, number)
        has_values = library.spReflectionEntryPoint_hasDefaultConstantBuffer(entry)
        names = [SLANG_PARAMETERS] if has_values else []
        for index in range(library.spReflectionEntryPoint_getParameterCount(entry)):
            parameter = library.spReflectionEntryPoint_getParameterByIndex(entry, index)
            layout = library.spReflectionVariableLayout_GetTypeLayout(parameter)
            if library.spReflectionTypeLayout_GetParameterCategory(layout) not in _UNBOUND:
                names.append(f"{SLANG_PARAMETERS}.{_name(library, parameter)}")
        entries[library.spReflectionEntryPoint_getName(entry).decode()] = names
    return entries
