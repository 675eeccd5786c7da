"""The real build and the real sanitizers, on a miniature of the core."""

import os
import sys

import pytest

from tests.docs.pages import ROOT
from tests.packaging.projects import MODULES, attempt, miniature, run

pytestmark = pytest.mark.needs("Cython", "setuptools")

PARTS = {
    "core.pyx": "from aiogpu._core.player cimport DECLARED, DEFINED\ninclude 'part.pxi'\n",
    "part.pxi": "values = (1, DECLARED, DEFINED)\n",
    "player.pxd": "cdef extern from 'system.h':\n    int DEFINED\ncdef enum:\n    DECLARED = 1\n",
    "system.h": "#define DEFINED 1\n",
}
FLAWS = """
cimport cython
from cpython.ref cimport PyObject

@cython.freelist(8)
cdef class Thing:
    cdef int value

def sound():
    pass

def use_after_free():
    thing = Thing()
    cdef PyObject *address = <PyObject *>thing
    cdef int *value = &(<Thing>address).value
    del thing
    return value[0]

def overflow(int largest=2147483647):
    return largest + 1

cdef int count

def add():
    global count
    cdef int i
    with nogil:
        for i in range(3000000):
            count += 1

def race():
    from threading import Thread
    threads = [Thread(target=add) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
"""
# It passes whatever becomes of the child, so only the sanitizer's report can fail the run.
CARELESS_TEST = """
import os, subprocess, sys

def test_it():
    code = f"from aiogpu._core import core; core.{os.environ['FLAW']}()"
    subprocess.run([sys.executable, "-c", code], capture_output=True)
"""


def call(project, line, **settings):
    """Runs a line of shell that may use the scripts' functions."""
    start = "set -euo pipefail; source scripts/setup.sh; source scripts/sanitize.sh; python=$0"
    return attempt("bash", "-c", f"{start}; {line}", sys.executable, cwd=project, **settings)


@pytest.mark.long
def test_a_change_to_any_source_compiles_just_what_depends_on_it(tmp_path):
    project = miniature(tmp_path, PARTS)

    def build():
        """Gives the modules that were compiled, and what the core now holds."""
        for generated in project.glob("build/**/*.c"):
            generated.unlink()
        done = call(project, 'build_core "$python"')
        assert done.returncode == 0, done.stderr
        code = "from aiogpu._core.core import values; print(*values)"
        compiled = sorted(path.stem for path in project.glob("build/**/*.c"))
        return compiled, run(sys.executable, "-c", code, cwd=project).strip()

    def edit(name):
        path = project / "aiogpu" / "_core" / name
        path.write_text(PARTS[name].replace("1", "2"))
        os.utime(path, (0, 0))  # as a copied tree may have it: older than the build

    everything = sorted(name.rpartition(".")[2] for name in MODULES)
    assert build() == (everything, "1 1 1")
    edit("part.pxi")
    assert build() == (["core"], "2 1 1")
    edit("player.pxd")
    assert build() == (["core", "player"], "2 2 1")
    edit("system.h")
    assert build() == (everything, "2 2 2")
    next(project.glob("aiogpu/_core/core.*.so")).unlink()
    assert build() == ([], "2 2 2")

    (project / "aiogpu" / "_core" / "part.pxi").write_text("not Cython at all")
    for _ in range(2):
        done = call(project, 'build_core "$python"')
        assert done.returncode == 1 and "part.pxi:1" in done.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "reports"),
    [
        ("address", {"use_after_free": "heap-use-after-free", "overflow": "add_overflow"}),
        ("thread", {"race": "data race"}),
    ],
)
def test_a_sanitizers_report_fails_a_run_whose_tests_pass(tmp_path, kind, reports):
    if call(ROOT, f"has_sanitizer {kind}").returncode:
        pytest.skip(f"there is no GCC with the {kind} sanitizer")
    project = miniature(tmp_path, {"core.pyx": FLAWS})
    for name in ("benchmarks", "docs", "examples", "fuzz", "tests"):
        (project / name).mkdir()
    (project / "tests" / "test_it.py").write_text(CARELESS_TEST)
    for flaw, report in {"sound": "", **reports}.items():
        done = call(project, f"sanitized {kind} -n 0 -m '' tests", FLAW=flaw)
        assert "1 passed" in done.stdout, done.stdout + done.stderr
        assert done.returncode == bool(report) and report in done.stderr
    assert not list(project.glob("aiogpu/**/*.so"))
