"""The shapes that shaders come in, run on a Vulkan device. The only tool needed is glslang."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from tests.languages.spirv_tools import from_words, glsl, to_words, without_interface

pytestmark = pytest.mark.anyio

THREE_KERNELS = Path(__file__).with_name("three_kernels.spv")  # its source is in spirv_tools
TYPES = "EXT_shader_explicit_arithmetic_types"
NUMBER = """layout(local_size_x = 4) in;
    layout(binding = 0) buffer Y { uint y[]; };
    void main() { y[gl_GlobalInvocationID.x] = gl_GlobalInvocationID.x + 1; }"""


@pytest.fixture
def gpu(vulkan_gpu):
    return vulkan_gpu


def shader(declarations, body, extensions=""):
    head = "".join(f"#extension GL_{name} : require\n" for name in extensions.split())
    main = f"void main() {{ uint i = gl_GlobalInvocationID.x; {body} }}"
    return f"#version 450\n{head}{declarations}\n{main}"


async def test_gaps_sets_and_unused_bindings(gpu):
    program = gpu.build(
        shader(
            """layout(set = 3, binding = 1) buffer Y { int y[]; };
            layout(set = 0, binding = 9) readonly buffer B { int b[]; };
            layout(set = 1, binding = 0) buffer U { int unused[]; };
            layout(set = 0, binding = 2) readonly buffer A { int a[]; };""",
            "y[i] = a[i] - b[i];",
        )
    )
    a, b, unused, y = [await gpu.array(np.full(4, n, "i4")) for n in (10, 3, 0, 0)]
    program.main(4, a, b, unused, y)
    assert_array_equal(await y.read(), 7)
    program.main(4, y=y, unused=unused, a=b, b=a)
    assert_array_equal(await y.read(), -7)


async def test_aliases_take_either_element_type(gpu):
    program = await gpu.build(
        shader(
            """layout(binding = 0) buffer F { float x[]; };
            layout(binding = 0) buffer U { uint bits[]; };""",
            "if (i == 0) x[0] = 2.0; else bits[i] = 0x3f800000;",
        )
    )
    for dtype in ("f4", "u4"):
        x = await gpu.zeros(2, dtype)
        program.main(2, x)
        assert_array_equal((await x.read()).view("f4"), [2, 1])
    with pytest.raises(aiogpu.ArgumentError, match="float"):
        program.main(2, await gpu.zeros(2, "f8"))


async def test_a_uniform_block_by_dict_and_by_buffer(gpu):
    program = gpu.build(
        shader(
            """layout(binding = 0) uniform U { float gain; float steps[2]; vec2 shift; } u;
            layout(binding = 1) buffer Y { float y[]; };""",
            "y[i] = u.gain * u.steps[i] + u.shift[i];",
        )
    )
    first, second, third = [await gpu.zeros(2, "f4") for _ in range(3)]
    program.main(2, {"gain": 2, "steps": (3, 4), "shift": (10, 20)}, first)
    program.main(2, y=second, u={"gain": -1, "steps": (3, 4), "shift": (0, 0)})
    std140 = np.zeros(16, "f4")
    std140[[0, 4, 8, 12, 13]] = 5, 1, 2, 100, 200
    program.main(2, await gpu.array(std140), third)
    assert_array_equal(await first.read(), [16, 28])
    assert_array_equal(await second.read(), [-3, -4])
    assert_array_equal(await third.read(), [105, 210])
    with pytest.raises(aiogpu.ArgumentError, match="shift"):
        program.main(2, {"gain": 2, "steps": (3, 4)}, first)


async def test_push_constant_layouts(gpu):
    program = gpu.build(
        shader(
            """struct Pair { int n; vec2 v; };
            layout(binding = 0) buffer Y { float y[]; };
            layout(push_constant) uniform P {
                layout(offset = 8) float a; vec3 v; uint n;
                mat2x3 columns; layout(row_major) mat2 rows; Pair pair; bool flag; float w[3];
            };""",
            """y[0] = a; y[1] = v.z; y[2] = n; y[3] = columns[1][2]; y[4] = rows[0][1];
            y[5] = pair.n; y[6] = pair.v.y; y[7] = float(flag); y[8] = w[2];""",
        )
    )
    y = await gpu.zeros(9, "f4")
    pair = np.array((-6, (0, 7)), [("n", "i4"), ("v", "f4", 2)])[()]
    columns, rows = ((0, 0, 0), (0, 0, 4)), ((0, 5), (0, 0))
    program.main(1, y, 1.0, (0, 0, 2), 3, columns, rows, pair, flag=True, w=(0, 0, 9))
    assert_array_equal(await y.read(), [1, 2, 3, 4, 5, -6, 7, 1, 9])


async def test_specialisation_constants(gpu):
    source = shader(
        """layout(local_size_x_id = 0) in;
        layout(constant_id = 1) const float GAIN = 1;
        layout(constant_id = 2) const bool NEGATE = false;
        layout(binding = 0) buffer Y { float y[]; };
        shared float row[gl_WorkGroupSize.x];""",
        """uint j = gl_LocalInvocationIndex;
        row[j] = i * (NEGATE ? -GAIN : GAIN); barrier(); y[i] = row[row.length() - 1 - j];""",
    )
    for constants, expected in [
        (None, [0, 1, 2, 3]),
        ({0: 2, "GAIN": 10}, [10, 0, 30, 20]),
        ({"local_size_x": 4, "NEGATE": True}, [-3, -2, -1, 0]),
    ]:
        y = await gpu.zeros(4, "f4")
        gpu.build(source, constants=constants).main(4, y)
        assert_array_equal(await y.read(), expected)
    with pytest.raises(aiogpu.ArgumentError, match=r"no specialisation constant 'GIAN'.*GAIN"):
        await gpu.build(source, constants={"GIAN": 2})
    with pytest.raises(aiogpu.BuildError, match="max_local_size"):
        await gpu.build(source, constants={0: 1 << 20})


@pytest.mark.parametrize(
    ("type", "dtype", "value", "features"),
    [
        ("uint8_t", "u1", 200, {"int8", "push8", "storage8"}),
        ("int16_t", "i2", -30000, {"int16", "push16", "storage16"}),
        ("float16_t", "f2", 0.25, {"float16", "push16", "storage16"}),
        ("int64_t", "i8", -(2**60), {"int64"}),
        ("double", "f8", 1e-12, {"float64"}),
    ],
)
async def test_narrow_and_wide_types(gpu, type, dtype, value, features):
    declarations = f"""layout(binding = 0) buffer Y {{ {type} y[]; }};
        layout(push_constant) uniform P {{ {type} a; }};"""
    y = await gpu.array(np.arange(8, dtype=dtype))
    program = gpu.build(shader(declarations, "y[i] += a;", TYPES))
    if lacking := features - gpu.info.features:
        with pytest.raises(aiogpu.UnsupportedError, match=", ".join(sorted(lacking))):
            await program
        return
    program.main(8, y, value)
    assert_array_equal(await y.read(), np.arange(8, dtype=dtype) + value)


async def test_a_matrix_needs_its_columns_padded(gpu):
    declaration = "layout(binding = 0) buffer Y { mat3 y[]; };"
    main = await gpu.build(shader(declaration, "if (i < 4) y[i] = mat3(2);")).main
    with pytest.raises(aiogpu.ArgumentError, match="padded to 48 bytes"):
        main(4, await gpu.zeros((4, 3, 3), "f4"))
    y = await gpu.zeros((4, 3, 4), "f4")
    main(4, y)
    assert_array_equal((await y.read())[..., :3], [2 * np.eye(3)] * 4)


async def test_a_wrong_record_for_rows_of_structs_is_told_their_size(gpu):
    declaration = "struct S { int a; int b; }; layout(binding = 0) buffer Y { S y[][2]; };"
    main = await gpu.build(shader(declaration, "y[0][1].b = 1;")).main
    with pytest.raises(aiogpu.ArgumentError, match="to records of 16 bytes"):
        main(1, await gpu.zeros(4, [("a", "i4")]))


async def test_padded_and_scalar_layouts(gpu):
    for layout, width in (("std430", 4), ("scalar", 3)):
        declaration = f"layout(binding = 0, {layout}) buffer Y {{ vec3 y[]; }};"
        program = gpu.build(shader(declaration, "y[i] = vec3(i + 1);", "EXT_scalar_block_layout"))
        y = await gpu.zeros((2, width), "f4")
        program.main(2, y)
        assert_array_equal((await y.read())[:, :3], [[1, 1, 1], [2, 2, 2]])


async def test_subgroups(gpu):
    source = shader(
        "layout(local_size_x = 64) in; layout(binding = 0) buffer Y { uint y[]; };",
        "uint sum = subgroupAdd(i); if (subgroupElect()) atomicAdd(y[0], sum);",
        "KHR_shader_subgroup_arithmetic",
    )
    y = await gpu.zeros(1, "u4")
    gpu.build(source).main(256, y)
    assert_array_equal(await y.read(), sum(range(256)))


async def test_several_kernels_in_one_module(gpu):
    program = await gpu.build(THREE_KERNELS)
    assert set(program.kernels) == {"number", "double", "paint"}
    a, b = await gpu.zeros(8, "u4"), await gpu.zeros(8, "u4")
    with pytest.raises(aiogpu.ArgumentError, match=r"paint.*1-D image"):
        await program.paint(1, a)
    program.number(8, a)
    program.double(8, a, b)
    assert_array_equal(await b.read(), np.arange(8) * 2)


async def test_a_program_whose_only_kernel_is_unsupported(gpu):
    declarations = """layout(binding = 0) uniform sampler2DMS samples;
        layout(binding = 1) buffer Y { vec4 y; };"""
    program = await gpu.build(shader(declarations, "y = texelFetch(samples, ivec2(0), 1);"))
    with pytest.raises(aiogpu.UnsupportedError, match="multisampled"):
        await program.main(1, 0)


@pytest.mark.parametrize("version", ["1.0", "1.5"])
async def test_an_empty_interface_is_repaired_with_one_warning(gpu, logs, version):
    y = await gpu.zeros(16, "u4")
    program = await gpu.build(without_interface(glsl(NUMBER, version)))
    await program.main(16, y)
    await program.main(16, y)
    assert_array_equal(await y.read(), np.arange(1, 17))
    (warning,) = (entry for entry in logs if entry["log_level"] == "warning")
    assert "repaired" in str(warning)


async def test_big_endian_and_truncated_modules(gpu):
    code = glsl(NUMBER)
    with pytest.raises(aiogpu.BuildError, match="truncated"):
        await gpu.build(code[:-4])
    y = await gpu.zeros(4, "u4")
    gpu.build(from_words(to_words(code), ">")).main(4, y)
    assert_array_equal(await y.read(), [1, 2, 3, 4])


async def test_linked_units_share_a_block(gpu):
    headers = {"y.h": "layout(binding = 0) buffer Y { uint y[]; };\nvoid put(uint i);"}
    main = gpu.compile(
        shader('#include "y.h"', "put(i); y[i] += K;"), headers=headers, defines={"K": 1}
    )
    library = '#version 450\n#include "y.h"\nvoid put(uint i) { y[i] = i * K; }'
    y = await gpu.zeros(3, "u4")
    gpu.link(main, gpu.compile(library, headers=headers, defines={"K": 10})).main(3, y)
    assert_array_equal(await y.read(), [1, 11, 21])
    with pytest.raises(aiogpu.BuildError, match="'put'"):
        await gpu.link(main)
