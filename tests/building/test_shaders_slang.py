"""What the `slang` extra gives: Slang, and GLSL with no compiler on the PATH."""

import subprocess
import sys
import tempfile

import numpy as np
import pytest

from aiogpu._building.shaders import ShaderUnit, check_unit, compile_shader, compiler_identity
from aiogpu._errors import BuildError, UnsupportedError
from aiogpu._languages.spirv import read
from tests.building import test_shaders_glsl
from tests.languages.spirv_tools import validate

pytestmark = pytest.mark.needs("slangpy", "spirv-val")
KERNEL = '[shader("compute")] [numthreads(%s, 1, 1)] void %s(uint3 i : SV_DispatchThreadID'


@pytest.fixture
def compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert compiler_identity("glsl").startswith("glslang-library")


class TestBundledCompiler(test_shaders_glsl.TestEveryCompiler):
    def test_it_takes_no_options(self, compiler):
        with pytest.raises(UnsupportedError, match="For -Os, put glslangValidator"):
            compile_shader([ShaderUnit("k", "void main() {}", options=["-Os"])], "glsl", (1, 3))


def build(text, version=(1, 5), constants=None, **options):
    code, log = compile_shader([ShaderUnit("my ké.slang", text, **options)], "slang", version)
    assert log == ""
    return read(code, constants)


@pytest.mark.parametrize("version", [(1, 3), (1, 6)])
def test_kernels_keep_their_names_and_parameters(version):
    shader = build(
        f"""{KERNEL % (64, "axpy")}, StructuredBuffer<float> x, RWStructuredBuffer<float> y,
            uniform float a, uniform uint n) {{ if (i.x < n) y[i.x] += a * x[i.x]; }}
        {KERNEL % (8, "fill")}, RWStructuredBuffer<int2> y, uniform int2 a) {{ y[i.x] = a; }}
        {KERNEL % (1, "paint")}, RWTexture2D<float4> image) {{ image[i.xy] = 1; }}
        {KERNEL % (1, "poke")}, uniform float *p) {{ p[i.x] = 1; }}""",
        version,
    )
    axpy, fill, paint, poke = shader.signatures
    assert (axpy.name, axpy.local_size, axpy.push_size) == ("axpy", (64, 1, 1), 8)
    assert [(p.name, p.kind, p.readonly) for p in axpy.parameters[:2]] == [
        ("x", "buffer", True),
        ("y", "buffer", False),
    ]
    assert [(p.name, p.offset) for p in axpy.parameters[2:]] == [("a", 0), ("n", 4)]
    assert [(p.name, p.type.name) for p in fill.parameters] == [("y", "ivec2"), ("a", "ivec2")]
    assert [(p.name, p.image.writes) for p in paint.parameters] == [("image", True)]
    assert [(p.name, p.by_address) for p in poke.parameters] == [("p", True)]
    assert [each.uses_addresses for each in shader.signatures] == [False, False, False, True]
    assert shader.repaired == ()
    assert shader.needs == {"device_addresses", "image_write_without_format"}
    validate(shader.code)


def test_pointers():
    shader = build(
        f"""struct Node {{ float3 at; Node *next; int id; }};
        {KERNEL % (1, "k")}, uniform float3 *points, uniform Node *nodes, uniform float **rows) {{
            points[i.x] = nodes[i.x].next->at + rows[0][1];
        }}"""
    )
    points, nodes, rows = shader.signatures[0].parameters
    assert [(p.type.name, p.type.size, p.offset) for p in (points, nodes, rows)] == [
        ("vec3", 12, 0),
        ("struct Node", 32, 8),
        ("float*", 8, 16),
    ]
    assert (nodes.type.members[1].type.name, rows.type.address) == ("Node*", "writable")
    validate(shader.code, "--scalar-block-layout")


def test_images_and_arrays_of_several_kernels():
    shader = build(
        f"""RWTexture2D<uint> ids; RWTexture2D<uint4> wide; RWStructuredBuffer<float> many[];
        void put<T : ITexelElement>(RWTexture2D<T> to, T value) {{ to[uint2(0)] = value; }}
        {KERNEL % (1, "copy")}) {{ put(wide, uint4(ids[i.xy])); }}
        {KERNEL % (1, "scatter")}) {{ many[NonUniformResourceIndex(i.x)][0] = 1; }}""",
        options=["-warnings-disable", "41012"],  # that the profile was upgraded
    )
    copy, scatter = shader.signatures
    assert [(p.image.format, p.image.reads, p.image.writes) for p in copy.parameters[:2]] == [
        ("", True, False),
        ("", False, True),
    ]
    assert [(p.count, p.unused) for p in scatter.parameters] == [
        (0, True),
        (0, True),
        (1024, False),
    ]
    assert "nonuniform_buffer_arrays" in shader.needs
    validate(shader.code)


def test_unused_parameters_blocks_and_constants():
    shader = build(
        f"""struct Settings {{ float weights[3]; float2x3 m; }};
        RWStructuredBuffer<float> unused;
        ConstantBuffer<Settings> settings;
        [vk::constant_id(4)] const int SCALE = 1;
        {KERNEL % (1, "k")}, RWStructuredBuffer<float> y) {{
            y[0] = settings.weights[i.x] * settings.m[1][2] * SCALE;
        }}""",
        constants={"SCALE": 2},
    )
    unused, settings, y = shader.signatures[0].parameters
    assert (unused.name, settings.name, y.name) == ("unused", "settings", "y")
    assert (settings.kind, settings.type.name) == ("uniform", "struct Settings")
    weights, m = (member.type for member in settings.type.members)
    assert (weights.name, weights.stride, m.count, m.element.count) == ("float[3]", 16, 2, 3)
    assert shader.constants == ((4, b"\2\0\0\0"),)


def test_defines_includes_and_imports(tmp_path):
    (tmp_path / "on disk.h").write_text("#define DISK 8")
    shader = build(
        f"""#include "../up.h"\n#include "on disk.h"\nimport lib.sizes;
        {KERNEL % ("A + UP + IMPORTED + DISK", "k")}) {{}}""",
        defines={"A": "1"},
        headers={"../up.h": "#define UP 2", "lib/sizes.slang": "static const int IMPORTED = 4;"},
        include_dirs=[str(tmp_path)],
    )
    assert shader.signatures[0].local_size == (15, 1, 1)


@pytest.mark.parametrize(
    ("text", "file"),
    [("\nint f() { return nope; }", "my ké.slang"), ("import lib.bad;", "lib/bad.slang")],
)
def test_errors_are_in_the_users_files(text, file):
    with pytest.raises(BuildError) as caught:
        build(text, headers={"lib/bad.slang": "\nint f() { return nope; }"})
    error = caught.value.diagnostics[0]
    assert (error.file, error.line, error.source_line) == (file, 2, "int f() { return nope; }")
    assert "aiogpu-" not in caught.value.log


def test_files_on_disk_are_read_anew_and_named_in_errors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "lib" / "sizes.slang"
    file.parent.mkdir()
    text = f"import sizes; {KERNEL % ('N', 'k')}) {{}}"

    def size(value):
        file.write_text(f"static const int N = {value};")
        options = {"include_dirs": [str(file.parent)], "headers": {str(file): file.read_text()}}
        return build(text, **options).signatures[0].local_size[0]

    assert (size(2), size(3)) == (2, 3)
    with pytest.raises(BuildError) as caught:
        size("nope")
    error = caught.value.diagnostics[0]
    assert (error.file, error.source_line) == (str(file), "static const int N = nope;")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-32"])
def test_files_on_disk_may_be_in_any_encoding(tmp_path, encoding):
    texts = {
        "sizes.slang": "static const int N = 1 // café\n + 2\n;",
        "a/x.h": '#pragma once\n#include "v.h"',
        "b/x.h": '#pragma once\n#include "v.h"',
        "a/v.h": "static const int A = 10;",
        "b/v.h": "static const int B = 100;",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding)
    includes = "".join(f'#include "{name}"\n' for name in ("a/x.h", "b/x.h", "b/../a/x.h"))
    shader = build(
        f"import sizes;\n{includes}{KERNEL % ('N + A + B', 'k')}) {{}}",
        headers={str(tmp_path / name): text for name, text in texts.items()},
        include_dirs=[str(tmp_path)],
    )
    assert shader.signatures[0].local_size[0] == 113


def test_an_include_cannot_climb_into_the_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "stray.h").write_text("")
    with pytest.raises(BuildError, match="stray"):
        check_unit(ShaderUnit("k", '#include "../stray.h"'), "slang", (1, 3))


def test_a_module_with_no_kernel_can_only_be_checked():
    unit = ShaderUnit("lib.slang", "float f() { return 1; }")
    assert check_unit(unit, "slang", (1, 3)) == ""
    with pytest.raises(BuildError, match=r"lib\.slang has no kernel"):
        compile_shader([unit], "slang", (1, 3))
    with pytest.raises(UnsupportedError, match="import them"):
        compile_shader([unit, unit], "slang", (1, 3))


def test_registers_that_fall_on_one_binding_are_refused():
    text = f"""RWStructuredBuffer<int> y : register(u0);
        StructuredBuffer<int> x : register(t%d);
        {KERNEL % (1, "k")}) {{ y[0] = x[0]; }}"""
    code, _ = compile_shader([ShaderUnit("k.hlsl", text % 1)], "slang", (1, 3))
    assert [each.name for each in read(code).signatures[0].parameters] == ["y", "x"]
    with pytest.raises(BuildError, match="Number them apart"):
        compile_shader([ShaderUnit("k.hlsl", text % 0)], "slang", (1, 3))


def test_a_define_with_parameters_is_not_ignored():
    with pytest.raises(UnsupportedError, match=r"F\(x\)"):
        build(KERNEL % (1, "k") + ") {}", defines={"F(x)": "x"})


@pytest.mark.anyio
async def test_the_driver_takes_a_struct_that_is_copied_whole(vulkan_gpu):
    program = vulkan_gpu.build(
        f"""struct Pair {{ int a, b; }};
        {KERNEL % (1, "k")}, RWStructuredBuffer<Pair> y, uniform Pair add) {{
            Pair pair = y[0];
            pair.b += add.b;
            y[0] = pair;
        }}"""
    )
    y = await vulkan_gpu.array(np.array([1, 2], "i4"))
    await program.k(1, y, {"a": 0, "b": 40})
    assert (await y.read()).tolist() == [1, 42]


def test_options():
    text = KERNEL % (1, "k") + ") {}"
    assert build(text, options=["-O2", "-profile", "spirv_1_4"]).version == (1, 4)
    with pytest.raises(BuildError, match="-no-such-option"):
        build(text, options=["-no-such-option"])


def test_slangpy_is_never_imported():
    script = """if True:
        import sys
        from aiogpu._building.shaders import ShaderUnit, check_unit
        check_unit(ShaderUnit("k", "void f() {}"), "slang", (1, 3))
        print("slangpy" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_cooperative_matrices_get_the_newest_version():
    shader = build(
        f"""using namespace linalg;
        {KERNEL % (32, "k")}, RWStructuredBuffer<float> y) {{
            let m = CoopMat<float, MemoryScope.Subgroup, 16, 16,
                CoopMatMatrixUse.MatrixAccumulator>(1);
            m.Store<CoopMatMatrixLayout.RowMajor>(y, 0, 16); }}""",
        version=(1, 6),
    )
    assert shader.version == (1, 6) and "cooperative_matrix" in shader.needs


def test_capabilities_beyond_the_profile_leave_the_log_empty():
    build(
        f"""Texture2D<float> images[4]; SamplerState how;
        {KERNEL % (4, "k")}, RWStructuredBuffer<float> y) {{
            float value = images[NonUniformResourceIndex(i.x)].SampleLevel(how, 0, 0);
            y[i.x] = WaveActiveSum(value); }}"""
    )
