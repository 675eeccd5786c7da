"""Compares what a source takes when it is read as Slang with what it takes as HLSL."""

from aiogpu._errors import Error
from aiogpu._languages.signature import Parameter, Type
from aiogpu._languages.spirv import read


def difference(as_slang: bytes, as_hlsl: bytes) -> str:
    """Words for what a caller would get wrong with no error to say so, if there is any."""
    try:
        pairs = zip(read(as_slang).signatures, read(as_hlsl).signatures, strict=False)
    except Error:
        return ""
    for one, other in pairs:
        theirs = {parameter.name: parameter for parameter in other.parameters}
        shared = {each.name: each for each in one.parameters if each.name in theirs}
        if list(shared) != [name for name in theirs if name in shared]:
            return f"the order of the arguments of {one.name}"
        for name, parameter in shared.items():
            if _is_memory(parameter) and _layout(parameter.type) != _layout(theirs[name].type):
                return f"the layout of {name}"
    return ""


def _is_memory(parameter: Parameter) -> bool:
    return parameter.kind in ("buffer", "uniform") and not parameter.unused


def _layout(kind: Type, outermost: bool = True) -> object:
    """Where the numbers are. Only the size of a buffer's element moves any."""
    inner = kind.element and _layout(kind.element, False)
    members = [(each.offset, _layout(each.type, False)) for each in kind.members]
    return kind.size * outermost, kind.dtype, kind.count, kind.stride, inner, members
