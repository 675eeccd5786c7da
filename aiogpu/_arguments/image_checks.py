"""Whether images, samplers and texel buffers suit what a kernel declares."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from aiogpu._arguments.images import LINEAR, NORMALIZED, SAMPLER_CODES
from aiogpu._arguments.values import Misfit, describe
from aiogpu._arguments.views import contiguous
from aiogpu._backends.images import FORMATS, Ability, Format, ImageKind, ImageSupport
from aiogpu._core import View
from aiogpu._languages.signature import ImageType, Parameter, Signature
from aiogpu._log import logger

_NUMBERS = {"f": "floats", "i": "signed integers", "u": "unsigned integers"}


class ImageChecks:
    def __init__(
        self,
        signature: Signature,
        support: ImageSupport,
        counts_texels_anywhere: bool,
        blaming: Callable[[int, Any], AbstractContextManager[None]],
    ) -> None:
        self._name, self._parameters = signature.name, signature.parameters
        self._support = support
        self._alignment = support.texel_alignment
        self._counts_texels_anywhere = counts_texels_anywhere
        self._blaming = blaming
        self._formats: dict[tuple[int, np.dtype[Any], int], Format] = {}

    def samplers(self, index: int, view: View) -> int:
        """Raises unless the image suits. Has a bit for each sampler's code that can read it."""
        parameter, kind = self._parameters[index], view._kind
        declared = _declared(parameter)
        with self._blaming(index, view):
            if kind is None or not _has_shape(kind, declared):
                raise Misfit(f"expects {_shape_text(parameter)}, got {describe(view)}")
            able = self._check_format(parameter, kind.shape, kind.format)
        is_flat = self._counts_texels_anywhere or kind.shape in ("1d", "2d")
        return sum(
            1 << code
            for code in range(0 if declared.storage else SAMPLER_CODES)
            if ("linear" in able or not code & LINEAR) and (is_flat or code & NORMALIZED)
        )

    def texel_format(self, index: int, view: View) -> int:
        """Raises unless the buffer suits. Its dtype and its last axis give the format's index."""
        key = (index, view._dtype, view._shape[-1] if len(view._shape) > 1 else 1)
        size, most = view._end - view._start, self._support.largest["texels"][0]
        format = self._formats.get(key)
        is_plain = view._kind is view._strides is None and not view._start % self._alignment
        if (
            format is None
            or not is_plain
            or size % format.size
            or not 0 < size <= most * format.size
        ):
            with self._blaming(index, view):
                contiguous(view, "a texel buffer")
                format = self._format_of(self._parameters[index], *key[1:])
                self._check_texels(view, format, most)
            if len(self._formats) < 256:
                self._formats[key] = format
        return format.index

    def _format_of(self, parameter: Parameter, dtype: np.dtype[Any], last: int) -> Format:
        declared = _declared(parameter)
        encoding = {"f": "float", "i": "sint", "u": "uint"}.get(dtype.kind, "")
        if declared.number == "f" and dtype.itemsize < 4:
            encoding = encoding.replace("int", "norm")
        order = {2: "rg", 3: "rgb", 4: "rgba"}.get(last, "r")
        format = FORMATS.get(declared.format or f"{order}{8 * dtype.itemsize}{encoding}")
        if format is None:
            raise Misfit(
                f"is a texel buffer, and no format has {len(order)} of {dtype}; pass numbers of up "
                "to 32 bits, with a last axis of 2 or 4 for several channels"
            )
        if format.dtype != dtype:
            raise Misfit(
                f"expects texels of {format.name}, as {format.dtype}; got a buffer of {dtype}"
            )
        self._check_format(parameter, "texels", format)
        return format

    def _check_texels(self, view: View, format: Format, most: int) -> None:
        count, rest = divmod(view._end - view._start, format.size)
        if rest or not 0 < count <= most:
            raise Misfit(
                f"expects 1 to {most:,} whole texels of {format.name}, got shape {view._shape}"
            )
        if view._start % self._alignment:
            raise Misfit(
                f"starts at byte {view._start} of its buffer, off this device's alignment of "
                f"{self._alignment} for texels; slice at a multiple of it"
            )

    def _check_format(self, parameter: Parameter, shape: str, format: Format) -> frozenset[Ability]:
        declared, abilities = _declared(parameter), self._support.abilities
        if declared.storage and declared.format not in ("", format.name):
            raise Misfit(
                f"is declared as {declared.format}, got {format.name}; make it in that format, or "
                "change the declaration"
            )
        need: Ability = (
            "atomic" if declared.atomic else "storage" if declared.storage else "sampled"
        )
        able = abilities.get((shape, format.name), frozenset())
        is_kin = declared.number in ("", format.number)
        if not is_kin and declared.inferred:
            is_kin = True
            logger().warning(
                "an image is used as another kind of number, which OpenCL leaves undefined",
                kernel=self._name,
                argument=parameter.name,
                format=format.name,
                cure=f"pass a format of {_NUMBERS[declared.number]}",
            )
        if not is_kin or need not in able:
            usable = [
                name
                for (its_shape, name), its in abilities.items()
                if its_shape == shape
                and need in its
                and declared.number in ("", FORMATS[name].number)
            ]
            why = f"this device can't use {format.name} for that ({need})"
            if not is_kin:
                wanted, given = _NUMBERS[declared.number], _NUMBERS[format.number]
                why = f"has {wanted}, but {format.name} has {given}"
            raise Misfit(
                f"is of type {parameter.type.name}, {'and' if is_kin else 'which'} {why}; "
                f"use one of: {', '.join(usable) or 'none'}"
            )
        return able


def expected(parameter: Parameter) -> str:
    if parameter.image is None:
        return "an aiogpu.Sampler"
    if parameter.image.shape == "texels":
        return f"a buffer of texels ({parameter.type.name})"
    pair = " with its sampler, as the pair (image, aiogpu.Sampler())" * parameter.image.combined
    return _shape_text(parameter) + pair


def sampler_problem(is_linear: bool) -> str:
    if is_linear:
        return (
            'a "linear" sampler needs a format of floats that this device can filter, and with '
            "normalized=False, on Vulkan, a 1-D or 2-D image with no layers"
        )
    return "on Vulkan, normalized=False needs a 1-D or 2-D image with no layers"


def _declared(parameter: Parameter) -> ImageType:
    assert parameter.image is not None
    return parameter.image


def _has_shape(kind: ImageKind, declared: ImageType) -> bool:
    if declared.shape == "cube":
        return kind.cubes == 1 or (kind.cubes > 1 and declared.layered)
    return (f"{kind.dimensions}d", kind.layered) == (declared.shape, declared.layered)


def _shape_text(parameter: Parameter) -> str:
    declared = _declared(parameter)
    text = f"a {declared.shape[0]}-D image with {'no ' * (not declared.layered)}layers"
    if declared.shape == "cube":
        text = f"a square 2-D image with {'a multiple of ' * declared.layered}6 layers"
    return f"{text} ({parameter.type.name})"
