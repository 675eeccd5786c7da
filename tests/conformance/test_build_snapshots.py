"""A build uses its source, its includes and its arguments as they were at the call."""

import subprocess

import pytest

import aiogpu
from tests.building.faults import fresh, several, store, stored
from tests.kernels import device_function

# Builds are slow and know no event loop, so one loop will do.
pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

PASTED = """#define QUOTE(x) #x
#define NAME(x) QUOTE(x)
#define JOIN(a, b) a ## b
#include NAME(lib/JOIN(val, ue).slang)"""
CHOSEN = """#ifdef OTHER
#define HEADER "other.h"
#else
#define HEADER <lib/value.slang>
#endif
#include HEADER"""
MACROS = {
    "define": "#include RELATIVE",
    "absolute": "#include ABSOLUTE",
    "above": "#include ABOVE",
    "chosen": CHOSEN,
}


async def check_variants(gpu, write, start, kernel=None):
    """Like a tuner: writes a variant, starts its build, and goes on to the next."""
    values, programs = [fresh(), fresh()], []
    for value in values:
        write(value)
        programs.append(start())
    write(-1)
    assert [await stored(gpu, program, kernel) for program in programs] == values


async def check_header(gpu, folder, source, kernel=None):
    (folder / "lib").mkdir()
    header = folder / "lib" / "value.slang"
    (folder / "outer.h").write_text('#include "lib/value.slang"\n')
    defines = {
        "RELATIVE": '"lib/value.slang"',
        "ABSOLUTE": f'"{header}"',
        "ABOVE": f'"../{folder.name}/lib/value.slang"',
        "MODULE": "lib.value",
    }
    answer = device_function(gpu.backend, "int answer()")
    await check_variants(
        gpu,
        lambda value: header.write_text(f"{answer} {{ return {value}; }}\n"),
        lambda: gpu.build(source, include_dirs=[folder], defines=defines),
        kernel,
    )


@pytest.mark.parametrize("linked", [False, True])
async def test_a_file_that_is_written_again(gpu, tmp_path, linked):
    path = tmp_path / "kernel"
    await check_variants(
        gpu,
        lambda value: path.write_text(store(gpu.backend, value)),
        lambda: gpu.link(gpu.compile(path)) if linked else gpu.build(path),
    )


async def test_a_nested_header(gpu, tmp_path):
    await check_header(gpu, tmp_path, store(gpu.backend, "answer()", head='#include "outer.h"'))


@pytest.mark.parametrize("head", [*MACROS.values(), PASTED], ids=[*MACROS, "pasted"])
async def test_a_header_that_a_macro_names(opencl_gpu, tmp_path, head):
    await check_header(opencl_gpu, tmp_path, store("opencl", "answer()", head=head))


@pytest.mark.parametrize("head", MACROS.values(), ids=MACROS)
async def test_a_header_that_a_macro_names_in_cuda(cuda_gpu, tmp_path, head):
    await check_header(cuda_gpu, tmp_path, store("cuda", "answer()", head=head))


@pytest.mark.needs("slangpy")
@pytest.mark.parametrize(
    "head", ['#include "outer.h"', "import lib.value;", "import MODULE;", "#include ABSOLUTE"]
)
async def test_what_slang_reads(vulkan_gpu, tmp_path, head):
    await check_header(vulkan_gpu, tmp_path, several("vulkan", {"k": "answer()"}, head=head), "k")


async def test_a_header_that_is_only_asked_for(opencl_gpu, tmp_path):
    head = '#if __has_include("a.h") && !__has_include("b.h")\n#define V 1\n#endif'
    (tmp_path / "a.h").write_text("")
    program = opencl_gpu.build(store("opencl", "V", head=head), include_dirs=[tmp_path])
    (tmp_path / "a.h").rename(tmp_path / "b.h")
    assert await stored(opencl_gpu, program) == 1


async def test_one_name_may_mean_another_file_in_each_header(opencl_gpu, tmp_path):
    values = {name: fresh() for name in "abc"}
    for name, value in values.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.h").write_text(f"#define {name.upper()} {value}\n")
        (tmp_path / name / "lib.h").write_text(
            '#include "config.h"\n' if name == "a" else "#include CONFIG\n"
        )
    head = '#define CONFIG "config.h"\n' + "".join(f'#include "{n}/lib.h"\n' for n in values)
    source = several("opencl", {name: name.upper() for name in values}, head=head)
    program = opencl_gpu.build(source, include_dirs=[tmp_path])
    assert {name: await stored(opencl_gpu, program, name) for name in values} == values


async def test_include_next_reaches_the_next_folder(opencl_gpu, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    second.mkdir()
    (first / "v.h").write_text("#include_next <v.h>\n")
    source = store("opencl", "V", head="#include <v.h>")
    for value in fresh(), fresh():
        (second / "v.h").write_text(f"#define V {value}\n")
        program = opencl_gpu.build(source, include_dirs=[first, second])
        assert await stored(opencl_gpu, program) == value


async def test_files_may_go_and_come_after_the_call(gpu, tmp_path, monkeypatch):
    value, path = fresh(), tmp_path / "kernel"
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "real.h").write_text(f"#define V {value}\n")
    (tmp_path / "lib" / "v.h").symlink_to("real.h")
    missing = gpu.build(path)
    path.write_text(store(gpu.backend, "V", head='#include "v.h"'))
    monkeypatch.chdir(tmp_path)
    program = gpu.build(path.relative_to(tmp_path), options=["-Ilib"])
    monkeypatch.chdir("/")
    (tmp_path / "lib").rename(tmp_path / "gone")
    (tmp_path / "v.h").write_text("#define V -1\n")
    assert await stored(gpu, program) == value
    with pytest.raises(aiogpu.BuildError, match="No such file"):
        await missing


async def test_arguments_that_change_after_the_call(gpu):
    value = fresh()
    source = bytearray(store(gpu.backend, "A + B + C", head='#include "c.h"').encode())
    defines, options, headers = {"A": value}, ["-DB=1"], {"c.h": "#define C 2"}
    program = gpu.build(source, defines=defines, options=options, headers=headers)
    for each in (source, defines, options, headers):
        each.clear()
    assert await stored(gpu, program) == value + 3


@pytest.mark.needs("glslangValidator")
async def test_spirv_and_constants_that_change_after_the_call(vulkan_gpu, tmp_path):
    head = "layout(constant_id = 0) const int N = 0;"
    (tmp_path / "k.comp").write_text(store("vulkan", "N", head=head))
    subprocess.run(["glslangValidator", "-V", "k.comp", "-o", "k.spv"], cwd=tmp_path, check=True)
    path, constants = tmp_path / "k.spv", {"N": 7}
    code = bytearray(path.read_bytes())
    programs = [vulkan_gpu.build(each, constants=constants) for each in (path, memoryview(code))]
    code[:], constants["N"] = bytes(len(code)), 8
    path.unlink()
    assert [await stored(vulkan_gpu, program) for program in programs] == [7, 7]
