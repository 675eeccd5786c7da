"""The list of backends. Importing it loads no driver."""

from collections.abc import Mapping

from aiogpu._backends.cuda.descriptor import CUDA
from aiogpu._backends.descriptor import Descriptor
from aiogpu._backends.opencl.descriptor import OPENCL
from aiogpu._backends.vulkan.descriptor import VULKAN

# Of two devices that are otherwise equal, the one whose backend comes first is preferred.
BACKENDS: Mapping[str, Descriptor] = {each.name: each for each in (OPENCL, VULKAN, CUDA)}
USUAL = tuple(name for name, each in BACKENDS.items() if each.listed_by_default)
LANGUAGES = tuple(dict.fromkeys(name for each in BACKENDS.values() for name in each.languages))


def descriptor_of(name: str) -> Descriptor:
    return BACKENDS[name]


def descriptor_for_language(language: str) -> Descriptor:
    """The first backend that runs one of `LANGUAGES`."""
    return next(each for each in BACKENDS.values() if language in each.languages)
