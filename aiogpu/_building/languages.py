"""Whether a backend runs a language, and what to tell the user if it does not."""

from aiogpu._backends.descriptor import Descriptor
from aiogpu._backends.registry import LANGUAGES, descriptor_for_language
from aiogpu._errors import ArgumentError, UnsupportedError

TITLES = {
    "opencl": "OpenCL C",
    "glsl": "GLSL",
    "spirv": "SPIR-V",
    "slang": "Slang",
    "cuda": "CUDA C++",
}


def check_language(language: str, backend: Descriptor) -> None:
    if language not in LANGUAGES:
        *others, last = (f'"{name}"' for name in LANGUAGES)
        raise ArgumentError(f"language is {language!r}; it must be {', '.join(others)} or {last}")
    if language not in backend.languages:
        title, other = TITLES[language], descriptor_for_language(language).name
        # It may have been guessed after a compiler refused the source, which is beside the point.
        raise UnsupportedError(
            f"the source is {title}, which this {backend.title} device can't run: "
            f'open a device with aiogpu.open("{other}"), or pass language= if it is not {title}'
        ) from None
