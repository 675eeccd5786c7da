"""Types with their layout on CUDA, from the JSON in which Slang describes a program."""

from collections.abc import Mapping, Sequence
from typing import Any

from aiogpu._errors import UnsupportedError
from aiogpu._languages.signature import StructMember, Type

Json = Mapping[str, Any]

_SCALARS = {
    "bool": ("bool", "u1"),
    "int32": ("int", "i4"),
    "uint32": ("uint", "u4"),
    "float16": ("half", "f2"),
    "float32": ("float", "f4"),
    "float64": ("double", "f8"),
    **{f"int{bits}": (f"int{bits}_t", f"i{bits // 8}") for bits in (8, 16, 64)},
    **{f"uint{bits}": (f"uint{bits}_t", f"u{bits // 8}") for bits in (8, 16, 64)},
}


def stored(variables: Sequence[Json]) -> list[Json]:
    """Those that take room. Built-in inputs and empty structs are not in the CUDA source."""
    return [each for each in variables if each.get("binding", {}).get("size")]


def is_plain(kind: Json) -> bool:
    """Whether it is made of numbers alone."""
    if kind["kind"] == "struct":
        return all(is_plain(each["type"]) for each in kind["fields"])
    if kind["kind"] == "array":
        return is_plain(kind["elementType"])
    return kind["kind"] in ("scalar", "vector", "matrix")


def read_type(kind: Json) -> Type:
    """Of a struct that also holds resources, this gives the numbers, in their places."""
    return _read(kind)[0]


def _read(kind: Json) -> tuple[Type, int]:
    """The type and its alignment."""
    what = kind["kind"]
    if what == "scalar" and kind["scalarType"] in _SCALARS:
        name, code = _SCALARS[kind["scalarType"]]
        return Type("scalar", name, int(code[1]), code), int(code[1])
    if what == "vector":
        return _vector(read_type(kind["elementType"]), kind["elementCount"])
    if what == "matrix":
        item, rows, columns = read_type(kind["elementType"]), kind["rowCount"], kind["columnCount"]
        name = f"{item.name}{rows}x{columns}"
        if not kind.get("columnMajor"):
            row, alignment = _vector(item, columns)
            return _array(name, row, rows), alignment
        column, alignment = _vector(item, rows)  # it is still given as a sequence of rows
        size = (columns - 1) * column.size + item.size
        row = Type("array", f"{item.name}{columns}", size, "", item, columns, column.size)
        return Type("array", name, columns * column.size, "", row, rows, item.size), alignment
    if what == "array" and kind.get("elementCount"):
        item, alignment = _read(kind["elementType"])
        return _array(f"{item.name}[{kind['elementCount']}]", item, kind["elementCount"]), alignment
    if what == "struct":
        return _struct(kind)
    raise UnsupportedError(f"it uses {kind.get('scalarType', what)} as data")


def _array(name: str, item: Type, count: int, size: int = 0) -> Type:
    return Type("array", name, size or count * item.size, "", item, count, item.size)


def _vector(item: Type, count: int) -> tuple[Type, int]:
    if count == 1:
        return item, item.size
    alignment = item.size if count == 3 else min(count * item.size, 16)
    alignment = 4 if item.dtype == "f2" else alignment
    size = _round_up(count * item.size, alignment)
    return _array(f"{item.name}{count}", item, count, size), alignment


def _struct(kind: Json) -> tuple[Type, int]:
    members, alignment, whole = [], 1, is_plain(kind)
    for each in stored(kind["fields"]):
        inner = each["type"]
        if whole or is_plain(inner) or inner["kind"] == "struct":
            member, own = _read(inner)
            if member.size:
                members.append(StructMember(each["name"], each["binding"]["offset"], member))
                alignment = max(alignment, own)
    end = max((member.offset + member.type.size for member in members), default=0)
    name = f"struct {kind.get('name', '')}".strip()
    return Type("struct", name, _round_up(end, alignment), members=tuple(members)), alignment


def _round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment
