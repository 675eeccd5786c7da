"""Reads the logs of NVRTC and nvJitLink, and adds the cure for what CUDA's JIT compiler lacks."""

import re
from collections.abc import Mapping

from aiogpu._errors import BuildError
from aiogpu._languages.cuda.names import readable
from aiogpu._languages.diagnostics import build_error

_HEADING = re.compile(r"(\S.*?)\((\d{1,9})\): ([a-z ]{4,20}?)(?: #\d++(?:-D)?)?: (.*)")
_CARET = re.compile(r"  [ \t]*+\^")
_SYMBOL = re.compile(r"\b_Z\w++")
_MISSING = re.compile(r'(?:cannot|could not) open source file "([^"\n]*+)"')
_NAME_MAP = "__nv_name_map"  # the file in which NVRTC spells out the instances
_NOISE = ("Remark: The warnings can be", "ERROR ")
_INSTALLED = "Install aiogpu's extra [cuda] (or [cuda12]), which has CUDA's headers"


def nvrtc_error(
    log: str, sources: Mapping[str, str], main: str, headline: str | None = None
) -> BuildError:
    error = build_error(_plain(log), sources, main, headline)
    cure = _cure(log)
    return BuildError(f"{error}\n{cure}" if cure else str(error), log, error.diagnostics)


def _plain(log: str) -> str:
    """In the form that most compilers use. NVRTC shows a column only by its caret."""
    lines = [line[:2000] for line in log.split("\n")]
    plain = []
    for at, line in enumerate(lines):
        if heading := _HEADING.fullmatch(line):
            file, number, severity, message = heading.groups()
            column, details = "", list[str]()
            for following in lines[at + 1 : at + 40]:
                if not following.startswith("  "):
                    break
                if _CARET.fullmatch(following):
                    column, details = f":{len(following) - 2}", details[:-1]
                    break
                details.append(following.strip())
            if column and details:  # such as the types of the arguments that fit no overload
                message = f"{message} ({'; '.join(details)})"
            if file == _NAME_MAP:
                plain.append(f"{severity}: in instances=: {message}")
            else:
                plain.append(f"{file}:{number}{column}: {severity}: {message}")
        elif not line.startswith(("  ", *_NOISE)):
            plain.append(_SYMBOL.sub(lambda symbol: readable(symbol[0]), line))
    return "\n".join(plain)


def _cure(log: str) -> str:
    # These come first, as a kernel with an unknown type is taken for a variable of the host.
    if 'identifier "half" is undefined' in log or 'identifier "__half" is undefined' in log:
        return "Half precision needs `#include <cuda_fp16.h>`."
    if re.search(r'identifier "u?int\d++_t" is undefined', log):
        return "Integers of a fixed width need `#include <stdint.h>`."
    if re.search(r"[/\\](?:cub|thrust)[/\\]", log) and "JIT mode" in log:
        return (
            "NVRTC compiles no host code, which this header has. Of CUB, include single headers "
            "for warps and blocks, such as <cub/block/block_reduce.cuh>."
        )
    if "JIT mode" in log:
        return (
            "NVRTC compiles no host code. Remove it, put it under `#ifndef __CUDACC_RTC__`, or "
            "mark it __device__."
        )
    if missing := _MISSING.search(log):
        name = missing[1]
        if re.match(r"cuda|cu[A-Z]|cub/|thrust/|crt/|nv/|cooperative_groups|mma\.h", name):
            return f"{_INSTALLED}, or name the folder of <{name}> in include_dirs=."
        if re.fullmatch(r"[a-z_]++", name):
            return (
                f"NVRTC has no C++ standard library. Where CUDA has one, use <cuda/std/{name}> "
                "and the namespace cuda::std."
            )
        return (
            f"If a kernel needs {name}, pass it in headers= or name its folder in include_dirs=. "
            "NVRTC can't use the host's own headers."
        )
    return ""
