"""The real OpenCL compiler, as the judge of what a source means."""

from functools import cache

import numpy as np
import pyopencl as cl
import pytest


@cache
def context():
    return cl.Context(cl.get_platforms()[0].get_devices()[:1])


def build(text, options=""):
    # Not `cl.Program`, which has a cache of its own and turns compiler output into warnings.
    program = cl._cl._Program(context(), text)
    program._build(options=f"-cl-kernel-arg-info {options}".encode())
    return program


def failure_log(text, options=""):
    program = cl._cl._Program(context(), text)
    with pytest.raises(cl.Error):
        program._build(options=options.encode())
    return program.get_build_info(context().devices[0], cl.program_build_info.LOG)


def kernel_names(program):
    return set(program.get_info(cl.program_info.KERNEL_NAMES).split(";")) - {""}


def run(program, name):
    """The int that a kernel writes to its one buffer."""
    result = np.zeros(1, "i4")
    queue = cl.CommandQueue(context())
    buffer = cl.Buffer(context(), cl.mem_flags.READ_WRITE, result.nbytes)
    kernel = next(each for each in program.all_kernels() if each.function_name == name)
    kernel.set_arg(0, buffer)
    cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
    cl.enqueue_copy(queue, result, buffer)
    return int(result[0])
