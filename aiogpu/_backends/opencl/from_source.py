"""For a driver that refuses its own binaries: a part holds its source, and is built again to load.

A worker still builds it first, so only source that is known to compile meets the user's process.
"""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_void_p
from pathlib import Path
from typing import Any

from aiogpu._backends.artifacts import Part, Target
from aiogpu._backends.opencl.api import check, create
from aiogpu._backends.opencl.compiler import Compiler
from aiogpu._backends.opencl.context import Context, Owned
from aiogpu._backends.opencl.kernels import Kernel
from aiogpu._errors import BuildError

_DOING = "loading a program"
_FOLDER = "<aiogpu folder>"  # stands for the one in which a unit's headers were laid out


def compiler_for(target: Target) -> Compiler:
    return Compiler(target) if target.takes_binaries else _SourceKeeper(target)


class _SourceKeeper(Compiler):
    """Gives the way that a program was made in place of its binary."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._made: dict[int, dict[str, Any]] = {}

    def build(self, source: str, options: Sequence[str]) -> Any:
        return self._note(super().build(source, options), options)

    def compile(self, source: str, options: Sequence[str]) -> Any:
        return self._note(super().compile(source, options), options)

    def link(self, objects: Sequence[Any], options: Sequence[str]) -> Any:
        program = super().link(objects, options)
        units = [unit for each in objects for unit in self._made[each.int_ptr]["units"]]
        self._made[program.int_ptr] = {"units": units, "link": " ".join(options)}
        return program

    def object_binary(self, program: Any) -> bytes:
        self._made.clear()
        return b""

    def binary(self, program: Any, options: Sequence[str]) -> tuple[bytes, str]:
        made = self._made[program.int_ptr]
        self._made.clear()
        return json.dumps(made).encode(), ""

    def _note(self, program: Any, options: Sequence[str]) -> Any:
        """The working directory holds the unit's headers, and links to the folders to search."""
        # By its last name alone, as macOS has two paths for a temporary folder.
        here = re.compile(rf'"[^"\n]*/{re.escape(Path.cwd().name)}(?=/)')
        files, links = {}, {}
        for folder, folders, names in os.walk("."):
            for path in (Path(folder, name) for name in folders + names):
                if path.is_symlink():
                    links[str(path)] = os.readlink(path)
                elif path.is_file():
                    files[str(path)] = here.sub(f'"{_FOLDER}', path.read_bytes().decode())
        source = here.sub(f'"{_FOLDER}', program.get_info(self._cl.program_info.SOURCE))
        options = [re.sub(r"^-I(?=\w)", f"-I{_FOLDER}/", option) for option in options]
        unit = {"source": source, "options": " ".join(options), "files": files, "links": links}
        self._made[program.int_ptr] = {"units": [unit], "link": None}
        return program


def load(context: Context, part: Part) -> dict[str, Kernel]:
    made, cl = json.loads(part.binary), context.api
    try:
        units = [_make(context, unit, made["link"] is None) for unit in made["units"]]
    except OSError as error:
        raise BuildError(f"can't lay out a program's headers for the driver: {error}") from error
    program = units[0]
    if made["link"] is not None:
        inputs = (c_void_p * len(units))(*(unit.handle for unit in units))
        head = (context.handle, 1, byref(context.device), os.fsencode(made["link"]))
        handle = create(cl.clLinkProgram, _DOING, *head, len(units), inputs, None, None)
        program = context.own(cl.clReleaseProgram, handle)
    return {signature.name: Kernel(context, program, signature) for signature in part.signatures}


def _make(context: Context, unit: dict[str, Any], whole: bool) -> Owned:
    cl = context.api
    with tempfile.TemporaryDirectory(prefix="aiogpu-", ignore_cleanup_errors=True) as folder:
        for name, text in unit["files"].items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.replace(_FOLDER, folder).encode())
        for name, target in unit["links"].items():
            with contextlib.suppress(FileExistsError):
                os.symlink(target, Path(folder, name))
        source = c_char_p(unit["source"].replace(_FOLDER, folder).encode())
        handle = create(
            cl.clCreateProgramWithSource, _DOING, context.handle, 1, byref(source), None
        )
        program = context.own(cl.clReleaseProgram, handle)
        options = os.fsencode(unit["options"].replace(_FOLDER, folder))
        head = (handle, 1, byref(context.device), options)
        if whole:
            check(cl.clBuildProgram(*head, None, None), _DOING)
        else:
            check(cl.clCompileProgram(*head, 0, None, None, None, None), _DOING)
    return program
