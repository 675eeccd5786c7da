"""OpenCL C, read without a compiler: splitting a source, and the types of kernel arguments."""

from aiogpu._languages.opencl.splitter import Plan, Unit, split

__all__ = ["Plan", "Unit", "split"]
