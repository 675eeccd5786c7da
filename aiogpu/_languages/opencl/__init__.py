"""OpenCL C, read without a compiler: splitting a source, and the types of kernel arguments."""

from aiogpu._languages.opencl.splitter import Plan, Unit, leave_out, split

__all__ = ["Plan", "Unit", "leave_out", "split"]
