"""Compiles a unit of CUDA C++: once for its code, and once more for its kernels' types."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from aiogpu._building.bundle import Bundle
from aiogpu._building.nvrtc.compiler import Compiler, Output, RefusedError
from aiogpu._building.staging import staged
from aiogpu._errors import BuildError
from aiogpu._languages.cuda.signatures import Program, completion, read_program

_DEBUG = ("-G", "--device-debug")
_OPTIMISING = ("-lineinfo", "--generate-line-info", "-dopt", "--dopt", "-Ofc", "--Ofast-compile")
# Whether the code is to be linked is for `build` and `compile` to say.
_LINKING = ("-dc", "--device-c", "-dw", "--device-w", "-rdc", "--relocatable-device-code")
_STACK_BYTES = 64 << 20  # NVRTC recurses deeply, and only a main thread's stack can grow


def compile_program(
    compiler: Compiler, bundle: Bundle, architecture: str, options: list[str], relocatable: bool
) -> tuple[Output, Program]:
    own = [name for file in bundle.files for name, _ in file.includes]
    texts = list(bundle.texts().values())
    threading.stack_size(_STACK_BYTES)
    with staged(bundle) as stage, ThreadPoolExecutor(1) as thread:
        source = stage.source(bundle.main.text)
        options = [
            *_without(options, _LINKING),
            *stage.search_options,
            *["-rdc=true"] * relocatable,
        ]
        # For a virtual architecture, NVRTC stops at PTX.
        debug = [f"-arch=compute_{architecture}", "-G", *_without(options, _DEBUG + _OPTIMISING)]
        if set(options).isdisjoint(_DEBUG):
            debug.append("-U__CUDACC_DEBUG__")  # so that both read the same code

        def describe(extra: str = "") -> str:
            return compiler.compile(source + extra, debug, bundle.instances, own).ptx

        def read(described: str) -> Program:
            return read_program(real.ptx, described, real.symbols, compiler.folders, texts)

        described = thread.submit(describe)
        real = compiler.compile(
            source, [f"-arch=sm_{architecture}", *options], bundle.instances, own
        )
        program = read(described.result())
        if extra := completion(program.signatures):
            with contextlib.suppress(RefusedError, BuildError):  # then those types stay opaque
                program = read(describe(extra))
    return real, program


def _without(options: list[str], flags: tuple[str, ...]) -> list[str]:
    return [option for option in options if option.partition("=")[0] not in flags]
