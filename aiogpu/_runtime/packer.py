"""Generates the function that packs one kernel's arguments."""

import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from aiogpu._languages.signature import Parameter
from aiogpu._runtime import values
from aiogpu._runtime.buffer import Buffer
from aiogpu._runtime.geometry import Local, key_of
from aiogpu._runtime.parameters import LEFT_OUT


def make_packer(
    parameters: Sequence[Parameter], push_size: int, vulkan: bool
) -> Callable[..., tuple[object, bytes]]:
    # Only indices go into the code, never a name from the user's source.
    scope: dict[str, Any] = {"key_of": key_of, "Buffer": Buffer, "Local": Local, "NO": LEFT_OUT}
    lines = [
        "if type(size) is not int: size = key_of(size)",
        "if local is not None and type(local) is not int: local = key_of(local)",
    ]
    keys, blocks, fields = ["size", "local"], [], []
    for index, parameter in enumerate(parameters):
        arg, convert, kind = f"a{index}", f"c{index}", parameter.type
        absent = f"0 if {arg} is NO else " * parameter.unused
        if parameter.kind == "buffer":
            key = f"({arg}._span, {arg}._shape)" if values.is_padded(kind) else f"{arg}._span"
            keys.append(f"({absent}{key})")
        elif parameter.kind == "local":
            keys.append(f"({absent}{arg}.nbytes if type({arg}) is Local else None)")
        elif parameter.kind == "uniform":
            scope[convert] = partial(values.pack, kind=kind)
            keys.append(f"({arg}._span if isinstance({arg}, Buffer) else 0)")
            if parameter.unused:  # checked, but not sent
                lines.append(f"if not isinstance({arg}, Buffer): {convert}({arg})")
            else:
                blocks.append(f" + (b'' if isinstance({arg}, Buffer) else {convert}({arg}))")
        elif kind.kind == "scalar":
            scope[convert] = partial(values.scalar, kind=kind)
            exact = "float" if kind.dtype[0] == "f" else "int"
            lines.append(f"if type({arg}) is not {exact}: {arg} = {convert}({arg})")
            fields.append((parameter.offset if vulkan else 0, index, values.CODES[kind.dtype]))
        else:
            scope[convert] = partial(values.pack, kind=kind)
            lines.append(f"{arg} = {convert}({arg})")
            fields.append((parameter.offset if vulkan else 0, index, f"{kind.size}s"))
    fields.sort()
    layout = "="
    for position, (offset, _, code) in enumerate(fields):
        # The next member may begin in this one's trailing padding.
        if vulkan and code.endswith("s"):
            end = fields[position + 1][0] if position + 1 < len(fields) else push_size
            code = f"{min(int(code[:-1]), end - offset)}s"
        layout += f"{max(offset - struct.calcsize(layout), 0)}x{code}"
    if vulkan:
        layout += f"{-(-push_size // 4) * 4 - struct.calcsize(layout)}x"
    scope["pack"] = struct.Struct(layout).pack
    packed = ", ".join(f"a{index}" for _, index, _ in fields)
    lines.append(f"return ({', '.join(keys)},), pack({packed}){''.join(blocks)}")
    names = "".join(f"a{index}, " for index in range(len(parameters)))
    head = f"def packer(size, local, args):\n ({names}) = args"
    exec(_compile("\n ".join([head, *lines])), scope)
    packer: Callable[..., tuple[object, bytes]] = scope.pop("packer")
    return packer


@cache
def _compile(source: str) -> Any:
    return compile(source, "<aiogpu argument packer>", "exec")
