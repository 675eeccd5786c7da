import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiogpu._backends.artifacts import Target
from aiogpu._building.shaders import (
    ShaderUnit,
    check_unit,
    compile_shader,
    compiler_identity,
    make_part,
)
from aiogpu._building.shaders.flatten import Flattened
from aiogpu._errors import BuildError, UnsupportedError
from aiogpu._languages.spirv import read
from tests.languages.spirv_tools import disassemble, glsl, validate, without_interface

COMMANDS = ("glslangValidator", "glslc")
V = "#version 450\n"
# The local size shows what a macro came to.
SIZED = "layout(local_size_x = N) in;\nvoid main() {}\n"


def use_only(command, folder, monkeypatch):
    folder.mkdir()
    (folder / command).symlink_to(shutil.which(command))
    monkeypatch.setenv("PATH", str(folder))


@pytest.fixture(params=[pytest.param(c, marks=pytest.mark.needs(c)) for c in COMMANDS])
def compiler(request, tmp_path, monkeypatch):
    use_only(request.param, tmp_path / "my tools", monkeypatch)
    return request.param


def build(*units, version=(1, 3), constants=None):
    return read(compile_shader(units, "glsl", version)[0], constants)


def size(text, **options):
    return build(ShaderUnit("k.comp", text, **options)).signatures[0].local_size[0]


def first_error(*units):
    with pytest.raises(BuildError) as caught:
        build(*units)
    assert "aiogpu-" not in str(caught.value) + caught.value.log
    return next(item for item in caught.value.diagnostics if item.severity == "error")


class TestEveryCompiler:
    """Also run with the compiler in slangpy, from the Slang tests."""

    @pytest.mark.parametrize(
        ("name", "newest"),
        [
            ("KHR_cooperative_matrix", (1, 5)),
            ("KHR_cooperative_matrix", (1, 6)),
            ("NV_cooperative_matrix2", (1, 6)),
        ],
    )
    def test_cooperative_matrices_get_the_newest_version(self, compiler, name, newest):
        headers = {"m.h": f"#extension GL_{name} : enable\n"}
        text = f'{V}#include "m.h"\n{SIZED}'
        shader = build(ShaderUnit("k", text, {"N": "32"}, headers=headers), version=newest)
        assert (shader.version, shader.signatures[0].local_size) == (newest, (32, 1, 1))

    @pytest.mark.parametrize(("newest", "made"), [((1, 0),) * 2, ((1, 4),) * 2, ((1, 6), (1, 5))])
    def test_names_constants_and_version(self, compiler, newest, made):
        text = """// Größe\n/* before */ #version 460
            layout(local_size_x_id = 0) in;
            layout(binding = 0) buffer Unused { int unused[]; };
            layout(binding = 1) buffer Y { float y[]; };
            layout(push_constant) uniform P { float a; };
            void main() { y[0] = a; }"""
        shader = build(ShaderUnit("-o k.comp", text), version=newest, constants={0: 64})
        (signature,) = shader.signatures
        assert (signature.name, signature.local_size, shader.version) == ("main", (64, 1, 1), made)
        assert [parameter.name for parameter in signature.parameters] == ["unused", "y", "a"]

    def test_defines(self, compiler):
        defines = {"N": "TWICE(M) + 1", "TWICE(x)": "2 * x", "M": "3", "ODD": "$(ls) -o"}
        assert size(V + SIZED, defines=defines) == 7

    def test_includes(self, compiler, tmp_path):
        folder = tmp_path / "dé jà"
        folder.mkdir()
        (folder / "disk.h").write_text('#include "near.h"', encoding="utf-16")
        (folder / "near.h").write_text("#define DISK 100")
        headers = {
            "lib/a.h": '#pragma once\n#include "b.h"\n#include "../top.h"\nconst int A = B + TOP;',
            "lib/b.h": '#ifndef B\n#define B 1\n#include "a.h"\n#endif',
            "b.h": "#error the wrong one",
            "top.h": "#define TOP 10 // no newline follows",
        }
        text = """#version 450
            #extension GL_GOOGLE_include_directive : require
            #if 0
            #include "absent.h"
            #include "lib/a.h"
            #endif
            /*
            #include "absent.h" */
            #include "lib/a.h" /* a comment
            that goes on */
            #include <lib/a.h>
            # include \\\n "disk.h"
            #define N A + DISK\n"""
        assert size(text + SIZED, headers=headers, include_dirs=[str(folder)]) == 111

    def test_errors_keep_their_place(self, compiler):
        name = 'my "ké".comp'
        headers = {"ok.h": "\n\n\n", "bad.h": "\nint b = nope;"}
        text = V + '#include "ok.h"\n#if 0\n#include "ok.h"\n#endif\n%s\n'
        for line, place, words in [
            ("int a = nope;", (name, 6, "int a = nope;"), "undeclared"),
            ('#include "bad.h"', ("bad.h", 2, "int b = nope;"), "undeclared"),
            ('#include "gone.h"', (name, 6, '#include "gone.h"'), "cannot find"),
        ]:
            error = first_error(
                ShaderUnit(name, text % line, {"A": "1", "B": "2"}, headers=headers)
            )
            assert (error.file, error.line, error.source_line) == place
            assert words in error.message

    def test_linking(self, compiler):
        common = """#ifndef COMMON\n#define COMMON
            struct Pair { float a, b; };
            layout(binding = 0) buffer X {
            #ifdef HEADED
                uint count;
            #endif
                Pair x[];
            };
            float total(uint i);\n#endif"""
        head = V + '#include "common.h"\n'
        main = head + "layout(local_size_x_id = 0) in;\nvoid main() {\nx[0].a = total(K);\n}"
        library = head + "float total(uint i) {\nreturn x[i].a + x[K].b;\n}"
        headers = {"common.h": common}
        units = [
            ShaderUnit("main.comp", main, {"K": "1"}, headers=headers),
            ShaderUnit("library.comp", library, {"K": "2"}, headers=headers),
        ]
        assert [check_unit(unit, "glsl", (1, 3)) for unit in units] == ["", ""]
        for order in (units, units[::-1]):
            (signature,) = build(*order, constants={0: 8}).signatures
            assert ([p.name for p in signature.parameters], signature.local_size[0]) == (["x"], 8)
        assert first_error(units[0]).message == "undefined reference to 'total'"
        assert "entry point" in first_error(units[1]).message
        error = first_error(units[0], replace(units[1], text=library + "\nint z = nope;"))
        assert (error.file, error.line) == ("library.comp", 6)

    def test_a_unit_is_checked_whole(self, compiler):
        with pytest.raises(BuildError, match=r"u\.comp:2.*nope"):
            check_unit(ShaderUnit("u.comp", V + "float f() { return nope; }"), "glsl", (1, 3))


def test_warnings_are_in_the_log(compiler):
    text = V + "#extension GL_made_up : warn\nvoid main() {}"
    _, log = compile_shader([ShaderUnit("k.comp", text)], "glsl", (1, 3))
    assert "k.comp:2" in log
    assert "GL_made_up" in log


def test_options_reach_the_compiler_and_keep_the_names(compiler):
    text = V + "layout(binding = 0) buffer Y { float y[]; };\nvoid main() { y[0] = 1; }"
    (signature,) = build(ShaderUnit("k.comp", text, options=["-Os"])).signatures
    assert signature.parameters[0].name == "y"
    with pytest.raises(BuildError, match="no-such-option"):
        build(ShaderUnit("k.comp", text, options=["--no-such-option"]))


def test_linking_keeps_statements_and_tells_declarations_apart():
    body = "{\n#if 1\ncount += 1;\n#endif\ncount += 1;\n}\n"
    shared = V + "layout(binding = 0) buffer C { int count; };\nconst int K = VALUE;\n"
    first = ShaderUnit("a.comp", f"{shared}void f() {body}", {"VALUE": "1"})
    second = ShaderUnit("b.comp", f"{shared}void main() {body}".replace("#endif", "#endif\nf();"))
    code = build(first, replace(second, defines={"VALUE": "1"})).code
    validate(code)
    assert disassemble(code).count("OpIAdd") == 4
    assert "redefinition" in first_error(first, replace(second, defines={"VALUE": "2"})).message


def test_a_constant_that_a_condition_makes_differ_is_not_merged():
    headers = {"h": "#if BIG\n#define A 20\n#else\n#define A 1\n#endif\nconst int N = A;\n"}
    head = V + '#include "h"\n'
    first = ShaderUnit("a", head + "int f();\nvoid main() { f(); }", {"BIG": "0"}, headers=headers)
    second = ShaderUnit("b", head + "int f() { return N; }", {"BIG": "0"}, headers=headers)
    build(first, second)
    with pytest.raises(BuildError) as caught:
        build(first, replace(second, defines={"BIG": "1"}))
    assert [each.message for each in caught.value.diagnostics] == ["'N' : redefinition"]


def test_units_of_one_name_are_told_apart():
    good, bad = (
        ShaderUnit("<source>", V + "void main() {}"),
        ShaderUnit("<source>", V + "int a = nope;"),
    )
    for units, file in ([bad, good], "<source>"), ([good, bad], "<source> (2)"):
        error = first_error(*units)
        assert (error.file, error.source_line) == (file, "int a = nope;")


def test_the_end_of_a_header_does_not_run_on():
    text = V + '#include "h"\n#define N 2 /* */\n' + SIZED
    assert size(text, headers={"h": "// a path: C:\\"}) == 2
    error = first_error(ShaderUnit("k.comp", text, headers={"h": "\n/* open"}))
    assert (error.file, error.line) == ("h", 2)


def test_a_missing_version_is_supplied():
    assert size("#define N 3\n" + SIZED) == 3


def test_a_header_is_read_again_where_its_guard_was_undefined():
    header = "#ifndef H\n#define H\n#undef N\n#define N M\n#endif"
    text = V + '#include "h"\n#undef H\n#undef N\n#define M 5\n#include "h"\n' + SIZED
    assert size(text, headers={"h": header}) == 5


@pytest.mark.parametrize("form", ["#pragma once\n{1}", "#ifndef H{0}\n#define H{0}\n{1}#endif\n"])
def test_headers_that_all_include_each_other_are_read_once(form):
    includes = "".join(f'#include "{n}.h"\n' for n in range(40))
    headers = {f"{n}.h": form.format(n, f"{includes}const int C{n} = {n};\n") for n in range(40)}
    assert size(f"{V}{includes}#define N C39\n{SIZED}", headers=headers) == 39


def test_endless_includes_are_refused():
    unit = ShaderUnit("k.comp", V + '#include "h"', headers={"h": '#include "h"'})
    assert "too many levels" in first_error(unit).message
    headers = {
        f"{n}": f'//{"x" * 99_999}\n#include "{n + 1}"\n#include "{n + 1}"' for n in range(40)
    }
    with pytest.raises(BuildError, match="over the limit"):
        size(V + '#include "0"', headers=headers)


def test_the_working_directory_is_not_searched(tmp_path, monkeypatch):
    (tmp_path / "h").write_text("#define N 2")
    monkeypatch.chdir(tmp_path)
    assert "cannot find" in first_error(ShaderUnit("k.comp", V + '#include "h"\n' + SIZED)).message


PIECES = ["#if 1", "#else", "#endif", '#include "h"', "#ifndef H", "#define H", "#pragma once"]
PIECES += ["#", "\n", "\n", "\n", "\\", "/*", "*/", "//", '"', "{", "}", "int a;", "#version"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=20).map("".join)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(TEXTS, TEXTS)
def test_flattening_loses_no_code(text, header):
    unit = ShaderUnit("k", f"int first;\n{text}\n*/\n\nint last;", headers={"h": header})
    flat = Flattened([unit, unit]).text
    assert flat.count("int first;") == flat.count("int last;") == 2


def test_no_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "slangpy", None)
    for language in ("glsl", "slang"):
        assert compiler_identity(language) == "none"
        with pytest.raises(UnsupportedError, match=r"extra \[slang\]"):
            compile_shader([ShaderUnit("k", "")], language, (1, 3))


def test_identity_follows_the_file_and_a_crash_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    command = tmp_path / "glslang"
    command.write_text("#!/bin/sh\n")
    command.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", None)
        before = compiler_identity("glsl")
        command.write_text("#!/bin/sh\nkill -KILL $$\n")
        assert before != compiler_identity("glsl") == compiler_identity("glsl")
    with pytest.raises(BuildError, match="glslang was ended by signal 9"):
        size(V + SIZED)


TARGET = Target("vulkan", (0,), "Tiny", "gpu", "1", frozenset(), (1, 3), (64, 64, 4), 128, 1024)
LIMITED = """layout(local_size_x_id = 0, local_size_y_id = 1, local_size_z_id = 2) in;
    layout(constant_id = 3) const int N = 1;
    shared uint s[N];
    void main() { s[0] = gl_LocalInvocationIndex; }"""


def test_a_part_at_the_limits():
    part, warnings = make_part(glsl(LIMITED), {0: 32, 2: 4, "N": 256}, TARGET)
    assert (part.binary, part.signatures[0].local_size, warnings) == (glsl(LIMITED), (32, 1, 4), ())
    assert [id for id, _ in part.constants] == [0, 2, 3]
    _, (warning,) = make_part(without_interface(glsl(LIMITED)), (), TARGET)
    assert "'main'" in warning


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({2: 5}, r"\(1, 1, 5\); the limit on Tiny is \(64, 64, 4\)"),
        ({0: 64, 1: 3}, "192 work-items; the limit on Tiny is 128"),
        ({"N": 257}, "1,028 bytes of shared memory; the limit on Tiny is 1,024"),
    ],
)
def test_a_part_past_a_limit(constants, message):
    with pytest.raises(BuildError, match=message):
        make_part(glsl(LIMITED), constants, TARGET)


def test_a_part_that_the_device_cannot_take():
    with pytest.raises(UnsupportedError, match=r"SPIR-V 1\.5, and Tiny takes versions up to 1\.3"):
        make_part(glsl(LIMITED, "1.5"), {}, TARGET)
    doubles = glsl("shared double d; void main() { d = 1; }")
    with pytest.raises(UnsupportedError, match="Tiny does not offer: float64"):
        make_part(doubles, {}, TARGET)
    assert make_part(doubles, {}, replace(TARGET, features=frozenset({"float64"})))[0].binary
