import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiogpu._languages.diagnostics import build_error
from aiogpu._languages.limits import MAX_DIAGNOSTICS
from aiogpu._languages.opencl import split
from tests.languages.opencl_driver import failure_log

SOURCE = "kernel void k(global int *x) {\n\t*x = oops;\n}\n"
MESSAGE = "k.cl did not build\nk.cl:2:7: error: no oops\n    \t*x = oops;\n    \t     ^"


def error_for(log, source=SOURCE, name="k.cl", **options):
    return build_error(log, {name: source}, name, **options)


def places(error):
    return [(each.file, each.line, each.column) for each in error.diagnostics]


@pytest.mark.parametrize(
    "log",
    [
        "error: /home/a b/.cache/pocl/kcache/tempfile_Ab12Cd.cl:2:7: no oops\nDevice failed\n",
        "<kernel>:2:7: error: no oops\n        *x = oops;\n             ^\n",
        "Compilation started\n1:2:7: error: no oops\n *x = oops;\n      ^\nCompilation failed\n",
        "C:\\Temp\\OCL12T1.cl:2:7: error: no oops\r\n1 error generated.\r\n",
        "\x1b[1m<source>:2:7: \x1b[31merror: \x1b[0mno oops\n" * 2,
        "k.cl(2, 7): error 30015: no oops\n*x = oops;\n     ^~~~\n",
        "error[E30015]: no\n --> k.cl:2:7\n  |\n2 | *x = oops;\n  |      ^^^^ no oops\n--'\n"
        "error[E39999]: import failed due to compilation error\n"
        "fatal error[E40003]: compilation ceased\n"
        "abort compilation: fatal error[E40003]: compilation ceased\n",
    ],
)
def test_every_compiler_gives_the_same_message(log):
    error = error_for(log)
    assert str(error) == MESSAGE
    assert error.log == log


def test_an_older_slang_gives_no_column_but_quotes_the_name():
    log = "k.cl(1): error 30015: undefined identifier 'b'.\ny += b * x;\n     ^"
    assert places(error_for(log, "y += b * x;")) == [("k.cl", 1, 6)]


def test_the_driver_places_an_error_of_a_part_in_the_whole_source():
    source = "kernel void a() {\n}  kernel void b(global int *x) { /* é */ *x = oops; }\n"
    plan = split(source)
    error = error_for(failure_log(plan.render(plan.units[1:])), source)
    assert places(error) == [("k.cl", 2, source.split("\n")[1].index("oops") + 1)]


def test_the_driver_places_errors_in_headers_and_macros(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    sources = {
        "k.cl": '#include "a.h"\nkernel void k(global int *x) { *x = BAD; }',
        "a.h": "#define BAD oops\nint f(void) { return nope; }",
    }
    (folder / "a.h").write_text(sources["a.h"])
    error = build_error(failure_log(sources["k.cl"], f"-I{folder}"), sources, "k.cl")
    # Intel's compiler adds a note on where the macro was defined.
    assert places(error)[:2] == [("a.h", 2, 22), ("k.cl", 2, 37)]


def test_the_driver_places_an_error_in_a_macro_of_a_source_that_has_no_file():
    source = "#define BAD oops\nkernel void k(global int *x) { *x = BAD; }"
    error = error_for(failure_log(f'#line 1 "<source>"\n{source}'), source, "<source>")
    assert places(error)[0] == ("<source>", 2, 37)


def test_the_driver_names_a_missing_function():
    source = "int missing(int); kernel void k(global int *x) { *x = missing(1); }"
    assert "undefined reference to 'missing'" in str(error_for(failure_log(source), source))


@pytest.mark.needs("glslangValidator", "glslc")
@pytest.mark.parametrize("compiler", [["glslangValidator", "-V"], ["glslc"]])
def test_glsl_compilers(compiler, tmp_path):
    def compile_(source):
        (tmp_path / "k.comp").write_text(source)
        done = subprocess.run([*compiler, "k.comp"], cwd=tmp_path, capture_output=True, text=True)
        return error_for(done.stdout + done.stderr, source, "k.comp")

    assert places(compile_("#version 450\nvoid main() { float a = b; }")) == [("k.comp", 2, 25)]
    error = compile_("#version 450\nvoid missing(int a);\nvoid main() { missing(1); }")
    assert [each.message for each in error.diagnostics] == ["undefined reference to 'missing'"]


@pytest.mark.parametrize(
    "log",
    [
        "ptxas fatal   : Unresolved extern function 'f'",
        "ld.lld: error: undefined hidden symbol: f\n>>> referenced by x.o",
        "x.o: in function `k':\n(.text+0x1): undefined reference to `f'",
        "error: unresolved external symbol f at offset 220 in instructions segment #0",
        "Error: unimplemented function(s) used:\nf is undefined\n",
    ],
)
def test_linkers(log):
    assert str(error_for(log)).count("undefined reference to 'f'") == 1


def test_lines_of_ptx_are_not_the_users():
    error = error_for("ptxas application ptx input, line 2; error   : Call has wrong parameters")
    assert places(error) == [(None, None, None)]


def test_a_quoted_source_line_is_not_a_message():
    log = '<kernel>:2:7: error: no oops\nprintf("at: error: x"); oops;\n      ^\n'
    assert str(error_for(log)) == MESSAGE


def test_files_that_we_do_not_have():
    log = "k.cl:2:7: error: no oops\n/usr/include/x.h:2:1: note: here"
    assert str(error_for(log)) == MESSAGE + "\n/usr/include/x.h:2:1: note: here"


def test_a_log_that_we_cannot_read_is_shown():
    assert str(error_for("out of luck\n", headline="No")) == "No\nout of luck"


def test_long_logs_and_lines_are_cut_short():
    log = "".join(f"k.cl:1:{5000 + i}: error: bad\n" for i in range(1000))
    error = error_for(log, "x" * 4999 + "!" + "x" * 5000)
    assert len(error.diagnostics) == MAX_DIAGNOSTICS
    _, _, line, caret, *rest = str(error).split("\n")
    assert line[caret.index("^")] == "!"
    assert len("".join(rest)) < 10_000


PIECES = ["error", "ERROR", ": ", ":", "k.cl", "0", "2", "999", "\n", "^", " --> ", "(", ")", "'"]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES)).map("".join), st.text(max_size=20))
def test_any_log_gives_an_error_that_quotes_true_lines(log, source):
    error = error_for(f"k.cl:1:3: error: first\n{log}", source)
    assert error.diagnostics
    for each in error.diagnostics:
        assert each.source_line is None or each.source_line == source.split("\n")[each.line - 1]
