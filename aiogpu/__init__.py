"""Awaitable GPU work on OpenCL and Vulkan, for asyncio, uvloop and trio."""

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
from aiogpu._runtime.buffer import Buffer
from aiogpu._runtime.calls import Slot
from aiogpu._runtime.device import Device, Statistics
from aiogpu._runtime.geometry import Groups, Local
from aiogpu._runtime.graph import Graph
from aiogpu._runtime.kernel import Kernel
from aiogpu._runtime.opening import devices, open
from aiogpu._runtime.program import Module, Program
from aiogpu._runtime.stream import Gate, Stream
from aiogpu._runtime.task import Task
from aiogpu._runtime.trace import Trace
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
    "Kernel",
    "Limits",
    "Local",
    "Module",
    "OutOfMemoryError",
    "OverloadedError",
    "Pool",
    "Program",
    "Slot",
    "Statistics",
    "Stream",
    "Task",
    "Trace",
    "UnsupportedError",
    "WithdrawnError",
    "devices",
    "in_order",
    "open",
    "open_pool",
    "pipeline",
]

# Tracebacks show an error's public name, not the private module that it comes from.
for _error in (Error, *Error.__subclasses__(), BuildTimeoutError):
    _error.__module__ = __name__


def load_ipython_extension(ipython: object) -> None:
    """IPython calls this for `%load_ext aiogpu`."""
    from aiogpu._notebook.magics import register

    register(ipython)
