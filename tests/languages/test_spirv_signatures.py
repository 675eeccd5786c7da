from pathlib import Path

import pytest

from aiogpu._errors import BuildError
from aiogpu._languages.spirv import Offer, read
from tests.languages.spirv_tools import (
    BUSY,
    THREE_KERNELS,
    assemble,
    disassemble,
    from_words,
    glsl,
    module,
    to_words,
    validate,
    without_interface,
)

TYPES = "EXT_shader_explicit_arithmetic_types"
SCALAR = "EXT_scalar_block_layout"


def parameters(source, *args, **options):
    (signature,) = read(glsl(source, *args, **options)).signatures
    return {parameter.name: parameter for parameter in signature.parameters}


@pytest.mark.parametrize("version", ["1.0", "1.3", "1.4", "1.6"])
def test_bindings_in_order_then_push_constants(version):
    found = parameters(
        """layout(push_constant) uniform P { float a; layout(offset = 16) uvec2 n; };
        layout(set = 2, binding = 0) buffer Z { int z[]; };
        layout(binding = 7) uniform U { float u; vec4 v; } settings;
        layout(binding = 3) readonly buffer X { float x[]; };
        layout(binding = 4) buffer Unused { vec4 unused[]; };
        void main() { z[n.x] = int(a * x[0] * settings.u); }""",
        version,
    )
    assert [(p.name, p.kind, p.type.name, p.set, p.binding, p.offset) for p in found.values()] == [
        ("x", "buffer", "float", 0, 3, 0),
        ("unused", "buffer", "vec4", 0, 4, 0),
        ("settings", "uniform", "struct U", 0, 7, 0),
        ("z", "buffer", "int", 2, 0, 0),
        ("a", "value", "float", 0, 0, 0),
        ("n", "value", "uvec2", 0, 0, 16),
    ]
    assert [found[name].readonly for name in ("x", "settings", "z")] == [True, True, False]


def test_a_block_of_one_number_has_that_numbers_type():
    found = parameters("layout(binding = 0) buffer T { float total; };\nvoid main() {}")["total"]
    assert (found.type.dtype, found.min_size) == ("f4", 4)


def test_a_constant_that_makes_an_array_run_into_the_next_member():
    code = glsl(
        """layout(constant_id = 0) const int N = 2;
        layout(push_constant) uniform P { int a[N]; int z; };
        void main() {}"""
    )
    with pytest.raises(BuildError, match=r"members of P overlap.*put it last"):
        read(code, {"N": 3})


def test_names():
    source = """layout(binding = 0) buffer A { float member[]; };
        layout(binding = 1) buffer B { float x[]; } instance;
        layout(binding = 2) buffer Block { uint n; float y[]; };
        layout(set = 1, binding = 3) buffer D { float local[]; };
        layout(push_constant) uniform P { float member; } p;
        void main() {}"""
    assert list(parameters(source)) == ["member", "instance", "Block", "local_2", "member_2"]
    stripped = parameters(source, flags=("-g0",))
    assert list(stripped) == ["binding0", "binding1", "binding2", "set1_binding3", "member0"]


def test_aliases_are_one_parameter_that_is_readonly_only_if_all_are():
    found = parameters(
        """layout(binding = 0) readonly buffer A { float a[]; };
        layout(binding = 0) buffer A4 { vec4 a4[]; };
        layout(binding = 0) readonly buffer Again { float again[]; };
        layout(binding = 1) readonly buffer B { float b[]; };
        layout(binding = 1) readonly buffer Bits { uint bits[]; };
        layout(binding = 2) buffer Half { readonly uint n; float c[]; };
        void main() { float x = a[0] + b[0] + bits[0] + again[0]; a4[0] = vec4(x); }"""
    )
    assert [(p.name, [t.name for t in p.aliases], p.readonly) for p in found.values()] == [
        ("a", ["vec4"], False),
        ("b", ["uint"], True),
        ("Half", [], False),
    ]


def test_elements_and_sizes_of_buffers():
    found = parameters(
        """struct Body { vec3 at; float mass; uint id; };
        layout(binding = 0) buffer A { vec3 padded[]; };
        layout(binding = 1) buffer B { Body bodies[]; };
        layout(binding = 2) buffer C { uint count; vec2 rest[]; } headed;
        layout(binding = 3) buffer D { int fixed_size[10]; };
        layout(binding = 4) buffer E { vec4 lone; };
        layout(binding = 5) buffer F { float rows[][3]; };
        void main() {}"""
    )
    assert {name: (p.type.name, p.type.size, p.min_size) for name, p in found.items()} == {
        "padded": ("vec3", 16, 0),
        "bodies": ("struct Body", 32, 0),
        "headed": ("struct C", 8, 8),
        "fixed_size": ("int", 4, 40),
        "lone": ("struct E", 16, 16),
        "rows": ("float[3]", 12, 0),
    }
    members = found["bodies"].type.members
    assert [(m.name, m.offset) for m in members] == [("at", 0), ("mass", 12), ("id", 16)]


def test_strides_of_arrays_and_matrices():
    (block,) = parameters(
        """layout(binding = 0) uniform U {
            float spread[2][3]; mat2x3 columns; layout(row_major) mat2x3 rows[2];
        } u;
        void main() {}"""
    ).values()
    spread, columns, rows = (member.type for member in block.type.members)
    assert (spread.name, spread.stride, spread.element.stride) == ("float[2][3]", 48, 16)
    assert (columns.name, columns.count, columns.size) == ("mat2x3", 2, 32)
    assert (columns.stride, columns.element.stride, columns.element.count) == (16, 4, 3)
    assert (rows.stride, rows.element.stride, rows.element.element.stride) == (48, 4, 16)
    assert block.min_size == 96 + 32 + 96


def test_push_size_and_narrow_types():
    source = """layout(push_constant) uniform P { int64_t a; float16_t b; i16vec2 c; uint8_t d; };
        void main() {}"""
    (signature,) = read(glsl(source, extensions=TYPES)).signatures
    assert [(p.type.name, p.type.dtype, p.offset) for p in signature.parameters] == [
        ("int64_t", "i8", 0),
        ("float16_t", "f2", 8),
        ("i16vec2", "", 12),
        ("uint8_t", "u1", 16),
    ]
    assert signature.push_size == 17


def test_decoration_groups_and_non_writable_on_the_variable():
    text = module(
        annotations="""OpDecorate %group NonWritable
            OpDecorate %group DescriptorSet 3
            OpDecorate %first Offset 0
            %group = OpDecorationGroup
            %first = OpDecorationGroup
            OpGroupDecorate %group %x
            OpGroupMemberDecorate %first %Block 0
            OpDecorate %x Binding 1
            OpDecorate %Block Block""",
        declarations="""%Block = OpTypeStruct %uint
            %pointer = OpTypePointer StorageBuffer %Block
            %x = OpVariable %pointer StorageBuffer""",
    )
    (parameter,) = read(assemble(text)).signatures[0].parameters
    assert (parameter.set, parameter.binding, parameter.readonly) == (3, 1, True)


def test_each_of_several_kernels_takes_what_it_uses():
    validate(assemble(THREE_KERNELS))
    shader = read(assemble(THREE_KERNELS), offer=Offer(frozenset()))
    lacking = "it needs features that the device does not offer: image_write_without_format"
    assert [
        (s.name, [p.name for p in s.parameters], s.local_size, s.unsupported)
        for s in shader.signatures
    ] == [
        ("number", ["a"], (4, 1, 1), ""),
        ("double", ["a", "b"], (2, 1, 1), ""),
        ("paint", ["canvas"], (1, 1, 1), lacking),
    ]
    assert shader.needs == set()
    validate(shader.code)
    assert "WithoutFormat" not in disassemble(shader.code)
    assert "OpTypeImage" not in disassemble(shader.code)


@pytest.mark.parametrize("flags", [(), ("-g",), ("-gVS",)])
def test_an_unused_image_is_no_obstacle(flags):
    source = """layout(local_size_x_id = 0) in;
        layout(binding = 0) writeonly uniform image2D unused;
        layout(binding = 1) buffer X { float x[]; };
        void main() { x[0] = 1; }"""
    shader = read(glsl(source, flags=flags), {0: 8})
    (signature,) = shader.signatures
    assert [(p.name, p.unused) for p in signature.parameters] == [("unused", True), ("x", False)]
    assert (signature.unsupported, shader.needs) == ("", set())
    validate(shader.code)
    assert read(shader.code, {0: 8}).signatures[0].local_size == (8, 1, 1)


def test_a_uniform_and_a_buffer_at_one_binding():
    source = """layout(binding = 0) uniform U { float u; };
        layout(binding = 0) buffer X { float x[]; };
        void main() { x[0] = %s; }"""
    assert "set 0, binding 0" in read(glsl(source % "u")).signatures[0].unsupported
    assert [(p.name, p.kind) for p in parameters(source % "1").values()] == [("x", "buffer")]


def test_other_stages_are_left_out():
    vertex = 'OpEntryPoint Vertex %other "other"\n'
    other = "%other = OpFunction %void None %action\n%l = OpLabel\nOpReturn\nOpFunctionEnd"
    text = module(functions=other).replace("OpEntryPoint", vertex + "OpEntryPoint")
    shader = read(assemble(text))
    assert [signature.name for signature in shader.signatures] == ["main"]
    validate(shader.code)
    assert "Vertex" not in disassemble(shader.code)
    with pytest.raises(BuildError, match="no compute entry point"):
        read(assemble(module(entries=vertex, functions=other)))


@pytest.mark.parametrize("version", ["1.0", "1.3", "1.4", "1.6"])
def test_interface_repair(version):
    good = glsl(BUSY, version)
    assert (read(good).code, read(good).repaired) == (good, ())
    broken = without_interface(good)
    with pytest.raises(AssertionError, match="not listed as an interface"):
        validate(broken)
    shader = read(broken)
    assert shader.repaired == ("main",)
    validate(shader.code)
    assert shader.signatures == read(good).signatures


def test_repair_follows_calls_and_keeps_kernels_apart():
    shader = read(assemble(THREE_KERNELS, "1.4"))
    assert shader.repaired == ("number", "double", "paint")
    validate(shader.code)
    assert '"number" %gl_GlobalInvocationID %a\n' in disassemble(shader.code)
    assert '"double" %gl_GlobalInvocationID %a %b\n' in disassemble(shader.code)


def test_what_is_listed_but_not_used_leaves_the_interface():
    text = THREE_KERNELS.replace('"number" %id', '"number" %b %id %a %canvas')
    shader = read(assemble(text, "1.4"))
    assert "number" not in shader.repaired
    assert '"number" %gl_GlobalInvocationID %a\n' in disassemble(shader.code)
    unused = glsl("layout(binding = 0) uniform sampler2D s; void main() {}", "1.5")
    assert '"main" %s\n' in disassemble(unused)
    assert '"main"\n' in disassemble(read(unused).code)


def test_big_endian():
    code = glsl(BUSY)
    assert read(from_words(to_words(code), ">")) == read(code)


def test_shared_memory_counts_what_is_used_after_specialisation():
    source = """layout(constant_id = 0) const uint N = 8;
        struct Pair { vec3 a; bool b; };
        shared Pair pairs[N]; shared mat2 m; shared float unused[1000];
        void main() { pairs[0].a.x = m[0][0]; }"""
    assert read(glsl(source)).local_memory == {"main": 8 * 16 + 16}
    assert read(glsl(source), {"N": 100}).local_memory == {"main": 100 * 16 + 16}


def test_shared_blocks_lie_over_each_other():
    source = """shared A { vec3 a[4]; }; shared B { float b[20]; };
        void main() { a[0].x = b[1]; }"""
    assert read(glsl(source, "1.5", "EXT_shared_memory_block")).local_memory == {"main": 80}


@pytest.mark.parametrize(
    ("block", "statement", "extensions", "needs"),
    [
        ("buffer B { float x; vec2 y; }", "x = 1", "", ""),
        ("buffer B { double x; }", "x *= 2", "", "float64"),
        ("buffer B { float16_t x; }", "x *= x", TYPES, "float16 storage16"),
        ("buffer B { int16_t x; }", "x *= int16_t(3)", TYPES, "int16 storage16"),
        ("buffer B { uint8_t x; }", "x *= uint8_t(3)", TYPES, "int8 storage8"),
        ("uniform B { uint8_t x; }", "uint(x)", "EXT_shader_8bit_storage", "storage8 uniform8"),
        (
            "buffer B { uint64_t x; }",
            "atomicAdd(x, 1ul)",
            f"{TYPES} EXT_shader_atomic_int64",
            "int64 int64_atomics",
        ),
        (
            "buffer B { float x; }",
            "atomicAdd(x, 1)",
            "EXT_shader_atomic_float",
            "float32_atomic_add",
        ),
        (
            "buffer B { float x; }",
            "atomicExchange(x, 1)",
            "EXT_shader_atomic_float",
            "float32_atomics",
        ),
        (
            "buffer B { float x; }",
            "x = subgroupAdd(x)",
            "KHR_shader_subgroup_arithmetic",
            "subgroup_basic subgroup_arithmetic",
        ),
        (
            "buffer B { i64vec2 x; }",
            "x = subgroupShuffle(x, 1)",
            f"{TYPES} KHR_shader_subgroup_shuffle EXT_shader_subgroup_extended_types_int64",
            "int64 subgroup_basic subgroup_shuffle subgroup_extended_types",
        ),
        (
            "buffer B { uint x; }; shared uint s = {}",
            "x = s",
            "EXT_null_initializer",
            "zero_initialize_workgroup",
        ),
        (
            "buffer B { float x; }; shared float s",
            "x = atomicAdd(s, 1) + atomicExchange(s, 2)",
            "EXT_shader_atomic_float",
            "float32_atomic_add float32_shared_atomic_add float32_shared_atomics",
        ),
        ("buffer B { uvec2 x; }", "x = clock2x32ARB()", "ARB_shader_clock", "shader_clock"),
    ],
)
def test_needs(block, statement, extensions, needs):
    source = f"layout(binding = 0) {block}; void main() {{ {statement}; }}"
    assert read(glsl(source, "1.5", extensions)).needs == set(needs.split())


@pytest.mark.parametrize(
    "block",
    [
        "scalar) buffer B { vec3 x[]; }",
        "scalar) buffer B { vec4 x[]; }",
        "scalar) buffer B { float a; vec3 b; }",
        "scalar) buffer B { vec2 a; vec3 b; }",
        "scalar) buffer B { float a; vec2 b[2]; }",
        "scalar) buffer B { mat3 m; }",
        "scalar) buffer B { S s; float after; }",
        "std430) buffer B { S s; float after; dvec3 d; mat3x2 m; }",
        "std430) uniform B { float x[4]; }",
        "std140) uniform B { float a; S s[2]; mat2 m; }",
    ],
)
def test_scalar_layout_is_needed_where_the_validator_says(block):
    source = f"struct S {{ vec2 a; float b; }}; layout(binding = 0, {block}; void main() {{}}"
    code = glsl(source, extensions=SCALAR)
    validate(code, "--scalar-block-layout")
    if "scalar_layout" in read(code).needs:
        with pytest.raises(AssertionError, match="layout rules"):
            validate(code)
    else:
        validate(code)


def test_a_type_needs_its_feature_even_without_the_capability():
    assert read(assemble(module(declarations="%short = OpTypeInt 16 1"))).needs == {"int16"}


def test_the_stored_module_matches_its_source():
    stored = Path(__file__).parents[1] / "conformance" / "three_kernels.spv"
    assert stored.read_bytes()[12:] == assemble(THREE_KERNELS)[12:]  # past the assembler's version


def test_the_extension_for_derivatives_is_spelt_as_the_device_knows_it():
    source = "layout(local_size_x = 4, derivative_group_linearNV) in; void main() {}"
    code = glsl(source, extensions="NV_compute_shader_derivatives")
    assert read(code).code == code
    newer = read(code, offer=Offer(frozenset({"compute_derivatives_khr"}))).code
    assert b"SPV_KHR_compute_shader_derivatives" in newer
    assert read(newer, offer=Offer(frozenset({"compute_derivatives_nv"}))).code == code
