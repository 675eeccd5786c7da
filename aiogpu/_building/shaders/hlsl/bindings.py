"""Gives each resource of an HLSL module a binding of its own, in the order of declaration.

Registers can't be bindings: t0, u0, b0 and s0 would be one, and a device has few sets for spaces.
"""

import struct
from collections.abc import Sequence

from aiogpu._languages.spirv import binary
from aiogpu._languages.spirv.binary import Instruction
from aiogpu._languages.spirv.grammar import Decoration, Opcode, Storage
from aiogpu._languages.spirv.kernels import SLANG_PARAMETERS

BOUND = (Storage.UniformConstant, Storage.Uniform, Storage.StorageBuffer)
_GLOBALS = "globalParams"
_PLACES = (Decoration.Binding, Decoration.DescriptorSet)
# What Slang and glslang call the parts of a buffer with a counter, and what they become.
_ENDINGS = {".elements": "", ".counter": "_counter", "@count": "_counter"}


def is_place(item: Instruction) -> bool:
    return item.op == Opcode.Decorate and item.words[1] in _PLACES


def all_are_bound(code: bytes) -> bool:
    """Slang gives no binding to the counter of a buffer if the next register is taken."""
    items = list(binary.split(binary.unpack(code)))
    return {item.words[0] for item in items if is_place(item)} >= _resources(items).keys()


def rebind(code: bytes, declared: Sequence[str]) -> bytes:
    """`declared` has the global names in their order. Other words among them do no harm."""
    words = binary.unpack(code)
    items = list(binary.split(words))
    if not (resources := _resources(items)):
        return code
    names, ranks = _names(items), {name: at for at, name in reversed(list(enumerate(declared)))}
    pointees = {item.words[0]: item.words[2] for item in items if item.op == Opcode.TypePointer}
    order = []
    for id, pointer in resources.items():
        name = (names.get(id) or names.get(pointees[pointer], "")).rpartition("::")[2]
        name = _GLOBALS if name == "$Global" else name
        ending = next((each for each in _ENDINGS if name.endswith(each)), "")
        stem, counter = name.removesuffix(ending), _ENDINGS.get(ending, "")
        # The rest are the parameters of entry points, which are in order already.
        parts = stem.removeprefix(f"{_GLOBALS}.").split(".")
        known = [] if parts[0] == SLANG_PARAMETERS else [ranks[p] for p in parts if p in ranks]
        rank = -1 if name == _GLOBALS else known[0] if known else len(declared)
        order.append((rank, bool(known and counter), id, stem + counter))
    order.sort(key=lambda row: row[:2])
    new_names, places = [], []
    numbers: dict[object, int] = {}
    old = {item.words[:2]: item.words[2] for item in items if is_place(item)}
    for _, _, id, name in order:
        # Slang declares a ByteAddressBuffer again for each type that it is accessed as.
        same = (names[id], *(old.get((id, each)) for each in _PLACES)) if names.get(id) else id
        binding = numbers.setdefault(same, len(numbers))
        new_names.append(Instruction(Opcode.Name, (id, *_string(name))))
        places.append(Instruction(Opcode.Decorate, (id, Decoration.DescriptorSet, 0)))
        places.append(Instruction(Opcode.Decorate, (id, Decoration.Binding, binding)))
    result: list[Instruction] = []
    for item in items:
        if item.op == Opcode.Name:
            result += new_names
            new_names = []
        elif item.op in (Opcode.Decorate, Opcode.MemberDecorate):
            result += places
            places = []
        if not is_place(item) and not (item.op == Opcode.Name and item.words[0] in resources):
            result.append(item)
    return binary.pack(words[:5], result)


def _resources(items: list[Instruction]) -> dict[int, int]:
    """The type of each."""
    variables = (item.words for item in items if item.op == Opcode.Variable)
    return {words[1]: words[0] for words in variables if words[2] in BOUND}


def _names(items: list[Instruction]) -> dict[int, str]:
    named = [item for item in items if item.op == Opcode.Name]
    for item in named:
        item.decode()
    return {item.words[0]: item.text for item in named}


def _string(text: str) -> tuple[int, ...]:
    data = text.encode()
    count = len(data) // 4 + 1
    return struct.unpack(f"<{count}I", data.ljust(4 * count, b"\0"))
