"""The %%aiogpu cell magic."""

import pytest

pytestmark = pytest.mark.needs("ipykernel")

SOURCES = {
    "opencl": "kernel void put(global int *y) {\n    y[0] = VALUE;\n}",
    "vulkan": """#version 450
layout(binding = 0) buffer Y { int y[]; };
void main() {
    y[0] = VALUE;
}""",
    "cuda": "__global__ void put(int *y) {\n    y[0] = VALUE;\n}",
}
KERNEL = {"opencl": "put", "vulkan": "main", "cuda": "put"}
OTHER = {"opencl": "vulkan", "vulkan": "opencl", "cuda": "opencl"}


def result(notebook, kernel):
    code = f"y = await gpu.zeros(1, 'i4')\n{kernel}(1, y)\nprint((await y.read())[0])"
    return int(notebook.ok(code).text)


def test_a_name_gets_the_program_which_is_shown_built(notebook, backend):
    notebook.ok("seven = 7")
    cell = notebook.ok(f"%%aiogpu mine -D VALUE={{seven}}\n{SOURCES[backend]}")
    assert "built" in cell.html and KERNEL[backend] in cell.html
    assert result(notebook, f"mine.{KERNEL[backend]}") == 7


def test_without_a_name_each_kernel_gets_its_own(notebook, backend):
    notebook.ok(f"%%aiogpu -DVALUE\n{SOURCES[backend]}")
    assert result(notebook, KERNEL[backend]) == 1


def test_headers_beside_the_notebook_are_found(notebook, backend):
    notebook.ok("%%writefile value.h\n#define VALUE 12")
    source = SOURCES[backend].replace("    y[0]", '#include "value.h"\n    y[0]')
    notebook.ok(f"%%aiogpu mine\n{source}")
    assert result(notebook, f"mine.{KERNEL[backend]}") == 12


@pytest.mark.parametrize("backend", ["opencl"], indirect=True)
def test_the_headers_of_pyopencl_are_found(notebook):
    source = SOURCES["opencl"].replace("VALUE", "cfloat_imag(cfloat_new(3, 4))")
    notebook.ok(f"%%aiogpu mine\n#include <pyopencl-complex.h>\n{source}")
    assert result(notebook, "mine.put") == 4


@pytest.mark.parametrize("above", ["", "\n\n"])
def test_an_error_fails_the_cell_at_its_own_line(notebook, backend, above):
    notebook.ok("mine = 'as before'")
    code = f"{above}%%aiogpu mine\n{SOURCES[backend]}"
    cell = notebook.run(code)
    line = code.split("\n").index("    y[0] = VALUE;") + 1
    assert cell.error == "BuildError"
    assert f"cell:{line}:12: error" in cell.traceback and "y[0] = VALUE;" in cell.traceback
    assert ".py" not in cell.traceback
    notebook.ok("assert mine == 'as before'")


@pytest.mark.parametrize("backend", ["vulkan"], indirect=True)
def test_an_es_shader_keeps_its_version_first_and_its_lines(notebook):
    code = f"%%aiogpu mine\n{SOURCES['vulkan'].replace('450', '310 es')}"
    cell = notebook.run(code)
    assert "cell:5:12: error" in cell.traceback and "version" not in cell.traceback


@pytest.mark.parametrize("backend", ["vulkan"], indirect=True)
@pytest.mark.parametrize("option", ["", "--language hlsl"])
def test_hlsl(notebook, option):
    notebook.ok(
        f"%%aiogpu {option}\nRWStructuredBuffer<int> y : register(u0);\n"
        "StructuredBuffer<int> x : register(t0);\n[numthreads(1, 1, 1)] void Put() { y[0] = 5; }"
    )
    assert result(notebook, "Put") == 5


def test_the_loop_turns_during_the_build(notebook, backend):
    watch = """
async def watch():
    await kernels.until(lambda: _testing.activity(gpu).building)
watcher = asyncio.create_task(watch())
"""
    notebook.ok(watch)
    notebook.ok(f"%%aiogpu mine -D VALUE=901\n{SOURCES[backend]}")
    notebook.ok("assert watcher.done()\nwatcher.result()")


@pytest.mark.parametrize("backend", ["opencl"], indirect=True)
def test_an_interrupt_stops_the_build(notebook):
    # A type of 2**48 parts keeps the compiler busy for good.
    doublings = [f"typedef struct {{ E{i} a, b; }} E{i + 1};" for i in range(48)]
    endless = ["typedef struct {} E0;", *doublings]
    endless += ["void take(E48 e) {}", "kernel void stuck() { E48 e; take(e); }"]
    announce = """
def announce():
    get_ipython().events.unregister("pre_execute", announce)
    asyncio.get_running_loop().call_soon(lambda: print("building", flush=True))
get_ipython().events.register("pre_execute", announce)
"""
    notebook.ok(announce)
    cell = notebook.run("\n".join(["%%aiogpu never", *endless]), interrupt_at="building")
    assert cell.error in ("KeyboardInterrupt", "CancelledError")
    notebook.ok("assert not _testing.activity(gpu).building and 'never' not in globals()")
    assert "built" in notebook.ok(f"%%aiogpu mine -DVALUE\n{SOURCES['opencl']}").html


def test_a_cell_for_the_other_backend_is_skipped(notebook, backend):
    cell = notebook.ok(f"%%aiogpu skipped --only {OTHER[backend]}\nnot even code")
    assert not cell.shown
    notebook.ok("assert 'skipped' not in globals()")


@pytest.mark.backends("opencl")
@pytest.mark.parametrize("backend", ["opencl"], indirect=True)
def test_a_cuda_cell_is_skipped_without_cuda(notebook):
    notebook.ok("%%aiogpu skipped --only cuda --instance put<int>\nnot even code")
    notebook.ok("assert 'skipped' not in globals()")


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_instances_of_a_template_are_reached_by_their_names(notebook):
    source = "template <class T, int N> __global__ void put(T *y) { y[0] = N; }"
    notebook.ok(
        f"%%aiogpu mine --only cuda --instance put<int,3> --instance 'put<int, 4>'\n{source}"
    )
    assert [result(notebook, f"mine['put<{each}>']") for each in ("int,3", "int, 4")] == [3, 4]


def test_among_several_devices_one_must_be_picked(notebook, backend):
    notebook.ok("second = await aiogpu.open()")
    try:
        cell = notebook.run(f"%%aiogpu mine -DVALUE\n{SOURCES[backend]}")
        assert cell.error == "UsageError" and "(gpu, second)" in cell.stderr
        notebook.ok(f"%%aiogpu mine -DVALUE --device second\n{SOURCES[backend]}")
        notebook.ok(f"await mine.{KERNEL[backend]}(1, await second.zeros(1, 'i4'))")
    finally:
        notebook.ok("await second.aclose()")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--unknown", "unrecognized arguments"),
        ("2fast", "can't be the name"),
        ("class", "can't be the name"),
        ("--device np", "'np' is none"),
        ("gpu", "use --device gpu"),
        ("-D N={unset}", "no variable 'unset'"),
        ("--instance put<int>", "name the program"),
        ("-D 'open", "No closing quotation"),
    ],
)
def test_a_bad_line_is_explained(notebook, line, reason):
    cell = notebook.run(f"%%aiogpu {line}\nsource")
    assert cell.error == "UsageError" and reason in cell.stderr


@pytest.mark.parametrize("outer", ["%%time", "%%capture"])
def test_inside_another_magic_it_sets_the_variable_later(notebook, backend, outer):
    notebook.ok("globals().pop('later', None)")
    notebook.ok(f"{outer}\n%%aiogpu later -DVALUE\n{SOURCES[backend]}")
    notebook.ok("await kernels.until(lambda: 'later' in globals())")
    assert result(notebook, f"later.{KERNEL[backend]}") == 1


def test_inside_another_magic_a_failure_is_logged(notebook, backend):
    started = notebook.run(f"%%time\n%%aiogpu never\n{SOURCES[backend]}")
    ended = notebook.run("await kernels.until(lambda: not _testing.activity(gpu).building)")
    assert "build failed" in started.stderr + ended.stderr
    assert "VALUE" in started.stderr + ended.stderr


def test_options_may_follow_a_space(notebook, backend):
    notebook.ok(f"%%aiogpu mine --options -DVALUE=5\n{SOURCES[backend]}")
    assert result(notebook, f"mine.{KERNEL[backend]}") == 5


def test_the_extension_can_be_loaded_again(notebook, backend):
    count = "print(len(get_ipython().input_transformers_post))"
    before = notebook.ok(count).text
    notebook.ok("%reload_ext aiogpu")
    assert notebook.ok(count).text == before
    assert "built" in notebook.ok(f"%%aiogpu mine -DVALUE\n{SOURCES[backend]}").html


def test_with_no_open_device_it_says_how_to_open_one(notebook):
    notebook.ok("await gpu.aclose()")
    cell = notebook.run("%%aiogpu\nsource")
    notebook.ok("gpu = await aiogpu.open()")
    assert cell.error == "UsageError" and "await aiogpu.open()" in cell.stderr
