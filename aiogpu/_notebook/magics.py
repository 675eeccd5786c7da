"""The `%%aiogpu` cell magic.

A magic is a plain call, so it can't wait for a build without blocking the loop. This one starts the
build and returns an awaitable, and an input transformer puts `await` in front of the call. The cell
then ends with its build, fails with it, and can be interrupted like any other that awaits.
"""

import argparse
import dataclasses
import keyword
import re
import shlex
from collections.abc import Generator
from typing import Any, NoReturn

from IPython.core.error import UsageError

from aiogpu._api.device import Device
from aiogpu._api.opening import open_devices
from aiogpu._api.program import Program
from aiogpu._backends.registry import BACKENDS, LANGUAGES
from aiogpu._errors import BuildError
from aiogpu._log import logger

_CALL = "get_ipython().run_cell_magic('aiogpu', "
_UNNAMED = "<source>"
_ES_VERSION = re.compile(r"\s*#\s*version\s+\d+\s+es\b.*")
_BRACED_NAME = re.compile(r"=\{([A-Za-z_]\w*)\}$")
_RED, _PLAIN = "\x1b[31m", "\x1b[0m"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage()}")


def _make_parser() -> _Parser:
    parser = _Parser("%%aiogpu", description="Builds the cell's kernels.", add_help=False)
    add = parser.add_argument
    add("name", nargs="?", help="the program's variable; without it, each kernel gets its own")
    add("--device", metavar="VARIABLE", help="the device, if several are open")
    add("--only", choices=list(BACKENDS), help="skip the cell on the other backends")
    written = [name for name in LANGUAGES if name != "spirv"]  # a cell holds text
    add("--language", choices=written, help="guessed if left out")
    add("-D", dest="defines", action="append", default=[], metavar="NAME[=VALUE]", help="a define")
    add("-I", dest="folders", action="append", default=[], metavar="FOLDER", help="for includes")
    add("--instance", action="append", default=[], metavar="NAME", help="such as scale<float>")
    add("--options", default="", help='for the compiler, as in --options="-cl-mad-enable"')
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for the compiler")
    return parser


def _words(line: str) -> list[str]:
    words = shlex.split(line, comments=True)
    # A compiler's options begin with a dash, so argparse would take them for its own.
    while "--options" in words[:-1]:
        at = words.index("--options")
        words[at : at + 2] = [f"--options={words[at + 1]}"]
    return words


class _Magic:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._raw_cell = ""  # while one is running
        self.parser = _make_parser()

    def before_cell(self, info: Any) -> None:
        self._raw_cell = info.raw_cell or ""

    def after_cell(self, result: object) -> None:
        self._raw_cell = ""

    def add_await(self, lines: list[str]) -> list[str]:
        # What is transformed during a cell is the body of a magic like %%time, which can't await.
        can_await = self._shell.autoawait and not self._raw_cell
        if can_await and len(lines) == 1 and lines[0].startswith(_CALL):
            return [f"await {lines[0]}"]
        return lines

    def run(self, line: str, cell: str) -> "_CellBuild | _Skipped":
        try:
            arguments = self.parser.parse_args(_words(line))
        except ValueError as error:
            self.parser.error(str(error))
        name = arguments.name
        if name is not None and (not name.isidentifier() or keyword.iskeyword(name)):
            self.parser.error(f"{name!r} can't be the name of a variable")
        if type(self._shell.user_ns.get(name)) is Device:
            self.parser.error(f"the program would replace the device {name!r}; use --device {name}")
        if arguments.instance and name is None:
            first = arguments.instance[0]
            self.parser.error(f"with --instance, name the program, to reach program[{first!r}]")
        for define in arguments.defines:
            # IPython expands nothing on a line where one name is unknown, and does not say so.
            if (left := _BRACED_NAME.search(define)) and left[1] not in self._shell.user_ns:
                self.parser.error(f"-D {define}: there is no variable {left[1]!r}")
        device = self._device(arguments.device, arguments.only)
        if device is None:
            return _Skipped()
        pairs = (define.partition("=") for define in arguments.defines)
        program = device.build(
            self._in_place(cell),
            language=arguments.language,
            defines={key: value if equals else "1" for key, equals, value in pairs},
            include_dirs=[*arguments.folders, "."],
            options=arguments.options,
            instances=arguments.instance,
            timeout=arguments.timeout,
        )
        return _CellBuild(program, name, self._shell.user_ns)

    def _device(self, variable: str | None, only: str | None) -> Device | None:
        """None if the cell is for another backend."""
        namespace = self._shell.user_ns
        if variable is not None:
            if not isinstance(namespace.get(variable), Device):
                raise UsageError(f"--device names a variable with a device; {variable!r} is none")
            found = {namespace[variable]: variable}
        else:
            # Named ones first: the output history keeps alive a device whose cell was run again.
            working = open_devices()
            found = {
                value: key
                for key, value in namespace.items()
                if type(value) is Device and value in working and not key.startswith("_")
            } or dict.fromkeys(working, "(no variable)")
        if not found:
            raise UsageError("no device is open; first run `gpu = await aiogpu.open()`")
        found = {device: key for device, key in found.items() if only in (None, device.backend)}
        if len(found) > 1:
            names = ", ".join(found.values())
            raise UsageError(f"several devices are open ({names}); pick one with --device")
        return next(iter(found), None)

    def _in_place(self, cell: str) -> str:
        """The source, with a blank for each line above it, so that its numbers are the cell's."""
        heading = re.search(r"^[ \t]*%%aiogpu\b", self._raw_cell, re.M)
        blanks = "\n" * (1 + (self._raw_cell.count("\n", 0, heading.start()) if heading else 0))
        if version := _ES_VERSION.match(cell):  # which must be on the very first line
            return (
                version[0].strip() + blanks + "\n" * version[0].count("\n") + cell[version.end() :]
            )
        return blanks + cell


class _CellBuild:
    """Sets the cell's variables once it is built, whether or not it is awaited."""

    def __init__(self, program: Program, name: str | None, namespace: dict[str, Any]) -> None:
        self._program = program
        self._name = name
        self._namespace = namespace
        self._awaited = False
        self._changed(None)

    def __await__(self) -> Generator[Any, None, Program]:
        self._awaited = True
        try:
            return (yield from self._program.__await__())
        except BuildError as error:
            raise _in_cell(error) from None
        finally:
            self._program.withdraw()  # if interrupted

    def __repr__(self) -> str:
        return repr(self._program)

    def _changed(self, _: object) -> None:
        program = self._program
        if not program.done():
            program._build.callbacks[self._changed] = None
        elif program.status == "done":
            self._namespace.update({self._name: program} if self._name else program.kernels)
        elif program.status == "failed" and not self._awaited:
            # The build takes this callback for a waiter, and so does not warn.
            outcome = program._build.outcome
            logger().warning("build failed", program="cell", error=str(outcome and outcome.error))


class _Skipped:
    def __await__(self) -> Generator[Any, None, None]:
        yield from ()

    def __repr__(self) -> str:
        return "<%%aiogpu: skipped, as it is for another backend>"


def _in_cell(error: BuildError) -> BuildError:
    """The error, placed in the cell, and shown without Python's frames, which explain nothing."""
    message = re.sub(rf"^{_UNNAMED}", "cell", str(error), flags=re.M)
    diagnostics = [
        dataclasses.replace(each, file="cell") if each.file == _UNNAMED else each
        for each in error.diagnostics
    ]
    placed = type(error)(message, error.log, diagnostics)
    lines = f"{_RED}{type(error).__name__}{_PLAIN}: {message}".split("\n")
    vars(placed)["_render_traceback_"] = lambda: lines
    return placed


def register(shell: Any) -> None:
    """Adds the magic, in place of any that an earlier `%load_ext` added."""
    transformers = shell.input_transformers_post
    for old in [each for each in transformers if getattr(each, "__module__", "") == __name__]:
        transformers.remove(old)
        shell.events.unregister("pre_run_cell", old.__self__.before_cell)
        shell.events.unregister("post_run_cell", old.__self__.after_cell)
    magic = _Magic(shell)

    def aiogpu(line: str, cell: str) -> object:
        return magic.run(line, cell)

    aiogpu.__doc__ = magic.parser.format_help()
    shell.register_magic_function(aiogpu, "cell", "aiogpu")
    shell.events.register("pre_run_cell", magic.before_cell)
    shell.events.register("post_run_cell", magic.after_cell)
    transformers.append(magic.add_await)
