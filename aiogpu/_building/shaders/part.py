"""Holds a SPIR-V module against the device that is to run it."""

import math
from collections.abc import Iterable, Mapping

from aiogpu._backends.artifacts import Part, Target
from aiogpu._errors import BuildError, UnsupportedError
from aiogpu._languages.signature import Signature
from aiogpu._languages.spirv import Offer, read

Constants = Mapping[str | int, bool | int | float] | Iterable[tuple[str | int, bool | int | float]]


def make_part(spirv: bytes, constants: Constants, target: Target) -> tuple[Part, tuple[str, ...]]:
    """The part, still without pipeline data, and warnings for the user."""
    shader = read(spirv, dict(constants), _offer(target))
    if shader.version > tuple(target.spirv_version):
        has, takes = (".".join(map(str, pair)) for pair in (shader.version, target.spirv_version))
        raise UnsupportedError(
            f"The module is SPIR-V {has}, and {target.name} takes versions up to {takes}."
        )
    if lacking := sorted(shader.needs - target.features):
        raise UnsupportedError(
            f"The shader needs features that {target.name} does not offer: {', '.join(lacking)}."
        )
    for signature in shader.signatures:
        check_limits(signature, shader.local_memory[signature.name], target)
    warnings = tuple(
        f"The SPIR-V entry point {name!r} does not list every variable that it uses, which some "
        "drivers answer with wrong results. The list was repaired; mend the tool that wrote it."
        for name in shader.repaired
    )
    return Part(shader.signatures, shader.code, constants=shader.constants), warnings


def _offer(target: Target) -> Offer:
    limits = {
        "buffers": target.max_buffers,
        "uniforms": target.max_uniforms,
        "sampled_images": target.max_sampled_images,
        "storage_images": target.max_storage_images,
        "samplers": target.max_samplers,
        "resources": target.max_resources,
    }
    return Offer(target.features, limits)


def check_limits(signature: Signature, local_memory: int, target: Target) -> None:
    size = signature.local_size
    assert size is not None
    has = f"Kernel {signature.name!r} has"
    if any(want > most for want, most in zip(size, target.max_local_size, strict=True)):
        raise BuildError(
            f"{has} the local size {size}; the limit on {target.name} is "
            f"{tuple(target.max_local_size)} (max_local_size)."
        )
    if math.prod(size) > target.max_local_items:
        raise BuildError(
            f"{has} the local size {size}, or {math.prod(size):,} work-items; the limit on "
            f"{target.name} is {target.max_local_items:,} (max_local_items)."
        )
    # An unsupported kernel reaches the driver empty.
    if local_memory > target.max_local_memory and not signature.unsupported:
        raise BuildError(
            f"{has} {local_memory:,} bytes of shared memory; the limit on {target.name} is "
            f"{target.max_local_memory:,} (max_local_memory)."
        )
