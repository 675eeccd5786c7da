"""The kernel that copies strided views, for which Vulkan has no command."""

from importlib import resources

from aiogpu._backends.artifacts import Part
from aiogpu._backends.vulkan import pipelines
from aiogpu._backends.vulkan.context import Context
from aiogpu._languages.signature import Parameter, Signature, Type

_WORD = Type("scalar", "uint", 4, "u4")
SIGNATURE = Signature(
    "main",
    (Parameter("source", "buffer", _WORD, True), Parameter("target", "buffer", _WORD, binding=1)),
    push_size=36,
)


def binary() -> bytes:
    """Compiled from box.comp, and kept beside it so that a copy needs no compiler."""
    return resources.files(__package__).joinpath("box.spv").read_bytes()


def load(context: Context) -> pipelines.Pipeline:
    return pipelines.load(context, Part((SIGNATURE,), binary()), keep_cache=False)[0]["main"]
