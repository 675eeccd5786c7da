"""`aiogpu build`: all files at once, each on a device that can run its language."""

import argparse
import contextlib
import os
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
from rich import progress

from aiogpu._api import opening
from aiogpu._api.device import Device
from aiogpu._api.program import Program
from aiogpu._backends.registry import LANGUAGES, descriptor_for_language
from aiogpu._cli import cache, output
from aiogpu._errors import ArgumentError, Error
from aiogpu._languages.text import SPIRV_MAGIC, decode, guess_language

_ENOUGH_TO_GUESS = 1 << 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A later gpu.build finds the result if its device and options are the same."
    add = parser.add_argument
    add(
        "files",
        metavar="FILE",
        nargs="+",
        type=Path,
        help="OpenCL C, CUDA, GLSL, HLSL, Slang or SPIR-V",
    )
    add("--device", metavar="SELECTOR", help="default: AIOGPU_DEVICE, else the best for each file")
    add("--language", choices=LANGUAGES, help="default: guessed")
    for flag, name, form, kind, meaning in (
        ("-D", "defines", "NAME[=VALUE]", _define, "define a macro"),
        ("-I", "include_dirs", "DIR", str, "look for includes here too"),
        ("--constant", "constants", "NAME=VALUE", _constant, "set a specialisation constant"),
        ("--instance", "instances", "NAME", str, "of a CUDA template, such as 'scale<float>'"),
        ("--option", "options", "OPTION", str, "for the compiler, as in --option=-cl-mad-enable"),
    ):
        add(flag, dest=name, metavar=form, type=kind, help=meaning, action="append", default=[])
    add("--split", action=argparse.BooleanOptionalAction, help="one driver program per kernel")
    add("--timeout", metavar="SECONDS", type=float, default=120.0, help="default: 120")
    cache.add_directory_option(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> bool:
    return anyio.run(_build_all, options)


async def _build_all(options: argparse.Namespace) -> bool:
    paths = list(dict.fromkeys(options.files))
    async with AsyncExitStack() as stack:
        devices: dict[str | None, Device] = {}
        started: dict[Path, Program | Error] = {}
        selectors = {path: _selector(path, options) for path in paths}
        for selector in dict.fromkeys(selectors.values()):
            try:
                opened = opening.open(selector, cache_dir=options.cache_dir)
                devices[selector] = await stack.enter_async_context(opened)
            except Error as error:
                # The files of the other backends can still be checked.
                started.update({path: error for path in paths if selectors[path] == selector})
        for path in paths:
            if path not in started:
                started[path] = _start(devices[selectors[path]], path, options)
        errors = await _wait([build for build in started.values() if isinstance(build, Program)])
        good = 0
        for path in paths:
            build = started[path]
            if isinstance(build, Program):
                good += _report(path, devices[selectors[path]], build, errors.get(build))
            else:
                output.line((f"{path}: failed", "bold red"), f"\n{build}", stderr=True)
    output.line(f"Built {good} of {output.count(len(paths), 'file', 'files')}")
    return good == len(paths)


def _start(gpu: Device, path: Path, options: argparse.Namespace) -> Program | Error:
    try:
        return gpu.build(
            path,
            language=options.language,
            defines=dict(options.defines),
            include_dirs=options.include_dirs,
            options=options.options,
            instances=options.instances,
            constants=dict(options.constants),
            split=options.split,
            timeout=options.timeout,
        )
    except ArgumentError:
        raise  # the options are wrong, for every file alike
    except Error as error:
        return error


async def _wait(programs: list[Program]) -> dict[Program, Error]:
    errors: dict[Program, Error] = {}
    console = output.console(stderr=True)
    bar = progress.Progress(
        "Building",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=console,
        transient=True,
    )
    row = bar.add_task("", total=len(programs))

    async def wait(program: Program) -> None:
        try:
            await program
        except Error as error:
            errors[program] = error
        bar.advance(row)

    # Not `disable=`, with which rich before 14.3 still prints an empty line.
    with bar if console.is_terminal else contextlib.nullcontext():
        async with anyio.create_task_group() as group:
            for program in programs:
                group.start_soon(wait, program)
    return errors


def _report(path: Path, gpu: Device, program: Program, error: Error | None) -> bool:
    where = f"{gpu.info.name} ({gpu.backend})"
    if error is not None:
        output.line((f"{path}: failed", "bold red"), f" on {where}\n{error}", stderr=True)
    if error is None or program.kernels:
        kernels = output.count(len(program.kernels), "kernel", "kernels")
        how = "cached" if program.cached else "built"
        output.line((str(path), "bold"), f": {kernels} {how} for {where}")
    for name in sorted(program.kernels):
        signature = program._build.loaded[name][0].signature
        local = f"  local size {signature.local_size}" if signature.local_size else ""
        output.line(f"  {signature}", (local, "dim"))
        if signature.unsupported:
            output.line((f"    can't be launched: {signature.unsupported}", "yellow"))
    if error is None and program.log.strip():
        output.line(program.log.strip(), stderr=True)
    return error is None


def _selector(path: Path, options: argparse.Namespace) -> str | None:
    if options.device or os.environ.get("AIOGPU_DEVICE", "").strip():
        return options.device or None
    language = options.language or guess_language("", str(path)) or _language_of_code(path)
    return descriptor_for_language(language).name if language in LANGUAGES else None


def _language_of_code(path: Path) -> str | None:
    try:
        if not path.is_file():  # opening a pipe might never return
            return None
        with path.open("rb") as file:
            head = file.read(_ENOUGH_TO_GUESS)
        return "spirv" if head.startswith(SPIRV_MAGIC) else guess_language(decode(head), None)
    except (OSError, Error):
        return None  # the build says what is wrong with it


def _define(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    return name, value if equals else "1"


def _constant(text: str) -> tuple[str | int, float]:
    name, _, value = text.partition("=")
    key = int(name) if name.isdecimal() else name
    if value.lower() in ("true", "false"):
        return key, value.lower() == "true"
    for number in (int, float):
        try:
            return key, number(value)
        except ValueError:
            continue
    raise argparse.ArgumentTypeError(f"write it like WIDTH=64, 0=1.5 or FAST=true, not {text!r}")
