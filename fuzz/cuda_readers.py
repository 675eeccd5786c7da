"""Fuzzes the readers of NVRTC's output: `python fuzz/cuda_readers.py -max_total_time=120`.

An input is read as a log, and again as changes to the debugging entries of a real program. It needs
the extra `[cuda]`, but no card.
"""

import contextlib
import re
import sys

import atheris

with atheris.instrument_imports(include=["aiogpu._languages"]):
    from aiogpu._backends.artifacts import Target
    from aiogpu._building.nvrtc.compiler import Compiler
    from aiogpu._errors import BuildError
    from aiogpu._languages.cuda.log import nvrtc_error
    from aiogpu._languages.cuda.signatures import read_program

SOURCE = """struct A { char c; }; enum E { X }; __device__ int count;
struct B : A { float3 v; E e[2][3]; union { int n; float x; }; B *next; }; typedef const B *P;
namespace ns { __global__ void k(P p, A a, int *y) { y[0] = p->n + a.c + count++; } }"""
COMPILER = Compiler(Target("cuda", (0,), "", "gpu", "", compute_capability=90))
PTX = COMPILER.compile(SOURCE, ["-arch=compute_90"]).ptx
# The odd pieces are the bytes of the entries.
PIECES = re.split(r"(?<=\n\.b8 )(\d+)", COMPILER.compile(SOURCE, ["-arch=compute_90", "-G"]).ptx)


def check(data: bytes) -> None:
    nvrtc_error(data.decode(errors="replace"), {"k.cu": SOURCE}, "k.cu")
    pieces = list(PIECES)
    for high, low, value in zip(data[::3], data[1::3], data[2::3], strict=False):
        pieces[1 + 2 * ((256 * high + low) % (len(pieces) // 2))] = str(value)
    with contextlib.suppress(BuildError):
        for signature in read_program(PTX, "".join(pieces), {}).signatures:
            assert len({each.name for each in signature.parameters}) == 3


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
