"""The tree as text: a writer for each language that a driver takes."""

from aiogpu._languages.python.writers.cuda import CudaWriter
from aiogpu._languages.python.writers.guarded_glsl import GuardedGlslWriter
from aiogpu._languages.python.writers.opencl import OpenCLWriter
from aiogpu._languages.python.writers.writer import Writer

WRITERS: dict[str, type[Writer]] = {
    "opencl": OpenCLWriter,
    "spirv": GuardedGlslWriter,
    "cuda": CudaWriter,
}
