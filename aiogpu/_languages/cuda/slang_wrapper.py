"""Writes the CUDA kernel for a Slang entry point, so that it takes what it takes on Vulkan.

Each parameter of the Vulkan signature is looked up by name among those that Slang lists for CUDA.
The kernel takes plain pointers and bytes, puts them where Slang's code expects them, and calls it.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from aiogpu._errors import UnsupportedError
from aiogpu._languages.cuda.slang_code import Declaration, SlangCode
from aiogpu._languages.cuda.slang_types import Json, is_plain, read_type, stored
from aiogpu._languages.signature import Parameter, Signature, Type

_GLOBALS = "aiogpu_globals"
_GLOBAL_BLOCK = "globalParams"
_BLOCKS = ("constantBuffer", "parameterBlock")
_COUNTER = {
    "baseShape": "structuredBuffer",
    "access": "readWrite",
    "resultType": {"kind": "scalar", "scalarType": "int32"},
}
_RENAMED = re.compile(r"_\d++$")


@dataclass(frozen=True)
class _Place:
    """Where an argument goes."""

    target: str  # a C++ object
    kind: Json
    root: str  # the member of the global parameters that it lies in, if any
    offset: int = 0  # into the object


class Wrapper:
    """`source` defines the kernel, and `signature` is what it takes."""

    def __init__(
        self,
        vulkan: Signature,
        symbol: str,
        code: SlangCode,
        reflection: Json,
        constants: Mapping[str, int],
    ) -> None:
        """`constants` has the bits of each specialisation constant."""
        self._code = code
        self._places: dict[tuple[str, str], list[_Place]] = defaultdict(list)  # by kind and name
        self._filled: set[str] = set()
        self._parameters: list[str] = []
        self._variables: list[str] = []
        # A struct's bytes may span pointers, so those are set afterwards.
        self._copies: list[str] = []
        self._settings: list[str] = []
        self.signature = replace(vulkan, symbol=symbol, push_size=0)
        body = []
        if not vulkan.unsupported:
            try:
                body = self._write(reflection, constants)
            except UnsupportedError as error:
                self.signature = replace(self.signature, unsupported=str(error))
        threads = math.prod(vulkan.local_size or ())
        head = f'extern "C" __global__ void __launch_bounds__({threads}) {symbol}'
        self.source = "\n".join([f"{head}({', '.join(self._parameters)}) {{", *body, "}\n"])

    def _write(self, reflection: Json, constants: Mapping[str, int]) -> list[str]:
        code, name = self._code, self.signature.name
        function = code.entry(name)
        if code.globals is not None:
            self._add_globals(code.globals, reflection["parameters"], constants)
        entry = next(each for each in reflection["entryPoints"] if each["name"] == name)
        arguments = []
        for variable, declared in _paired(entry.get("parameters", ()), code.parameters(function)):
            arguments.append(self._variable(declared.type))
            place = _Place(arguments[-1], variable["type"], "")
            self._places["value", variable["name"]].append(place)
            self._add(variable["name"], place, declared.type)
        # What CUDA can't be given is no loss to a kernel that does not use it.
        wanted = [each for each in self.signature.parameters if not each.unused or self._key(each)]
        keys = []
        for each in wanted:
            if each.kind in ("image", "sampler"):
                raise UnsupportedError("it uses images")
            if (key := self._key(each)) is None:
                raise UnsupportedError(f"CUDA has no argument for {each.name!r}")
            keys.append(key)
        for key, count in Counter(keys).items():
            if count != len(self._places[key]):
                raise UnsupportedError(f"it has several parameters named {key[1]!r}")
        parameters = [
            self._take(each, self._places[key].pop(0))
            for each, key in zip(wanted, keys, strict=True)
        ]
        if lost := sorted(code.globals_used_by(function) - self._filled - {""}):
            raise UnsupportedError(f"CUDA has no argument for {_RENAMED.sub('', lost[0])!r}")
        self.signature = replace(self.signature, parameters=tuple(parameters))
        call = code.call(function, _GLOBALS, arguments)
        return [*self._variables, *self._copies, *self._settings, call]

    def _variable(self, type_name: str) -> str:
        name = f"aiogpu_{len(self._variables)}"
        self._variables.append(f"{type_name} {name} = {{}};")
        return name

    def _add_globals(
        self, block: Declaration, variables: Sequence[Json], constants: Mapping[str, int]
    ) -> None:
        self._variables.append(f"{block.type} {_GLOBALS} = {{}};")
        gathered = next((p for p in self.signature.parameters if p.name == _GLOBAL_BLOCK), None)
        names = {_last(member.name) for member in gathered.type.members} if gathered else set()
        bits = {_last(name): value for name, value in constants.items()}
        fields = []
        for variable, declared in _paired(variables, self._code.members(block.type)):
            name, kind = variable["name"], variable["type"]
            place = _Place(f"{_GLOBALS}.{declared.name}", kind, declared.name)
            if name in names:
                fields.append(variable)
                self._filled.add(place.root)
            elif name in bits and kind["kind"] == "scalar":
                value = self._variable("unsigned long long")
                size = read_type(kind).size
                self._settings.append(f"{value} = {bits[name]}ULL;")
                self._settings.append(f"memcpy(&{place.target}, &{value}, {size});")
                self._filled.add(place.root)
            self._add(name, place, declared.type)
        whole = {"kind": "struct", "name": "GlobalParams", "fields": fields}
        self._places["uniform", _GLOBAL_BLOCK].append(_Place(_GLOBALS, whole, ""))

    def _add(self, name: str, place: _Place, type_name: str) -> None:
        """Notes the buffers and blocks in a variable."""
        kind = place.kind
        if kind["kind"] in _BLOCKS:
            block = self._variable(type_name.strip(" *"))
            self._settings.append(f"{place.target} = &{block};")
            kind = kind["elementType"]
            place = _Place(block, kind, place.root)
            self._places["uniform", name].append(place)
            if not any(self._is_named(each, "uniform", name) for each in self.signature.parameters):
                # Push constants, whose members are arguments.
                for field in stored(kind.get("fields", ())):
                    member = _Place(block, field["type"], place.root, field["binding"]["offset"])
                    self._places["value", field["name"]].append(member)
        if kind["kind"] == "struct" and not is_plain(kind):
            for field, declared in _paired(kind["fields"], self._code.members(type_name)):
                inner = _Place(f"{place.target}.{declared.name}", field["type"], place.root)
                self._add(f"{name}.{field['name']}", inner, declared.type)
        elif kind.get("access") in ("append", "consume"):
            items, counter = (f"{place.target}.{m.name}" for m in self._code.members(type_name))
            self._places["buffer", name].append(_Place(items, kind, place.root))
            self._places["buffer", f"{name}_counter"].append(_Place(counter, _COUNTER, place.root))
        elif kind.get("baseShape") in ("structuredBuffer", "byteAddressBuffer"):
            self._places["buffer", name].append(place)

    @staticmethod
    def _is_named(parameter: Parameter, kind: str, name: str) -> bool:
        return parameter.kind == kind and name in _spellings(parameter.name)

    def _key(self, parameter: Parameter) -> tuple[str, str] | None:
        for name in _spellings(parameter.name):
            if self._places.get((parameter.kind, name)):
                return parameter.kind, name
        return None

    def _take(self, parameter: Parameter, place: _Place) -> Parameter:
        argument, target = f"aiogpu_argument{len(self._parameters)}", place.target
        self._filled.add(place.root)
        if parameter.kind != "buffer":
            kind = read_type(place.kind)
            alignment = math.gcd(kind.size, 16)
            self._parameters.append(f"aiogpu_bytes<{kind.size}, {alignment}> {argument}")
            self._copies += [
                f'static_assert({place.offset + kind.size} <= sizeof({target}), "layout");',
                f"memcpy((char *)&{target} + {place.offset}, &{argument}, {kind.size});",
            ]
            return Parameter(parameter.name, "value", kind, unused=parameter.unused)
        self._parameters += [f"void *{argument}", f"size_t {argument}_size"]
        self._settings.append(f"{target}.data = (decltype({target}.data)){argument};")
        if place.kind["baseShape"] == "byteAddressBuffer":
            kind, aliases = parameter.type, parameter.aliases
            self._settings.append(f"{target}.sizeInBytes = {argument}_size;")
        else:
            kind, aliases = _element(place.kind["resultType"]), ()
            self._settings += [
                f'static_assert(sizeof(*{target}.data) == {kind.size}, "layout");',
                f"{target}.count = {argument}_size / {kind.size};",
            ]
        readonly = place.kind.get("access", "read") == "read"
        return Parameter(
            parameter.name,
            "buffer",
            kind,
            readonly,
            aliases=aliases,
            unused=parameter.unused,
            sized=True,
        )


def wrap(
    text: str,
    reflection: Json,
    signatures: Sequence[Signature],
    constants: Mapping[str, int],
    hlsl: bool,
) -> tuple[str, tuple[Signature, ...]]:
    """What to give NVRTC for Slang's CUDA `text`, and its kernels. `signatures` are Vulkan's."""
    code = SlangCode(text)
    if code.has_column_major and not hlsl:  # on Vulkan, Slang gives no such matrix by its rows
        raise UnsupportedError(
            "On CUDA, matrices in buffers and blocks can't be column_major: leave that out, "
            "and transpose them."
        )
    if code.has_column_major:
        if code.globals is not None:
            _mark_matrices(reflection["parameters"], code.members(code.globals.type), code)
        for entry in reflection["entryPoints"]:
            declared = code.parameters(code.entry(entry["name"]))
            _mark_matrices(entry.get("parameters", ()), declared, code)
    wrappers = [
        Wrapper(
            each, f"aiogpu_{each.name if each.name.isascii() else at}_", code, reflection, constants
        )
        for at, each in enumerate(signatures)
    ]
    holder = "template <int N, int A> struct alignas(A) aiogpu_bytes { char bytes[N]; };"
    source = "\n".join([code.as_functions(), holder, *(each.source for each in wrappers)])
    return source, tuple(each.signature for each in wrappers)


def _mark_matrices(variables: Sequence[Json], declared: list[Declaration], code: SlangCode) -> None:
    """Notes which are column-major. Only the names of Slang's C++ types tell."""
    for variable, each in _paired(variables, declared):
        kind, name = variable["type"], code.innermost(each.type)
        if kind.get("access") in ("append", "consume"):
            name = code.innermost(code.members(name)[0].type)
        while kind["kind"] != "matrix" and (
            inner := kind.get("elementType", kind.get("resultType"))
        ):
            kind = inner
        if kind["kind"] == "struct":
            _mark_matrices(kind["fields"], code.members(name), code)
        elif kind["kind"] == "matrix":
            kind["columnMajor"] = "ColMajor" in name


def _paired(
    variables: Sequence[Json], declared: list[Declaration]
) -> list[tuple[Json, Declaration]]:
    """Slang changes names, but keeps their order."""
    listed = stored(variables)
    if len(listed) != len(declared):
        raise UnsupportedError("Slang lays its parameters out for CUDA in an unknown way")
    return list(zip(listed, declared, strict=True))


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _spellings(name: str) -> list[str]:
    """What Slang may list a parameter as: on Vulkan it may have a number or a namespace too."""
    parts = _RENAMED.sub("", name).split(".")
    return [name, *(".".join(parts[start:]) for start in range(len(parts)))]


def _element(kind: Json) -> Type:
    if not is_plain(kind):
        raise UnsupportedError("it uses a buffer of other things than numbers")
    return read_type(kind)
