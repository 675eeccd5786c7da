"""Finds the parameters that a kernel never names, and the numbers that it takes an image to hold.

In doubt, a parameter counts as used, and an image may hold any numbers.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from aiogpu._languages.opencl.items import Item
from aiogpu._languages.opencl.macros import Macros, UnsureError
from aiogpu._languages.opencl.splitter import read_items
from aiogpu._languages.opencl.tokens import INCLUDES
from aiogpu._languages.signature import Parameter, Signature

_SUFFIXES: dict[str, Literal["f", "i", "u"]] = {"f": "f", "h": "f", "i": "i", "ui": "u"}
_NUMBERS = {f"{way}_image{end}": n for way in ("read", "write") for end, n in _SUFFIXES.items()}


def mark_unused(
    signatures: Sequence[Signature],
    text: str,
    headers: Iterable[str],
    defines: Iterable[tuple[str, str]],
) -> tuple[Signature, ...]:
    texts, values = [text, *headers], dict(defines)
    if any(sign in each for each in (*texts, *values.values()) for sign in ("%:%:", "??=")):
        return tuple(signatures)  # other spellings of `##`
    try:
        macros, _, items = read_items(texts, values)
    except UnsureError:
        return tuple(signatures)
    kernels = {signature.name for signature in signatures} - macros.definitions.keys()
    definitions: dict[str, list[Item]] = defaultdict(list)
    stamped: set[str] = set()  # the tokens from which macros may make functions
    for item in (item for file in items for item in file):
        outer = {token for token, depth in zip(item.tokens, item.depths, strict=True) if not depth}
        for name in kernels & outer if "{" in outer else ():
            definitions[name].append(item)
        if macros.definitions.keys() & outer:
            stamped |= _reach(item.tokens, macros)
    for name, found in definitions.items():
        # The driver may take another `#if` branch, where a macro defines the kernel.
        if all(item.conditional for item in found) and not stamped.isdisjoint((name, "##")):
            found.clear()
    return tuple(_marked(each, definitions[each.name], macros) for each in signatures)


def _marked(signature: Signature, bodies: list[Item], macros: Macros) -> Signature:
    if not bodies or any(d.name in INCLUDES for item in bodies for d in item.directives):
        return signature
    named: set[str] = set()
    for item in bodies:
        start = item.tokens.index("{")
        head = Counter(item.tokens[:start])
        named |= _reach(item.tokens[start:], macros)
        # Its one mention must be the declaration, and no macro may have made that name.
        named |= {p.name for p in signature.parameters if head[p.name] != 1}
    if "##" in named:
        return signature
    # A driver takes a null pointer for a buffer, but only a real image or sampler.
    named |= {p.name for p in signature.parameters if p.kind in ("image", "sampler")}
    parameters = [
        replace(p, unused=p.name not in named and p.name not in macros.definitions)
        for p in signature.parameters
    ]
    if len(bodies) == 1 and any(p.image for p in parameters):
        body = bodies[0].tokens[bodies[0].tokens.index("{") :]
        # A macro may name an image out of our sight, or stand for another function.
        hidden = _reach({t for m in body for t in macros.mentions.get(m, ())}, macros)
        hidden |= macros.definitions.keys()
        parameters = [p if p.name in hidden else _with_number(p, body, hidden) for p in parameters]
    return replace(signature, parameters=tuple(parameters))


def _with_number(parameter: Parameter, body: list[str], hidden: set[str]) -> Parameter:
    """Only if all that is done with the image is in plain sight, and agrees."""
    if parameter.image is None:
        return parameter
    calls = {
        body[at - 2] if body[at - 1] == "(" else ""
        for at, token in enumerate(body)
        if token == parameter.name and body[at - 1] not in (".", "->")
    }
    numbers = {_NUMBERS.get(call) for call in calls if not call.startswith("get_image_")}
    if len(numbers) != 1 or (number := numbers.pop()) is None or calls & hidden:
        return parameter
    return replace(parameter, image=replace(parameter.image, number=number, inferred=True))


def _reach(tokens: Iterable[str], macros: Macros) -> set[str]:
    """These tokens, and all that the macros among them may expand to."""
    found = set(tokens)
    pending = list(found & macros.mentions.keys())
    while pending:
        new = macros.mentions.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found
