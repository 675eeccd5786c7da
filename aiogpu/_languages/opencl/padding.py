"""Gives kernels without arguments one that nobody sees, for drivers that can't describe them."""

import re

from aiogpu._languages.text import blank_comments

NAME = "aiogpu_unused_"
_EMPTY = re.compile(r"\b(\w++)\s*+\(\s*+((?:void\b)?)\s*+\)")
_KERNEL = re.compile(r"\b(?:__)?kernel\b")
_CALL = re.compile(r"\b(\w++)\s*+\(")
_LOOK_BACK = 512


def pad_empty_kernels(text: str) -> str:
    """Line numbers stay. A kernel that is declared twice, or called, is left as it is."""
    code = blank_comments(text)
    uses: dict[str, int] = {}
    for name in _CALL.findall(code):
        uses[name] = uses.get(name, 0) + 1
    pieces, done = [], 0
    for found in _EMPTY.finditer(code):
        head = re.split(r"[;{}]", code[max(found.start() - _LOOK_BACK, 0) : found.start()])[-1]
        if uses[found[1]] == 1 and _KERNEL.search(head):
            pieces += [text[done : found.start(2)], f"int {NAME}"]
            done = found.end(2)
    return "".join([*pieces, text[done:]])
