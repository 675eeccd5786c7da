import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiogpu._errors import BuildError
from aiogpu._languages import limits
from aiogpu._languages.text import decode, guess_language, normalise, scan_includes, strip_comments

TEXT = "// Größe\nkernel void k() {}\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_files_read_alike_however_they_were_saved(encoding, newline):
    for mark in ("", "\ufeff"):
        assert decode((mark + TEXT.replace("\n", newline)).encode(encoding)) == TEXT


@pytest.mark.parametrize("padding", ["", "\n"])  # an even number of bytes could be UTF-16
@pytest.mark.parametrize("encoding", ["utf-8", "latin-1", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "code",
    [
        "#define A 1\n",
        "{{{1,2},{3,4}},\n" * 50,
        "a+=b[i]*c[j]-(d&~e)|(f<<2); // ½ ± µs ©\n" * 9,
        f"/*{'*' * 70}*/ // é\n",
        "// coding: utf-16, é\n",
        "int a;\n// é\n",
        "int\xa0a; // \xad\n",
    ],
    ids=["short", "table", "operators", "banner", "declaration", "tiny", "invisible"],
)
def test_code_that_is_nothing_like_prose(code, encoding, padding):
    assert decode((code + padding).encode(encoding)) == code + padding


@pytest.mark.parametrize("padding", [b"", b"\n"])
@pytest.mark.parametrize(
    "comment",
    [
        "// Größe\n".encode("latin-1") + "// Größe\n".encode(),
        "\ufeff// Größe\n".encode() + "// Größe\n".encode("latin-1"),
        "// “quoted” … text\n".encode("cp1252"),
        "// 行列の積\n".encode("shift_jis"),
        "// Умножение\n".encode("cp1251"),
        f"// {'计算每个像素的亮度' * 16}\n".encode("gbk"),
        f"/*{'─' * 60}*/".encode("cp437"),
    ],
    ids=["mixed", "mixed with a mark", "cp1252", "shift_jis", "cp1251", "gbk", "cp437"],
)
def test_comments_in_other_encodings_leave_the_code_alone(comment, padding):
    code = "kernel void twice(global float *y) {\n    y[get_global_id(0)] *= 2;\n}"
    assert strip_comments(decode(comment + code.encode() + padding)).strip() == code


def test_joined_files_lose_every_mark():
    assert normalise(f"\ufeff{TEXT}\ufeff{TEXT}") == TEXT * 2


@pytest.mark.parametrize(
    "data",
    [
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        b"\x03\x02\x23\x07\0\0\1\0" + bytes(12),
        b"kernel void k() {}\0",
        b"kernel void k() {}\n\0",
        b"\xff\xfea\0b",
        bytes(range(1, 256)),
    ],
)
def test_binary_data_is_refused(data):
    with pytest.raises(BuildError, match="not text"):
        decode(data)


def test_limits_are_refusals():
    with pytest.raises(BuildError, match="limit"):
        decode(bytes(limits.MAX_SOURCE_SIZE + 1))
    with pytest.raises(BuildError, match=r"deep\.h"):
        limits.check_include_depth(limits.MAX_INCLUDE_DEPTH + 1, "deep.h")


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.binary(max_size=40))
def test_any_bytes_give_clean_text_or_our_error(data):
    try:
        text = decode(data)
    except BuildError as error:
        assert "not text" in str(error)
    else:
        assert not set(text.encode()) & set(b"\0\r")


@pytest.mark.parametrize(
    ("text", "filename", "language"),
    [
        (TEXT, None, "opencl"),
        ("// #version 450\nvoid __kernel k() {}", "k.txt", "opencl"),
        ("/* kernel void */\n#version 450\nvoid main() {}", None, "glsl"),
        ("layout(local_size_x = 1) in; void main() {}", None, "glsl"),
        ('[shader("compute")] [numthreads(1, 1, 1)] void main() {}', None, "slang"),
        ("[numthreads(1, 1, 1)] void main() {}", None, "hlsl"),
        ("import a;\n[numthreads(1, 1, 1)] void main() {}", None, "slang"),
        ('Buffer<int> b : register(t0); [shader("compute")] void main() {}', None, "hlsl"),
        ("cbuffer C { int n; }; [NumThreads(1, 1, 1)] void main() {}", None, "hlsl"),
        ("#version 450\nint n = a[NumThreads(1)];", None, "glsl"),
        ("int f();", "k.comp.hlsl", "hlsl"),
        ("int f();", "k.FX", "hlsl"),
        ("@compute @workgroup_size(1) fn main(@builtin(x) i: vec3<u32>) {}", None, "wgsl"),
        ("int f();", "dir.cl/K.COMP", "glsl"),
        ("int f();", "cl", None),
    ],
)
def test_guessing_the_language(text, filename, language):
    assert guess_language(text, filename) == language


def test_includes_in_every_spelling():
    text = """#include "a b.h" // #include "no.h"
      /* a comment */ # /* another */ include<dir/c.h>
    #inc\\\nlude "d.h"
    #if __has_include("e.h")
    /*
    #include "no.h" */
    #include "a b.h"
    """
    assert list(scan_includes(text).names) == ["a b.h", "dir/c.h", "d.h", "e.h"]


def test_a_computed_include_makes_the_set_uncertain():
    text = '#include "a.h"\n#include NAME\n'
    assert not scan_includes(text).certain
    assert scan_includes(text).names == ("a.h",)


def test_slang_imports():
    text = 'import lib.my_math;\n__exported import "x/y.slang";'
    assert list(scan_includes(text, "slang").names) == [
        "lib/my_math.slang",
        "lib/my-math.slang",
        "x/y.slang",
    ]
    assert list(scan_includes(text, "opencl").names) == []
