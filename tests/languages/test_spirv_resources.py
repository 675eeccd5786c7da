"""Images, samplers, arrays of descriptors and device addresses."""

import subprocess

import pytest

from aiogpu._languages.signature import ImageType
from aiogpu._languages.spirv import Offer, read
from tests.languages.spirv_tools import disassemble, glsl, validate

EXTENSIONS = """EXT_buffer_reference EXT_nonuniform_qualifier EXT_shader_explicit_arithmetic_types
    EXT_samplerless_texture_functions EXT_shader_image_load_formatted EXT_shader_atomic_float
    EXT_shader_image_int64 ARB_sparse_texture2 ARB_sparse_texture_clamp"""
OUT = "layout(binding = 9) buffer X { float x; int n; } o;"
BARE = Offer(frozenset())


def shader_of(declarations, body="", offer=None, version="1.3"):
    source = f"{declarations}\n{OUT}\nvoid main() {{ {body}; }}"
    shader = read(glsl(source, version, EXTENSIONS), offer=offer)
    validate(shader.code)
    assert read(shader.code, offer=offer).code == shader.code
    return shader


def parameters(*args, **options):
    (signature,) = shader_of(*args, **options).signatures
    assert signature.unsupported == ""
    return {parameter.name: parameter for parameter in signature.parameters}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sampler1D", ImageType("1d", combined=True, number="f")),
        ("usampler2DArray", ImageType("2d", layered=True, combined=True, number="u")),
        ("texture3D", ImageType("3d", number="f")),
        ("itextureCubeArray", ImageType("cube", layered=True, number="i")),
        ("samplerBuffer", ImageType("texels", number="f")),
        ("imageCube", ImageType("cube", storage=True, number="f")),
        ("uimageBuffer", ImageType("texels", storage=True, number="u")),
    ],
)
def test_image_types(name, expected):
    found = parameters(f"layout(set = 1, binding = 2) uniform {name} i;")["i"]
    assert (found.kind, found.type.name, found.image) == ("image", name, expected)
    assert (found.set, found.binding, found.readonly) == (1, 2, not expected.storage)


def test_every_format():
    expected = {"r11f_g11f_b10f": "rg11b10ufloat", "rgb10_a2": "rgb10a2unorm"}
    expected |= {"rgb10_a2ui": "rgb10a2uint", "r64ui": "r64uint", "r64i": "r64sint"}
    kinds = {"f": ("float", 16, 32), "": ("unorm", 8, 16), "_snorm": ("snorm", 8, 16)}
    kinds |= {"i": ("sint", 8, 16, 32), "ui": ("uint", 8, 16, 32)}
    for suffix, (kind, *widths) in kinds.items():
        for start in (f"{channels}{width}" for channels in ("r", "rg", "rgba") for width in widths):
            expected[start + suffix] = start + kind
    lines = []
    for binding, (ours, theirs) in enumerate(expected.items()):
        prefix = {"uint": "u", "sint": "i"}.get(theirs[-4:], "") + "64" * ("64" in ours)
        lines.append(
            f"layout(set = 1, binding = {binding}, {ours}) uniform {prefix}image2D {ours};"
        )
    found = parameters("\n".join(lines))
    assert {name: found[name].image.format for name in expected} == expected


def test_uses_are_traced_through_arrays_and_calls():
    found = parameters(
        """layout(binding = 0, r32f) uniform image2D source;
        layout(binding = 1, r32f) uniform image2D targets[2];
        layout(binding = 2, r32ui) uniform uimage2D counts;
        layout(binding = 3, r32f) uniform image2D measured;
        layout(binding = 4, r32f) writeonly uniform image2D promised;
        layout(binding = 5, r32f) readonly uniform image2D fixed_one;
        void count() { imageAtomicAdd(counts, imageSize(measured) + imageSize(promised), 1); }""",
        """vec4 v = imageLoad(source, ivec2(0)) + imageLoad(fixed_one, ivec2(0));
        imageStore(targets[1], ivec2(0), v);
        count()""",
    )
    assert {
        name: (p.image.reads, p.image.writes, p.image.atomic, p.readonly)
        for name, p in found.items()
        if p.image
    } == {
        "source": (True, False, False, False),
        "targets": (False, True, False, False),
        "counts": (True, True, True, False),
        "measured": (False, False, False, False),
        "promised": (False, True, False, False),
        "fixed_one": (True, False, False, True),
    }


def test_an_image_that_is_passed_to_a_function():
    found = parameters(
        """layout(binding = 0) uniform image2D a; layout(binding = 1) uniform image2D b[2];
        vec4 get(image2D i) { return imageLoad(i, ivec2(0)); }
        void put(image2D i, vec4 v) { imageStore(i, ivec2(0), v); }
        void copy(image2D from, image2D to) { put(to, get(from)); }""",
        "copy(a, b[1])",
    )
    assert [(found[n].image.reads, found[n].image.writes) for n in "ab"] == [
        (True, False),
        (False, True),
    ]


def test_a_separate_sampler():
    declared = "layout(binding = 0) uniform texture2D t; layout(binding = %d) uniform sampler s;"
    body = "o.x = textureLod(sampler2D(t, s), vec2(0), 0).x"
    found = parameters(declared % 1, body, BARE)
    assert (found["s"].kind, found["s"].readonly, found["s"].unused) == ("sampler", True, False)
    assert not found["t"].image.combined
    assert "set 0, binding 0" in shader_of(declared % 0, body).signatures[0].unsupported


@pytest.mark.parametrize(
    ("type", "value", "reason"),
    [
        ("sampler2DMS", "texelFetch(i, ivec2(0), 0).x", "multisampled images"),
        ("sampler2DShadow", "textureLod(i, vec3(0), 0)", "depth-comparison samplers"),
        ("sampler2DRect", "texelFetch(i, ivec2(0)).x", "rectangle images"),
        ("sampler2D", "sparseTexelFetchARB(i, ivec2(0), 0, v)", "sparse images"),
    ],
)
def test_what_is_refused_never_reaches_the_driver(type, value, reason):
    shader = shader_of(f"layout(binding = 0) uniform {type} i;", f"vec4 v; o.x = {value}")
    assert (shader.signatures[0].unsupported, shader.needs) == (f"it uses {reason}", set())
    assert "OpVariable" not in disassemble(shader.code)


AT = "ivec2(0)"
APART = "[nonuniformEXT(o.n)]"
DEMANDS = [
    ("uniform image2D i", f"o.x = imageLoad(i, {AT}).x", "image_read_without_format"),
    ("uniform image2D i", f"imageStore(i, {AT}, vec4(0))", "image_write_without_format"),
    ("uniform samplerCubeArray i", "o.x = textureLod(i, vec4(0), 0).x", "cube_arrays"),
    (
        "uniform sampler2D i",
        "o.x = textureGatherOffset(i, vec2(0), ivec2(o.n)).x",
        "image_gather_extended",
    ),
    (
        "uniform sampler2D i",
        "o.x = textureGradClampARB(i, vec2(0), vec2(0), vec2(0), 1).x",
        "image_min_lod",
    ),
    ("layout(r32f) uniform image2D i", f"imageAtomicExchange(i, {AT}, 1)", "float32_image_atomics"),
    ("buffer B { float v; } b[2]", "o.x = b[o.n].v", "dynamic_buffer_arrays"),
    ("uniform B { float v; } b[]", "o.x = b[o.n].v", "dynamic_uniform_arrays"),
    (
        "buffer B { float v; } b[]",
        f"o.x = b{APART}.v",
        "dynamic_buffer_arrays nonuniform_buffer_arrays",
    ),
    (
        "uniform texture2D i[]",
        f"o.x = texelFetch(i{APART}, {AT}, 0).x",
        "dynamic_sampled_image_arrays nonuniform_sampled_image_arrays",
    ),
    (
        "layout(r32f) uniform imageBuffer i[3]",
        f"o.x = imageLoad(i{APART}, 0).x",
        "dynamic_storage_texel_arrays nonuniform_storage_texel_arrays",
    ),
    (
        "buffer B { R r; }",
        "o.x = r.v",
        "device_addresses",
    ),
]


@pytest.mark.parametrize("version", ["1.3", "1.5"])
@pytest.mark.parametrize(("declaration", "body", "features"), DEMANDS)
def test_a_feature_is_needed_only_by_a_kernel_that_uses_it(declaration, body, features, version):
    declared = (
        f"layout(buffer_reference) buffer R {{ float v; }};\nlayout(binding = 0) {declaration};"
    )
    shader = shader_of(declared, body, version=version)
    assert (shader.needs, shader.signatures[0].unsupported) == (set(features.split()), "")
    assert "RuntimeDescriptorArray" not in disassemble(shader.code)
    lacking = shader_of(declared, body, BARE, version)
    assert lacking.signatures[0].unsupported.endswith(": " + ", ".join(features.split()))
    idle = shader_of(declared, "o.x = 1", BARE, version)
    assert [p.unused for p in idle.signatures[0].parameters] == [True, False]
    for each in (lacking, idle):
        assert each.needs == set()
        assert disassemble(each.code).count("OpCapability") <= 1 + ("imageBuffer" in declared)


def test_an_unused_one_takes_no_name_and_no_binding():
    found = parameters(
        """layout(binding = 0) uniform sampler2D gain;
        layout(binding = 1) uniform sampler2D shadowed;
        layout(binding = 1) buffer Plain { float plain[]; };
        layout(binding = 9) buffer Many { int v; } many[4];
        layout(binding = 3) uniform sampler2DMS refused;
        layout(push_constant) uniform P { float gain; } p;""",
        "o.x = 1",
    )
    assert [(name, p.kind, p.count) for name, p in found.items()] == [
        ("gain_2", "image", 0),
        ("plain", "buffer", 0),
        ("o", "buffer", 0),
        ("gain", "value", 0),
    ]


def test_unsized_arrays_share_what_the_limits_leave():
    declared = """layout(constant_id = 0) const int N = 3;
        layout(binding = 0) readonly buffer A { float v[]; } a[];
        layout(binding = 0) readonly buffer Bits { uint v[]; } bits[];
        layout(binding = 1) buffer B { vec2 v[]; } b[];
        layout(binding = 2) buffer C { float v; } c[N];
        layout(binding = 3) uniform sampler2D s[];"""
    body = """o.x = a[o.n].v[0] + bits[o.n].v[0] + b[o.n].v[0].x + c[1].v
        + textureLod(s[o.n], vec2(0), 0).x"""

    def counts(**limits):
        found = parameters(declared, body, Offer(limits=limits))
        assert [p.unsized for p in found.values()] == [True, True, False, True, False]
        assert (found["a"].readonly, found["a"].aliases[0].name) == (True, "uint")
        return [p.count for p in found.values()]

    assert counts() == [1024, 1024, 3, 1024, 0]
    assert counts(buffers=32, samplers=16, sampled_images=128) == [14, 14, 3, 16, 0]
    assert counts(buffers=32, resources=19) == [5, 5, 3, 5, 0]
    assert counts(buffers=2) == [1, 1, 3, 1024, 0]
    again = read(shader_of(declared, body, Offer(limits={"buffers": 32})).code)
    assert [p.count for p in again.signatures[0].parameters] == [14, 14, 3, 1024, 0]


def test_addresses():
    (signature,) = shader_of(
        """layout(buffer_reference) buffer Node;
        layout(buffer_reference) buffer Node { Node next; float v; };
        layout(buffer_reference) readonly buffer Points { vec3 at[]; };
        struct Pair { Points points; int n; };
        layout(binding = 0) buffer Table { Points table[]; };
        layout(push_constant) uniform P {
            int k; Points points; Pair pair; Node nodes[2]; Node head;
        };""",
        "o.x = head.next.v + points.at[k].x",
    ).signatures
    table, _, k, points, pair, nodes, head = signature.parameters
    assert (signature.uses_addresses, signature.push_size, k.by_address) == (True, 56, False)
    assert [
        (p.kind, p.by_address, p.offset, p.type.name, p.type.size, p.min_size, p.whole_block)
        for p in (points, head)
    ] == [
        ("buffer", True, 8, "vec3", 16, 0, False),
        ("buffer", True, 48, "struct Node", 12, 12, True),
    ]
    assert (points.readonly, head.readonly, points.unused, pair.unused) == (
        True,
        False,
        False,
        True,
    )
    stored = (table.type, pair.type.members[0].type, nodes.type.element, head.type.members[0].type)
    assert [(t.name, t.dtype, t.size, t.address) for t in stored] == [
        *[("Points", "u8", 8, "readonly")] * 2,
        *[("Node", "u8", 8, "writable")] * 2,
    ]


def test_an_address_that_is_made_from_a_number():
    declared = "layout(buffer_reference) buffer R { float v; };"
    assert shader_of(declared, "o.x = R(uint64_t(o.n)).v").signatures[0].uses_addresses
    assert not shader_of(declared, "o.x = 1").signatures[0].uses_addresses


def test_formats_that_hlsl_never_gave_are_dropped(tmp_path):
    source = """RWTexture2D<float4> colour; RWTexture2D<float> grey; RWTexture2D<float2> seen;
        RWTexture2D<uint> counts; RWBuffer<float4> texels;
        [numthreads(1, 1, 1)] void main(uint2 i : SV_DispatchThreadID) {
            colour[i] = seen[i].x; grey[i] = 1; texels[0] = 1; InterlockedAdd(counts[i], 1);
        }"""
    command = ("glslangValidator", "--stdin", "-V", "-D", "-S", "comp", "-e", "main", "--amb")
    subprocess.run([*command, "-o", tmp_path / "k.spv"], input=source.encode(), check=True)

    def formats(*features):
        shader = read((tmp_path / "k.spv").read_bytes(), offer=Offer(frozenset(features)))
        validate(shader.code)
        assert shader.needs == set(features)
        found = {p.name: p.image.format for p in shader.signatures[0].parameters}
        assert (found["counts"], found["texels"]) == ("r32uint", "rgba32float")
        return [found[name] for name in ("colour", "grey", "seen")]

    assert formats() == ["rgba32float", "r32float", "rg32float"]
    assert formats("image_write_without_format") == ["", "", "rg32float"]
    assert formats("image_write_without_format", "image_read_without_format") == ["", "", ""]
