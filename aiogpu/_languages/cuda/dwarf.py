"""Reads the debugging entries that NVRTC writes into PTX, which are DWARF spelt as directives."""

import re
from dataclasses import dataclass, field
from enum import IntEnum

from aiogpu._errors import BuildError


class Tag(IntEnum):
    ARRAY = 0x01
    CLASS = 0x02
    ENUM = 0x04
    PARAMETER = 0x05
    MEMBER = 0x0D
    POINTER = 0x0F
    REFERENCE = 0x10
    STRUCT = 0x13
    FUNCTION_TYPE = 0x15
    TYPEDEF = 0x16
    UNION = 0x17
    INHERITANCE = 0x1C
    SUBRANGE = 0x21
    BASE = 0x24
    CONST = 0x26
    ENUMERATOR = 0x28
    FUNCTION = 0x2E
    VARIABLE = 0x34
    VOLATILE = 0x35
    RESTRICT = 0x37
    RVALUE_REFERENCE = 0x42


class Attribute(IntEnum):
    LOCATION = 0x02
    NAME = 0x03
    SIZE = 0x0B
    BIT_SIZE = 0x0D
    VALUE = 0x1C
    UPPER_BOUND = 0x2F
    COUNT = 0x37
    OFFSET = 0x38
    FILE = 0x3A
    ENCODING = 0x3E
    TYPE = 0x49
    LINKAGE_NAME = 0x6E
    OLD_LINKAGE_NAME = 0x2007


@dataclass(eq=False)
class Entry:
    tag: int
    numbers: dict[int, int] = field(default_factory=dict)
    texts: dict[int, str] = field(default_factory=dict)  # for a location: the symbol in it
    links: dict[int, "Entry"] = field(default_factory=dict)
    children: list["Entry"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.texts.get(Attribute.NAME, "")

    @property
    def type(self) -> "Entry | None":
        return self.links.get(Attribute.TYPE)

    def all(self, tag: Tag) -> list["Entry"]:
        return [child for child in self.children if child.tag == tag]


_DATA = re.compile(r"^[ \t]*+\.b(8|16|32|64)[ \t]++([^\n/]++)", re.M)
# DWARF's forms, and how many bytes the number or the block's length has. 0 is for LEB128.
_NUMBERS = {0x01: 8, 0x05: 2, 0x06: 4, 0x07: 8, 0x0B: 1, 0x0C: 1, 0x0F: 0, 0x17: 4}
_BLOCKS = {0x03: 2, 0x04: 4, 0x09: 0, 0x0A: 1, 0x18: 0}
_REFERENCES = {0x10: 4, 0x11: 1, 0x12: 2, 0x13: 4, 0x14: 8, 0x15: 0}
_STRING, _SIGNED, _PRESENT = 0x08, 0x0D, 0x19
_PLUS_CONSTANT = 0x23
_HEADER = 11  # of the one unit: its length, version, abbreviations and size of an address

_Abbreviation = tuple[int, bool, list[tuple[int, int]]]  # tag, has children, attributes and forms


class _Section:
    """The bytes of a section, with zeros for its symbols, and a place in them."""

    def __init__(self, ptx: str, name: str) -> None:
        self.at = 0
        self.data = bytearray()
        self.symbols: dict[int, str] = {}
        found = re.search(rf"^\s?\.section\s++\.{name}\s*+\{{([^}}]*+)", ptx, re.M)
        for bits, items in _DATA.findall(found[1] if found else ""):
            size = int(bits) // 8
            for item in items.split(","):
                try:
                    number = int(item, 0) % (1 << 8 * size)
                except ValueError:
                    self.symbols[len(self.data)], number = item.strip(), 0
                self.data += number.to_bytes(size, "little")

    def number(self, size: int = 0, signed: bool = False) -> int:
        if size:
            self.at += size
            return int.from_bytes(self.data[self.at - size : self.at], "little")
        value = 0
        for shift in range(0, 70, 7):
            byte = self.data[self.at]
            self.at += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value - (1 << shift + 7) if signed and byte & 0x40 else value
        raise ValueError("a number has no end")

    def text(self) -> str:
        start, self.at = self.at, self.data.index(0, self.at) + 1
        return self.data[start : self.at - 1].decode(errors="replace")


def read_entries(ptx: str) -> list[Entry]:
    """Every entry, at whatever depth."""
    try:
        return _entries(_Section(ptx, "debug_info"), _abbreviations(_Section(ptx, "debug_abbrev")))
    except (LookupError, ValueError) as error:
        raise BuildError(f"NVRTC's description of the kernels can't be read: {error!r}") from None


def _abbreviations(section: _Section) -> dict[int, _Abbreviation]:
    found = {}
    while section.at < len(section.data) and (code := section.number()):
        tag, has_children, forms = section.number(), bool(section.number(1)), []
        while (pair := (section.number(), section.number())) != (0, 0):
            forms.append(pair)
        found[code] = tag, has_children, forms
    return found


def _entries(section: _Section, abbreviations: dict[int, _Abbreviation]) -> list[Entry]:
    entries: dict[int, Entry] = {}
    links: list[tuple[Entry, int, int]] = []
    parents = [Entry(0)]
    section.at = _HEADER
    while section.at < len(section.data):
        start = section.at
        if not (code := section.number()):
            del parents[max(1, len(parents) - 1) :]
            continue
        tag, has_children, forms = abbreviations[code]
        entry = entries[start] = Entry(tag)
        for attribute, form in forms:
            if form in _REFERENCES:
                links.append((entry, attribute, section.number(_REFERENCES[form])))
            else:
                _read_value(section, entry, attribute, form)
        parents[-1].children.append(entry)
        if has_children:
            parents.append(entry)
    for entry, attribute, place in links:
        entry.links[attribute] = entries[place]
    return list(entries.values())


def _read_value(section: _Section, entry: Entry, attribute: int, form: int) -> None:
    if form == _STRING:
        entry.texts[attribute] = section.text()
    elif form == _SIGNED:
        entry.numbers[attribute] = section.number(signed=True)
    elif form in _BLOCKS:
        size = section.number(_BLOCKS[form])
        end = section.at + size
        if section.at + 1 in section.symbols and size > 1:
            entry.texts[attribute] = section.symbols[section.at + 1]
        elif size and section.number(1) == _PLUS_CONSTANT:
            entry.numbers[attribute] = section.number()
        section.at = end
    elif form != _PRESENT:
        entry.numbers[attribute] = section.number(_NUMBERS[form])
