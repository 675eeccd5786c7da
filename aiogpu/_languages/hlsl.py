"""Reads preprocessed HLSL for what glslang does not tell."""

import re

_TOKEN = re.compile(r'"[^"\n]*+"|^[ \t]*+#.*+|\w++|[][(){};]', re.M)


def outline(code: str) -> tuple[list[str], list[str]]:
    """The words outside of all brackets but a namespace's, and the names of the kernels."""
    words: list[str] = []
    kernels: list[str] = []
    inside: list[str] = []  # the open brackets
    has_threads = False
    for token in _TOKEN.findall(code):
        if token in ("(", "[", "{"):
            if token == "(" and has_threads and not inside:
                kernels += words[-1:]
                has_threads = False
            if inside or token != "{" or words[-2:-1] != ["namespace"]:
                inside.append(token)
        elif token in (")", "]", "}"):
            del inside[-1:]
        elif not inside and token.isidentifier():
            words.append(token)
        elif inside == ["["] and token.lower() == "numthreads":
            has_threads = words[-1:] == [""] or not words
        if not inside and token in (";", "}"):
            words.append("")  # a declaration has ended, so a bracket now holds an attribute
    return list(filter(None, words)), list(dict.fromkeys(kernels))
