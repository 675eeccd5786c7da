"""A kernel's types as NumPy dtypes, and how a dtype of the user's differs from one."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from aiogpu._languages.signature import Parameter, Type


def dtype_of(parameter: Parameter) -> np.dtype[Any] | None:
    """Of one element of a buffer, or of a value. None where the layout is not known."""
    kind = parameter.type
    if not kind.size and kind.kind == "opaque":
        return np.dtype("u1") if kind.name == "void" else None
    return laid_out(kind) if parameter.kind == "value" else _padded(laid_out(kind), kind.size)


def laid_out(kind: Type) -> np.dtype[Any]:
    """With the device's offsets. Vectors and arrays are subarrays, in the order of memory."""
    if kind.dtype:
        return np.dtype(kind.dtype)
    if kind.element is not None:
        outer, inner = kind, kind.element
        if inner.element is not None and inner.stride > outer.stride:  # a row-major matrix
            row = np.dtype((inner.element.dtype, (inner.stride // outer.stride,)))
            return _repeated(row, inner.count)
        return _repeated(_padded(laid_out(inner), outer.stride), outer.count)
    fields = [(member, laid_out(member.type)) for member in kind.members]
    if not fields or any(member.offset + dtype.itemsize > kind.size for member, dtype in fields):
        return np.dtype((np.void, kind.size))
    return np.dtype(
        {
            "names": [member.name for member, _ in fields],
            "formats": [dtype for _, dtype in fields],
            "offsets": [member.offset for member, _ in fields],
            "itemsize": kind.size,
        }
    )


def _repeated(dtype: np.dtype[Any], count: int) -> np.dtype[Any]:
    return np.dtype((dtype.base, (count, *dtype.shape)))


def _padded(dtype: np.dtype[Any], size: int) -> np.dtype[Any]:
    """Numbers get unused lanes, so that a `vec3` in an array is four floats."""
    if dtype.itemsize == size:
        return dtype
    if dtype.itemsize > size:
        return np.dtype((np.void, size))
    if size % dtype.base.itemsize or len(dtype.shape) > 1:
        return np.dtype({"names": ["value"], "formats": [dtype], "itemsize": size})
    return np.dtype((dtype.base, (size // dtype.base.itemsize,)))


def innermost(kind: Type) -> Type:
    while kind.element is not None:
        kind = kind.element
    return kind


def mismatch(dtype: np.dtype[Any], kind: Type, whole_block: bool) -> str:
    """Why a buffer of this dtype would be misread as `kind`, if it would."""
    kind, whole_block = _meant(dtype, kind, whole_block)
    if kind.dtype.startswith("c") and dtype.kind == "c" and dtype != kind.dtype:
        return f"its numbers are {dtype}"
    if not dtype.names or kind.kind == "scalar" or not kind.size:
        return ""
    if dtype.itemsize != kind.size and not (whole_block and _covers(dtype, kind)):
        return f"its records have {dtype.itemsize} bytes, not {kind.size}"
    for name, given, offset, member, place in _namesakes(dtype, kind):
        if offset != place:
            return f"its member {name!r} is at byte {offset}, not {place}"
        if difference := _spacing(given, member):
            return f"its member {name!r} {difference}"
    return ""


def reinterpreted(dtype: np.dtype[Any], kind: Type) -> str:
    """A member that is an integer on one side, and a float or another width on the other.

    Or the first of a struct of single floats, which was given NumPy's default doubles.
    """
    if dtype == np.float64 and {innermost(each.type).dtype for each in kind.members} == {"f4"}:
        return kind.members[0].name
    for name, given, _, member, _ in _namesakes(dtype, _meant(dtype, kind, False)[0]):
        kinds = {given.base.kind, innermost(member).dtype[:1]}
        if kinds in ({"f", "i"}, {"f", "u"}):
            return name
        if kinds <= {"i", "u"} and member.kind == "scalar" and given.itemsize != member.size:
            return name
    return ""


def _meant(dtype: np.dtype[Any], kind: Type, whole_block: bool) -> tuple[Type, bool]:
    """Records for a block or struct of one member may describe that member, or its items."""
    kind = innermost(kind)
    while dtype.names and len(kind.members) == 1 and kind.members[0].name not in dtype.names:
        lone = kind.members[0].type
        if lone.kind != "struct" and not (lone.kind == "array" and dtype.itemsize < kind.size):
            break
        kind, whole_block = innermost(lone), whole_block and lone.kind == "struct"
    return kind, whole_block


def _covers(dtype: np.dtype[Any], block: Type) -> bool:
    """Nothing follows a block, so a record may be longer, as one is that is padded for slicing."""
    assert dtype.fields is not None
    last = max(block.members, key=lambda member: member.offset).type
    if last.kind == "array" and not last.count:  # the records may be those that follow a header
        item = innermost(last)
        alike = {member.name for member in item.members} & dtype.fields.keys()
        own = {member.name for member in block.members} & dtype.fields.keys()
        return bool(own) or not alike or not mismatch(dtype, item, False)
    if all(member.name in dtype.fields for member in block.members):
        return True
    end = max(field[1] + field[0].itemsize for field in dtype.fields.values())
    return dtype.itemsize >= block.size and end <= -(-block.size // 16) * 16


def _namesakes(
    dtype: np.dtype[Any], kind: Type, path: str = "", start: int = 0
) -> Iterator[tuple[str, np.dtype[Any], int, Type, int]]:
    """The members that both have, at any depth: the name, then each side's type and offset."""
    fields = dtype.fields
    for member in kind.members:
        if fields and member.name in fields:
            given, offset = fields[member.name][:2]
            name, place = path + member.name, start + member.offset
            yield name, given, start + offset, member.type, place
            yield from _namesakes(given.base, innermost(member.type), f"{name}.", place)


def _spacing(given: np.dtype[Any], member: Type) -> str:
    """How the parts of a member that starts in the right place lie wrongly, if they do."""
    wanted = laid_out(member)
    base, right = given.base, wanted.base
    if base.kind == right.kind and base.kind in "fc" and base != right:
        return f"is of {base}, not {right}"
    while member.element is not None and given.shape:
        step = given.itemsize // (given.shape[0] or 1)
        if base.itemsize == right.itemsize and _is_packed(given, member):
            return "lacks the padding between its items"
        if step != member.stride and given.shape[0] == member.count > 1:
            # Numbers of another width, or a flat run of them, may be a way to pass the bytes.
            if base.names or (base.itemsize == right.itemsize and given.itemsize < member.size):
                return f"has items {step} bytes apart, not {member.stride}"
        elif base.names and right.names and base.itemsize != right.itemsize and given.shape[0] > 1:
            return f"has records of {base.itemsize} bytes, not {right.itemsize}"
        given, member = np.dtype((base, given.shape[1:])), member.element
    return ""


def _is_packed(given: np.dtype[Any], array: Type) -> bool:
    """Whether numbers lie in a flat run, or in rows of no set count, where the items are padded."""
    item = array.element
    if item is None or item.kind != "array" or innermost(item).kind != "scalar":
        return False
    row = item.count * item.stride
    if not array.count:
        return given.shape[1:] == (item.count,) and given.shape[0] > 1 and row < array.stride
    return len(given.shape) == 1 and row < array.stride and given.itemsize == row * array.count
