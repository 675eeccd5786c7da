"""Awaitable GPU work on OpenCL, Vulkan and CUDA, for asyncio, uvloop and trio."""

from aiogpu import lang, ops
from aiogpu._api.blocking import blocking
from aiogpu._api.buffer import Buffer
from aiogpu._api.device import Device
from aiogpu._api.graph import Graph
from aiogpu._api.image import Image
from aiogpu._api.kernel import Kernel
from aiogpu._api.opening import devices, open
from aiogpu._api.program import Module, Program
from aiogpu._api.python_kernel import kernel
from aiogpu._api.statistics import Statistics
from aiogpu._api.stream import Gate, Stream
from aiogpu._api.task import Task
from aiogpu._api.trace import Trace
from aiogpu._arguments.geometry import Groups, Indirect, Local, Range
from aiogpu._arguments.images import Sampler
from aiogpu._arguments.slots import Slot
from aiogpu._backends.info import DeviceInfo, Limits
from aiogpu._errors import (
    ArgumentError,
    BuildError,
    BuildTimeoutError,
    ClosedError,
    DependencyError,
    DeviceLostError,
    DeviceNotFoundError,
    Diagnostic,
    Error,
    OutOfMemoryError,
    OverloadedError,
    UnsupportedError,
    WithdrawnError,
)
from aiogpu._serving.batcher import Batcher
from aiogpu._serving.order import in_order
from aiogpu._serving.pipeline import pipeline
from aiogpu._serving.pool import Pool, open_pool

__all__ = [
    "ArgumentError",
    "Batcher",
    "Buffer",
    "BuildError",
    "BuildTimeoutError",
    "ClosedError",
    "DependencyError",
    "Device",
    "DeviceInfo",
    "DeviceLostError",
    "DeviceNotFoundError",
    "Diagnostic",
    "Error",
    "Gate",
    "Graph",
    "Groups",
    "Image",
    "Indirect",
    "Kernel",
    "Limits",
    "Local",
    "Module",
    "OutOfMemoryError",
    "OverloadedError",
    "Pool",
    "Program",
    "Range",
    "Sampler",
    "Slot",
    "Statistics",
    "Stream",
    "Task",
    "Trace",
    "UnsupportedError",
    "WithdrawnError",
    "blocking",
    "devices",
    "in_order",
    "kernel",
    "lang",
    "open",
    "open_pool",
    "ops",
    "pipeline",
]

# Tracebacks show an error's public name, not the private module that it comes from.
for _error in (Error, *Error.__subclasses__(), BuildTimeoutError):
    _error.__module__ = __name__


def load_ipython_extension(ipython: object) -> None:
    """IPython calls this for `%load_ext aiogpu`."""
    from aiogpu._notebook.magics import register

    register(ipython)
