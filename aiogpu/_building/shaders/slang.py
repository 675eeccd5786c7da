"""Compiles Slang through the C interface of the library in slangpy, which needs no device."""

import ctypes
import functools
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import TypeVar

from aiogpu._building.shaders import raw_buffers, slang_entries
from aiogpu._building.shaders.slang_files import UnitFiles
from aiogpu._building.shaders.unit import ShaderUnit
from aiogpu._errors import BuildError, UnsupportedError
from aiogpu._languages.text import strip_comments

T = TypeVar("T")
Take = Callable[[ctypes.CDLL, int], T]  # gets the results out of a finished request

_SLANG_SOURCE, _HLSL_SOURCE = 1, 2
_COMPUTE = 6
_UP = re.compile(r"(?:\.\.[/\\])++")
_MAIN = "aiogpu-source.slang"
_FUNCTIONS = {  # the result, then the arguments
    "spCreateSession": (c_void_p, c_char_p),
    "spCreateCompileRequest": (c_void_p, c_void_p),
    "spDestroyCompileRequest": (None, c_void_p),
    "spProcessCommandLineArguments": (c_int, c_void_p, c_void_p, c_int),
    "spSetFileSystem": (None, c_void_p, c_void_p),
    "spAddSearchPath": (None, c_void_p, c_char_p),
    "spAddPreprocessorDefine": (None, c_void_p, c_char_p, c_char_p),
    "spAddTranslationUnit": (c_int, c_void_p, c_int, c_char_p),
    "spAddTranslationUnitSourceFile": (None, c_void_p, c_int, c_char_p),
    "spAddEntryPoint": (c_int, c_void_p, c_int, c_char_p, c_int),
    "spCompile": (c_int, c_void_p),
    "spGetDiagnosticOutput": (c_char_p, c_void_p),
    "spGetCompileRequestCode": (c_void_p, c_void_p, c_void_p),
}
_OPTIONS = (
    *("-target", "spirv"),
    "-fvk-use-entrypoint-name",  # or else each is called "main"
    # Users count the parameters that they wrote, and the optimiser would drop unused ones.
    *("-preserve-params", "-O0"),
    # These warn of buffers and numbers in one parameter list, which is how kernels are written.
    *("-warnings-disable", "31106,31107"),
    # The profile only sets the version of SPIR-V, so whatever has a capability goes beyond it.
    *("-warnings-disable", "41012"),
)
_NOT_PRESERVED = "Unhandled global inst in spirv-emit"
_POINTER = re.compile(
    r"\*\s*+(?:[;>]|$)|(?:Ptr|Pointer)\s*+<"
    r"|(?:[{;\]]|\b(?:uniform|const|public|internal|typedef)\b)"
    r"\s*+[\w.:]++\s*+(?:(?:<[^;{}<>]*+>|\[\w++\])\s*+)*+\*(?!=)"
)
_POINTEE = re.compile(r'"kind": "pointer",\s*+"valueType": "([^"]*+)"')
_PLAIN = re.compile(r"bool|half|float|double|u?int(?:\d++_t)?|vector")
_DROPPED = (
    "warning: Slang can't keep the unused parameters of this source, as with an array of "
    "ByteAddressBuffer. Its kernels take no resource that all of them leave unused."
)


@functools.cache
def _session(path: str) -> tuple[ctypes.CDLL, int]:
    """A session takes a third of a second to make, so a worker keeps it."""
    try:
        library = ctypes.CDLL(path)
        functions = {**_FUNCTIONS, **slang_entries.FUNCTIONS, **raw_buffers.FUNCTIONS}
        for name, (result, *arguments) in functions.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise UnsupportedError(f"The Slang compiler can't be loaded: {error}") from error
    session = library.spCreateSession(None)
    if not session:
        raise UnsupportedError(f"The Slang compiler in {path} did not start.")
    return library, session


def run(
    path: str,
    unit: ShaderUnit,
    version: tuple[int, int],
    link: bool,
    take: Take[bytes] | None = None,
) -> tuple[bytes | None, str]:
    """The SPIR-V (empty unless `link`), or None; and the log, with the user's file names."""
    options = [*_OPTIONS, *unit.options]
    if any(option.startswith("-O") for option in unit.options):
        options.remove("-O0")
    if "-profile" not in options:
        options += ["-profile", f"spirv_{version[0]}_{version[1]}"]
    if not link:
        options.append("-no-codegen")
    elif _points_to_aggregates(path, unit, options):
        options.remove("-preserve-params")
    code, log = _run(path, unit, options, (), take or take_spirv)
    if code is None and _NOT_PRESERVED in log and "-preserve-params" in options:
        options.remove("-preserve-params")
        code, log = _run(path, unit, options, (), take or take_spirv)
        if code is not None:
            log = f"{log}\n{_DROPPED}".strip()
    return code, log


def _points_to_aggregates(path: str, unit: ShaderUnit, options: list[str]) -> bool:
    """Slang crashes when it preserves a parameter with a pointer to a struct, matrix or array."""
    texts = (*unit.sources.values(), *dict(unit.defines).values())
    if not any(_POINTER.search(strip_comments(text)) for text in texts):
        return False  # which saves most sources a second reading
    reflection = _run(path, unit, [*options, "-no-codegen"], (), _reflection)[0]
    return not all(map(_PLAIN.fullmatch, _POINTEE.findall(reflection or "")))


def to_cuda(
    path: str, unit: ShaderUnit, entries: Sequence[str]
) -> tuple[tuple[str, str] | None, str]:
    """CUDA C++ and the JSON that describes its parameters, or None; and the log."""
    # The last warning is that `main` gets another name.
    options = ["-target", "cuda", "-warnings-disable", "31106,31107,40100", *unit.options]
    return _run(path, unit, options, entries, _take_cuda)


def _run(
    path: str, unit: ShaderUnit, options: list[str], entries: Sequence[str], take: Take[T]
) -> tuple[T | None, str]:
    if macro := next((name for name in dict(unit.defines) if "(" in name), None):
        raise UnsupportedError(f"Slang can't be given {macro} as a define: put it in a header.")
    try:
        with tempfile.TemporaryDirectory(prefix="aiogpu-") as folder:
            files = _write_files(Path(folder).resolve(), unit)
            code, log = _compile(path, unit, files, options, entries, take)
    except OSError as error:
        raise BuildError(f"The files for the Slang compiler can't be written: {error}") from error
    # Slang may give a path from the working directory, so it is known by its end.
    for file, name in sorted(files.items(), key=lambda pair: -len(str(pair[0]))):
        parts = file.relative_to(Path(folder).resolve().parent).parts
        place = r"(?m)(^ *--> |^)[^\n]*?" + r"[/\\]".join(map(re.escape, parts))
        log = re.sub(place, r"\g<1>" + name.replace("\\", r"\\"), log)
    return code, log


def _write_files(folder: Path, unit: ShaderUnit) -> dict[Path, str]:
    """Write the source (first in the result) and the headers, all inside `folder`."""
    headers = {os.path.normpath(name): text for name, text in dict(unit.headers).items()}
    # Deep enough that no `../` in a name or an include leads out, to other people's files.
    runs = _UP.findall("\n".join((unit.text, *headers, *headers.values())))
    climb = max(map(len, runs), default=0) // 3
    root = folder.joinpath(*["up"] * climb)
    files = {root / _MAIN: (unit.name, unit.text)}
    for name, text in headers.items():
        if not Path(name).anchor:  # `UnitFiles` serves the others
            files[Path(os.path.normpath(root / name))] = name, text
    for file, (_, text) in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.encode())
    return {file: name for file, (name, _) in files.items()}


def _compile(
    path: str,
    unit: ShaderUnit,
    written: dict[Path, str],
    options: list[str],
    entries: Sequence[str],
    take: Take[T],
) -> tuple[T | None, str]:
    library, session = _session(path)
    files, main = UnitFiles(library, unit, written), next(iter(written))
    request = library.spCreateCompileRequest(session)
    try:
        library.spSetFileSystem(request, files.address)
        words = (c_char_p * len(options))(*map(os.fsencode, options))
        status = library.spProcessCommandLineArguments(request, words, len(words))
        if status >= 0:
            for folder in (str(main.parent), *unit.include_dirs):
                library.spAddSearchPath(request, os.fsencode(folder))
            for name, value in dict(unit.defines).items():
                library.spAddPreprocessorDefine(request, name.encode(), value.encode())
            language = _HLSL_SOURCE if unit.hlsl else _SLANG_SOURCE
            index = library.spAddTranslationUnit(request, language, None)
            library.spAddTranslationUnitSourceFile(request, index, os.fsencode(main))
            for name in entries:
                library.spAddEntryPoint(request, index, name.encode(), _COMPUTE)
            status = library.spCompile(request)
        log = (library.spGetDiagnosticOutput(request) or b"").decode(errors="replace").strip()
        return None if status < 0 else take(library, request), log
    finally:
        library.spDestroyCompileRequest(request)


def _code(library: ctypes.CDLL, request: int) -> bytes:
    size = c_size_t()
    code = library.spGetCompileRequestCode(request, ctypes.byref(size))
    return ctypes.string_at(code, size.value) if code else b""


def take_spirv(library: ctypes.CDLL, request: int) -> bytes:
    if not (spirv := _code(library, request)):
        return spirv
    spirv = raw_buffers.mark(library, request, spirv)
    return slang_entries.list_parameters(library, request, spirv)


def _take_cuda(library: ctypes.CDLL, request: int) -> tuple[str, str]:
    return _code(library, request).decode(errors="replace"), _reflection(library, request)


def _reflection(library: ctypes.CDLL, request: int) -> str:
    """As JSON."""
    blob = c_void_p()
    to_json = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)(
        ("spReflection_ToJson", library)
    )
    if to_json(library.spGetReflection(request), request, ctypes.byref(blob)) < 0:
        raise BuildError("Slang did not describe the parameters.")
    # The methods of an `ISlangBlob` that follow `queryInterface` and `addRef`.
    methods = ctypes.cast(blob, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0][2:5]
    release, start, size = map(ctypes.CFUNCTYPE(c_size_t, c_void_p), methods)
    reflection = ctypes.string_at(start(blob), size(blob))
    release(blob)
    return reflection.decode(errors="replace")
