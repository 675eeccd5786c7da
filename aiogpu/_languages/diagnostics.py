"""Reads the logs of many compilers, and words one message in terms of the user's own files."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from aiogpu._errors import BuildError, Diagnostic
from aiogpu._languages.characters import FOREIGN, foreign_character
from aiogpu._languages.limits import MAX_DIAGNOSTICS
from aiogpu._languages.text import blank_comments

_SHOWN = 20  # diagnostics in a message; the rest are in `BuildError.diagnostics`
_WIDTH = 200  # of a quoted source line
_LONGEST = 2000  # of a log line; this bounds the work of each pattern below

_SEVERITY = r"(?P<severity>(?i:(?:fatal |internal |catastrophic )?error|warning|note|remark))"
_NUMBER = r"\d{1,9}"
_PLACE = rf"(?P<file>\S.*?):(?P<line>{_NUMBER})(?::(?P<column>{_NUMBER}))?"
_CODE = r"(?:\[\w+\]| [A-Z]?\d+)?"
_PLACED = [
    re.compile(pattern)
    for pattern in (
        # PoCL and glslangValidator
        rf"{_SEVERITY}: {_PLACE}(?: <Spelling=.*?:\d++>)?: (?P<message>.*)",
        # clang, NVIDIA, Intel and glslc
        rf"{_PLACE}: ?{_SEVERITY}: (?P<message>.*)",
        # Slang, before it took up arrows
        rf"(?P<file>\S.*?)\((?P<line>{_NUMBER})(?:, ?(?P<column>{_NUMBER}))?\): "
        rf"{_SEVERITY}{_CODE}: (?P<message>.*)",
        # EDG front ends
        rf'"(?P<file>[^"]*)", line (?P<line>{_NUMBER}): {_SEVERITY}: (?P<message>.*)',
    )
]
# Lines of PTX mean nothing to the user, so ptxas messages have no place.
_UNPLACED = re.compile(
    rf"(?:ptxas (?:[^;]*; )?|(?:\S.*?: )??)(?:{_SEVERITY}|fatal){_CODE} *+: (?P<message>.+)"
)
_ARROW = re.compile(rf" *+(?:-->|╭─+[\[ ]?) ?{_PLACE}\]?$")
_LABEL = re.compile(r" *+[|│] *+[\^─┬]++[-~]*+ (.+)")
_CARET = re.compile(r"[ \t~|]*+\^[ \t~^]*+$")
_TOKEN = re.compile(r"(?:undefined identifier )?'([^']+)'(?: :|\.$)")
_HALF_CHARACTER = "'\ufffd' : "  # glslang quotes only the first byte of one
_COLOUR = re.compile(r"\x1b\[[0-9;]*+m")
_UNRESOLVED = re.compile(
    r"(?:Unresolved extern (?:function|variable)|Cannot find symbol|[Uu]ndefined reference to"
    r"|[Uu]ndefined (?:hidden )?symbol:?|[Uu]nresolved external symbol"
    r"|Symbols not found: \["
    r"|No function definition \(body\) found: *+\n(?:[^\n]{1,500}:)?)"
    r"\s++[`'\"]?(?!in kernel library)([\w$]++)"
)
_INTEL_UNRESOLVED = re.compile(r"^(\w++) is undefined", re.M)
_NOISE = re.compile(
    r"(?:'#?\w*' : )?compilation terminated|\d+ compilation errors?\b|Ptx assembly aborted"
    r"|compilation ceased|import failed due to compilation error"
)
# glslang stops reading at an error, and then misses all that came after it.
_ECHO = re.compile(r"Missing entry point|^missing #endif|^undefined reference to")
# What compilers call the text that they were handed.
_UNNAMED = re.compile(
    r"<(?:kernel|source|stdin|program source)>|stdin|input\.cl|program_source|\d+"
    r"|(?:.*[/\\])?(?:tempfile[_-]\w+|temp_\w+|OCL\w+|CompileSource|program)\.cl"
)


def build_error(
    log: str,
    sources: Mapping[str, str],
    main: str,
    headline: str | None = None,
) -> BuildError:
    """The error for a failed build.

    `sources` maps the user's file names to their texts, and `main` names the one that was
    compiled.
    """
    found = read_log(log, sources, main)
    lines = [headline or f"{main} did not build"]
    if any(item.severity == "error" for item in found):
        shown = _most_telling(found)
        lines += map(format_diagnostic, shown)
        if len(found) > len(shown):
            lines.append(f"({len(found) - len(shown)} more in this error's diagnostics)")
        if note := foreign_character(found, sources):
            lines.append(note)
    elif log.strip():
        lines.append(log.strip()[-4000:])
    return BuildError("\n".join(lines), log, found)


def _most_telling(found: list[Diagnostic]) -> list[Diagnostic]:
    if len(found) <= _SHOWN:
        return found
    return [item for item in found if item.severity == "error"][:_SHOWN]


def read_log(log: str, sources: Mapping[str, str], main: str) -> list[Diagnostic]:
    """The distinct messages of a log, in order, each with its source line if that is known."""
    found: dict[Diagnostic, None] = {}
    lines: dict[str, list[str]] = {}
    for item in _entries(log):
        if item.file is not None:
            file = _user_name(item.file, sources, main)
            if item.severity == "note" and sources and file == "cl_kernel.h":
                continue  # about NVIDIA's built-in declarations, which the user can't see
            if file in sources and file not in lines:
                lines[file] = sources[file].split("\n")
            item = _place(replace(item, file=file), lines.get(file, []))
        found[item] = None
    items = list(found)
    for at, item in enumerate(items):
        if item.line and item.severity == "error":
            return items[: at + 1] + [d for d in items[at + 1 :] if not _ECHO.search(d.message)]
    return items


def _entries(log: str) -> Iterator[Diagnostic]:
    log = _COLOUR.sub("", log)
    symbols = dict.fromkeys(_UNRESOLVED.findall(log) + _INTEL_UNRESOLVED.findall(log))
    lines = [line[:_LONGEST].rstrip() for line in log.split("\n")]
    seen: set[Diagnostic] = set()
    for at, line in enumerate(lines):
        if len(seen) == MAX_DIAGNOSTICS:
            break
        item = _entry(line, [*lines[at + 1 : at + 5], ""])
        if item is None or item in seen or _NOISE.match(item.message):
            continue
        if item.line is None and (
            _UNRESOLVED.search(line) or "No function definition (body)" in line
        ):
            continue
        seen.add(item)
        yield item
    for symbol in list(symbols)[: MAX_DIAGNOSTICS - len(seen)]:
        yield Diagnostic(None, None, None, f"undefined reference to '{symbol}'")


def _entry(line: str, following: list[str]) -> Diagnostic | None:
    if ":" not in line:
        return None
    match = next(filter(None, (pattern.match(line) for pattern in _PLACED)), None)
    if match is None and _CARET.match(following[0]):  # a quoted source line, whatever it says
        return None
    if (match := match or _UNPLACED.match(line)) is None:
        return None
    parts = match.groupdict()
    if "line" not in parts and (arrow := _ARROW.match(following[0])):
        parts |= arrow.groupdict()
        # Slang's heading is the kind of error; the particulars stand beside the caret.
        if label := next(filter(None, map(_LABEL.match, following)), None):
            fuller = label[1].startswith(parts["message"])
            parts["message"] = label[1] if fuller else f"{parts['message']}: {label[1]}"
    severity = (parts["severity"] or "error").lower().split()[-1]
    return Diagnostic(
        file=parts.get("file"),
        line=int(parts.get("line") or 0) or None,
        column=int(parts.get("column") or 0) or None,
        message=parts["message"].strip().removeprefix("'' :").strip(),
        severity="note" if severity == "remark" else severity,
    )


def _user_name(name: str, sources: Mapping[str, str], main: str) -> str:
    if name in sources:
        return name
    path = "/" + name.replace("\\", "/").replace("/./", "/").removeprefix("./")
    if copies := [known for known in sources if path.endswith("/" + known)]:
        return max(copies, key=len)
    return main if _UNNAMED.fullmatch(name) else name


def _place(item: Diagnostic, lines: list[str]) -> Diagnostic:
    """Add the source line, and make the column count characters."""
    if item.line is None or item.line > len(lines):
        return item
    line, column = lines[item.line - 1], item.column
    if item.message.startswith(_HALF_CHARACTER):
        item = replace(item, message=item.message.removeprefix(_HALF_CHARACTER))
        foreign = FOREIGN.search(blank_comments(line))
        column = foreign.start() + 1 if foreign else None
    elif column is not None and not line.isascii():  # compilers count bytes
        before = line[:column].encode(errors="replace")[: column - 1]
        column = len(before.decode(errors="ignore")) + 1
    elif column is None and (token := _TOKEN.match(item.message)):
        # glslang and older Slang give no column, but a quoted token has one if it occurs once.
        word = r"\b" if token[1].isidentifier() else ""
        places = re.finditer(word + re.escape(token[1]) + word, line[:_LONGEST])
        starts = [place.start() for place in places]
        column = starts[0] + 1 if len(starts) == 1 else None
    return replace(item, column=column, source_line=line)


def format_diagnostic(item: Diagnostic) -> str:
    """`file:line:column: severity: message`, then the source line and a caret."""
    place = ":".join(str(part) for part in (item.file, item.line, item.column) if part)
    text = f"{place}{': ' if place else ''}{item.severity}: {item.message}"
    if not (line := item.source_line) or line.isspace():
        return text
    at = min(item.column - 1, len(line)) if item.column else len(line) - len(line.lstrip())
    start = max(0, at - _WIDTH // 2) if len(line) > _WIDTH else 0
    indent = re.sub(r"[^\t]", " ", line[start:at])  # tabs stay, to line up at any tab width
    return f"{text}\n    {line[start : start + _WIDTH]}\n    {indent}^"
