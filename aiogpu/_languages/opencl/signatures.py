"""Turns what `clGetKernelArgInfo` says of a kernel into a `Signature`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from aiogpu._languages.limits import MAX_TYPE_DEPTH
from aiogpu._languages.signature import Parameter, Signature, Type

_SCALARS = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "long": "i8",
    "ulong": "u8",
    "half": "f2",
    "float": "f4",
    "double": "f8",
}
_QUALIFIER = re.compile(
    r"\b(?:__)?(?:const|volatile|restrict|global|constant|local|private|generic)\b"
)
_VECTOR_ATTRIBUTE = re.compile(r" ?__attribute__\(\(ext_vector_type\((\d+)\)\)\)")
_ATOMIC = re.compile(r"^atomic_(u?int|u?long|float|double)$")
_HANDLE = re.compile(r"image\dd\w*_t|sampler_t|queue_t|clk_event_t")


def _builtin_types() -> dict[str, Type]:
    types = {}
    for name, dtype in _SCALARS.items():
        size = int(dtype[1])
        types[name] = scalar = Type("scalar", name, size, dtype)
        for count in (2, 3, 4, 8, 16):
            room = size * (4 if count == 3 else count)
            types[f"{name}{count}"] = Type("array", f"{name}{count}", room, "", scalar, count, size)
    return types


BUILTIN_TYPES = _builtin_types()


@dataclass(frozen=True)
class Argument:
    """A kernel argument as the driver describes it."""

    name: str
    type_name: str
    address: Literal["global", "constant", "local", "private"] = "private"
    const: bool = False
    pipe: bool = False
    has_access: bool = False  # read_only and the like, which only images and pipes have


def base_name(type_name: str) -> str:
    """The type of a value, or what a pointer points to, in OpenCL's own short spelling."""
    name = " ".join(_QUALIFIER.sub(" ", type_name).split()).removesuffix("*").strip()
    name = _VECTOR_ATTRIBUTE.sub(r"\1", name)
    name = re.sub(
        r"^(?:unsigned |(signed ))(?=char|short|int|long)", lambda m: "u" * (not m[1]), name
    )
    name = _ATOMIC.sub(r"\1", name)
    return "uint" if name == "unsigned" else name


def is_handle(name: str) -> bool:
    return bool(_HANDLE.fullmatch(name))


def unknown_types(arguments: Iterable[Argument]) -> list[str]:
    """The names of the types whose layout only the compiler knows."""
    usable = (each for each in arguments if not _unsupported(each, {}))
    names = {base_name(each.type_name).partition("[")[0].strip() for each in usable}
    return sorted(
        name
        for name in names - {"void", "bool", *BUILTIN_TYPES}
        if re.fullmatch(r"(?:(?:struct|union|enum) )?[\w$]+", name)
    )


def make_signature(
    name: str,
    args: Iterable[Argument],
    types: Mapping[str, Type],
    *,
    local_size: tuple[int, int, int] | None = None,
    uses_globals: bool = False,
) -> Signature:
    """`types` holds the layouts of `unknown_types`; a type that is missing there is opaque."""
    parameters, reasons = [], []
    for argument in args:
        base = base_name(argument.type_name)
        type_ = _look_up(base, types)
        if what := _unsupported(argument, types):
            reasons.append(f"argument '{argument.name}' is {what}")
            opaque = Type("opaque", base, 0)
            parameters.append(
                Parameter(argument.name, "unsupported", opaque, argument.const, lacks=what)
            )
        elif argument.address == "private":
            parameters.append(Parameter(argument.name, "value", type_))
        elif argument.address == "local":
            parameters.append(Parameter(argument.name, "local", type_))
        else:
            constant = argument.address == "constant"
            readonly = argument.const or constant
            parameters.append(
                Parameter(argument.name, "buffer", type_, readonly, constant=constant)
            )
    return Signature(
        name,
        tuple(parameters),
        local_size,
        unsupported="; ".join(reasons),
        uses_globals=uses_globals,
    )


def _look_up(name: str, types: Mapping[str, Type]) -> Type:
    """Also reads `uchar[6]`, which is what `uchar (*rows)[6]` points to."""
    match = re.fullmatch(r"([^\[]*+)((?:\[\d{1,18}\])*+)", name)
    element = match[1].strip() if match else ""
    found = BUILTIN_TYPES.get(element) or types.get(element)
    if match is None or found is None or name.count("[") > MAX_TYPE_DEPTH:
        return Type("opaque", name, 0)
    suffix = ""
    for count in map(int, reversed(re.findall(r"\d+", match[2]))):
        suffix = f"[{count}]{suffix}"
        found = Type("array", element + suffix, count * found.size, "", found, count, found.size)
    return found


def _unsupported(argument: Argument, types: Mapping[str, Type]) -> str:
    name = base_name(argument.type_name)
    name = types[name].name if name in types else name
    if argument.pipe:
        return "a pipe"
    if is_handle(name) and not name.startswith("image"):
        return "a sampler" if name == "sampler_t" else f"a {name}"
    if is_handle(name) or (argument.has_access and "*" not in argument.type_name):
        return "an image" if argument.address != "private" or is_handle(name) else ""
    return ""
