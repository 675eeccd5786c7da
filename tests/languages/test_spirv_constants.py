import struct

import pytest

from aiogpu._errors import ArgumentError, BuildError
from aiogpu._languages.spirv import read
from tests.languages.spirv_tools import assemble, glsl, module, validate

KINDS = """layout(constant_id = 1) const bool B = false;
    layout(constant_id = 2) const int I = 1;
    layout(constant_id = 3) const uint U = 1;
    layout(constant_id = 4) const float F = 1;
    layout(constant_id = 5) const double D = 1;
    layout(constant_id = 6) const int16_t S = 1s;
    layout(constant_id = 7) const uint64_t L = 1ul;
    layout(constant_id = 8) const float16_t H = 1.0hf;
    void main() {}"""


def kinds():
    return glsl(KINDS, extensions="EXT_shader_explicit_arithmetic_types")


def test_values_are_packed_as_declared():
    given = {"H": 0.5, "B": True, 2: -2, "U": 2**32 - 1, "F": 2, "D": 0.1, "S": -3, "L": 2**63}
    values = [True, -2, 2**32 - 1, 2.0, 0.1, -3, 2**63, 0.5]
    packed = (struct.pack(f"<{code}", v) for code, v in zip("IiIfdhQe", values, strict=True))
    assert read(kinds(), given).constants == tuple(enumerate(packed, 1))
    assert read(kinds(), {}).constants == ()


@pytest.mark.parametrize(
    "given",
    [
        {"missing": 1},
        {9: 1},
        {True: 1},
        {"B": 2},
        {"B": 1.0},
        {"I": 2.5},
        {"I": 2**31},
        {"U": -1},
        {"F": 1e39},
        {"F": "1"},
        {"D": 10**400},
        {"H": 70000.0},
        {"S": 40000},
    ],
    ids=lambda given: str(given)[:20],
)
def test_bad_constants_list_the_choices(given):
    with pytest.raises(ArgumentError, match=r"bool B \(id 1\), int I \(id 2\), uint U \(id 3\)"):
        read(kinds(), given)


def test_one_constant_by_two_keys_and_none_at_all():
    with pytest.raises(ArgumentError, match="two keys"):
        read(kinds(), {"I": 1, 2: 1})
    with pytest.raises(ArgumentError, match="It has none"):
        read(glsl("void main() {}"), {0: 1})


@pytest.mark.parametrize("version", ["1.0", "1.6"])
def test_local_size(version):
    code = glsl(
        "layout(local_size_x = 8, local_size_x_id = 5, local_size_y = 2, local_size_z_id = 6) in;"
        "void main() {}",
        version,
    )
    assert read(code).signatures[0].local_size == (8, 2, 1)
    assert read(code, {5: 32, "local_size_z": 3}).signatures[0].local_size == (32, 2, 3)
    assert ("local_size_id" in read(code).needs) == (version == "1.6")
    with pytest.raises(ArgumentError, match="local size of kernel 'main' is 0"):
        read(code, {5: 0})


def test_two_constants_that_share_an_id_are_both_set():
    source = """layout(local_size_x_id = 0) in; layout(constant_id = 0) const uint WIDTH = 1;
        shared float row[WIDTH]; void main() { row[0] = 1; }"""
    shader = read(glsl(source), {"WIDTH": 16})
    assert (shader.signatures[0].local_size, shader.local_memory) == ((16, 1, 1), {"main": 64})


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("A * B + 30", 9),
        ("B - A", 10),
        ("-(A / B)", 2),
        ("A % B", 2),
        ("U / 4 + U % 4", 5),
        ("(B << 4) >> 1", 24),
        ("(A >> 1) + 10", 6),
        ("int(uint(A) >> 28)", 15),
        ("(U & 6) | (U ^ 3)", 10),
        ("~A", 6),
        ("A < B ? 5 : 6", 5),
        ("uint(A) < U ? 5 : 6", 6),
        ("(A >= B || U != 11) ? 5 : 6", 6),
        ("(!(A > B) && U <= 11) ? 5 : 6", 5),
        ("(ivec2(A, B) * ivec2(2, 4)).y", 12),
        ("(ivec3(A, B, 1).zy + 1).y", 4),
        ("int(int64_t(A) * 4294967296l / -2147483648l)", 14),
        ("int(int16_t(A * 10000)) + 5000", 536),
        ("gl_WorkGroupSize.x * 2", 22),
    ],
)
def test_operations_on_constants(expression, value):
    source = f"""layout(local_size_x_id = 2) in;
        layout(constant_id = 0) const int A = 1;
        layout(constant_id = 1) const int B = 1;
        layout(constant_id = 2) const uint U = 1;
        layout(binding = 0) buffer X {{ float x[{expression}]; }};
        void main() {{}}"""
    code = glsl(source, extensions="EXT_shader_explicit_arithmetic_types")
    assert read(code, {"A": -7, "B": 3, "U": 11}).signatures[0].parameters[0].min_size == 4 * value


def test_the_built_in_overrides_the_mode_and_may_be_computed():
    text = module(
        annotations="OpDecorate %n SpecId 0\nOpDecorate %size BuiltIn WorkgroupSize",
        declarations="""%n = OpSpecConstant %uint 2
            %ones = OpConstantComposite %uvec3 %one %one %one
            %rest = OpSpecConstantOp %uint SRem %n %n
            %sum = OpSpecConstantOp %uint IAdd %n %rest
            %size = OpSpecConstantOp %uvec3 CompositeInsert %sum %ones 1""",
    )
    validate(assemble(text))
    assert read(assemble(text), {0: 9}).signatures[0].local_size == (1, 9, 1)


def test_sizes_that_come_to_nothing():
    code = glsl(
        """layout(constant_id = 0) const int N = 0;
        shared float a[64 / N]; void main() { a[0] = 1; }"""
    )
    with pytest.raises(BuildError, match="length is undefined"):
        read(code)
    with pytest.raises(ArgumentError, match="length is -64 with these constants"):
        read(code, {"N": -1})
    assert read(code, {"N": 2}).local_memory == {"main": 128}


def test_a_size_of_nothing_names_the_constants_that_it_follows_from():
    code = glsl(
        """layout(constant_id = 0) const uint WIDTH = 2;
        layout(constant_id = 1) const uint OTHER = 1;
        layout(constant_id = 2) const uint PARTS = 4;
        shared float a[WIDTH / PARTS]; void main() { a[0] = OTHER; }"""
    )
    with pytest.raises(BuildError, match=r"from WIDTH \(id 0\), PARTS \(id 2\): .* constants="):
        read(code)
