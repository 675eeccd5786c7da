"""Telling a function from an edited one, however the module around it was compiled."""

import dis
import sys
from types import CodeType
from typing import Any

# Those that depend on which names the module imports, or on nothing that a kernel feels.
_IGNORED = ("CACHE", "NOP", "EXTENDED_ARG", "PUSH_NULL", "RESUME")
_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_ATTRIBUTE_FLAGS = int(sys.version_info >= (3, 12))  # bits below the number of the name


def bytecode(code: CodeType) -> list[Any]:
    """As plain data. It is quick, and leaves the work to `fingerprint`."""
    constants = [
        repr(c) if isinstance(c, int | float | str | tuple) else "" for c in code.co_consts
    ]
    return [code.co_code.hex(), code.co_names, code.co_varnames, constants]


def fingerprint(text: str, names: list[str], variables: list[str], constants: list[str]) -> object:
    """Of what `bytecode` gives."""
    code, steps, high = bytes.fromhex(text), list[object](), 0
    targets = set(dis.findlabels(code))  # type: ignore[arg-type]
    for at in range(0, len(code), 2):
        operation, argument = code[at], high | code[at + 1]
        name = dis.opname[operation].replace("_BORROW", "")
        high = argument << 8 if operation == dis.EXTENDED_ARG else 0
        steps += ["target"] * (at in targets)
        if name in _OF_ATTRIBUTES:
            steps.append(names[argument >> _ATTRIBUTE_FLAGS])
        elif name == "LOAD_GLOBAL":
            steps.append(names[argument >> 1])
        elif operation in dis.hasconst:
            steps.append((name, constants[argument]))
        elif name not in _IGNORED:
            steps.append((name, operation in dis.hasjrel or argument))
    return steps, list(variables)
