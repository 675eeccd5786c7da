"""Building CUDA C++, which needs NVRTC but no card."""

import os
import subprocess
import sys

import pytest

from aiogpu._arguments.sources import make_source
from aiogpu._building.nvrtc.headers import C_HEADERS, HOST_HEADERS
from aiogpu._building.nvrtc.locate import toolkit_identity
from aiogpu._building.sources import read_bundle
from aiogpu._errors import ArgumentError, BuildError, BuildTimeoutError, UnsupportedError
from tests.building.cuda_bench import CudaBench, finish
from tests.building.faults import faulty_pool, store

pytestmark = pytest.mark.needs("cuda")
STORE = "__global__ void k(int *y) { y[0] = %s; }"
MAIN = "__device__ int twice(int n); " + STORE % "twice(21)"
LIBRARY = "__device__ int twice(int n) { return 2 * n; }"
SCALE = "template <class T> __global__ void scale(T *y, T a) { y[threadIdx.x] *= a; }"


@pytest.fixture
def bench(tmp_path):
    with CudaBench(tmp_path / "cache") as bench:
        yield bench


def in_a_process(script, tmp_path, **environment):
    head = "import sys; from tests.building.cuda_bench import CudaBench\n"
    command = [sys.executable, "-c", f"{head}bench = CudaBench(sys.argv[1])\n{script}", tmp_path]
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    return subprocess.check_output(command, text=True, cwd=root, env=os.environ | environment)


@pytest.mark.parametrize("split", [None, True, False])
def test_a_part_is_a_cubin_that_holds_each_symbol(bench, split):
    built = bench.build(STORE % 1 + 'extern "C" __global__ void plain() {}', split=split)
    assert {name: each.symbol for name, each in built.signatures.items()} == {
        "k": "_Z1kPi",
        "plain": "plain",
    }
    assert built.binary.startswith(b"\x7fELF")
    assert b".text._Z1kPi\0" in built.binary
    assert built.outcome.log == ""


def test_the_key_covers_all_that_shapes_the_code(bench, tmp_path):
    header = tmp_path / "value.cuh"
    source = f'#include "value.cuh"\n{SCALE}\n' + STORE % "VALUE"

    def cached(value=1, **arguments):
        header.write_text(f"#define VALUE {value}")
        return bench.build(source, include_dirs=[tmp_path], **arguments).outcome.cached

    changes = [
        {},
        {"value": 2},
        {"defines": {"A": 1}},
        {"options": ["--use_fast_math"]},
        {"instances": ["scale<int>"]},
    ]
    assert [cached(**each) for each in changes] == [False] * len(changes)
    assert [cached(**each) for each in changes] == [True] * len(changes)
    with CudaBench(tmp_path / "cache", 80) as other:
        assert not other.build(source, include_dirs=[tmp_path], defines={"A": 1}).outcome.cached


def test_a_crash_of_the_compiler_costs_only_its_build(tmp_path):
    with faulty_pool(), CudaBench(tmp_path) as bench:
        with pytest.raises(BuildError, match=r"crashed \(SIGSEGV\)") as caught:
            bench.build(store("cuda", 1, argument="fault_crash"))
        assert "last words" in caught.value.log
        assert list(bench.link(bench.compile(store("cuda", 1))).signatures) == ["store"]


def test_another_nvrtc_has_another_key(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    library = tmp_path / "bin" / ("nvrtc64_130_0.dll" if os.name == "nt" else "libnvrtc.so.13")
    library.parent.mkdir()
    identities = {toolkit_identity()}
    for version in ("13.0", "13.10"):
        library.write_text(version)
        identities.add(toolkit_identity())
    assert len(identities) == 3


def test_the_users_process_never_loads_nvrtc(tmp_path):
    script = f"bench.build({STORE % 1!r}); print('cuda.bindings.nvrtc' in sys.modules)"
    assert in_a_process(script, tmp_path) == "False\n"


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("raise ImportError('gone')", "needs cuda-bindings"),
        ("def nvrtcVersion(): raise RuntimeError('no libnvrtc')", "NVRTC can't be loaded"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, module, message):
    package = tmp_path / "site" / "cuda"
    (package / "bindings").mkdir(parents=True)
    (package / "bindings" / "__init__.py").touch()
    (package / "bindings" / "nvrtc.py").write_text(module)
    script = f"""sys.path.insert(0, {str(package.parent)!r})
print(repr(bench.start({STORE % 1!r}).wait().error))"""
    shown = in_a_process(script, tmp_path)
    assert shown.startswith("UnsupportedError")
    assert message in shown
    assert "extra [cuda]" in shown


def test_includes_are_read_at_the_call(bench, tmp_path):
    (tmp_path / "my kérnel.cu").write_text('#include "lib/k.cuh"', "utf-16")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "k.cuh").write_text("#include <name.h>\n__global__ void NAME(T *y) {}")
    ear = bench.start(
        tmp_path / "my kérnel.cu", headers={"name.h": "#define NAME first"}, options=["-DT=short"]
    )
    (tmp_path / "lib" / "k.cuh").unlink()
    assert str(finish(ear)["first"]) == "first(short *y)"


def test_a_macro_may_name_an_include(bench):
    headers = {"a.h": "#define VALUE 1"}
    built = bench.build(
        "#include FILE\n" + STORE % "VALUE", headers=headers, defines={"FILE": '"a.h"'}
    )
    assert list(built.signatures) == ["k"]


@pytest.mark.parametrize("in_header", [False, True])
def test_an_error_is_placed_in_the_users_file(bench, in_header):
    line = "\t/* é */ y[0] = missing;"
    text = f"__global__ void k(int *y) {{\n{line}\n}}"
    with pytest.raises(BuildError) as caught:
        bench.build(
            '#include "a.h"' if in_header else text, headers={"a.h": text}, defines={"A": 1}
        )
    (error,) = caught.value.diagnostics
    assert (error.file, error.line) == ("a.h" if in_header else "<source>", 2)
    assert (error.column, error.source_line) == (line.index("missing") + 1, line)
    assert '"missing" is undefined' in caught.value.log


def test_a_warning_is_in_the_log_once(bench):
    log = bench.build("__global__ void k() {\n int idle; }").outcome.log
    assert log.count('variable "idle" was declared') == 1
    assert log.startswith("<source>(2): warning")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (MAIN, "undefined reference to 'twice'"),
        ("#include <vector>", "NVRTC has no C.. standard library"),
        ("#include <cub/cub.cuh>", "<cub/block/block_reduce.cuh>"),
        ("#include <unistd.h>", "pass it in headers="),
        ("#include <cuda_nothing.h>", r"extra \[cuda\]"),
        ("int main() { return 0; }", "NVRTC compiles no host code"),
        ("__global__ void k(uint8_t *y) {}", "#include <stdint.h>"),
        ("__global__ void k(half *y) {}", "#include <cuda_fp16.h>"),
        ('__global__ void k() { asm("nonsense;"); }', "nonsense"),
        (
            "__global__ void k(int *y) { __shared__ int s[99999]; s[y[0]] = 1; y[0] = s[y[1]]; }",
            "'k' uses too much shared",
        ),
    ],
)
def test_errors_say_what_to_do(bench, source, message):
    with pytest.raises(BuildError, match=message):
        bench.build(source)


def test_a_slow_compiler_is_stopped(bench):
    doubling = "".join(f"#define M{i + 1} M{i} M{i}\n" for i in range(24))
    with pytest.raises(BuildTimeoutError):
        bench.build(f"#define M0 ;\n{doubling}__global__ void k() {{ M24 }}", timeout=0.2)
    assert bench.build(STORE % 1)["k"].name == "k"


def test_the_headers_that_nvcc_has_can_be_included(bench):
    names = [*C_HEADERS, *HOST_HEADERS, "cuda.h", "cuda/std/cstdint", "cuda/std/climits"]
    built = bench.build(
        "".join(f"#include <{name}>\n" for name in names)
        + """static_assert(INT_MIN == -2147483647 - 1 && UINT64_MAX + 1 == 0, "");
        static_assert(1 + FLT_EPSILON > 1 && 1 + FLT_EPSILON / 2 == 1, "");
        static_assert(M_PI > 3.14159 && M_PI < 3.1416 && SIZE_MAX == size_t(-1), "");
        __global__ void k(std::uint64_t *y, int8_t n, float *f) {
            assert(n); printf("%d", n); y[0] = UINT64_C(1) << 40; f[0] = n ? NAN : std::sqrt(f[1]);
            f[2] = INFINITY; f[3] = HUGE_VAL;
        }"""
    )
    assert [p.type.dtype for p in built["k"].parameters] == ["u8", "i1", "f4"]
    assert built.outcome.log == ""


def test_a_header_of_the_users_own_comes_before_ours(bench):
    source = "#include <stdint.h>\n__global__ void k(int64_t n) {}"
    built = bench.build(source, headers={"stdint.h": "typedef short int64_t;"})
    assert built["k"].parameters[0].type.size == 2


def test_cub_and_cooperative_groups(bench):
    built = bench.build(
        """#include <math.h>
        #include <stdint.h>
        #include <cooperative_groups.h>
        #include <cub/block/block_reduce.cuh>
        #include <mma.h>
        __global__ void total(float *y) {
            using Reduce = cub::BlockReduce<float, 64>;
            __shared__ Reduce::TempStorage storage;
            y[0] = Reduce(storage).Sum(y[cooperative_groups::this_thread_block().thread_rank()]);
        }"""
    )
    (kernel,) = built.signatures.values()
    assert (kernel.name, kernel.uses_globals, kernel.needs_local) == ("total", False, False)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ([], "__CUDA_ARCH__ == 900"),
        (["-arch=sm_90a"], "defined(__CUDA_ARCH_FEAT_SM90_ALL)"),
        (["--gpu-architecture", "compute_80"], "__CUDA_ARCH__ == 800"),
        (["-G"], "defined(__CUDACC_DEBUG__)"),
        (["-lineinfo", "-std=c++11", "-dc"], "__cplusplus < 201400 && !defined(__CUDACC_DEBUG__)"),
    ],
)
def test_options(bench, options, wanted):
    source = f"#if {wanted}\nstruct S {{ int a; }}; __global__ void k(S *y) {{}}\n#endif"
    assert bench.build(source, options=options)["k"].parameters[0].type.size == 4


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"options": ["-no-such"]}, BuildError, "-no-such"),
        ({"options": ["-arch=hopper"]}, ArgumentError, "such as sm_90"),
        ({"options": ["-arch=sm_20"]}, UnsupportedError, "sm_20: leave -arch out"),
        ({"options": ["-dlto"]}, UnsupportedError, "no code that can be loaded"),
        ({"constants": {"N": 1}}, UnsupportedError, "pass defines="),
        ({"instances": [1]}, ArgumentError, "list of names"),
        ({"instances": ["scale<int>\n"]}, ArgumentError, "list of names"),
        ({"instances": ["other<int>"]}, BuildError, 'in instances=: identifier "other"'),
        ({"instances": ["&counter"]}, BuildError, "not a __global__ function"),
        ({"instances": ["scale<int *>"]}, BuildError, r"<source>:1:\d+: error"),
        ({"instances": ["k"], "language": "slang"}, UnsupportedError, "not Slang"),
    ],
)
def test_bad_arguments(bench, arguments, error, message):
    with pytest.raises(error, match=message):
        bench.build(f"{SCALE} __device__ int counter;", **arguments)


@pytest.mark.parametrize(("capability", "cure"), [(35, "cuda12|OpenCL"), (990, "upgrade")])
def test_a_card_that_this_nvrtc_lacks(tmp_path, capability, cure):
    with CudaBench(tmp_path, capability) as bench, pytest.raises(UnsupportedError, match=cure):
        bench.build(STORE % 1)


def test_an_unknown_card_gets_the_code_of_its_generation(tmp_path):
    with CudaBench(tmp_path, 99) as bench:
        assert "k" in bench.build(f"#if __CUDA_ARCH__ == 900\n{STORE % 1}\n#endif").signatures


def test_a_template_with_no_instance_is_warned_of(bench):
    built = bench.build(SCALE)
    assert built.signatures == {}
    assert "instances=" in built.outcome.warnings[0]


def language_on(backend, source, **arguments):
    return read_bundle(make_source(backend, source, None, {}, (), {}, (), **arguments), backend)


def test_the_language_is_guessed(tmp_path):
    both = (
        "#ifdef __CUDACC__\n#define K __global__\n#else\n#define K __kernel\n#endif\nK void k() {}"
    )
    for text in (STORE % 1, LIBRARY, both, "struct vec3 { float x; };", "__constant__ int n;"):
        assert language_on("cuda", text).language == "cuda"
    assert language_on("opencl", both).language == "opencl"
    assert (
        language_on("cuda", "// __global__\n[numthreads(1, 1, 1)] void k() {}").language == "hlsl"
    )
    (tmp_path / "k.cuh").write_text("int f();")
    for backend, source in (("vulkan", STORE % 1), ("opencl", tmp_path / "k.cuh")):
        with pytest.raises(UnsupportedError, match=r'is CUDA C\+\+.*aiogpu.open\("cuda"\)'):
            language_on(backend, source)
    with pytest.raises(UnsupportedError, match="instances= is for templates in CUDA"):
        language_on("opencl", both, instances=["k<int>"])
    with pytest.raises(BuildError, match="looks like a path"):
        language_on("cuda", "kernels/k.cu")


@pytest.mark.parametrize(
    ("source", "backend"),
    [("kernel void k(global int *y) {}", "opencl"), ("#version 450\nvoid main() {}", "vulkan")],
)
def test_another_backends_source_is_told_so(bench, source, backend):
    with pytest.raises(UnsupportedError, match=rf'aiogpu.open\("{backend}"\)'):
        bench.build(source)


@pytest.mark.anyio
async def test_an_opencl_device_refuses_cuda(opencl_gpu):
    with pytest.raises(UnsupportedError, match=r'aiogpu.open\("cuda"\)'):
        await opencl_gpu.build(STORE % 1)


def test_linking(bench):
    def link():
        library = f"__device__ int calls; {LIBRARY} {SCALE}"
        return bench.link(
            bench.compile(MAIN + SCALE, instances=["scale<int>"]),
            bench.compile(library, instances=["scale<int>", "scale<float>"]),
        )

    built = link()
    assert set(built.signatures) == {"k", "scale<int>", "scale<float>"}
    assert all(each.uses_globals for each in built.signatures.values())
    assert all(
        f".text.{each.symbol}\0".encode() in built.binary for each in built.signatures.values()
    )
    assert (built.outcome.cached, link().outcome.cached) == (False, True)


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([MAIN], [], "did not link\nerror: undefined reference to 'twice'$"),
        ([MAIN, LIBRARY, f" {LIBRARY}"], [], "'twice' is defined in more than one module"),
        (["static " + STORE % 1, "static " + STORE % 2], [], "more than one module has a kernel"),
        ([MAIN, LIBRARY], ["-no-such"], "-no-such"),
        ([MAIN, LIBRARY + " oops"], [], "did not build"),
    ],
)
def test_errors_of_linking(bench, sources, options, message):
    with pytest.raises(BuildError, match=message):
        bench.link(*map(bench.compile, sources), options=options)
