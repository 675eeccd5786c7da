"""Fuzzes the readers of OpenCL C: `python fuzz/opencl_splitter.py -max_total_time=120`.

An input is read as a file, and again as a choice of pieces of C, which gets further.
"""

import sys

import atheris

with atheris.instrument_imports(include=["aiogpu._languages"]):
    from aiogpu._errors import BuildError
    from aiogpu._languages.opencl import split
    from aiogpu._languages.opencl.declarations import Declarations
    from aiogpu._languages.opencl.padding import pad_empty_kernels
    from aiogpu._languages.opencl.probe import Probe
    from aiogpu._languages.text import decode, guess_language, scan_includes

WORDS = "kernel void int global constant static typedef struct enum a b T M N _Pragma __LINE__"
PIECES = [
    *(f" {word} " for word in WORDS.split()),
    *"(){}[];,=*\n\"'#é",
    *("##", "...", "/*", "*/", "//", "\\\n", "__attribute__((a))", "M(a)", "a();", "int a;"),
    *("\n#if 0\n", "\n#ifdef M\n", "\n#elif N\n", "\n#else\n", "\n#endif\n", "\n#undef M\n"),
    *("\n#define M(a) ", "\n#define N ", "\n#pragma unroll\n", '\n#include "h"\n'),
    *("\n// Function: a\n", "kernel void a() {}", "kernel void b() {", "void T() {}"),
    *("typedef struct {", "} T;", "\f"),
]


def check_text(text: str) -> None:
    guess_language(text)
    scan_includes(text)
    assert pad_empty_kernels(text).count("\n") == text.count("\n")
    text, _, header = text.partition("\f")
    plan = split(text, {"h": header})
    for units in (plan.units, plan.units[:1], plan.units[-1:]):
        plan.fingerprint(units)
        lines = zip(
            plan.render(units).encode().split(b"\n"), text.encode().split(b"\n"), strict=True
        )
        for kept, line in lines:  # all that is left stands where it stood
            assert all(byte in (32, line[at]) for at, byte in enumerate(kept))
    probe = Probe(["T", "struct a"], Declarations(text, {"h": header}))
    assert probe.source
    for answer in (0, 1, 100):
        probe.read([answer] * probe.count)


def check(data: bytes) -> None:
    check_text("".join(PIECES[byte % len(PIECES)] for byte in data))
    try:
        text = decode(data)
    except BuildError:
        return
    check_text(text)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
