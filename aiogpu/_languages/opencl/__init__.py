"""OpenCL C, read without a compiler: splitting a source, and the types of kernel arguments."""

from aiogpu._languages.opencl.splitter import SplitPlan, SplitUnit, leave_out, split

__all__ = ["SplitPlan", "SplitUnit", "leave_out", "split"]
