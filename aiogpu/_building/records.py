"""Parts, errors and targets as messages, and back."""

from dataclasses import asdict, astuple, dataclass
from typing import Any

from aiogpu import _errors
from aiogpu._backends.artifacts import Part, Target
from aiogpu._building.message import MalformedError, Message
from aiogpu._errors import BuildError, Diagnostic, Error
from aiogpu._languages.signature import ImageType, Parameter, Signature, StructMember, Type

_PARAMETER = tuple(Parameter.__dataclass_fields__)


@dataclass(frozen=True)
class Built:
    """A part, and what was said while it was made."""

    part: Part
    log: str = ""
    warnings: tuple[str, ...] = ()


class _TypeTable:
    """Each type once, after those it is made of. Written as a tree, nested structs explode."""

    def __init__(self) -> None:
        self.rows: dict[tuple[Any, ...], int] = {}
        self._seen: dict[int, int] = {}

    def index(self, type_: Type) -> int:
        if id(type_) not in self._seen:
            element = None if type_.element is None else self.index(type_.element)
            members = tuple((m.name, m.offset, self.index(m.type)) for m in type_.members)
            row = (
                *(type_.kind, type_.name, type_.size, type_.dtype),
                *(element, type_.count, type_.stride, members, type_.address),
            )
            self._seen[id(type_)] = self.rows.setdefault(row, len(self.rows))
        return self._seen[id(type_)]


def pack_built(built: Built) -> Message:
    part, types = built.part, _TypeTable()
    # Kernels repeat their parameters, and reading JSON keeps the GIL from the event loop.
    parameters: dict[tuple[Any, ...], int] = {}

    def index(parameter: Parameter) -> int:
        aliases = tuple(map(types.index, parameter.aliases))
        row = {**vars(parameter), "type": types.index(parameter.type), "aliases": aliases}
        row["image"] = parameter.image and astuple(parameter.image)
        return parameters.setdefault(tuple(row[name] for name in _PARAMETER), len(parameters))

    signatures = [
        {**vars(signature), "parameters": list(map(index, signature.parameters))}
        for signature in part.signatures
    ]
    fields = {
        "types": list(types.rows),
        "parameters": list(parameters),
        "signatures": signatures,
        "options": part.options,
        "constants": [(id_, value.hex()) for id_, value in part.constants],
        "warnings": built.warnings,
    }
    return Message(fields, (part.binary, part.pipeline_data, to_bytes(built.log)))


def unpack_built(message: Message) -> Built:
    fields = message.fields
    try:
        types: list[Type] = []
        for kind, name, size, dtype, element, count, stride, members, address in fields["types"]:
            element = None if element is None else types[element]
            members = tuple(StructMember(name, offset, types[i]) for name, offset, i in members)
            types.append(Type(kind, name, size, dtype, element, count, stride, members, address))
        parameters = [_parameter(row, types) for row in fields["parameters"]]
        signatures = tuple(_signature(row, parameters) for row in fields["signatures"])
        constants = tuple((id_, bytes.fromhex(value)) for id_, value in fields["constants"])
        binary, pipeline_data, log = message.blobs
        part = Part(signatures, binary, fields["options"], constants, pipeline_data)
        return Built(part, to_text(log), tuple(fields["warnings"]))
    except (LookupError, TypeError, ValueError) as error:
        raise MalformedError(f"not a program part: {error!r}") from error


def _parameter(values: list[Any], types: list[Type]) -> Parameter:
    row = dict(zip(_PARAMETER, values, strict=True))
    aliases = tuple(types[i] for i in row["aliases"])
    image = row["image"] and ImageType(*row["image"])
    return Parameter(**{**row, "type": types[row["type"]], "aliases": aliases, "image": image})


def _signature(row: dict[str, Any], known: list[Parameter]) -> Signature:
    parameters = tuple(known[i] for i in row["parameters"])
    local_size = row["local_size"] and tuple(row["local_size"])
    return Signature(**{**row, "parameters": parameters, "local_size": local_size})


def pack_error(error: Error) -> Message:
    fields: dict[str, Any] = {"error": type(error).__name__, "message": str(error)}
    if not isinstance(error, BuildError):
        return Message(fields)
    fields["diagnostics"] = [astuple(diagnostic) for diagnostic in error.diagnostics]
    return Message(fields, (to_bytes(error.log),))


def unpack_error(message: Message) -> Error:
    fields = message.fields
    kind: type[Error] = getattr(_errors, fields["error"], BuildError)
    if not issubclass(kind, BuildError) or not message.blobs:
        return kind(fields["message"])
    diagnostics = [Diagnostic(*row) for row in fields["diagnostics"]]
    return kind(fields["message"], to_text(message.blobs[0]), diagnostics)


def pack_target(target: Target) -> dict[str, Any]:
    return {**asdict(target), "features": sorted(target.features)}


def unpack_target(fields: dict[str, Any]) -> Target:
    values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
    values["features"] = frozenset(values["features"])
    return Target(**values)


def to_bytes(text: str) -> bytes:
    """Lossless, also for the lone surrogates that stand for undecodable bytes in paths."""
    return text.encode("utf-8", "surrogatepass")


def to_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def pack_manifest(keys: list[str]) -> Message:
    """The parts that make up one program."""
    return Message({"parts": keys})


def unpack_manifest(message: Message) -> list[str]:
    keys = message.fields.get("parts")
    # They become file names.
    if not isinstance(keys, list) or not all(isinstance(k, str) and k.isalnum() for k in keys):
        raise MalformedError("not a list of parts")
    return keys
