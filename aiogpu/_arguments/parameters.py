"""What a kernel takes, as users see it, and which argument of a call goes to which parameter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal

import numpy as np

from aiogpu._arguments.geometry import Local
from aiogpu._arguments.images import Sampler
from aiogpu._arguments.layouts import dtype_of
from aiogpu._arguments.views import noun
from aiogpu._backends.images import FORMATS
from aiogpu._core import LEFT_OUT, View
from aiogpu._errors import ArgumentError
from aiogpu._languages import signature

_HIDDEN = "counter.var."  # DXC declares one for each RWStructuredBuffer

Kind = Literal["buffer", "value", "local", "uniform", "image", "sampler"]


@dataclass(frozen=True)
class ParameterInfo:
    """One entry of `kernel.parameters`."""

    kind: Kind
    readonly: bool
    dtype: np.dtype[Any] | None  # of a value, or of one element; None if it has no known layout


def describe(parameters: Sequence[signature.Parameter]) -> Mapping[str, ParameterInfo]:
    return MappingProxyType({parameter.name: _public(parameter) for parameter in parameters})


def _public(parameter: signature.Parameter) -> ParameterInfo:
    if parameter.kind == "unsupported":
        kind: Kind = "image" if "image" in parameter.lacks else "buffer"
        return ParameterInfo(kind, parameter.readonly, None)
    readonly = parameter.readonly or parameter.kind in ("value", "sampler")
    if parameter.image is not None:
        format = FORMATS.get(parameter.image.format)
        return ParameterInfo("image", readonly, format.dtype if format else None)
    return ParameterInfo(parameter.kind, readonly, dtype_of(parameter))


def _kind_taken(parameter: signature.Parameter) -> str:
    is_texels = parameter.image is not None and parameter.image.shape == "texels"
    return "buffer" if is_texels else parameter.kind


def _kind_given(value: Any) -> str:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, View):
        return noun(value)
    return {Local: "local", Sampler: "sampler", type(None): "buffer"}.get(type(value), "value")


class Arranger:
    """Puts a call's arguments in the kernel's order, with `LEFT_OUT` for unused ones it lacks."""

    def __init__(self, kernel: signature.Signature) -> None:
        self._kernel = kernel.name
        self._kinds = kinds = {p.name: _kind_taken(p) for p in kernel.parameters}
        self._takes_addresses = kernel.uses_addresses
        self._names = names = list(kinds)
        self._needed = needed = {p.name for p in kernel.parameters if not p.unused}
        # Positions count the parameters that the user wrote, as in Python; or else a call leaves
        # out the unused images, samplers and arrays, the unused buffers too, or all that is unused.
        written = [name for name in names if name in needed or not name.startswith(_HIDDEN)]
        plain = {
            p.name for p in kernel.parameters if not (p.count or p.image or p.kind == "sampler")
        }
        self._countings = [
            written,
            [name for name in written if name in needed or name in plain],
            [name for name in names if name in needed or kinds[name] == "value"],
            [name for name in names if name in needed],
        ]

    def arrange(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        names = self._names
        if len(args) + len(named) == len(names):
            try:
                return (*args, *[named[name] for name in names[len(args) :]])
            except KeyError:
                pass
        readings = []
        for counted in self._countings if self._kinds.keys() >= named.keys() else ():
            given = {**dict(zip(counted, args, strict=False)), **named}
            if len(given) == len(args) + len(named) and given.keys() >= self._needed:
                # One that has all of its counting is likelier than one that stops short.
                readings.append((not given.keys() >= {*counted}, given))
        if not readings:
            raise ArgumentError(f"{self._kernel} {self._problem(args, named)}; {self._usage()}")
        given = min(readings, key=lambda each: (not self._kinds_fit(each[1]), each[0]))[1]
        if (
            len(given) < len(names)
            and not self._takes_addresses
            and any(
                self._kinds[name] == "value" and isinstance(value, View)
                for name, value in given.items()
            )
        ):
            raise ArgumentError(f"{self._kernel} got a buffer in a value's place; {self._usage()}")
        return tuple([given.get(name, LEFT_OUT) for name in names])

    def _kinds_fit(self, given: Mapping[str, Any]) -> bool:
        for name, value in given.items():
            kind, its_kind = self._kinds[name], _kind_given(value)
            if kind == "uniform":
                if isinstance(value, int | float | np.number):
                    return False
            elif its_kind != kind and not (
                self._takes_addresses and (kind, its_kind) == ("value", "buffer")
            ):
                return False
        return True

    def _problem(self, args: Sequence[Any], named: Mapping[str, Any]) -> str:
        rest = self._names[len(args) :]
        if unknown := [name for name in named if name not in self._names]:
            return f"has no argument {unknown[0]!r}"
        if twice := [name for name in named if name not in rest]:
            return f"got argument {twice[0]!r} twice"
        if missing := [name for name in rest if name not in named and name in self._needed]:
            return f"is missing {', '.join(map(repr, missing))}"
        return f"takes {len(self._names)} arguments after the size, got {len(args)}"

    def _usage(self) -> str:
        usage = f"call it as ({', '.join(['size', *self._names])})"
        if unused := [name for name in self._names if name not in self._needed]:
            usage += f". It never uses {', '.join(unused)}: to leave out only some, go by name"
        return usage
