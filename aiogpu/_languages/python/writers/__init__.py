"""The tree as text: a writer for each language that a driver takes."""

from aiogpu._languages.python.request import Machine
from aiogpu._languages.python.writers.cuda import CudaWriter
from aiogpu._languages.python.writers.glsl import GlslWriter
from aiogpu._languages.python.writers.mesa import MesaWriter
from aiogpu._languages.python.writers.opencl import OpenCLWriter
from aiogpu._languages.python.writers.writer import Writer

_WRITERS: dict[str, type[Writer]] = {
    "opencl": OpenCLWriter,
    "spirv": GlslWriter,
    "cuda": CudaWriter,
}


def writer_for(machine: Machine) -> type[Writer]:
    return MesaWriter if machine.is_mesa else _WRITERS[machine.language]
