"""Reads a SPIR-V module before any driver sees it: checks it, describes it and repairs it."""

from collections.abc import Mapping
from dataclasses import dataclass

from aiogpu._errors import BuildError
from aiogpu._languages.signature import Signature
from aiogpu._languages.spirv import binary, checks, descriptors, images, rewrite
from aiogpu._languages.spirv.constants import Constants
from aiogpu._languages.spirv.demands import Demand
from aiogpu._languages.spirv.kernels import EntryPointReader
from aiogpu._languages.spirv.module import SpirvModule
from aiogpu._languages.spirv.needs import needs
from aiogpu._languages.spirv.offer import Offer

__all__ = ["Offer", "Shader", "read"]


@dataclass(frozen=True)
class Shader:
    code: bytes  # little-endian and repaired; a kernel that is unsupported is empty in it
    version: tuple[int, int]
    signatures: tuple[Signature, ...]
    constants: tuple[tuple[int, bytes], ...]  # specialisation id and packed value
    needs: frozenset[str]  # device features
    local_memory: Mapping[str, int]  # the bytes of shared memory of each kernel
    repaired: tuple[str, ...]  # the kernels whose interface list was completed
    values: Mapping[str, int]  # the bits of each named specialisation constant


def read(
    data: bytes,
    constants: Mapping[str | int, bool | int | float] | None = None,
    offer: Offer | None = None,
) -> Shader:
    """Read a module, specialised by `constants`, whose keys are names or ids.

    A kernel whose images, descriptor arrays or device addresses need more than is on `offer` is
    unsupported. Other features are needed by the module as a whole.

    Raises `BuildError` for a bad module, `ArgumentError` for bad constants, and
    `UnsupportedError` for a module in a dialect of SPIR-V that can't be read.
    """
    module = SpirvModule(data)
    checks.check(module)
    values = Constants(module, constants or {})
    offer = offer or Offer()
    guessed = images.guessed_formats(module, offer)
    reader = EntryPointReader(module, values, offer, guessed)
    kernels = reader.read_all()
    if not kernels:
        raise BuildError("The SPIR-V module has no compute entry point.")
    working = [kernel for kernel in kernels if not kernel.signature.unsupported]
    demand = Demand()
    for kernel in working:
        demand.add(kernel.demand)
    instructions = rewrite.rewrite(module, kernels, demand.capabilities, prune=bool(guessed))
    features = needs(module, instructions) | demand.all_features()
    if any(kernel.scalar_layout for kernel in working):
        features.add("scalar_layout")
    instructions = rewrite.respell(instructions, offer)
    if guessed:
        instructions = list(images.drop_formats(instructions, guessed))
    header = list(module.header)
    instructions, header[3] = descriptors.give_lengths(instructions, reader.rooms, header[3])
    return Shader(
        code=binary.pack(header, instructions),
        version=module.version,
        signatures=tuple(kernel.signature for kernel in kernels),
        constants=tuple(sorted(values.packed.items())),
        needs=frozenset(features),
        local_memory={kernel.entry.text: kernel.local_memory for kernel in kernels},
        repaired=tuple(kernel.entry.text for kernel in working if rewrite.missing(module, kernel)),
        values=values.by_name(),
    )
