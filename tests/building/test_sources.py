import os

import pytest

from aiogpu._building.includes import slices
from aiogpu._building.request import Source
from aiogpu._building.sources import read_bundle
from aiogpu._errors import ArgumentError, BuildError

KERNEL = "kernel void k() {}\n"


def read(text=KERNEL, **fields):
    return read_bundle(Source(text, **fields), "opencl")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1", "utf-16"])
def test_a_long_file_is_read_in_slices_with_the_same_result(encoding):
    pieces = (f'/* é\n*/ int a{i};\n#include \\\n"{i}.h"\n' for i in range(3000))
    text = "".join(pieces)
    headers = tuple((f"{i}.h", "") for i in range(3000))
    bundle = read(None, data=text.replace("\n", "\r\n").encode(encoding), headers=headers)
    assert bundle.main.text == text
    assert bundle.complete
    assert len(bundle.main.includes) == 3000


def test_a_very_long_line_is_not_searched_with_the_includes_above_it():
    table = f"constant int t[] = {{{'1,' * 100_000}}};\n"
    assert list(slices(f'#include "a.h"\n{table}')) == ['#include "a.h"\n', table]


def test_the_key_covers_the_file_that_slang_will_read(tmp_path):
    (tmp_path / "outer.h").write_text('#include "inner.h"')
    (tmp_path / "inner.h").write_text("// on disk")
    where = {"include_dirs": (str(tmp_path),), "headers": (("inner.h", "// in memory"),)}
    for language, expected in ("slang", "// on disk"), ("glsl", "// in memory"):
        bundle = read_bundle(Source('#include "outer.h"', language=language, **where), "vulkan")
        assert bundle.files[-1].text == expected


def test_options(tmp_path):
    (folder := tmp_path / "a b").mkdir()
    options = ("-w -DA -D B=2", "-D", "C=1 + 2", f"-I{folder}", '-I "/c d"', "-I", "/e f", "-Irel")
    bundle = read(options=options)
    assert bundle.options == ("-w",)
    assert bundle.defines == (("A", "1"), ("B", "2"), ("C", "1 + 2"))
    assert bundle.search == (str(folder), "/c d", "/e f", os.path.abspath("rel"))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("-DA='1'", "'1'"),
        ("-DA=' '", "' '"),
        ('-DA="a.h"', '"a.h"'),
        ("-DA=unsigned int", "unsigned int"),
        ('-DA="unsigned int"', "unsigned int"),
        ("-D A=5 - 2", "5 - 2"),
        ("-DA=", ""),
    ],
)
def test_a_define_that_is_one_option_keeps_its_value(option, value):
    bundle = read(options=(option,))
    assert (bundle.defines, bundle.options) == ((("A", value),), ())


def test_the_last_word_on_a_macro_counts():
    bundle = read(defines=(("A", "1"), ("B", "1")), options=("-DA=2", "-UB", "-DC -U C -DC=3"))
    assert (bundle.defines, bundle.options) == ((("A", "2"), ("C", "3")), ())


@pytest.mark.parametrize(
    "fields",
    [
        {"options": ("-I",)},
        {"options": ('-w -DA="',)},
        {"options": ("other.cl",)},
        {"defines": (("A", "1\\ "),)},
        {"defines": (("a b", "1"),)},
        {"defines": (("A", "1\n2"),)},
        {"language": "metal"},
        {"language": "spirv"},
    ],
)
def test_bad_arguments(fields):
    with pytest.raises(ArgumentError):
        read(**fields)


def test_a_file_is_read_once_however_it_is_reached(tmp_path):
    (tmp_path / "loop").symlink_to(".")
    (tmp_path / "a.h").write_text('#include "loop/a.h"\n#include "./a.h"\n')
    bundle = read('#include "a.h"\n', include_dirs=(str(tmp_path),))
    assert [file.name for file in bundle.files] == ["<source>", str(tmp_path / "a.h")]


def test_includes_nest_only_so_deep():
    headers = tuple((f"{i}.h", f'#include "{i + 1}.h"\n') for i in range(200))
    with pytest.raises(BuildError, match="levels deep"):
        read('#include "0.h"\n', headers=headers)


def test_a_pipe_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe.cl")
    with pytest.raises(BuildError, match="not a file"):
        read_bundle(Source(path=str(tmp_path / "pipe.cl")), "opencl")
