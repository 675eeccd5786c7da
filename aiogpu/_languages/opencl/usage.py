"""Finds the parameters that a kernel never names. In doubt, a parameter counts as used."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from aiogpu._languages.opencl.items import Item
from aiogpu._languages.opencl.macros import Macros, UnsureError
from aiogpu._languages.opencl.splitter import read_items
from aiogpu._languages.opencl.tokens import INCLUDES
from aiogpu._languages.signature import Signature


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
    parameters = (
        replace(p, unused=p.name not in named and p.name not in macros.definitions)
        for p in signature.parameters
    )
    return replace(signature, parameters=tuple(parameters))


def _reach(tokens: Iterable[str], macros: Macros) -> set[str]:
    """These tokens, and all that the macros among them may expand to."""
    found = set(tokens)
    pending = list(found & macros.mentions.keys())
    while pending:
        new = macros.mentions.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found
