"""Whether a backend runs a language, and what to tell the user if it does not."""

from collections.abc import Sequence

from aiogpu._backends.descriptor import Descriptor
from aiogpu._backends.registry import LANGUAGES, descriptor_for_language
from aiogpu._building.bundle import Bundle
from aiogpu._errors import ArgumentError, UnsupportedError

TITLES = {
    "opencl": "OpenCL C",
    "glsl": "GLSL",
    "hlsl": "HLSL",
    "spirv": "SPIR-V",
    "slang": "Slang",
    "cuda": "CUDA C++",
}


def refuse_wgsl(language: object) -> None:
    if isinstance(language, str) and language == "wgsl":
        raise UnsupportedError(
            "the source is WGSL, which aiogpu does not compile: make SPIR-V of it with naga "
            "(`naga shader.wgsl shader.spv`) or with tint, and build that on a Vulkan device"
        ) from None


def check_language(language: str, backend: Descriptor) -> None:
    refuse_wgsl(language)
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


def shared_language(bundles: Sequence[Bundle]) -> str:
    """That of units which are to be linked."""
    first, *others = dict.fromkeys(bundle.language for bundle in bundles)
    if others:
        raise UnsupportedError(
            f"{TITLES[first]} and {TITLES[others[0]]} modules can't be linked together; "
            "if they are in one language, pass language= to gpu.compile"
        )
    return first
