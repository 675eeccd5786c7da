"""Turns debugging entries into types with their layouts."""

import re
from dataclasses import replace
from typing import Literal

from aiogpu._languages.cuda.dwarf import Attribute, Entry, Tag
from aiogpu._languages.cuda.names import scoped_name
from aiogpu._languages.limits import MAX_TYPE_DEPTH, MAX_TYPE_MEMBERS
from aiogpu._languages.signature import StructMember, Type

REFERENCES = (Tag.REFERENCE, Tag.RVALUE_REFERENCE)
RECORDS = (Tag.STRUCT, Tag.CLASS, Tag.UNION)
_WRAPPERS = (Tag.TYPEDEF, Tag.CONST, Tag.VOLATILE, Tag.RESTRICT)
_KINDS = {2: "u", 4: "f", 5: "i", 6: "i", 7: "u", 8: "u", 16: "u"}  # by DWARF's encoding
_CODES = {"i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"}
_VECTOR = re.compile(
    r"(?:u?(?:char|short|int|long|longlong)|float|double)[1-4](?:_\d\da)?|__half2|__nv_bfloat162"
)
_COMPLEX = re.compile(r"cu(?:Float|Double)?Complex|complex<(?:float|double)>|_Z\w*7complexI[fd]E+")
_NUMBERS = re.compile(r"__nv_(?:bfloat16|fp\d\w*+)")  # of kinds that NumPy lacks
_HANDLES = {
    "cudaTextureObject_t": "a texture image",
    "CUtexObject": "a texture image",
    "cudaSurfaceObject_t": "a surface image",
    "CUsurfObject": "a surface image",
}
_UNNAMED = re.compile(r"Ut\d*+_E$")
_BASE_CLASS = "__b_"
_VOID = Type("opaque", "void", 0)


def layers(entry: Entry | None) -> list[Entry]:
    """A type's typedefs and qualifiers from the outside in, and then the type itself."""
    found: list[Entry] = []
    while entry is not None and entry not in found:
        found.append(entry)
        entry = entry.type if entry.tag in _WRAPPERS else None
    return found


def bare(entry: Entry | None) -> Entry:
    """Without typedefs and qualifiers."""
    return found[-1] if (found := layers(entry)) else Entry(0)


def is_const(entry: Entry | None) -> bool:
    """An array is as constant as its items."""
    for _ in range(MAX_TYPE_DEPTH):
        if any(layer.tag == Tag.CONST for layer in layers(entry)):
            return True
        if bare(entry).tag != Tag.ARRAY:
            break
        entry = bare(entry).type
    return False


def address_in(entry: Entry | None) -> str:
    """Which kind of address or handle a value is or holds, if any."""
    pending, seen = [entry], set()
    while pending:
        for layer in layers(pending.pop()):
            if layer in seen:
                break
            seen.add(layer)
            if layer.tag == Tag.TYPEDEF and layer.name in _HANDLES:
                return _HANDLES[layer.name]
            if layer.tag == Tag.POINTER:
                return "a pointer"
            if layer.tag in REFERENCES:
                return "a reference"
            if layer.tag == Tag.ARRAY:
                pending.append(layer.type)
            elif layer.tag in RECORDS:
                pending += [member.type for member in _parts(layer)]
    return ""


def spell(entry: Entry | None, depth: int = 0) -> str:
    """A type much as C++ writes it."""
    if entry is None or depth > MAX_TYPE_DEPTH:
        return "void"
    if entry.name:
        if entry.name.startswith("**128"):
            return "unsigned __int128" if "UNSIGNED" in entry.name else "__int128"
        if entry.name.startswith("_Z"):  # as in CUDA 12, or for a type with no name of its own
            parts = [] if _UNNAMED.search(entry.name) else scoped_name(entry.name)
            return parts[-1] if parts else "struct"
        return entry.name
    inner = spell(entry.type, depth + 1)
    if entry.tag == Tag.CONST:
        return f"{inner} const" if inner.endswith("*") else f"const {inner}"
    if entry.tag == Tag.ARRAY:
        return inner + "".join(f"[{count}]" for count in _counts(entry))
    marks = {Tag.POINTER: "*", Tag.FUNCTION_TYPE: "()", **dict.fromkeys(REFERENCES, "&")}
    return inner + next((mark for tag, mark in marks.items() if tag == entry.tag), "")


class Types:
    """Reads each type once. One that is too large or too odd to describe is opaque."""

    def __init__(self) -> None:
        self._known: dict[Entry, Type] = {}
        self._weights: dict[int, int] = {}  # members at every use, by the id of a type's `members`

    def read(self, entry: Entry | None, depth: int = 0) -> Type:
        if entry is None:
            return _VOID
        if entry not in self._known:
            self._known[entry] = self._named(entry, depth)
        return self._known[entry]

    def _named(self, entry: Entry, depth: int) -> Type:
        *outer, inner = layers(entry)
        kind = self.read(inner, depth) if outer else self._read(inner, depth)
        names = [layer.name for layer in (*outer, inner) if layer.name]
        if any(map(_COMPLEX.fullmatch, names)) and _is_pair(kind):
            kind = Type("opaque", kind.name, kind.size, f"c{kind.size}")
        alias = next((layer.name for layer in outer if layer.name), "")
        plain = not alias or alias.startswith("_Z") or kind is _VOID
        return kind if plain else replace(kind, name=alias)

    def _read(self, entry: Entry, depth: int) -> Type:
        size, name = entry.numbers.get(Attribute.SIZE, 0), spell(entry).removeprefix("const ")
        if name == "void" or entry.tag in _WRAPPERS:
            return _VOID
        if entry.tag == Tag.POINTER and bare(entry.type).tag != Tag.FUNCTION_TYPE:
            access: Literal["readonly", "writable"] = (
                "readonly" if is_const(entry.type) else "writable"
            )
            return Type("scalar", spell(entry), 8, "u8", address=access)
        if entry.tag == Tag.POINTER or entry.tag in REFERENCES:
            return Type("opaque", name, 8)
        code = ""
        if entry.tag == Tag.BASE:
            code = f"{_KINDS.get(entry.numbers.get(Attribute.ENCODING, 0))}{size}"
        elif entry.tag == Tag.ENUM:
            code = _enum_code(entry, size)
        elif name in ("__half", "__half_raw"):
            code = f"f{size}"
        if code in _CODES:
            return Type("scalar", name, size, code)
        if depth < MAX_TYPE_DEPTH and entry.tag == Tag.ARRAY:
            return _array(self.read(entry.type, depth + 1), _counts(entry))
        is_struct = entry.tag in (Tag.STRUCT, Tag.CLASS) and not _NUMBERS.fullmatch(name)
        if depth < MAX_TYPE_DEPTH and is_struct and (members := self._members(entry, size, depth)):
            item = members[0].type
            if _VECTOR.fullmatch(name) and _are_lanes(members):
                return Type("array", name, size, "", item, len(members), item.size)
            return Type("struct", name, size, members=members)
        return Type("opaque", name, size)

    def _members(self, entry: Entry, size: int, depth: int) -> tuple[StructMember, ...]:
        """Empty unless all of them can be told."""
        members: list[StructMember] = []
        for member in _parts(entry):
            offset = member.numbers.get(Attribute.OFFSET)
            if offset is None or Attribute.BIT_SIZE in member.numbers:
                return ()
            kind, parts = self.read(member.type, depth + 1), _parts(bare(member.type))
            if member.name and not member.name.startswith(_BASE_CLASS):
                members.append(StructMember(member.name, offset, kind))
            elif kind.kind == "struct":  # its members are reached as the outer struct's own
                members += [replace(each, offset=offset + each.offset) for each in kind.members]
            elif parts and parts[0].name and bare(member.type).tag == Tag.UNION:
                members.append(StructMember(parts[0].name, offset, replace(kind, name="union")))
            elif parts:
                return ()
        weight = sum(1 + self._weight(member.type) for member in members)
        if (
            weight > MAX_TYPE_MEMBERS
            or len({member.name for member in members}) < len(members)
            or not all(0 < each.type.size <= size - each.offset for each in members)
        ):
            return ()
        found = tuple(members)
        self._weights[id(found)] = weight
        return found

    def _weight(self, kind: Type) -> int:
        while kind.element is not None:
            kind = kind.element
        return self._weights[id(kind.members)] if kind.members else 0


def _parts(record: Entry) -> list[Entry]:
    """Its members and base classes. Some versions of NVRTC give a base as a member."""
    return [each for each in record.children if each.tag in (Tag.MEMBER, Tag.INHERITANCE)]


def _counts(array: Entry) -> list[int]:
    return [
        bounds.numbers.get(Attribute.COUNT, bounds.numbers.get(Attribute.UPPER_BOUND, -1) + 1)
        for bounds in array.all(Tag.SUBRANGE)
    ]


def _array(item: Type, counts: list[int]) -> Type:
    name, suffix = item.name, ""
    for count in reversed(counts):
        suffix = f"[{count}]{suffix}"
        if count <= 0 or not item.size:
            return Type("opaque", name + suffix, 0)
        item = Type("array", name + suffix, count * item.size, "", item, count, item.size)
    return item


def _enum_code(entry: Entry, size: int) -> str:
    """NVRTC does not say what an enum is based on, so its values have to tell."""
    values = [each.numbers.get(Attribute.VALUE, 0) for each in entry.all(Tag.ENUMERATOR)] or [0]
    unsigned = min(values) >= 0 and (size < 4 or max(values).bit_length() >= 8 * size)
    return f"{'u' if unsigned else 'i'}{size}"


def _are_lanes(members: tuple[StructMember, ...]) -> bool:
    item = members[0].type
    return all((m.type, m.offset) == (item, at * item.size) for at, m in enumerate(members))


def _is_pair(kind: Type) -> bool:
    items = [member.type for member in kind.members]
    if kind.element is not None and kind.count == 2:
        items = [kind.element] * 2
    wanted = f"f{kind.size // 2}"
    return kind.size in (8, 16) and [item.dtype for item in items] == [wanted, wanted]
