"""A driver's compiler and linker. Runs in a build worker, as any of these calls may hang or crash.

It uses pyopencl's bare program class: the public one adds a cache and an include path of its own.
"""

import os
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from ctypes import byref, c_int32, c_void_p
from dataclasses import replace
from typing import Any

from aiogpu._backends.artifacts import Target
from aiogpu._backends.opencl.api import Functions, status_name
from aiogpu._backends.opencl.loader import import_pyopencl
from aiogpu._backends.opencl.quirks import quirks_of
from aiogpu._errors import BuildError, OutOfMemoryError, UnsupportedError
from aiogpu._languages.opencl import padding
from aiogpu._languages.signature import Signature

_ARG_INFO = "-cl-kernel-arg-info"
_VARIABLES_SIZE = 0x1185  # CL_PROGRAM_BUILD_GLOBAL_VARIABLE_TOTAL_SIZE
# What NVIDIA and Intel say of every program, however sound.
_CHATTER = re.compile(
    r"^(?:.*Function \S+ is a kernel, so overriding noinline attribute.*"
    r"|(?:Compilation|Linking|Device build) (?:started|done)|Options used by backend compiler:.*"
    r'|remark: <unknown>:0:0: .*|Kernel "\w+" was (?:not|successfully) vectorized.*|Done\.)$\n?',
    re.M,
)


class RefusedError(BuildError):
    """The driver did not take the source or the objects."""

    def __init__(self, log: str, status: str) -> None:
        super().__init__(status, log or status)
        self.explained = bool(log)


class _Selection:
    """Some of a program's kernels, for `read_signatures`."""

    def __init__(self, program: Any, names: set[str]) -> None:
        self.get_info = program.get_info
        self.all_kernels = lambda: [k for k in program.all_kernels() if k.function_name in names]


class Compiler:
    def __init__(self, target: Target) -> None:
        if folder := os.environ.get("POCL_CACHE_DIR"):  # builds run in another working directory
            os.environ["POCL_CACHE_DIR"] = os.path.abspath(folder)
        self._cl: Any = import_pyopencl()
        self._target = target
        self._options = [_ARG_INFO]
        if quirks_of(target.driver).cache_races:
            self._options.append(f"-DAIOGPU_WORKER_{uuid.uuid4().hex}")
        self._link_options: list[tuple[str, ...]] = [(), (_ARG_INFO,)]
        try:
            self._device = self._find_device()
            if not self._device.compiler_available:
                raise UnsupportedError(f"the driver of {target.name} has no compiler")
            self._context = self._cl.Context([self._device])
        except self._cl.Error as error:
            kind = OutOfMemoryError if isinstance(error, self._cl.MemoryError) else BuildError
            raise kind(f"a build worker can't open {target.name}: {error}") from error

    def build(self, source: str, options: Sequence[str]) -> Any:
        program = self._from_source(source)
        words = _join(*self._options, *options)
        self._run(program, lambda: program._build(words, [self._device]))
        return program

    def compile(self, source: str, options: Sequence[str]) -> Any:
        program = self._from_source(source)
        words = _join(*self._options, *options)
        self._run(program, lambda: program.compile(words, [self._device], []))
        return program

    def link(self, objects: Sequence[Any], options: Sequence[str]) -> Any:
        # PoCL keeps argument names only if the linker is asked too. That is no linker option in
        # the specification, so it is tried second, and first once it has been needed.
        for extra in list(self._link_options):
            program = self._link(objects, _join(*extra, *options))
            if self._has_argument_names(program):
                self._link_options.sort(key=lambda each: each != extra)
                return program
        raise RefusedError("error: the driver forgets the arguments of linked kernels", "no names")

    def load_object(self, binary: bytes) -> Any:
        if not binary:
            raise RefusedError("", "the driver gave no binary for this object")
        try:
            return self._cl._cl._Program(self._context, [self._device], [binary])
        except self._cl.Error as error:
            raise RefusedError("", str(error)) from error

    def object_binary(self, program: Any) -> bytes:
        """Empty if the driver has none to give. The linker then compiles the unit again."""
        try:
            return bytes(program.get_info(self._cl.program_info.BINARIES)[0])
        except self._cl.Error:
            return b""

    def binary(self, program: Any, options: Sequence[str]) -> tuple[bytes, str]:
        """The binary of a built program, and the options to load it with."""
        try:
            binary = bytes(program.get_info(self._cl.program_info.BINARIES)[0])
        except self._cl.Error as error:
            raise BuildError(f"the driver could not generate code: {error}") from error
        again = _join(_ARG_INFO, *options)
        if self._target.kind != "cpu":
            # NVIDIA's binary is PTX. Loading it here puts the machine code in the driver's own
            # cache, if building has not, so that the user's process has nothing left to compile.
            loaded = self.load_object(binary)
            self._run(loaded, lambda: loaded._build(again, [self._device]))
        return binary, os.fsdecode(again)

    def log(self, program: Any) -> str:
        try:
            log = program.get_build_info(self._device, self._cl.program_build_info.LOG)
        except self._cl.Error:
            return ""
        except UnicodeDecodeError as error:
            log = error.object.decode(errors="replace")
        return _CHATTER.sub("", str(log)).strip("\0 \n")

    def kernel_names(self, program: Any) -> list[str]:
        return [kernel.function_name for kernel in self._kernels(program)]

    def has_variables(self, program: Any) -> bool:
        """Whether it has program-scope variables, or the driver can't tell."""
        try:
            return bool(program.get_build_info(self._device, _VARIABLES_SIZE))
        except self._cl.Error:
            return True

    def signatures(
        self,
        program: Any,
        only: set[str] | None,
        text: str,
        headers: Iterable[str],
        build_probe: Callable[[str], Any],
        **known: Any,
    ) -> tuple[Signature, ...]:
        # It imports pyopencl, which must come after `import_pyopencl`.
        from aiogpu._backends.opencl.signatures import read_signatures

        program = program if only is None else _Selection(program, only)
        try:
            found = read_signatures(self._context, program, text, headers, build_probe, **known)
        except self._cl.Error as error:
            raise BuildError(f"the driver could not describe the kernels: {error}") from error
        padded = [padding.NAME]
        return tuple(
            replace(each, parameters=()) if [p.name for p in each.parameters] == padded else each
            for each in found
        )

    def _find_device(self) -> Any:
        platform, index = self._target.address
        platforms = self._cl.get_platforms()
        devices = platforms[platform].get_devices() if platform < len(platforms) else []
        # An equal device makes equal binaries.
        for device in devices[index : index + 1] + devices:
            if device.name.strip() == self._target.name.strip():
                return device
        raise BuildError(
            f"a build worker can't find {self._target.name}: "
            "has the environment changed since the device was listed?"
        )

    def _from_source(self, source: str) -> Any:
        if quirks_of(self._device.platform.name).needs_an_argument:
            source = padding.pad_empty_kernels(source)
        return self._cl._cl._Program(self._context, source.encode(errors="replace").decode())

    def _run(self, program: Any, step: Callable[[], object]) -> None:
        try:
            step()
        except self._cl.Error as error:
            raise RefusedError(self.log(program), str(error)) from error

    def _link(self, objects: Sequence[Any], options: bytes) -> Any:
        # Not through pyopencl: after a failed link, asking its error for the log can crash.
        device, status = c_void_p(self._device.int_ptr), c_int32()
        inputs = (c_void_p * len(objects))(*[each.int_ptr for each in objects])
        head = (self._context.int_ptr, 1, byref(device), options, len(objects), inputs)
        handle = Functions().clLinkProgram(*head, None, None, byref(status))
        program = handle and self._cl._cl._Program.from_int_ptr(handle, retain=False)
        if status.value:
            raise RefusedError(self.log(program) if handle else "", status_name(status.value))
        return program

    def _kernels(self, program: Any) -> list[Any]:
        # NVIDIA refuses to list the kernels of a program that has none.
        count = program.get_info(self._cl.program_info.NUM_KERNELS)
        return list(program.all_kernels()) if count else []

    def _has_argument_names(self, program: Any) -> bool:
        try:
            return all(
                kernel.get_arg_info(0, self._cl.kernel_arg_info.NAME)
                for kernel in self._kernels(program)
                if kernel.num_args
            )
        except self._cl.Error:
            return False


def _join(*options: str) -> bytes:
    return os.fsencode(" ".join(options))
