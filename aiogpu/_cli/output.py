"""Printing. Names, paths and source lines are the user's text, so nothing is read as markup."""

from rich.console import Console
from rich.text import Text


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def line(*parts: str | tuple[str, str], stderr: bool = False) -> None:
    """Prints text and (text, style) pairs. Wrapping would part a source line from its caret."""
    console(stderr).print(Text.assemble(*parts), soft_wrap=True)


def error(message: str) -> None:
    line(("error: ", "bold red"), message, stderr=True)


def size(nbytes: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{round(nbytes, 1):g} {unit}"
        nbytes /= 1024
    return f"{round(nbytes, 1):g} TiB"


def count(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"
