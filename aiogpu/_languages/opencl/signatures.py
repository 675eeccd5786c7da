"""Turns what `clGetKernelArgInfo` says of a kernel into a `Signature`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from aiogpu._languages.limits import MAX_TYPE_DEPTH
from aiogpu._languages.signature import ImageType, Parameter, Signature, Type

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
    r"\b(?:__)?(?:const|volatile|restrict|global|constant|local|private|generic"
    r"|read_only|write_only|read_write)\b"
)
_VECTOR_ATTRIBUTE = re.compile(r" ?__attribute__\(\(ext_vector_type\((\d+)\)\)\)")
_ATOMIC = re.compile(r"^atomic_(u?int|u?long|float|double)$")
_HANDLE = re.compile(r"image\dd\w*_t|sampler_t|queue_t|clk_event_t")

IMAGES = {
    "image1d_t": ImageType("1d"),
    "image1d_array_t": ImageType("1d", layered=True),
    "image1d_buffer_t": ImageType("texels"),
    "image2d_t": ImageType("2d"),
    "image2d_array_t": ImageType("2d", layered=True),
    "image3d_t": ImageType("3d"),
}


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
    access: Literal["", "read_only", "write_only", "read_write"] = ""

    @property
    def is_image(self) -> bool:
        """Whatever its type is called. Some drivers give pointers and values an access too."""
        by_pointer = self.pipe or "*" in self.type_name
        return bool(self.access) and self.address != "private" and not by_pointer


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
    """The names of the types that only the compiler knows."""
    names = {base_name(a.type_name).partition("[")[0].strip() for a in arguments if not a.pipe}
    return sorted(
        name
        for name in names - {"void", "bool", *BUILTIN_TYPES}
        if re.fullmatch(r"(?:(?:struct|union|enum) )?[\w$]+", name) and not is_handle(name)
    )


def make_signature(
    name: str,
    args: Iterable[Argument],
    types: Mapping[str, Type],
    handles: Mapping[str, str],
    *,
    local_size: tuple[int, int, int] | None = None,
    uses_globals: bool = False,
) -> Signature:
    """Of `unknown_types`, `types` has layouts and `handles` has OpenCL's own names.

    A type that is in neither is opaque.
    """
    parameters = []
    for argument in args:
        base = base_name(argument.type_name)
        type_ = _look_up(base, types)
        if argument.pipe or argument.is_image or base in handles or is_handle(base):
            parameters.append(_handle(argument, base, handles.get(base, base)))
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
        unsupported="; ".join(f"argument '{p.name}' is {p.lacks}" for p in parameters if p.lacks),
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


def _handle(argument: Argument, written: str, handle: str) -> Parameter:
    """`handle` is OpenCL's own name for the type, if that is known, perhaps after an access."""
    access, _, handle = handle.rpartition(" ")
    opaque = Type("opaque", written, 0)
    if argument.pipe:
        lacks = "a pipe"
    elif handle == "sampler_t":
        return Parameter(argument.name, "sampler", opaque, readonly=True)
    elif handle in IMAGES:
        access = access or argument.access or "read_only"
        image = replace(
            IMAGES[handle],
            storage=access != "read_only",
            reads=access == "read_write",
            writes=access == "write_only",
        )
        return Parameter(argument.name, "image", opaque, not image.storage, image=image)
    elif is_handle(handle) and handle.startswith("image"):
        lacks = "a multisampled image" if "msaa" in handle else "a depth image"
    else:
        lacks = f"a {handle}" if is_handle(handle) else "an image of an unknown kind"
    return Parameter(argument.name, "unsupported", opaque, argument.const, lacks=lacks)
