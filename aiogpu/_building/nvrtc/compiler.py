"""NVRTC, which needs neither a driver nor a card."""

import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from aiogpu._backends.artifacts import Target
from aiogpu._building.nvrtc.headers import C_HEADERS, DEFAULT_DEVICE, DRIVER_HEADER, HOST_HEADERS
from aiogpu._building.nvrtc.locate import is_covered
from aiogpu._errors import ArgumentError, BuildError, UnsupportedError

EXTRA = "install aiogpu's extra [cuda], or [cuda12] for a driver before 580"
_ARCHITECTURE = ("-arch", "--gpu-architecture")
_NO_CUBIN = ("-dlto", "--dlink-time-opt", "-optix-ir", "--optix-ir")
_VERSION = re.compile(r"^#define CUDART_VERSION\s++(\d++)", re.M)


class RefusedError(Exception):
    def __init__(self, log: str) -> None:
        super().__init__(log)
        self.log = log


@dataclass(frozen=True)
class Output:
    ptx: str
    cubin: bytes  # empty for a virtual architecture
    symbols: dict[str, str]  # of the instances
    log: str


def binding(name: str, title: str, start: Callable[[Any], object]) -> tuple[Any, bool]:
    """A module of cuda-bindings, and whether cache keys cover the library that `start` loads."""
    try:
        module = importlib.import_module(f"cuda.bindings.{name}")
        pathfinder = importlib.import_module("cuda.pathfinder")
    except ImportError as error:
        raise UnsupportedError(
            f"Building for CUDA needs cuda-bindings ({error}): {EXTRA}"
        ) from None
    try:
        start(module)
        path = pathfinder.load_nvidia_dynamic_lib(title if name != "nvrtc" else name).abs_path
    except (RuntimeError, OSError) as error:
        why = str(error).partition("\n")[0][:200]
        raise UnsupportedError(f"{title} can't be loaded ({why}): {EXTRA}") from None
    return module, bool(path) and is_covered(path)


class Compiler:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._nvrtc, self.is_covered = binding("nvrtc", "NVRTC", lambda each: each.nvrtcVersion())
        _, major, minor = self._nvrtc.nvrtcVersion()
        self.version: tuple[int, int] = major, minor
        self.folders = _header_folders(major)
        self._options = [f"-I{folder}" for folder in self.folders]
        if self.version >= (12, 9):
            self._options.append("--no-cache")  # its own cache would start the driver
        if sys.platform == "linux":
            self._options.append("--device-int128")
        lacking = (name for name in HOST_HEADERS if not _find(name, self.folders))
        self._headers = C_HEADERS | dict.fromkeys(lacking, "")

    def architecture(self, options: Iterable[str]) -> tuple[str, list[str]]:
        """Such as "90a", and the other options."""
        chosen, rest, words = "", [], iter(options)
        for word in words:
            flag, equals, value = word.partition("=")
            if flag in _NO_CUBIN:
                raise UnsupportedError(f"the option {flag} gives no code that can be loaded")
            if flag not in _ARCHITECTURE:
                rest.append(word)
                continue
            value = value if equals else next(words, "")
            if not (named := re.fullmatch(r"(?:sm|compute)_(\d{2,3}[a-z]?)|native", value)):
                raise ArgumentError(f"{flag} takes an architecture such as sm_90, not {value!r}")
            chosen = named[1] or ""
        wanted = int(re.sub(r"\D", "", chosen) or self._target.compute_capability)
        known: list[int] = self._nvrtc.nvrtcGetSupportedArchs()[1]
        # A card also runs the code for an earlier one of its generation.
        fitting = [each for each in known if each // 10 == wanted // 10 and each <= wanted]
        if wanted in known or (fitting and not chosen):
            return chosen or str(max(fitting)), rest
        cure = "upgrade aiogpu's extra [cuda]"
        if chosen:
            cure = f"leave -arch out, or choose among {', '.join(f'sm_{n}' for n in known)}"
        elif wanted < min(known):
            cure = "install aiogpu's extra [cuda12] in place of [cuda]"
            cure = cure if self.version[0] > 12 else "use this card through OpenCL"
        raise UnsupportedError(
            f"NVRTC {self.version[0]}.{self.version[1]} can't compile for sm_{wanted}: {cure}"
        )

    def compile(
        self,
        source: str,
        options: Sequence[str],
        instances: Sequence[str] = (),
        own_headers: Iterable[str] = (),
    ) -> Output:
        """`own_headers` are names for which the user has a file, so that we offer none."""
        nvrtc, own = self._nvrtc, set(own_headers)
        headers = self._headers | (DRIVER_HEADER if set(options).isdisjoint(DEFAULT_DEVICE) else {})
        names = [name for name in headers if name not in own]
        status, program = nvrtc.nvrtcCreateProgram(
            source.encode(errors="replace"),
            b"aiogpu.cu",
            len(names),
            [headers[name].encode() for name in names],
            [name.encode() for name in names],
        )
        _check(status)
        try:
            for name in instances:
                _check(*nvrtc.nvrtcAddNameExpression(program, name.encode()))
            words = [os.fsencode(word) for word in (*options, *self._options)]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(words), words)
            log = _text(self._fetch(program, "ProgramLog")).strip()
            if status:
                raise RefusedError(log or f"error: {status.name}")
            symbols = {}
            for name in instances:
                status, symbol = nvrtc.nvrtcGetLoweredName(program, name.encode())
                _check(status)
                symbols[name] = symbol.decode()
            ptx = _text(self._fetch(program, "PTX"))
            return Output(ptx, self._fetch(program, "CUBIN"), symbols, log)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def _fetch(self, program: Any, what: str) -> bytes:
        status, size = getattr(self._nvrtc, f"nvrtcGet{what}Size")(program)
        _check(status)
        data = bytearray(size)
        if size:
            _check(*getattr(self._nvrtc, f"nvrtcGet{what}")(program, data))
        return bytes(data)


def _check(status: Any) -> None:
    if status:
        raise BuildError(f"NVRTC failed with {status.name}")


def _text(data: bytes) -> str:
    return data.rstrip(b"\0").decode(errors="replace")


def _find(name: str, folders: Iterable[str]) -> str | None:
    return next(filter(os.path.isfile, (os.path.join(each, name) for each in folders)), None)


def _header_folders(major: int) -> list[str]:
    """Those of the wheels, then a toolkit's if it is of NVRTC's version, for what wheels lack."""
    from cuda import pathfinder

    folders = []
    for name in ("cudart", "cccl", "nvcc"):
        try:
            folders.append(pathfinder.find_nvidia_header_directory(name))
        except (AttributeError, RuntimeError):  # an early pathfinder, or one that lacks this name
            continue
    for root in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"):
        if root and (path := _find("cuda_runtime_api.h", [os.path.join(root, "include")])):
            with open(path, errors="replace") as file:
                version = _VERSION.search(file.read())
            if version and int(version[1]) // 1000 == major:
                folders += [os.path.join(root, "include"), os.path.join(root, "include", "cccl")]
    found = (os.path.realpath(each) for each in folders if each and os.path.isdir(each))
    return list(dict.fromkeys(each.replace(os.sep, "/") for each in found))
