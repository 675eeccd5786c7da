"""Work grows in step with the input. It is counted in executed lines, which no load can skew."""

import sys

import pytest

from aiogpu._languages.diagnostics import build_error
from aiogpu._languages.opencl import split
from aiogpu._languages.opencl.declarations import Declarations
from aiogpu._languages.opencl.probe import Probe
from aiogpu._languages.text import guess_language, scan_includes

KERNEL = "\nkernel void k() { f0(); }\n"


def repeat(template):
    return lambda n: "".join(template.format(i=i, j=i + 1) for i in range(n))


SHAPES = {
    "kernels": repeat("kernel void k{i}() {{}}\n"),
    "calls": repeat("void f{i}() {{ f{j}(); }}\n"),
    "macro chain": repeat("#define f{i} f{j}\n"),
    "redefinitions": repeat("#define M a{i}\n"),
    "pastes": lambda n: "#define f0() f##1\n" + repeat("void f{j}() {{ f0(); }}\n")(n),
    "nested ifs": lambda n: "#if A\nint f();\n" * n + "#endif\n" * n,
    "branches": lambda n: "#if A\n" + "#elif B\ntypedef struct { int a; } T;\n" * n + "#endif",
    "brackets": lambda n: "typedef " + "struct {" * n + "int a;" + "} a;" * n,
    "members": lambda n: "typedef struct {" + repeat("int m{i};")(n) + "} T;",
    "aliases": lambda n: repeat("typedef T{j} T{i};")(n) + "typedef T0 T;",
    "qualifiers": lambda n: "void f() {" + "static " * n + "}",
}


def read(text):
    plan = split(text)
    plan.render(plan.units[:1])
    plan.fingerprint(plan.units)
    return Probe(["T"], Declarations(text)).source


def lines_run(text, read=read):
    count = 0

    def trace(frame, event, arg):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        read(text)
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("shape", SHAPES)
def test_three_times_the_source_is_about_three_times_the_work(shape):
    small, large = (lines_run(SHAPES[shape](n) + KERNEL) for n in (100, 300))
    assert large < 3.5 * small


def test_no_line_is_run_for_each_token_of_a_function():
    small, large = (lines_run(f"kernel void k() {{ {'a = a + 1;' * n} }}", split) for n in (1, 999))
    assert large == small


def test_a_macro_that_doubles_at_each_level_is_not_expanded():
    macros = repeat("#define M{j} M{i} M{i}\n")(60)
    plan = split(f"#define M0 a##b\n{macros}kernel void a() {{ M60; }}{KERNEL}")
    assert [unit.names for unit in plan.units] == [("a",), ("k",)]


@pytest.mark.parametrize(
    "piece", ["/* ", '"\\', " ", "\\ ", "[ ", "import ", "__has_include(<", "a:1", "error: ", "1e"]
)
def test_patterns_do_not_backtrack(piece):
    # Quadratic matching of this much would run into the test's time limit.
    text = piece * (400_000 // len(piece))
    assert guess_language(text) in (None, "slang")
    assert scan_includes(text).names == ()
    assert split(f"#pragma {text}").units[0].names == ()
    assert len(str(build_error(text, {}, "k.cl"))) < 5000
