"""Which parameters a kernel surely only reads, told at a glance, before it has been translated.

Until it is built, a launch counts as writing all the others: other work on them waits for the
compiler, and a mistake in the kernel spoils them.
"""

import dis
import re
from collections.abc import Sequence
from types import CodeType

_STORE = dis.opmap["STORE_SUBSCR"]
_BARE_NAME = re.compile(r"(?<![\w.])(?<!\blen\()(\w++)(?! *[\[.])")
_NAME = re.compile(r"\w*")


def only_read(code: CodeType, lines: Sequence[str]) -> set[str]:
    """Those that are only ever indexed or asked for an attribute, and not ahead of an `=`."""
    suspects, numbers = set[str](), set[int]()
    places = zip(code.co_code[::2], code.co_positions(), strict=False)
    for operation, (first, last, column, end_column) in places:
        if first and last and end_column:
            numbers |= {first, last}
        if operation == _STORE:
            if first is None or column is None or first > len(lines):
                return set()
            suspects.update(_NAME.findall(lines[first - 1][column:])[:1])
    body = lines[min(numbers) - 1 : max(numbers)] if numbers else ()
    text = "\n".join(line.partition("#")[0] for line in body)
    if not text or not text.isascii():  # columns count bytes, and Python normalises names
        return set()
    return set(code.co_varnames) - suspects - set(_BARE_NAME.findall(text))
