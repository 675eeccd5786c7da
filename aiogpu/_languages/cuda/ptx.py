"""What PTX tells of a program: its kernels, the sizes of their parameters, and its variables."""

import re
from dataclasses import dataclass

_FUNCTION = re.compile(
    r"^(?:\.\w++ )?\.(entry|func)\s++(?:\([^()]*+\)\s*+)?([\w$]++)\s*+(?:\(([^()]*+)\))?"
    r"([^{;]*+)(\{?)",
    re.M,
)
_PARAMETER = re.compile(r"\.[busf](\d{1,3})\b[^,\[]*?([\w$]++)(?:\[(\d{1,9})\])?\s*+(?:,|\Z)")
_REQUIRED = re.compile(r"\.reqntid\s++(\d{1,9})(?:, *+(\d{1,9}))?(?:, *+(\d{1,9}))?")
_VARIABLE = re.compile(
    r"^(?:\.(\w++) )?\.(global|shared) [^\n=;]*?([\w$]++)(?:\[\d*+\])*+ *+[=;]", re.M
)
_EXPORT = re.compile(r"^\.visible \.(?:global|const) [^\n=;]*?([\w$]++)(?:\[\d*+\])*+ *+[=;]", re.M)
_FILE = re.compile(r'^\s?\.file\s++(\d{1,9}) "([^\n]*)"', re.M)
_BRACE = re.compile(r"//[^\n]*+|[{}]")
_WORD = re.compile(r"[\w$]++")


@dataclass(frozen=True)
class Kernel:
    symbol: str
    sizes: tuple[int, ...]  # of its parameters
    used: tuple[bool, ...]
    local_size: tuple[int, int, int] | None
    needs_local: bool


@dataclass(frozen=True)
class Module:
    kernels: tuple[Kernel, ...]
    variables: tuple[str, ...]  # in global memory, whether or not they can be written
    exports: tuple[str, ...]  # what no other module of a program may define


def read_module(ptx: str) -> Module:
    mentions: dict[str, set[str]] = {}
    entries, exports = [], _EXPORT.findall(ptx)
    for match in _FUNCTION.finditer(ptx):
        if match[5]:  # it has a body
            body = _body(ptx, match.end())
            mentions[match[2]] = set(_WORD.findall(body))
            if match[0].startswith(".visible"):
                exports.append(match[2])
            if match[1] == "entry":
                entries.append(match)
    declared = _VARIABLE.findall(ptx)
    dynamic = {name for how, space, name in declared if (how, space) == ("extern", "shared")}
    kernels = []
    for entry in entries:
        parameters = _PARAMETER.findall(entry[3] or "")
        required = _REQUIRED.search(entry[4])
        x, y, z = (int(each or 1) for each in required.groups()) if required else (0, 0, 0)
        kernels.append(
            Kernel(
                entry[2],
                tuple(int(bits) // 8 * int(count or 1) for bits, _, count in parameters),
                tuple(name in mentions[entry[2]] for _, name, _ in parameters),
                (x, y, z) if required else None,
                bool(dynamic) and not dynamic.isdisjoint(_reach(entry[2], mentions)),
            )
        )
    variables = (name for how, space, name in declared if space == "global" and how != "extern")
    return Module(tuple(kernels), tuple(variables), tuple(exports))


def read_files(ptx: str) -> dict[int, str]:
    """The source files, by the numbers that debugging entries know them by."""
    return {int(number): path.replace("\\\\", "/") for number, path in _FILE.findall(ptx)}


def _body(ptx: str, start: int) -> str:
    """Inline assembly has braces of its own, also at the start of a line."""
    depth = 1
    for brace in _BRACE.finditer(ptx, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return ptx[start : brace.start()]
    return ptx[start:]


def _reach(function: str, mentions: dict[str, set[str]]) -> set[str]:
    """The words in a function and in all that it calls."""
    found, pending = {function}, [function]
    while pending:
        new = mentions[pending.pop()] - found
        found |= new
        pending += new & mentions.keys()
    return found
