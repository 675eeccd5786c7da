"""Reads the signatures of a built program's kernels. Runs in a build worker."""

from array import array
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

import pyopencl as cl

from aiogpu._errors import BuildError
from aiogpu._languages.opencl.declarations import Declarations
from aiogpu._languages.opencl.handles import HandleProbe
from aiogpu._languages.opencl.probe import KERNEL_NAME, Probe
from aiogpu._languages.opencl.signatures import Argument, make_signature, unknown_types
from aiogpu._languages.signature import Signature, Type

_ADDRESSES: dict[int, Literal["global", "constant", "local", "private"]] = {
    cl.kernel_arg_address_qualifier.GLOBAL: "global",
    cl.kernel_arg_address_qualifier.CONSTANT: "constant",
    cl.kernel_arg_address_qualifier.LOCAL: "local",
    cl.kernel_arg_address_qualifier.PRIVATE: "private",
}
_ACCESSES: dict[int, Literal["", "read_only", "write_only", "read_write"]] = {
    cl.kernel_arg_access_qualifier.READ_ONLY: "read_only",
    cl.kernel_arg_access_qualifier.WRITE_ONLY: "write_only",
    cl.kernel_arg_access_qualifier.READ_WRITE: "read_write",
}
_PIPE = 1 << 3  # CL_KERNEL_ARG_TYPE_PIPE, which pyopencl lacks when built for OpenCL 1.2
_MAX_PROBES = 8  # each is a build of the whole source


def read_signatures(
    context: Any,
    program: Any,
    text: str,
    header_texts: Mapping[str, str] | Iterable[str],
    build_probe: Callable[[str], Any],
    *,
    defines: Iterable[tuple[str, str]] = (),
    uses_globals: bool = False,
) -> tuple[Signature, ...]:
    """The signatures of a program that was built from `text` with `-cl-kernel-arg-info`.

    `build_probe(extra)` builds the same source with `extra` after it, and raises `BuildError` or
    pyopencl's error if it can't. It is called only if some argument's type is not built in.
    """
    device = context.devices[0]
    # NVIDIA refuses to list the kernels of a program that has none.
    kernels = program.all_kernels() if program.get_info(cl.program_info.NUM_KERNELS) else []
    arguments = [_arguments(kernel) for kernel in kernels]
    types: dict[str, Type] = {}
    handles: dict[str, str] = {}
    every = [argument for each in arguments for argument in each]
    if unknown_types(every):
        found = Declarations(text, header_texts, defines)
        handles = _handles(context, HandleProbe(every, found), build_probe)
        names = unknown_types(argument for argument in every if not argument.is_image)
        types = _resolve(context, [n for n in names if n not in handles], found, build_probe)
    signatures = []
    for kernel, each in zip(kernels, arguments, strict=True):
        info = cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE
        x, y, z = kernel.get_work_group_info(info, device)
        signatures.append(
            make_signature(
                kernel.get_info(cl.kernel_info.FUNCTION_NAME),
                each,
                types,
                handles,
                local_size=(x, y, z) if x else None,
                uses_globals=uses_globals,
            )
        )
    return tuple(signatures)


def _arguments(kernel: Any) -> list[Argument]:
    info, arguments = cl.kernel_arg_info, []
    for index in range(kernel.get_info(cl.kernel_info.NUM_ARGS)):
        qualifiers = kernel.get_arg_info(index, info.TYPE_QUALIFIER)
        arguments.append(
            Argument(
                kernel.get_arg_info(index, info.NAME),
                kernel.get_arg_info(index, info.TYPE_NAME),
                _ADDRESSES[kernel.get_arg_info(index, info.ADDRESS_QUALIFIER)],
                const=bool(qualifiers & cl.kernel_arg_type_qualifier.CONST),
                pipe=bool(qualifiers & _PIPE),
                access=_ACCESSES.get(kernel.get_arg_info(index, info.ACCESS_QUALIFIER), ""),
            )
        )
    return arguments


def _handles(context: Any, probe: HandleProbe, build_probe: Callable[[str], Any]) -> dict[str, str]:
    if probe.count:
        with suppress(cl.Error, BuildError):
            return probe.known | probe.read(_run(context, build_probe(probe.source), probe.count))
    return probe.known


def _resolve(
    context: Any, names: list[str], found: Declarations, build_probe: Callable[[str], Any]
) -> dict[str, Type]:
    """Ask about all types at once. If that fails, ask less, so that one type costs no other."""
    types: dict[str, Type] = {}
    attempts = [(names, True)]
    for _ in range(_MAX_PROBES):
        if not attempts:
            break
        group, members = attempts.pop(0)
        probe = Probe(group, found, members=members)
        try:
            answers = (
                [] if probe.is_empty else _run(context, build_probe(probe.source), probe.count)
            )
        except (cl.Error, BuildError):
            if half := len(group) // 2:
                attempts += (group[:half], True), (group[half:], True)
            elif members:
                attempts.append((group, False))
        else:
            types |= probe.read(answers)
    return types


def _run(context: Any, program: Any, count: int) -> list[int]:
    answers = array("Q", bytes(8 * count))
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    buffer = cl.Buffer(context, flags, hostbuf=answers)
    queue = cl.CommandQueue(context)
    kernel = next(each for each in program.all_kernels() if each.function_name == KERNEL_NAME)
    kernel.set_arg(0, buffer)
    cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
    cl.enqueue_copy(queue, answers, buffer)
    return answers.tolist()
