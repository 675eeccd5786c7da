"""The `aiogpu` command. Its status is 0 for success, 1 for failure and 2 for wrong usage."""

import argparse
import io
import sys
from collections.abc import Sequence

from aiogpu._cli import build, cache, devices, doctor, output
from aiogpu._errors import Error


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        # File names and source lines may hold what the terminal's encoding lacks.
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")
    options = make_parser().parse_args(arguments)
    try:
        return 0 if options.run(options) else 1
    except Error as error:
        output.error(str(error))
        return 1
    except KeyboardInterrupt:
        return 130


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="aiogpu", description="Lists and checks devices, builds kernels, manages the cache."
    )
    parser.add_argument("--version", action="version", version=f"aiogpu {doctor.version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module, summary in (
        ("devices", devices, "list the devices, best first"),
        ("doctor", doctor, "run a kernel on each device, and say what to install"),
        ("build", build, "check kernel files, print their signatures and warm the cache"),
        ("cache", cache, "show or clear the build cache"),
    ):
        module.configure(commands.add_parser(name, help=summary, description=summary))
    return parser
