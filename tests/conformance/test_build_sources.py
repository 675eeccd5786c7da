"""Files, includes, splitting, linking and errors."""

import codecs

import anyio
import numpy as np
import pytest

import aiogpu
from tests.building.faults import fresh, several, store, stored
from tests.conformance.core import other_backend
from tests.kernels import device_function

# Builds are slow and know no event loop, so one loop will do.
pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["trio"])]

SAVED = {
    "bom-crlf": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "latin-1": lambda text: text.encode("latin-1"),
}


def named(folder, gpu, stem):
    return folder / (stem + {"opencl": ".cl", "vulkan": ".comp", "cuda": ".cu"}[gpu.backend])


async def error_of(future, kind=aiogpu.BuildError):
    with pytest.raises(kind) as caught:
        await future
    return caught.value


@pytest.mark.parametrize("saved", SAVED)
async def test_files_as_people_save_them(gpu, tmp_path, saved):
    source, headers, value = tmp_path / "mes noyaux", tmp_path / "en-têtes (été)", fresh()
    source.mkdir()
    (headers / "sub").mkdir(parents=True)
    files = {
        named(source, gpu, "café"): store(gpu.backend, "A + B", head='#include "sub/é.h" // é'),
        headers / "sub" / "é.h": '// déjà\n#include "../b.h"\n#define A \\\n 1\n',
        headers / "b.h": f"/* ½ */\n#define B {value}",
    }
    for path, text in files.items():
        path.write_bytes(SAVED[saved](text))
    program = gpu.build(named(source, gpu, "café"), include_dirs=[headers])
    assert await stored(gpu, program) == value + 1


async def test_headers_in_memory_may_include_each_other(gpu):
    value = fresh()
    a, b = (device_function(gpu.backend, f"int {name}()") for name in "ab")
    headers = {
        "lib/a.h": f'#ifndef A_H\n#define A_H\n#include "b.h"\n{a} {{ return b(); }}\n#endif\n',
        "lib/b.h": f'#pragma once\n#include "a.h"\n{b} {{ return {value}; }}\n',
    }
    head = '#include "lib/a.h"\n#include <lib/b.h>\n#if 0\n#include "absent.h"\n#endif'
    assert (
        await stored(gpu, gpu.build(store(gpu.backend, "a()", head=head), headers=headers)) == value
    )


async def test_defines_and_folders_in_options(gpu, tmp_path):
    folder = tmp_path / "a b"
    folder.mkdir()
    (folder / "c.h").write_text("#define C 100\n")
    source = store(gpu.backend, "A + B + C + D", head='#include "c.h"')
    options = ["-DB=10 -D D", f"-I{folder}"]
    assert await stored(gpu, gpu.build(source, defines={"A": "(1 + 2)"}, options=options)) == 114


async def test_an_error_is_placed_in_the_users_own_file(gpu, tmp_path):
    path = named(tmp_path, gpu, "é k")
    path.write_text(
        text := store(gpu.backend, "(missing > 0 ? 1 : 0)", head="// one\n// two"), "utf-8"
    )
    error = await error_of(gpu.build(path, defines={"A": 1, "B": 2}))
    number, line = next((n, s) for n, s in enumerate(text.split("\n"), 1) if "missing" in s)
    (found,) = error.diagnostics
    assert (found.file, found.line, found.column) == (str(path), number, line.index("missing") + 1)
    assert str(error).count(line) == str(error).count("^") == 1
    assert "missing" in error.log


async def test_an_error_in_a_header_names_the_header(gpu, tmp_path):
    header = tmp_path / "bad.h"
    function = device_function(gpu.backend, "int f() { return missing; }")
    header.write_bytes(f"// é\n{function}\n".encode("utf-16"))
    source = store(gpu.backend, "f()", head='#include "bad.h"')
    error = await error_of(gpu.build(source, include_dirs=[tmp_path]))
    assert (error.diagnostics[0].file, error.diagnostics[0].line) == (str(header), 2)
    assert "int f() { return missing; }" in str(error)


async def test_an_invisible_character_is_pointed_out(opencl_gpu):
    source = store("opencl", "missing").replace("kernel ", "kernel\u00a0")
    assert "line 2 holds a no-break space" in str(await error_of(opencl_gpu.build(source)))


@pytest.mark.parametrize(
    "language", ["opencl", "glsl", pytest.param("slang", marks=pytest.mark.needs("slangpy"))]
)
async def test_pasted_characters_are_named_in_every_language(opencl_gpu, vulkan_gpu, language):
    gpu = opencl_gpu if language == "opencl" else vulkan_gpu

    async def message(value, head=""):
        source = store(gpu.backend, value, head=head)
        if language == "slang":
            source = several("vulkan", {"k": value}, head=head)
        return str(await error_of(gpu.build(source)))

    for value, head, note in [
        ("1 +\u00a0missing", "", "a no-break space; replace it with a plain space"),
        ("3 \u2212 1", "", "a minus sign; replace it with -"),
        ("1\u200b", "", "a zero width space; delete it"),
        ("\u2018a\u2019", "", "a left single quotation mark; replace it with '"),
        ("V", "#define V 3 \u2013 1", "an en dash; replace it with -"),
    ]:
        text = await message(value, head)
        assert text.endswith(f"holds {note}") and "\ufffd" not in text
    assert "holds" not in await message("missing /* \u00a0\u2013 */")


@pytest.mark.parametrize("linked", [False, True])
async def test_the_headers_of_pyopencl_are_found(opencl_gpu, linked):
    source = """#define PYOPENCL_DEFINE_CDOUBLE
    #include <pyopencl-complex.h>
    #include <pyopencl-bessel-y.cl>
    #include "pyopencl-random123/philox.cl"
    kernel void run(global double *y, cdouble_t z) {
        philox4x32_ctr_t counter = {{0}};
        philox4x32_key_t key = {{0}};
        y[0] = cdouble_abs(z);
        y[1] = bessel_j0(0);
        y[2] = philox4x32(counter, key).v[0];
    }"""
    gpu, y = opencl_gpu, await opencl_gpu.zeros(3, "f8")
    (gpu.link(gpu.compile(source)) if linked else gpu.build(source)).run(1, y, 3 + 4j)
    np.testing.assert_allclose(await y.read(), [5, 1, 0x6627E8D5])


async def test_a_header_of_ones_own_hides_that_of_pyopencl(opencl_gpu, tmp_path):
    value = fresh()
    (tmp_path / "pyopencl-complex.h").write_text(f"#define V {value}\n")
    source = store("opencl", "V", head="#include <pyopencl-complex.h>")
    assert await stored(opencl_gpu, opencl_gpu.build(source, include_dirs=[tmp_path])) == value


async def test_a_missing_header_is_named(gpu):
    error = await error_of(gpu.build(store(gpu.backend, 1, head='#include "absent.h"')))
    assert "absent.h" in error.diagnostics[0].message


async def test_an_error_in_shared_code_is_reported_once(opencl_gpu):
    head = "int shared(void) { return missing; }"
    source = several(
        "opencl", {"a": "shared()", "b": "shared()", "c": "shared() + other"}, head=head
    )
    program = opencl_gpu.build(source, split=True)
    error = await error_of(program)
    assert [(each.line, each.column) for each in error.diagnostics] == [(1, 27), (4, 50)]
    assert str(error).count(head) == error.log.count("'missing'") == 1


async def test_an_error_in_one_split_kernel_leaves_the_others(opencl_gpu):
    value = fresh()
    program = opencl_gpu.build(several("opencl", {"good": value, "bad": "missing"}), split=True)
    assert (await error_of(program)).diagnostics[0].line == 3
    await error_of(program.bad)
    assert await stored(opencl_gpu, program, "good") == value


async def test_a_split_changes_no_kernel_result_or_line(opencl_gpu):
    source = f"""#include "extra.h"
    int helper(void) {{ return {fresh()} * 0 + 5; }}
    #define NAME(n) made_ ## n
    kernel void NAME(one)(global int *x) {{ x[0] = helper(); }}
    #define V 7
    void __kernel line(global int *x) {{ x[0] = __LINE__ * 10 + V; }}
    #undef V
    #if 0
    kernel void absent(global int *x) {{ }}
    #endif
    kernel void caller(global int *x) {{ line(x); x[0] += 1; }}
    """
    headers = {"extra.h": "kernel void included(global int *x) { x[0] = 9; }"}
    program = await opencl_gpu.build(source, headers=headers, split=True)
    found = {name: await stored(opencl_gpu, program, name) for name in program.kernels}
    assert found == {"made_one": 5, "line": 67, "caller": 68, "included": 9}


async def test_the_default_split_of_many_kernels(opencl_gpu):
    values = {f"k{i}": fresh() for i in range(16)}
    program = await opencl_gpu.build(several("opencl", values))
    assert set(program.kernels) == set(values)
    assert await stored(opencl_gpu, program, "k15") == values["k15"]
    error = await error_of(opencl_gpu.build(several("opencl", values | {"k9": "missing"})))
    assert [each.line for each in error.diagnostics if each.severity == "error"] == [11]


async def test_what_cannot_be_built_says_why(gpu, tmp_path):
    other = other_backend(gpu)
    wrong = await error_of(gpu.build(store(other, 1)), aiogpu.UnsupportedError)
    assert f'aiogpu.open("{other}")' in str(wrong)
    assert "absent.cl: No such file" in str(await error_of(gpu.build(tmp_path / "absent.cl")))
    assert "not a file" in str(await error_of(gpu.build(tmp_path)))
    assert "pathlib.Path('kernels/blur.cl')" in str(await error_of(gpu.build("kernels/blur.cl")))
    assert "empty" in str(await error_of(gpu.build(" \n")))
    assert "-bogus" in str(await error_of(gpu.build(store(gpu.backend, 1), options=["-bogus"])))


async def test_what_opencl_lacks(opencl_gpu):
    program = opencl_gpu.build(store("opencl", 1), constants={"N": 1})
    assert "defines=" in str(await error_of(program, aiogpu.UnsupportedError))
    program = opencl_gpu.build(b"\x03\x02\x23\x07" + bytes(16))
    assert "SPIR-V" in str(await error_of(program, aiogpu.UnsupportedError))


async def test_what_cuda_lacks(cuda_gpu):
    program = cuda_gpu.build(store("cuda", 1), constants={"N": 1})
    assert "defines=" in str(await error_of(program, aiogpu.UnsupportedError))
    for source in (b"\x03\x02\x23\x07" + bytes(16), store("vulkan", 1)):
        error = await error_of(cuda_gpu.build(source), aiogpu.UnsupportedError)
        assert 'aiogpu.open("vulkan")' in str(error)


def library(gpu, body):
    return ("#version 450\n" if gpu.backend == "vulkan" else "") + body


async def test_compile_and_link_chain_without_an_await(gpu):
    answer = device_function(gpu.backend, "int answer(int n)")
    value, headers = fresh(), {"lib.h": f"{answer};\n"}
    main = gpu.compile(store(gpu.backend, "answer(1)", head='#include "lib.h"'), headers=headers)
    body = f'#include "lib.h"\n{answer} {{ return n + V; }}\n'
    one, two = (
        gpu.compile(library(gpu, body), headers=headers, defines={"V": value + i}) for i in (0, 1)
    )
    programs = gpu.link(main, one), gpu.link(main, two)
    assert [await stored(gpu, program) for program in programs] == [value + 1, value + 2]
    assert main.done()


async def test_an_unresolved_symbol_is_named(gpu):
    nowhere, somewhere = (
        device_function(gpu.backend, f"int {name}(int n)") for name in ("nowhere", "somewhere")
    )
    head = f"{nowhere}; {somewhere};"
    main = gpu.compile(store(gpu.backend, "nowhere(1) + somewhere(2)", head=head))
    other = gpu.compile(library(gpu, f"{somewhere} {{ return n; }}\n"))
    error = await error_of(gpu.link(main, other))
    assert "'nowhere'" in str(error)
    assert "'somewhere'" not in str(error)


async def test_a_link_fails_with_its_modules_error(gpu):
    module = gpu.compile(store(gpu.backend, "missing"))
    error = await error_of(gpu.link(module))
    assert error.diagnostics == (await error_of(module)).diagnostics
    assert "missing" in error.diagnostics[0].message


async def test_each_linked_unit_keeps_its_own_types(opencl_gpu):
    gpu = opencl_gpu
    unit = "typedef {} T;\nkernel void {}(global T *x, T v) {{ x[0] = v; }}"
    program = gpu.link(gpu.compile(unit.format("int", "a")), gpu.compile(unit.format("float", "b")))
    for name, dtype in (("a", "i4"), ("b", "f4")):
        out = await gpu.zeros(1, dtype)
        program[name](1, out, 3)
        np.testing.assert_array_equal(await out.read(), [3])


async def test_many_builds_at_once(vulkan_gpu):
    values, found = [fresh() for _ in range(6)], {}

    async def one(value):
        found[value] = await stored(vulkan_gpu, vulkan_gpu.build(store("vulkan", value)))

    async with anyio.create_task_group() as tasks:
        for value in values * 5:
            tasks.start_soon(one, value)
    assert found == {value: value for value in values}
