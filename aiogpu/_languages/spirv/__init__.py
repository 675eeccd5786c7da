"""Reads a SPIR-V module before any driver sees it: checks it, describes it and repairs it."""

from collections.abc import Mapping
from dataclasses import dataclass

from aiogpu._errors import BuildError
from aiogpu._languages.signature import Signature
from aiogpu._languages.spirv import binary, checks, grammar, rewrite
from aiogpu._languages.spirv.constants import Constants
from aiogpu._languages.spirv.kernels import EntryPointReader
from aiogpu._languages.spirv.module import SpirvModule
from aiogpu._languages.spirv.needs import needs

__all__ = ["Shader", "read"]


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


def read(data: bytes, constants: Mapping[str | int, bool | int | float] | None = None) -> Shader:
    """Read a module, specialised by `constants`, whose keys are names or ids.

    Raises `BuildError` for a bad module, `ArgumentError` for bad constants, and
    `UnsupportedError` for a module in a dialect of SPIR-V that can't be read.
    """
    module = SpirvModule(data)
    checks.check(module)
    values = Constants(module, constants or {})
    reader = EntryPointReader(module, values)
    kernels = [reader.read(e) for e in module.entries if e.words[0] == grammar.GL_COMPUTE]
    if not kernels:
        raise BuildError("The SPIR-V module has no compute entry point.")
    working = [kernel for kernel in kernels if not kernel.signature.unsupported]
    instructions = rewrite.rewrite(module, kernels)
    features = needs(module, instructions)
    if any(kernel.scalar_layout for kernel in working):
        features.add("scalar_layout")
    return Shader(
        code=binary.pack(module.header, instructions),
        version=module.version,
        signatures=tuple(kernel.signature for kernel in kernels),
        constants=tuple(sorted(values.packed.items())),
        needs=frozenset(features),
        local_memory={kernel.entry.text: kernel.local_memory for kernel in kernels},
        repaired=tuple(kernel.entry.text for kernel in working if rewrite.missing(module, kernel)),
        values=values.by_name(),
    )
