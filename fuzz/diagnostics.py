"""Fuzzes the reader of compiler logs: `python fuzz/diagnostics.py -max_total_time=120`.

An input is read as a log, and again as a choice of pieces of logs, which gets further.
"""

import sys

import atheris

with atheris.instrument_imports(include=["aiogpu._languages"]):
    from aiogpu._languages.diagnostics import build_error

SOURCES = {"k.cl": "kernel void k() {\n\té = a;\n\n" + "x" * 500, "a.h": ""}
PIECES = [
    *("error", "ERROR", "warning", "note", "fatal", "ptxas ", "[E1]", " 30015", ": ", "'a' :"),
    *("k.cl", "a.h", "<kernel>", "/t/tempfile_a.cl", ":0", ":2", ":4", ":999", "(2)", "(2, 3)"),
    *("k.cl:2:3: error: ", "ERROR: 0:2: ", "\n --> ", "\n  | ^ ", " <Spelling=", "\x1b[1m"),
    *("undefined reference to ", "No function definition (body) found:", " is undefined"),
    *"\n\t ^'\"é>(a",
]


def check(data: bytes) -> None:
    for log in (data.decode(errors="replace"), "".join(PIECES[b % len(PIECES)] for b in data)):
        for each in build_error(log, SOURCES, "k.cl").diagnostics:
            assert each.severity in ("error", "warning", "note")
            if each.source_line is not None:
                assert each.source_line == SOURCES[each.file].split("\n")[each.line - 1]


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
