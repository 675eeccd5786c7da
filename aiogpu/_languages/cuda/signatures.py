"""The signatures of a program's kernels, from two compilations of it.

The PTX of the real one says which kernels there are and what they use. That of one with `-G` gives
names and types. Each parameter must have the same size in both.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from aiogpu._errors import BuildError
from aiogpu._languages.cuda import types
from aiogpu._languages.cuda.dwarf import Attribute, Entry, Tag, read_entries
from aiogpu._languages.cuda.names import scoped_name
from aiogpu._languages.cuda.ptx import Kernel, read_files, read_module
from aiogpu._languages.signature import Parameter, Signature, Type

_LOCAL_STATIC = re.compile(r"_ZZ.*E\d{1,4}([A-Za-z_]\w*?)(?:_\d|__\d++_)?")
_MADE_UP = ("$", "__", "_ZT", "_ZGV")  # strings, tables of the maths library and of classes
_COMPLETION = """
template <class aiogpu_T, int = sizeof(aiogpu_T)>
__device__ int aiogpu_use(aiogpu_T **aiogpu_p) { return *aiogpu_p + 1 != 0; }
__device__ inline int aiogpu_use(const volatile void *) { return 0; }
template <class... aiogpu_T> __device__ void aiogpu_each(void (*)(aiogpu_T...)) {
    int aiogpu_all[] = {aiogpu_use((aiogpu_T *)0)...};
}
__global__ void aiogpu_probe() {"""


@dataclass(frozen=True)
class Program:
    signatures: tuple[Signature, ...]
    uses_globals: bool
    exports: tuple[str, ...]


def read_program(
    ptx: str,
    described: str,
    instances: Mapping[str, str],
    libraries: Sequence[str] = (),
    texts: Sequence[str] = (),
) -> Program:
    """`described` is the PTX with debugging entries, and `instances` maps names to symbols.

    What is declared in the folders `libraries` is not the user's. `texts` are the user's files.
    """
    module, entries = read_module(ptx), read_entries(described)
    foreign = {at for at, path in read_files(described).items() if path.startswith((*libraries,))}
    by_symbol = {
        symbol: entry
        for entry in entries
        if entry.tag in (Tag.FUNCTION, Tag.VARIABLE) and (symbol := _symbol(entry))
    }
    statics = Counter(
        local[1]
        for name in module.variables
        if name not in by_symbol and (local := _LOCAL_STATIC.fullmatch(name))
    )
    shared = any(_is_writable(name, by_symbol.get(name), foreign) for name in module.variables)
    shared = shared or not all(_are_const(name, count, texts) for name, count in statics.items())
    kernels = {kernel.symbol: kernel for kernel in module.kernels}
    if strays := [name for name, symbol in instances.items() if symbol not in kernels]:
        raise BuildError(f"{strays[0]!r} in instances= is not a __global__ function")
    if lost := [symbol for symbol in kernels if symbol not in by_symbol]:
        raise BuildError(f"NVRTC did not describe the kernel {lost[0]}")
    others = {
        symbol: by_symbol[symbol]
        for symbol in kernels
        if symbol not in instances.values()
        and by_symbol[symbol].numbers.get(Attribute.FILE) not in foreign
    }
    reader = types.Types()
    signatures = (
        _signature(name, kernels[symbol], by_symbol[symbol], reader, shared)
        for name, symbol in {**_names(others, instances), **instances}.items()
    )
    return Program(tuple(signatures), shared, module.exports)


def completion(signatures: Iterable[Signature]) -> str:
    """Code to append, if NVRTC described a struct only by name as no kernel looks into it."""
    lines = [
        f"aiogpu_each((decltype(&{signature.name}))0);"
        for signature in signatures
        if "(" not in signature.name and any(map(_is_incomplete, signature.parameters))
    ]
    return "\n".join([_COMPLETION, *lines, "}\n"]) if lines else ""


def _is_incomplete(parameter: Parameter) -> bool:
    return parameter.kind == "buffer" and not parameter.type.size and parameter.type.name != "void"


def _symbol(entry: Entry) -> str:
    keys = (Attribute.LINKAGE_NAME, Attribute.OLD_LINKAGE_NAME, Attribute.LOCATION)
    return next((entry.texts[key] for key in keys if key in entry.texts), "")


def _is_writable(symbol: str, entry: Entry | None, foreign: set[int]) -> bool:
    if entry is not None:
        return entry.numbers.get(Attribute.FILE) not in foreign and not types.is_const(entry.type)
    return not symbol.startswith(_MADE_UP) and not _LOCAL_STATIC.fullmatch(symbol)


def _are_const(name: str, count: int, texts: Iterable[str]) -> bool:
    """No entry describes a function's static variables. In doubt, they can be written."""
    pattern = re.compile(rf"\bstatic\b([^;=(){{}}]{{0,200}})\b{name}\b")
    heads = [head for text in texts for head in pattern.findall(text)]
    return len(heads) >= count and all(re.search(r"\bconst(?:expr)?\b[^*<>]*$", h) for h in heads)


def _names(functions: Mapping[str, Entry], taken: Iterable[str]) -> dict[str, str]:
    """The symbol for each name. Overloads are told apart by their types, or else by symbol."""
    names = {
        symbol: "::".join([*scoped_name(symbol)[:-1], entry.name])
        for symbol, entry in functions.items()
    }
    counts = Counter([*names.values(), *taken])
    for symbol, entry in functions.items():
        if counts[names[symbol]] > 1:
            listed = ", ".join(types.spell(each.type) for each in entry.all(Tag.PARAMETER))
            names[symbol] += f"({listed})"
    counts = Counter(names.values())
    return {name if counts[name] == 1 else symbol: symbol for symbol, name in names.items()}


def _signature(
    name: str, kernel: Kernel, function: Entry, reader: types.Types, shared: bool
) -> Signature:
    declared = function.all(Tag.PARAMETER)
    parameters = [
        _parameter(each, entry.type, reader)
        for each, entry in zip(_parameter_names(declared), declared, strict=True)
    ]
    if len(parameters) != len(kernel.sizes) or any(
        size != (each.type.size if each.kind == "value" else 8)
        for each, size in zip(parameters, kernel.sizes, strict=True)
        if each.kind != "unsupported"
    ):
        raise BuildError(
            f"the parameters of {name} can't be told: their sizes are {list(kernel.sizes)}, "
            "and others when it is compiled with -G"
        )
    return Signature(
        name,
        tuple(replace(p, unused=not used) for p, used in zip(parameters, kernel.used, strict=True)),
        kernel.local_size,
        unsupported="; ".join(f"argument '{p.name}' is {p.lacks}" for p in parameters if p.lacks),
        uses_globals=shared,
        symbol=kernel.symbol,
        needs_local=kernel.needs_local,
        uses_addresses=any(
            types.address_in(types.bare(entry.type).type) == "a pointer"
            for each, entry in zip(parameters, declared, strict=True)
            if each.kind == "buffer"
        ),
    )


def _parameter_names(declared: list[Entry]) -> list[str]:
    """A parameter may have no name, and those of a pack share one."""
    counts, seen = Counter(each.name for each in declared), Counter[str]()
    names = []
    for index, name in enumerate(each.name for each in declared):
        if not name or counts[name] > 1:
            seen[name] += 1
            name = f"{name}{seen[name] - 1}" if name else f"arg{index}"
            while name in counts or name in names:
                name += "_"
        names.append("local_2" if name == "local" else name)  # a launch keeps that keyword
    return names


def _parameter(name: str, entry: Entry | None, reader: types.Types) -> Parameter:
    outer = types.bare(entry)
    if outer.tag == Tag.POINTER:
        if types.bare(outer.type).tag != Tag.FUNCTION_TYPE:
            return Parameter(name, "buffer", reader.read(outer.type), types.is_const(outer.type))
        lacks = "a pointer to a function"
    elif not (lacks := types.address_in(entry)):
        return Parameter(name, "value", reader.read(entry))
    elif outer.tag in types.RECORDS:
        lacks = f"a struct that holds {lacks}"
    return Parameter(name, "unsupported", Type("opaque", types.spell(entry), 0), lacks=lacks)
